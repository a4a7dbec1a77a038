//! What CSV and JSON share: a moving window on a file's text, and the sample from which columns are inferred.
//!
//! Both are decoded as text and cast afterwards, since a cast refuses values that Arrow's readers would cut to fit.

use std::fmt::Display;
use std::ops::Range;

use arrow::datatypes::{DataType, Fields};
use bytes::Bytes;
use datafusion::common::{DataFusionError, Result, exec_datafusion_err, exec_err};
use datafusion::datasource::file_format::file_compression_type::FileCompressionType;
use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_8};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use memchr::memchr_iter;

use super::decompress::decompress;
use super::{Options, Summary};
use crate::store::FileReader;
use crate::types;

const CHUNK_BYTES: usize = 1 << 20;
/// Enough requests in flight that an object store's latency does not stall the decoder.
const CHUNKS_AT_ONCE: usize = 4;
const DEFAULT_SAMPLE_BYTES: usize = 1 << 20;
const DEFAULT_SPLIT_BYTES: u64 = 16 << 20;
/// Without a limit, one unclosed quote would draw the rest of a file into memory.
pub const MAX_ROW_BYTES: usize = 64 << 20;
const MAX_COLUMNS: usize = 10_000;
/// Bounds what a tiny `split_bytes` can cost the planner.
const MAX_SPLITS: u64 = 1 << 16;
/// Only an estimate of the rows depends on this.
const ASSUMED_COMPRESSION_RATIO: u64 = 4;

pub const SAMPLE_ADVICE: &str = "the columns were inferred from the start of the file, so declare them in \
                                 CREATE EXTERNAL TABLE or raise the option sample_bytes";

/// The compression that an option or an extension names.
pub fn compression(name: &str) -> Option<FileCompressionType> {
    name.parse().ok()
}

fn compression_of(reader: &FileReader, options: &Options) -> FileCompressionType {
    let name = options.compression.as_deref().or(reader.file.path.rsplit('.').next());
    name.and_then(compression).unwrap_or(FileCompressionType::UNCOMPRESSED)
}

pub fn encoding(name: &str) -> Option<&'static Encoding> {
    Encoding::for_label_no_replacement(name.as_bytes())
}

/// What is wrong at some offset in a [`Window`].
pub struct Fault {
    offset: usize,
    cause: String,
}

impl Fault {
    pub fn new(offset: usize, cause: impl Display) -> Fault {
        Fault { offset, cause: cause.to_string() }
    }
}

/// The part of a range's text that has been read but not yet consumed.
pub struct Window {
    chunks: BoxStream<'static, Result<Bytes>>,
    decoder: Decoder,
    text: String,
    /// The line on which `text` starts, counted from the start of the range.
    line: usize,
    /// How much of the range's text came before this.
    pub offset: usize,
    /// The range ends here, with a line break if any text is left.
    pub is_last: bool,
}

impl Window {
    /// `range` is of stored bytes, and `ahead` says how many chunks to ask for at once.
    fn new(reader: &FileReader, options: &Options, range: Range<u64>, ahead: usize) -> Result<Window> {
        let (source, end) = (reader.clone(), range.end);
        let encoding = options.encoding.as_deref().and_then(encoding).unwrap_or(UTF_8);
        // A byte-order mark overrides the encoding, and is dropped.
        let decoder =
            if range.start == 0 { encoding.new_decoder() } else { encoding.new_decoder_without_bom_handling() };
        let stored = stream::iter(range.step_by(CHUNK_BYTES)).map(move |start| {
            let source = source.clone();
            async move { source.range(start..end.min(start + CHUNK_BYTES as u64)).await }
        });
        let chunks = decompress(compression_of(reader, options), stored.buffered(ahead).boxed());
        Ok(Window { chunks, decoder, text: String::new(), line: 1, offset: 0, is_last: false })
    }

    pub fn open(reader: &FileReader, options: &Options, range: Range<u64>) -> Result<Window> {
        Window::new(reader, options, range, CHUNKS_AT_ONCE)
    }

    /// Leaves out a final CR, so that a CRLF is never consumed by halves and counted as two lines.
    pub fn text(&self) -> &str {
        self.text.strip_suffix('\r').unwrap_or(&self.text)
    }

    /// Drops `consumed` bytes and reads on. What is left at least doubles, so that a long row is parsed few times.
    pub async fn advance(&mut self, consumed: usize) -> Result<()> {
        self.line += line_breaks(&self.text[..consumed]);
        self.offset += consumed;
        self.text.drain(..consumed);
        if self.text.len() > MAX_ROW_BYTES {
            let cause = format!("a row is longer than {} MiB; look for an unclosed quote", MAX_ROW_BYTES >> 20);
            return Err(self.locate(Fault::new(0, cause)));
        }
        self.fill((2 * self.text.len()).clamp(CHUNK_BYTES / 2, MAX_ROW_BYTES + 1)).await
    }

