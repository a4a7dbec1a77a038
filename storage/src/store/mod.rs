//! All I/O: the one place where an object store is chosen, access is checked and versions are compared.
//!
//! A path is absolute or a URL, as [`absolute`](crate::location::absolute) spells it.

mod clients;
mod failure;
mod latency;
mod local;
mod moving;
mod options;
mod ranges;
mod reader;
mod remote;
mod settings;
mod transport;

use std::path::PathBuf;
use std::sync::Arc;

use datafusion::common::{DataFusionError, Result, exec_datafusion_err, plan_err};
use object_store::ObjectStore;
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use self::clients::Clients;
pub use self::failure::{Unavailable, blame};
pub use self::options::StoreOptions;
pub use self::reader::FileReader;
use self::remote::{Place, Tree};
pub use self::settings::Environment;
use crate::access::{Access, Guard};
use crate::cost::Meter;
use crate::location::{self, Remote, Service};

/// One version of a file.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Pinned {
    pub path: String,
    pub size: u64,
    /// A read fails unless the file still has this.
    #[serde(default)]
    version: Version,
    /// Whatever else must be the same for a cached copy to be the file's.
    #[serde(default)]
    generation: u64,
    /// Where the file is until its write is published.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub staged: Option<String>,
}

impl Pinned {
    pub fn is_remote(&self) -> bool {
        Remote::of(&self.path).is_some()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
enum Version {
    /// A strong ETag, which the store itself can be asked to compare.
    Tag(String),
    Stamp(String),
}

impl Default for Version {
    fn default() -> Self {
        Version::Stamp(String::new())
    }
}

pub enum Entry {
    File(Pinned),
    Folder,
    /// In a bucket, an empty folder is missing too.
    Missing,
}

#[derive(Clone, Debug, Default)]
pub struct Children {
    pub files: Vec<Pinned>,
    pub folders: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct Store {
    guard: Arc<Guard>,
    clients: Arc<Clients>,
    options: Arc<StoreOptions>,
    meter: Meter,
    /// In a [`Store::snapshot`], the folders of buckets that have been listed.
    listed: Option<Arc<Mutex<Tree>>>,
}

impl Store {
    pub fn new(access: Access, environment: Environment) -> Result<Store> {
        let guard = Arc::new(Guard::new(access)?);
        let clients = Arc::new(Clients::new(environment, &guard));
        Ok(Store { guard, clients, options: Arc::default(), meter: Meter::default(), listed: None })
    }

    /// The stores as a table with these options reaches them, at the expense of the [`Meter`] that watches the caller.
    pub fn with(&self, options: &StoreOptions) -> Store {
        Store { options: Arc::new(options.clone()), meter: Meter::current(), listed: None, ..self.clone() }
    }

    /// A view for walking a table. Its [`entry`](Self::entry) lists all below a bucket's folder afresh, and its
    /// [`children`](Self::children) answers from that, so a walk of any depth takes one round trip for 1,000 files.
    pub fn snapshot(&self) -> Store {
        Store { listed: Some(Arc::default()), ..self.clone() }
    }

    pub fn check(&self, path: &str) -> Result<()> {
        self.guard.check(path)
    }

    /// `None` for a local path.
    fn place<'a>(&self, path: &'a str) -> Result<Option<Place<'a>>> {
        self.check(path)?;
        let Some(remote) = Remote::of(path) else { return Ok(None) };
        let client = self.clients.get(remote, &self.options, &self.guard)?;
        Ok(Some(Place { client, root: remote.root, path, key: remote.key()? }))
    }

    /// The store that holds `path`, and its key there. Pass that store's errors through [`Store::explain`].
    pub fn locate(&self, path: &str) -> Result<(Arc<dyn ObjectStore>, Path)> {
        let Some(place) = self.place(path)? else {
            let key = Path::parse(path).map_err(|cause| exec_datafusion_err!("bad path: {cause}"))?;
            return Ok((Arc::new(LocalFileSystem::new().with_fsync(true)), key));
        };
        Ok((Arc::clone(&place.client.objects), place.key))
    }

    /// The cause of an error from the store of `path`, without secrets. It is an [`Unavailable`] if it may pass.
    pub fn explain(&self, path: &str, error: object_store::Error) -> DataFusionError {
        match self.place(path) {
            Ok(Some(place)) => failure::explain(&place.client, &error),
            Ok(None) => exec_datafusion_err!("{error}"),
            Err(refusal) => refusal,
        }
    }

    async fn ask<T>(&self, path: &str, request: impl Future<Output = object_store::Result<T>>) -> Result<T> {
        self.meter.watch(request).await.map_err(|error| blame(path, self.explain(path, error)))
    }

    pub async fn entry(&self, path: &str) -> Result<Entry> {
        let Some(place) = self.place(path)? else { return local::entry(path).map_err(|error| blame(path, error)) };
        let file = async || Ok::<_, DataFusionError>(self.ask(path, place.file()).await?.map(Entry::File));
        if is_web(path) {
            return Ok(file().await?.unwrap_or(Entry::Missing));
        }
        if path.contains('*') {
            return Ok(Entry::Missing);
        }
        if path == place.root {
            return self.is_folder(&place).await.map(|_| Entry::Folder);
        }
        // A name with an extension is as likely a file as a folder. Any other is asked for as a file only if need be.
        let (is_folder, file) = match location::file_name(path).contains('.') {
            true => futures::join!(self.is_folder(&place), file()),
            false => match self.is_folder(&place).await {
                Ok(true) => return Ok(Entry::Folder),
                Err(error) if Unavailable::find(&error).is_some() => return Err(error),
                is_folder => (is_folder, file().await),
            },
        };
        match (is_folder, file) {
            (Ok(true), _) => Ok(Entry::Folder),
            // One may be allowed to read a file but not to list.
            (_, Ok(Some(file))) => Ok(file),
            (Err(error), _) | (_, Err(error)) => Err(error),
            (Ok(false), Ok(None)) => Ok(Entry::Missing),
        }
    }

    async fn is_folder(&self, place: &Place<'_>) -> Result<bool> {
        let Some(listed) = &self.listed else {
            let children = self.ask(place.path, place.children()).await?;
            return Ok(!(children.files.is_empty() && children.folders.is_empty()));
        };
        let tree = self.ask(place.path, place.tree()).await?;
        let (exists, mut listed) = (!tree.is_empty(), listed.lock());
        listed.retain(|folder, _| !location::is_within(folder, place.path));
        listed.extend(tree);
        Ok(exists)
    }

    /// The same for every path that leads to one folder.
    pub fn identity(&self, folder: &str) -> Result<PathBuf> {
        match self.place(folder)? {
            Some(_) => Ok(folder.into()),
            None => match std::fs::canonicalize(folder) {
                // A write removes the partitions that it empties.
                Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => Ok(folder.into()),
                real => real.map_err(|cause| blame(folder, cause.into())),
            },
        }
    }

    pub async fn children(&self, folder: &str) -> Result<Children> {
        let Some(place) = self.place(folder)? else {
            return local::children(folder).map_err(|error| blame(folder, error));
        };
        if is_web(folder) {
            return plan_err!("{folder} cannot be listed, since it is on a web server; name each file");
        }
        let known = self.listed.as_ref().and_then(|listed| listed.lock().get(folder).cloned());
        match known {
            Some(children) => Ok(children),
            None => self.ask(folder, place.children()).await,
        }
    }

    pub fn reader(&self, file: &Pinned) -> Result<FileReader> {
        let object = self.place(&file.path)?.map(|place| (place.client, place.key));
        let moving = file.staged.is_some().then(|| self.clone());
        Ok(FileReader { object, moving, meter: self.meter.clone(), file: file.clone(), whole: None })
    }

    pub fn count_cache_hits(&self, hits: u64) {
        self.meter.count(|cost| cost.cache_hits += hits);
    }
}

fn is_web(path: &str) -> bool {
    Remote::of(path).is_some_and(|remote| remote.service == Service::Http)
}
