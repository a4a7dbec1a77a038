//! Drops the rows that cannot rank among the first few of their window partition.
//!
//! It only thins the rows: the window above still ranks those that are left. So it may run in any task, over any part
//! of a partition, and compare by a rough code of the first sort key. A row goes only when enough rows of its
//! partition have a strictly better code, which keeps every tie.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch};
use arrow::compute::{cast, filter_record_batch};
use arrow::datatypes::{DataType, Decimal128Type, Field, Float64Type, Schema};
use bytes::Bytes;
use collet_shuffle::{batch_bytes, compact};
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::execution::TaskContext;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::aggregates::group_values::{GroupValues, new_group_values};
use datafusion::physical_plan::aggregates::order::GroupClustering;
use futures::TryStreamExt;

use crate::codec::{decode_expr, decode_exprs};
use crate::integers::integers;
use crate::task::{Batches, evaluate};

/// The most that is held, of rows and of partitions each. It is fixed so that a repeated task gives the same rows.
const HELD_BYTES: usize = 16 << 20;

#[derive(Clone, PartialEq, prost::Message)]
pub struct Leaders {
    #[prost(bytes = "bytes", repeated, tag = "1")]
    pub partition: Vec<Bytes>,
    /// The first sort key, of a type that [`Leaders::can_order`].
    #[prost(bytes = "bytes", tag = "2")]
    pub order: Bytes,
    #[prost(bool, tag = "3")]
    pub descending: bool,
    #[prost(bool, tag = "4")]
    pub nulls_first: bool,
    /// The last rank that is wanted, from 1.
    #[prost(uint32, tag = "5")]
    pub places: u32,
    /// Rows that tie take one place between them.
    #[prost(bool, tag = "6")]
    pub dense: bool,
}

impl Leaders {
    pub fn can_order(kind: &DataType) -> bool {
        use DataType::*;
        kind.is_integer()
            || kind.is_floating()
            || matches!(kind, Decimal128(..) | Date32 | Date64 | Time32(_) | Time64(_) | Timestamp(..) | Utf8View)
    }

    pub(crate) fn execute(&self, input: &Arc<dyn ExecutionPlan>, context: Arc<TaskContext>) -> Result<Batches> {
        let schema = input.schema();
        let partition = decode_exprs(&self.partition, &schema, &context)?;
        let order = decode_expr(&self.order, &schema, &context)?;
        let mut batches = input.execute(0, context)?;
        let mut race = Race::new(self.clone());
        Ok(Box::pin(async_stream::try_stream! {
            let (mut seen, mut kept) = (0, 0);
            // Where partitions are too many to thin, the rest of the rows just pass.
            while 4 * kept <= 3 * seen {
                let Some(batch) = batches.try_next().await? else { break };
                seen += batch.num_rows();
                let order = order.evaluate(&batch)?.into_array(batch.num_rows())?;
                race.enter(&batch, &evaluate(&partition, &batch)?, &order)?;
                for batch in if race.is_full() { race.release()? } else { Vec::new() } {
                    kept += batch.num_rows();
                    yield batch;
                }
            }
            for batch in race.release()? {
                yield batch;
            }
            if 4 * kept > 3 * seen {
                drop(race);
                while let Some(batch) = batches.try_next().await? {
                    yield batch;
                }
            }
        }))
    }

    /// A number for each row. One that is less than another's means that the row sorts strictly earlier.
    fn codes(&self, key: &ArrayRef) -> Result<Vec<i64>> {
        let mut codes: Vec<i64> = match key.data_type() {
            DataType::Decimal128(..) => {
                let values = key.as_primitive::<Decimal128Type>().values().iter();
                values.map(|&value| value.clamp(i64::MIN.into(), i64::MAX.into()) as i64).collect()
            }
            DataType::Utf8View => key.as_string_view().bytes_iter().map(text_code).collect(),
            kind if kind.is_floating() => {
                let floats = cast(key, &DataType::Float64)?;
                floats.as_primitive::<Float64Type>().values().iter().map(|&value| float_code(value)).collect()
            }
            kind => {
                let values = integers(key).ok_or_else(|| internal_datafusion_err!("{kind} has no order code"))?;
                let flip = if kind == &DataType::UInt64 { i64::MIN } else { 0 };
                values.values().iter().map(|value| value ^ flip).collect()
            }
        };
        if self.descending {
            codes.iter_mut().for_each(|code| *code = !*code);
        }
        if let Some(nulls) = key.nulls() {
            let code = if self.nulls_first { i64::MIN } else { i64::MAX };
            (!nulls.inner()).set_indices().for_each(|row| codes[row] = code);
        }
        Ok(codes)
    }
}

