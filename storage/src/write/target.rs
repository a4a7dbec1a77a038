//! Where a statement writes, and what is there. Nothing here changes anything.

use std::collections::{BTreeMap, HashMap};

use arrow::datatypes::Fields;
use datafusion::common::{Result, plan_err};

use super::commit::Write;
use super::files::Files;
use super::log::{Head, Log, Recorded};
use super::names::{LOG_FOLDER, SCRATCH_FOLDER, parent};
use super::shape::{Encoding, Shape, take_flag};
use crate::formats::{Kind, split_extension};
use crate::location::{self, Remote, Service, file_name};
use crate::store::Entry;
use crate::{Storage, StoreOptions, TableDefinition, listing};

/// The clauses of `COPY` or `CREATE TABLE` that describe the files.
#[derive(Clone, Default)]
pub struct Clauses {
    pub stored_as: Option<String>,
    pub partitioned_by: Vec<String>,
    pub options: HashMap<String, String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Mode {
    Create,
    Append,
    Replace,
}

/// Made before the query's tables are listed, so that a write replaces nothing newer than what it has read.
pub struct Target {
    pub(super) log: Log,
    pub(super) store: StoreOptions,
    pub(super) mode: Mode,
    pub(super) is_one_file: bool,
    pub(super) is_missing: bool,
    pub(super) is_managed: bool,
    /// The folder's last commit, and what that recorded.
    pub(super) version: u64,
    pub(super) recorded: Option<Recorded>,
    /// Relative to the folder. Empty for an append.
    pub(super) existing: Vec<String>,
    encoding: Encoding,
    partitioned_by: Vec<String>,
}

impl Storage {
    /// The target of `COPY`: one file if its name has an extension and nothing else says folder.
    pub async fn copy_target(&self, location: &str, clauses: Clauses) -> Result<Target> {
        let (mut target, mut options) = self.describe(location, clauses.clone())?;
        target.mode = if take_flag(&mut options, "overwrite")? == Some(true) { Mode::Replace } else { Mode::Create };
        target.refuse_options(&options, &["overwrite"])?;
        let (path, entry) = (target.log.folder.clone(), target.entry().await?);
        let has_extension = std::path::Path::new(&path).extension().is_some() && !location.ends_with('/');
        target.is_one_file = has_extension && clauses.partitioned_by.is_empty() && !matches!(entry, Entry::Folder);
        if !target.is_one_file {
            return self.survey(target, "add OPTIONS ('overwrite' 'true') to replace them, or use INSERT INTO").await;
        }
        if clauses.stored_as.is_none() && split_extension(file_name(&path)).is_none() {
            return plan_err!("the name {path} does not say which format to write; add STORED AS");
        }
        if target.encoding.kind != Kind::Parquet
            && target.encoding.compression != Encoding::like(&path, Some(target.encoding.kind)).compression
        {
            return plan_err!("readers go by a file's name, so end this one in .{}", target.encoding.full_extension());
        }
        if matches!(entry, Entry::File(_)) && target.mode == Mode::Create {
            return super::named::exists(&path);
        }
        target.refuse_logs_above().await?;
        Ok(target)
    }

    /// The target of `CREATE TABLE`, which is a folder.
    pub async fn table_target(&self, location: &str, clauses: Clauses, replace: bool) -> Result<Target> {
        let (mut target, options) = self.describe(location, clauses)?;
        target.mode = if replace { Mode::Replace } else { Mode::Create };
        target.refuse_options(&options, &[])?;
        let advice = "to use them as a table, write CREATE EXTERNAL TABLE; \
                      to replace them, CREATE OR REPLACE TABLE with that LOCATION";
        self.survey(target, advice).await
    }

    /// The target of `INSERT`.
    pub async fn insert_target(&self, table: &TableDefinition, overwrite: bool) -> Result<Target> {
        let [location] = table.locations.as_slice() else {
            return plan_err!("INSERT needs a table with one location, and this one has several");
        };
        let mode = if overwrite { Mode::Replace } else { Mode::Append };
        let mut target = Target { mode, ..self.blank(location.clone(), table.store.clone())? };
        self.look(&mut target).await?;
        target.is_managed = target.recorded.as_ref().is_some_and(|recorded| recorded.managed);
        Ok(target)
    }

    fn blank(&self, path: String, store: StoreOptions) -> Result<Target> {
        if Remote::of(&path).is_some_and(|remote| remote.service == Service::Http) {
            return plan_err!("cannot write to {path}, since it is on a web server");
        }
        if path.split('/').any(|name| name == LOG_FOLDER || name == SCRATCH_FOLDER) {
            return plan_err!("cannot write to {path}: Collet keeps {LOG_FOLDER} and {SCRATCH_FOLDER} for itself");
        }
        Ok(Target {
            encoding: Encoding::like(&path, None),
            log: Log { files: Files::new(self.store.with(&store)), folder: path },
            store,
            mode: Mode::Create,
            is_one_file: false,
            is_missing: false,
            is_managed: false,
            version: 0,
            recorded: None,
            existing: Vec::new(),
            partitioned_by: Vec::new(),
        })
    }

