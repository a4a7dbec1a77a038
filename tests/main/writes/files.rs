//! The files themselves: their values, order and number, as Collet, DuckDB and pyarrow read them.

use std::fs;

use super::{count, read_back, tree};
use crate::harness::Sandbox;

const TEXTS: &str = "SELECT * FROM (VALUES (1, NULL), (2, ''), (3, 'a/b'), (4, '..'), (5, '../../x'), (6, '007'),
    (7, '=1+1'), (8, 'a,\"b\"' || chr(10) || 'c'), (9, ' é%20 '), (10, 'NULL'), (11, '-'), (12, 'Total')) t (id, text)";
const AS_PYTHON: &str = r#"[(1, None), (2, ''), (3, 'a/b'), (4, '..'), (5, '../../x'), (6, '007'), (7, '=1+1'), (8, 'a,"b"\nc'), (9, ' é%20 '), (10, 'NULL'), (11, '-'), (12, 'Total')]"#;

#[tokio::test]
async fn text_comes_back_as_it_was_from_cells_and_from_folders() {
    let sandbox = Sandbox::new().await;
    let server = sandbox.serve().await;
    let mut session = server.session().await;
    let expected = session.text(TEXTS).await;
    for (name, clauses) in [("p", ""), ("j", "STORED AS JSON"), ("c", "STORED AS CSV"), ("k", "PARTITIONED BY (text)")]
    {
        assert_eq!(session.number(&format!("COPY ({TEXTS}) TO 'data/out/{name}' {clauses}")).await, 12);
        let expected = if name == "c" { expected.replace("(empty)", "NULL") } else { expected.clone() };
        assert_eq!(session.text(&format!("SELECT * FROM 'data/out/{name}' ORDER BY id")).await, expected, "{name}");
    }
    assert!(tree(sandbox.path("data/out/k")).iter().all(|path| path.matches('/').count() <= 1));
    let requests = [
        "FROM 'data/out/p/**/*.parquet' ORDER BY id",
        "FROM 'data/out/j/**/*.json' ORDER BY id",
        "FROM read_csv('data/out/c/**/*.csv', allow_quoted_nulls = false) ORDER BY id",
        "FROM 'data/out/k/**/*.parquet' ORDER BY id",
        "pyarrow:data/out/p",
        "pyarrow:data/out/k",
    ];
    assert_eq!(read_back(&sandbox, &requests).await, [AS_PYTHON; 6]);

    let formulas = "COPY (SELECT -1 AS n, '=1+1' AS \"@a\", 'x;=2' AS b) TO 'data/f.csv' OPTIONS (overwrite true";
    for (option, text) in
        [("", "n,\"@a\",b\n-1,\"=1+1\",\"x;=2\"\n"), (", escape_formulas true", "n,\"'@a\",b\n-1,\"'=1+1\",\"x;=2\"\n")]
    {
        session.rows(&format!("{formulas}{option})")).await;
        assert_eq!(fs::read_to_string(sandbox.path("data/f.csv")).unwrap(), text);
    }
}

#[tokio::test]
async fn types_come_back_from_every_format_and_from_folders() {
    let sandbox = Sandbox::new().await;
    let server = sandbox.serve().await;
    let mut session = server.session().await;
    let columns = "true AS yes, -7::SMALLINT AS small, 18446744073709551615::BIGINT UNSIGNED AS large, 1.250 AS exact,
        0.1::FLOAT AS single, '1e300'::DOUBLE AS vast, 'NaN'::DOUBLE AS nan, '-inf'::DOUBLE AS low, '1' AS digit,
        DATE '2024-02-29' AS day, TIME '01:02:03.5' AS clock, TIMESTAMP '2024-02-29 01:02:03.123456789' AS moment,
        arrow_cast('2024-02-29T01:02:03Z', 'Timestamp(Microsecond, Some(\"Asia/Tokyo\"))') AS zoned";
    let keys = "yes, small, large, exact, single, nan, low, digit, day, clock, moment, zoned";
    let nested = ", [1, NULL] AS list, {a: 'x', b: [0.5::DOUBLE]} AS record";
    let cases = [
        (format!("{nested}, x'00ff' AS bytes, MAP {{'k': 1}} AS pairs"), String::new()),
        (nested.to_owned(), "STORED AS JSON OPTIONS (compression zstd)".to_owned()),
        (String::new(), "STORED AS CSV OPTIONS (delimiter ';', compression gzip)".to_owned()),
        (String::new(), "STORED AS CSV OPTIONS (has_header false)".to_owned()),
        (String::new(), format!("PARTITIONED BY ({keys})")),
    ];
    for (more, clauses) in cases {
        let query = format!("SELECT {columns}{more}");
        session.rows(&format!("CREATE OR REPLACE TABLE t {clauses} AS {query}")).await;
        session.rows("INSERT INTO t SELECT * FROM t").await;
        let row = session.text(&query).await;
        assert_eq!(session.text("SELECT * FROM t").await, format!("{row}\n{row}"), "{clauses}");
    }
}

