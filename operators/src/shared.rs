//! What the tasks of one stage make once on each executor: fetched rows, join tables and key sets.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use arrow::datatypes::SchemaRef;
use collet_proto::wire;
use collet_shuffle::batch_bytes;
use datafusion::common::Result;
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use futures::{Stream, StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use crate::conform;
use crate::join::JoinTable;
use crate::key_set::KeySet;
use crate::task::{Batches, Task};

#[derive(Default)]
pub struct Shared {
    /// By the stage that produced them.
    rows: Once<Held<RecordBatch>>,
    /// By join.
    pub(crate) tables: Once<Held<JoinTable>>,
    /// By key filter.
    pub(crate) key_sets: Once<Held<KeySet>>,
}

impl Task {
    /// The whole output of a finished stage, as one batch whose rows are in the same order on every executor.
    pub(crate) async fn broadcast(
        &self,
        input: &wire::ShuffleInput,
        schema: SchemaRef,
        context: &TaskContext,
    ) -> Result<Batches> {
        let fetch =
            collect(self.read_shuffle(input, Arc::clone(&schema)), &schema, reserve("a broadcast input", context));
        let rows = self.shared.rows.get(input.stage, fetch).await?;
        // Readers of one stage may have their own names for its columns.
        Ok(stream::iter([conform(&rows.value, &schema)]).boxed())
    }
}

/// A value, and its claim on the executor's memory.
pub(crate) struct Held<T> {
    pub value: T,
    pub memory: MemoryReservation,
}

pub(crate) fn reserve(purpose: &str, context: &TaskContext) -> MemoryReservation {
    MemoryConsumer::new(purpose).register(context.memory_pool())
}

/// Joins a stream into one batch, and fails as soon as it outgrows the memory budget.
pub(crate) async fn collect(
    mut stream: impl Stream<Item = Result<RecordBatch>> + Unpin,
    schema: &SchemaRef,
    memory: MemoryReservation,
) -> Result<Held<RecordBatch>> {
    let mut batches = Vec::new();
    while let Some(batch) = stream.try_next().await? {
        memory.try_grow(batch_bytes(&batch) as usize)?;
        batches.push(batch);
    }
    Ok(Held { value: concat_batches(schema, &batches)?, memory })
}

/// Values that the first task to need them makes, while the others wait.
pub(crate) struct Once<T>(Mutex<HashMap<u32, Arc<OnceCell<Arc<T>>>>>);

impl<T> Default for Once<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> Once<T> {
    /// If the task that is making the value fails or is cancelled, a waiting one takes over.
    pub async fn get(&self, key: u32, make: impl Future<Output = Result<T>>) -> Result<Arc<T>> {
        let cell = Arc::clone(self.0.lock().entry(key).or_default());
        cell.get_or_try_init(|| async { make.await.map(Arc::new) }).await.cloned()
    }
}
