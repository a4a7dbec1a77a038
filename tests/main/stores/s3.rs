//! S3, against MinIO: answers, the number of requests, the data cache, faults and the benchmark.

use std::time::Duration;

use collet_storage::{Access, Config, Environment, ReadRequest, Storage, TableDefinition, encode_splits};
use collet_tpch::proxy::{Conditions, Proxy};
use futures::TryStreamExt;

use super::servers::{S3_PASSWORD, S3_USER, Server};
use super::{assert_says, latest_cost};
use crate::harness::{Cluster, Sandbox, Session};

const JOIN: &str = "SELECT region, count(*), sum(v), max(s) FROM big JOIN dim USING (g) GROUP BY 1 ORDER BY 1";

/// A sandbox whose fixtures are in `s3://lake/data` too.
async fn lake() -> (Sandbox, Server, Proxy) {
    let mut sandbox = Sandbox::new().await;
    let (minio, proxy) = Server::minio(&sandbox).await;
    minio.upload(&sandbox.data(), "s3://lake/data").await;
    sandbox.export(minio.variables.clone());
    (sandbox, minio, proxy)
}

#[tokio::test]
async fn a_cluster_reads_each_footer_once_and_then_caches_the_data() {
    let (sandbox, _minio, proxy) = lake().await;
    let expected = Session::datafusion(&sandbox).await.text(JOIN).await;
    let coordinator = sandbox.start("coordinator", &["--data", "s3://lake/data"]).await;
    let url = coordinator.url();
    let workers = vec![sandbox.shuffle(&url, "64MiB").await, sandbox.executor(&url).await];
    let cluster = Cluster { coordinator, workers };
    let mut session = cluster.coordinator.session().await;
    session.until("SELECT count(*) = 2 FROM system.nodes").await;

    // Two listings, then four footers, then seven row groups, whose chunks are near enough to share a request.
    for (prelude, requests, cache_hits) in [(None, 13, 0), (None, 2, 20), (Some("drop cache;"), 13, 0)] {
        if let Some(prelude) = prelude {
            session.until("SELECT max(cache_bytes) > 0 FROM system.nodes").await;
            session.rows(prelude).await;
        }
        proxy.change(Conditions::IDEAL);
        assert_eq!(session.text(JOIN).await, expected);
        let (cost, seen) = (latest_cost(&mut session).await, proxy.change(Conditions::IDEAL).requests);
        // A busy machine can cause a hedge, which may be withdrawn before it is sent.
        assert_eq!((cost.requests - cost.hedges, cost.retries, cost.cache_hits), (requests, 0, cache_hits), "{cost:?}");
        assert!((requests..=cost.requests).contains(&seen) && cost.bytes > 0, "{seen} {cost:?}");
    }
    assert_says(&session.text(&format!("EXPLAIN ANALYZE {JOIN}")).await, "cache hits 20");

    session.rows("DROP CACHE").await;
    session.set(&["max_scan_bytes = 1000"]).await;
    assert_says(&session.error(JOIN).await, "collet.max_scan_bytes is 1000 B");
    let cost = latest_cost(&mut session).await;
    assert_eq!(cost.requests - cost.hedges, 6, "only listings and footers are read");
    assert_eq!(session.number("SELECT count(g) FROM dim").await, 5);
}

#[tokio::test]
async fn every_query_sees_the_bucket_as_it_is_then() {
    let (sandbox, minio, _) = lake().await;
    let server = sandbox.start("serve", &["--allow", "s3://lake/t"]).await;
    let mut session = server.session().await;
    let sum = "SELECT sum(k), max(y) FROM 's3://lake/t'";
    minio.put("s3://lake/t/y=a b/m=1/1.csv", "k\n1\n").await;
    minio.put("s3://lake/t/_temporary/2.csv", "k\n100\n").await;
    minio.put("s3://lake/t2/y=z/m=1/3.csv", "k\n100\n").await;
    assert_eq!(session.text(sum).await, "1 a b");
    minio.put("s3://lake/t/y=a b/m=1/1.csv", "k\n2\n").await;
    minio.put("s3://lake/t/y=é%25+/m=1/1.csv", "k\n5\n").await;
    assert_eq!(session.text(sum).await, "7 é%+");
    assert_eq!(session.text(sum).await, "7 é%+");
    let cost = latest_cost(&mut session).await;
    assert_eq!((cost.requests - cost.hedges, cost.cache_hits), (1, 2), "one listing serves any depth");
    assert_eq!(session.text("SELECT k FROM 's3a://lake/t/y=a*/*/*.csv'").await, "2");
    assert_eq!(session.text("SELECT k FROM 's3://lake/t/y=a b/m=1/1.csv'").await, "2");
    assert_says(&session.error("SELECT * FROM 's3://lake/t/none'").await, "s3://lake/t/none does not exist");

    let wrong = "OPTIONS ('aws.access_key_id' 'hush-user', 'aws.secret_access_key' 'hush-wrong')";
    let refused = session.error(&format!("CREATE EXTERNAL TABLE t STORED AS CSV LOCATION 's3://lake/t' {wrong}")).await;
    assert_says(&refused, "SignatureDoesNotMatch");

    let variables = minio.variables.iter().map(|(name, value)| (name.to_string(), value.clone())).collect();
    let environment = Environment { variables, instance_credentials: false };
    let storage = Storage::with_config(Access::Anywhere, Config { environment, ..Config::default() }).unwrap();
    let file = "s3://lake/t/y=a b/m=1/1.csv";
    let table = storage.open(&TableDefinition::from_path(file).unwrap()).await.unwrap();
    let splits = encode_splits(&table.splits(&[0], None).unwrap());
    let request = ReadRequest { layout: table.layout(), splits, columns: vec![0] };
    let error = async || {
        storage
            .read(request.clone(), Default::default())
            .unwrap()
            .try_collect::<Vec<_>>()
            .await
            .err()
            .unwrap()
            .to_string()
    };
    minio.put(file, "k\n3\n").await;
    assert_says(&error().await, "1.csv: the file changed after the query began");
    minio.delete(file).await;
    assert_says(&error().await, "1.csv: the file was deleted after the query began");
}

