//! Which stages a query gets, as the system tables and EXPLAIN show them.

use crate::harness::fixtures::Table;
use crate::harness::{Cluster, Sandbox, Trace};

const PICKED: &str = "SELECT count(*) FROM facts f JOIN picks p ON f.k = p.a WHERE (p.a - p.b) % 1000 = 0";
const JOIN_AND_GROUP: &str = "SELECT b.g, sum(b.v) FROM big b JOIN small s ON b.k = s.k GROUP BY b.g";

/// Runs [`PICKED`] on data where its filter keeps `kept` of 1,000 rows. Also gives the size of the filtered file.
///
/// Both columns always hold each number below 1,000 once, so nothing in the footer depends on `kept`.
async fn run_picked(kept: usize, adaptive: bool) -> (Trace, u64) {
    let sandbox = Sandbox::new().await;
    let facts = "SELECT value % 1000 AS k FROM range(8000)";
    Table { name: "facts", files: 2, groups_per_file: 2, sql: facts }.write(&sandbox.data()).await;
    let picks = format!(
        "SELECT value AS a, CASE WHEN value < {kept} THEN value ELSE 999 + {kept} - value END AS b FROM range(1000)"
    );
    Table { name: "picks", files: 1, groups_per_file: 1, sql: &picks }.write(&sandbox.data()).await;

    let server = sandbox.serve().await;
    let mut session = server.session().await;
    // Ten keys take 80 bytes, and 990 take 7,920.
    session.set(&["task_bytes = 1", "broadcast_bytes = 2000", &format!("adaptive = {adaptive}")]).await;
    let trace = Trace::of(&mut session, PICKED).await;
    assert_eq!(trace.text, (kept * 8).to_string());
    (trace, sandbox.path("data/picks/part-0.parquet").metadata().unwrap().len())
}

#[tokio::test]
async fn later_stages_depend_on_what_an_earlier_stage_measured() {
    let (few, few_file_bytes) = run_picked(10, true).await;
    let (most, most_file_bytes) = run_picked(990, true).await;
    assert_eq!(few_file_bytes, most_file_bytes);
    assert_eq!(few.joins(), ["broadcast"], "{}", few.plan);
    assert_eq!(most.joins(), ["partitioned"], "{}", most.plan);
}

#[tokio::test]
async fn with_adaptive_off_measurements_change_nothing() {
    let (few, _) = run_picked(10, false).await;
    let (most, _) = run_picked(990, false).await;
    assert_eq!(few.joins().len(), 1, "{}", few.plan);
    assert_eq!(few.plan, most.plan);
}

#[tokio::test]
async fn a_broadcast_side_is_built_once_on_each_executor() {
    let sandbox = Sandbox::new().await;
    let cluster = Cluster::start(&sandbox, ["64MiB"; 2]).await;
    let mut session = cluster.coordinator.session().await;
    session.set(&["task_bytes = 1", "join_strategy = 'broadcast'"]).await;
    let Trace { filter, .. } = Trace::of(&mut session, JOIN_AND_GROUP).await;

    let stage =
        session.number(&format!("SELECT stage_id FROM system.stages WHERE {filter} AND tables_built > 0")).await;
    let probing = format!("WHERE {filter} AND stage_id = {stage}");
    let executors = session.number(&format!("SELECT count(DISTINCT node_id) FROM system.tasks {probing}")).await;
    let built = session.text(&format!("SELECT tasks, tables_built FROM system.stages {probing}")).await;
    assert_eq!(built, format!("6 {executors}"));
}

#[tokio::test]
async fn a_query_over_little_data_is_one_task() {
    let sandbox = Sandbox::new().await;
    let server = sandbox.serve().await;
    let mut session = server.session().await;
    let trace = Trace::of(&mut session, &format!("{JOIN_AND_GROUP} ORDER BY 2")).await;
    let stages = format!("SELECT exchange, tasks, rows FROM system.stages WHERE {}", trace.filter);
    assert_eq!(session.text(&stages).await, "result 1 5");
    assert_eq!(trace.joins(), ["local"]);
}

#[tokio::test]
async fn the_system_tables_agree_with_each_other() {
    let sandbox = Sandbox::new().await;
    let server = sandbox.serve().await;
    let mut session = server.session().await;
    session.set(&["task_bytes = 1"]).await;
    let Trace { filter, .. } = Trace::of(&mut session, "SELECT k, sum(v) FROM big GROUP BY k").await;

    let query = format!("SELECT stages, rows, error FROM system.queries WHERE {filter}");
    assert_eq!(session.text(&query).await, "2 50 NULL");
    let stages = format!("SELECT tasks, input_rows, rows, bytes FROM system.stages WHERE {filter} ORDER BY stage_id");
    let stages = session.text(&stages).await;
    assert!(stages.starts_with("6 600 "), "{stages}");
    let totals = "SELECT count(*), sum(input_rows), sum(rows), sum(bytes) FROM system.tasks";
    assert_eq!(session.text(&format!("{totals} WHERE {filter} GROUP BY stage_id ORDER BY stage_id")).await, stages);
}

#[tokio::test]
async fn explain_shows_the_stages_and_runs_none() {
    let sandbox = Sandbox::new().await;
    let server = sandbox.serve().await;
    let mut session = server.session().await;
    session.set(&["task_bytes = 1", "join_strategy = 'partitioned'"]).await;
    // Running this would divide by zero.
    let plan = session.text(&format!("EXPLAIN {JOIN_AND_GROUP}, 1 / (b.id - b.k * 0 - 431)")).await;

    assert!(plan.lines().filter(|line| line.starts_with("Stage ")).count() >= 4, "{plan}");
    assert!(plan.lines().any(|line| line.trim_start().starts_with("Join") && line.contains("partitioned")), "{plan}");
    assert!(plan.contains("big") && plan.contains("small"), "{plan}");
}

#[tokio::test]
async fn explain_analyze_adds_what_each_stage_did() {
    let sandbox = Sandbox::new().await;
    let cluster = Cluster::start(&sandbox, ["0"; 2]).await;
    let mut session = cluster.coordinator.session().await;
    session.set(&["task_bytes = 1"]).await;
    let plan = session.text("EXPLAIN ANALYZE SELECT id, max(s) FROM big GROUP BY id").await;

    let stages: Vec<_> = plan.split("Stage ").skip(1).collect();
    assert_eq!(stages.len(), 2, "{plan}");
    for fact in ["6 tasks", "600 rows", "B", "spill", "ms"] {
        assert!(stages[0].contains(fact), "no {fact:?} in the first stage of\n{plan}");
    }
}
