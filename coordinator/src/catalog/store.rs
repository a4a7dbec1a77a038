//! The catalog's durable copy: a RocksDB database in the state folder.
//!
//! | Key              | Value                      |
//! |------------------|----------------------------|
//! | `format`         | the version, in decimal    |
//! | `catalog/<name>` | an [`Entry`], in JSON      |

use std::fmt::Display;
use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use rocksdb::{DB, Options, WriteOptions};
use tonic::Code;

use super::Entry;
use crate::Error;

/// Raise this when a change to the keys or values would mislead an older build.
const FORMAT: u32 = 1;
const FORMAT_KEY: &str = "format";
const ENTRY_PREFIX: &str = "catalog/";

pub struct Store {
    db: DB,
    folder: PathBuf,
    /// RocksDB has a lock of its own, but rotates the owner's log file before it tries to take it.
    _lock: File,
}

impl Store {
    pub fn open(folder: &Path) -> Result<Self, Error> {
        let lock = lock(folder)?;
        let mut options = Options::default();
        options.create_if_missing(true);
        options.set_keep_log_file_num(3);
        let db = DB::open(&options, folder.join("metastore")).map_err(|error| failure(folder, error))?;
        let store = Self { db, folder: folder.to_owned(), _lock: lock };
        store.check_format()?;
        Ok(store)
    }

    fn check_format(&self) -> Result<(), Error> {
        let Some(stored) = self.db.get(FORMAT_KEY).map_err(|error| self.failure(error))? else {
            return self.db.put_opt(FORMAT_KEY, FORMAT.to_string(), &synced()).map_err(|error| self.failure(error));
        };
        match String::from_utf8_lossy(&stored).parse::<u32>() {
            Ok(FORMAT) => Ok(()),
            Ok(newer) if newer > FORMAT => Err(self.failure(format!(
                "a newer Collet wrote it in format {newer}, and this one reads format {FORMAT}; \
                 upgrade, or choose another --state"
            ))),
            _ => Err(self.failure("its format is unknown; choose another --state")),
        }
    }

    pub fn load(&self) -> Result<Vec<(String, Entry)>, Error> {
        let mut entries = Vec::new();
        for item in self.db.prefix_iterator(ENTRY_PREFIX) {
            let (key, value) = item.map_err(|error| self.failure(error))?;
            let Some(name) = key.strip_prefix(ENTRY_PREFIX.as_bytes()) else { break };
            let name = String::from_utf8_lossy(name).into_owned();
            let entry = serde_json::from_slice(&value)
                .map_err(|error| self.failure(format!("the definition of '{name}' is unreadable: {error}")))?;
            entries.push((name, entry));
        }
        Ok(entries)
    }

    pub fn put(&self, name: &str, entry: &Entry) -> Result<(), Error> {
        let value = serde_json::to_vec(entry).map_err(|error| self.failure(error))?;
        self.db.put_opt(format!("{ENTRY_PREFIX}{name}"), value, &synced()).map_err(|error| self.failure(error))
    }

    pub fn delete(&self, name: &str) -> Result<(), Error> {
        self.db.delete_opt(format!("{ENTRY_PREFIX}{name}"), &synced()).map_err(|error| self.failure(error))
    }

    fn failure(&self, cause: impl Display) -> Error {
        failure(&self.folder, cause)
    }
}

fn lock(folder: &Path) -> Result<File, Error> {
    let file = fs::create_dir_all(folder)
        .and_then(|()| File::options().create(true).append(true).open(folder.join("collet.lock")))
        .map_err(|error| failure(folder, error))?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => {
            Err(failure(folder, "another server has locked it; stop that server, or choose another --state"))
        }
        Err(TryLockError::Error(error)) => Err(failure(folder, error)),
    }
}

fn synced() -> WriteOptions {
    let mut options = WriteOptions::default();
    options.set_sync(true);
    options
}

fn failure(folder: &Path, cause: impl Display) -> Error {
    Error::new(Code::Internal, format!("cannot use the state folder {}: {cause}", folder.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(folder: &Path) -> String {
        Store::open(folder).and_then(|store| store.load()).err().expect("the folder was accepted").to_string()
    }

    #[test]
    fn a_newer_format_is_refused() {
        let state = tempfile::tempdir().unwrap();
        Store::open(state.path()).unwrap().db.put(FORMAT_KEY, "2").unwrap();
        assert!(refusal(state.path()).contains("a newer Collet wrote it in format 2"));
    }

    #[test]
    fn a_folder_has_one_owner_at_a_time() {
        let state = tempfile::tempdir().unwrap();
        let owner = Store::open(state.path()).unwrap();
        assert!(refusal(state.path()).contains("another server has locked it"));
        drop(owner);
        assert!(Store::open(state.path()).is_ok());
    }

    #[test]
    fn a_damaged_entry_is_named() {
        let state = tempfile::tempdir().unwrap();
        Store::open(state.path()).unwrap().db.put("catalog/t", "{").unwrap();
        assert!(refusal(state.path()).contains("the definition of 't' is unreadable"));
    }
}
