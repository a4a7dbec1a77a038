//! Computes the common window functions many partitions at a time.
//!
//! DataFusion's operator keeps a state for each partition and makes a value for each row, which is most of the cost
//! where partitions are small. This one holds only the rows that a frame can still reach, and running totals.

mod functions;
mod sort;

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::buffer::BooleanBuffer;
use arrow::compute::kernels::cmp::distinct;
use arrow::compute::{SortOptions, concat_batches};
use arrow::datatypes::SchemaRef;
use bytes::Bytes;
use collet_shuffle::{batch_bytes, compact};
use datafusion::common::Result;
use datafusion::execution::TaskContext;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::ExecutionPlan;
use futures::TryStreamExt;

use self::functions::{Carry, Layout};
pub use self::functions::{FrameEnd, WindowFunction, WindowKind};
use self::sort::Keys;
use crate::codec::decode_exprs;
use crate::shared::reserve;
use crate::task::{Batches, evaluate};
use crate::write::batch_of;

/// Like a batch on its way through, this much is held without asking a budget that the sort below may have filled.
const UNCLAIMED_BYTES: u64 = 1 << 20;

/// Adds a column for each function. No key of `partition` is a float, whose zeros hash alike but differ.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Window {
    #[prost(bytes = "bytes", repeated, tag = "1")]
    pub partition: Vec<Bytes>,
    #[prost(bytes = "bytes", repeated, tag = "2")]
    pub order: Vec<Bytes>,
    #[prost(message, repeated, tag = "3")]
    pub functions: Vec<WindowFunction>,
    /// These two have an entry for each of `order`.
    #[prost(bool, repeated, tag = "4")]
    pub descending: Vec<bool>,
    #[prost(bool, repeated, tag = "5")]
    pub nulls_first: Vec<bool>,
}

type Exprs = Vec<Arc<dyn PhysicalExpr>>;

impl Window {
    pub(crate) fn execute(
        &self,
        input: &Arc<dyn ExecutionPlan>,
        schema: SchemaRef,
        context: Arc<TaskContext>,
    ) -> Result<Batches> {
        let decode = |exprs: &[Bytes]| decode_exprs(exprs, &input.schema(), &context);
        let function =
            |function: &WindowFunction| Ok((function.clone(), decode(&function.arguments)?, Carry::default()));
        let options = self.descending.iter().zip(&self.nulls_first);
        let options = options.map(|(&descending, &nulls_first)| SortOptions { descending, nulls_first }).collect();
        let keys = Keys { partition: decode(&self.partition)?, order: decode(&self.order)?, options };
        let mut sweep = Sweep {
            keys: keys.clone(),
            functions: self.functions.iter().map(function).collect::<Result<_>>()?,
            schema,
            held: Vec::new(),
            emitted: 0,
        };
        let (memory, batch_rows) =
            (reserve("a window over whole partitions", &context), context.session_config().batch_size());
        let mut batches = keys.sort(input.execute(0, Arc::clone(&context))?, context);
        Ok(Box::pin(async_stream::try_stream! {
            let (mut is_last, mut waiting, mut fresh, mut bytes) = (false, 0, 0, 0_u64);
            while !is_last {
                match batches.try_next().await? {
                    Some(batch) => {
                        memory.try_resize(bytes.saturating_sub(UNCLAIMED_BYTES) as usize)?;
                        (fresh, bytes) = (fresh + batch.num_rows(), bytes + batch_bytes(&batch));
                        sweep.held.push(batch);
                    }
                    None => is_last = true,
                }
                // Rows that wait for the end of a long frame are looked at again only when they have doubled.
                if fresh > waiting || is_last && fresh + waiting > 0 {
                    let done = sweep.advance(is_last)?;
                    (waiting, fresh) = (waiting + fresh - done.num_rows(), 0);
                    bytes = sweep.held.iter().map(batch_bytes).sum();
                    for start in (0..done.num_rows()).step_by(batch_rows) {
                        yield done.slice(start, batch_rows.min(done.num_rows() - start));
                    }
                }
            }
        }))
    }
}

struct Sweep {
    keys: Keys,
    functions: Vec<(WindowFunction, Exprs, Carry)>,
    schema: SchemaRef,
    held: Vec<RecordBatch>,
    /// How many of the first held rows have been emitted, and are kept for later rows to look back at.
    emitted: usize,
}

impl Sweep {
    /// The held rows whose frames are complete, with their values. Some row must be waiting.
    fn advance(&mut self, is_last: bool) -> Result<RecordBatch> {
        let held = std::mem::take(&mut self.held);
        let rows = concat_batches(&held[0].schema(), &held)?;
        drop(held);
        let partitions = changes(&evaluate(&self.keys.partition, &rows)?, rows.num_rows())?;
        let peers = &partitions | &changes(&evaluate(&self.keys.order, &rows)?, rows.num_rows())?;
        let end = if is_last { rows.num_rows() } else { self.last_complete(&partitions, &peers).max(self.emitted) };
        let layout = Layout { partitions, peers, due: self.emitted..end };

        let mut columns = rows.slice(self.emitted, layout.due.len()).columns().to_vec();
        for (function, arguments, carry) in &mut self.functions {
            let kind = self.schema.field(columns.len()).data_type();
            columns.push(function.evaluate(&evaluate(arguments, &rows)?, &layout, kind, carry)?);
        }
        // One row at least stays, to tell whether the next begins a partition.
        let behind = self.functions.iter().map(|(function, ..)| function.rows_behind()).fold(1, usize::max);
        self.emitted = behind.min(end);
        let first = end - self.emitted;
        self.held = vec![compact(&rows.slice(first, rows.num_rows() - first))?];
        batch_of(&self.schema, columns, layout.due.len())
    }

    /// How many rows have frames that no later row can join.
    fn last_complete(&self, partitions: &BooleanBuffer, peers: &BooleanBuffer) -> usize {
        let functions = || self.functions.iter().map(|(function, ..)| function);
        let rows = partitions.len().saturating_sub(functions().map(WindowFunction::rows_ahead).fold(0, usize::max));
        let starts = match functions().map(WindowFunction::end).max() {
            Some(FrameEnd::Partition) => partitions,
            Some(FrameEnd::Peers) => peers,
            Some(FrameEnd::Row) | None => return rows,
        };
        (0..starts.len().min(rows + 1)).rfind(|&row| starts.value(row)).unwrap_or(0)
    }
}

/// Marks the first row, and each whose keys differ from those of the row before.
fn changes(keys: &[ArrayRef], rows: usize) -> Result<BooleanBuffer> {
    let mut changed = BooleanBuffer::new_unset(rows - 1);
    for key in keys {
        changed = &changed | distinct(&key.slice(0, rows - 1), &key.slice(1, rows - 1))?.values();
    }
    let mut marks = arrow::array::BooleanBufferBuilder::new(rows);
    marks.append(true);
    marks.append_buffer(&changed);
    Ok(marks.finish())
}
