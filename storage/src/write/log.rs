//! A folder's log: a numbered manifest for each write that has committed, and a mark for each that is published.
//!
//! | In `_collet/`             | Meaning                                         |
//! |---------------------------|-------------------------------------------------|
//! | `<version>.commit`        | A [`Manifest`], made only if it is not there    |
//! | `<version>.<write>.done`  | The folder's visible files are as that one says |
//! | `<write>.lease`, `<write>/` | See [`Staging`]                               |
//!
//! A version is committed only once the one before it is published, so only the last can be unfinished.

use bytes::Bytes;
use datafusion::common::{Result, exec_datafusion_err, exec_err};
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::files::{Files, Listing, REQUESTS_AT_ONCE};
use super::names::{LOG_FOLDER, WriteId, join, parent};
use super::shape::Shape;
use super::staging::Staging;

/// Raise this when a change to the manifest would mislead an older build.
pub const FORMAT: u32 = 1;
const SUCCESS: &str = "_SUCCESS";
/// How long a manifest outlasts its successor. A listing, or one try at a commit, must take less time than this.
const KEPT_SECONDS: i64 = 3600;

/// Paths are relative to the folder, which can therefore be moved.
#[derive(Debug, Serialize, Deserialize)]
pub struct Manifest {
    pub format: u32,
    pub write: WriteId,
    /// What the folder holds after this write, if any write has said.
    pub table: Option<Recorded>,
    pub added: Vec<Added>,
    pub removed: Vec<String>,
    /// Dead writes. Their files go only as part of a commit, so that one that wakes up cannot commit them too.
    pub abandoned: Vec<WriteId>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Recorded {
    /// The write that recorded this, which every file of this shape has in its name.
    pub id: WriteId,
    pub shape: Shape,
    /// Collet chose the folder, so dropping the table deletes the files.
    pub managed: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Added {
    pub staged: String,
    pub path: String,
    pub bytes: u64,
}

#[derive(Clone)]
pub struct Log {
    pub files: Files,
    pub folder: String,
}

/// The last commit. A folder without any is at version 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Head {
    pub version: u64,
    /// The write, once it is published.
    pub published: Option<WriteId>,
}

impl Head {
    pub fn of(area: &Listing) -> Head {
        area.files
            .keys()
            .filter_map(|name| Head::named(name))
            .max_by_key(|it| (it.version, it.published))
            .unwrap_or_default()
    }

    fn named(name: &str) -> Option<Head> {
        let (version, rest) = name.split_once('.')?;
        let published = if rest == "commit" { None } else { Some(WriteId::parse(rest.strip_suffix(".done")?)?) };
        Some(Head { version: version.parse().ok()?, published })
    }

    pub fn is_pending(self) -> bool {
        self.version > 0 && self.published.is_none()
    }
}

impl Log {
    pub fn area(&self) -> String {
        join(&self.folder, LOG_FOLDER)
    }

    fn manifest_path(&self, version: u64) -> String {
        join(&self.area(), &format!("{version:08}.commit"))
    }

    fn mark_path(&self, version: u64, write: WriteId) -> String {
        join(&self.area(), &format!("{version:08}.{write}.done"))
    }

    pub async fn list(&self) -> Result<Listing> {
        self.files.list(&self.area()).await
    }

    pub async fn manifest(&self, version: u64) -> Result<Option<Manifest>> {
        #[derive(Deserialize)]
        struct Versioned {
            format: u32,
        }
        if version == 0 {
            return Ok(None);
        }
        let path = self.manifest_path(version);
        let Some(bytes) = self.files.get(&path).await? else { return Ok(None) };
        let damaged = |cause| exec_datafusion_err!("{path} is damaged: {cause}");
        match serde_json::from_slice::<Versioned>(&bytes).map_err(damaged)?.format {
            FORMAT => serde_json::from_slice(&bytes).map_err(damaged),
            other => exec_err!("{path} is in format {other}, and this Collet reads format {FORMAT}; upgrade it"),
        }
    }

