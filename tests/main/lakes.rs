//! Tables whose files differ from each other: which are opened, and what a query then sees.

use std::fs;

use crate::harness::fixtures::Table;
use crate::harness::{Cluster, Sandbox, Session};

fn write(sandbox: &Sandbox, path: &str, text: &str) {
    let path = sandbox.data().join(path);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, text).unwrap();
}

async fn parquet(sandbox: &Sandbox, name: &'static str, sql: &'static str) {
    Table { name, files: 1, groups_per_file: 1, sql }.write(&sandbox.data()).await;
}

/// Opening any file but those of one partition would fail the query.
#[tokio::test]
async fn a_query_on_one_partition_needs_no_other_file() {
    let sandbox = Sandbox::new().await;
    parquet(&sandbox, "t/m=07/r=x%3Ay", "SELECT 42 AS k").await;
    for folder in (1..=12).map(|month| format!("m={month:02}/r=z")).chain(["m=01/r=x%3Ay".to_owned()]) {
        write(&sandbox, &format!("t/{folder}/a.parquet"), "garbage");
    }
    let server = sandbox.serve().await;
    let mut session = server.session().await;
    let path = sandbox.data().join("t").display().to_string();
    for definition in [
        format!("CREATE EXTERNAL TABLE typed STORED AS PARQUET PARTITIONED BY (m INT) LOCATION '{path}'"),
        format!("CREATE EXTERNAL TABLE declared (k INT, late INT, m INT, r TEXT) STORED AS PARQUET LOCATION '{path}'"),
        "CREATE VIEW renamed (k, month, place) AS SELECT k, m, r FROM typed".to_owned(),
        "CREATE VIEW outer_view AS SELECT k, month + 100 AS code FROM renamed WHERE place LIKE 'x:%'".to_owned(),
    ] {
        session.rows(&definition).await;
    }
    for sql in [
        "SELECT k FROM t WHERE m = '07' AND r = 'x:y'",
        &format!("SELECT k FROM '{path}' WHERE m = 7 AND upper(r) <> 'Z'"),
        "SELECT k FROM typed WHERE (m = 7 AND r = 'x:y' AND k > 0) OR (m = 13 AND k < 0)",
        "SELECT k FROM declared WHERE m BETWEEN 6 AND 8 AND r < 'y'",
        "SELECT k FROM outer_view WHERE code = 107",
        "SELECT k FROM typed JOIN (VALUES (7)) v(n) ON m = v.n AND m > 1 WHERE r IN ('x:y', 'q')",
        "SELECT sum(k) AS s FROM typed WHERE m = 7 AND r = 'x:y' ORDER BY s",
        "SELECT k FROM typed WHERE m = 7 AND r = 'x:y' UNION SELECT 42",
        "SELECT 42 WHERE EXISTS (SELECT * FROM typed WHERE m = 7 AND r = 'x:y')",
        "WITH c AS (SELECT * FROM typed WHERE r <> 'z') SELECT (SELECT max(k) FROM c WHERE m = 7)",
        "SELECT 42 + count(k) FROM typed WHERE m = 13",
    ] {
        assert_eq!(session.number(sql).await, 42, "{sql}");
    }
    session.rows("EXPLAIN SELECT k FROM outer_view WHERE code = 107").await;
    assert!(session.error("SELECT k FROM typed WHERE m = 7").await.contains("m=07/r=z/a.parquet"));
    assert!(session.error("SELECT nope FROM t WHERE m = 7 AND r = 'x:y'").await.contains("nope"));
}

async fn drifting(sandbox: &Sandbox) {
    parquet(sandbox, "t/p=1", "SELECT 1::INT AS k").await;
    parquet(sandbox, "t/p=2", "SELECT 5000000000 AS k").await;
    parquet(sandbox, "t/p=3", "SELECT 3::INT AS k, 'new' AS v").await;
    parquet(sandbox, "t/p=__HIVE_DEFAULT_PARTITION__", "SELECT 4::INT AS k").await;
}

#[tokio::test]
async fn columns_come_from_the_partitions_that_are_read() {
    let sandbox = Sandbox::new().await;
    drifting(&sandbox).await;
    let server = sandbox.serve().await;
    let mut session = server.session().await;
    let path = sandbox.data().join("t").display().to_string();
    session
        .rows(&format!("CREATE EXTERNAL TABLE d (k BIGINT, v TEXT, w INT, p INT) STORED AS PARQUET LOCATION '{path}'"))
        .await;
    for (sql, expected) in [
        ("SELECT *, arrow_typeof(k) FROM t WHERE p = 1", "1 1 Int32"),
        ("SELECT *, arrow_typeof(k) FROM t WHERE p <= 2 ORDER BY p", "1 1 Int64\n5000000000 2 Int64"),
        ("SELECT * FROM t WHERE p IN (1, 3) ORDER BY p", "1 NULL 1\n3 new 3"),
        ("SELECT k, v FROM t WHERE p = 1", "1 NULL"),
        ("SELECT k FROM d WHERE p = 1", "1"),
    ] {
        assert_eq!(session.text(sql).await, expected, "{sql}");
    }
    assert!(session.error("SELECT w FROM d WHERE p = 1").await.contains("column w is not in"));
}

