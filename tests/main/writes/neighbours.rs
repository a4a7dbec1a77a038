//! A write leaves other tables alone, and its files read back the same beside those of other tools.

use std::fs;
use std::os::unix::fs::symlink;

use super::statements::script;
use super::tree;
use crate::harness::Sandbox;

async fn with_files(files: &[(&str, &str)]) -> Sandbox {
    let sandbox = Sandbox::new().await;
    for (path, text) in files {
        fs::create_dir_all(sandbox.path(path).parent().unwrap()).unwrap();
        fs::write(sandbox.path(path), text).unwrap();
    }
    sandbox
}

#[tokio::test]
async fn no_insert_reaches_the_data_folder_or_one_above_it() {
    let sandbox = with_files(&[("top/root/t/a.csv", "id\n1\n")]).await;
    symlink("top/root", sandbox.path("link")).unwrap();
    let before = tree(sandbox.path("top"));
    for write in ["OVERWRITE 'top/root'", "OVERWRITE './top'", "OVERWRITE './link'", "INTO 'top/root'"] {
        let outcome =
            sandbox.run(&["sql", "--data", "top/root", "-c", &format!("INSERT {write} (id) VALUES (9)")]).await;
        outcome.assert_error(&["holds all the tables of --data"]);
    }
    assert_eq!(tree(sandbox.path("top")), before);
}

#[tokio::test]
async fn one_table_is_not_written_inside_or_over_another() {
    let sandbox = with_files(&[("data/r/a.csv", "k\n1\n"), ("data/lake/t/a.csv", "k\n2\n")]).await;
    let server = sandbox.serve().await;
    let mut session = server.session().await;
    let steps = [
        ("CREATE TABLE a AS SELECT 1 k", "1"),
        ("CREATE TABLE b LOCATION 'data/a/b' AS SELECT 2 k", "!part of the table"),
        ("COPY r TO 'data/r/backup/'", "!part of the table 'r'"),
        ("COPY r TO 'data/r/backup/r.csv'", "!part of the table 'r'"),
        ("COPY r TO 'data/r/_backup/'", "1"),
        ("INSERT OVERWRITE r VALUES (5)", "1"),
        ("SELECT * FROM 'data/r/_backup'", "1"),
        ("COPY r TO 'data/new/p=1/'", "1"),
        ("COPY r TO 'data/new/p=1/deep/er/'", "!part of the table"),
        ("INSERT OVERWRITE 'data/new' VALUES (6, 2)", "1"),
        ("CREATE EXTERNAL TABLE t STORED AS CSV LOCATION 'data/lake/t'", ""),
        ("INSERT OVERWRITE lake VALUES (9)", "!holds the table 't'"),
        ("COPY r TO 'data/lake/t' OPTIONS (overwrite true)", "1"),
        ("COPY r TO 'data/lake/b'", "1"),
    ];
    script(&mut session, &steps).await;
    fs::rename(sandbox.path("data/lake/b"), sandbox.path("data/a/b")).unwrap();
    let steps = [
        ("DROP TABLE a", "!holds another table"),
        ("INSERT OVERWRITE a VALUES (9)", "!holds another table"),
        ("CREATE OR REPLACE TABLE a AS SELECT 9", "!holds another table"),
        ("SELECT * FROM 'data/a/b'", "5"),
    ];
    script(&mut session, &steps).await;
}

#[tokio::test]
async fn the_partitions_of_a_delta_or_hudi_table_are_neither_read_nor_written() {
    let logs = [("data/dl/_delta_log/0.json", "{}"), ("data/hu/.hoodie/hoodie.properties", "")];
    let rows = [("data/dl/p=1/q=2/a.csv", "k\n1\n"), ("data/hu/p=1/a.csv", "k\n1\n")];
    let sandbox = with_files(&[logs, rows].concat()).await;
    let (server, before) = (sandbox.serve().await, tree(sandbox.data()));
    let steps = [
        ("SELECT * FROM 'data/dl/p=1'", "!Delta Lake"),
        ("SELECT * FROM 'data/dl/p=1/q=2/*.csv'", "!Delta Lake"),
        ("SELECT * FROM 'data/hu/p=1'", "!Hudi"),
        ("COPY dim TO 'data/dl/p=1' OPTIONS (overwrite true)", "!Delta Lake"),
        ("COPY dim TO 'data/dl/p=1/q=2/a.csv' OPTIONS (overwrite true)", "!Delta Lake"),
        ("COPY dim TO 'data/dl/p=2'", "!Delta Lake"),
        ("INSERT INTO 'data/dl/p=1/q=2' VALUES (2)", "!Delta Lake"),
    ];
    script(&mut server.session().await, &steps).await;
    assert_eq!(tree(sandbox.data()), before);
}

#[tokio::test]
async fn rows_read_back_as_written_beside_another_tools_csv() {
    let blank = "id,a,b,c,d\n1,,,,\n";
    let files = [("data/t/a.csv", "n;x\na;1\nb;2\n"), ("data/u/a.csv", blank), ("data/v/p=1/a.csv", "id,s\n1,x\n")];
    let sandbox = with_files(&files).await;
    let server = sandbox.serve().await;
    let mut session = server.session().await;
    let steps = [
        ("INSERT INTO t VALUES ('c,d', 1), (NULL, NULL), ('Total', 3)", "3"),
        ("SELECT count(*), sum(x), max(n) FROM t", "5 7 c,d"),
        ("INSERT INTO u VALUES (2, '1.50', 'NA', 'TRUE', '$5'), (3, 'NA', NULL, NULL, '(6)')", "2"),
        ("SELECT * FROM u WHERE id > 1 ORDER BY id", "2 1.50 NA TRUE $5\n3 NA NULL NULL (6)"),
        ("INSERT INTO v VALUES (2, '1e3', 2)", "1"),
        ("SELECT id + 1, s FROM v WHERE p = 2", "3 1e3"),
        ("CREATE TABLE w STORED AS CSV AS SELECT * FROM (VALUES ('n', '1.0'), ('Sum', '2.0')) v(n, \"1.0\")", "2"),
    ];
    script(&mut session, &steps).await;
    fs::write(sandbox.path("data/w/a.csv"), "n,1.0\nz,\n").unwrap();
    let define = "CREATE EXTERNAL TABLE x STORED AS CSV LOCATION 'data/w' OPTIONS (has_header true)";
    script(&mut session, &[(define, ""), ("SELECT * FROM x ORDER BY n", "Sum 2.0\nn 1.0\nz NULL")]).await;
}
