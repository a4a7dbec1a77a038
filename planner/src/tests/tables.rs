//! The tables that the tests plan over. Only their footers matter, since no stage is ever run.

use std::fs::File;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch};
use collet_storage::{Access, Storage, Table, TableDefinition};
use datafusion::parquet::arrow::ArrowWriter;
use tokio::sync::OnceCell;

/// A name, the rows, the row groups, and each column with the number of values that it cycles through.
type Shape = (&'static str, i64, i64, &'static [(&'static str, i64)]);

const SHAPES: [Shape; 5] = [
    ("sales", 64_000, 32, &[("id", 64_000), ("item", 1000), ("shop", 100), ("amount", 997)]),
    ("refunds", 32_000, 8, &[("sale", 32_000), ("reason", 7)]),
    ("items", 1000, 2, &[("item_id", 1000), ("weight", 50)]),
    ("events", 8000, 4, &[("at", 8000), ("kind", 3), ("a", 7001), ("b", 7002), ("c", 7003), ("d", 7004)]),
    ("shops", 100, 1, &[("shop_id", 100), ("town", 10)]),
];

pub(super) async fn all() -> &'static [(&'static str, Arc<Table>)] {
    static TABLES: OnceCell<Vec<(&str, Arc<Table>)>> = OnceCell::const_new();
    TABLES.get_or_init(|| futures::future::join_all(SHAPES.map(open))).await
}

async fn open((name, rows, groups, columns): Shape) -> (&'static str, Arc<Table>) {
    let column = |values| Arc::new(Int64Array::from_iter_values((0..rows).map(|row| row % values))) as ArrayRef;
    let columns = columns.iter().map(|&(name, values)| (name, column(values), true));
    let batch = RecordBatch::try_from_iter_with_nullable(columns).unwrap();

    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("table.parquet");
    let mut writer = ArrowWriter::try_new(File::create(&path).unwrap(), batch.schema(), None).unwrap();
    for group in 0..groups {
        writer.write(&batch.slice((group * rows / groups) as usize, (rows / groups) as usize)).unwrap();
        writer.flush().unwrap();
    }
    writer.close().unwrap();
    let definition = TableDefinition::from_path(path.to_str().unwrap()).unwrap();
    (name, Storage::new(Access::Anywhere).unwrap().open(&definition).await.unwrap())
}