fn text_code(text: &[u8]) -> i64 {
    i64::from_be_bytes(std::array::from_fn(|index| text.get(index).copied().unwrap_or(0))) ^ i64::MIN
}

/// The two zeros tie, and a NaN ties with the infinity of its sign.
fn float_code(value: f64) -> i64 {
    let size = value.abs().to_bits().min(f64::INFINITY.to_bits()).cast_signed();
    if value.is_sign_negative() { -size } else { size }
}

/// Numbers a window's partitions in the order that they appear. Without keys there is one.
#[derive(Default)]
pub(crate) struct Partitions(Option<Box<dyn GroupValues>>);

impl Partitions {
    pub fn number(&mut self, keys: &[ArrayRef], rows: usize) -> Result<Vec<usize>> {
        if self.0.is_none() && !keys.is_empty() {
            let fields: Vec<_> = keys.iter().map(|key| Field::new("key", key.data_type().clone(), true)).collect();
            self.0 = Some(new_group_values(Arc::new(Schema::new(fields)), &GroupClustering::None)?);
        }
        let Some(known) = &mut self.0 else { return Ok(vec![0; rows]) };
        let mut numbers = Vec::with_capacity(rows);
        known.intern(keys, &mut numbers)?;
        Ok(numbers)
    }

    pub fn count(&self) -> usize {
        self.0.as_ref().map_or(1, |known| known.len())
    }
}

struct Race {
    rules: Leaders,
    partitions: Partitions,
    /// The best codes so far in order, `places` of them for each partition.
    best: Vec<i64>,
    /// Rows that led when they came, each with its partition and code. Later rows may yet overtake them.
    held: Vec<(RecordBatch, Vec<(usize, i64)>)>,
    held_bytes: usize,
}

impl Race {
    fn new(rules: Leaders) -> Self {
        Self { rules, partitions: Partitions::default(), best: Vec::new(), held: Vec::new(), held_bytes: 0 }
    }

    fn enter(&mut self, batch: &RecordBatch, partition: &[ArrayRef], order: &ArrayRef) -> Result<()> {
        let (groups, places) = (self.partitions.number(partition, batch.num_rows())?, self.rules.places as usize);
        self.best.resize(places * self.partitions.count(), i64::MAX);
        let mut entries = Vec::new();
        let leads = groups.into_iter().zip(self.rules.codes(order)?).map(|(group, code)| {
            let best = &mut self.best[group * places..][..places];
            if code > best[places - 1] {
                return false;
            }
            let place = best.partition_point(|&other| other < code);
            if !self.rules.dense || best[place] != code {
                best.copy_within(place..places - 1, place + 1);
                best[place] = code;
            }
            entries.push((group, code));
            true
        });
        let leads = BooleanArray::new(leads.collect(), None);
        if !entries.is_empty() {
            let rows = compact(&filter_record_batch(batch, &leads)?)?;
            self.held_bytes += batch_bytes(&rows) as usize + size_of_val(entries.as_slice());
            self.held.push((rows, entries));
        }
        Ok(())
    }

    fn partition_bytes(&self) -> usize {
        self.partitions.0.as_ref().map_or(0, |known| known.size()) + size_of_val(self.best.as_slice())
    }

    fn is_full(&self) -> bool {
        self.held_bytes.max(self.partition_bytes()) > HELD_BYTES
    }

