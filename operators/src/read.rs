//! The leaf of every pipeline: reads a task's share of a table or a finished stage, and filters it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use arrow::array::{Array, AsArray, BooleanArray, RecordBatch, UInt32Array};
use arrow::buffer::BooleanBuffer;
use arrow::compute::{BatchCoalescer, filter_record_batch, take};
use arrow::datatypes::{Field, Schema, SchemaRef};
use bytes::Bytes;
use collet_proto::wire::{Stripe, input::Source};
use collet_storage::ReadRequest;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Result, internal_err};
use datafusion::execution::TaskContext;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::utils::collect_columns;
use futures::{StreamExt, TryFutureExt, TryStreamExt};

use crate::codec::{decode_expr, decode_schema};
use crate::conform;
use crate::join::unset_bits;
use crate::key_set::KeySet;
use crate::shared::{Held, collect, reserve};
use crate::task::{Batches, Task, evaluate};
use crate::write::batch_of;

/// A key filter is judged after this many rows, and again after each further lot.
const TRIAL_ROWS: usize = 64 * 1024;
/// A filter that keeps more than this costs more than the join saves.
const WEAK_SHARE: f64 = 0.85;
/// When fewer than one row in this many is left, picking those out costs less than testing all.
const SPARSE: usize = 4;
/// Sorted data can look weak for a stretch, so a weak filter rests for this many rows and then has another trial.
const REST_ROWS: usize = 16 * TRIAL_ROWS;

#[derive(Clone, PartialEq, prost::Message)]
pub struct Read {
    #[prost(uint32, tag = "1")]
    pub leaf: u32,
    /// All the columns of the table or stage. The columns and expressions below refer to these.
    #[prost(bytes = "bytes", tag = "2")]
    pub source_schema: Bytes,
    /// A table's format. Empty for a stage.
    #[prost(bytes = "bytes", tag = "3")]
    pub layout: Bytes,
    #[prost(uint32, repeated, tag = "4")]
    pub columns: Vec<u32>,
    #[prost(bytes = "bytes", optional, tag = "5")]
    pub filter: Option<Bytes>,
    #[prost(message, repeated, tag = "6")]
    pub key_filters: Vec<KeyFilter>,
    /// Every task reads the whole stage, so each executor fetches it once.
    #[prost(bool, tag = "7")]
    pub broadcast: bool,
}

/// Drops rows whose `key` is not among the values of `source_key` in a finished stage. It may let some through.
#[derive(Clone, PartialEq, prost::Message)]
pub struct KeyFilter {
    /// Names the task's input that holds the finished stage.
    #[prost(uint32, tag = "1")]
    pub leaf: u32,
    #[prost(bytes = "bytes", tag = "2")]
    pub source_schema: Bytes,
    #[prost(bytes = "bytes", tag = "3")]
    pub source_key: Bytes,
    #[prost(bytes = "bytes", tag = "4")]
    pub key: Bytes,
    /// A join of this stage holds the source's rows anyway, so they need not be fetched again.
    #[prost(bool, tag = "5")]
    pub source_is_broadcast: bool,
}

impl Read {
    pub(crate) fn execute(&self, schema: SchemaRef, context: Arc<TaskContext>) -> Result<Batches> {
        let (read, task) = (self.clone(), Task::of(&context)?);
        Ok(Box::pin(async_stream::try_stream! {
            let (mut batches, mut sieve) = read.open(&task, &context).await?;
            let batch_rows = context.session_config().batch_size();
            let mut output = BatchCoalescer::new(Arc::clone(&schema), batch_rows);
            while let Some(batch) = batches.try_next().await? {
                task.input_rows.fetch_add(batch.num_rows() as u64, Relaxed);
                let kept = conform(&sieve.apply(&batch)?, &schema)?;
                // Batches keep their order, which a reader of sorted rows relies on.
                if output.is_empty() && kept.num_rows() >= batch_rows / 8 {
                    yield kept;
                    continue;
                }
                output.push_batch(kept)?;
                if output.get_buffered_rows() >= batch_rows / 2 {
                    output.finish_buffered_batch()?;
                }
                while let Some(full) = output.next_completed_batch() {
                    yield full;
                }
            }
            output.finish_buffered_batch()?;
            if let Some(rest) = output.next_completed_batch() {
                yield rest;
            }
        }))
    }

