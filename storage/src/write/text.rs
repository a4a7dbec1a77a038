//! Rows as CSV and as JSON Lines.

use std::sync::Arc;

use arrow::array::{Array, AsArray, RecordBatch, StringViewArray};
use arrow::buffer::NullBuffer;
use arrow::datatypes::{DataType, FieldRef, Float64Type, Schema};
use arrow::error::ArrowError;
use arrow::json::writer::{Encoder, EncoderFactory, EncoderOptions, LineDelimited, NullableEncoder, WriterBuilder};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use datafusion::common::Result;

use super::shape::Encoding;

/// A spreadsheet takes a cell that starts with one of these for a formula.
const FORMULA_STARTS: &[u8] = b"=+-@\t\r";

/// Arrow's own writer cannot tell an empty string from NULL.
pub struct Csv {
    delimiter: u8,
    escape_formulas: bool,
    /// By byte. Other delimiters count too, since a spreadsheet splits by that of its locale.
    needs_quotes: [bool; 256],
}

enum Column<'a> {
    Text(&'a StringViewArray),
    Other(ArrayFormatter<'a>, Option<NullBuffer>),
}

impl Csv {
    pub fn new(encoding: &Encoding) -> Csv {
        let is_special = |byte| byte as u8 == encoding.delimiter || b"\"\r\n,;\t|".contains(&(byte as u8));
        let needs_quotes = std::array::from_fn(is_special);
        Csv { delimiter: encoding.delimiter, escape_formulas: encoding.escape_formulas, needs_quotes }
    }

    pub fn header(&self, schema: &Schema, out: &mut Vec<u8>) {
        for field in schema.fields() {
            self.text(field.name().as_bytes(), out);
            out.push(self.delimiter);
        }
        out.pop();
        out.push(b'\n');
    }

    pub fn rows(&self, batch: &RecordBatch, out: &mut Vec<u8>) -> Result<()> {
        let options = FormatOptions::new().with_display_error(false);
        let columns = batch.columns().iter().map(|array| match array.as_string_view_opt() {
            Some(text) => Ok(Column::Text(text)),
            None => Ok(Column::Other(ArrayFormatter::try_new(array, &options)?, array.logical_nulls())),
        });
        let (columns, mut value) = (columns.collect::<Result<Vec<_>>>()?, String::new());
        for row in 0..batch.num_rows() {
            let start = out.len();
            for column in &columns {
                match column {
                    Column::Text(text) if text.is_valid(row) => self.text(text.value(row).as_bytes(), out),
                    Column::Other(formatter, nulls) if nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row)) => {
                        value.clear();
                        formatter.value(row).write(&mut value)?;
                        cell(value.as_bytes(), value.as_bytes().contains(&self.delimiter), out);
                    }
                    Column::Text(_) | Column::Other(..) => {}
                }
                out.push(self.delimiter);
            }
            out.pop();
            // Readers skip a line that is blank but for delimiters, which is what a row of NULLs would be.
            let is_blank = out.len() - start < columns.len();
            out.extend_from_slice(if is_blank { b"\"\"\n" } else { b"\n" });
        }
        Ok(())
    }

    fn text(&self, text: &[u8], out: &mut Vec<u8>) {
        let is_formula = text.first().is_some_and(|first| FORMULA_STARTS.contains(first));
        if is_formula && self.escape_formulas {
            return cell(&[b"'", text].concat(), true, out);
        }
        // Some readers trim a bare cell, or take it for a comment or a byte-order mark.
        let has_weak_end = matches!(text, [] | [b' ' | b'#' | 0xEF, ..] | [.., b' ']);
        let has_special_byte = text.iter().any(|&byte| self.needs_quotes[usize::from(byte)]);
        cell(text, is_formula || has_weak_end || has_special_byte || could_be_value(text), out);
    }
}

/// True of every number, time and boolean as it is written. Text of this look is quoted, to tell the two apart.
pub fn could_be_value(cell: &[u8]) -> bool {
    let is_word = |word: &&str| word.as_bytes().eq_ignore_ascii_case(cell);
    matches!(cell, [b'0'..=b'9' | b'+' | b'-' | b'.', ..])
        || ["true", "false", "nan", "inf", "infinity"].iter().any(is_word)
}

fn cell(text: &[u8], quoted: bool, out: &mut Vec<u8>) {
    if !quoted {
        return out.extend_from_slice(text);
    }
    out.push(b'"');
    for part in text.split(|&byte| byte == b'"') {
        out.extend_from_slice(part);
        out.extend_from_slice(b"\"\"");
    }
    out.pop();
}

pub fn json_rows(batch: &RecordBatch, out: &mut Vec<u8>) -> Result<()> {
    let builder = WriterBuilder::new().with_explicit_nulls(true).with_encoder_factory(Arc::new(KeepNonFinite));
    let mut writer = builder.build::<_, LineDelimited>(out);
    writer.write(batch)?;
    Ok(writer.finish()?)
}

/// JSON has no number for NaN or infinity, and Arrow would write them as null. They become strings.
#[derive(Debug)]
struct KeepNonFinite;

struct Floats(Vec<f64>);

impl EncoderFactory for KeepNonFinite {
    fn make_default_encoder<'a>(
        &self,
        _: &'a FieldRef,
        array: &'a dyn Array,
        _: &'a EncoderOptions,
    ) -> Result<Option<NullableEncoder<'a>>, ArrowError> {
        if !array.data_type().is_floating() {
            return Ok(None);
        }
        let doubles = arrow::compute::cast(array, &DataType::Float64)?;
        let values = doubles.as_primitive::<Float64Type>().values();
        let encoder = || NullableEncoder::new(Box::new(Floats(values.to_vec())), array.nulls().cloned());
        Ok(values.iter().any(|value| !value.is_finite()).then(encoder))
    }
}

impl Encoder for Floats {
    fn encode(&mut self, row: usize, out: &mut Vec<u8>) {
        let value = self.0[row];
        let text = if value.is_finite() { format!("{value:?}") } else { format!("\"{value}\"") };
        out.extend_from_slice(text.as_bytes());
    }
}
