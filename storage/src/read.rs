//! Reads splits, and shapes each file's batches to the table's columns.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions, new_null_array};
use arrow::datatypes::{Schema, SchemaRef};
use async_stream::try_stream;
use bytes::Bytes;
use datafusion::common::{Result, exec_err};
use datafusion::execution::SendableRecordBatchStream;
use datafusion::physical_plan::PhysicalExpr;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use futures::StreamExt;

use crate::cache::Summaries;
use crate::formats::FileScan;
use crate::store::{Store, blame};
use crate::table::{Member, Source};
use crate::values;
use crate::wire::{self, Layout, Run};

#[derive(Clone, Debug)]
pub struct ReadRequest {
    /// From [`Table::layout`](crate::Table::layout).
    pub layout: Bytes,
    /// From [`encode_splits`](crate::encode_splits).
    pub splits: Bytes,
    /// Indices into the table's schema. With none, batches still carry their row counts.
    pub columns: Vec<usize>,
    /// Over the table's whole schema. Only a licence to skip rows: the caller filters again.
    pub predicate: Option<Arc<dyn PhysicalExpr>>,
}

pub fn stream(
    store: Store,
    summaries: Summaries,
    request: ReadRequest,
    batch_rows: usize,
) -> Result<SendableRecordBatchStream> {
    let layout = Layout::decode(&request.layout)?;
    let store = store.with(&layout.store);
    let runs = wire::decode_splits(&request.splits)?;
    let schema = Arc::new(Schema::new(layout.fields.clone()).project(&request.columns)?);
    let output = Arc::clone(&schema);
    let batches = try_stream! {
        for Run { file, groups } in runs {
            let named = |error| blame(&file.pinned.path, error);
            let reader = store.reader(&file.pinned)?;
            let summary = summaries.get(&store, &file.pinned, &layout.format).await?;
            let member = Member::new(&layout, Arc::clone(&file), summary).map_err(named)?;
            let columns = &request.columns;
            let scan = FileScan { reader, layout: &layout, member: &member, columns, groups, batch_rows };
            // Decoders trust some of what they read, and panic where damage breaks that trust.
            let mut stored = AssertUnwindSafe(layout.format.read(&scan)).catch_unwind();
            while let Some(batch) = stored.next().await {
                let batch = batch.unwrap_or_else(|_| exec_err!("the file is corrupt"));
                yield batch.and_then(|batch| shape(&scan, &batch, &output)).map_err(named)?;
            }
        }
    };
    Ok(Box::pin(RecordBatchStreamAdapter::new(schema, batches)))
}

fn shape(scan: &FileScan, stored: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
    let rows = stored.num_rows();
    let column = |&column: &usize| -> Result<ArrayRef> {
        let field = &scan.layout.fields[column];
        if let Source::Partition(value) = &scan.member.sources[column] {
            return value.to_array_of_size(rows);
        }
        match stored.column_by_name(scan.stored_name(column)) {
            None => Ok(new_null_array(field.data_type(), rows)),
            Some(array) => values::convert(array, field),
        }
    };
    let arrays = scan.columns.iter().map(column).collect::<Result<_>>()?;
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    Ok(RecordBatch::try_new_with_options(Arc::clone(schema), arrays, &options)?)
}
