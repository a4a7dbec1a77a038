//! Lost output whose repeat may differ. Each query here gives a wrong answer if old and new rows are mixed.

use anyhow::Result;
use futures::{StreamExt, stream};

use super::rig::{ROWS, Rig};
use crate::harness::fixtures::Table;
use crate::harness::{Trace, drain, in_time};

pub struct Case {
    pub body: &'static str,
    /// What its `n` adds up to.
    pub answer: i64,
    /// Shows in the plan if the query runs in the way that makes it a test.
    pub plan: &'static str,
    /// Whether a recomputed task is sure to give other rows.
    pub differs: bool,
}

pub const SETTINGS: &[&str] = &["join_strategy = 'partitioned'"];

pub const CASES: [Case; 6] = [
    // A repeat puts rows in other buckets, some of which have been counted.
    Case {
        body: "SELECT count(*) AS n FROM many GROUP BY floor(random() * 100)",
        answer: ROWS,
        plan: "Aggregate final",
        differs: true,
    },
    // The same under a second shuffle, where some rows would be counted twice and some not at all.
    Case {
        body: "SELECT 1 AS n FROM (SELECT DISTINCT id FROM (SELECT DISTINCT id, random() AS r FROM many) WHERE r < 2)",
        answer: ROWS,
        plan: "Aggregate final",
        differs: true,
    },
    // The scan was stopped when its first tasks had enough rows, which their repeats may not have.
    Case {
        body: "SELECT 1 AS n FROM (SELECT id FROM many WHERE random() < 0.5 LIMIT 1000) a JOIN many USING (id)",
        answer: 1000,
        plan: "early_limit",
        differs: true,
    },
    // The scan of `many` kept only the keys of the first attempts.
    Case {
        body: "SELECT 1 AS n FROM (SELECT CAST(floor(random() * 4000) AS BIGINT) AS id FROM mid) a JOIN many USING (id)",
        answer: 120,
        plan: "key_filter",
        differs: true,
    },
    // Old and new tasks must see one value of a scalar subquery.
    Case {
        body: "SELECT 1 AS n FROM (SELECT DISTINCT id % 50 + (SELECT sum(random()) FROM mid) FROM many)",
        answer: 50,
        plan: "subquery 0",
        differs: false,
    },
    // A finished subquery shares the lost stage, and a sum of floats depends on the order of its terms.
    Case {
        body: "WITH sums AS (SELECT sum(sqrt(id)) AS total FROM many GROUP BY id % 100)
               SELECT 1 AS n FROM sums WHERE total = (SELECT max(total) FROM sums)",
        answer: 1,
        plan: "shared_subplan",
        differs: false,
    },
];

#[tokio::test]
async fn a_query_starts_over_rather_than_mix_two_repeats() {
    let mut rig = Rig::new().await;
    for Case { body, answer, plan, differs } in CASES {
        let held = rig.hold(body, SETTINGS).await;
        let filter = held.filter.clone();
        let planned = rig.observer.text(&format!("SELECT plan FROM system.stages WHERE {filter}")).await;
        assert!(planned.contains(plan), "{body}\n{planned}");
        rig.shuffles.remove(0).kill();
        assert_eq!(held.open().await, answer, "{body}");
        match differs {
            true => assert_eq!(rig.restarts(&filter).await, 1, "{body}"),
            false => assert!(rig.attempts(&filter, "cause = 'recompute'").await > 0, "{body}"),
        }
        rig.add_shuffle(&[], &[]).await;
    }
    rig.assert_nothing_leaked().await;
}

/// Reads the first batch of `sql`, kills a shuffle node, and reads the rest. Also gives the query's filter.
async fn lose_node_in_mid_result(rig: &mut Rig, sql: &str, replicas: u8) -> (Result<Vec<i64>>, String) {
    let mut batches = rig.session(&[&format!("shuffle_replicas = {replicas}")]).await.stream(sql).await;
    let first = in_time(sql, batches.next()).await;
    let filter = Trace::filter_for(&mut rig.observer, sql).await;
    // By then each node has output that waits for the client.
    let waiting =
        format!("SELECT count(*) >= 4 FROM system.tasks WHERE {filter} AND state = 'finished' AND bytes > 1e6");
    rig.observer.until(&waiting).await;
    rig.shuffles.remove(0).kill();
    let rows = drain(stream::iter(first).chain(batches).boxed()).await;
    rig.add_shuffle(&[], &[]).await;
    (rows, filter)
}

#[tokio::test]
async fn once_rows_have_reached_the_client_a_query_goes_on_only_with_the_same_rows() {
    let mut rig = Rig::new().await;
    let sql = "SELECT value AS id FROM range(4000)";
    Table { name: "many", files: 1, groups_per_file: 16, sql }.write(&rig.sandbox.data()).await;
    // Each task's rows are more than a connection buffers.
    let padding = "repeat('x', 20000 + min(id) % 2)";

    let steady = format!("SELECT id, {padding} FROM many GROUP BY id");
    let (ids, filter) = lose_node_in_mid_result(&mut rig, &steady, 1).await;
    let mut ids = ids.unwrap();
    ids.sort();
    assert!(ids.into_iter().eq(0..ROWS), "rows were lost or repeated");
    assert!(rig.attempts(&filter, "cause = 'recompute'").await > 0);

    let random = format!("SELECT count(*), {padding} FROM many GROUP BY random()");
    let (counts, filter) = lose_node_in_mid_result(&mut rig, &random, 2).await;
    assert_eq!(counts.unwrap().iter().sum::<i64>(), ROWS);
    assert_eq!(rig.attempts(&filter, "cause = 'recompute'").await, 0);

    let (counts, filter) = lose_node_in_mid_result(&mut rig, &random, 1).await;
    let error = counts.map(|counts| counts.len()).unwrap_err().to_string();
    assert!(error.contains("run the query again"), "{error}");
    rig.observer.check(&format!("SELECT state = 'failed' FROM system.queries WHERE {filter}")).await;
    rig.assert_nothing_leaked().await;
}
