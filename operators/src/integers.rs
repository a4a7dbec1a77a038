//! Views integers, dates and times of every width as `i64`, so that key logic is written once.

use arrow::array::{Array, ArrayData, Int64Array};
use arrow::buffer::ScalarBuffer;
use arrow::datatypes::{ArrowNativeType, DataType};

/// Equal values give equal integers and unequal ones do not. `None` for any other type.
pub(crate) fn integers(array: &dyn Array) -> Option<Int64Array> {
    use DataType::*;
    let widen = match array.data_type() {
        Int64 | UInt64 | Date64 | Time64(_) | Timestamp(..) | Duration(_) | Decimal64(..) => values::<i64>,
        Int32 | Date32 | Time32(_) | Decimal32(..) => widen::<i32>,
        Int16 => widen::<i16>,
        Int8 => widen::<i8>,
        UInt32 => widen::<u32>,
        UInt16 => widen::<u16>,
        UInt8 => widen::<u8>,
        _ => return None,
    };
    Some(Int64Array::new(widen(&array.to_data()), array.nulls().cloned()))
}

/// The least and greatest value that is not NULL.
pub(crate) fn extremes(values: &Int64Array) -> Option<(i64, i64)> {
    arrow::compute::min(values).zip(arrow::compute::max(values))
}

fn values<T: ArrowNativeType>(data: &ArrayData) -> ScalarBuffer<T> {
    ScalarBuffer::new(data.buffers()[0].clone(), data.offset(), data.len())
}

fn widen<T: ArrowNativeType + Into<i64>>(data: &ArrayData) -> ScalarBuffer<i64> {
    values::<T>(data).iter().map(|&value| value.into()).collect::<Vec<_>>().into()
}