/// Creates, adds to, replaces and drops a table in the bucket that is the server's `--data`, at `url`.
async fn assert_writes_work(session: &mut Session, url: &str) {
    session.rows("CREATE TABLE made PARTITIONED BY (g) AS SELECT id, g FROM big WHERE g < 2 AND id < 300").await;
    session.rows("INSERT INTO made SELECT id, g FROM big WHERE g < 2 AND id >= 300").await;
    let totals = |table: &str| format!("SELECT count(*), sum(id), sum(g) FROM {table}");
    assert_eq!(session.text(&totals("made")).await, session.text(&totals("big WHERE g < 2")).await);
    session.rows("CREATE OR REPLACE TABLE made AS SELECT 7 id, 1 g").await;
    session.rows(&format!("COPY made TO '{url}/made.csv'")).await;
    assert_eq!(session.text(&totals(&format!("'{url}/made.csv'"))).await, "1 7 1");
    assert_says(&session.error(&format!("COPY made TO '{url}/made.csv'")).await, "made.csv");
    session.rows("DROP TABLE made").await;
    session.error(&totals(&format!("'{url}/made'"))).await;
}

#[tokio::test]
async fn stalls_throttling_and_broken_connections_change_no_answer() {
    let (sandbox, minio, proxy) = lake().await;
    let expected = Session::datafusion(&sandbox).await.text(JOIN).await;
    let flags = ["--data", "s3://lake/data", "--allow", &minio.endpoint, "--cache-size", "0"];
    let server = sandbox.start("serve", &flags).await;
    let mut session = server.session().await;
    // Nothing but a hedge can outlast such a stall in time.
    let stall_time = Duration::from_secs(600);
    proxy.change(Conditions { stalls: 0.08, stall_time, errors: 0.15, breaks: 0.15, ..Conditions::IDEAL });
    let (mut retries, mut hedges) = (0, 0);
    for _ in 0..8 {
        assert_eq!(session.text(JOIN).await, expected);
        let cost = latest_cost(&mut session).await;
        (retries, hedges) = (retries + cost.retries, hedges + cost.hedges);
        assert_eq!(cost.cache_hits, 0);
    }
    let fired = proxy.change(Conditions::IDEAL);
    assert!([fired.stalls, fired.errors, fired.breaks, retries, hedges].iter().all(|&count| count > 0), "{fired:?}");

    proxy.change(Conditions { errors: 0.1, breaks: 0.05, ..Conditions::IDEAL });
    assert_writes_work(&mut session, "s3://lake/data").await;
    assert!(proxy.change(Conditions::IDEAL).errors > 0);

    let create = format!(
        "CREATE EXTERNAL TABLE hasty STORED AS PARQUET LOCATION 's3://lake/data/big' OPTIONS ('store.retry_seconds' 0,
         'aws.endpoint' '{}', 'aws.access_key_id' '{S3_USER}', 'aws.secret_access_key' '{S3_PASSWORD}')",
        minio.endpoint
    );
    session.rows(&create).await;
    // A task that gives up on its store is run again. Its query fails only if the store stays away.
    let (mut repeats, sum) = (0, "SELECT sum(id) FROM hasty");
    proxy.change(Conditions { errors: 0.1, ..Conditions::IDEAL });
    while repeats == 0 {
        match session.run(sum).await {
            Ok(answer) => assert_eq!(answer.rows, [["179700"]]),
            Err(error) => assert_says(&format!("{error:#}"), "the store is unavailable"),
        }
        repeats = session.number("SELECT count(*) FROM system.tasks WHERE cause = 'retry'").await;
        assert!(session.number("SELECT count(*) FROM system.queries").await < 200, "no task was repeated");
    }
    proxy.change(Conditions { errors: 1.0, ..Conditions::IDEAL });
    assert_says(
        &session.error(sum).await,
        "s3://lake/data/big: the store is unavailable, and retrying did not help: 503",
    );
}

#[tokio::test]
async fn the_benchmark_generates_into_a_bucket_and_finishes_what_is_missing() {
    let (sandbox, minio, _) = lake().await;
    let generate = async |scale| sandbox.run(&["tpch", "generate", "--scale", scale, "--out", "s3://lake/tpch"]).await;
    generate("0.01").await.success();
    generate("0.1").await.assert_error(&["it holds TPC-H at scale factor 0.01"]);
    minio.delete("s3://lake/tpch/nation/part-0001.parquet").await;
    let report =
        sandbox.run(&["tpch", "--data", "s3://lake/tpch", "--only", "5,11", "--format", "json"]).await.success();
    let report: serde_json::Value = serde_json::from_str(&report).unwrap();
    assert_eq!(report["queries"][0]["rows"], 5, "{report}");
}
