//! What each statement does, and what it refuses to do.

use std::fs;
use std::os::unix::fs::symlink;

use super::{count, tree};
use crate::harness::{Sandbox, Session, eventually};

/// Runs each statement, and compares its rows, or part of its error if the expectation starts with `!`.
pub async fn script(session: &mut Session, steps: &[(&str, &str)]) {
    for (sql, expected) in steps {
        match expected.strip_prefix('!') {
            None => assert_eq!(session.text(sql).await, *expected, "{sql}"),
            Some(cause) => {
                let error = session.error(sql).await;
                assert!(error.contains(cause), "{sql}\nfailed with: {error}");
            }
        }
    }
}

#[tokio::test]
async fn a_table_is_created_filled_replaced_and_dropped() {
    let sandbox = Sandbox::new().await;
    let server = sandbox.serve().await;
    let steps = [
        ("CREATE TABLE t (m INT, id BIGINT NOT NULL, s TEXT) PARTITIONED BY (m)", ""),
        ("SELECT count(*) FROM t", "0"),
        ("INSERT INTO t VALUES (1, 1, 'a'), (NULL, 2, 'b')", "2"),
        ("INSERT INTO t (id, m) WITH w AS (SELECT 3, 1) SELECT * FROM w", "1"),
        ("INSERT INTO t SELECT * FROM t WHERE false", "0"),
        ("INSERT INTO t VALUES (1, NULL, 'c')", "!column id is NOT NULL"),
        ("INSERT INTO t VALUES (1, 'x', 'c')", "!Cannot cast"),
        ("SELECT *, arrow_typeof(m) FROM t ORDER BY id", "1 1 a Int32\nNULL 2 b Int32\n1 3 NULL Int32"),
        ("INSERT OVERWRITE t SELECT m + 1, id * 10, s FROM t WHERE m = 1", "2"),
        ("SELECT * FROM t ORDER BY id", "2 10 a\n2 30 NULL"),
        ("CREATE TABLE t AS SELECT 1", "!already exists"),
        ("CREATE TABLE IF NOT EXISTS t AS SELECT 1", ""),
        ("CREATE OR REPLACE TABLE t STORED AS CSV AS SELECT id, '00' || m AS code FROM t", "2"),
        ("INSERT INTO t VALUES (NULL, NULL), (50, 'Total')", "2"),
        ("CREATE TABLE elsewhere LOCATION 'data/more/x' AS SELECT * FROM t", "4"),
    ];
    script(&mut server.session().await, &steps).await;
    server.kill();

    let rows = "10 002\n30 002\n50 Total\nNULL NULL";
    let embedded =
        sandbox.run(&["sql", "--data", "data", "--format", "csv", "-c", "INSERT INTO t SELECT * FROM t LIMIT 0"]);
    assert_eq!(embedded.await.success(), "count\n0\n");
    symlink("t", sandbox.path("data/link")).unwrap();
    let server = sandbox.serve().await;
    let steps = [
        ("CREATE EXTERNAL TABLE alias STORED AS CSV LOCATION 'data/t'", ""),
        ("SELECT * FROM alias ORDER BY id", rows),
        ("DROP TABLE alias", ""),
        ("DROP TABLE link", ""),
        ("SELECT * FROM t ORDER BY id", rows),
        ("DROP TABLE t", ""),
        ("DROP TABLE elsewhere", ""),
        ("COPY small TO 'data' OPTIONS (overwrite true)", "!holds"),
        ("SELECT * FROM 'data/more/x' ORDER BY id", rows),
        ("INSERT INTO dim VALUES (7, 'up')", "1"),
        ("DROP TABLE dim", ""),
        ("CREATE OR REPLACE TABLE dim AS SELECT 1", "!already has a table's files"),
        ("SELECT count(*) FROM 'data/dim'", "6"),
    ];
    script(&mut server.session().await, &steps).await;
    assert!(!sandbox.path("data/t").exists());
}

#[tokio::test]
async fn without_a_data_folder_a_table_lasts_as_long_as_the_shell() {
    let sandbox = Sandbox::new().await;
    let before = tree(sandbox.path(""));
    let sql = "CREATE TABLE t AS VALUES (1), (2); SELECT sum(column1) AS total FROM t";
    assert_eq!(sandbox.run(&["sql", "--format", "csv", "-c", sql]).await.success(), "count\n2\ntotal\n3\n");
    assert_eq!(tree(sandbox.path("")), before);
}