#[tokio::test]
async fn the_columns_of_one_partition_change_no_meaning() {
    let sandbox = Sandbox::new().await;
    parquet(&sandbox, "sw/p=1", "SELECT 'a' AS src, 'b' AS dst").await;
    parquet(&sandbox, "sw/p=2", "SELECT 'd' AS dst, 'c' AS src").await;
    parquet(&sandbox, "t/p=1", "SELECT * FROM (VALUES (1), (2)) v(k)").await;
    parquet(&sandbox, "t/p=2", "SELECT 3 AS k, 7 AS v").await;
    parquet(&sandbox, "o", "SELECT 1 AS id, 7 AS v").await;
    let server = sandbox.serve().await;
    let mut session = server.session().await;
    for statement in [
        "CREATE TABLE arch AS SELECT * FROM sw WHERE p = 1",
        "INSERT INTO arch SELECT * FROM sw WHERE p = 2",
        "CREATE VIEW named (x, y, z) AS SELECT * FROM sw",
        "CREATE VIEW second AS SELECT * FROM sw WHERE p = 2",
        "CREATE VIEW first AS SELECT * FROM t WHERE p = 1",
        "CREATE TABLE copied AS SELECT * FROM first",
    ] {
        session.rows(statement).await;
    }
    for (sql, expected) in [
        ("SELECT src, dst FROM arch ORDER BY p", "a b\nc d"),
        ("SELECT count(*), count(v) FROM copied", "2 0"),
        ("SELECT x FROM named WHERE z = 2", "c"),
        ("SELECT x FROM second s(x, y, z)", "c"),
        ("SELECT x FROM (SELECT sw.* FROM sw WHERE p = 2) s(x, y, z)", "c"),
        ("WITH c(x, y, z) AS (SELECT * FROM second) SELECT x FROM c", "c"),
        ("SELECT 'c', 'd', 2 INTERSECT SELECT * FROM second", "c d 2"),
        ("SELECT * FROM sw WHERE p = 2 ORDER BY 1", "c d 2"),
        ("SELECT id FROM o WHERE NOT EXISTS (SELECT 1 FROM t WHERE p = 1 AND t.k = o.id AND v = o.v)", "1"),
        ("SELECT id FROM o WHERE NOT EXISTS (SELECT 1 FROM first WHERE k = o.id AND v = o.v)", "1"),
        ("SELECT count(*) FROM o WHERE v IN (SELECT v FROM t WHERE p = 1)", "0"),
        ("SELECT count(*) FROM t NATURAL JOIN o WHERE p = 1", "0"),
        ("SELECT count(*) FROM (SELECT k AS v FROM t WHERE p = 1 GROUP BY k, v HAVING v IS NULL)", "2"),
    ] {
        assert_eq!(session.text(sql).await, expected, "{sql}");
    }
    assert!(session.error("SELECT v FROM t, o WHERE p = 1").await.to_lowercase().contains("ambiguous"));
}

#[tokio::test]
async fn text_has_the_columns_of_all_its_partitions() {
    let sandbox = Sandbox::new().await;
    write(&sandbox, "t/p=1/a.csv", "k,code\n1,1.10\n");
    write(&sandbox, "t/p=2/a.csv", "code,v,k\n1.x,7,2.5\n");
    write(&sandbox, "j/p=1/a.json", "{\"k\":1}\n");
    write(&sandbox, "j/p=2/a.json", "{\"k\":2.5}\n");
    let server = sandbox.serve().await;
    let mut session = server.session().await;
    for (sql, expected) in [
        ("SELECT sum(k) / 2, max(code) FROM t WHERE p = 1", "0.5 1.10"),
        ("SELECT * FROM t WHERE p = 2", "2.5 1.x 7 2"),
        ("SELECT count(v) FROM t WHERE p = 9", "0"),
        ("SELECT k / 2 FROM j WHERE p = 1", "0.5"),
    ] {
        assert_eq!(session.text(sql).await, expected, "{sql}");
    }
}