    /// If this reads a table, starts fetching, so that the wait overlaps those for key filters and join tables.
    pub(crate) fn prefetch(&self, task: &Task, context: &Arc<TaskContext>) -> Result<()> {
        if let Ok(Source::Splits(_)) = task.input(self.leaf) {
            let started = self.start(task, context)?;
            task.started.lock().insert(self.leaf, started);
        }
        Ok(())
    }

    fn start(&self, task: &Task, context: &Arc<TaskContext>) -> Result<Started> {
        let schema = decode_schema(&self.source_schema)?;
        let filter = self.filter.as_ref().map(|filter| decode_expr(filter, &schema, context)).transpose()?;
        let columns = self.columns.iter().map(|&index| index as usize).collect();
        let mut sieve = Sieve { stripe: task.stripe(self.leaf), rows_passed: 0, filter, keys: vec![], columns };
        let keys = self.key_filters.iter().map(|filter| decode_expr(&filter.key, &schema, context));
        let mut keys = keys.collect::<Result<Vec<_>>>()?;
        let batches = match task.input(self.leaf)? {
            Source::Splits(splits) => {
                let predicate = sieve.filter.clone();
                let columns = sieve.narrow(&schema, &mut keys)?;
                let request = ReadRequest { layout: self.layout.clone(), splits: splits.clone(), columns, predicate };
                task.services.storage.read(request, Arc::clone(context))?.boxed()
            }
            Source::Shuffle(input) if self.broadcast => {
                let (task, input, context) = (Task::of(context)?, input.clone(), Arc::clone(context));
                async move { task.broadcast(&input, schema, &context).await }.try_flatten_stream().boxed()
            }
            Source::Shuffle(input) => task.read_shuffle(input, schema),
        };
        Ok(Started { batches, sieve, keys })
    }

    async fn open(&self, task: &Task, context: &Arc<TaskContext>) -> Result<(Batches, Sieve)> {
        let prefetched = task.started.lock().remove(&self.leaf);
        let Started { batches, mut sieve, keys } = prefetched.map_or_else(|| self.start(task, context), Ok)?;
        for (filter, key) in self.key_filters.iter().zip(keys) {
            let set = task.shared.key_sets.get(filter.leaf, filter.key_set(task, context)).await?;
            sieve.keys.push(KeyTest { key, set, seen: 0, kept: 0, resting: 0 });
        }
        Ok((batches, sieve))
    }
}

/// A read whose key filters have their keys but not yet their sets.
pub(crate) struct Started {
    batches: Batches,
    sieve: Sieve,
    keys: Vec<Arc<dyn PhysicalExpr>>,
}

impl KeyFilter {
    async fn key_set(&self, task: &Task, context: &TaskContext) -> Result<Held<KeySet>> {
        let Source::Shuffle(input) = task.input(self.leaf)? else {
            return internal_err!("a key filter's source is not a stage");
        };
        let schema = decode_schema(&self.source_schema)?;
        let key = decode_expr(&self.source_key, &schema, context)?;
        let keys = Arc::new(Schema::new(vec![Field::new("key", key.data_type(&schema)?, true)]));
        let rows = if self.source_is_broadcast {
            task.broadcast(input, schema, context).await?
        } else {
            task.read_shuffle(input, schema)
        };
        let only_keys = rows.map(|batch| {
            let batch = batch?;
            batch_of(&keys, evaluate(std::slice::from_ref(&key), &batch)?, batch.num_rows())
        });
        let Held { value: all, memory } = collect(only_keys, &keys, reserve("a key filter", context)).await?;
        let set = KeySet::new(all.column(0))?;
        memory.try_resize(set.bytes())?;
        Ok(Held { value: set, memory })
    }
}

/// Picks the rows and columns that leave a read.
struct Sieve {
    stripe: Option<Stripe>,
    rows_passed: u64,
    filter: Option<Arc<dyn PhysicalExpr>>,
    keys: Vec<KeyTest>,
    columns: Vec<usize>,
}

