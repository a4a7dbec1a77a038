//! The definitions of tables and views, by name.
//!
//! The catalog knows where a table's files are, not what they hold, and it never touches them.

use std::collections::BTreeMap;
use std::sync::Arc;

use collet_storage::TableDefinition;
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};
use tonic::Code;

use crate::Error;
use crate::metastore::{Metastore, Sync};

const PREFIX: &str = "catalog/";

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Entry {
    Table(TableDefinition),
    View(View),
}

/// Kept as text and planned on each use, so that a view sees its tables as they are now.
#[derive(Clone, Serialize, Deserialize)]
pub struct View {
    /// The `CREATE VIEW` statement, as it was written.
    pub sql: String,
    /// The author's settings that decide how that text is read.
    pub settings: Vec<(String, String)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Table,
    View,
}

/// What `CREATE` does when the name is taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IfExists {
    Fail,
    Keep,
    Replace,
}

/// What `DROP` does when there is no such name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IfMissing {
    Fail,
    Ignore,
}

pub struct Catalog {
    entries: RwLock<BTreeMap<String, Entry>>,
    /// Locked for the whole of a change, so that changes take turns while readers never wait for the disk.
    store: Mutex<Option<Arc<Metastore>>>,
}

impl Entry {
    fn kind(&self) -> Kind {
        match self {
            Self::Table(_) => Kind::Table,
            Self::View(_) => Kind::View,
        }
    }
}

impl IfExists {
    pub fn from_flags(if_not_exists: bool, or_replace: bool) -> Result<Self, Error> {
        match (if_not_exists, or_replace) {
            (true, true) => Err(Error::invalid("write either OR REPLACE or IF NOT EXISTS, not both")),
            (true, false) => Ok(Self::Keep),
            (false, true) => Ok(Self::Replace),
            (false, false) => Ok(Self::Fail),
        }
    }
}

impl Kind {
    fn noun(self) -> &'static str {
        match self {
            Self::Table => "table",
            Self::View => "view",
        }
    }
}

impl Catalog {
    /// `discovered` tables last only as long as the process, and give way to stored entries of the same name.
    pub fn open(store: Option<Arc<Metastore>>, discovered: Vec<(String, TableDefinition)>) -> Result<Self, Error> {
        let mut entries: BTreeMap<_, _> =
            discovered.into_iter().map(|(name, definition)| (name, Entry::Table(definition))).collect();
        for (name, entry) in store.as_ref().map(|store| store.scan(PREFIX)).transpose()?.unwrap_or_default() {
            if entries.insert(name.clone(), entry).is_some() {
                tracing::warn!("the stored definition of '{name}' hides the table of that name in --data");
            }
        }
        Ok(Self { entries: RwLock::new(entries), store: Mutex::new(store) })
    }

    pub fn names(&self) -> Vec<String> {
        self.entries.read().keys().cloned().collect()
    }

    pub fn get(&self, name: &str) -> Option<Entry> {
        self.entries.read().get(name).cloned()
    }

    pub fn kind(&self, name: &str) -> Option<Kind> {
        self.entries.read().get(name).map(Entry::kind)
    }

    /// Whether a `CREATE` of this name would store anything.
    pub fn admits(&self, name: &str, kind: Kind, if_exists: IfExists) -> Result<bool, Error> {
        match (self.kind(name), if_exists) {
            (None, _) => Ok(true),
            (Some(_), IfExists::Keep) => Ok(false),
            (Some(found), IfExists::Replace) if found == kind => Ok(true),
            (Some(found), _) => {
                Err(Error::new(Code::AlreadyExists, format!("{} '{name}' already exists", found.noun())))
            }
        }
    }

    /// Blocks until the change is on disk.
    pub fn create(&self, name: &str, entry: Entry, if_exists: IfExists) -> Result<(), Error> {
        let store = self.store.lock();
        if self.admits(name, entry.kind(), if_exists)? {
            store.as_ref().map_or(Ok(()), |store| store.put(&format!("{PREFIX}{name}"), &entry, Sync::Now))?;
            self.entries.write().insert(name.to_owned(), entry);
        }
        Ok(())
    }

