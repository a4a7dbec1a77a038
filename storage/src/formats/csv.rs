//! Delimited text. The dialect is never guessed, but a default that the file contradicts is an error.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StringViewArray};
use arrow::csv::ReaderBuilder;
use arrow::csv::reader::Format;
use arrow::datatypes::{DataType, Field, Fields, Schema};
use arrow::error::ArrowError;
use async_stream::try_stream;
use bytes::{Buf, Bytes};
use datafusion::common::{DataFusionError, Result, exec_datafusion_err, exec_err};
use futures::{Stream, StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::text::{self, RowLimit, Sample};
use super::{Extension, FileScan, Options, Summary};
use crate::values;

const COMMON_DELIMITERS: [u8; 4] = *b",;\t|";
const UNCLOSED_QUOTE: &str = "a quote is opened and never closed";
const SAMPLE_BATCH_ROWS: usize = 1024;

#[derive(Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Dialect {
    pub options: Options,
    delimiter: u8,
    has_header: bool,
    /// The declared columns, which a file without a header holds in order.
    names: Vec<String>,
}

impl Dialect {
    pub fn new(options: &Options, extension: Option<Extension>, names: Vec<String>) -> Dialect {
        let (delimiter, has_header) = match extension {
            Some(Extension::Tsv) => (b'\t', true),
            Some(Extension::Tbl) => (b'|', false),
            _ => (b',', true),
        };
        Dialect {
            delimiter: options.delimiter.unwrap_or(delimiter),
            has_header: options.has_header.unwrap_or(has_header),
            options: options.clone(),
            names,
        }
    }

    fn builder<'a>(&self, names: impl Iterator<Item = &'a str>, batch_rows: usize) -> ReaderBuilder {
        let fields: Fields = names.map(|name| Field::new(name, DataType::Utf8View, true)).collect();
        let batch_rows = text::batch_rows(batch_rows, fields.len());
        ReaderBuilder::new(Arc::new(Schema::new(fields)))
            .with_delimiter(self.delimiter)
            .with_header(self.has_header)
            .with_batch_size(batch_rows)
    }
}

pub fn summarise(dialect: &Dialect, sample: &Sample) -> Result<Summary> {
    if sample.text.trim().is_empty() {
        return sample.summary(Fields::empty(), 0);
    }
    let first = first_row(&sample.text, dialect.delimiter)?;
    text::check_width(first.len())?;
    check_delimiter(dialect, &sample.text, first.len())?;
    // The sample may end at a line break inside quotes, which leaves its last row short.
    let builder = dialect.builder(first.iter().map(String::as_str), SAMPLE_BATCH_ROWS);
    let reader = builder.with_truncated_rows(!sample.is_whole_file).build_buffered(sample.text.as_bytes())?;
    let batches: Vec<_> = reader.try_collect().map_err(malformed)?;
    // A file without rows is never read, so a header that swallowed them must be caught here.
    if sample.is_whole_file && batches.is_empty() && first.iter().any(|name| name.contains(['\r', '\n'])) {
        return exec_err!("{UNCLOSED_QUOTE}");
    }
    let column = |index| batches.iter().map(|batch: &RecordBatch| Arc::clone(batch.column(index))).collect_vec();
    let mut types = (0..first.len()).map(|index| values::guess(&column(index))).collect_vec();

    let last_is_unnamed = match dialect.has_header {
        true => first.last().is_some_and(|name| name.trim().is_empty()),
        false => dialect.names.len() != first.len(),
    };
    let trailing_delimiter = last_is_unnamed && types.len() > 1 && types.last() == Some(&DataType::Null);
    types.truncate(types.len() - usize::from(trailing_delimiter));
    let names = names(dialect, &first[..types.len()], &types)?;
    let fields = names.into_iter().zip(types).map(|(name, data_type)| Field::new(name, data_type, true)).collect();
    Ok(Summary { trailing_delimiter, ..sample.summary(fields, batches.iter().map(RecordBatch::num_rows).sum())? })
}

fn first_row(text: &str, delimiter: u8) -> Result<Vec<String>> {
    let (schema, _) =
        Format::default().with_header(true).with_delimiter(delimiter).infer_schema(text.as_bytes(), Some(0))?;
    Ok(schema.fields().iter().map(|field| field.name().clone()).collect())
}

fn check_delimiter(dialect: &Dialect, text: &str, width: usize) -> Result<()> {
    // An extension that names another delimiter is good evidence, unless that delimiter splits nothing.
    if dialect.options.delimiter.is_some() || (dialect.delimiter != b',' && width > 1) {
        return Ok(());
    }
    // Every other stretch between quotes is inside them.
    let unquoted: String = text.split('"').step_by(2).flat_map(str::chars).take(1 << 16).collect();
    let lines = unquoted.split(['\r', '\n']).filter(|line| !line.is_empty()).collect_vec();
    for other in COMMON_DELIMITERS.into_iter().filter(|&other| other != dialect.delimiter).map(char::from) {
        let splits_further = |line: &&str| line.matches(other).count() >= width;
        // A single column may be a title above the real header, so there the later lines count too.
        let most_lines = width == 1 && 2 * lines.iter().copied().filter(splits_further).count() > lines.len();
        if most_lines || lines.first().is_some_and(splits_further) {
            let (other, own) = (other.escape_default(), char::from(dialect.delimiter).escape_default());
            return exec_err!(
                "its fields seem to be separated by '{other}', not '{own}'; \
                 say which with CREATE EXTERNAL TABLE ... OPTIONS ('delimiter' '{other}')"
            );
        }
    }
    Ok(())
}