    /// The held rows that still lead.
    fn release(&mut self) -> Result<Vec<RecordBatch>> {
        let places = self.rules.places as usize;
        let mut leading = Vec::new();
        for (rows, entries) in self.held.drain(..) {
            let leads = entries.iter().map(|&(group, code)| code <= self.best[(group + 1) * places - 1]);
            let rows = filter_record_batch(&rows, &BooleanArray::new(leads.collect(), None))?;
            leading.extend((rows.num_rows() > 0).then_some(rows));
        }
        self.held_bytes = 0;
        if self.partition_bytes() > HELD_BYTES {
            (self.partitions, self.best) = (Partitions::default(), Vec::new());
        }
        Ok(leading)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use arrow::array::{Decimal128Array, Float64Array, Int64Array, StringViewArray, UInt64Array};
    use arrow::compute::SortOptions;
    use arrow::datatypes::Int64Type;
    use arrow::row::{RowConverter, SortField};
    use proptest::prelude::*;

    use super::*;

    /// Seven values of each type. Codes tell those of the first two types apart, and not those of the rest.
    fn keys(kind: usize, picks: &[Option<usize>]) -> ArrayRef {
        fn pick<T: Copy, A: FromIterator<Option<T>> + Array + 'static>(of: [T; 7], at: &[Option<usize>]) -> ArrayRef {
            Arc::new(at.iter().map(|pick| pick.map(|index| of[index])).collect::<A>())
        }
        match kind {
            0 => pick::<_, Int64Array>([-9, -1, 0, 1, 2, 3, 1 << 40], picks),
            1 => pick::<_, UInt64Array>([1, 2, 3, 4, 1 << 62, 1 << 63, u64::MAX - 1], picks),
            2 => pick::<_, Int64Array>([i64::MIN, i64::MIN + 1, -1, 0, 1, i64::MAX - 1, i64::MAX], picks),
            3 => pick::<_, Decimal128Array>([-1 << 90, -1 << 70, -1, 0, 5, 1 << 64, 1 << 100], picks),
            4 => pick::<_, Float64Array>([-f64::NAN, -2.5, -0.0, 0.0, 1.5, f64::INFINITY, f64::NAN], picks),
            _ => pick::<_, StringViewArray>(["", "a", "a\0", "b", "longer-than-a-view-1", "longer-than-2", "ö"], picks),
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(7), ..Default::default() })]

        #[test]
        fn no_leader_is_lost(
            rows in prop::collection::vec((prop::option::of(0..3_i64), prop::option::of(0..7_usize)), 0..80),
            (kind, places, step) in (0..6_usize, 1..5_u32, 1..30_usize),
            (descending, nulls_first, dense, interrupted) in any::<(bool, bool, bool, bool)>(),
        ) {
            let (partitions, picks): (Vec<_>, Vec<_>) = rows.iter().copied().unzip();
            let ids: ArrayRef = Arc::new(Int64Array::from_iter_values(0..rows.len() as i64));
            let (partition, key) = (Arc::new(Int64Array::from(partitions.clone())) as ArrayRef, keys(kind, &picks));
            let batch = RecordBatch::try_from_iter([("id", ids), ("partition", partition), ("key", key.clone())])?;

            let mut race = Race::new(Leaders { descending, nulls_first, places, dense, ..Leaders::default() });
            let mut kept = Vec::new();
            for start in (0..rows.len()).step_by(step) {
                let part = batch.slice(start, step.min(rows.len() - start));
                race.enter(&part, &part.columns()[1..2], part.column(2))?;
                kept.extend(if interrupted { race.release()? } else { Vec::new() });
            }
            kept.extend(race.release()?);
            let kept = kept.iter().flat_map(|rows| rows.column(0).as_primitive::<Int64Type>().values().to_vec());
            let kept: BTreeSet<_> = kept.map(|id| id as usize).collect();

            let field = SortField::new_with_options(key.data_type().clone(), SortOptions { descending, nulls_first });
            let sorted = RowConverter::new(vec![field])?.convert_columns(&[key])?;
            let leads = |&row: &usize| {
                let rivals = (0..rows.len()).filter(|&other| partitions[other] == partitions[row]);
                let ahead = rivals.map(|other| sorted.row(other)).filter(|&other| other < sorted.row(row));
                (if dense { ahead.collect::<BTreeSet<_>>().len() } else { ahead.count() }) < places as usize
            };
            let leaders: BTreeSet<_> = (0..rows.len()).filter(leads).collect();
            prop_assert!(kept.is_superset(&leaders));
            prop_assert!(kept == leaders || interrupted || kind > 1);
        }
    }
}
