//! Writes history and journals to the metastore, in order and off the path of any query.
//!
//! These writes are not synced. They survive the death of the process, and the last few may not survive the machine's.

use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::thread::JoinHandle;

use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Error;
use crate::metastore::{Metastore, Sync};

type Job = Box<dyn FnOnce(&Metastore) -> Result<(), Error> + Send>;

pub struct Archive {
    store: Arc<Metastore>,
    /// `None` once closed.
    writer: Mutex<Option<(Sender<Job>, JoinHandle<()>)>>,
}

impl Archive {
    pub fn start(store: Arc<Metastore>) -> Arc<Self> {
        let ((sender, jobs), own) = (channel::<Job>(), Arc::clone(&store));
        let thread = std::thread::spawn(move || {
            // Queries are answered without an archive, so they need not fail with it.
            jobs.into_iter().filter_map(|job| job(&own).err()).for_each(|error| tracing::warn!("{error}"));
        });
        Arc::new(Self { store, writer: Mutex::new(Some((sender, thread))) })
    }

    pub fn load<T: DeserializeOwned>(&self, prefix: &str) -> Result<Vec<(String, T)>, Error> {
        self.store.scan(prefix)
    }

    pub fn put(&self, key: String, value: impl Serialize + Send + 'static) {
        self.send(Box::new(move |store| store.put(&key, &value, Sync::Later)));
    }

    pub fn delete(&self, key: String) {
        self.send(Box::new(move |store| store.delete(&key, Sync::Later)));
    }

    fn send(&self, job: Job) {
        // The thread ends only after the sender has gone.
        drop(self.writer.lock().as_ref().map(|(sender, _)| sender.send(job)));
    }

    /// Finishes the writes so far, and ignores later ones.
    pub fn close(&self) {
        if let Some((sender, thread)) = self.writer.lock().take() {
            drop(sender);
            drop(thread.join());
        }
    }
}

impl Drop for Archive {
    fn drop(&mut self) {
        self.close();
    }
}
