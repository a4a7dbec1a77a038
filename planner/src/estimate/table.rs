//! What a table's footers say about its columns.

use arrow::datatypes::DataType;
use collet_storage::Table;
use datafusion::catalog::TableProvider;
use datafusion::common::{Result, ScalarValue, Statistics};

use super::{ColumnEstimate, Estimate};

/// Up to here, a column's stored bits for each row are taken to be those of a dictionary code.
const LARGEST_CODE_BITS: f64 = 14.0;

/// Only the columns in `used` are looked at closely.
pub(crate) fn of_table(table: &Table, used: &[usize]) -> Result<Estimate> {
    let schema = table.schema();
    let statistics = table.statistics().unwrap_or_else(|| Statistics::new_unknown(&schema));
    let rows = statistics.num_rows.get_value().map_or(1.0, |&rows| rows as f64).max(1.0);
    let mut columns: Vec<_> = schema.fields().iter().map(|field| ColumnEstimate::unknown(field, rows)).collect();
    for &index in used {
        let (column, known) = (&mut columns[index], &statistics.column_statistics[index]);
        column.range = known.min_value.get_value().and_then(ordinal).zip(known.max_value.get_value().and_then(ordinal));
        if let Some((min, max)) = column.range {
            column.domain = rows.min(max - min + 1.0).max(1.0);
        } else if schema.field(index).data_type() == &DataType::Utf8View {
            let stored: u64 = table.splits(&[index], None)?.iter().map(|split| split.bytes).sum();
            let bits = 8.0 * stored as f64 / rows;
            if bits <= LARGEST_CODE_BITS {
                column.domain = rows.min(bits.exp2());
            }
            // A view takes 16 bytes, and holds up to 12 of text itself.
            let text = known.byte_size.get_value().map_or(0.0, |&bytes| bytes as f64 / rows);
            column.bytes = if text > 12.0 { 16.0 + text } else { 16.0 };
        }
    }
    Ok(Estimate { rows, columns })
}

/// A value's place among those of its type, where neighbours differ by one.
pub(super) fn ordinal(value: &ScalarValue) -> Option<f64> {
    use ScalarValue::*;
    Some(match *value {
        Int8(value) => value?.into(),
        Int16(value) => value?.into(),
        Int32(value) | Date32(value) => value?.into(),
        UInt8(value) => value?.into(),
        UInt16(value) => value?.into(),
        UInt32(value) => value?.into(),
        UInt64(value) => value? as f64,
        Decimal128(value, ..) => value? as f64,
        Int64(value)
        | Date64(value)
        | TimestampSecond(value, _)
        | TimestampMillisecond(value, _)
        | TimestampMicrosecond(value, _)
        | TimestampNanosecond(value, _) => value? as f64,
        _ => return None,
    })
}
