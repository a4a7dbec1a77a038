//! What CSV and JSON share: decompressed bytes, and the sample from which columns are inferred.
//!
//! Both are decoded as text and cast afterwards, since a cast refuses values that Arrow's readers would cut to fit.

use arrow::datatypes::{DataType, Fields};
use bytes::{Buf, Bytes};
use datafusion::common::{DataFusionError, Result, exec_datafusion_err, exec_err};
use datafusion::datasource::file_format::file_compression_type::FileCompressionType;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};

use super::{Options, Summary};
use crate::store::FileReader;
use crate::types;

const CHUNK_BYTES: u64 = 1 << 20;
const DEFAULT_SAMPLE_BYTES: usize = 1 << 20;
/// Without a limit, one unclosed quote would draw the rest of a file into memory.
const MAX_ROW_BYTES: usize = 64 << 20;
/// Decoders set aside room for a whole batch of values at once.
const MAX_BATCH_VALUES: usize = 1 << 20;
const MAX_COLUMNS: usize = 10_000;
/// Only an estimate of the rows depends on this.
const ASSUMED_COMPRESSION_RATIO: u64 = 4;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// The compression that an option or an extension names.
pub fn compression(name: &str) -> Option<FileCompressionType> {
    name.parse().ok()
}

fn compression_of(reader: &FileReader, options: &Options) -> FileCompressionType {
    let name = options.compression.as_deref().or(reader.file.path.rsplit('.').next());
    name.and_then(compression).unwrap_or(FileCompressionType::UNCOMPRESSED)
}

/// The file's text, without a byte-order mark.
pub fn chunks(reader: FileReader, options: &Options) -> Result<BoxStream<'static, Result<Bytes>>> {
    let (compression, size) = (compression_of(&reader, options), reader.file.size);
    let stored = stream::iter((0..size).step_by(CHUNK_BYTES as usize)).then(move |start| {
        let reader = reader.clone();
        async move { reader.range(start..size.min(start + CHUNK_BYTES)).await }
    });
    let mut is_first = true;
    let text = compression.convert_stream(stored.boxed())?.map_ok(move |mut chunk| {
        if std::mem::take(&mut is_first) && chunk.starts_with(BYTE_ORDER_MARK) {
            chunk.advance(BYTE_ORDER_MARK.len());
        }
        chunk
    });
    Ok(text.boxed())
}

/// Whole lines from the start of a file.
pub struct Sample {
    pub text: String,
    pub is_whole_file: bool,
    /// An estimate of the size of all the file's text.
    file_bytes: u64,
}

pub async fn sample(reader: FileReader, options: &Options) -> Result<Sample> {
    let limit = options.sample_bytes.unwrap_or(DEFAULT_SAMPLE_BYTES);
    let ratio = if compression_of(&reader, options).is_compressed() { ASSUMED_COMPRESSION_RATIO } else { 1 };
    let file_bytes = reader.file.size * ratio;
    let mut chunks = chunks(reader, options)?;
    let mut bytes = Vec::new();
    while bytes.len() <= limit
        && let Some(chunk) = chunks.try_next().await?
    {
        bytes.extend_from_slice(&chunk);
    }
    let is_whole_file = bytes.len() <= limit;
    if !is_whole_file {
        let end = bytes[..limit].iter().rposition(|byte| b"\r\n".contains(byte));
        bytes.truncate(end.map_or(0, |end| end + 1));
    }
    // UTF-16 without a byte-order mark can pass for UTF-8, but for its zero bytes.
    let has_zero = bytes.iter().take(4).any(|&byte| byte == 0);
    match String::from_utf8(bytes) {
        Ok(text) if !has_zero => Ok(Sample { text, is_whole_file, file_bytes }),
        _ => exec_err!("it is not UTF-8 text; convert it to UTF-8 or, if it is compressed, set the option compression"),
    }
}

impl Sample {
    /// The file's summary, given the columns and the number of rows found in this sample.
    pub fn summary(&self, fields: Fields, rows: usize) -> Result<Summary> {
        check_width(fields.len())?;
        let rows = match rows as u64 {
            rows if self.is_whole_file => rows,
            0 => return exec_err!("no row ends within the sample; raise the option sample_bytes"),
            rows => rows.max(rows.saturating_mul(self.file_bytes) / self.text.len() as u64),
        };
        let memory_bytes = fields.size();
        Ok(Summary { fields, group_rows: vec![rows], footer: None, trailing_delimiter: false, memory_bytes })
    }
}

pub fn check_width(columns: usize) -> Result<()> {
    if columns > MAX_COLUMNS {
        return exec_err!("it has {columns} columns, and the limit is {MAX_COLUMNS}");
    }
    Ok(())
}

pub fn batch_rows(wanted: usize, columns: usize) -> usize {
    wanted.min(MAX_BATCH_VALUES / columns.max(1)).max(1)
}

/// Counts the bytes decoded since a row last ended.
#[derive(Default)]
pub struct RowLimit {
    bytes: usize,
}

impl RowLimit {
    pub fn advance(&mut self, bytes: usize, rows_ended: usize) -> Result<()> {
        self.bytes = if rows_ended > 0 { 0 } else { self.bytes + bytes };
        if self.bytes > MAX_ROW_BYTES {
            return exec_err!("a row is longer than {} MiB; look for an unclosed quote", MAX_ROW_BYTES >> 20);
        }
        Ok(())
    }
}

/// The type in which a column is decoded, before it is cast.
pub fn as_text(data_type: &DataType) -> DataType {
    types::map_leaves(data_type, &|leaf| {
        if leaf.is_nested() || leaf.is_null() { leaf.clone() } else { DataType::Utf8View }
    })
}

/// Says what to do about a row that does not fit the columns inferred from the sample.
pub fn sample_advice(error: DataFusionError) -> DataFusionError {
    exec_datafusion_err!(
        "{:.300}; the columns were inferred from the start of the file, so declare them in CREATE EXTERNAL TABLE \
         or raise the option sample_bytes",
        error.message()
    )
}
