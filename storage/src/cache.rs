//! Remembers footers and inferred schemas. The key holds the file's version, so an entry is never stale.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::common::runtime::SpawnedTask;
use datafusion::common::{Result, exec_datafusion_err};
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;

use crate::formats::{Format, Summary};
use crate::store::{FileReader, Pinned, Store, blame};
use crate::wire::File;

const CAPACITY_BYTES: usize = 256 << 20;
const LOCAL_LOADS_AT_ONCE: usize = 16;
const REMOTE_LOADS_AT_ONCE: usize = 128;

type Key = (Pinned, Arc<Format>);

#[derive(Clone, Debug, Default)]
pub struct Summaries {
    cache: Arc<Mutex<Generations>>,
}

impl Summaries {
    pub async fn get(&self, store: &Store, file: &Pinned, format: &Arc<Format>) -> Result<Arc<Summary>> {
        let cached = self.cache.lock().get(&(file.clone(), Arc::clone(format)));
        match cached {
            Some(summary) => Ok(summary),
            None => self.read(store.reader(file)?, format).await,
        }
    }

    /// As [`get`](Self::get), for a file that is already open.
    pub async fn read(&self, reader: FileReader, format: &Arc<Format>) -> Result<Arc<Summary>> {
        let key = (reader.file.clone(), Arc::clone(format));
        if let Some(summary) = self.cache.lock().get(&key) {
            return Ok(summary);
        }
        let format = Arc::clone(format);
        // A task of its own, so that files are parsed in parallel and a parser's panic is blamed on its file.
        let loaded = SpawnedTask::spawn(async move { format.summarise(reader).await }).await;
        let loaded = loaded.unwrap_or_else(|cause| Err(exec_datafusion_err!("the file may be corrupt: {cause}")));
        let summary = Arc::new(loaded.map_err(|error| blame(&key.0.path, error))?);
        self.cache.lock().insert(key, Arc::clone(&summary));
        Ok(summary)
    }

    pub async fn get_all(&self, store: &Store, files: &[Arc<File>], format: &Arc<Format>) -> Result<Vec<Arc<Summary>>> {
        let loads: Vec<_> = files.iter().map(|file| self.get(store, &file.pinned, format)).collect();
        let is_remote = files.iter().any(|file| file.pinned.is_remote());
        let at_once = if is_remote { REMOTE_LOADS_AT_ONCE } else { LOCAL_LOADS_AT_ONCE };
        stream::iter(loads).buffered(at_once).try_collect().await
    }

    pub fn clear(&self) {
        *self.cache.lock() = Generations::default();
    }
}

/// Approximates least-recently-used: when the young half fills, whatever was not used meanwhile is dropped.
#[derive(Debug, Default)]
struct Generations {
    young: HashMap<Key, Arc<Summary>>,
    young_bytes: usize,
    old: HashMap<Key, Arc<Summary>>,
}

impl Generations {
    fn get(&mut self, key: &Key) -> Option<Arc<Summary>> {
        if let Some(summary) = self.young.get(key) {
            return Some(Arc::clone(summary));
        }
        let (key, summary) = self.old.remove_entry(key)?;
        self.insert(key, Arc::clone(&summary));
        Some(summary)
    }

    fn insert(&mut self, key: Key, summary: Arc<Summary>) {
        let bytes = summary.memory_bytes + size_of::<(Key, Summary)>() + key.0.path.len();
        if bytes > CAPACITY_BYTES / 2 {
            return;
        }
        if self.young_bytes + bytes > CAPACITY_BYTES / 2 {
            self.old = std::mem::take(&mut self.young);
            self.young_bytes = 0;
        }
        if self.young.insert(key, summary).is_none() {
            self.young_bytes += bytes;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_cache_drops_what_is_not_in_use() {
        let key = |size: u64| {
            let pinned = serde_json::json!({ "path": "/a", "size": size });
            (serde_json::from_value(pinned).unwrap(), Arc::new(Format::Parquet))
        };
        let memory_bytes = CAPACITY_BYTES / 10;
        let summary = Summary { fields: Default::default(), group_rows: vec![], footer: None, csv: None, memory_bytes };
        let (summary, mut cache) = (Arc::new(summary), Generations::default());
        for size in 0..50 {
            cache.insert(key(size), Arc::clone(&summary));
            assert!(cache.get(&key(0)).is_some());
            assert!(cache.young.len() + cache.old.len() <= 10);
        }
        assert!(cache.get(&key(1)).is_none());
    }
}
