//! Turns batches into Arrow IPC and back: as whole streams, and as blocks that leave the schema out.
//!
//! A block holds one batch and its dictionaries, so it can be decoded without any other. Its reader knows the
//! schema from the plan, and checks it against a digest of the writer's column types.

use std::mem;
use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::buffer::Buffer;
use arrow::datatypes::{Field, Schema, SchemaRef};
use arrow::error::ArrowError;
use arrow::ipc::MetadataVersion;
use arrow::ipc::convert::IpcSchemaEncoder;
use arrow::ipc::reader::StreamDecoder;
use arrow::ipc::writer::{DictionaryTracker, IpcWriteOptions, StreamWriter};
use bytes::Bytes;
use collet_proto::wire::Piece;

use crate::{compact, piece};

/// What views and decimals need. Arrow's default of 64 would mostly pad small blocks.
pub(crate) const ALIGNMENT: usize = 16;

/// Room for a column's IPC metadata and padding, so that a block's buffer need not grow.
const COLUMN_OVERHEAD_BYTES: usize = 256;

/// Encodes batches as a plain Arrow IPC stream.
pub fn encode(schema: &SchemaRef, batches: &[RecordBatch]) -> Result<Bytes, ArrowError> {
    let mut stream = start_stream(schema)?;
    for batch in batches {
        stream.write(&compact::prune(&with_schema(batch.clone(), schema)?)?)?;
    }
    Ok(stream.into_inner()?.into())
}

/// Decodes a whole Arrow IPC stream, without copying the buffers that are aligned.
pub fn decode(bytes: Bytes) -> Result<Vec<RecordBatch>, ArrowError> {
    let mut buffer = Buffer::from(bytes);
    let mut stream = StreamDecoder::new();
    let mut batches = Vec::new();
    while let Some(batch) = stream.decode(&mut buffer)? {
        batches.push(batch);
    }
    if !stream.is_finished() {
        return Err(ArrowError::IpcError("the stream is cut short".to_owned()));
    }
    Ok(batches)
}

/// Gives a batch the names and nullability of `schema`. The types must already match.
pub(crate) fn with_schema(batch: RecordBatch, schema: &SchemaRef) -> Result<RecordBatch, ArrowError> {
    let (_, columns, rows) = batch.into_parts();
    RecordBatch::try_new_with_options(schema.clone(), columns, &RecordBatchOptions::new().with_row_count(Some(rows)))
}

fn start_stream(schema: &Schema) -> Result<StreamWriter<Vec<u8>>, ArrowError> {
    let options = IpcWriteOptions::try_new(ALIGNMENT, false, MetadataVersion::V5)?;
    StreamWriter::try_new_with_options(Vec::new(), schema, options)
}

/// The part of a schema that decides how its blocks are encoded.
struct Types {
    schema: Schema,
    digest: u32,
    has_dictionaries: bool,
}

impl Types {
    fn of(schema: &Schema) -> Self {
        let fields = schema.fields().iter().map(|field| Field::new("", field.data_type().clone(), true));
        let schema = Schema::new(fields.collect::<Vec<_>>());
        let mut dictionaries = DictionaryTracker::new(false);
        let encoded = IpcSchemaEncoder::new().with_dictionary_tracker(&mut dictionaries).schema_to_fb(&schema);
        let digest = crc32fast::hash(encoded.finished_data());
        Self { schema, digest, has_dictionaries: !dictionaries.dict_id().is_empty() }
    }
}

/// Encodes blocks, and keeps what it worked out about the schema of the last one.
#[derive(Default)]
pub(crate) struct BlockEncoder(Option<(SchemaRef, Types, StreamWriter<Vec<u8>>)>);

impl BlockEncoder {
    /// Encodes a pruned batch that holds about `bytes`.
    pub(crate) fn encode(&mut self, bucket: u32, batch: &RecordBatch, bytes: u64) -> Result<Vec<Piece>, ArrowError> {
        let (schema, types, mut stream) = match self.0.take() {
            // A stream sends a dictionary only once, but every block needs its own copy.
            Some((schema, types, stream)) if schema == batch.schema() && !types.has_dictionaries => {
                (schema, types, stream)
            }
            _ => {
                let types = Types::of(batch.schema_ref());
                let stream = start_stream(&types.schema)?;
                (batch.schema(), types, stream)
            }
        };
        // Replacing the buffer also discards the schema message that a new stream starts with.
        *stream.get_mut() = Vec::with_capacity(bytes as usize + (batch.num_columns() + 1) * COLUMN_OVERHEAD_BYTES);
        stream.write(batch)?;
        let pieces = piece::split(bucket, types.digest, batch.num_rows() as u64, mem::take(stream.get_mut()).into());
        self.0 = Some((schema, types, stream));
        Ok(pieces)
    }
}

/// Decodes the blocks of one schema.
pub(crate) struct BlockDecoder {
    schema: SchemaRef,
    digest: u32,
    stream: StreamDecoder,
}

impl BlockDecoder {
    pub(crate) fn new(schema: &SchemaRef) -> Result<Self, ArrowError> {
        let types = Types::of(schema);
        let mut schema_message = Buffer::from_vec(mem::take(start_stream(&types.schema)?.get_mut()));
        let mut stream = StreamDecoder::new();
        stream.decode(&mut schema_message)?;
        Ok(Self { schema: Arc::clone(schema), digest: types.digest, stream })
    }

    pub(crate) fn decode(&mut self, digest: u32, mut block: Buffer) -> Result<RecordBatch, ArrowError> {
        if digest != self.digest {
            return Err(ArrowError::SchemaError(format!("it was written with other types than {}", self.schema)));
        }
        match self.stream.decode(&mut block)? {
            Some(batch) if block.is_empty() => with_schema(batch, &self.schema),
            _ => Err(ArrowError::IpcError("a block does not hold exactly one batch".to_owned())),
        }
    }
}
