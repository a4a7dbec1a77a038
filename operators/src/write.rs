//! The end of every pipeline: sorts a task's rows into buckets, measures them, and hands them over.

use std::sync::Arc;

use arrow::array::{BooleanArray, RecordBatch, RecordBatchOptions, UInt32Array};
use arrow::compute::{BatchCoalescer, CastOptions, cast_with_options, take_arrays};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use collet_proto::wire;
use collet_shuffle::{Writer, batch_bytes, compact};
use datafusion::common::Result;
use datafusion::common::hash_utils::{QualityRandomState, with_hashes};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExpr;
use futures::{StreamExt, TryStreamExt, stream};

use crate::Destination;
use crate::codec::decode_exprs;
use crate::integers::{extremes, integers};
use crate::task::{Batches, Task, evaluate, shuffle_failed};

/// No operator hashes with this seed. If one did, a bucket's rows would crowd into part of its table.
const BUCKET_HASH: QualityRandomState = QualityRandomState::with_seed(0xc011e7);
/// The largest output that travels with a report.
const INLINE_BYTES: u64 = 256 << 10;
/// What a task may hold back in all its buckets together, to make blocks of a useful size.
const BUFFER_BYTES: usize = 16 << 20;

/// Gives a batch the names and types of `schema`, column by column. A value that does not fit is an error.
pub fn conform(batch: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
    let strict = CastOptions { safe: false, ..CastOptions::default() };
    let columns = batch.columns().iter().zip(schema.fields()).map(|(column, field)| {
        if column.data_type() == field.data_type() {
            Ok(Arc::clone(column))
        } else {
            cast_with_options(column, field.data_type(), &strict)
        }
    });
    batch_of(schema, columns.collect::<Result<_, _>>()?, batch.num_rows())
}

/// The row count is explicit, because a batch may have no columns.
pub(crate) fn batch_of(schema: &SchemaRef, columns: Vec<arrow::array::ArrayRef>, rows: usize) -> Result<RecordBatch> {
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    Ok(RecordBatch::try_new_with_options(Arc::clone(schema), columns, &options)?)
}

/// The schema of the blocks in which a join records the build rows that it matched.
pub(crate) fn matches_schema() -> SchemaRef {
    Arc::new(Schema::new(vec![Field::new("matched", DataType::Boolean, false)]))
}

pub(crate) async fn write(
    stream: SendableRecordBatchStream,
    destination: &Destination,
    context: &TaskContext,
) -> Result<wire::Output> {
    let (task, schema) = (Task::of(context)?, stream.schema());
    let mut batches = stream.boxed();
    if destination.for_coordinator && destination.marking_joins.is_empty() {
        match try_inline(batches, &schema).await? {
            Ok(output) => return Ok(output),
            Err(all) => batches = all,
        }
    }
    let all_buckets = destination.buckets + destination.marking_joins.len() as u32;
    let mut writer = task.services.shuffle.writer(&task.spec.output_node, task.id, all_buckets);
    let mut buckets = Buckets::new(destination, &schema, context)?;
    let mut ranges = vec![wire::ColumnRange::default(); schema.fields().len()];
    while let Some(batch) = batches.try_next().await? {
        if !destination.for_coordinator {
            widen(&mut ranges, &batch);
        }
        buckets.push(batch, &mut writer).await?;
    }
    buckets.flush(&mut writer).await?;
    let matches = std::mem::take(&mut *task.matches.lock());
    for (bucket, join) in (destination.buckets..).zip(&destination.marking_joins) {
        for (_, matched) in matches.iter().filter(|(id, _)| id == join) {
            let column = Arc::new(BooleanArray::new(matched.clone(), None));
            let block = batch_of(&matches_schema(), vec![column], matched.len())?;
            writer.write(bucket, block).await.map_err(shuffle_failed)?;
        }
    }
    let written = writer.finish().await.map_err(shuffle_failed)?;
    let work = wire::Work { spill_bytes: written.spill_bytes, ..wire::Work::default() };
    Ok(wire::Output { rows: written.rows, bytes: written.bytes, ranges, inline: None, work: Some(work) })
}

/// The whole output if it is tiny, and otherwise the stream back with nothing missing.
async fn try_inline(mut batches: Batches, schema: &SchemaRef) -> Result<Result<wire::Output, Batches>> {
    let (mut held, mut rows, mut bytes) = (Vec::new(), 0, 0);
    while let Some(batch) = batches.try_next().await? {
        let batch = compact(&batch)?;
        rows += batch.num_rows() as u64;
        // A batch costs something to hold even when it has no columns.
        bytes += batch_bytes(&batch).max(64);
        held.push(batch);
        if bytes > INLINE_BYTES {
            return Ok(Err(stream::iter(held).map(Ok).chain(batches).boxed()));
        }
    }
    let inline = Some(collet_shuffle::encode(schema, &held)?);
    Ok(Ok(wire::Output { rows: vec![rows], bytes: vec![bytes], inline, ..wire::Output::default() }))
}

