//! Statistics, and the row groups that they rule out.

use arrow::array::AsArray;
use arrow::compute::filter_record_batch;
use datafusion::common::DFSchema;
use expect_test::expect;

use super::*;

/// How many splits the predicate keeps, having checked that they hold every row that matches.
async fn kept(f: &Fixture, source: &str, predicate: &str) -> usize {
    let table = f.open(source).await.unwrap();
    let (context, schema) = (SessionContext::new(), DFSchema::try_from(table.schema()).unwrap());
    let physical = context.create_physical_expr(context.parse_sql_expr(predicate, &schema).unwrap(), &schema).unwrap();
    let columns = (0..schema.fields().len()).collect_vec();
    let filter = |batch: &RecordBatch| {
        let mask = physical.evaluate(batch).unwrap().into_array(batch.num_rows()).unwrap();
        filter_record_batch(batch, mask.as_boolean()).unwrap()
    };
    let matches = async |splits: &[Split]| {
        rows(&f.read(&table, splits, &columns).await.unwrap().iter().map(filter).collect_vec())
    };
    let pruned = table.splits(&columns, Some(&physical)).unwrap();
    assert_eq!(matches(&pruned).await, matches(&table.splits(&columns, None).unwrap()).await, "{predicate}");
    pruned.len()
}

async fn drifting() -> Fixture {
    let f = Fixture::new();
    f.parquet(
        "p=1/a.parquet",
        "SELECT * FROM (VALUES (-1::INT, 'a'), (1::INT, 'b'), (9::INT, 'é'), (10::INT, NULL)) t(k, s)",
    )
    .await;
    f.parquet("p=2/a.parquet", "SELECT * FROM (VALUES (5000000000, 1.0), (NULL, 'NaN'::DOUBLE)) t(k, x)").await;
    f.parquet("p=__HIVE_DEFAULT_PARTITION__/a.parquet", "SELECT NULL::INT k, -0.0 x").await;
    f
}

#[tokio::test]
async fn only_row_groups_without_a_match_are_dropped() {
    let f = drifting().await;
    let cases = [
        ("k = 9", 1),
        ("k > 4000000000", 1),
        ("k IN (1, 10)", 2),
        ("k = 5", 0),
        ("k IS NULL", 2),
        ("k IS NOT NULL", 3),
        ("k % 2 = 0", 4),
        ("s > 'z'", 1),
        ("s IS NULL", 3),
        ("x > 5", 1),
        ("x = 0", 2),
        ("p = 2", 1),
        ("p IS NULL", 1),
        ("p = 2 OR k < 0", 2),
    ];
    for (predicate, expected) in cases {
        assert_eq!(kept(&f, "$", predicate).await, expected, "{predicate}");
    }
}

#[tokio::test]
async fn bounds_are_not_used_where_a_cast_reorders_values() {
    let f = Fixture::new();
    f.parquet("text", "SELECT * FROM (VALUES (2), (10)) t(k)").await;
    assert_eq!(kept(&f, "(k VARCHAR) STORED AS PARQUET LOCATION '$/text'", "k = '2'").await, 1);
    f.parquet("flag", "SELECT * FROM (VALUES (-1), (0)) t(k)").await;
    assert_eq!(kept(&f, "$/flag", "CAST(k AS BOOLEAN) = true").await, 1);
}

#[tokio::test]
async fn a_file_without_statistics_is_kept() {
    let f = Fixture::new();
    let batch = arrow::array::record_batch!(("k", Int64, [Some(1), None])).unwrap();
    let properties =
        WriterProperties::builder().set_statistics_enabled(parquet::file::properties::EnabledStatistics::None);
    let mut writer = ArrowWriter::try_new(Vec::new(), batch.schema(), Some(properties.build())).unwrap();
    writer.write(&batch).unwrap();
    f.write("a.parquet", writer.into_inner().unwrap());
    f.parquet("b.parquet", "SELECT 7 k").await;
    assert_eq!(kept(&f, "$", "k = 1").await, 1);
    assert_eq!(kept(&f, "$", "k IS NULL").await, 1);
    let statistics = f.open("$").await.unwrap().statistics().unwrap();
    assert_eq!(statistics.column_statistics[0].min_value.get_value(), None);
    assert_eq!(statistics.column_statistics[0].null_count.get_value(), None);
}

#[tokio::test]
async fn totals_cover_every_file() {
    let statistics = drifting().await.open("$").await.unwrap().statistics().unwrap();
    let columns = statistics.column_statistics.iter();
    let mut lines =
        columns.map(|c| format!("{} to {}, {} nulls, {} bytes", c.min_value, c.max_value, c.null_count, c.byte_size));
    expect![[r#"
        Exact(7) rows
        Exact(Int64(-1)) to Exact(Int64(5000000000)), Exact(2) nulls, Inexact(56) bytes
        Inexact(Utf8View("a")) to Inexact(Utf8View("é")), Exact(4) nulls, Inexact(140) bytes
        Absent to Absent, Exact(4) nulls, Inexact(56) bytes
        Exact(Int64(1)) to Exact(Int64(2)), Exact(1) nulls, Inexact(56) bytes
    "#]]
    .assert_eq(&format!("{} rows\n{}\n", statistics.num_rows, lines.join("\n")));
}
