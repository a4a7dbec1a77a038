//! Definitions, which files make a table, partitions, and access.

use std::os::unix::fs::symlink;

use expect_test::expect;

use super::*;

#[tokio::test]
async fn every_visible_file_is_read_and_no_other() {
    let f = Fixture::new();
    for (k, name) in ["t/2024/b.parquet", "t/20240101_000_abc", "t/c d%20#x.parquet"].iter().enumerate() {
        f.parquet(name, &format!("SELECT {k} k")).await;
    }
    for name in ["t/.hidden.parquet", "t/_tmp.parquet", "t/_temporary/0/a.parquet"] {
        f.parquet(name, "SELECT 99 k").await;
    }
    f.parquet("t/no_rows.parquet", "SELECT 'other type' k WHERE false").await;
    f.write("t/_SUCCESS", "done");
    f.write("t/empty.parquet", "");
    f.check("$/t", expect!["k Int64: 0 | 1 | 2"]).await;
    f.check("file://$/t/2024/", expect!["k Int64: 0"]).await;
    f.check("$/t/_tmp.parquet", expect!["k Int64: 99"]).await;
    f.check("$/t/no_rows.parquet", expect!["k Utf8View: "]).await;
    f.check("$/t/*.parquet", expect!["k Int64: 2"]).await;
    f.check("$/t/**/*.parquet", expect!["k Int64: 0 | 2"]).await;
    f.check("$/?/202[0-9]", expect!["k Int64: 0"]).await;
    f.check("$/t/*.csv", expect!["error: no file matches $/t/*.csv"]).await;
    f.check(
        "STORED AS PARQUET LOCATION ('$/t/2024', '$/t')",
        expect!["error: $/t/2024/b.parquet is in more than one of the table's locations"],
    )
    .await;
}

#[tokio::test]
async fn folders_that_would_be_misread_are_refused() {
    let f = Fixture::new();
    for table in ["mixed", "delta", "loop", "notes"] {
        f.write(&format!("{table}/a.csv"), "k\n1\n");
    }
    f.write("mixed/b.json", "{}");
    f.write("delta/_delta_log/0.json", "{}");
    f.write("notes/README", "About\nthis\n");
    f.write("loop/v1/a.csv", "k\n1\n");
    symlink(f.path("loop/v1"), f.path("loop/latest")).unwrap();
    f.check(
        "$/mixed",
        expect![
            "error: $/mixed/a.csv and $/mixed/b.json differ in format; select one kind with a glob, such as *.parquet"
        ],
    )
    .await;
    f.check("$/delta", expect!["error: $/delta is a Delta Lake table, which is not supported"]).await;
    f.check(
        "$/loop",
        expect!["error: a link makes $/loop/latest the same folder as $/loop/v1, so its rows would be read twice"],
    )
    .await;
    f.check(
        "$/notes",
        expect!["error: $/notes/a.csv has no column in common with $/notes/README; select files with a glob"],
    )
    .await;
    f.check("(k INT) STORED AS CSV LOCATION '$/notes'", expect!["error: column k is not in $/notes/README, whose columns are About; use the header's names or, if there is no header, set OPTIONS ('has_header' 'false')"]).await;
}

#[tokio::test]
async fn bad_definitions_name_their_fault() {
    let f = Fixture::new();
    f.check("$/missing", expect!["error: $/missing does not exist"]).await;
    f.check("$", expect!["error: $ has no data to take columns from"]).await;
    f.check("(k INT) STORED AS CSV LOCATION '$' WITH ORDER (k)", expect!["k Int32: "]).await;
    f.check(
        "ftp://host/t",
        expect!["error: ftp:// is not supported; use a local path, s3://, gs://, az:// or https://"],
    )
    .await;
    f.check("STORED AS AVRO LOCATION '$'", expect!["error: STORED AS AVRO is not supported; use PARQUET, CSV or JSON"])
        .await;
    f.check(
        "STORED AS CSV LOCATION '$' OPTIONS ('delimeter' ';')",
        expect!["error: unknown option delimeter; the options are has_header, delimiter, quote, escape, skip_rows, skip_after_header, skip_footer, keep_empty_rows, decimal_separator, date_order, encoding, compression, sample_bytes, split_bytes"],
    )
    .await;
    f.check(
        "STORED AS CSV LOCATION '$' OPTIONS ('delimiter' '||')",
        expect!["error: option delimiter must be one ASCII character other than a quote or a line break, not '||'"],
    )
    .await;
    f.check(
        "STORED AS PARQUET LOCATION '$' OPTIONS ('delimiter' ';')",
        expect!["error: unknown option delimiter; Parquet takes none"],
    )
    .await;
    f.check(
        "(k INT PRIMARY KEY) STORED AS CSV LOCATION '$'",
        expect!["error: CREATE EXTERNAL TABLE does not support PRIMARY KEY or UNIQUE"],
    )
    .await;
    f.check(
        "(k INT DEFAULT 1) STORED AS CSV LOCATION '$'",
        expect!["error: CREATE EXTERNAL TABLE does not support DEFAULT"],
    )
    .await;
}