    /// Blocks until the change is on disk.
    pub fn remove(&self, name: &str, kind: Kind, if_missing: IfMissing) -> Result<(), Error> {
        let store = self.store.lock();
        match self.kind(name) {
            None if if_missing == IfMissing::Ignore => Ok(()),
            None => Err(Error::new(Code::NotFound, format!("{} '{name}' not found", kind.noun()))),
            Some(found) if found != kind => {
                Err(Error::invalid(format!("'{name}' is a {}; use DROP {}", found.noun(), found.noun().to_uppercase())))
            }
            Some(_) => {
                store.as_ref().map_or(Ok(()), |store| store.delete(&format!("{PREFIX}{name}"), Sync::Now))?;
                self.entries.write().remove(name);
                Ok(())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn metastore(state: &tempfile::TempDir) -> Option<Arc<Metastore>> {
        Some(Arc::new(Metastore::open(state.path()).unwrap()))
    }

    fn definition() -> TableDefinition {
        TableDefinition::from_path("/data/t.parquet").unwrap()
    }

    fn view(sql: &str) -> Entry {
        Entry::View(View { sql: sql.to_owned(), settings: Vec::new() })
    }

    fn sql(catalog: &Catalog, name: &str) -> String {
        let Some(Entry::View(view)) = catalog.get(name) else { panic!("{name} is not a view") };
        view.sql
    }

    #[test]
    fn changes_survive_a_restart() {
        let state = tempfile::tempdir().unwrap();
        let catalog = Catalog::open(metastore(&state), Vec::new()).unwrap();
        catalog.create("t", Entry::Table(definition()), IfExists::Fail).unwrap();
        catalog.create("dropped", view("gone"), IfExists::Fail).unwrap();
        catalog.create("V/é", view("old"), IfExists::Fail).unwrap();
        catalog.create("V/é", view("new"), IfExists::Replace).unwrap();
        catalog.remove("dropped", Kind::View, IfMissing::Fail).unwrap();
        drop(catalog);

        let catalog = Catalog::open(metastore(&state), Vec::new()).unwrap();
        assert_eq!(catalog.names(), ["V/é", "t"]);
        assert_eq!(catalog.kind("t"), Some(Kind::Table));
        assert_eq!(sql(&catalog, "V/é"), "new");
    }

    #[test]
    fn discovered_tables_are_not_stored_and_can_be_redefined() {
        let state = tempfile::tempdir().unwrap();
        let discovered = || vec![("a".to_owned(), definition()), ("b".to_owned(), definition())];
        let catalog = Catalog::open(metastore(&state), discovered()).unwrap();
        catalog.remove("a", Kind::Table, IfMissing::Fail).unwrap();
        catalog.create("a", view("mine"), IfExists::Fail).unwrap();
        drop(catalog);

        assert_eq!(Catalog::open(metastore(&state), Vec::new()).unwrap().names(), ["a"]);
        assert_eq!(sql(&Catalog::open(metastore(&state), discovered()).unwrap(), "a"), "mine");
    }

    #[test]
    fn a_taken_name_is_changed_only_on_request() {
        let catalog = Catalog::open(None, Vec::new()).unwrap();
        catalog.create("v", view("first"), IfExists::Fail).unwrap();
        catalog.create("v", view("second"), IfExists::Keep).unwrap();
        let refusals = [
            catalog.create("v", view("third"), IfExists::Fail),
            catalog.create("v", Entry::Table(definition()), IfExists::Replace),
            catalog.remove("v", Kind::Table, IfMissing::Ignore),
            catalog.remove("w", Kind::View, IfMissing::Fail),
        ];
        assert_eq!(
            refusals.map(|result| result.unwrap_err().to_string()),
            [
                "view 'v' already exists",
                "view 'v' already exists",
                "'v' is a view; use DROP VIEW",
                "view 'w' not found"
            ]
        );
        assert_eq!(sql(&catalog, "v"), "first");
    }
}
