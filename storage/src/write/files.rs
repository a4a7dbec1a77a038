//! The requests that writes make. Each passes the process's access check, and one that is repeated does no harm.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::sync::Arc;

use bytes::Bytes;
use datafusion::common::{DataFusionError, Result, exec_datafusion_err, exec_err};
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use object_store::path::Path;
use object_store::{Error, ObjectMeta, ObjectStore, ObjectStoreExt, PutMode};

use super::names::join;
use crate::cost::Meter;
use crate::location::Remote;
use crate::store::{Store, Unavailable};

pub const REQUESTS_AT_ONCE: usize = 32;
/// What object stores allow in a key.
const LONGEST_PATH: usize = 1024;
const COMPARED_BYTES: u64 = 8 << 20;

#[derive(Clone)]
pub struct Files {
    pub store: Store,
    meter: Meter,
}

/// What is directly in a folder, by name.
pub struct Listing {
    pub files: BTreeMap<String, ObjectMeta>,
    pub folders: Vec<String>,
}

/// Turns "not found" into `None`.
async fn optional<T>(request: impl Future<Output = Result<T, Error>>) -> Result<Option<T>, Error> {
    match request.await {
        Err(Error::NotFound { .. }) => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// Turns "already exists" into false.
async fn if_new<T>(request: impl Future<Output = Result<T, Error>>) -> Result<bool, Error> {
    match request.await {
        Err(Error::AlreadyExists { .. }) => Ok(false),
        outcome => outcome.map(|_| true),
    }
}

impl Files {
    pub fn new(store: Store) -> Files {
        Files { store, meter: Meter::current() }
    }

    pub fn is_local(&self, path: &str) -> bool {
        Remote::of(path).is_none()
    }

    pub fn locate(&self, path: &str) -> Result<(Arc<dyn ObjectStore>, Path)> {
        self.store.locate(path)
    }

    /// Counts a request, and gives its error the path.
    pub async fn ask<T>(&self, verb: &str, path: &str, request: impl Future<Output = Result<T, Error>>) -> Result<T> {
        self.meter.watch(request).await.map_err(|error| match self.store.explain(path, error) {
            error if Unavailable::find(&error).is_some() => error.context(format!("cannot {verb} {path}")),
            error => exec_datafusion_err!("cannot {verb} {path}: {}", error.message()),
        })
    }

    pub async fn put(&self, path: &str, bytes: Bytes) -> Result<()> {
        let (objects, key) = self.locate(path)?;
        self.ask("write", path, objects.put(&key, bytes.into())).await.map(drop)
    }

    /// Puts an empty file. Another write may remove its folder, having found it empty, just as this one makes it.
    pub async fn put_in_shared_folder(&self, path: &str) -> Result<()> {
        match self.put(path, Bytes::new()).await {
            Err(_) if self.is_local(path) => self.put(path, Bytes::new()).await,
            outcome => outcome,
        }
    }

    /// Finds out, before a commit, whether a file could be given this path below `folder` after it.
    pub fn check_place(&self, folder: &str, path: &str) -> Result<()> {
        let full = join(folder, path);
        self.locate(&full)?;
        let mut above = std::path::Path::new(&full).ancestors().skip(1).take(path.matches('/').count());
        match above.find(|folder| self.is_local(&full) && folder.symlink_metadata().is_ok() && !folder.is_dir()) {
            Some(found) => exec_err!("cannot write {full}, since {} is not a folder", found.display()),
            None if full.len() > LONGEST_PATH => exec_err!("cannot write {full:.200}..., since that path is too long"),
            None => Ok(()),
        }
    }

    /// Gives false, and changes nothing, if there is such a file.
    pub async fn create(&self, path: &str, bytes: Bytes) -> Result<bool> {
        let (objects, key) = self.locate(path)?;
        self.ask("write", path, if_new(objects.put_opts(&key, bytes.into(), PutMode::Create.into()))).await
    }

    pub async fn get(&self, path: &str) -> Result<Option<Bytes>> {
        let (objects, key) = self.locate(path)?;
        self.ask("read", path, optional(async { objects.get(&key).await?.bytes().await })).await
    }

    pub async fn range(&self, path: &str, range: std::ops::Range<u64>) -> Result<Bytes> {
        let (objects, key) = self.locate(path)?;
        self.ask("read", path, objects.get_range(&key, range)).await
    }

    pub async fn exists(&self, path: &str) -> Result<bool> {
        Ok(self.size(path).await?.is_some())
    }

    pub async fn size(&self, path: &str) -> Result<Option<u64>> {
        let (objects, key) = self.locate(path)?;
        Ok(self.ask("read", path, optional(objects.head(&key))).await?.map(|file| file.size))
    }

    /// A missing folder is empty.
    pub async fn list(&self, folder: &str) -> Result<Listing> {
        let (objects, key) = self.locate(folder)?;
        let found = self.ask("list", folder, objects.list_with_delimiter(Some(&key))).await?;
        let name = |key: &Path| key.filename().unwrap_or_default().to_owned();
        Ok(Listing {
            files: found.objects.into_iter().map(|file| (name(&file.location), file)).collect(),
            folders: found.common_prefixes.iter().map(name).collect(),
        })
    }

    /// Gives false if there is no `from`.
    pub async fn rename(&self, from: &str, to: &str) -> Result<bool> {
        let ((objects, from), (_, key)) = (self.locate(from)?, self.locate(to)?);
        Ok(self.ask("write", to, optional(objects.rename(&from, &key))).await?.is_some())
    }

    /// Gives false, and changes nothing, if there is a `to` that this did not make.
    pub async fn copy_if_new(&self, from: &str, to: &str) -> Result<bool> {
        let ((objects, source), (_, key)) = (self.locate(from)?, self.locate(to)?);
        let is_new = self.ask("write", to, if_new(objects.copy_if_not_exists(&source, &key))).await?;
        // A request whose answer was lost is sent again, and then finds its own copy.
        Ok(is_new || (!self.is_local(to) && self.are_equal(from, to).await?))
    }

    async fn are_equal(&self, a: &str, b: &str) -> Result<bool> {
        let size = async |path| {
            let (objects, key) = self.locate(path)?;
            Ok::<_, DataFusionError>(self.ask("read", path, objects.head(&key)).await?.size)
        };
        let (length, other) = futures::try_join!(size(a), size(b))?;
        if length != other {
            return Ok(false);
        }
        for start in (0..length).step_by(COMPARED_BYTES as usize) {
            let range = start..length.min(start + COMPARED_BYTES);
            let (part, other) = futures::try_join!(self.range(a, range.clone()), self.range(b, range))?;
            if part != other {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The paths are in one store, and need not exist.
    pub async fn delete(&self, paths: impl Into<Vec<String>>) -> Result<()> {
        let paths = paths.into();
        let keys: Vec<_> = paths.iter().map(|path| Ok::<_, DataFusionError>(self.locate(path)?.1)).try_collect()?;
        let Some(first) = paths.first() else { return Ok(()) };
        let deleted = self.locate(first)?.0.delete_stream(stream::iter(keys).map(Ok).boxed());
        let each = deleted.then(|outcome| optional(std::future::ready(outcome))).map_ok(drop);
        self.ask("delete", first, each.try_collect()).await
    }

    /// Only for Collet's own hidden folders.
    pub async fn remove_folder(&self, folder: &str) -> Result<()> {
        let (objects, key) = self.locate(folder)?;
        if !self.is_local(folder) {
            let keys = objects.list(Some(&key)).map_ok(|file| file.location).boxed();
            let each = objects.delete_stream(keys).then(|outcome| optional(std::future::ready(outcome)));
            return self.ask("delete", folder, each.map_ok(drop).try_collect()).await;
        }
        // The store shows neither folders nor unfinished files, so it could not delete them.
        let path = folder.to_owned();
        match tokio::task::spawn_blocking(|| std::fs::remove_dir_all(path)).await.map_err(std::io::Error::other)? {
            // An attempt that is still writing there will do this again when it ends.
            Err(cause) if !matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::DirectoryNotEmpty) => {
                Err(exec_datafusion_err!("cannot delete {folder}: {cause}"))
            }
            _ => Ok(()),
        }
    }

    /// In a bucket, an empty folder is gone already.
    pub fn remove_if_empty(&self, folder: &str) {
        if self.is_local(folder) && self.store.check(folder).is_ok() {
            _ = std::fs::remove_dir(folder);
        }
    }
}
