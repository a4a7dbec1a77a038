//! Segment files: the private folder that holds them, and their blocking I/O.
//!
//! Each attempt that spills has one append-only file, so releasing it deletes a whole file. A file is open only
//! during one job, and few jobs run at once, so open descriptors do not grow with the number of attempts.

use std::fs::{self, File, OpenOptions, Permissions};
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use futures::future::BoxFuture;
use tempfile::TempDir;
use tokio::sync::Semaphore;

use crate::Fault;

const CONCURRENT_JOBS: usize = 16;
const WRITE_BUFFER_BYTES: usize = 128 << 10;

pub(crate) struct Disk {
    folder: TempDir,
    jobs: Semaphore,
    next_file: AtomicU64,
    bytes: AtomicU64,
    files: AtomicU64,
}

impl Disk {
    pub(crate) fn new(parent: &Path) -> io::Result<Arc<Self>> {
        fs::create_dir_all(parent)?;
        let private = Permissions::from_mode(0o700);
        let folder = tempfile::Builder::new().prefix("collet-shuffle-").permissions(private).tempdir_in(parent)?;
        let jobs = Semaphore::new(CONCURRENT_JOBS);
        Ok(Arc::new(Self { folder, jobs, next_file: 0.into(), bytes: 0.into(), files: 0.into() }))
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    pub(crate) fn files(&self) -> u64 {
        self.files.load(Relaxed)
    }

    /// Names a segment. Its file appears with the first append.
    pub(crate) fn segment(self: &Arc<Self>) -> Arc<Segment> {
        let path = self.folder.path().join(format!("{}.segment", self.next_file.fetch_add(1, Relaxed)));
        Arc::new(Segment { disk: self.clone(), path, exists: false.into(), bytes: 0.into() })
    }

    /// Starts blocking I/O off the async threads. It runs whether or not its result is awaited.
    pub(crate) fn run<T: Send + 'static>(
        self: &Arc<Self>,
        job: impl FnOnce() -> Result<T, Fault> + Send + 'static,
    ) -> BoxFuture<'static, Result<T, Fault>> {
        let disk = self.clone();
        let job = tokio::task::spawn_blocking(move || {
            // Waiting here, not in the caller's future, means that a stalled caller never sits on a permit.
            let _permit = futures::executor::block_on(disk.jobs.acquire());
            job()
        });
        Box::pin(async { job.await.map_err(|error| Fault::Disk(format!("spill I/O stopped: {error}")))? })
    }
}

/// One attempt's spilled bytes. Dropping it deletes the file.
pub(crate) struct Segment {
    disk: Arc<Disk>,
    path: PathBuf,
    exists: AtomicBool,
    bytes: AtomicU64,
}

impl Segment {
    pub(crate) fn append(&self, chunks: &[Bytes]) -> Result<(), Fault> {
        self.try_append(chunks).map_err(|error| {
            let folder = self.disk.folder.path().display();
            Fault::Disk(format!("cannot spill to {folder}: {error}. Use another --spill-dir, or more --memory"))
        })
    }

    fn try_append(&self, chunks: &[Bytes]) -> io::Result<()> {
        // Creating only once keeps a file that something else deleted from coming back with the wrong offsets.
        let is_new = !self.exists.load(Relaxed);
        let file = OpenOptions::new().append(true).create(is_new).mode(0o600).open(&self.path)?;
        self.exists.store(true, Relaxed);
        self.disk.files.fetch_add(is_new.into(), Relaxed);

        let mut file = BufWriter::with_capacity(WRITE_BUFFER_BYTES, file);
        chunks.iter().try_for_each(|chunk| file.write_all(chunk))?;
        file.flush()?;
        let bytes = chunks.iter().map(|chunk| chunk.len() as u64).sum();
        self.bytes.fetch_add(bytes, Relaxed);
        self.disk.bytes.fetch_add(bytes, Relaxed);
        Ok(())
    }

    pub(crate) fn open(&self) -> io::Result<File> {
        File::open(&self.path)
    }
}

/// Fails with [`io::ErrorKind::UnexpectedEof`] if the file ends before `extent` does.
pub(crate) fn read_extent(mut file: &File, extent: Range<u64>) -> io::Result<Bytes> {
    let len = extent.end - extent.start;
    let mut data = Vec::with_capacity(len as usize);
    file.seek(SeekFrom::Start(extent.start))?;
    if (file.take(len).read_to_end(&mut data)? as u64) < len {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok(data.into())
}

impl Drop for Segment {
    fn drop(&mut self) {
        if !*self.exists.get_mut() {
            return;
        }
        if let Err(error) = fs::remove_file(&self.path) {
            tracing::warn!("cannot delete the spill file {}: {error}", self.path.display());
        }
        self.disk.bytes.fetch_sub(*self.bytes.get_mut(), Relaxed);
        self.disk.files.fetch_sub(1, Relaxed);
    }
}
