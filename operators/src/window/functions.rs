//! The value of each window function for a run of sorted rows.

use std::cell::Cell;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Decimal128Array, Float64Array, Int64Array, UInt32Array, UInt64Array};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use arrow::compute::kernels::zip::zip;
use arrow::compute::{cast, is_not_null, take};
use arrow::datatypes::{DataType, Decimal128Type, Float64Type};
use bytes::Bytes;
use datafusion::common::{Result, internal_datafusion_err};
use itertools::Itertools;

use crate::aggregate::{fits, overflow};
use crate::integers::integers;

#[derive(Clone, PartialEq, prost::Message)]
pub struct WindowFunction {
    #[prost(enumeration = "WindowKind", tag = "1")]
    pub kind: i32,
    /// The value, and for a shift also its default. A rank has none.
    #[prost(bytes = "bytes", repeated, tag = "2")]
    pub arguments: Vec<Bytes>,
    /// The frame's first row, counted from the current one. Without it the frame starts with the partition.
    #[prost(sint32, optional, tag = "3")]
    pub first: Option<i32>,
    /// The frame's last row, if it has a `first`.
    #[prost(sint32, tag = "4")]
    pub last: i32,
    /// Where a frame that starts with the partition ends.
    #[prost(enumeration = "FrameEnd", tag = "5")]
    pub end: i32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
pub enum WindowKind {
    RowNumber = 0,
    Rank = 1,
    DenseRank = 2,
    /// The value in the frame's one row.
    Shift = 3,
    Count = 4,
    Sum = 5,
    Average = 6,
    Least = 7,
    Greatest = 8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, prost::Enumeration)]
pub enum FrameEnd {
    Row = 0,
    Peers = 1,
    Partition = 2,
}

/// Which rows begin a partition and which a group of peers, and which rows are to be given values.
pub(super) struct Layout {
    pub partitions: BooleanBuffer,
    pub peers: BooleanBuffer,
    pub due: Range<usize>,
}

impl Layout {
    /// Each row that is due, as the part of its partition from `first` to `last` rows after it.
    fn frames(&self, first: i32, last: i32) -> impl Iterator<Item = Range<usize>> {
        let partitions = self.partitions.set_indices().chain([self.partitions.len()]).tuple_windows();
        partitions.flat_map(move |(start, end): (usize, usize)| {
            let at = move |row: usize, offset: i32| row.saturating_add_signed(offset as isize).clamp(start, end);
            (start.max(self.due.start)..end.min(self.due.end)).map(move |row| at(row, first)..at(row + 1, last))
        })
    }
}

/// What some rows of one partition come to. A float is held as its bits.
#[derive(Clone, Copy, Default)]
pub(super) struct Carry {
    value: i128,
    count: i64,
}

impl WindowFunction {
    pub(super) fn rows_behind(&self) -> usize {
        self.first.unwrap_or(0).min(0).unsigned_abs() as usize
    }

    pub(super) fn rows_ahead(&self) -> usize {
        self.last.max(0) as usize
    }

    /// `carry` is what the rows before the due ones came to, and is moved past them.
    pub(super) fn evaluate(
        &self,
        arguments: &[ArrayRef],
        layout: &Layout,
        kind: &DataType,
        carry: &mut Carry,
    ) -> Result<ArrayRef> {
        match self.kind() {
            WindowKind::RowNumber | WindowKind::Rank | WindowKind::DenseRank => Ok(self.ranks(layout, carry)),
            WindowKind::Shift => {
                let rows = layout.frames(self.last, self.last).map(|mut frame| frame.next().map(|row| row as u32));
                let rows: UInt32Array = rows.collect();
                let shifted = take(&arguments[0], &rows, None)?;
                let Some(default) = arguments.get(1) else { return Ok(shifted) };
                Ok(zip(&is_not_null(&rows)?, &shifted, &default.slice(0, rows.len()))?)
            }
            WindowKind::Count => {
                let counts = self.fold(&vec![0; arguments[0].len()], &arguments[0], layout, carry, |_, _| 0);
                Ok(Arc::new(Int64Array::from_iter_values(counts.iter().map(|total| total.count))))
            }
            _ if kind.is_floating() => Ok(self.floats(&arguments[0], layout, carry)),
            _ => self.exact(&arguments[0], layout, kind, carry),
        }
    }

    fn ranks(&self, layout: &Layout, carry: &mut Carry) -> ArrayRef {
        let kind = self.kind();
        let ranks = layout.due.clone().map(|row| {
            if layout.partitions.value(row) {
                *carry = Carry::default();
            }
            carry.count += 1;
            if kind == WindowKind::RowNumber || layout.peers.value(row) {
                carry.value = if kind == WindowKind::DenseRank { carry.value + 1 } else { carry.count.into() };
            }
            carry.value as u64
        });
        Arc::new(UInt64Array::from_iter_values(ranks))
    }