impl Sieve {
    /// Returns the columns of `schema` that are needed, and from then on expects batches of just those.
    fn narrow(&mut self, schema: &Schema, keys: &mut [Arc<dyn PhysicalExpr>]) -> Result<Vec<usize>> {
        let mut exprs: Vec<_> = self.filter.iter_mut().chain(keys).collect();
        let used = exprs.iter().flat_map(|expr| collect_columns(expr)).map(|column| column.index());
        let needed = Vec::from_iter(used.chain(self.columns.iter().copied()).collect::<BTreeSet<_>>());
        let place = |index: usize| needed.partition_point(|&earlier| earlier < index);
        for expr in &mut exprs {
            let moved = Arc::clone(expr).transform(|expr| match expr.downcast_ref::<Column>() {
                Some(column) => {
                    let column = Column::new(schema.field(column.index()).name(), place(column.index()));
                    Ok(Transformed::yes(Arc::new(column) as _))
                }
                None => Ok(Transformed::no(expr)),
            });
            **expr = moved?.data;
        }
        self.columns.iter_mut().for_each(|index| *index = place(*index));
        Ok(needed)
    }

    fn apply(&mut self, batch: &RecordBatch) -> Result<RecordBatch> {
        let mut keep = self.filter.as_ref().map(|filter| true_rows(filter, batch)).transpose()?;
        if let Some(stripe) = self.stripe {
            let own = BooleanBuffer::collect_bool(batch.num_rows(), |row| stripe.holds(self.rows_passed + row as u64));
            keep = Some(both(keep, own));
            self.rows_passed += batch.num_rows() as u64;
        }
        for test in &mut self.keys {
            keep = test.narrow(keep, batch)?;
        }
        let batch = batch.project(&self.columns)?;
        Ok(match keep {
            Some(keep) => filter_record_batch(&batch, &BooleanArray::new(keep, None))?,
            None => batch,
        })
    }
}

fn both(earlier: Option<BooleanBuffer>, next: BooleanBuffer) -> BooleanBuffer {
    earlier.map(|earlier| &earlier & &next).unwrap_or(next)
}

/// The rows for which a predicate is true, and so neither false nor NULL.
pub(crate) fn true_rows(predicate: &Arc<dyn PhysicalExpr>, batch: &RecordBatch) -> Result<BooleanBuffer> {
    let result = predicate.evaluate(batch)?.into_array(batch.num_rows())?;
    Ok(match (result.as_boolean_opt(), result.nulls()) {
        (Some(result), Some(nulls)) => result.values() & nulls.inner(),
        (Some(result), None) => result.values().clone(),
        // A bare NULL has no Boolean type.
        (None, _) => BooleanBuffer::new_unset(batch.num_rows()),
    })
}

/// A key filter that switches itself off while it removes little.
struct KeyTest {
    key: Arc<dyn PhysicalExpr>,
    set: Arc<Held<KeySet>>,
    seen: usize,
    kept: usize,
    resting: usize,
}

impl KeyTest {
    fn narrow(&mut self, keep: Option<BooleanBuffer>, batch: &RecordBatch) -> Result<Option<BooleanBuffer>> {
        let candidates = keep.as_ref().map_or(batch.num_rows(), BooleanBuffer::count_set_bits);
        if self.resting > 0 || candidates == 0 {
            self.resting = self.resting.saturating_sub(batch.num_rows());
            return Ok(keep);
        }
        let keys = self.key.evaluate(batch)?.into_array(batch.num_rows())?;
        let keep = match keep {
            Some(keep) if candidates * SPARSE < batch.num_rows() => {
                let rows = UInt32Array::from_iter_values(keep.set_indices_u32());
                let mut kept = unset_bits(keep.len());
                let found = self.set.value.may_contain(&take(&keys, &rows, None)?)?;
                found.set_indices().for_each(|place| kept.set_bit(rows.value(place) as usize, true));
                kept.finish()
            }
            keep => both(keep, self.set.value.may_contain(&keys)?),
        };
        self.seen += candidates;
        self.kept += keep.count_set_bits();
        if self.seen >= TRIAL_ROWS {
            self.resting = if self.kept as f64 > WEAK_SHARE * self.seen as f64 { REST_ROWS } else { 0 };
            (self.seen, self.kept) = (0, 0);
        }
        Ok(Some(keep))
    }
}
