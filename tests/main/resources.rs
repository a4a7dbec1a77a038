//! What queries hold while they run, and that they give it all back however they end.

use std::time::Duration;

use futures::StreamExt;
use futures::future::join_all;

use crate::harness::fixtures::Table;
use crate::harness::{Batches, Cluster, Sandbox, Session, Trace, drain, eventually, in_time};

const ROWS: i64 = 20_000;
const TASKS: u64 = 200;
const MANY: Table = Table { name: "many", files: 1, groups_per_file: 200, sql: "SELECT value AS id FROM range(20000)" };

/// Gives a megabyte for each row group, so its result is far more than a connection buffers.
const WIDE: &str = "SELECT id, repeat('x', 10000 + id % 2) FROM many";

/// A cluster where one shuffle node keeps everything in memory and the other spills everything.
struct Rig {
    cluster: Cluster,
    observer: Session,
    sandbox: Sandbox,
}

impl Rig {
    async fn new() -> Self {
        let sandbox = Sandbox::new().await;
        MANY.write(&sandbox.data()).await;
        let cluster = Cluster::start(&sandbox, ["1GiB", "0"]).await;
        Self { observer: cluster.coordinator.session().await, cluster, sandbox }
    }

    /// Starts `sql` and stops reading, until it holds both shuffle memory and spill files. Also gives its filter.
    async fn stall(&mut self, sql: &str) -> (Batches, String) {
        let mut session = self.cluster.coordinator.session().await;
        session.set(&["task_bytes = 1"]).await;
        let mut batches = session.stream(sql).await;
        let first = in_time(sql, batches.next()).await;
        let held = "sum(memory_bytes) > 0 AND sum(spill_bytes) > 0 AND sum(spill_files) > 0";
        self.observer.until(&format!("SELECT {held} FROM system.nodes WHERE role = 'shuffle'")).await;
        eventually("a spill file", async || self.sandbox.spill_files().into_iter().find(|&bytes| bytes > 0)).await;
        (futures::stream::iter(first).chain(batches).boxed(), Trace::filter_for(&mut self.observer, sql).await)
    }

    async fn assert_released(&mut self, filter: &str, state: &str) {
        self.observer.until(&format!("SELECT state = '{state}' FROM system.queries WHERE {filter}")).await;
        let held = "sum(memory_bytes + spill_bytes + spill_files)";
        self.observer.until(&format!("SELECT {held} = 0 FROM system.nodes WHERE role = 'shuffle'")).await;
        eventually("no spill files", async || self.sandbox.spill_files().is_empty().then_some(())).await;
    }
}

#[tokio::test]
async fn a_slow_client_holds_back_its_query_and_the_end_frees_everything() {
    let mut rig = Rig::new().await;
    let (batches, filter) = rig.stall(WIDE).await;

    let launched = format!("SELECT count(*) FROM system.tasks WHERE {filter} AND state <> 'pending'");
    let launched = eventually("the query to stop launching tasks", async || {
        let before = rig.observer.number(&launched).await;
        tokio::time::sleep(Duration::from_secs(1)).await;
        (rig.observer.number(&launched).await == before).then_some(before)
    });
    let launched = launched.await;
    assert!(launched < TASKS / 2, "{launched} of {TASKS} tasks ran ahead of the client");

    assert!(drain(batches).await.unwrap().into_iter().eq(0..ROWS), "rows were lost, repeated or reordered");
    rig.assert_released(&filter, "finished").await;
}

#[tokio::test]
async fn dropping_the_result_cancels_the_query_and_frees_everything() {
    let mut rig = Rig::new().await;
    // The subquery leaves the output of an earlier stage to be freed too.
    let earlier = "SELECT id, max(s) AS s FROM big GROUP BY id";
    let sql = format!("{WIDE} LEFT JOIN ({earlier}) b USING (id) WHERE s IS DISTINCT FROM 'x'");
    let (batches, filter) = rig.stall(&sql).await;
    drop(batches);
    rig.assert_released(&filter, "cancelled").await;
}

#[tokio::test]
async fn a_failure_frees_everything() {
    let mut rig = Rig::new().await;
    let (batches, filter) = rig.stall(&format!("{WIDE} WHERE 1 / (id - 12000) < 5")).await;
    let error = drain(batches).await.unwrap_err().to_string();
    assert!(error.contains("Divide by zero"), "{error}");
    rig.assert_released(&filter, "failed").await;
    rig.observer.check(&format!("SELECT error LIKE '%Divide by zero%' FROM system.queries WHERE {filter}")).await;
}

#[tokio::test]
async fn a_file_replaced_in_mid_query_is_not_mixed_with_the_old_one() {
    let mut rig = Rig::new().await;
    let (batches, filter) = rig.stall(WIDE).await;
    // The same size and layout, so that the old footer would read it without complaint.
    Table { sql: "SELECT value + 20000 AS id FROM range(20000)", ..MANY }.write(&rig.sandbox.data()).await;

    let Err(error) = drain(batches).await else { panic!("the query read past the change") };
    assert!(error.to_string().contains("part-0.parquet"), "{error}");
    rig.assert_released(&filter, "failed").await;
    assert_eq!(rig.observer.number("SELECT min(id + id % 2) FROM many").await, 20_000);
}

