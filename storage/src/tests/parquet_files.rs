//! Parquet files that differ from each other, change, or are damaged.

use arrow::array::{ArrayRef, Int32Array};
use expect_test::expect;
use parquet::data_type::{Int96, Int96Type};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;

use super::*;

/// The outcome must not depend on which file comes first.
async fn check_drift(a: &str, b: &str, expected: Expect) {
    let f = Fixture::new();
    f.parquet("a.parquet", &format!("SELECT {a} k")).await;
    f.parquet("b.parquet", &format!("SELECT {b} k")).await;
    f.check("$", expected).await;
    let forward = f.open("$").await.map(|table| table.schema());
    let backward =
        f.open("STORED AS PARQUET LOCATION ('$/b.parquet', '$/a.parquet')").await.map(|table| table.schema());
    assert_eq!(forward.ok(), backward.ok());
}

#[tokio::test]
async fn types_widen_only_without_loss() {
    check_drift("1::INT", "5000000000", expect!["k Int64: 1 | 5000000000"]).await;
    check_drift("-1::TINYINT", "arrow_cast(255, 'UInt8')", expect!["k Int16: -1 | 255"]).await;
    check_drift("-1", "18446744073709551615", expect!["k Decimal128(20, 0): -1 | 18446744073709551615"]).await;
    check_drift("1.25::DECIMAL(4,2)", "1234.5::DECIMAL(5,1)", expect!["k Decimal128(6, 2): 1.25 | 1234.50"]).await;
    check_drift("1::INT", "1.5::FLOAT", expect!["k Float64: 1.0 | 1.5"]).await;
    check_drift("NULL", "DATE '2020-01-02'", expect!["k Date32: NULL | 2020-01-02"]).await;
    check_drift(
        "arrow_cast('a', 'Dictionary(Int8, Utf8)')",
        "arrow_cast('b', 'LargeUtf8')",
        expect!["k Utf8View: a | b"],
    )
    .await;
    check_drift(
        "to_timestamp_millis(1)",
        "to_timestamp_micros(1)",
        expect!["k Timestamp(µs): 1970-01-01T00:00:00.001 | 1970-01-01T00:00:00.000001"],
    )
    .await;
    check_drift("9007199254740993", "1.5", expect!["error: column k is Int64 in $/a.parquet but Float64 in $/b.parquet; declare its type in CREATE EXTERNAL TABLE"]).await;
    check_drift("1", "'one'", expect!["error: column k is Int64 in $/a.parquet but Utf8View in $/b.parquet; declare its type in CREATE EXTERNAL TABLE"]).await;
}

