//! JSON Lines: a sequence of objects, each of which is a row.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{Field, Fields, Schema};
use arrow::error::ArrowError;
use arrow::json::ReaderBuilder;
use arrow::json::reader::{Decoder, infer_json_schema_from_iterator};
use async_stream::try_stream;
use bytes::Buf;
use datafusion::common::{Result, exec_datafusion_err, exec_err};
use futures::{Stream, TryStreamExt};
use itertools::Itertools;
use serde_json::{Deserializer, Value};

use super::text::{self, RowLimit, Sample};
use super::{FileScan, Options, Summary};
use crate::types;

const NOT_OBJECTS: &str = "expected JSON Lines, with one object on each line; `jq -c '.[]'` converts an array";

pub fn summarise(sample: &Sample) -> Result<Summary> {
    if sample.text.trim_start().starts_with('[') {
        return exec_err!("{NOT_OBJECTS}");
    }
    let mut rows = 0;
    let values = Deserializer::from_str(&sample.text).into_iter::<Value>();
    // An object may span lines, and so the end of the sample.
    let whole = values.take_while(|value| sample.is_whole_file || !value.as_ref().is_err_and(|cause| cause.is_eof()));
    let objects = whole.inspect(|_| rows += 1).map(|value| match value {
        Ok(value) if value.is_object() => Ok(value),
        Ok(_) => Err(ArrowError::JsonError(NOT_OBJECTS.to_owned())),
        Err(cause) => Err(ArrowError::JsonError(cause.to_string())),
    });
    let schema =
        infer_json_schema_from_iterator(objects).map_err(|cause| exec_datafusion_err!("{:.300}", cause.to_string()))?;
    let plain =
        |field: &Arc<Field>| Field::new(field.name(), types::map_leaves(field.data_type(), &types::plain), true);
    sample.summary(schema.fields().iter().map(plain).collect(), rows)
}

pub fn read<'a>(options: &'a Options, scan: &'a FileScan) -> impl Stream<Item = Result<RecordBatch>> + Send + 'a {
    let misfit = |cause: ArrowError| match scan.layout.guessed {
        true => text::sample_advice(cause.into()),
        false => exec_datafusion_err!("{:.300}", cause.to_string()),
    };
    try_stream! {
        let mut decoder = decoder(scan)?;
        let mut chunks = text::chunks(scan.reader.clone(), options)?;
        let mut limit = RowLimit::default();
        while let Some(mut chunk) = chunks.try_next().await? {
            while !chunk.is_empty() {
                let rows = decoder.len();
                let bytes = decoder.decode(&chunk)?;
                chunk.advance(bytes);
                limit.advance(bytes, decoder.len() - rows)?;
                // The decoder stops short of a chunk's end only when its batch is full.
                let full = if chunk.is_empty() { None } else { decoder.flush().map_err(misfit)? };
                if let Some(batch) = full {
                    yield batch;
                }
            }
        }
        if decoder.has_partial_record() {
            exec_err!("the file ends in the middle of an object")?;
        }
        if let Some(batch) = decoder.flush().map_err(misfit)? {
            yield batch;
        }
    }
}

fn decoder(scan: &FileScan) -> Result<Decoder> {
    // To notice a key that the sample lacked, the decoder must know every key that it had.
    let columns = match scan.layout.guessed {
        true => (0..scan.layout.fields.len()).collect_vec(),
        false => scan.columns.iter().copied().unique().collect(),
    };
    let field =
        |column| Field::new(scan.stored_name(column), text::as_text(scan.layout.fields[column].data_type()), true);
    let fields: Fields = columns.into_iter().map(field).collect();
    let batch_rows = text::batch_rows(scan.batch_rows, fields.len());
    let builder = ReaderBuilder::new(Arc::new(Schema::new(fields))).with_batch_size(batch_rows);
    Ok(builder.with_coerce_primitive(true).with_strict_mode(scan.layout.guessed).build_decoder()?)
}
