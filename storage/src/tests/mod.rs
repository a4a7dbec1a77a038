//! Tests of the public API, over files in a temporary folder.

mod decoding;
mod listing;
mod parquet_files;
mod pruning;
mod text_files;
mod text_splits;
mod untidy_csv;

use std::path::PathBuf;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::util::display::{ArrayFormatter, FormatOptions};
use datafusion::catalog::TableProvider;
use datafusion::common::Result;
use datafusion::logical_expr::{DdlStatement, LogicalPlan};
use datafusion::prelude::SessionContext;
use expect_test::Expect;
use futures::{StreamExt, TryStreamExt};
use itertools::Itertools;
use parquet::arrow::ArrowWriter;
use parquet::file::properties::WriterProperties;
use tempfile::TempDir;

use crate::{Access, ReadRequest, Split, Storage, Table, TableDefinition, encode_splits};

/// In clauses and in results, `$` stands for the folder.
struct Fixture {
    root: PathBuf,
    storage: Arc<Storage>,
    _folder: TempDir,
}

impl Fixture {
    fn new() -> Fixture {
        let folder = TempDir::new().unwrap();
        let root = folder.path().canonicalize().unwrap();
        let config = crate::Config { transit_bytes: 1 << 20, ..Default::default() };
        Fixture { root, storage: Storage::with_config(Access::Anywhere, config).unwrap(), _folder: folder }
    }

    fn path(&self, name: &str) -> String {
        self.root.join(name).to_str().unwrap().to_owned()
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        let path = self.root.join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, bytes).unwrap();
    }

    /// Writes the result of a query, two rows to a row group.
    async fn parquet(&self, name: &str, query: &str) {
        let frame = SessionContext::new().sql(query).await.unwrap();
        let properties = WriterProperties::builder().set_max_row_group_row_count(Some(2)).build();
        let mut writer =
            ArrowWriter::try_new(Vec::new(), Arc::clone(frame.schema().inner()), Some(properties)).unwrap();
        for batch in frame.collect().await.unwrap() {
            writer.write(&batch).unwrap();
        }
        self.write(name, writer.into_inner().unwrap());
    }

    /// `source` is a path, or what follows the name in CREATE EXTERNAL TABLE.
    async fn open(&self, source: &str) -> Result<Arc<Table>> {
        let source = source.replace('$', self.root.to_str().unwrap());
        let definition = if source.contains("STORED AS") {
            let plan =
                SessionContext::new().state().create_logical_plan(&format!("CREATE EXTERNAL TABLE t {source}")).await?;
            let LogicalPlan::Ddl(DdlStatement::CreateExternalTable(statement)) = plan else { panic!("{plan}") };
            TableDefinition::from_statement(&statement)?
        } else {
            TableDefinition::from_path(&source)?
        };
        let stored = serde_json::to_vec(&definition).unwrap();
        self.storage.open(&serde_json::from_slice(&stored).unwrap()).await
    }

    async fn read(&self, table: &Table, splits: &[Split], columns: &[usize]) -> Result<Vec<RecordBatch>> {
        let request = ReadRequest { layout: table.layout(), splits: encode_splits(splits), columns: columns.to_vec() };
        self.storage.read(request, Arc::default())?.map(|rows| rows?.into_batch()).try_collect().await
    }

    async fn dump(&self, source: &str) -> Result<String> {
        let table = self.open(source).await?;
        let schema = table.schema();
        let columns = (0..schema.fields().len()).collect_vec();
        let batches = self.read(&table, &table.splits(&columns, None)?, &columns).await?;
        let counted = self.read(&table, &table.splits(&[], None)?, &[]).await?;
        let count = |batches: &[RecordBatch]| batches.iter().map(RecordBatch::num_rows).sum::<usize>();
        assert_eq!(count(&counted), count(&batches));
        let header = schema.fields().iter().map(|field| format!("{} {}", field.name(), field.data_type())).join(", ");
        Ok(format!("{header}: {}", rows(&batches)))
    }

    fn show(&self, outcome: Result<String>) -> String {
        outcome.unwrap_or_else(|error| format!("error: {}", error.message())).replace(self.root.to_str().unwrap(), "$")
    }

    /// Compares the table's columns and rows, or the error.
    async fn check(&self, source: &str, expected: Expect) {
        expected.assert_eq(&self.show(self.dump(source).await));
    }
}

fn rows(batches: &[RecordBatch]) -> String {
    let options = FormatOptions::new().with_null("NULL");
    let row = |batch: &RecordBatch, row| {
        let cell = |column: &Arc<dyn arrow::array::Array>| {
            ArrayFormatter::try_new(column, &options).unwrap().value(row).to_string()
        };
        batch.columns().iter().map(cell).join(", ")
    };
    batches.iter().flat_map(|batch| (0..batch.num_rows()).map(move |index| row(batch, index))).join(" | ")
}
