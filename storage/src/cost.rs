//! Counts what a statement or a task asks of its stores.

use std::ops::AddAssign;
use std::sync::Arc;

use parking_lot::Mutex;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cost {
    /// Sent to object stores, retries and hedges included. A local file takes none.
    pub requests: u64,
    /// Read from stores and local files.
    pub bytes: u64,
    pub retries: u64,
    pub hedges: u64,
    /// Column chunks that the data cache supplied.
    pub cache_hits: u64,
}

impl AddAssign for Cost {
    fn add_assign(&mut self, other: Cost) {
        self.requests += other.requests;
        self.bytes += other.bytes;
        self.retries += other.retries;
        self.hedges += other.hedges;
        self.cache_hits += other.cache_hits;
    }
}

/// Clones add to one total.
#[derive(Clone, Debug, Default)]
pub struct Meter(Arc<Mutex<Cost>>);

tokio::task_local! {
    /// `object_store` passes nothing of a caller's down to its HTTP client, where retries can be seen.
    static CURRENT: Meter;
}

impl Meter {
    pub fn total(&self) -> Cost {
        *self.0.lock()
    }

    pub(crate) fn count(&self, change: impl FnOnce(&mut Cost)) {
        change(&mut self.0.lock());
    }

    /// Charges this meter for the tables that `work` opens, the reads that it starts and the requests that it sends.
    pub fn watch<T>(&self, work: impl Future<Output = T>) -> impl Future<Output = T> {
        CURRENT.scope(self.clone(), work)
    }

    pub(crate) fn current() -> Meter {
        CURRENT.try_with(Meter::clone).unwrap_or_default()
    }
}
