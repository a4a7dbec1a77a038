//! Finishes an aggregate whose groups do not fit in memory, with DataFusion's, which is slower but can spill.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode, PhysicalGroupBy};
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, SpillMetrics};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use datafusion::physical_plan::{ExecutionPlan, SpillManager};
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;

use super::key_columns;
use super::phase::{Phase, Table};
use crate::program::spilled_bytes;
use crate::task::{Batches, Task};

/// The table's states go to disk first, so that DataFusion has the memory that they took.
pub(super) fn finish_on_disk(
    phase: &Phase,
    mut table: Table,
    rest: Batches,
    memory: MemoryReservation,
    context: Arc<TaskContext>,
) -> Result<Batches> {
    let (schema, library) = (&phase.states, &phase.library);
    let metrics = SpillMetrics::new(&ExecutionPlanMetricsSet::new(), 0);
    let disk = SpillManager::new(context.runtime_env(), metrics.clone(), Arc::clone(schema));
    let mut file = disk.create_in_progress_file("an aggregate")?;
    for states in table.drain(None, context.session_config().batch_size())? {
        file.append_batch(&collet_shuffle::compact(&states?)?)?;
    }
    drop(memory);
    let held = file.finish()?.map(|file| disk.read_spill_as_stream(file, None)).transpose()?;
    let all = stream::iter(held).flatten().chain(rest.map(move |batch| table.pass(&batch?)));
    let states = Arc::new(States { schema: Arc::clone(schema), batches: Mutex::new(Some(all.boxed())) });
    let plan = AggregateExec::try_new(
        AggregateMode::Final,
        PhysicalGroupBy::new_single(key_columns(schema, phase.keys)),
        library.aggr_expr().to_vec(),
        vec![None; library.aggr_expr().len()],
        Arc::new(StreamingTableExec::try_new(Arc::clone(schema), vec![states], None, [], false, None)?),
        library.input_schema(),
    )?;
    Ok(Box::pin(async_stream::try_stream! {
        let mut batches = plan.execute(0, Arc::clone(&context))?;
        while let Some(batch) = batches.try_next().await? {
            yield batch;
        }
        if let Ok(task) = Task::of(&context) {
            task.spill_bytes.fetch_add(metrics.spilled_bytes.value() as u64 + spilled_bytes(&plan), Relaxed);
        }
    }))
}

/// A stream as the leaf of a plan that runs once.
struct States {
    schema: SchemaRef,
    batches: Mutex<Option<Batches>>,
}

impl fmt::Debug for States {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("States").finish_non_exhaustive()
    }
}

impl PartitionStream for States {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let batches = stream::iter(self.batches.lock().take()).flatten();
        Box::pin(RecordBatchStreamAdapter::new(Arc::clone(&self.schema), batches))
    }
}
