//! One shuffle node: its index, its disk, and its membership of a cluster.

use std::path::Path;
use std::sync::Arc;

use collet_proto::link::{HEARTBEAT, WorkerLink};
use collet_proto::wire::{from_worker, to_worker};
use collet_proto::{Scope, wire};
use futures::StreamExt;
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::time::MissedTickBehavior;

use crate::disk::Disk;
use crate::index::{Index, Output};
use crate::{ShuffleError, server};

/// One node's blocks: in memory up to the budget, then in segment files.
pub struct Store {
    pub(crate) memory_limit: u64,
    pub(crate) index: Mutex<Index>,
    pub(crate) disk: Arc<Disk>,
}

impl Store {
    /// Spills to a fresh subfolder of `spill_dir`, which goes when the store does.
    pub fn new(memory_bytes: u64, spill_dir: &Path) -> Result<Arc<Self>, ShuffleError> {
        let disk = Disk::new(spill_dir).map_err(|error| {
            ShuffleError::Start(format!("cannot write to {}: {error}. Use another --spill-dir", spill_dir.display()))
        })?;
        Ok(Arc::new(Self { memory_limit: memory_bytes, index: Mutex::default(), disk }))
    }

    pub fn usage(&self) -> wire::Usage {
        let memory_bytes = self.index.lock().memory_bytes();
        wire::Usage { memory_bytes, spill_bytes: self.disk.bytes(), spill_files: self.disk.files() }
    }

    /// Frees the outputs in `scope`, finished or not, and refuses later writes to it.
    pub fn release(&self, scope: Scope) {
        let released = self.index.lock().release(scope);
        drop(released);
    }

    /// Serves this store over gRPC, until the future is dropped.
    pub async fn serve(self: Arc<Self>, listener: TcpListener) -> Result<(), ShuffleError> {
        server::serve(self, listener).await
    }

    /// Reports to a coordinator and obeys its releases. When the link ends, frees everything and returns.
    pub async fn work(&self, mut link: WorkerLink, address: String) {
        let coordinator = link.sender();
        let role = wire::Role::Shuffle.into();
        let hello = wire::Hello { role, address, memory_bytes: self.memory_limit, ..wire::Hello::default() };
        coordinator.send(from_worker::Message::Hello(hello));

        let mut heartbeat = tokio::time::interval(HEARTBEAT);
        heartbeat.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                _ = heartbeat.tick() => {}
                order = link.incoming.next() => {
                    let Some(order) = order else { break };
                    if let Some(to_worker::Message::Release(wire::Release { scope: Some(scope) })) = order.message {
                        let released = self.index.lock().release(scope.into());
                        free(released).await;
                    }
                }
            }
            coordinator.send(from_worker::Message::Heartbeat(self.usage()));
        }
        let everything = self.index.lock().clear();
        free(everything).await;
    }
}

/// Deleting large files takes long enough to hold up an async thread.
async fn free(outputs: Vec<Output>) {
    if !outputs.is_empty() {
        // This fails only when the runtime is shutting down, which drops the outputs too.
        let _ = tokio::task::spawn_blocking(|| drop(outputs)).await;
    }
}
