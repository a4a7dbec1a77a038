//! Converts values to a column's type, and guesses the type of text.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::{CastOptions, cast};
use arrow::datatypes::{DataType, Field, TimeUnit};
use datafusion::common::nested_struct::cast_column;
use datafusion::common::{Result, exec_datafusion_err, exec_err};

use crate::types;

/// Narrowest first.
const GUESSES: [DataType; 6] = [
    DataType::Boolean,
    DataType::Int64,
    DataType::Float64,
    DataType::Date32,
    DataType::Timestamp(TimeUnit::Microsecond, None),
    DataType::Timestamp(TimeUnit::Nanosecond, None),
];

/// A double holds every whole number of up to this many digits.
const DOUBLE_DIGITS: usize = 15;
const PHONE_DIGITS: usize = 10;

/// Matches struct fields by name. A value that does not fit is an error, never NULL.
pub fn convert(array: &ArrayRef, field: &Field) -> Result<ArrayRef> {
    if array.data_type() == field.data_type() {
        return Ok(Arc::clone(array));
    }
    // Between two kinds of list, a cast would match struct fields by position.
    let array = &cast(array, &types::with_lists_of(array.data_type(), field.data_type()))?;
    cast_column(array, field.data_type(), &CastOptions { safe: false, ..CastOptions::default() })
        .map_err(|cause| exec_datafusion_err!("column {}: {:.200}", field.name(), cause.find_root().message()))
}

/// As [`convert`], for text whose type was guessed: refuses what a cast would accept by dropping something.
pub fn convert_guessed(text: &ArrayRef, field: &Field) -> Result<ArrayRef> {
    let data_type = field.data_type();
    if text.data_type() != data_type
        && let Some(strings) = text.as_string_view_opt()
        && let Some(value) = strings.iter().flatten().find(|value| !is_kept_by(data_type, value))
    {
        return exec_err!("column {}: '{value:.80}' does not fit the type {data_type}", field.name());
    }
    convert(text, field)
}

/// The narrowest type that keeps every value, or `Null` if there is no value.
pub fn guess(text: &[ArrayRef]) -> DataType {
    if text.iter().all(|array| array.null_count() == array.len()) {
        return DataType::Null;
    }
    // `Nan` and `Inf` are also words.
    let is_shown =
        |guess: &DataType| !guess.is_floating() || text.iter().any(|array| first_with_digit(array).is_some());
    let is_right = |guess: &DataType| text.iter().all(|array| fits(array, guess)) && is_shown(guess);
    GUESSES.into_iter().find(is_right).unwrap_or(DataType::Utf8View)
}

pub fn first_with_digit(text: &ArrayRef) -> Option<usize> {
    let has_digit = |value: &str| value.bytes().any(|byte| byte.is_ascii_digit());
    text.as_string_view().iter().position(|value| value.is_some_and(has_digit))
}

/// Whether a double would make infinity or zero of a number that is neither, such as the code `123E456`.
fn is_out_of_range(value: &str) -> bool {
    let exponent = value.bytes().position(|byte| byte.eq_ignore_ascii_case(&b'e'));
    (exponent.is_some() || value.len() > f64::MAX_10_EXP as usize)
        && value[..exponent.unwrap_or(value.len())].bytes().any(|byte| matches!(byte, b'1'..=b'9'))
        && value.parse::<f64>().is_ok_and(|number| number.is_infinite() || number == 0.0)
}

fn fits(text: &ArrayRef, data_type: &DataType) -> bool {
    convert_guessed(text, &Field::new("", data_type.clone(), true)).is_ok()
}

fn is_kept_by(data_type: &DataType, value: &str) -> bool {
    let value = value.trim();
    let unsigned = value.trim_start_matches(['-', '+']).as_bytes();
    // As in a postcode, where the zero matters.
    let zero_padded = matches!(unsigned, [b'0', b'0'..=b'9', ..]);
    // As in a telephone number.
    let dialled = value.starts_with('+') && unsigned.len() >= PHONE_DIGITS && unsigned.iter().all(u8::is_ascii_digit);
    let dashed_date = matches!(value.as_bytes(), [_, _, _, _, b'-', _, _, b'-', _, _, ..]);
    match data_type {
        DataType::Boolean => value.eq_ignore_ascii_case("true") || value.eq_ignore_ascii_case("false"),
        DataType::Int64 => !zero_padded && !dialled,
        DataType::Float64 => {
            let is_long_integer = unsigned.len() > DOUBLE_DIGITS && unsigned.iter().all(u8::is_ascii_digit);
            !zero_padded && !dialled && !is_long_integer && !is_out_of_range(value)
        }
        DataType::Date32 => dashed_date && value.len() == "2000-01-01".len(),
        DataType::Timestamp(unit, _) => {
            let fraction =
                value.split_once('.').map_or(0, |(_, rest)| rest.bytes().take_while(u8::is_ascii_digit).count());
            dashed_date && fraction <= if *unit == TimeUnit::Nanosecond { 9 } else { 6 }
        }
        _ => true,
    }
}
