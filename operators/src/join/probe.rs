//! Turns hits in a [`JoinTable`] into a join's output.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, BooleanBufferBuilder, RecordBatch, UInt32Array, new_null_array};
use arrow::buffer::BooleanBuffer;
use arrow::compute::take;
use arrow::datatypes::SchemaRef;
use datafusion::common::{JoinType, Result};
use datafusion::physical_expr::PhysicalExpr;

use super::existence::{self, BuildMatches, unset_bits};
use super::table::{Hits, JoinTable, Pairs};
use crate::sieve::true_rows;
use crate::task::evaluate;
use crate::write::batch_of;

/// What a join emits for one side's rows, apart from the pairs that they are in.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Lone {
    Nothing,
    Matched,
    Unmatched,
    /// Every row, with a column that says whether it matched.
    Marked,
}

/// The rows that a join type emits. The build side is the left.
#[derive(Clone, Copy)]
pub(super) struct Emits {
    pub pairs: bool,
    pub build: Lone,
    pub probe: Lone,
}

impl From<JoinType> for Emits {
    fn from(kind: JoinType) -> Self {
        use Lone::*;
        let (pairs, build, probe) = match kind {
            JoinType::Inner => (true, Nothing, Nothing),
            JoinType::Left => (true, Unmatched, Nothing),
            JoinType::Right => (true, Nothing, Unmatched),
            JoinType::Full => (true, Unmatched, Unmatched),
            JoinType::LeftSemi => (false, Matched, Nothing),
            JoinType::LeftAnti => (false, Unmatched, Nothing),
            JoinType::LeftMark => (false, Marked, Nothing),
            JoinType::RightSemi => (false, Nothing, Matched),
            JoinType::RightAnti => (false, Nothing, Unmatched),
            JoinType::RightMark => (false, Nothing, Marked),
        };
        Self { pairs, build, probe }
    }
}

/// A list of columns, each numbered within the build side's, then the probe side's, then the mark.
pub(super) struct Gather {
    pub columns: Vec<usize>,
    pub schema: SchemaRef,
}

/// Some rows of one side. Where a side is absent from a [`Gather`], its columns are NULL.
#[derive(Clone, Copy)]
struct Side<'a> {
    batch: &'a RecordBatch,
    /// `None` for every row, in order.
    rows: Option<&'a UInt32Array>,
}

pub(super) struct Prober {
    pub emits: Emits,
    pub keys: Vec<Arc<dyn PhysicalExpr>>,
    /// The part of the join's condition that is not key equality, and the columns that it reads.
    pub condition: Option<(Arc<dyn PhysicalExpr>, Gather)>,
    pub output: Gather,
    pub build_width: usize,
    pub probe_width: usize,
    pub batch_rows: usize,
}

/// One probe batch on its way through the join.
pub(super) struct Probe {
    batch: RecordBatch,
    pub hits: Hits,
    matched: BooleanBufferBuilder,
}

impl Prober {
    pub fn start(&self, table: &JoinTable, batch: RecordBatch) -> Result<Probe> {
        let hits = table.probe(&evaluate(&self.keys, &batch)?, batch.num_rows())?;
        Ok(Probe { matched: unset_bits(batch.num_rows()), batch, hits })
    }

    /// Works through a bounded number of pairs. `None` when there are no more; a batch may be empty.
    pub fn step(
        &self,
        table: &JoinTable,
        probe: &mut Probe,
        build_matched: &mut BuildMatches,
    ) -> Result<Option<RecordBatch>> {
        let pairs = match self.emits {
            Emits { pairs: true, .. } => table.pairs(&mut probe.hits, self.batch_rows),
            _ if self.condition.is_none() => {
                self.mark_groups(table, probe, &mut build_matched.bits);
                None
            }
            Emits { probe: Lone::Nothing, .. } => build_matched.next_pairs(table, &mut probe.hits, self.batch_rows),
            _ => existence::next_pairs(table, &mut probe.hits, &probe.matched, self.batch_rows),
        };
        let Some(mut pairs) = pairs else { return Ok(None) };
        if let Some((condition, columns)) = &self.condition {
            let passed = true_rows(condition, &self.paired(columns, table, &probe.batch, pairs.clone())?)?;
            let keep = |rows: &[u32]| passed.set_indices().map(|pair| rows[pair]).collect();
            pairs = Pairs { build: keep(&pairs.build), probe: keep(&pairs.probe) };
        }
        if self.emits.build != Lone::Nothing {
            pairs.build.iter().for_each(|&row| build_matched.bits.set_bit(row as usize, true));
        }
        if self.emits.probe != Lone::Nothing {
            pairs.probe.iter().for_each(|&row| probe.matched.set_bit(row as usize, true));
        }
        if !self.emits.pairs {
            return Ok(Some(RecordBatch::new_empty(Arc::clone(&self.output.schema))));
        }
        self.paired(&self.output, table, &probe.batch, pairs).map(Some)
    }