    /// The commit point. Gives false if another write has this version. After an error, either may be so.
    pub async fn commit(&self, version: u64, manifest: &Manifest) -> Result<bool> {
        let text = serde_json::to_vec(manifest).expect("a manifest holds no maps");
        let created = self.files.create(&self.manifest_path(version), text.into()).await;
        if matches!(created, Ok(true)) {
            return created;
        }
        // A request that was sent again may have met its own first try.
        match self.manifest(version).await? {
            Some(found) => Ok(found.write == manifest.write),
            None => created,
        }
    }

    /// Makes the folder look to other engines as a committed manifest says. Any number of callers may do so at once,
    /// and one may stop at any step.
    pub async fn publish(&self, version: u64, manifest: &Manifest) -> Result<()> {
        match self.try_publish(version, manifest).await {
            // Another caller may have removed an empty folder that this one was about to sync.
            Err(_) if self.files.is_local(&self.folder) => self.try_publish(version, manifest).await,
            outcome => outcome,
        }
    }

    async fn try_publish(&self, version: u64, manifest: &Manifest) -> Result<()> {
        let (files, success) = (&self.files, join(&self.folder, SUCCESS));
        let (staging, mark) = (Staging::of(&self.area(), manifest.write), self.mark_path(version, manifest.write));
        files.delete([success.clone()]).await?;
        let moves = manifest.added.iter().map(|file| self.reveal(staging.file(&file.staged), &file.path, &mark));
        stream::iter(moves.collect_vec()).buffer_unordered(REQUESTS_AT_ONCE).try_collect::<()>().await?;

        let removed = manifest.removed.iter().map(|path| join(&self.folder, path)).collect_vec();
        files.delete(removed.clone()).await?;
        let folders = removed.iter().flat_map(|path| std::iter::successors(parent(path), |path| parent(path)));
        let emptied = folders.filter(|folder| folder.len() > self.folder.len()).sorted().dedup().collect_vec();
        emptied.into_iter().rev().for_each(|folder| files.remove_if_empty(folder));

        for &write in &manifest.abandoned {
            Staging::of(&self.area(), write).remove(files).await?;
        }
        staging.remove(files).await?;
        files.put(&success, Bytes::new()).await?;
        files.put(&mark, Bytes::new()).await
    }

    async fn reveal(&self, staged: String, path: &str, mark: &str) -> Result<()> {
        let (files, path) = (&self.files, join(&self.folder, path));
        // Another caller may have moved the file, and a later write may even have removed it again.
        if files.rename(&staged, &path).await? || files.exists(&path).await? || files.exists(mark).await? {
            return Ok(());
        }
        exec_err!("{staged} belongs to a committed write, but is gone; delete {} to keep what is left", self.area())
    }

    /// Deletes the manifests of `area` that nobody can still need.
    pub async fn trim(&self, area: &Listing) -> Result<()> {
        let Some(now) = area.files.values().map(|file| file.last_modified.timestamp()).max() else { return Ok(()) };
        let old = area.files.iter().filter(|(_, file)| now - file.last_modified.timestamp() > KEPT_SECONDS);
        let last_old = old.filter_map(|(name, _)| Head::named(name)).map(|head| head.version).max();
        self.delete_before(area, last_old.unwrap_or(0)).await
    }

    async fn delete_before(&self, area: &Listing, version: u64) -> Result<()> {
        let names = area.files.keys().filter(|name| Head::named(name).is_some_and(|head| head.version < version));
        self.files.delete(names.map(|name| join(&self.area(), name)).collect_vec()).await
    }

    /// Removes every trace of a log whose last commit has emptied the folder.
    pub async fn erase(&self) -> Result<()> {
        let area = self.list().await?;
        // An earlier manifest must never be left as the last.
        self.delete_before(&area, Head::of(&area).version).await?;
        self.files.delete([join(&self.folder, SUCCESS)]).await?;
        self.files.remove_folder(&self.area()).await?;
        self.files.remove_if_empty(&self.folder);
        Ok(())
    }
}