#[tokio::test]
async fn cancelling_stops_a_task_that_would_never_end() {
    let sandbox = Sandbox::new().await;
    let server = sandbox.serve().await;
    let (mut session, mut observer) = (server.session().await, server.session().await);
    let endless = "SELECT sum(a.v + b.v + c.v + d.v + e.v) FROM big a, big b, big c, big d, big e";
    let filter = tokio::select! {
        _ = session.run(endless) => panic!("the query ended"),
        filter = async {
            let filter = Trace::filter_for(&mut observer, endless).await;
            observer.until(&format!("SELECT bool_or(state = 'running') FROM system.tasks WHERE {filter}")).await;
            filter
        } => filter,
    };
    observer.until(&format!("SELECT state = 'cancelled' FROM system.queries WHERE {filter}")).await;
    observer.until("SELECT sum(running_tasks) = 0 AND sum(memory_bytes) = 0 FROM system.nodes").await;
}

#[tokio::test]
async fn a_join_larger_than_memory_finishes_and_spares_the_executor() {
    let sandbox = Sandbox::new().await;
    MANY.write(&sandbox.data()).await;
    let coordinator = sandbox.coordinator().await;
    let _shuffle = sandbox.shuffle(&coordinator.url(), "256MiB").await;
    let mut executor = sandbox.start("executor", &["--coordinator", &coordinator.url(), "--memory", "16MiB"]).await;
    let mut session = coordinator.session().await;
    session.set(&["join_strategy = 'broadcast'"]).await;

    let side = "(SELECT id, repeat('x', 2000 + id % 2) AS text FROM many WHERE id < 15000)";
    let hash = format!("SELECT count(*) FROM {side} a JOIN {side} b ON a.id = b.id AND a.text >= b.text");
    let nested_loop = format!("SELECT count(a.text) FROM {side} a LEFT JOIN small s ON a.text < s.name AND s.k = 0");
    for sql in [hash, nested_loop] {
        assert_eq!(session.number(&sql).await, 15_000, "{sql}");
    }
    assert!(executor.is_running());
    assert_eq!(session.number("SELECT sum(w) FROM small").await, 360);
}

#[tokio::test]
async fn concurrent_queries_keep_their_own_rows_and_settings() {
    let rig = &Rig::new().await;
    let clients = (0..8).map(async |client| {
        let mut datafusion = Session::datafusion(&rig.sandbox).await;
        let mut session = rig.cluster.coordinator.session().await;
        let strategy = ["broadcast", "partitioned"][client % 2];
        session.set(&["task_bytes = 1", &format!("join_strategy = '{strategy}'")]).await;
        let sql = format!(
            "SELECT b.g, sum(b.v + m.x) FROM big b JOIN mid m ON b.k = m.k + {client} GROUP BY b.g ORDER BY b.g"
        );
        let trace = Trace::of(&mut session, &sql).await;
        assert_eq!(trace.text, datafusion.text(&sql).await);
        assert_eq!(trace.joins(), [strategy]);
    });
    join_all(clients).await;
}

#[tokio::test]
async fn a_stalled_query_does_not_hold_up_another() {
    let mut rig = Rig::new().await;
    let (_batches, filter) = rig.stall(WIDE).await;
    assert_eq!(rig.observer.number("SELECT sum(w) FROM small").await, 360);
    rig.observer.check(&format!("SELECT state = 'running' FROM system.queries WHERE {filter}")).await;
}

#[tokio::test]
async fn a_short_query_takes_turns_with_a_long_one_on_a_single_slot() {
    let sandbox = Sandbox::new().await;
    MANY.write(&sandbox.data()).await;
    let server = sandbox.start("serve", &["--data", "data", "--slots", "1"]).await;
    let (mut session, mut observer) = (server.session().await, server.session().await);
    session.set(&["task_bytes = 1"]).await;
    let long = "SELECT count(*) FROM many m JOIN big b ON m.id < b.v * 20";
    // Looking at a system table is itself the short query.
    let glimpse = async {
        let filter = Trace::filter_for(&mut observer, long).await;
        let midway = format!("count(*) BETWEEN 10 AND {}", TASKS - 10);
        observer.until(&format!("SELECT {midway} FROM system.tasks WHERE {filter}")).await;
    };
    tokio::select! {
        _ = session.rows(long) => panic!("no other query ran while the long one had tasks left"),
        () = glimpse => {}
    }
}

#[tokio::test]
async fn a_query_that_outlasts_its_timeout_is_stopped() {
    let sandbox = Sandbox::new().await;
    let server = sandbox.serve().await;
    let mut session = server.session().await;
    session.set(&["timeout = '300ms'"]).await;
    let error = session.error("SELECT sum(value % 7) FROM range(1000000000000)").await;
    assert!(error.contains("collet.timeout, which is 300ms"), "{error}");
    session.set(&["timeout = 0"]).await;
    session.until("SELECT sum(running_tasks) = 0 FROM system.nodes").await;
}