    fn floats(&self, argument: &ArrayRef, layout: &Layout, carry: &mut Carry) -> ArrayRef {
        let (float, bits) = (|bits: i128| f64::from_bits(bits as u64), |value: f64| i128::from(value.to_bits()));
        let values = argument.as_primitive::<Float64Type>().values().iter().map(|&value| bits(value)).collect_vec();
        let (kind, order) = (self.kind(), |a: &i128, b: &i128| float(*a).total_cmp(&float(*b)));
        let totals = self.fold(&values, argument, layout, carry, |a, b| match kind {
            WindowKind::Least => std::cmp::min_by(a, b, order),
            WindowKind::Greatest => std::cmp::max_by(a, b, order),
            _ => bits(float(a) + float(b)),
        });
        let results = totals.iter().map(|total| match kind {
            // A sum starts from zero, so it is never -0.
            WindowKind::Sum => 0.0 + float(total.value),
            WindowKind::Average => (0.0 + float(total.value)) / total.count as f64,
            _ => float(total.value),
        });
        Arc::new(Float64Array::new(results.collect(), Some(filled(&totals))))
    }

    /// As in an aggregate, a sum of integers wraps round and one of decimals must fit.
    fn exact(&self, argument: &ArrayRef, layout: &Layout, kind: &DataType, carry: &mut Carry) -> Result<ArrayRef> {
        let values = match argument.as_primitive_opt::<Decimal128Type>() {
            Some(decimals) => decimals.values().to_vec(),
            None => {
                let values =
                    integers(argument).ok_or_else(|| internal_datafusion_err!("a window cannot total {kind}"))?;
                values.values().iter().map(|&value| value.into()).collect()
            }
        };
        let wrapped = Cell::new(false);
        let add = |a: i128, b: i128| {
            a.checked_add(b).unwrap_or_else(|| {
                wrapped.set(true);
                0
            })
        };
        let totals = match self.kind() {
            WindowKind::Least => self.fold(&values, argument, layout, carry, i128::min),
            WindowKind::Greatest => self.fold(&values, argument, layout, carry, i128::max),
            _ => self.fold(&values, argument, layout, carry, add),
        };
        if wrapped.get() || (self.kind() == WindowKind::Sum && !totals.iter().all(|total| fits(total.value))) {
            return Err(overflow());
        }
        let (results, nulls) = (totals.iter().map(|total| total.value), Some(filled(&totals)));
        let (&DataType::Decimal128(_, scale), &DataType::Decimal128(_, given)) = (kind, argument.data_type()) else {
            return Ok(cast(&Int64Array::new(results.map(|value| value as i64).collect(), nulls), kind)?);
        };
        let results = match (self.kind(), 10_i128.pow((scale - given) as u32)) {
            (WindowKind::Average, unit) => {
                totals.iter().map(|total| total.value.wrapping_mul(unit) / i128::from(total.count.max(1))).collect()
            }
            _ => results.collect(),
        };
        Ok(Arc::new(Decimal128Array::new(results, nulls).with_data_type(kind.clone())))
    }

    /// For each due row, the values in its frame for which `argument` is not NULL, combined.
    fn fold(
        &self,
        values: &[i128],
        argument: &ArrayRef,
        layout: &Layout,
        carry: &mut Carry,
        combine: impl Fn(i128, i128) -> i128,
    ) -> Vec<Carry> {
        let nulls = argument.logical_nulls();
        let add = |Carry { value, count }, row: usize| match nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) {
            true => Carry { value, count },
            false => {
                Carry { value: if count == 0 { values[row] } else { combine(value, values[row]) }, count: count + 1 }
            }
        };
        if let Some(first) = self.first {
            return layout.frames(first, self.last).map(|frame| frame.fold(Carry::default(), add)).collect();
        }
        let running = layout.due.clone().map(|row| {
            *carry = add(if layout.partitions.value(row) { Carry::default() } else { *carry }, row);
            *carry
        });
        let mut totals = running.collect_vec();
        let starts = match self.end() {
            FrameEnd::Row => return totals,
            FrameEnd::Peers => &layout.peers,
            FrameEnd::Partition => &layout.partitions,
        };
        for index in (1..totals.len()).rev().filter(|index| !starts.value(layout.due.start + index)) {
            totals[index - 1] = totals[index];
        }
        totals
    }
}

/// A frame with no values has NULL for a result.
fn filled(totals: &[Carry]) -> NullBuffer {
    BooleanBuffer::collect_bool(totals.len(), |row| totals[row].count > 0).into()
}
