//! The coordinator's half of a write: holds its lease while tasks run, and then commits their files or removes them.

use datafusion::common::{DataFusionError, Result, exec_datafusion_err, exec_err, plan_datafusion_err};
use datafusion::execution::SendableRecordBatchStream;
use futures::TryStreamExt;
use tokio_util::sync::CancellationToken;

use super::encoder::Encoder;
use super::files::Files;
use super::log::{Added, FORMAT, Head, Log, Manifest, Recorded};
use super::names::{SCRATCH_FOLDER, WriteId, data_file, join, parent};
use super::shape::Shape;
use super::sink::{Sink, Staged};
use super::staging::{RENEWAL, Staging};
use super::target::{Mode, Target};
use super::{managed, named};

/// Each try that fails has lost to another write that succeeded.
const MOST_TRIES: usize = 200;

/// A write that has been planned, and has not touched anything yet.
pub struct Write {
    pub(super) target: Target,
    /// `None` if the write only removes.
    pub(super) shape: Option<Shape>,
    pub(super) staging: Staging,
}

/// A write that has committed.
#[derive(Debug)]
pub struct Written {
    pub rows: u64,
    /// Why other engines do not see all of it yet.
    pub unpublished: Option<DataFusionError>,
}

/// Why a write is not known to have committed.
enum Setback {
    /// Its files can go.
    Failed(DataFusionError),
    /// The manifest may be there, or still on its way, so its files must stay.
    InDoubt(DataFusionError),
}

impl From<DataFusionError> for Setback {
    fn from(error: DataFusionError) -> Self {
        Setback::Failed(error)
    }
}

impl Write {
    pub(super) fn new(target: Target, shape: Shape) -> Result<Write> {
        let (path, write) = (&target.log.folder, WriteId::random());
        let staging = if target.is_one_file {
            let beside = parent(path).ok_or_else(|| plan_datafusion_err!("{path} is not a file's name"))?;
            Staging::of(&join(beside, SCRATCH_FOLDER), write)
        } else {
            Staging { area: target.log.area(), write, makes_parent: target.is_missing }
        };
        // Executors check nothing for themselves.
        target.log.files.store.check(&staging.area)?;
        Ok(Write { target, shape: Some(shape), staging })
    }

    /// What the query must end in.
    pub fn sink(&self) -> Sink {
        let mut shape = self.shape.clone().expect("a write that only removes is never handed out");
        // The parts of one file get their header when they are joined.
        shape.encoding.has_header &= !self.target.is_one_file;
        let (store, location) = (self.target.store.clone(), self.target.log.folder.clone());
        Sink { shape, store, staging: Some(self.staging.clone()), location }
    }

    pub(super) fn files(&self) -> &Files {
        &self.target.log.files
    }

    /// `reports` is the result of a query that ends in [`Self::sink`], and starts when it is polled.
    ///
    /// `cancel` is heeded until the commit begins. Dropping the future is as safe as a crash, and as untidy.
    pub async fn run(self, reports: SendableRecordBatchStream, cancel: CancellationToken) -> Result<Written> {
        let announcement = managed::announcement(&self.target);
        let work = async {
            if let Some(path) = &announcement {
                self.files().put_in_shared_folder(path).await?;
            }
            self.staging.renew(self.files()).await?;
            tokio::select! {
                outcome = self.stage_and_commit(reports, &cancel) => outcome,
                never = self.keep_lease() => never,
            }
        };
        let outcome = match work.await {
            Ok(written) => Ok(written),
            Err(Setback::InDoubt(error)) => return Err(error),
            Err(Setback::Failed(error)) => {
                // The first error is the one to report, and a later write removes whatever this leaves.
                _ = self.staging.remove(self.files()).await;
                Err(error)
            }
        };
        if let Some(path) = announcement {
            _ = self.files().delete([path.clone()]).await;
            parent(&path).into_iter().for_each(|area| self.files().remove_if_empty(area));
        }
        outcome
    }

    async fn keep_lease<T>(&self) -> T {
        loop {
            tokio::time::sleep(RENEWAL).await;
            // A lease outlasts several failures, and the commit finds out if it has not.
            _ = self.staging.renew(self.files()).await;
        }
    }

    async fn stage_and_commit(
        &self,
        reports: SendableRecordBatchStream,
        cancel: &CancellationToken,
    ) -> Result<Written, Setback> {
        let cancelled = || exec_datafusion_err!("the write was cancelled");
        let reports = cancel.run_until_cancelled(reports.try_collect::<Vec<_>>()).await.ok_or_else(cancelled)??;
        let mut staged: Vec<_> = reports.iter().flat_map(Staged::from_batch).collect();
        let rows = staged.iter().map(|file| file.rows).sum();
        let Some(shape) = self.shape.as_ref().filter(|_| self.target.is_one_file) else {
            staged.extend(self.placeholder(&staged).await?);
            return Ok(Written { rows, unpublished: self.commit(&staged).await?.err() });
        };
        let joined = cancel.run_until_cancelled(named::join_parts(self, shape, &staged)).await;
        named::commit(self, &joined.ok_or_else(cancelled)??).await?;
        Ok(Written { rows, unpublished: None })
    }

