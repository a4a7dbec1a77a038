//! Writes on a cluster whose processes are killed, frozen or raced, while the write waits at a gate.

use std::fs::File;
use std::time::SystemTime;

use anyhow::Result;
use tokio::task::JoinHandle;

use super::{count, read_back, tree};
use crate::faults::rig::Rig;
use crate::harness::{Process, Trace, eventually};

/// Each `id` from 0 to 3999 once, and last the gate's -1. With so few values of `k`, the tasks that scan also write.
const ROWS: &str = "SELECT id, 1 AS k FROM many UNION ALL SELECT n, 0 FROM gate WHERE n < 0";
const ALL_ONCE: &str = "[(4001, 4001, 7997999)]";

struct HeldWrite {
    gate: Process,
    rows: JoinHandle<Result<String>>,
    filter: String,
}

/// Runs `sql` until a task is at the gate and the others have staged files below `folder`.
async fn hold(rig: &mut Rig, sql: &str, settings: &[&str], folder: &str) -> HeldWrite {
    rig.renew_gate().await;
    let mut session = rig.session(settings).await;
    // The coordinator now has the file's footer, and will not wait at the gate itself.
    session.rows(&format!("EXPLAIN {sql}")).await;
    let (mut gate, text) = (rig.shut_gate().await, sql.to_owned());
    let rows = tokio::spawn(async move { Ok(session.run(&text).await?.rows.concat().concat()) });
    gate.logged("a reader is waiting").await;
    eventually("staged files", async || (count(rig.sandbox.path(folder), ".tmp") > 0).then_some(())).await;
    HeldWrite { gate, rows, filter: Trace::filter_for(&mut rig.observer, sql).await }
}

async fn totals(rig: &Rig, glob: &str) -> String {
    let sql = format!("SELECT count(*), count(DISTINCT id), sum(id)::BIGINT FROM '{glob}'");
    read_back(&rig.sandbox, &[&sql]).await.concat()
}

async fn until_tidy(rig: &Rig, folder: &str) {
    let is_left = |path: &String| path.contains(".tmp") || path.ends_with(".lease") || path.contains("_collet_tmp");
    eventually("no leftovers", async || (!tree(rig.sandbox.path(folder)).iter().any(is_left)).then_some(())).await;
}

#[tokio::test]
async fn the_files_of_a_killed_executor_are_not_committed() {
    let mut rig = Rig::without_workers("127.0.0.1").await;
    rig.add_shuffle(&[], &[]).await;
    // With so little memory, one task has written files of its own by the time it is at the gate.
    for _ in 0..2 {
        rig.add_executor(&[], &["--memory", "1MiB"]).await;
    }
    let sql = format!("COPY (SELECT id, id % 3 AS k FROM ({ROWS})) TO 'data/out' PARTITIONED BY (k)");
    let held = hold(&mut rig, &sql, &["task_bytes = 0"], "data/out").await;
    let tasks = format!("system.tasks JOIN system.nodes USING (node_id) WHERE {}", held.filter);
    let address = rig.observer.text(&format!("SELECT address FROM {tasks}")).await;
    let victim = rig.executors.iter().position(|executor| executor.address == address).unwrap();
    rig.executors.remove(victim).kill();
    held.gate.kill();
    assert_eq!(held.rows.await.unwrap().unwrap(), "4001");
    assert_eq!(rig.attempts(&held.filter, "cause = 'retry' AND state = 'finished'").await, 1);
    assert_eq!(totals(&rig, "data/out/**/*.parquet").await, ALL_ONCE);
    until_tidy(&rig, "data").await;
}

