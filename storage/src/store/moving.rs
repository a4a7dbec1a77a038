//! Reads a file of a committed write, which may be given its final name at any moment.

use std::ops::Range;

use bytes::Bytes;
use datafusion::common::Result;

use super::failure::{changed, deleted};
use super::ranges::ORDINARY_LEAD;
use super::{Entry, Pinned, Store, Unavailable, Version};

impl Pinned {
    /// Neither name is ever used for other bytes, so there is no version to compare.
    pub fn moving(staged: String, path: String, size: u64) -> Pinned {
        Pinned { path, size, version: Version::default(), generation: 0, staged: Some(staged) }
    }
}

/// The new name is made before the old one goes, so a look at the old and then the new cannot miss both.
pub async fn read(store: &Store, file: &Pinned, wanted: &[Range<u64>]) -> Result<Vec<Bytes>> {
    match read_at(store, file.staged.as_ref().unwrap_or(&file.path), file.size, wanted).await {
        Err(error) if Unavailable::find(&error).is_none() => read_at(store, &file.path, file.size, wanted).await,
        outcome => outcome,
    }
}

async fn read_at(store: &Store, path: &str, size: u64, wanted: &[Range<u64>]) -> Result<Vec<Bytes>> {
    match store.entry(path).await? {
        Entry::File(found) if found.size == size => store.reader(&found)?.start(wanted.to_vec(), ORDINARY_LEAD).await,
        Entry::File(_) | Entry::Folder => Err(changed()),
        Entry::Missing => Err(deleted()),
    }
}