    /// A file without rows, from which other engines can take an empty table's columns.
    async fn placeholder(&self, staged: &[Staged]) -> Result<Option<Staged>> {
        let is_needed = |shape: &&Shape| staged.is_empty() && shape.partitioned_by.is_empty();
        let Some(shape) = self.shape.as_ref().filter(is_needed).filter(|_| self.target.mode != Mode::Append) else {
            return Ok(None);
        };
        let bytes = Encoder::new(&shape.encoding, &shape.in_files()?.1)?.finish().await?;
        if bytes.is_empty() {
            return Ok(None);
        }
        let file = Staged { name: "empty.tmp".into(), folders: String::new(), rows: 0, bytes: bytes.len() as u64 };
        self.files().put(&self.staging.file(&file.name), bytes).await?;
        Ok(Some(file))
    }

    /// Gives the outcome of publishing.
    async fn commit(&self, staged: &[Staged]) -> Result<Result<()>, Setback> {
        let log @ Log { files, folder } = &self.target.log;
        for _ in 0..MOST_TRIES {
            let area = log.list().await?;
            let head = Head::of(&area);
            let last = log.manifest(head.version).await?;
            if let Some(last) = last.as_ref().filter(|_| head.is_pending()) {
                log.publish(head.version, last).await?;
                continue;
            }
            self.check_conflict(head.version, last.as_ref())?;
            // Only a commit can sweep these files away, and one after this check would take the version.
            self.staging.verify(files, staged).await?;
            let abandoned = self.staging.dead_neighbours(files, &area).await?;
            let (version, manifest) = (head.version + 1, self.manifest(head.version + 1, staged, abandoned));
            for file in &manifest.added {
                files.check_place(folder, &file.path)?;
            }
            match log.commit(version, &manifest).await {
                Ok(true) => {
                    let published = log.publish(version, &manifest).await;
                    _ = log.trim(&area).await;
                    return Ok(published);
                }
                Ok(false) => {}
                Err(error) => {
                    let doubt = "the write may or may not have committed, so look at the table before repeating it";
                    return Err(Setback::InDoubt(error.context(doubt)));
                }
            }
        }
        Ok(exec_err!("{MOST_TRIES} other writes to {folder} came first; nothing was written, so try again")?)
    }

    /// An append needs only the columns to be as they were. Any other write must not lose rows that it never saw.
    fn check_conflict(&self, version: u64, last: Option<&Manifest>) -> Result<()> {
        let is_same_table = last.and_then(|last| last.table.as_ref()) == self.target.recorded.as_ref();
        let is_abandoned = last.is_some_and(|last| last.abandoned.contains(&self.staging.write));
        if is_same_table && !is_abandoned && (self.target.mode == Mode::Append || version == self.target.version) {
            return Ok(());
        }
        let folder = &self.target.log.folder;
        exec_err!("another write changed {folder} after this one began; nothing was written, so run it again")
    }

    fn manifest(&self, version: u64, staged: &[Staged], abandoned: Vec<WriteId>) -> Manifest {
        let (write, before) = (self.staging.write, &self.target.recorded);
        let same = before.as_ref().filter(|before| Some(&before.shape) == self.shape.as_ref());
        let id = same.map_or(write, |same| same.id);
        let table = match self.target.mode {
            Mode::Append => before.clone(),
            _ => self.shape.clone().map(|shape| Recorded { id, shape, managed: self.target.is_managed }),
        };
        let extension = self.shape.as_ref().map(|shape| shape.encoding.full_extension()).unwrap_or_default();
        let added = staged.iter().enumerate().map(|(index, file)| Added {
            staged: file.name.clone(),
            path: join(&file.folders, &data_file(version, index, write, id, &extension)),
            bytes: file.bytes,
        });
        let removed = self.target.existing.clone();
        Manifest { format: FORMAT, write, table, added: added.collect(), removed, abandoned }
    }

    /// Commits the removal of the target's existing files, and of its columns.
    pub(super) async fn remove(target: Target) -> Result<()> {
        let staging = Staging::of(&target.log.area(), WriteId::random());
        match (Write { target, shape: None, staging }).commit(&[]).await {
            Ok(published) => published,
            Err(Setback::Failed(error) | Setback::InDoubt(error)) => Err(error),
        }
    }
}