    /// Also gives the options that are neither the store's nor the encoding's.
    fn describe(&self, location: &str, clauses: Clauses) -> Result<(Target, BTreeMap<String, String>)> {
        let path = location::absolute(location)?;
        let (store, options) = StoreOptions::split(&clauses.options, std::slice::from_ref(&path))?;
        let plain = |(name, value): (String, _)| (name.strip_prefix("format.").unwrap_or(&name).to_owned(), value);
        let mut options = options.into_iter().map(plain).collect();
        let mut encoding = Encoding::like(&path, clauses.stored_as.as_deref().map(Kind::from_sql).transpose()?);
        encoding.take_options(&mut options)?;
        Ok((Target { encoding, partitioned_by: clauses.partitioned_by, ..self.blank(path, store)? }, options))
    }

    /// Looks at a folder that the write is to define, and refuses to lose what the statement did not ask to.
    async fn survey(&self, mut target: Target, advice: &str) -> Result<Target> {
        self.look(&mut target).await?;
        target.refuse_logs_above().await?;
        let folder = &target.log.folder;
        if target.mode == Mode::Create && (target.recorded.is_some() || !target.existing.is_empty()) {
            return plan_err!("{folder} already has a table's files; {advice}");
        }
        // A slip in the path must not empty somebody's documents, or a folder of several tables.
        let is_of_a_table = |path: &&String| {
            split_extension(file_name(path)).is_some() && path.split('/').rev().skip(1).all(|name| name.contains('='))
        };
        match target.existing.iter().find(|path| !is_of_a_table(path)) {
            Some(path) => plan_err!(
                "{folder} is not replaced, since it holds {path}, and so more than data files and partitions; \
                 delete it yourself, or use INSERT OVERWRITE if it is one table"
            ),
            None => Ok(target),
        }
    }

    pub(super) async fn look(&self, target: &mut Target) -> Result<()> {
        let entry = target.entry().await?;
        let (log, folder) = (&target.log, &target.log.folder);
        match entry {
            Entry::Folder => {}
            Entry::File(_) => return plan_err!("cannot write files into {folder}, since it is a file and no folder"),
            Entry::Missing => {
                target.is_missing = true;
                return Ok(());
            }
        }
        target.version = Head::of(&log.list().await?).version;
        target.recorded = log.manifest(target.version).await?.and_then(|manifest| manifest.table);
        if target.mode == Mode::Append {
            return Ok(());
        }
        let store = log.files.store.snapshot();
        let found = listing::list(&store, &self.logs, std::slice::from_ref(folder)).await?;
        target.refuse_logs_below(&found.logs)?;
        let real_folder = store.identity(folder)?;
        for file in found.files.into_iter().map(|listed| listed.file) {
            let path = file.path[folder.len()..].trim_start_matches('/');
            if file.staged.as_ref().is_some_and(|staged| !staged.starts_with(&log.area())) {
                return plan_err!("{} belongs to another table's write, which has not finished", file.path);
            }
            let real = store.identity(parent(&file.path).unwrap_or(folder))?;
            // A folder that is missing, because its write is unpublished, has no real path yet.
            if target.mode == Mode::Replace && !real.starts_with(&real_folder) && !real.starts_with(folder) {
                return plan_err!("{folder} is not replaced, since {} is behind a link", file.path);
            }
            target.existing.push(path.to_owned());
        }
        Ok(())
    }
}

impl Target {
    async fn entry(&self) -> Result<Entry> {
        let path = &self.log.folder;
        match self.log.files.store.entry(path).await? {
            Entry::Missing if path.contains(['*', '?', '[']) => plan_err!("cannot write to {path}, which is a pattern"),
            entry => Ok(entry),
        }
    }

    fn refuse_options(&self, unknown: &BTreeMap<String, String>, own: &[&str]) -> Result<()> {
        let Some(name) = unknown.keys().next() else { return Ok(()) };
        let of_format: &[_] = match self.encoding.kind {
            Kind::Csv => &["compression", "delimiter", "has_header", "escape_formulas"],
            Kind::Parquet | Kind::Json => &["compression"],
        };
        plan_err!("unknown option {name}; the options are {}", [own, of_format].concat().join(", "))
    }

    /// The table that the target will be. Its columns are in its log, and so change at the commit, with its files.
    pub fn definition(&self) -> Result<TableDefinition> {
        let mut definition = TableDefinition::from_path(&self.log.folder)?;
        definition.store = self.store.clone();
        Ok(definition)
    }

    /// Plans a write of these columns. One that is not nullable refuses NULL, now and in later inserts.
    pub fn write(self, columns: &Fields) -> Result<Write> {
        let shape = Shape::new(columns, &self.partitioned_by, self.encoding.clone())?;
        Write::new(self, shape)
    }
}
