//! Queries that need more memory than the executor has, and still finish.
//!
//! Everything is scaled down together: the budget, the tables, and DataFusion's batches and sort reserve.

use super::{Rig, assert_shows};
use crate::harness::Trace;
use crate::harness::fixtures::Table;

/// Each has 12 MB of text, nearly all of it under one key that the other table lacks. The other keys partly match.
const LEFTS: Table = Table {
    name: "lefts",
    files: 1,
    groups_per_file: 30,
    sql: "SELECT value AS id, CASE WHEN value % 50 > 1 THEN 1000 WHEN value % 50 = 1 THEN value % 700 END AS k,
                 concat(value * 7919 % 1500, repeat('l', 8000)) AS text
          FROM range(1500)",
};
const RIGHTS: Table = Table {
    name: "rights",
    files: 1,
    groups_per_file: 30,
    sql: "SELECT value AS id, CASE WHEN value % 50 > 1 THEN 2000 WHEN value % 50 = 1 THEN 301 + value / 100 * 50 END AS k,
                 concat(value * 6151 % 1500, repeat('r', 8000)) AS text
          FROM range(1500)",
};

async fn rig(tables: &[Table<'_>], settings: &[&str]) -> Rig {
    let mut rig = Rig::with_executor(tables, settings, &["--slots", "1", "--memory", "8MiB"]).await;
    rig.collet.rows("SET datafusion.execution.batch_size = 32").await;
    rig.collet.rows("SET datafusion.execution.sort_spill_reservation_bytes = 1048576").await;
    rig
}

async fn assert_spilled(rig: &mut Rig, trace: &Trace, operator: &str) {
    let spilled = rig.stages(trace, "sum(spill_bytes)", &format!("plan LIKE '%{operator}%'")).await;
    assert!(spilled > 0, "{operator} did not spill\n{}", trace.plan);
    assert_freed(rig).await;
}

async fn assert_freed(rig: &mut Rig) {
    rig.collet.until("SELECT sum(memory_bytes + spill_files) = 0 FROM system.nodes WHERE role = 'executor'").await;
    assert!(rig.processes.iter_mut().all(|process| process.is_running()), "a process exited");
}

/// The query must have failed twice, and then finished with a join that spills.
async fn assert_descends(rig: &mut Rig, sql: &str) -> Trace {
    let trace = rig.compare(sql).await;
    for step in ["planned with smaller broadcasts and buckets", "planned with joins that spill", ", spilling"] {
        assert_shows(&trace.plan, step);
    }
    assert_eq!(rig.stages(&trace, "count(*)", "state = 'failed'").await, 2, "{sql}\n{}", trace.plan);
    assert_eq!(rig.tasks(&trace, "max(attempt)", "state = 'failed'").await, 1, "a failed task is tried once alone");
    trace
}

#[tokio::test]
async fn an_aggregate_spills() {
    // One task, since smaller ones would each fit.
    let mut rig = rig(&[LEFTS], &["task_bytes = '1GiB'"]).await;
    let groups = "SELECT text, sum(id) AS total FROM lefts GROUP BY text";
    let trace = rig.compare(&format!("SELECT count(*), sum(total * ascii(text)) FROM ({groups})")).await;
    assert_spilled(&mut rig, &trace, "Aggregate").await;
}

#[tokio::test]
async fn a_sort_spills() {
    let mut rig = rig(&[LEFTS], &["task_bytes = '1GiB'"]).await;
    let trace = rig.compare("SELECT id FROM lefts ORDER BY text DESC").await;
    assert_spilled(&mut rig, &trace, "Sort").await;
}

#[tokio::test]
async fn a_join_of_two_sides_that_each_exceed_memory_is_partitioned_to_fit() {
    let mut rig = rig(&[LEFTS, RIGHTS], &[]).await;
    let trace =
        rig.compare("SELECT count(*), sum(l.id) FROM lefts l JOIN rights r ON l.id = r.id AND l.text < r.text").await;
    assert_eq!(trace.joins(), ["partitioned"], "{}", trace.plan);
    assert!(!trace.plan.contains("memory_fallback"), "{}", trace.plan);
    assert!(rig.stages(&trace, "min(bytes)", "exchange = 'hash'").await > 8 << 20, "{}", trace.plan);
}

/// Splitting the hot bucket would rescue some join types before they reached the last step.
async fn assert_each_descends(queries: &[String]) {
    let mut rig = rig(&[LEFTS, RIGHTS], &["disabled_rules = 'split_skew, key_filter'"]).await;
    for sql in queries {
        let trace = assert_descends(&mut rig, sql).await;
        assert!(rig.stages(&trace, "sum(spill_bytes)", "plan LIKE '%, spilling%'").await > 0, "{}", trace.plan);
    }
    assert_freed(&mut rig).await;
}

fn join(kind: &str, values: &str) -> String {
    format!("SELECT count(*), {values} FROM lefts l {kind} JOIN rights r ON l.k = r.k AND l.text < r.text")
}

#[tokio::test]
async fn inner_and_outer_joins_fall_back_to_spilling() {
    let values = "count(l.id), count(r.id), sum(l.id), sum(r.id), sum(l.id * r.id)";
    assert_each_descends(&["INNER", "LEFT", "RIGHT", "FULL"].map(|kind| join(kind, values))).await;
}

#[tokio::test]
async fn semi_and_anti_joins_fall_back_to_spilling() {
    assert_each_descends(&["LEFT SEMI", "RIGHT SEMI", "LEFT ANTI", "RIGHT ANTI"].map(|kind| join(kind, "sum(id)")))
        .await;
}

#[tokio::test]
async fn a_mark_join_falls_back_to_spilling() {
    let exists = "EXISTS (SELECT 1 FROM rights r WHERE l.k = r.k AND l.text < r.text)";
    assert_each_descends(&[format!("SELECT count(*), sum(id) FROM lefts l WHERE id % 7 = 0 OR {exists}")]).await;
}

#[tokio::test]
async fn a_join_without_keys_falls_back_to_spilling() {
    let mut rig = rig(&[LEFTS, RIGHTS], &[]).await;
    for kind in ["INNER", "FULL"] {
        let on = "l.id > r.id + 1400 AND l.text < r.text";
        let sql = format!("SELECT count(*), sum(l.id), sum(r.id) FROM lefts l {kind} JOIN rights r ON {on}");
        assert_descends(&mut rig, &sql).await;
    }
    assert_freed(&mut rig).await;
}

#[tokio::test]
async fn without_the_fallback_the_error_names_the_flag() {
    let mut rig = rig(&[LEFTS, RIGHTS], &["disabled_rules = 'split_skew, key_filter, memory_fallback'"]).await;
    assert_shows(&rig.collet.error(&join("FULL", "sum(l.id)")).await, "--memory");
    assert_freed(&mut rig).await;
}
