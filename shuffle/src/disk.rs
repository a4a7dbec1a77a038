//! Segment files: the private folder that holds them, and their blocking I/O.
//!
//! Each attempt that spills has one append-only file, so releasing it deletes a whole file. A file is open only
//! during one job, and few jobs run at once, so open descriptors do not grow with the number of attempts.
//! Files are deleted on a thread of their own, since a large one can take seconds.

use std::fs::{self, File, OpenOptions, Permissions};
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, mpsc};

use bytes::Bytes;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use tempfile::TempDir;
use tokio::sync::{Notify, oneshot};

use crate::Fault;

/// Fixed and few, because the allocator keeps freed memory for each thread.
const IO_THREADS: usize = 4;
const WRITE_BUFFER_BYTES: usize = 128 << 10;

/// Threads that run jobs in the order given, and end when this is dropped.
pub(crate) struct Crew(mpsc::Sender<Box<dyn FnOnce() + Send>>);

impl Crew {
    fn new(name: &str, threads: usize) -> io::Result<Self> {
        let (sender, jobs) = mpsc::channel();
        let (crew, jobs) = (Self(sender), Arc::new(Mutex::new(jobs)));
        for jobs in std::iter::repeat_n(jobs, threads) {
            let jobs = std::iter::from_fn(move || jobs.lock().recv().ok());
            std::thread::Builder::new().name(name.to_owned()).spawn(|| jobs.for_each(|job| job()))?;
        }
        Ok(crew)
    }

    pub(crate) fn start(&self, job: impl FnOnce() + Send + 'static) {
        // Only a panic ends a thread early, and whoever awaits the job then hears that it was dropped.
        let _ = self.0.send(Box::new(job));
    }
}

pub(crate) struct Disk {
    folder: TempDir,
    io: Crew,
    pub(crate) janitor: Crew,
    next_file: AtomicU64,
    /// Shared with the janitor, who must not keep the folder alive.
    tally: Arc<Tally>,
}

#[derive(Default)]
struct Tally {
    bytes: AtomicU64,
    files: AtomicU64,
    doomed_files: AtomicU64,
    swept: Notify,
}

impl Disk {
    pub(crate) fn new(parent: &Path) -> io::Result<Arc<Self>> {
        fs::create_dir_all(parent)?;
        let private = Permissions::from_mode(0o700);
        let folder = tempfile::Builder::new().prefix("collet-shuffle-").permissions(private).tempdir_in(parent)?;
        let (io, janitor) = (Crew::new("spill", IO_THREADS)?, Crew::new("spill-janitor", 1)?);
        Ok(Arc::new(Self { folder, io, janitor, next_file: 0.into(), tally: Arc::default() }))
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.tally.bytes.load(Relaxed)
    }

    pub(crate) fn files(&self) -> u64 {
        self.tally.files.load(Relaxed)
    }

    /// Waits until the janitor has next deleted every file that it was given.
    pub(crate) async fn swept(&self) {
        self.tally.swept.notified().await;
    }

    /// Names a segment. Its file appears with the first append.
    pub(crate) fn segment(self: &Arc<Self>) -> Arc<Segment> {
        let path = self.folder.path().join(format!("{}.segment", self.next_file.fetch_add(1, Relaxed)));
        Arc::new(Segment { disk: self.clone(), path, exists: false.into(), bytes: 0.into() })
    }

    /// Starts blocking I/O off the async threads. It runs whether or not its result is awaited.
    pub(crate) fn run<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> Result<T, Fault> + Send + 'static,
    ) -> BoxFuture<'static, Result<T, Fault>> {
        let (sender, result) = oneshot::channel();
        self.io.start(move || drop(sender.send(job())));
        Box::pin(async { result.await.map_err(|_| Fault::Unreadable("its spill I/O has stopped".to_owned()))? })
    }
}

/// One attempt's spilled bytes. Dropping it has the file deleted.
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
            Fault::DiskFull(format!(
                "its spill disk is full or cannot be written, at {folder}: {error}. \
                 Free some space there, or start the node with another --spill-dir or more --memory"
            ))
        })
    }

    fn try_append(&self, chunks: &[Bytes]) -> io::Result<()> {
        // Creating only once keeps a file that something else deleted from coming back with the wrong offsets.
        let is_new = !self.exists.load(Relaxed);
        let file = OpenOptions::new().append(true).create(is_new).mode(0o600).open(&self.path)?;
        self.exists.store(true, Relaxed);
        self.disk.tally.files.fetch_add(is_new.into(), Relaxed);

        let mut file = BufWriter::with_capacity(WRITE_BUFFER_BYTES, file);
        chunks.iter().try_for_each(|chunk| file.write_all(chunk))?;
        file.flush()?;
        let bytes = chunks.iter().map(|chunk| chunk.len() as u64).sum();
        self.bytes.fetch_add(bytes, Relaxed);
        self.disk.tally.bytes.fetch_add(bytes, Relaxed);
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
        let (path, bytes, tally) = (std::mem::take(&mut self.path), *self.bytes.get_mut(), self.disk.tally.clone());
        tally.doomed_files.fetch_add(1, Relaxed);
        self.disk.janitor.start(move || {
            // The file has gone already if the whole folder went with its store.
            if let Err(error) = fs::remove_file(&path)
                && error.kind() != io::ErrorKind::NotFound
            {
                tracing::warn!("cannot delete the spill file {}: {error}", path.display());
            }
            tally.bytes.fetch_sub(bytes, Relaxed);
            tally.files.fetch_sub(1, Relaxed);
            if tally.doomed_files.fetch_sub(1, Relaxed) == 1 {
                tally.swept.notify_one();
            }
        });
    }
}
