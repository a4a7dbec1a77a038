//! Puts each partition's rows together and in order.
//!
//! Partitions need not follow any order among themselves, so rows are dealt to them by a hash, and only then sorted,
//! a partition at a time. Rows that do not fit in memory go to DataFusion's sort, which can spill.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use arrow::array::{ArrayRef, RecordBatch, UInt32Array};
use arrow::compute::{SortOptions, concat_batches, take_record_batch};
use arrow::datatypes::SchemaRef;
use arrow::row::{RowConverter, SortField};
use collet_shuffle::batch_bytes;
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{LexOrdering, PhysicalSortExpr};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use parking_lot::Mutex;

use super::Exprs;
use crate::leaders::Partitions;
use crate::program::spilled_bytes;
use crate::shared::reserve;
use crate::task::{Batches, Task, evaluate};

/// A task cannot be cancelled in the middle of a sort, so one is kept to a second or so.
const MOST_BYTES: usize = 512 << 20;
/// What a row's entry and its partition's take while rows are sorted.
const ENTRY_BYTES: usize = 64;

#[derive(Clone)]
pub(super) struct Keys {
    pub partition: Exprs,
    pub order: Exprs,
    /// One for each of `order`.
    pub options: Vec<SortOptions>,
}

impl Keys {
    pub fn sort(self, mut input: SendableRecordBatchStream, context: Arc<TaskContext>) -> Batches {
        if self.partition.is_empty() && self.order.is_empty() {
            return input.boxed();
        }
        Box::pin(async_stream::try_stream! {
            let (schema, memory) = (input.schema(), reserve("a window's sort", &context));
            let (mut held, mut fits) = (Vec::new(), true);
            while fits {
                let Some(batch) = input.try_next().await? else { break };
                // The rows, their copy as one batch, and their keys.
                let bytes = 3 * batch_bytes(&batch) as usize + ENTRY_BYTES * batch.num_rows();
                fits = memory.size() + bytes <= MOST_BYTES && memory.try_grow(bytes).is_ok();
                held.push(batch);
            }
            if fits {
                let rows = concat_batches(&schema, &held)?;
                drop(held);
                let order = self.order_of(&rows)?;
                memory.resize(memory.size().min(batch_bytes(&rows) as usize + size_of_val(order.as_slice())));
                for part in order.chunks(context.session_config().batch_size()) {
                    yield take_record_batch(&rows, &UInt32Array::from(part.to_vec()))?;
                }
            } else {
                drop(memory);
                let all = RecordBatchStreamAdapter::new(Arc::clone(&schema), stream::iter(held).map(Ok).chain(input));
                let plan = self.spilling(Resumed { schema, rows: Mutex::new(Some(Box::pin(all))) })?;
                let mut sorted = plan.execute(0, Arc::clone(&context))?;
                while let Some(batch) = sorted.try_next().await? {
                    yield batch;
                }
                Task::of(&context)?.spill_bytes.fetch_add(spilled_bytes(&plan), Relaxed);
            }
        })
    }

    /// The numbers of the rows, with partitions in the order that they first appear. Ties keep their order.
    fn order_of(&self, rows: &RecordBatch) -> Result<Vec<u32>> {
        let mut partitions = Partitions::default();
        let numbers = partitions.number(&evaluate(&self.partition, rows)?, rows.num_rows())?;
        let mut ends = vec![0_usize; partitions.count()];
        numbers.iter().for_each(|&number| ends[number] += 1);
        ends.iter_mut().fold(0, |start, count| start + std::mem::replace(count, start));
        let mut order = vec![0_u32; rows.num_rows()];
        for (row, number) in (0..).zip(numbers) {
            order[ends[number]] = row;
            ends[number] += 1;
        }
        if self.order.is_empty() {
            return Ok(order);
        }
        let keys = evaluate(&self.order, rows)?;
        let field = |(key, &options): (&ArrayRef, _)| SortField::new_with_options(key.data_type().clone(), options);
        let keys = RowConverter::new(keys.iter().zip(&self.options).map(field).collect())?.convert_columns(&keys)?;
        let key = |row: u32| keys.row(row as usize).data();
        let mut entries = Vec::new();
        for (start, end) in [0].into_iter().chain(ends).tuple_windows() {
            entries.clear();
            entries.extend(order[start..end].iter().map(|&row| (prefix(key(row)), row)));
            entries.sort_unstable_by(|a, b| a.0.cmp(&b.0).then_with(|| key(a.1).cmp(key(b.1))).then(a.1.cmp(&b.1)));
            order[start..end].iter_mut().zip(&entries).for_each(|(place, entry)| *place = entry.1);
        }
        Ok(order)
    }

    fn spilling(&self, rows: Resumed) -> Result<SortExec> {
        let partition = self.partition.iter().cloned().map(PhysicalSortExpr::new_default);
        let order =
            self.order.iter().zip(&self.options).map(|(key, &options)| PhysicalSortExpr::new(key.clone(), options));
        let keys =
            LexOrdering::new(partition.chain(order)).ok_or_else(|| internal_datafusion_err!("a sort has no keys"))?;
        let rows = StreamingTableExec::try_new(Arc::clone(&rows.schema), vec![Arc::new(rows)], None, [], false, None)?;
        Ok(SortExec::new(keys, Arc::new(rows)))
    }
}

/// The start of a key, which settles most comparisons without a look at the rest.
fn prefix(key: &[u8]) -> u128 {
    let (mut bytes, length) = ([0; 16], key.len().min(16));
    bytes[..length].copy_from_slice(&key[..length]);
    u128::from_be_bytes(bytes)
}

/// A stream that has been started, as the source of a plan that runs once.
struct Resumed {
    schema: SchemaRef,
    rows: Mutex<Option<SendableRecordBatchStream>>,
}

impl fmt::Debug for Resumed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Resumed").finish_non_exhaustive()
    }
}

impl PartitionStream for Resumed {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        self.rows.lock().take().unwrap_or_else(|| {
            let error = stream::iter([Err(internal_datafusion_err!("a window's rows were read twice"))]);
            Box::pin(RecordBatchStreamAdapter::new(Arc::clone(&self.schema), error))
        })
    }
}