    async fn fill(&mut self, bytes: usize) -> Result<()> {
        while self.text.len() < bytes && !self.is_last {
            let chunk = self.chunks.try_next().await?;
            self.is_last = chunk.is_none();
            let chunk = chunk.unwrap_or_default();
            self.text.reserve(self.decoder.max_utf8_buffer_length_without_replacement(chunk.len()).unwrap_or(0));
            let (outcome, _) = self.decoder.decode_to_string_without_replacement(&chunk, &mut self.text, self.is_last);
            if outcome != DecoderResult::InputEmpty {
                return Err(self.locate(self.undecodable(self.text.len())));
            }
        }
        if self.is_last && !self.text.is_empty() && !self.text.ends_with('\n') {
            self.text.push('\n');
        }
        Ok(())
    }

    fn undecodable(&self, offset: usize) -> Fault {
        let name = self.decoder.encoding().name();
        let advice = "set the option encoding, as in OPTIONS ('encoding' 'windows-1252'), or the option compression";
        Fault::new(offset, format!("it is not {name} text; {advice}"))
    }

    pub fn locate(&self, fault: Fault) -> DataFusionError {
        exec_datafusion_err!("line {}: {}", self.line + line_breaks(&self.text[..fault.offset]), fault.cause)
    }
}

/// Counts LF, CRLF and CR alike.
pub fn line_breaks(text: &str) -> usize {
    let bytes = text.as_bytes();
    memchr_iter(b'\n', bytes).count() + memchr_iter(b'\r', bytes).filter(|at| bytes.get(at + 1) != Some(&b'\n')).count()
}

/// Whole lines from the start of a file.
pub struct Sample {
    window: Window,
    length: usize,
    pub is_whole_file: bool,
    /// The size of the file's text: an estimate, unless it is stored as it is.
    file_bytes: u64,
    /// The size of a split, if the file can be read from the middle.
    split_bytes: Option<u64>,
}

pub async fn sample(reader: &FileReader, options: &Options) -> Result<Sample> {
    let limit = options.sample_bytes.unwrap_or(DEFAULT_SAMPLE_BYTES);
    let mut window = Window::new(reader, options, 0..reader.file.size, 1)?;
    // A little short of the limit, so that a byte-order mark does not cost another request.
    window.fill(limit - limit / 1024).await?;
    // UTF-16 without a byte-order mark can pass for UTF-8, but for its zero bytes.
    if window.text.bytes().take(4).any(|byte| byte == 0) {
        return Err(window.locate(window.undecodable(0)));
    }
    let is_compressed = compression_of(reader, options).is_compressed();
    if is_compressed || reader.file.size <= limit as u64 {
        window.fill(limit + 1).await?;
    }
    let (text, is_whole_file) = (window.text().as_bytes(), window.is_last);
    let length = match is_whole_file {
        true => text.len(),
        false => memchr::memrchr2(b'\r', b'\n', &text[..limit.min(text.len())]).map_or(0, |end| end + 1),
    };
    let can_split =
        !is_compressed && window.decoder.encoding().is_ascii_compatible() && text[..length].contains(&b'\n');
    Ok(Sample {
        length,
        is_whole_file,
        file_bytes: reader.file.size * if is_compressed { ASSUMED_COMPRESSION_RATIO } else { 1 },
        split_bytes: can_split.then(|| options.split_bytes.unwrap_or(DEFAULT_SPLIT_BYTES)),
        window,
    })
}

impl Sample {
    pub fn text(&self) -> &str {
        &self.window.text[..self.length]
    }

    pub fn locate(&self, fault: Fault) -> DataFusionError {
        self.window.locate(fault)
    }

    /// The file's summary, given the columns and the number of rows found in this sample.
    /// The first `unsplit` bytes of text stay in one split.
    pub fn summary(&self, fields: Fields, rows: usize, unsplit: usize) -> Result<Summary> {
        check_width(fields.len())?;
        let rows = match rows as u64 {
            rows if self.is_whole_file => rows,
            0 => return exec_err!("no row ends within the sample; raise the option sample_bytes"),
            rows => rows.max(rows.saturating_mul(self.file_bytes) / self.length as u64),
        };
        // No encoding takes more than four bytes for one of UTF-8, or for its byte-order mark.
        let least = (unsplit as u64).saturating_add(1).saturating_mul(4);
        let splits = self.split_bytes.map_or(1, |bytes| self.file_bytes / bytes.max(least)).clamp(1, MAX_SPLITS);
        let group_rows = vec![rows.div_ceil(splits); splits as usize];
        let memory_bytes = fields.size() + size_of_val(group_rows.as_slice());
        Ok(Summary { fields, group_rows, footer: None, csv: None, memory_bytes })
    }
}

pub fn check_width(columns: usize) -> Result<()> {
    if columns > MAX_COLUMNS {
        return exec_err!("it has {columns} columns, and the limit is {MAX_COLUMNS}");
    }
    Ok(())
}

/// The type in which a column is decoded, before it is cast.
pub fn as_text(data_type: &DataType) -> DataType {
    types::map_leaves(data_type, &|leaf| {
        if leaf.is_nested() || leaf.is_null() { leaf.clone() } else { DataType::Utf8View }
    })
}