fn names(dialect: &Dialect, first: &[String], types: &[DataType]) -> Result<Vec<String>> {
    let numbered = |index: usize| format!("column_{}", index + 1);
    if !dialect.has_header {
        return match dialect.names.len() {
            0 => Ok((0..first.len()).map(numbered).collect()),
            declared if declared == first.len() => Ok(dialect.names.clone()),
            declared => exec_err!("it has {} fields in a row, but the table declares {declared}", first.len()),
        };
    }
    if dialect.options.has_header.is_none() {
        check_header(first, types)?;
    }
    let name = |(index, name): (usize, &String)| match name.trim() {
        "" => numbered(index),
        name => name.to_owned(),
    };
    Ok(first.iter().enumerate().map(name).collect())
}

fn check_header(first: &[String], types: &[DataType]) -> Result<()> {
    let named = first.iter().zip(types).filter(|(name, _)| !name.trim().is_empty()).collect_vec();
    // Only a column that is not text can show whether its first cell is a name or a value.
    let is_value = |&(name, data_type): &(&String, &DataType)| {
        let cell: ArrayRef = Arc::new(StringViewArray::from(vec![name.as_str()]));
        let data_type = if data_type.is_null() { values::guess(&[Arc::clone(&cell)]) } else { data_type.clone() };
        (!data_type.is_string()).then(|| values::fits(&cell, &data_type))
    };
    // The first column is often an index with no name. A header read as a row makes every column text.
    let has_unnamed_values = first.iter().zip(types).skip(1).any(|(name, of)| name.trim().is_empty() && !of.is_null());
    let problem = if named.iter().filter_map(is_value).all_equal_value().is_ok_and(|all_are| all_are) {
        "its first line looks like data, not a header"
    } else if has_unnamed_values && types.iter().all(|data_type| data_type.is_string() || data_type.is_null()) {
        "its first line looks like a title above the header, which must be removed"
    } else {
        return Ok(());
    };
    exec_err!("{problem}; use CREATE EXTERNAL TABLE with the option has_header to say whether it is a header")
}

pub fn read<'a>(dialect: &'a Dialect, scan: &'a FileScan) -> impl Stream<Item = Result<RecordBatch>> + Send + 'a {
    try_stream! {
        let summary = &scan.member.summary;
        let names = summary.fields.iter().map(|field| field.name().as_str());
        let mut places = scan.places();
        places.extend(summary.trailing_delimiter.then_some(summary.fields.len()));
        let builder = dialect.builder(names.chain(summary.trailing_delimiter.then_some("")), scan.batch_rows);
        let mut decoder = builder.with_projection(places).build_decoder();

        // After one more line break every row has ended, unless a quote is still open.
        let line_break = stream::iter([Ok(Bytes::from_static(b"\n"))]);
        let mut chunks = text::chunks(scan.reader.clone(), &dialect.options)?.chain(line_break);
        let mut limit = RowLimit::default();
        while let Some(mut chunk) = chunks.try_next().await? {
            while !chunk.is_empty() {
                let room = decoder.capacity();
                let bytes = decoder.decode(&chunk).map_err(malformed)?;
                chunk.advance(bytes);
                limit.advance(bytes, room - decoder.capacity())?;
                let full = if decoder.capacity() == 0 { decoder.flush().map_err(malformed)? } else { None };
                if let Some(batch) = full {
                    yield check_trailing(summary, batch)?;
                }
            }
        }
        let room = decoder.capacity();
        if decoder.decode(&[]).is_err() || decoder.capacity() != room {
            exec_err!("{UNCLOSED_QUOTE}")?;
        }
        if let Some(batch) = decoder.flush().map_err(malformed)? {
            yield check_trailing(summary, batch)?;
        }
    }
}

fn check_trailing(summary: &Summary, batch: RecordBatch) -> Result<RecordBatch> {
    let last = batch.columns().last().filter(|last| summary.trailing_delimiter && last.null_count() < last.len());
    match last.and_then(|last| last.as_string_view().iter().flatten().next()) {
        Some(value) => Err(text::sample_advice(exec_datafusion_err!("'{value:.80}' comes after the last column"))),
        None => Ok(batch),
    }
}

fn malformed(cause: ArrowError) -> DataFusionError {
    exec_datafusion_err!(
        "{cause}; the file must be UTF-8 with as many fields in each line as in the first, \
         so check the option delimiter, and remove any title or footer lines"
    )
}
