//! Sorts a task's rows into buckets, and notes the keys that crowd one.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, UInt32Array};
use arrow::compute::{BatchCoalescer, take_arrays};
use arrow::datatypes::SchemaRef;
use collet_proto::wire;
use collet_shuffle::{Writer, batch_bytes};
use datafusion::common::hash_utils::{QualityRandomState, create_hashes};
use datafusion::common::{Result, ScalarValue};
use datafusion::execution::TaskContext;
use datafusion::physical_expr::PhysicalExpr;
use itertools::Itertools;

use crate::codec::decode_exprs;
use crate::task::{evaluate, shuffle_failed};
use crate::write::batch_of;
use crate::{Destination, Ranges};

/// No operator hashes with this seed. If one did, a bucket's rows would crowd into part of its table.
const BUCKET_HASH: QualityRandomState = QualityRandomState::with_seed(0xc011e7);
/// What a task may hold back in all its buckets together, to make blocks of a useful size.
const BUFFER_BYTES: usize = 16 << 20;
/// Chance and runs of equal keys can add this many of a batch's rows to a bucket.
const CHANCE_ROWS: usize = 48;
const HOT_KEY_CHARACTERS: usize = 80;

/// Collects each bucket's rows into blocks.
pub(crate) struct Buckets {
    pub hot_keys: Vec<wire::HotKey>,
    ranges: Option<Ranges>,
    keys: Vec<Arc<dyn PhysicalExpr>>,
    blocks: Vec<BatchCoalescer>,
    unflushed_bytes: usize,
}

impl Buckets {
    pub fn new(destination: &Destination, schema: &SchemaRef, context: &TaskContext) -> Result<Self> {
        let row_bytes: usize = schema.fields().iter().map(|f| f.data_type().primitive_width().unwrap_or(32)).sum();
        let batch_rows = context.session_config().batch_size();
        let rows = (BUFFER_BYTES / destination.buckets as usize / row_bytes.max(1)).max(128).min(batch_rows);
        // A batch that is already of a good size passes through without a copy.
        let block = |_| BatchCoalescer::new(Arc::clone(schema), rows).with_biggest_coalesce_batch_size(Some(rows / 4));
        let keys = decode_exprs(&destination.keys, schema, context)?;
        let blocks = (0..destination.buckets).map(block).collect();
        Ok(Self { hot_keys: Vec::new(), ranges: destination.ranges.clone(), keys, blocks, unflushed_bytes: 0 })
    }

    pub async fn push(&mut self, batch: RecordBatch, writer: &mut Writer) -> Result<()> {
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

    pub async fn flush(&mut self, writer: &mut Writer) -> Result<()> {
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
    fn split(&mut self, batch: RecordBatch) -> Result<Vec<(usize, RecordBatch)>> {
        if self.blocks.len() == 1 {
            return Ok(vec![(0, batch)]);
        }
        let keys = evaluate(&self.keys, &batch)?;
        let mut hashes = vec![0; batch.num_rows()];
        let buckets = match &self.ranges {
            Some(ranges) => ranges.buckets_of(&keys)?,
            None => {
                let shift = 64 - self.blocks.len().ilog2();
                create_hashes(&keys, &BUCKET_HASH, &mut hashes)?.iter().map(|hash| (hash >> shift) as u32).collect()
            }
        };
        let mut ends = vec![0_usize; self.blocks.len()];
        buckets.iter().for_each(|&bucket| ends[bucket as usize] += 1);
        ends.iter_mut().fold(0, |start, count| start + std::mem::replace(count, start));
        let mut order = vec![0_u32; batch.num_rows()];
        for (row, &bucket) in (0..).zip(&buckets) {
            order[ends[bucket as usize]] = row;
            ends[bucket as usize] += 1;
        }
        let order = UInt32Array::from(order);
        let sorted = batch_of(batch.schema_ref(), take_arrays(batch.columns(), &order, None)?, batch.num_rows())?;
        let crowded = 2 * batch.num_rows() / self.blocks.len() + CHANCE_ROWS;
        let mut parts = Vec::new();
        for (bucket, (&start, &end)) in std::iter::once(&0).chain(&ends).zip(&ends).enumerate() {
            if self.ranges.is_none() && end - start > crowded {
                self.note_hot_key(bucket, &order.values()[start..end], &hashes, &keys)?;
            }
            parts.extend((start < end).then(|| (bucket, sorted.slice(start, end - start))));
        }
        Ok(parts)
    }

    /// Boyer and Moore's vote finds the key that most of `rows` have, if one does.
    fn note_hot_key(&mut self, bucket: usize, rows: &[u32], hashes: &[u64], keys: &[ArrayRef]) -> Result<()> {
        let rows = rows.iter().map(|&row| row as usize);
        let (winner, _) = rows.clone().fold((0, 0), |(leader, lead), row| match lead {
            0 => (row, 1),
            _ if hashes[row] == hashes[leader] => (leader, lead + 1),
            _ => (leader, lead - 1),
        });
        let votes = rows.clone().filter(|&row| hashes[row] == hashes[winner]).count();
        if 2 * votes > rows.len() {
            let values: Vec<_> = keys.iter().map(|key| ScalarValue::try_from_array(key, winner)).try_collect()?;
            let text = values.iter().join(", ").escape_debug().take(HOT_KEY_CHARACTERS).collect();
            wire::HotKey { text, bucket: bucket as u32, rows: votes as u64 }.add_to(&mut self.hot_keys);
        }
        Ok(())
    }
}