#[tokio::test]
async fn rows_are_added_to_other_tools_tables_in_their_style() {
    let sandbox = Sandbox::new().await;
    for (path, text) in
        [("tabs/y=1/z=a/old.tsv", "a\tb\n1\tx\n"), ("prices/old.csv", "a;b\n1,5;x\n"), ("one.csv", "a\n1\n")]
    {
        let path = sandbox.data().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    let server = sandbox.serve().await;
    let steps = [
        ("INSERT INTO tabs VALUES (2, 'y', 3, 'b')", "1"),
        ("SELECT * FROM tabs ORDER BY a", "1 x 1 a\n2 y 3 b"),
        ("SELECT * FROM 'data/tabs/y=3/z=b/*.tsv'", "2 y"),
        ("INSERT OVERWRITE tabs SELECT * FROM tabs WHERE false", "0"),
        ("SELECT count(z) FROM tabs", "0"),
        ("INSERT INTO prices VALUES (1.234, 'y')", "!decimal_separator"),
        ("INSERT INTO one VALUES (2)", "!it is a file"),
        ("INSERT INTO 'data/big/*.parquet' SELECT * FROM big", "!is a pattern"),
    ];
    script(&mut server.session().await, &steps).await;
}

#[tokio::test]
async fn a_refused_failed_or_explained_write_changes_nothing() {
    let sandbox = Sandbox::new().await;
    for (path, text) in [("outside/x.csv", "a\n1\n"), ("data/notes/todo.txt", "keep"), ("data/lake/t/x.csv", "a\n1\n")]
    {
        fs::create_dir_all(sandbox.path(path).parent().unwrap()).unwrap();
        fs::write(sandbox.path(path), text).unwrap();
    }
    fs::create_dir(sandbox.path("data/linked")).unwrap();
    symlink(sandbox.path("outside"), sandbox.path("data/exit")).unwrap();
    symlink(sandbox.path("data/dim"), sandbox.path("data/linked/k=1")).unwrap();
    let (server, before) = (sandbox.serve().await, [tree(sandbox.data()), tree(sandbox.path("outside"))]);
    let mut session = server.session().await;
    session.set(&["task_bytes = 1"]).await;
    let steps = [
        ("COPY dim TO 'outside/new.csv'", "!--allow"),
        ("COPY dim TO 'data/../outside/new/'", "!--allow"),
        ("COPY dim TO 'data/exit/new/'", "!--allow"),
        ("CREATE TABLE t LOCATION 'outside/t' AS SELECT 1", "!--allow"),
        ("CREATE TABLE \"../outside/t\" AS SELECT 1", "!cannot be a folder's name"),
        ("COPY dim TO 'data/big'", "!already has a table's files"),
        ("COPY dim TO 'data/big/part-0.parquet'", "!already exists"),
        ("COPY dim TO 'data/big/_collet/00000001.commit' STORED AS JSON", "!for itself"),
        ("COPY dim TO 'data/notes' OPTIONS (overwrite true)", "!todo.txt"),
        ("COPY dim TO 'data/lake' OPTIONS (overwrite true)", "!t/x.csv"),
        ("COPY dim TO 'data/linked' OPTIONS (overwrite true)", "!behind a link"),
        ("COPY dim TO 'data/new' OPTIONS (delimiter ';')", "!unknown option delimiter"),
        ("COPY dim TO 'data/new.txt'", "!STORED AS"),
        ("COPY dim TO 'data/new.csv' OPTIONS (compression gzip)", "!.csv.gz"),
        ("COPY dim TO 'data/new' PARTITIONED BY (g, region)", "!at least one column"),
        ("COPY dim TO 'data/new' PARTITIONED BY (h)", "!no such column"),
        ("COPY (SELECT [1] AS list) TO 'data/new.csv'", "!CSV cannot hold column list"),
        ("COPY (SELECT * FROM dim a, dim b) TO 'data/new'", "!more than one column is named g"),
        ("COPY (SELECT 1, repeat('k', 300) AS k) TO 'data/new' PARTITIONED BY (k)", "!over 255 bytes"),
        ("CREATE TABLE t (a INT PRIMARY KEY)", "!PRIMARY KEY"),
        ("CREATE TABLE t AS SELECT 1 / (id - 431) FROM big", "!Divide by zero"),
        ("CREATE OR REPLACE TABLE big AS SELECT 1 / (id - 431) FROM big", "!Divide by zero"),
        ("COPY (SELECT 1 / (id - 431) FROM big) TO 'data/new.csv'", "!Divide by zero"),
        ("SELECT * FROM t", "!not found"),
    ];
    script(&mut session, &steps).await;
    for write in
        ["COPY big TO 'data/new'", "CREATE TABLE t AS SELECT * FROM big", "INSERT OVERWRITE big SELECT * FROM big"]
    {
        for explain in ["EXPLAIN", "EXPLAIN ANALYZE"] {
            let plan = session.text(&format!("{explain} {write}")).await;
            assert!(plan.contains("Write parquet to") && plan.contains("6 tasks"), "{plan}");
        }
    }
    // Tasks that were running when their write failed tidy up after it.
    let is_as_before = async || ([tree(sandbox.data()), tree(sandbox.path("outside"))] == before).then_some(());
    eventually("the folders to be as they were", is_as_before).await;
}

#[tokio::test]
async fn readers_see_concurrent_inserts_whole() {
    let sandbox = Sandbox::new().await;
    let server = sandbox.serve().await;
    let mut reader = server.session().await;
    reader.rows("CREATE TABLE t (id BIGINT, g BIGINT) PARTITIONED BY (g)").await;
    let writer = async || {
        let mut session = server.session().await;
        for _ in 0..4 {
            assert_eq!(session.number("INSERT INTO t SELECT id, g FROM big").await, 600);
        }
    };
    let watch = eventually("all the inserts", async || {
        let rows = reader.number("SELECT count(*) FROM t WHERE id + g >= 0").await;
        assert_eq!(rows % 600, 0);
        (rows == 12 * 600).then_some(())
    });
    tokio::join!(writer(), writer(), writer(), watch);
    assert_eq!([".parquet", ".tmp", ".lease"].map(|suffix| count(sandbox.path("data/t"), suffix)), [12 * 5, 0, 0]);
}