fn widen(ranges: &mut [wire::ColumnRange], batch: &RecordBatch) {
    for (range, column) in ranges.iter_mut().zip(batch.columns()) {
        // The upper half of UInt64 would look negative.
        let ordered = integers(column).filter(|_| column.data_type() != &DataType::UInt64);
        if let Some((min, max)) = ordered.as_ref().and_then(extremes) {
            range.include(&wire::ColumnRange { min: Some(min), max: Some(max) });
        }
    }
}

/// Collects each bucket's rows into blocks.
struct Buckets {
    keys: Vec<Arc<dyn PhysicalExpr>>,
    blocks: Vec<BatchCoalescer>,
    unflushed_bytes: usize,
}

impl Buckets {
    fn new(destination: &Destination, schema: &SchemaRef, context: &TaskContext) -> Result<Self> {
        let row_bytes: usize = schema.fields().iter().map(|f| f.data_type().primitive_width().unwrap_or(32)).sum();
        let batch_rows = context.session_config().batch_size();
        let rows = (BUFFER_BYTES / destination.buckets as usize / row_bytes.max(1)).max(128).min(batch_rows);
        // A batch that is already of a good size passes through without a copy.
        let block = |_| BatchCoalescer::new(Arc::clone(schema), rows).with_biggest_coalesce_batch_size(Some(rows / 4));
        let keys = decode_exprs(&destination.keys, schema, context)?;
        Ok(Self { keys, blocks: (0..destination.buckets).map(block).collect(), unflushed_bytes: 0 })
    }

    async fn push(&mut self, batch: RecordBatch, writer: &mut Writer) -> Result<()> {
        self.unflushed_bytes += batch_bytes(&batch) as usize;
        for (bucket, rows) in self.split(batch)? {
            self.blocks[bucket].push_batch(rows)?;
            self.send(bucket, writer).await?;
        }
        // Blocks are sized in rows, so only this bounds the memory that long strings take.
        if self.unflushed_bytes > BUFFER_BYTES {
            self.unflushed_bytes = 0;
            if self.blocks.iter().map(BatchCoalescer::size).sum::<usize>() > 2 * BUFFER_BYTES {
                self.flush(writer).await?;
            }
        }
        Ok(())
    }

    async fn flush(&mut self, writer: &mut Writer) -> Result<()> {
        for bucket in 0..self.blocks.len() {
            self.blocks[bucket].finish_buffered_batch()?;
            self.send(bucket, writer).await?;
        }
        Ok(())
    }

    async fn send(&mut self, bucket: usize, writer: &mut Writer) -> Result<()> {
        while let Some(block) = self.blocks[bucket].next_completed_batch() {
            writer.write(bucket as u32, block).await.map_err(shuffle_failed)?;
        }
        Ok(())
    }

    /// A counting sort by bucket, so that each column is gathered once and not once for every bucket.
    fn split(&self, batch: RecordBatch) -> Result<Vec<(usize, RecordBatch)>> {
        if self.blocks.len() == 1 {
            return Ok(vec![(0, batch)]);
        }
        let shift = 64 - self.blocks.len().ilog2();
        let mut ends = vec![0_usize; self.blocks.len()];
        let mut order = vec![0_u32; batch.num_rows()];
        with_hashes(&evaluate(&self.keys, &batch)?, &BUCKET_HASH, |hashes| {
            hashes.iter().for_each(|hash| ends[(hash >> shift) as usize] += 1);
            ends.iter_mut().fold(0, |start, count| start + std::mem::replace(count, start));
            for (row, hash) in (0..).zip(hashes) {
                let end = &mut ends[(hash >> shift) as usize];
                order[*end] = row;
                *end += 1;
            }
            Ok(())
        })?;
        let columns = take_arrays(batch.columns(), &UInt32Array::from(order), None)?;
        let sorted = batch_of(batch.schema_ref(), columns, batch.num_rows())?;
        let spans = std::iter::once(&0).chain(&ends).zip(&ends).enumerate();
        Ok(spans.filter(|(_, (start, end))| start < end).map(|(b, (&start, end))| (b, sorted.slice(start, end - start))).collect())
    }
}