#[tokio::test]
async fn order_is_kept_across_tasks_in_a_folder_and_in_one_file() {
    let sandbox = Sandbox::new().await;
    let server = sandbox.serve().await;
    let mut session = server.session().await;
    session.set(&["task_bytes = 2000"]).await;
    let (sorted, mut requests) = ("(SELECT id, s, k FROM big ORDER BY id DESC)", Vec::new());
    for (target, glob) in
        [("dir/", "*.parquet"), ("x.parquet", ""), ("x.csv", ""), ("x.tsv.gz", ""), ("x.json.zst", "")]
    {
        let copy = format!("COPY {sorted} TO 'data/out/{target}'");
        let plan = session.text(&format!("EXPLAIN {copy}")).await;
        assert!(plan.contains("result;") && !plan.contains("result; 1 task;"), "{plan}");
        assert_eq!(session.number(&copy).await, 600);
        session.check(&format!("SELECT count(*) = 600 AND sum(id) = 179700 FROM 'data/out/{target}'")).await;
        requests.push(format!("SELECT list(id) = range(599, -1, -1) FROM 'data/out/{target}{glob}'"));

        session.rows(&format!("COPY (SELECT id FROM big WHERE id < 0) TO 'data/out/no-{target}'")).await;
        if !target.contains("json") {
            requests.push(format!("SELECT count(id) = 0 FROM 'data/out/no-{target}{glob}'"));
        }
    }
    session.rows(&format!("COPY {sorted} TO 'data/out/parts' PARTITIONED BY (k)")).await;
    let lists = "SELECT list(id) AS ids FROM 'data/out/parts/*/*.parquet' GROUP BY k";
    requests.push(format!("SELECT bool_and(ids = list_reverse_sort(ids)) AND sum(len(ids)) = 600 FROM ({lists})"));
    let requests = requests.iter().map(|sql| format!("SET threads = 1; {sql}")).collect::<Vec<_>>();
    let requests: Vec<_> = requests.iter().map(String::as_str).collect();
    assert_eq!(read_back(&sandbox, &requests).await, ["[(True,)]"; 10]);
    assert!(count(sandbox.path("data/out/dir"), ".parquet") > 1);
    assert!(!sandbox.path("data/out/_collet_tmp").exists());
}

#[tokio::test]
async fn many_partitions_get_a_file_each_and_a_large_one_is_shared() {
    let sandbox = Sandbox::new().await;
    let server = sandbox.serve().await;
    let mut session = server.session().await;
    session.set(&["task_bytes = 2000"]).await;
    session.rows("COPY big TO 'data/even' PARTITIONED BY (k)").await;
    assert_eq!(
        count(sandbox.path("data/even"), ".parquet") as u64,
        session.number("SELECT count(DISTINCT k) FROM big").await
    );

    let skewed = "SELECT a.id, CASE WHEN a.id < 5 THEN a.id ELSE -1 END AS k FROM big a, big b WHERE b.id < 50";
    assert_eq!(session.number(&format!("COPY ({skewed}) TO 'data/skewed' PARTITIONED BY (k)")).await, 30_000);
    assert!(count(sandbox.path("data/skewed/k=-1"), ".parquet") > 1);
    session.check("SELECT count(*) = 30000 AND sum(id) = 50 * 179700 FROM 'data/skewed'").await;
}
