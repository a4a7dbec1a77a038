//! All I/O: the one place where an object store is chosen, access is checked and versions are compared.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use datafusion::common::{DataFusionError, Result, exec_datafusion_err, exec_err};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt};
use serde::{Deserialize, Serialize};

use crate::access::{Access, Guard};

/// One version of a file.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Pinned {
    pub path: String,
    pub size: u64,
    etag: Option<String>,
}

impl Pinned {
    fn new(meta: ObjectMeta) -> Pinned {
        Pinned { path: format!("/{}", meta.location), size: meta.size, etag: meta.e_tag }
    }
}

/// Puts the path in front of an error that arose from it.
pub fn blame(path: &str, error: DataFusionError) -> DataFusionError {
    exec_datafusion_err!("cannot read {path}: {}", error.message())
}

pub enum Entry {
    File(Pinned),
    Folder,
    Missing,
}

pub struct Children {
    pub files: Vec<Pinned>,
    pub folders: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct Store {
    local: Arc<dyn ObjectStore>,
    guard: Arc<Guard>,
}

impl Store {
    pub fn new(access: Access) -> Result<Store> {
        Ok(Store { local: Arc::new(LocalFileSystem::new()), guard: Arc::new(Guard::new(access)?) })
    }

    pub fn check(&self, path: &str) -> Result<()> {
        self.guard.check(path)
    }

    fn locate(&self, path: &str) -> Result<(Arc<dyn ObjectStore>, Path)> {
        self.check(path)?;
        let key = Path::parse(path).map_err(|cause| exec_datafusion_err!("bad path: {cause}"))?;
        Ok((Arc::clone(&self.local), key))
    }

    pub async fn entry(&self, path: &str) -> Result<Entry> {
        let (store, key) = self.locate(path)?;
        // An object store cannot tell an empty folder from a missing one, and would wait for ever on a pipe.
        match std::fs::metadata(path) {
            Ok(found) if found.is_dir() => Ok(Entry::Folder),
            Ok(found) if found.is_file() => Ok(Entry::File(Pinned::new(store.head(&key).await?))),
            Ok(_) => exec_err!("cannot read {path}: it is neither a regular file nor a folder"),
            Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => Ok(Entry::Missing),
            Err(cause) => Err(blame(path, cause.into())),
        }
    }

    /// The same for every path that leads to one folder.
    pub fn identity(&self, folder: &str) -> Result<PathBuf> {
        self.check(folder)?;
        std::fs::canonicalize(folder).map_err(|cause| blame(folder, cause.into()))
    }

    pub async fn children(&self, folder: &str) -> Result<Children> {
        let (store, key) = self.locate(folder)?;
        let found = store.list_with_delimiter(Some(&key)).await.map_err(|cause| blame(folder, cause.into()))?;
        Ok(Children {
            files: found.objects.into_iter().map(Pinned::new).collect(),
            folders: found.common_prefixes.iter().map(|prefix| format!("/{prefix}")).collect(),
        })
    }

    pub fn reader(&self, file: &Pinned) -> Result<FileReader> {
        let (store, key) = self.locate(&file.path)?;
        Ok(FileReader { store, key, file: file.clone() })
    }
}

/// Reads one version of a file. Callers [`blame`] its errors on the path.
#[derive(Clone)]
pub struct FileReader {
    store: Arc<dyn ObjectStore>,
    key: Path,
    pub file: Pinned,
}

impl FileReader {
    pub async fn ranges(&self, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        let read = self.store.get_ranges(&self.key, ranges).await;
        // A local file can be rewritten while it is being read, so the version is compared afterwards.
        match self.store.head(&self.key).await {
            Ok(now) if now.size == self.file.size && now.e_tag == self.file.etag => Ok(read?),
            Ok(_) => exec_err!("the file changed after the query began; run the query again"),
            Err(object_store::Error::NotFound { .. }) => {
                exec_err!("the file was deleted after the query began; run the query again")
            }
            Err(cause) => Err(cause.into()),
        }
    }

    pub async fn range(&self, range: Range<u64>) -> Result<Bytes> {
        Ok(self.ranges(&[range]).await?.swap_remove(0))
    }
}