    /// Where only existence matters, keys repeated on both sides must not cost their product.
    fn mark_groups(&self, table: &JoinTable, probe: &mut Probe, build_matched: &mut BooleanBufferBuilder) {
        if self.emits.probe != Lone::Nothing {
            probe.hits.probe_rows.iter().for_each(|&row| probe.matched.set_bit(row as usize, true));
            return;
        }
        for members in probe.hits.groups.iter().map(|&group| table.members(group)) {
            if !build_matched.get_bit(members[0] as usize) {
                members.iter().for_each(|&row| build_matched.set_bit(row as usize, true));
            }
        }
    }

    /// The probe rows that are emitted on their own, once all of the batch's pairs are known.
    pub fn lone_probe_rows(&self, mut probe: Probe) -> Result<RecordBatch> {
        let matched = probe.matched.finish();
        let (rows, mark) = choose(self.emits.probe, &matched, 0..matched.len());
        let side = Side { batch: &probe.batch, rows: (rows.len() < matched.len()).then_some(&rows) };
        self.gather(&self.output, [None, Some(side)], mark, rows.len())
    }

    /// The build rows in `range` that are emitted on their own, once every probe row has been seen.
    pub fn lone_build_rows(
        &self,
        table: &JoinTable,
        matched: &BooleanBuffer,
        range: Range<usize>,
    ) -> Result<RecordBatch> {
        let (rows, mark) = choose(self.emits.build, matched, range);
        self.gather(&self.output, [Some(Side { batch: &table.rows, rows: Some(&rows) }), None], mark, rows.len())
    }

    fn paired(&self, columns: &Gather, table: &JoinTable, probe: &RecordBatch, pairs: Pairs) -> Result<RecordBatch> {
        // Where a foreign key meets its primary key, each probe row usually pairs once and needs no copy.
        let each_once = pairs.probe.len() == probe.num_rows() && pairs.probe.is_sorted_by(|a, b| a < b);
        let (build_rows, probe_rows) = (UInt32Array::from(pairs.build), UInt32Array::from(pairs.probe));
        let build = Side { batch: &table.rows, rows: Some(&build_rows) };
        let probe = Side { batch: probe, rows: (!each_once).then_some(&probe_rows) };
        self.gather(columns, [Some(build), Some(probe)], None, build_rows.len())
    }

    fn gather(
        &self,
        gather: &Gather,
        [build, probe]: [Option<Side>; 2],
        mark: Option<ArrayRef>,
        rows: usize,
    ) -> Result<RecordBatch> {
        let columns = gather.columns.iter().zip(gather.schema.fields()).map(|(&index, field)| {
            if let Some(mark) = mark.as_ref().filter(|_| index == self.build_width + self.probe_width) {
                return Ok(Arc::clone(mark));
            }
            let (side, index) =
                if index < self.build_width { (build, index) } else { (probe, index - self.build_width) };
            Ok(match side {
                Some(Side { batch, rows: Some(rows) }) => take(batch.column(index), rows, None)?,
                Some(Side { batch, rows: None }) => Arc::clone(batch.column(index)),
                None => new_null_array(field.data_type(), rows),
            })
        });
        batch_of(&gather.schema, columns.collect::<Result<_>>()?, rows)
    }
}

/// The rows in `range` that `lone` asks for, and their marks if it asks for those.
fn choose(lone: Lone, matched: &BooleanBuffer, range: Range<usize>) -> (UInt32Array, Option<ArrayRef>) {
    let matched = matched.slice(range.start, range.len());
    let rows =
        |bits: &BooleanBuffer| bits.set_indices().map(|row| (range.start + row) as u32).collect::<Vec<_>>().into();
    match lone {
        Lone::Nothing => (Vec::<u32>::new().into(), None),
        Lone::Matched => (rows(&matched), None),
        Lone::Unmatched => (rows(&!&matched), None),
        Lone::Marked => (rows(&BooleanBuffer::new_set(range.len())), Some(Arc::new(BooleanArray::new(matched, None)))),
    }
}
