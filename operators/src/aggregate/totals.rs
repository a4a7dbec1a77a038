//! Sums, averages and counts of a batch that falls into few groups.
//!
//! An accumulator adds each row to its group's total in memory, and with few groups each addition waits for the one
//! before. Here the rows of each group are listed once. Each argument is then summed in registers, once for all the
//! functions that take it, and the accumulators merge one state for each group.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, ArrowPrimitiveType, AsArray, Int64Array, PrimitiveArray, UInt64Array};
use arrow::buffer::NullBuffer;
use arrow::datatypes::{DataType, Decimal128Type, Float64Type, Int64Type};
use datafusion::common::Result;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;

use super::sum::overflow;

/// Shorter lists do not repay their loops.
const ROWS_PER_GROUP: usize = 32;

/// A function whose state can be made here.
pub(super) enum Total {
    Count,
    Sum(DataType),
    Average(DataType),
}

impl Total {
    pub fn of(function: &AggregateFunctionExpr) -> Option<Self> {
        let states = function.state_fields().ok()?;
        let sum = states.last()?.data_type().clone();
        let adds = matches!(sum, DataType::Int64 | DataType::Float64 | DataType::Decimal128(..));
        match function.fun().name() {
            _ if function.is_distinct() || function.expressions().len() != 1 || !adds => None,
            "count" => Some(Self::Count),
            "sum" => Some(Self::Sum(sum)),
            "avg" => Some(Self::Average(sum)),
            _ => None,
        }
    }
}

#[derive(Default)]
pub(super) struct Lists {
    /// The rows of each group.
    rows: Vec<Vec<u32>>,
    /// The arguments of this batch that have been summed, and their sums.
    sums: Vec<(ArrayRef, ArrayRef)>,
}

impl Lists {
    /// Starts on a batch, unless it has too many groups.
    pub fn fill(&mut self, groups: &[usize], count: usize) -> bool {
        if count * ROWS_PER_GROUP > groups.len() {
            return false;
        }
        self.sums.clear();
        self.rows.resize(count, Vec::new());
        self.rows.iter_mut().for_each(Vec::clear);
        groups.iter().zip(0..).for_each(|(&group, row)| self.rows[group].push(row));
        true
    }

    /// A state for each group, or `None` if the argument is narrower than its sum.
    pub fn states(&mut self, total: &Total, argument: &ArrayRef) -> Result<Option<Vec<ArrayRef>>> {
        let nulls = argument.logical_nulls().filter(|nulls| nulls.null_count() > 0);
        let counts = self.rows.iter().map(|rows| match &nulls {
            None => rows.len(),
            Some(nulls) => rows.iter().filter(|&&row| nulls.is_valid(row as usize)).count(),
        });
        let (Total::Sum(kind) | Total::Average(kind)) = total else {
            return Ok(Some(vec![Arc::new(Int64Array::from_iter_values(counts.map(|count| count as i64)))]));
        };
        if std::mem::discriminant(kind) != std::mem::discriminant(argument.data_type()) {
            return Ok(None);
        }
        let counts: Vec<_> = counts.map(|count| count as u64).collect();
        let known = self.sums.iter().find(|(summed, _)| Arc::ptr_eq(summed, argument));
        let sums = match (known, kind) {
            (Some((_, sums)), _) => Arc::clone(sums),
            (_, DataType::Int64) => self.sum::<Int64Type>(argument, &counts, |a, b| Some(a.wrapping_add(b)))?,
            (_, DataType::Float64) => self.sum::<Float64Type>(argument, &counts, |a, b| Some(a + b))?,
            _ => self.sum::<Decimal128Type>(argument, &counts, i128::checked_add)?,
        };
        self.sums.push((Arc::clone(argument), Arc::clone(&sums)));
        let sums = match sums.as_primitive_opt::<Decimal128Type>() {
            Some(decimals) => Arc::new(decimals.clone().with_data_type(kind.clone())),
            None => sums,
        };
        Ok(Some(match total {
            Total::Average(_) => vec![Arc::new(UInt64Array::new(counts.into(), sums.nulls().cloned())), sums],
            _ => vec![sums],
        }))
    }

    fn sum<T: ArrowPrimitiveType>(
        &self,
        argument: &ArrayRef,
        counts: &[u64],
        add: impl Fn(T::Native, T::Native) -> Option<T::Native>,
    ) -> Result<ArrayRef> {
        let (values, zero) = (&argument.as_primitive::<T>().values()[..], T::Native::default());
        let nulls = argument.nulls().filter(|nulls| nulls.null_count() > 0);
        let sums = self.rows.iter().map(|rows| {
            let mut rows = rows.iter().map(|&row| row as usize);
            match nulls {
                None => rows.try_fold(zero, |sum, row| add(sum, values[row])),
                Some(nulls) => rows.filter(|&row| nulls.is_valid(row)).try_fold(zero, |sum, row| add(sum, values[row])),
            }
        });
        let sums = sums.collect::<Option<Vec<_>>>().ok_or_else(overflow)?;
        let valid: NullBuffer = counts.iter().map(|&count| count > 0).collect();
        Ok(Arc::new(PrimitiveArray::<T>::new(sums.into(), Some(valid))))
    }
}
