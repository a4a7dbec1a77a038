//! Writes to MinIO and Azurite.

use crate::harness::{Sandbox, Session, eventually};
use crate::stores::servers::{S3_PASSWORD, S3_USER, Server};

/// `root` is the session's `--data`, and has the table `big`.
async fn check_statements(session: &mut Session, server: &Server, root: &str) {
    session.set(&["task_bytes = 1"]).await;
    let create =
        "CREATE TABLE t PARTITIONED BY (k) AS SELECT id, CASE g WHEN 0 THEN 'a/é' WHEN 1 THEN '' END AS k FROM big";
    assert_eq!(session.number(create).await, 600);
    assert_eq!(session.number("INSERT INTO t VALUES (600, '..')").await, 1);
    assert_eq!(session.number("INSERT OVERWRITE t SELECT id + 1, k FROM t").await, 601);
    assert!(session.error("INSERT OVERWRITE t SELECT 1 / (id - 431), k FROM t").await.contains("Divide by zero"));
    assert_eq!(session.text("SELECT count(*), sum(id) FROM t").await, "601 180901");
    assert_eq!(session.text("SELECT DISTINCT k FROM t ORDER BY k").await, "(empty)\n..\na/é\nNULL");
    assert!(server.keys(&format!("{root}/t")).await.contains(&"data/t/_SUCCESS".to_owned()));

    // The first is large enough to be sent in parts.
    for (name, text) in [("x.csv", "repeat(s, 800)"), ("x.parquet", "s")] {
        let copy = format!("COPY (SELECT id, {text} AS s FROM big) TO '{root}/{name}'");
        assert_eq!(session.number(&copy).await, 600);
        assert!(session.error(&copy).await.contains("already exists"));
        assert_eq!(session.text(&format!("SELECT sum(id) FROM '{root}/{name}'")).await, "179700");
    }
    session.rows(&format!("COPY (SELECT 7 AS id) TO '{root}/x.csv' OPTIONS (overwrite true)")).await;
    assert_eq!(session.text(&format!("SELECT id FROM '{root}/x.csv'")).await, "7");
    session.rows("DROP TABLE t").await;
    let is_left = |key: &String| key.starts_with("data/t/") || key.contains("_collet");
    let is_tidy = async || (!server.keys(root).await.iter().any(is_left)).then_some(());
    eventually("no leftovers", is_tidy).await;
}

#[tokio::test]
async fn tables_and_files_are_written_to_s3() {
    let mut sandbox = Sandbox::new().await;
    let (minio, _proxy) = Server::minio(&sandbox).await;
    minio.upload(&sandbox.data(), "s3://lake/data").await;
    sandbox.export(minio.variables.clone());
    let server = sandbox.start("serve", &["--data", "s3://lake/data", "--allow", &minio.endpoint]).await;
    let mut session = server.session().await;
    check_statements(&mut session, &minio, "s3://lake/data").await;
    assert!(session.error("COPY dim TO 's3://lake/data2/dim'").await.contains("--allow"));

    let options = format!(
        "'aws.access_key_id' '{S3_USER}', 'aws.secret_access_key' '{S3_PASSWORD}', 'aws.endpoint' '{}'",
        minio.endpoint
    );
    let copy = format!("COPY dim TO 's3://lake/data/own' OPTIONS ({options})");
    let plan = session.text(&format!("EXPLAIN ANALYZE {copy}")).await;
    assert_eq!(session.number(&copy).await, 5);
    let recorded = session.text("SELECT sql, requests > 0 FROM system.queries WHERE sql LIKE 'COPY dim%own%'").await;
    assert_eq!(recorded, "COPY dim TO 's3://lake/data/own' OPTIONS (***) true");
    let shown = plan + &session.text("SELECT * FROM system.queries JOIN system.stages USING (query_id)").await;
    assert!(!shown.contains(S3_PASSWORD), "{shown}");
}

#[tokio::test]
async fn tables_and_files_are_written_to_azure() {
    let mut sandbox = Sandbox::new().await;
    let azurite = Server::azurite(&sandbox).await;
    azurite.upload(&sandbox.data(), "az://lake/data").await;
    sandbox.export(azurite.variables.clone());
    let server = sandbox.start("serve", &["--data", "az://lake/data"]).await;
    check_statements(&mut server.session().await, &azurite, "az://lake/data").await;
}
