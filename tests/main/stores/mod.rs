//! Object stores: MinIO, Azurite, and a mock that stands in for a web server, GCS and a metadata service.
//!
//! Every store's endpoint and every metadata address is set to loopback, so that a broken guard can reach nothing else.

mod guards;
mod mock;
mod others;
mod s3;
pub mod servers;

use crate::harness::Session;

/// Part of every secret in these tests.
const HUSH: &str = "hush";

/// What the session's latest query on a table asked of its stores.
#[derive(Debug)]
struct Cost {
    requests: u64,
    bytes: u64,
    retries: u64,
    hedges: u64,
    cache_hits: u64,
}

async fn latest_cost(session: &mut Session) -> Cost {
    let sql = "SELECT requests, bytes_read, retries, hedges, cache_hits FROM system.queries
               WHERE sql NOT LIKE '%system.%' ORDER BY started_at DESC LIMIT 1";
    let row = session.rows(sql).await.remove(0);
    let [requests, bytes, retries, hedges, cache_hits] = std::array::from_fn(|place| row[place].parse().unwrap());
    Cost { requests, bytes, retries, hedges, cache_hits }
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

#[track_caller]
fn assert_says(message: &str, expected: &str) {
    assert!(message.contains(expected), "expected {expected:?} in {message:?}");
    assert!(!message.to_lowercase().contains(HUSH), "a secret shows in {message:?}");
}
