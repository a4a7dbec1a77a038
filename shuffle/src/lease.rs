//! Keeps a node's data for a while after its coordinator has gone, so that a restarted one can resume from it.

use std::iter;
use std::sync::{Arc, Weak};
use std::time::Duration;

use collet_proto::link::HEARTBEAT;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio_util::task::AbortOnDropHandle;

use crate::Store;
use crate::store::free;

pub(crate) struct Lease {
    term: Duration,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    links: usize,
    /// Runs while there is no link.
    timer: Option<AbortOnDropHandle<()>>,
}

impl Lease {
    pub(crate) fn new(term: Duration) -> Self {
        Self { term, state: Mutex::default() }
    }
}

/// Stands for one link to a coordinator. The lease runs from when the last of these is dropped.
pub(crate) struct Tenancy<'a> {
    store: &'a Arc<Store>,
    runtime: Handle,
}

impl<'a> Tenancy<'a> {
    pub(crate) fn begin(store: &'a Arc<Store>) -> Self {
        let mut state = store.lease.state.lock();
        *state = State { links: state.links + 1, timer: None };
        Self { store, runtime: Handle::current() }
    }
}

impl Drop for Tenancy<'_> {
    fn drop(&mut self) {
        let mut state = self.store.lease.state.lock();
        state.links -= 1;
        if state.links == 0 {
            let timer = self.runtime.spawn(expire(Arc::downgrade(self.store), self.store.lease.term));
            state.timer = Some(AbortOnDropHandle::new(timer));
        }
    }
}

/// Repeats, because tasks that outlive their coordinator may still be writing.
async fn expire(store: Weak<Store>, term: Duration) {
    for pause in iter::once(term).chain(iter::repeat(term.max(HEARTBEAT))) {
        tokio::time::sleep(pause).await;
        let Some(store) = store.upgrade() else { return };
        // Under this lock, so that a coordinator that has just joined keeps what it was told is here.
        let state = store.lease.state.lock();
        if state.links == 0 {
            free(store.index.lock().clear());
        }
    }
}
