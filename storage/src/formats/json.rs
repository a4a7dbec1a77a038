//! JSON Lines: a sequence of objects, each of which is a row.

use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::datatypes::{Field, Fields, Schema};
use arrow::json::ReaderBuilder;
use datafusion::common::Result;
use itertools::Itertools;
use serde::de::{DeserializeSeed, IgnoredAny};
use serde_json::Deserializer;

use super::json_shape::{Object, Shape};
use super::text::{self, Fault, SAMPLE_ADVICE, Sample, Window};
use super::text_read::{Place, Rows};
use super::{FileScan, Summary};
use crate::table::Source;
use crate::values;

const NOT_OBJECTS: &str = "expected JSON Lines, with one object on each line; `jq -c '.[]'` converts an array";
/// The decoder sets aside room for a whole batch of values at once.
const MAX_BATCH_VALUES: usize = 1 << 20;

pub fn summarise(sample: &Sample) -> Result<Summary> {
    let (text, mut shape, mut rows) = (sample.text(), Shape::Object(Object::default()), 0);
    for object in objects(text) {
        let (offset, object) = match object {
            Ok(found) => found,
            // An object may span lines, and so the end of the sample.
            Err((_, true)) if !sample.is_whole_file => break,
            Err((fault, _)) => return Err(sample.locate(fault)),
        };
        let parsed = shape.deserialize(&mut Deserializer::from_str(object));
        parsed.map_err(|cause| sample.locate(syntax_fault(text, offset, &cause)))?;
        rows += 1;
    }
    let fields = if let Shape::Object(object) = shape { object.fields() } else { Fields::empty() };
    sample.summary(fields, rows, 0)
}

/// Each object's offset and text. An error also says whether the text merely stopped short.
fn objects(text: &str) -> impl Iterator<Item = Result<(usize, &str), (Fault, bool)>> {
    let mut values = Deserializer::from_str(text).into_iter::<IgnoredAny>();
    std::iter::from_fn(move || {
        let start = text.len() - text[values.byte_offset()..].trim_ascii_start().len();
        Some(match values.next()? {
            _ if !text[start..].starts_with('{') => Err((Fault::new(start, NOT_OBJECTS), false)),
            Ok(_) => Ok((start, &text[start..values.byte_offset()])),
            Err(cause) if cause.is_eof() => Err((Fault::new(start, "the file ends in the middle of an object"), true)),
            Err(cause) => Err((syntax_fault(text, 0, &cause), false)),
        })
    })
}

/// The parser counts lines from `start`, where it began.
fn syntax_fault(text: &str, start: usize, cause: &serde_json::Error) -> Fault {
    let before: usize = text[start..].split_inclusive('\n').take(cause.line().saturating_sub(1)).map(str::len).sum();
    let message = cause.to_string();
    let message = message.rsplit_once(" at line ").map_or(message.as_str(), |(message, _)| message);
    let advice =
        if cause.is_syntax() { "; it is not valid JSON, which has no NaN, comments or trailing commas" } else { "" };
    Fault::new(start + before, format!("{message}{advice}"))
}

pub struct JsonRows<'a>(pub &'a FileScan<'a>);

/// Inside a value, a comma always parts `}` from `{`, and a string holds no line break.
fn starts_row(bytes: &[u8], line: usize) -> bool {
    bytes[line..].trim_ascii_start().starts_with(b"{") && bytes[..line].trim_ascii_end().ends_with(b"}")
}

/// The starts of the lines that are not empty.
fn line_starts(bytes: &[u8]) -> impl DoubleEndedIterator<Item = usize> {
    let starts = memchr::memchr2_iter(b'\r', b'\n', bytes).map(|end| end + 1);
    starts.filter(|&start| bytes.get(start).is_some_and(|byte| !b"\r\n".contains(byte)))
}

impl Rows for JsonRows<'_> {
    fn boundary(&self, bytes: &[u8]) -> Option<usize> {
        line_starts(bytes).find(|&line| starts_row(bytes, line))
    }

    fn decode(&self, window: &Window, _: Place) -> Result<(Vec<RecordBatch>, usize), Fault> {
        let (text, bytes) = (window.text(), window.text().as_bytes());
        let end = match window.is_last {
            true => text.len(),
            false => line_starts(bytes).rfind(|&line| starts_row(bytes, line)).unwrap_or_else(|| {
                objects(text).map_while(Result::ok).last().map_or(0, |(offset, object)| offset + object.len())
            }),
        };
        let batches = self.batches(&text[..end], self.0.batch_rows).map_err(|cause| {
            // The decoder does not say where it failed, so the rows are tried one by one.
            let failure = objects(&text[..end]).find_map(|object| match object {
                Ok((offset, object)) => self.batches(object, 1).err().map(|cause| (offset, cause)).map(Ok),
                Err((fault, _)) => Some(Err(fault)),
            });
            failure.unwrap_or(Ok((0, cause))).map_or_else(
                |fault| fault,
                |(offset, cause)| match self.0.layout.guessed {
                    true => Fault::new(offset, format!("{:.300}; {SAMPLE_ADVICE}", cause.message())),
                    false => Fault::new(offset, format!("{:.300}", cause.message())),
                },
            )
        })?;
        Ok((batches, end))
    }
}

impl JsonRows<'_> {
    fn batches(&self, text: &str, batch_rows: usize) -> Result<Vec<RecordBatch>> {
        let scan = self.0;
        // To notice a key that the sample lacked, the decoder must know every key that it had.
        let columns = match scan.layout.guessed {
            true => (0..scan.layout.fields.len()).collect_vec(),
            false => scan.columns.iter().copied().unique().collect(),
        };
        let field =
            |column| Field::new(scan.stored_name(column), text::as_text(scan.layout.fields[column].data_type()), true);
        let fields: Fields = columns.into_iter().map(field).collect();
        // No row is shorter than `{}`.
        let batch_rows = batch_rows.min(MAX_BATCH_VALUES / fields.len().max(1)).min(text.len() / 2).max(1);
        let builder = ReaderBuilder::new(Arc::new(Schema::new(fields))).with_batch_size(batch_rows);
        let reader =
            builder.with_coerce_primitive(true).with_strict_mode(scan.layout.guessed).build(text.as_bytes())?;
        reader.map(|batch| self.convert(&batch?)).collect()
    }

    fn convert(&self, text: &RecordBatch) -> Result<RecordBatch> {
        let FileScan { layout, member, columns, .. } = self.0;
        let convert = if layout.guessed { values::convert_guessed } else { values::convert };
        let (mut fields, mut arrays) = (Vec::new(), Vec::new());
        for &column in columns.iter().unique().filter(|&&it| !matches!(member.sources[it], Source::Partition(_))) {
            let (name, field) = (self.0.stored_name(column), &layout.fields[column]);
            arrays.push(convert(text.column(text.schema_ref().index_of(name)?), field)?);
            fields.push(Field::new(name, field.data_type().clone(), true));
        }
        let count = RecordBatchOptions::new().with_row_count(Some(text.num_rows()));
        Ok(RecordBatch::try_new_with_options(Arc::new(Schema::new(fields)), arrays, &count)?)
    }
}