#[tokio::test]
async fn speculative_copies_add_no_rows_even_if_they_outlive_the_write() {
    let mut rig = Rig::new().await;
    for (target, glob) in [("'data/out' PARTITIONED BY (k)", "data/out/**/*.parquet"), ("'data/x.csv'", "data/*.csv")] {
        let sql = format!("COPY ({ROWS}) TO {target}");
        let held = hold(&mut rig, &sql, &["speculation = always", "max_slots = 0"], "data").await;
        let of_gate = format!("task_id = (SELECT max(task_id) FROM system.tasks WHERE {})", held.filter);
        let rivals = format!("SELECT count(*) = 2 FROM system.tasks WHERE {} AND {of_gate}", held.filter);
        rig.observer.until(&rivals).await;
        rig.executors[0].freeze().await;
        held.gate.kill();
        assert_eq!(held.rows.await.unwrap().unwrap(), "4001");
        rig.executors[0].signal("CONT");
        assert!(rig.attempts(&held.filter, "cause = 'copy'").await > 0);
        assert_eq!(totals(&rig, glob).await, ALL_ONCE);
        rig.assert_nothing_leaked().await;
        until_tidy(&rig, "data").await;
    }
}

#[tokio::test]
async fn a_cancelled_write_leaves_nothing() {
    let mut rig = Rig::new().await;
    let before = tree(rig.sandbox.data());
    let held = hold(&mut rig, &format!("CREATE TABLE t AS {ROWS}"), &[], "data/t").await;
    held.rows.abort();
    rig.observer.until(&format!("SELECT state = 'cancelled' FROM system.queries WHERE {}", held.filter)).await;
    held.gate.kill();
    eventually("the folder to be as it was", async || (tree(rig.sandbox.data()) == before).then_some(())).await;
    assert!(rig.observer.error("SELECT * FROM t").await.contains("not found"));
}

#[tokio::test]
async fn killing_the_coordinator_leaves_each_table_as_it_was() {
    let mut rig = Rig::new().await;
    rig.observer.rows("CREATE TABLE t PARTITIONED BY (k) AS SELECT 7::BIGINT AS id, 1::BIGINT AS k").await;
    for (sql, folder) in
        [(format!("INSERT OVERWRITE t {ROWS}"), "data/t"), (format!("CREATE TABLE u AS {ROWS}"), "data/u")]
    {
        let held = hold(&mut rig, &sql, &[], folder).await;
        rig.take_coordinator().kill();
        held.gate.kill();
        assert!(held.rows.await.unwrap().is_err());
        rig.restart_coordinator().await;
        assert!(count(rig.sandbox.path(folder), ".tmp") > 0);
        assert_eq!(rig.observer.text("SELECT * FROM t").await, "7 1");
        assert!(rig.observer.error("SELECT * FROM u").await.contains("not found"));
        let others = read_back(&rig.sandbox, &["FROM 'data/[tu]/**/*.parquet'", "pyarrow:data/t"]).await;
        assert_eq!(others, ["[(7, 1)]"; 2]);

        // The next write removes what is left, once the lease is old.
        let lease = tree(rig.sandbox.path(folder)).into_iter().find(|path| path.ends_with(".lease")).unwrap();
        File::open(rig.sandbox.path(folder).join(lease)).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    }
    assert_eq!(rig.observer.text(&format!("INSERT OVERWRITE t {ROWS}")).await, "4001");
    assert_eq!(rig.observer.text(&format!("CREATE TABLE u AS {ROWS}")).await, "4001");
    assert_eq!(totals(&rig, "data/t/**/*.parquet").await, ALL_ONCE);
    until_tidy(&rig, "data").await;
}

#[tokio::test]
async fn an_overwrite_does_not_lose_rows_that_were_added_while_it_ran() {
    let mut rig = Rig::new().await;
    rig.observer.rows("CREATE TABLE t (id BIGINT, k BIGINT)").await;
    let held = hold(&mut rig, &format!("INSERT OVERWRITE t SELECT * FROM t UNION ALL {ROWS}"), &[], "data/t").await;
    rig.observer.rows("INSERT INTO t VALUES (7, 1)").await;
    held.gate.kill();
    let error = held.rows.await.unwrap().unwrap_err().to_string();
    assert!(error.contains("another write changed") && error.contains("nothing was written"), "{error}");
    assert_eq!(rig.observer.text("SELECT * FROM t").await, "7 1");
    until_tidy(&rig, "data").await;
}