/// A table whose partition is an ordinary column has nothing to prune.
#[tokio::test]
async fn leaving_out_partitions_changes_no_answer() {
    let sandbox = Sandbox::new().await;
    drifting(&sandbox).await;
    parquet(&sandbox, "flat", "SELECT * FROM (VALUES (1, 1), (5000000000, 2), (3, 3), (4, NULL)) v(k, p)").await;
    let server = sandbox.serve().await;
    let mut session = server.session().await;
    let sorted = async |session: &mut Session, sql: &str| {
        let mut rows = session.rows(sql).await;
        rows.sort();
        rows
    };
    for sql in [
        "SELECT k FROM $ WHERE p IS NULL",
        "SELECT k FROM $ WHERE NOT (p = 1)",
        "SELECT k FROM $ WHERE p = 1 OR k > 3",
        "SELECT k FROM $ WHERE p IS DISTINCT FROM 2",
        "SELECT k FROM $ WHERE p NOT IN (1, NULL)",
        "SELECT k FROM $ WHERE CASE WHEN p = 1 THEN false ELSE 4 / (p - 1) = 2 END",
        "SELECT k FROM $ WHERE p = 1 UNION ALL SELECT k FROM $ WHERE p = 2",
        "SELECT k, (SELECT sum(k) FROM $) FROM $ WHERE p = 1",
        "SELECT k FROM $ WHERE p = (SELECT max(p) FROM $ WHERE p < 3)",
        "SELECT a.k, b.k FROM $ a LEFT JOIN $ b ON a.p = 1 AND b.p = 3",
        "SELECT a.k FROM $ a WHERE p = 3 AND EXISTS (SELECT 1 FROM $ b WHERE b.k > a.k)",
        "SELECT n FROM (SELECT p, count(*) OVER () AS n FROM $) WHERE p = 1",
        "SELECT k FROM (SELECT * FROM $ ORDER BY k LIMIT 1) WHERE p = 3",
        "SELECT k FROM (SELECT k, k AS p FROM $) WHERE p = 4",
        "SELECT sum(k) FROM $ GROUP BY ROLLUP (p) HAVING p IS NULL",
    ] {
        let expected = sorted(&mut session, &sql.replace('$', "flat")).await;
        assert_eq!(sorted(&mut session, &sql.replace('$', "t")).await, expected, "{sql}");
    }
}

#[tokio::test]
async fn an_unquoted_name_finds_a_column_in_any_letter_case() {
    let sandbox = Sandbox::new().await;
    write(&sandbox, "a.csv", "ID,Amount,Größe,Ab,aB\n1,10,5,0,0\n2,20,6,0,0\n");
    write(&sandbox, "b.csv", "Id,amount\n2,7\n");
    let server = sandbox.serve().await;
    let mut session = server.session().await;
    session.rows("CREATE VIEW v AS SELECT id, größe FROM a").await;
    for (sql, expected) in [
        ("SELECT sum(amount), max(\"Amount\") FROM a WHERE id > 0 AND id < 9", "30 20"),
        ("SELECT -amount AS amount FROM a ORDER BY amount", "-20\n-10"),
        ("SELECT id, sum(amount) AS amount FROM a GROUP BY id HAVING min(größe) > 5 ORDER BY id", "2 20"),
        ("SELECT a.amount + b.amount FROM a JOIN b ON a.id = b.id", "27"),
        ("SELECT amount FROM a WHERE EXISTS (SELECT 1 FROM b WHERE b.id + 3 = größe)", "10"),
        ("SELECT max(id) FROM v JOIN a USING (id) WHERE v.größe = 5", "1"),
    ] {
        assert_eq!(session.text(sql).await, expected, "{sql}");
    }
    for sql in ["SELECT ab FROM a", "SELECT \"id\" FROM a"] {
        assert!(session.error(sql).await.contains("No field named"), "{sql}");
    }
}

#[tokio::test]
async fn nested_drift_and_split_text_cross_the_shuffle() {
    let sandbox = Sandbox::new().await;
    parquet(&sandbox, "t/old", "SELECT value AS k, [{a: value}] AS l FROM range(100)").await;
    parquet(&sandbox, "t/new", "SELECT [{b: 'x', a: value::INT}] AS l, value AS k FROM range(100, 200)").await;
    let lines: String = (0..200).map(|k| format!("{k},\"{k},a\nb\"\n")).collect();
    write(&sandbox, "notes.csv", &format!("k,s\n{lines}"));
    let cluster = Cluster::start(&sandbox, ["256MiB"; 2]).await;
    let mut session = cluster.coordinator.session().await;
    let path = sandbox.data().join("notes.csv").display().to_string();
    session
        .rows(&format!("CREATE EXTERNAL TABLE n STORED AS CSV LOCATION '{path}' OPTIONS ('split_bytes' '500')"))
        .await;
    session.set(&["task_bytes = 1", "join_strategy = 'partitioned'"]).await;
    let sql = "SELECT l FROM t JOIN n ON t.k = n.k AND s = t.k || ',a' || chr(10) || 'b' ORDER BY t.k";
    let item = |k| format!("[{{b: {}, a: {k}}}]", if k < 100 { "NULL" } else { "x" });
    assert_eq!(session.text(sql).await, (0..200).map(item).collect::<Vec<_>>().join("\n"));
    session.check("SELECT count(*) > 2 FROM system.stages WHERE tasks > 1").await;
}

#[tokio::test]
async fn a_script_runs_as_any_editor_saves_it() {
    let sandbox = Sandbox::new().await;
    let run = async |bytes: Vec<u8>| {
        fs::write(sandbox.path("a.sql"), bytes).unwrap();
        sandbox.run(&["sql", "--format", "csv", "-f", "a.sql"]).await
    };
    let script = "\u{feff}-- A comment\nSELECT count(*) AS é FROM range(3);\n";
    assert_eq!(run(script.replace('\n', "\r").into()).await.success(), "é\n3\n");
    assert_eq!(run(script.encode_utf16().flat_map(u16::to_le_bytes).collect()).await.success(), "é\n3\n");
    run(b"SELECT 1;\nSELECT '\xe9'".into()).await.assert_error(&["line 2", "UTF-8"]);
}
