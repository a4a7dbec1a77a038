//! `sum`, as DataFusion has it, except that a sum of decimals that passes 38 digits is an error and does not wrap.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Decimal128Array};
use arrow::compute::{not, nullif, prep_null_mask_filter};
use arrow::datatypes::{DECIMAL128_MAX_PRECISION, DataType, Decimal128Type, DecimalType, FieldRef};
use datafusion::common::{DataFusionError, Result, ScalarValue, exec_datafusion_err};
use datafusion::functions_aggregate::sum::Sum;
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::utils::AggregateOrderSensitivity;
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, EmitTo, GroupsAccumulator, ReversedUDAF, SetMonotonicity, Signature,
};
use datafusion::physical_expr::NullState;

pub(crate) fn overflow() -> DataFusionError {
    exec_datafusion_err!("a sum of decimals overflows 38 digits; cast its argument to DOUBLE or to a smaller scale")
}

pub(crate) fn checked_sum() -> Arc<AggregateUDF> {
    Arc::new(AggregateUDF::new_from_impl(CheckedSum(Sum::new())))
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct CheckedSum(Sum);

/// The scale of a sum that must be checked. A narrower one has ten digits to spare, and more again in its 128 bits.
fn checked_scale(arguments: &AccumulatorArgs) -> Option<i8> {
    match arguments.return_type() {
        &DataType::Decimal128(DECIMAL128_MAX_PRECISION, scale) if !arguments.is_distinct => Some(scale),
        _ => None,
    }
}

pub(crate) fn fits(sum: i128) -> bool {
    Decimal128Type::is_valid_decimal_precision(sum, DECIMAL128_MAX_PRECISION)
}

impl AggregateUDFImpl for CheckedSum {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn signature(&self) -> &Signature {
        self.0.signature()
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        self.0.return_type(arguments)
    }

    fn state_fields(&self, arguments: StateFieldsArgs) -> Result<Vec<FieldRef>> {
        self.0.state_fields(arguments)
    }

    fn accumulator(&self, arguments: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        match checked_scale(&arguments) {
            Some(scale) => Ok(Box::new(OneSum { sum: 0, count: 0, scale })),
            None => self.0.accumulator(arguments),
        }
    }

    fn create_sliding_accumulator(&self, arguments: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        match checked_scale(&arguments) {
            Some(_) => self.accumulator(arguments),
            None => self.0.create_sliding_accumulator(arguments),
        }
    }

    fn groups_accumulator_supported(&self, arguments: AccumulatorArgs) -> bool {
        self.0.groups_accumulator_supported(arguments)
    }

    fn create_groups_accumulator(&self, arguments: AccumulatorArgs) -> Result<Box<dyn GroupsAccumulator>> {
        let kind = arguments.return_type().clone();
        match checked_scale(&arguments) {
            Some(_) => Ok(Box::new(Sums { sums: Vec::new(), seen: NullState::new(), kind })),
            None => self.0.create_groups_accumulator(arguments),
        }
    }

    fn reverse_expr(&self) -> ReversedUDAF {
        self.0.reverse_expr()
    }

    fn order_sensitivity(&self) -> AggregateOrderSensitivity {
        self.0.order_sensitivity()
    }

    fn set_monotonicity(&self, kind: &DataType) -> SetMonotonicity {
        self.0.set_monotonicity(kind)
    }
}

#[derive(Debug)]
struct OneSum {
    sum: i128,
    count: usize,
    scale: i8,
}

impl OneSum {
    fn value(&self) -> ScalarValue {
        ScalarValue::Decimal128((self.count > 0).then_some(self.sum), DECIMAL128_MAX_PRECISION, self.scale)
    }

    /// Returns how many values there were.
    fn apply(&mut self, values: &ArrayRef, step: impl Fn(i128, i128) -> Option<i128>) -> Result<usize> {
        let values = values.as_primitive::<Decimal128Type>();
        let sum = match values.null_count() {
            0 => values.values().iter().copied().try_fold(self.sum, step),
            _ => values.iter().flatten().try_fold(self.sum, step),
        };
        self.sum = sum.ok_or_else(overflow)?;
        Ok(values.len() - values.null_count())
    }
}

impl Accumulator for OneSum {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.count += self.apply(&values[0], i128::checked_add)?;
        Ok(())
    }

    fn retract_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.count -= self.apply(&values[0], i128::checked_sub)?;
        Ok(())
    }

    fn supports_retract_batch(&self) -> bool {
        true
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        self.update_batch(states)
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        Ok(vec![self.value()])
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        fits(self.sum).then(|| self.value()).ok_or_else(overflow)
    }

    fn size(&self) -> usize {
        size_of::<Self>()
    }
}

struct Sums {
    sums: Vec<i128>,
    seen: NullState,
    kind: DataType,
}

impl GroupsAccumulator for Sums {
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        count: usize,
    ) -> Result<()> {
        self.sums.resize(count, 0);
        let (sums, mut overflowed) = (self.sums.as_mut_slice(), false);
        self.seen.accumulate(groups, values[0].as_primitive::<Decimal128Type>(), filter, count, |group, value| {
            match sums[group].checked_add(value) {
                Some(sum) => sums[group] = sum,
                None => overflowed = true,
            }
        });
        if overflowed { Err(overflow()) } else { Ok(()) }
    }

    fn merge_batch(&mut self, states: &[ArrayRef], groups: &[usize], count: usize) -> Result<()> {
        self.update_batch(states, groups, None, count)
    }

    fn state(&mut self, emit: EmitTo) -> Result<Vec<ArrayRef>> {
        let sums = Decimal128Array::new(emit.take_needed(&mut self.sums).into(), self.seen.build(emit));
        Ok(vec![Arc::new(sums.with_data_type(self.kind.clone()))])
    }

    fn evaluate(&mut self, emit: EmitTo) -> Result<ArrayRef> {
        let sums = self.state(emit)?.swap_remove(0);
        let all_fit = sums.as_primitive::<Decimal128Type>().values().iter().all(|&sum| fits(sum));
        all_fit.then_some(sums).ok_or_else(overflow)
    }

    fn convert_to_state(&self, values: &[ArrayRef], filter: Option<&BooleanArray>) -> Result<Vec<ArrayRef>> {
        let sums = values[0].as_primitive::<Decimal128Type>().clone().with_data_type(self.kind.clone());
        Ok(vec![match filter {
            Some(filter) => nullif(&sums, &not(&true_rows(filter))?)?,
            None => Arc::new(sums),
        }])
    }

    fn size(&self) -> usize {
        self.sums.capacity() * size_of::<i128>() + self.seen.size()
    }
}

/// A filter with false for NULL.
pub(super) fn true_rows(filter: &BooleanArray) -> BooleanArray {
    if filter.null_count() > 0 { prep_null_mask_filter(filter) } else { filter.clone() }
}