#[test]
fn a_relative_path_is_fixed_when_the_table_is_defined() {
    let expected = std::env::current_dir().unwrap().join("b");
    assert_eq!(TableDefinition::from_path("./a/../b/").unwrap().locations, [expected.to_str().unwrap()]);
}

#[tokio::test]
async fn partition_values_are_decoded_and_typed() {
    let f = Fixture::new();
    f.parquet("t/y=2020/m=01/_r=x%3Ay/a.parquet", "SELECT 1 k, 7 y").await;
    f.parquet("t/y=__HIVE_DEFAULT_PARTITION__/m=12/_r=z/a.parquet", "SELECT 2 k, 7 y").await;
    f.check("$/t", expect!["k Int64, y Int64, m Utf8View, _r Utf8View: 1, 2020, 01, x:y | 2, NULL, 12, z"]).await;
    f.check(
        "(k INT) STORED AS PARQUET PARTITIONED BY (m INT) LOCATION '$/t'",
        expect!["k Int32, m Int32: 1, 1 | 2, 12"],
    )
    .await;
    f.check(
        "STORED AS PARQUET PARTITIONED BY (m INT) LOCATION '$/t'",
        expect!["k Int64, y Int64, m Int32, _r Utf8View: 1, 2020, 1, x:y | 2, NULL, 12, z"],
    )
    .await;
    f.check(
        "STORED AS PARQUET PARTITIONED BY (day) LOCATION '$/t'",
        expect!["error: the table is PARTITIONED BY day, but $/t/y=2020/m=01/_r=x%3Ay/a.parquet is in no day= folder"],
    )
    .await;
    f.check("(k INT, _r INT) STORED AS PARQUET LOCATION '$/t'", expect!["error: cannot read $/t/y=2020/m=01/_r=x%3Ay/a.parquet: column _r: Cast error: Cannot cast string 'x:y' to value of Int32 type"]).await;
    f.parquet("t/stray.parquet", "SELECT 3 k").await;
    f.check("$/t", expect!["error: $/t/y=2020/m=01/_r=x%3Ay/a.parquet is partitioned by (y, m, _r) but $/t/stray.parquet by (); move one, or select files with a glob"]).await;
}

#[tokio::test]
async fn each_subfolder_and_data_file_is_a_table() {
    let f = Fixture::new();
    for name in ["Orders/a.csv", "nation.tbl.gz", "x.csv", "x.json", "README.md", "_tmp/a.csv", ".a.csv"] {
        f.write(name, "k\n1\n");
    }
    let tables = f.storage.discover(&f.path("")).await.unwrap();
    let shown = tables.iter().map(|(name, definition)| format!("{name}={}", definition.locations[0])).join(" ");
    expect!["nation=$/nation.tbl.gz orders=$/Orders x.csv=$/x.csv x.json=$/x.json"].assert_eq(&f.show(Ok(shown)));
}

#[tokio::test]
async fn nothing_outside_the_allowed_folders_is_read_or_revealed() {
    let mut f = Fixture::new();
    for name in ["data/t/a.csv", "data2/a.csv", "data/holds_file/a.csv", "data/holds_folder/a.csv"] {
        f.write(name, "k\n1\n");
    }
    let links = [
        ("data2", "data/out"),
        ("nowhere", "data/broken"),
        ("data2/a.csv", "data/holds_file/b.csv"),
        ("data2", "data/holds_folder/b"),
        ("data/t", "data/inside"),
    ];
    for (target, link) in links {
        symlink(f.path(target), f.path(link)).unwrap();
    }
    let outside = f.open("$/data2").await.unwrap();
    f.storage = Storage::new(Access::Below(vec![f.path("data")])).unwrap();

    f.check("$/data/inside", expect!["k Int64: 1"]).await;
    f.check("$/data/missing", expect!["error: $/data/missing does not exist"]).await;
    let refused = [
        ("$/data2/a.csv", "$/data2/a.csv"),
        ("$/data2/missing.csv", "$/data2/missing.csv"),
        ("$/data/../data2", "$/data2"),
        ("file://$/data/%2E%2E/data2", "$/data2"),
        ("$/data*/a.csv", "$/data*/a.csv"),
        ("$/data/out/a.csv", "$/data/out/a.csv"),
        ("$/data/out/missing.csv", "$/data/out/missing.csv"),
        ("$/data/broken", "$/data/broken"),
        ("$/data/o*/a.csv", "$/data/out"),
        ("$/data/holds_file", "$/data/holds_file/b.csv"),
        ("$/data/holds_folder", "$/data/holds_folder/b"),
    ];
    let refusal = |path| {
        format!(
            "error: {path} is outside the folders that this server may use; start the server with --allow to add one"
        )
    };
    for (source, path) in refused {
        assert_eq!(f.show(f.dump(source).await), refusal(path));
    }
    let read = f.read(&outside, &outside.splits(&[0], None).unwrap(), &[0]).await;
    assert_eq!(f.show(read.map(|batches| rows(&batches))), refusal("$/data2/a.csv"));
}
