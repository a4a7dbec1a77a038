//! Makes a listing show all of each write or none of it.
//!
//! A listing is no snapshot, and files move while a write is published. But if the log is the same before and after
//! it, and published, then nothing has moved. Otherwise the manifests in between say what the listing should be.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use datafusion::common::Result;
use futures::future::try_join_all;
use quick_cache::sync::Cache;

use super::files::Files;
use super::log::{Head, Log, Manifest, Recorded};
use super::names::{LOG_FOLDER, has_shape, is_written_by_collet, join, parent, with_tables_above};
use super::staging::Staging;
use crate::listing::Listed;
use crate::location::is_within;
use crate::store::{Pinned, Store};

const REMEMBERED_LOGS: usize = 4096;

/// What was last seen of each log. That stands for a look before the listing, and so saves listing twice.
pub struct Logs(Cache<String, Arc<Seen>>);

struct Seen {
    head: Head,
    at: Instant,
    recorded: Option<Recorded>,
}

/// What a walk from one folder has found.
#[derive(Default)]
pub struct Walked {
    pub files: Vec<Listed>,
    /// The folders that have a log.
    pub logs: BTreeSet<String>,
    /// What the first folder's log says of the files, if it describes them all.
    pub recorded: Option<Recorded>,
}

impl Default for Logs {
    fn default() -> Self {
        Logs(Cache::new(REMEMBERED_LOGS))
    }
}

impl fmt::Debug for Logs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Logs").field(&self.0.len()).finish()
    }
}

impl Logs {
    /// `walk` lists `base` afresh, and `selects` says whether it would take a file of some path below `base`.
    pub async fn settle<F: Future<Output = Result<Walked>>>(
        &self,
        store: &Store,
        base: &str,
        began: Instant,
        walk: impl Fn() -> F,
        selects: impl Fn(&str) -> bool,
    ) -> Result<Walked> {
        let (files, mut walked) = (Files::new(store.clone()), walk().await?);
        let before = heads(&files, candidates(&files, base, &walked)).await?;
        let known =
            |(folder, head): (&String, &Head)| self.0.get(folder).filter(|it| it.head == *head && it.at < began);
        if before.iter().all(|log| known(log).is_some()) {
            let seen = before.get_key_value(base).and_then(known);
            return Ok(walked.described_by(seen.and_then(|seen| seen.recorded.clone())));
        }

        // In a bucket, this is what lists the files again.
        store.entry(base).await?;
        walked = walk().await?;
        let mut recorded = None;
        for (folder, head) in heads(&files, candidates(&files, base, &walked)).await? {
            let (at, log) = (Instant::now(), Log { files: files.clone(), folder });
            let earlier = before.get(&log.folder).copied().unwrap_or_default();
            let unsettled = earlier.version + u64::from(!earlier.is_pending());
            let mut table = None;
            for version in unsettled.min(head.version)..=head.version {
                let Some(manifest) = log.manifest(version).await? else { continue };
                if version >= unsettled {
                    walked.apply(&log, &manifest, base, &selects);
                }
                table = manifest.table;
            }
            if log.folder == base {
                recorded = table.clone();
            }
            if !head.is_pending() {
                self.0.insert(log.folder, Arc::new(Seen { head, at, recorded: table }));
            }
        }
        Ok(walked.described_by(recorded))
    }
}

/// The folders whose logs may speak of these files. For files that Collet has no part in, there are none.
fn candidates(files: &Files, base: &str, walked: &Walked) -> BTreeSet<String> {
    let mut folders = walked.logs.clone();
    // A log may have been started after the walk passed it, and that of a partition is in a folder above.
    let may_have_log = walked.files.iter().any(|listed| is_written_by_collet(&listed.file.path));
    if may_have_log || files.is_local(base) {
        let is_possible = |folder: &&str| {
            let area = join(folder, LOG_FOLDER);
            (!files.is_local(base) || std::path::Path::new(&area).is_dir()) && files.store.check(&area).is_ok()
        };
        folders.extend(with_tables_above(base).filter(is_possible).map(str::to_owned));
    }
    folders
}

/// The last commit of each folder that has any.
async fn heads(files: &Files, folders: BTreeSet<String>) -> Result<BTreeMap<String, Head>> {
    let head = async |folder: String| {
        let log = Log { files: files.clone(), folder };
        log.list().await.map(|area| (log.folder, Head::of(&area)))
    };
    Ok(try_join_all(folders.into_iter().map(head)).await?.into_iter().filter(|(_, head)| head.version > 0).collect())
}

impl Walked {
    fn apply(&mut self, log: &Log, manifest: &Manifest, base: &str, selects: impl Fn(&str) -> bool) {
        let paths = manifest.removed.iter().chain(manifest.added.iter().map(|file| &file.path));
        let named: BTreeSet<_> = paths.map(|path| join(&log.folder, path)).collect();
        self.files.retain(|listed| !named.contains(&listed.file.path));
        let staging = Staging::of(&log.area(), manifest.write);
        for added in &manifest.added {
            let path = join(&log.folder, &added.path);
            if is_within(&path, base) && selects(path[base.len()..].trim_start_matches('/')) {
                let folders = parent(&path).unwrap_or(base)[base.len()..].to_owned();
                self.files
                    .push(Listed { file: Pinned::moving(staging.file(&added.staged), path, added.bytes), folders });
            }
        }
        self.files.sort_by(|a, b| a.file.path.cmp(&b.file.path));
    }

    /// Files that something else has put in the folder may have other columns.
    fn described_by(self, recorded: Option<Recorded>) -> Walked {
        let describes_all = |recorded: &Recorded| self.files.iter().all(|it| has_shape(&it.file.path, recorded.id));
        Walked { recorded: recorded.filter(describes_all), ..self }
    }
}
