//! Counts what a statement or a task asks of its stores.

use std::sync::Arc;

use collet_proto::wire::Cost;
use parking_lot::Mutex;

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

    /// The meter that watches the caller, or else a new one.
    pub fn current() -> Meter {
        CURRENT.try_with(Meter::clone).unwrap_or_default()
    }
}
