//! Turns batches into the bytes of one file, a part at a time.

use std::mem;
use std::sync::Arc;

use arrow::array::{RecordBatch, new_null_array};
use arrow::datatypes::{DataType, FieldRef, Schema, SchemaRef};
use bytes::Bytes;
use datafusion::common::Result;
use datafusion::datasource::file_format::file_compression_type::FileCompressionType;
use futures::{StreamExt, TryStreamExt, stream};
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::arrow::{ArrowWriter, add_encoded_arrow_schema_to_metadata};
use parquet::basic::Compression as Codec;
use parquet::file::properties::WriterProperties;

use super::shape::{Compression, Encoding};
use super::text::{Csv, json_rows};
use crate::formats::Kind;

/// A row group is the least that a reader can give to one task.
const GROUP_ROWS: usize = 1 << 17;
const GROUP_BYTES: usize = 64 << 20;
/// A column with more distinct values than fit in this gains too little from a dictionary to pay for hashing them.
const DICTIONARY_BYTES: usize = 128 << 10;
/// Text is compressed in frames of about this size, which each format allows to follow one another.
const FRAME_BYTES: usize = 1 << 20;

pub enum Encoder {
    Parquet(Box<ArrowWriter<Vec<u8>>>),
    /// JSON, unless there is a `csv`.
    Text {
        csv: Option<Box<Csv>>,
        compression: FileCompressionType,
        text: Vec<u8>,
    },
}

impl Encoder {
    pub fn new(encoding: &Encoding, schema: &SchemaRef) -> Result<Encoder> {
        if encoding.kind == Kind::Parquet {
            return Ok(Encoder::Parquet(Box::new(parquet_writer(encoding.compression, schema)?)));
        }
        let (csv, mut text) = ((encoding.kind == Kind::Csv).then(|| Box::new(Csv::new(encoding))), Vec::new());
        if let Some(csv) = csv.as_ref().filter(|_| encoding.has_header) {
            csv.header(schema, &mut text);
        }
        Ok(Encoder::Text { csv, compression: encoding.compression.to_string().parse()?, text })
    }

    /// The writer finds some types unsupported only when it meets a value, and panics at others.
    pub fn parquet_holds(field: &FieldRef) -> bool {
        let schema = Arc::new(Schema::new(vec![field.as_ref().clone().with_nullable(true)]));
        let trial = || -> Result<_> {
            let mut writer = parquet_writer(Compression::Uncompressed, &schema)?;
            writer.write(&RecordBatch::try_new(Arc::clone(&schema), vec![new_null_array(field.data_type(), 1)])?)?;
            Ok(writer.close()?)
        };
        !matches!(field.data_type(), DataType::Union(..)) && trial().is_ok()
    }

    pub fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        match self {
            Encoder::Parquet(writer) => Ok(writer.write(batch)?),
            Encoder::Text { csv: Some(csv), text, .. } => csv.rows(batch, text),
            Encoder::Text { csv: None, text, .. } => json_rows(batch, text),
        }
    }

    pub fn memory_bytes(&self) -> usize {
        match self {
            Encoder::Parquet(writer) => writer.memory_size() + writer.inner().capacity(),
            Encoder::Text { text, .. } => text.capacity(),
        }
    }

    /// Ends the row group early, to free its memory.
    pub fn end_group(&mut self) -> Result<()> {
        match self {
            Encoder::Parquet(writer) => Ok(writer.flush()?),
            Encoder::Text { .. } => Ok(()),
        }
    }

    /// The next bytes of the file, if enough are ready.
    pub async fn take(&mut self) -> Result<Bytes> {
        match self {
            Encoder::Parquet(writer) => Ok(mem::take(writer.inner_mut()).into()),
            Encoder::Text { text, .. } if text.len() < FRAME_BYTES => Ok(Bytes::new()),
            Encoder::Text { text, compression, .. } => {
                compress(mem::replace(text, Vec::with_capacity(text.len() + text.len() / 8)), *compression).await
            }
        }
    }

    pub async fn finish(self) -> Result<Bytes> {
        match self {
            Encoder::Parquet(writer) => Ok(writer.into_inner()?.into()),
            Encoder::Text { text, compression, .. } => compress(text, compression).await,
        }
    }
}

async fn compress(text: Vec<u8>, compression: FileCompressionType) -> Result<Bytes> {
    if text.is_empty() || !compression.is_compressed() {
        return Ok(text.into());
    }
    let parts = compression.convert_to_compress_stream(stream::iter([Ok(text.into())]).boxed())?;
    Ok(parts.try_collect::<Vec<_>>().await?.concat().into())
}

pub fn parquet_writer(compression: Compression, schema: &SchemaRef) -> Result<ArrowWriter<Vec<u8>>> {
    let codec = match compression {
        Compression::Snappy => Codec::SNAPPY,
        Compression::Gzip => Codec::GZIP(Default::default()),
        Compression::Zstd => Codec::ZSTD(Default::default()),
        Compression::Uncompressed | Compression::Bzip2 | Compression::Xz => Codec::UNCOMPRESSED,
    };
    let mut properties = WriterProperties::builder()
        .set_compression(codec)
        .set_max_row_group_row_count(Some(GROUP_ROWS))
        .set_max_row_group_bytes(Some(GROUP_BYTES))
        .set_dictionary_page_size_limit(DICTIONARY_BYTES)
        .build();
    // Arrow readers restore the types noted here, and many of their functions do not take views.
    let portable = schema.fields().iter().map(|field| match field.data_type() {
        DataType::Utf8View => field.as_ref().clone().with_data_type(DataType::Utf8),
        DataType::BinaryView => field.as_ref().clone().with_data_type(DataType::Binary),
        _ => field.as_ref().clone(),
    });
    add_encoded_arrow_schema_to_metadata(&Schema::new(portable.collect::<Vec<_>>()), &mut properties);
    let options = ArrowWriterOptions::new().with_properties(properties).with_skip_arrow_metadata(true);
    Ok(ArrowWriter::try_new_with_options(Vec::new(), Arc::clone(schema), options)?)
}