#[tokio::test]
async fn columns_are_matched_by_name_at_every_depth() {
    let f = Fixture::new();
    f.parquet("a.parquet", "SELECT 1 k, [{a: 1}] l").await;
    f.parquet("b.parquet", "SELECT 'x' v, [{b: 'y', a: 2}] l, 2 \"K\"").await;
    f.check("$", expect![[r#"k Int64, l List(Struct("a": Int64, "b": Utf8)), v Utf8View: 1, [{a: 1, b: NULL}], NULL | 2, [{a: 2, b: y}], x"#]]).await;
}

#[tokio::test]
async fn struct_fields_are_matched_by_name_in_every_kind_of_container() {
    let list = |kind| format!("arrow_cast([{{a: 1}}], '{kind}Struct(\"a\": Int64))')");
    let cases = [
        (list("LargeList("), "[{b: 2, a: 3}]", "[{a: 1, b: NULL}] | [{a: 3, b: 2}]"),
        (list("FixedSizeList(1 x "), "[{b: 2}, {b: 3}]", "[{a: 1, b: NULL}] | [{a: NULL, b: 2}, {a: NULL, b: 3}]"),
        ("MAP {'x': {a: 1::INT}}".to_owned(), "MAP {'y': {b: 2, a: 3}}", "{x: {a: 1, b: NULL}} | {y: {a: 3, b: 2}}"),
    ];
    for (old, new, expected) in cases {
        let f = Fixture::new();
        f.parquet("a.parquet", &format!("SELECT {old} c")).await;
        f.parquet("b.parquet", &format!("SELECT {new} c")).await;
        let found = f.show(f.dump("$").await);
        assert!(found.ends_with(expected), "{found}");
    }
}

#[tokio::test]
async fn declared_columns_are_found_in_any_case_and_never_cut_to_fit() {
    let f = Fixture::new();
    f.parquet("a.parquet", "SELECT 300 \"ID\", 1.5 x, 1 \"Ab\", 2 \"aB\", {\"N\": 1} s").await;
    f.check("(x DOUBLE, id INT NOT NULL) STORED AS PARQUET LOCATION '$'", expect!["x Float64, id Int32: 1.5, 300"])
        .await;
    f.check(
        "(id TINYINT) STORED AS PARQUET LOCATION '$'",
        expect!["error: cannot read $/a.parquet: column id: Cast error: Can't cast value 300 to type Int8"],
    )
    .await;
    f.check("(x INT) STORED AS PARQUET LOCATION '$'", expect!["error: column x is declared Int32 but is Float64 in $/a.parquet; declare it as it is stored, and CAST it in the query"]).await;
    f.check(
        "(id INT, di INT) STORED AS PARQUET LOCATION '$'",
        expect!["error: column di is not in $/a.parquet, whose columns are ID, x, Ab, aB, s"],
    )
    .await;
    f.check(
        "(ab INT) STORED AS PARQUET LOCATION '$'",
        expect!["error: cannot read $/a.parquet: more than one column is named ab in some letter case"],
    )
    .await;
    f.check("(s STRUCT<n INT>) STORED AS PARQUET LOCATION '$'", expect![[r#"error: column s is declared Struct("n": Int32) but is Struct("N": Int64) in $/a.parquet; declare it as it is stored, and CAST it in the query"#]]).await;
}

#[tokio::test]
async fn int96_reaches_the_year_9999() {
    let f = Fixture::new();
    let schema = Arc::new(parse_message_type("message m { required int96 t; }").unwrap());
    let mut writer = SerializedFileWriter::new(Vec::new(), schema, Arc::default()).unwrap();
    let mut group = writer.next_row_group().unwrap();
    let mut column = group.next_column().unwrap().unwrap();
    let julian_day = 5_373_484;
    column.typed::<Int96Type>().write_batch(&[Int96::from(vec![0, 0, julian_day])], None, None).unwrap();
    column.close().unwrap();
    group.close().unwrap();
    f.write("a.parquet", writer.into_inner().unwrap());
    f.check("$", expect!["t Timestamp(µs): 9999-12-31T00:00:00"]).await;
}

#[tokio::test]
async fn duplicate_names_are_refused() {
    let f = Fixture::new();
    let column: ArrayRef = Arc::new(Int32Array::from(vec![1]));
    let batch = RecordBatch::try_from_iter([("v", Arc::clone(&column)), ("v", column)]).unwrap();
    let mut writer = ArrowWriter::try_new(Vec::new(), batch.schema(), None).unwrap();
    writer.write(&batch).unwrap();
    f.write("a.parquet", writer.into_inner().unwrap());
    f.check("$", expect!["error: cannot read $/a.parquet: more than one column is named v"]).await;
}

#[tokio::test]
async fn damage_is_an_error_that_names_the_file() {
    let f = Fixture::new();
    f.parquet("good", "SELECT * FROM range(40)").await;
    let good = std::fs::read(f.path("good")).unwrap();
    f.write("cut", &good[..good.len() / 2]);
    f.write("tiny", "PAR1");
    f.write("long_footer", b"PAR1\xff\xff\xff\x7fPAR1");
    let footer_bytes = u32::from_le_bytes(good[good.len() - 8..][..4].try_into().unwrap()) as usize;
    f.write("headless", &good[good.len() - 8 - footer_bytes..][..]);
    f.write("pages", [&[0xff; 40], &good[40..]].concat());
    f.check("$/cut", expect!["error: cannot read $/cut: it is not a Parquet file, or is cut short"]).await;
    f.check("$/tiny", expect!["error: cannot read $/tiny: it is not a Parquet file, or is cut short"]).await;
    f.check(
        "$/long_footer",
        expect!["error: cannot read $/long_footer: the file is corrupt: its footer is longer than the file"],
    )
    .await;
    for name in ["headless", "pages"] {
        let outcome = f.show(f.dump(&f.path(name)).await);
        assert!(outcome.starts_with(&format!("error: cannot read $/{name}: ")), "{outcome}");
    }
}

#[tokio::test]
async fn a_read_covers_exactly_its_splits_and_columns() {
    let f = Fixture::new();
    f.parquet("a.parquet", "SELECT value k, -value v FROM range(6)").await;
    f.parquet("b.parquet", "SELECT value k, -value v FROM range(6, 9)").await;
    let table = f.open("$").await.unwrap();
    let splits = table.splits(&[0, 1], None).unwrap();
    assert_eq!(splits.iter().map(|split| split.rows).collect_vec(), [2, 2, 2, 2, 1]);
    assert!((1..splits[0].bytes).contains(&table.splits(&[0], None).unwrap()[0].bytes));
    let chosen = [2, 0, 4].map(|index| splits[index].clone());
    expect!["-4, 4, -4 | -5, 5, -5 | 0, 0, 0 | -1, 1, -1 | -8, 8, -8"]
        .assert_eq(&rows(&f.read(&table, &chosen, &[1, 0, 1]).await.unwrap()));
    assert!(f.read(&table, &[], &[0]).await.unwrap().is_empty());
}

#[tokio::test]
async fn a_table_is_a_snapshot_and_the_next_one_sees_changes() {
    let mut f = Fixture::new();
    f.parquet("t/a.parquet", "SELECT 1 k").await;
    let table = f.open("$/t").await.unwrap();
    let splits = table.splits(&[0], None).unwrap();
    f.parquet("same_size", "SELECT 2 k").await;
    std::fs::rename(f.path("same_size"), f.path("t/a.parquet")).unwrap();
    f.parquet("t/b.parquet", "SELECT 3 k").await;
    f.check("$/t", expect!["k Int64: 2 | 3"]).await;

    let stale = async |f: &Fixture| f.show(f.read(&table, &splits, &[0]).await.map(|batches| rows(&batches)));
    let with_footer_cached = stale(&f).await;
    expect!["error: cannot read $/t/a.parquet: the file changed after the query began; run the query again"]
        .assert_eq(&with_footer_cached);
    f.storage = Storage::new(Access::Anywhere).unwrap();
    assert_eq!(stale(&f).await, with_footer_cached);
    std::fs::remove_file(f.path("t/a.parquet")).unwrap();
    expect!["error: cannot read $/t/a.parquet: the file was deleted after the query began; run the query again"]
        .assert_eq(&stale(&f).await);
}

#[tokio::test]
async fn a_cached_footer_is_not_read_again() {
    let f = Fixture::new();
    f.parquet("a.parquet", "SELECT 1 k").await;
    let bytes_read = async || {
        let meter = crate::Meter::default();
        meter.watch(f.open("$")).await.unwrap();
        meter.total().bytes
    };
    assert!(bytes_read().await > 0);
    assert_eq!(bytes_read().await, 0);
}
