//! Gives the cells of a CSV column a type, and converts them to it.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, StringViewArray};
use arrow::datatypes::{DataType, Field};
use datafusion::common::Result;
use itertools::Itertools;

use super::spelling::{self, Convention, Doubt, Reading, Spelling};
use crate::formats::Options;
use crate::formats::options::{DateOrder, DecimalSeparator};
use crate::formats::text::SAMPLE_ADVICE;
use crate::values;

/// Nearly every column of text shows what it is within this many cells.
const GLANCE_CELLS: usize = 16;

/// Each column's type and spelling. A column that does not show its own spelling takes that of the others.
pub fn infer(columns: &[ArrayRef], options: &Options, delimiter: u8) -> Vec<(DataType, Spelling)> {
    let plain = columns.iter().map(|column| values::guess(std::slice::from_ref(column))).collect_vec();
    let evidence = columns.iter().zip(&plain).map(|(column, plain)| {
        let cells = column.as_string_view();
        let cells = (0..cells.len()).map(|row| cells.value(row));
        match plain {
            DataType::Float64 => {
                let is_proof = |cell| spelling::decimal_shown_by([cell].into_iter(), delimiter).is_some();
                (cells.into_iter().any(is_proof).then_some(DecimalSeparator::Point), None)
            }
            DataType::Utf8View => {
                (spelling::decimal_shown_by(cells.clone(), delimiter), spelling::order_shown_by(cells))
            }
            _ => (None, None),
        }
    });
    let (decimals, orders): (Vec<_>, Vec<_>) = evidence.unzip();
    // A column of versions shows points in any language, so others are believed only if the delimiter agrees.
    let commas_are_likely = delimiter == b';' || decimals.contains(&Some(DecimalSeparator::Comma));
    let shared_decimal = decimals.iter().flatten().all_equal_value().ok().copied();
    let shared_decimal = shared_decimal.filter(|&shared| (shared == DecimalSeparator::Comma) == commas_are_likely);
    let shared_order = orders.iter().flatten().all_equal_value().ok().copied();
    let column = |(index, plain): (usize, DataType)| {
        let texts = plain.is_string().then(|| columns[index].as_string_view());
        let spelling = Spelling {
            decimal: options.decimal_separator.or(decimals[index]).or(shared_decimal),
            commas_are_likely,
            currency: spelling::currency_shown_by(texts.into_iter().flatten().flatten()),
            order: options.date_order.or(orders[index]).or(shared_order),
            order_is_given: options.date_order.is_some(),
            is_shown: decimals[index].is_some()
                || orders[index].is_some()
                || (plain.is_numeric() && options.decimal_separator.is_some()),
        };
        let is_settled = !plain.is_string() && is_plain(spelling, &plain);
        (if is_settled { plain } else { guess(&columns[index], spelling) }, spelling)
    };
    plain.into_iter().enumerate().map(column).collect()
}

/// `None` if the column reads the same under any. `is_whole` says that the file has no more cells than these.
pub fn convention(column: &ArrayRef, data_type: &DataType, spelling: Spelling, is_whole: bool) -> Option<Convention> {
    let (option, value) = match (spelling.decimal, spelling.order) {
        (Some(DecimalSeparator::Comma), _) if data_type.is_numeric() => ("decimal_separator", ","),
        _ if data_type.is_numeric() && spelling.has_plain_points() => ("decimal_separator", "."),
        (_, Some(DateOrder::Dmy)) if data_type.is_temporal() => ("date_order", "DMY"),
        (_, Some(DateOrder::Mdy)) if data_type.is_temporal() => ("date_order", "MDY"),
        _ => return None,
    };
    let unaided = Spelling { decimal: None, commas_are_likely: true, order: None, ..spelling };
    let needs_it = |cell: &str| {
        !cell.bytes().all(|byte| byte.is_ascii_digit())
            && matches!(unaided.read(cell), Reading::Doubtful(_, Doubt::Decimal | Doubt::Order))
    };
    let is_shown = spelling.is_shown;
    (is_shown || !is_whole || column.as_string_view().iter().flatten().any(needs_it)).then_some(Convention {
        option,
        value,
        is_shown,
    })
}

/// Whether a cell that a cast accepts means what the cast makes of it.
fn is_plain(spelling: Spelling, data_type: &DataType) -> bool {
    spelling.has_plain_points() || data_type.is_integer() || !data_type.is_numeric()
}

/// A doubt does not make a column text, where it would sort wrongly. It is an error when the column is read.
fn guess(column: &ArrayRef, spelling: Spelling) -> DataType {
    let of = |start: usize, cells: usize| {
        let respelt = respell(&column.slice(start, cells.min(column.len() - start)), spelling, |_| true);
        respelt.map_or(DataType::Utf8View, |respelt| values::guess(&[respelt]))
    };
    // A run of `NaN` would pass for text.
    let glance = of(values::first_with_digit(column).unwrap_or(0), GLANCE_CELLS);
    if glance.is_string() { DataType::Utf8View } else { of(0, column.len()) }
}

/// The row that cannot be converted, and why.
pub type Refusal = (usize, String);

fn respell(column: &ArrayRef, spelling: Spelling, accepts: impl Fn(Doubt) -> bool) -> Result<ArrayRef, Refusal> {
    let cell = |(row, cell): (usize, Option<&'_ str>)| -> Result<Option<String>, Refusal> {
        let cell = cell.unwrap_or_default();
        match spelling.read(cell) {
            Reading::Missing => Ok(None),
            Reading::Sure(value) => Ok(Some(Cow::into_owned(value))),
            Reading::Doubtful(value, doubt) if accepts(doubt) => Ok(Some(value)),
            Reading::Doubtful(_, doubt) => Err((row, format!("'{cell:.80}' {}", doubt.explain()))),
            Reading::Misfit => {
                let advice = "check the options decimal_separator and date_order, or declare the column TEXT";
                Err((row, format!("'{cell:.80}' is not spelt like the other values; {advice}")))
            }
        }
    };
    let respelt: StringViewArray = column.as_string_view().iter().enumerate().map(cell).try_collect()?;
    Ok(Arc::new(respelt))
}

/// `guessed` says that the type was inferred, so that a cast may not drop anything to make a value fit.
pub fn convert(column: &ArrayRef, field: &Field, spelling: Spelling, guessed: bool) -> Result<ArrayRef, Refusal> {
    let cast =
        |text: &ArrayRef| if guessed { values::convert_guessed(text, field) } else { values::convert(text, field) };
    let data_type = field.data_type();
    if is_plain(spelling, data_type)
        && let Ok(converted) = cast(column)
    {
        return Ok(converted);
    }
    let named = |(row, cause): Refusal| (row, format!("column {}: {cause}", field.name()));
    let respelt = respell(column, spelling, |doubt| doubt == Doubt::Sign && !guessed).map_err(named)?;
    cast(&respelt).map_err(|_| {
        let row = (0..respelt.len()).find(|&row| cast(&respelt.slice(row, 1)).is_err()).unwrap_or(0);
        let advice = if guessed { SAMPLE_ADVICE } else { "correct the value or the column's declared type" };
        named((
            row,
            format!("'{:.80}' does not fit the type {data_type}; {advice}", column.as_string_view().value(row)),
        ))
    })
}
