//! Executors that die, freeze, keep failing or come late.

use std::fs;

use super::rig::{GROUPS, ROWS, Rig, gated};
use crate::harness::Trace;

#[tokio::test]
async fn killing_an_executor_repeats_only_its_running_task() {
    let mut rig = Rig::new().await;
    for replicas in [1, 2] {
        let held = rig.hold(GROUPS, &[&format!("shuffle_replicas = {replicas}")]).await;
        let (victim, filter) = (rig.executor_at_gate(&held).await, held.filter.clone());
        rig.executors.remove(victim).kill();
        assert_eq!(held.open().await, ROWS);
        assert_eq!(rig.attempts(&filter, "cause = 'retry' AND state = 'finished'").await, 1);
        assert_eq!(rig.attempts(&filter, "cause <> 'first'").await, 1);
        rig.add_executor(&[], &[]).await;
    }
    rig.assert_nothing_leaked().await;
}

#[tokio::test]
async fn a_copy_overtakes_a_frozen_executor_before_it_is_given_up() {
    let mut rig = Rig::new().await;
    let held = rig.hold(GROUPS, &["speculation = true", "max_slots = 0"]).await;
    let (victim, filter) = (rig.executor_at_gate(&held).await, held.filter.clone());
    rig.executors[victim].freeze().await;
    assert_eq!(held.open().await, ROWS);

    // Its task now goes on, and must leave nothing behind.
    rig.executors[victim].signal("CONT");
    assert!(rig.attempts(&filter, "cause = 'copy' AND state = 'finished'").await > 0);
    assert_eq!(rig.attempts(&filter, "cause = 'retry'").await, 0);
    rig.assert_nothing_leaked().await;
}

#[tokio::test]
async fn an_executor_that_keeps_failing_is_set_aside() {
    let mut rig = Rig::without_workers("127.0.0.1").await;
    rig.add_shuffle(&[], &[]).await;
    rig.add_executor(&[], &["--memory", "2MiB"]).await;
    rig.add_executor(&[], &[]).await;
    // Permissions would not stop root, but a file in place of the folder does.
    let (address, folder) = (rig.executors[0].address.clone(), rig.executors[0].spill_dir.clone());
    fs::remove_dir_all(&folder).unwrap();
    fs::write(&folder, "").unwrap();

    let mut session = rig.session(&["task_bytes = 0", "max_slots = 0"]).await;
    session.rows("SET datafusion.execution.batch_size = 50").await;
    session.rows("SET datafusion.execution.sort_spill_reservation_bytes = 200000").await;
    // Sorts 4 MB, which only the second executor can do without spilling.
    // A scan of a file would keep going to the executor that had read it last.
    let texts = "SELECT repeat(value || '-', 200) AS text FROM range(4000)";
    let places = format!("SELECT text, row_number() OVER (ORDER BY text) AS place FROM ({texts})");
    let sql = &format!("SELECT max(place) FROM ({places}) WHERE length(text) + place > 0");
    // Even a look at the system tables could succeed on the first executor, and so end its run of failures.
    for _ in 0..5 {
        assert_eq!(session.text(sql).await, ROWS.to_string());
    }
    assert_eq!(rig.observer.number("SELECT count(*) FROM system.tasks WHERE state = 'failed'").await, 3);
    rig.until_state(&address, "set_aside").await;
    session.set(&["task_bytes = 1"]).await;
    let filter = Trace::of(&mut session, &gated(GROUPS)).await.filter;
    let there = format!("node_id IN (SELECT node_id FROM system.nodes WHERE address = '{address}')");
    assert_eq!(rig.attempts(&filter, &there).await, 0);
    fs::remove_file(folder).unwrap();
    rig.assert_nothing_leaked().await;
}

#[tokio::test]
async fn workers_that_join_in_mid_query_take_a_share_of_it() {
    let mut rig = Rig::without_workers("127.0.0.1").await;
    rig.add_shuffle(&[], &[]).await;
    rig.add_executor(&[], &[]).await;
    // The first stage waits at the gate, so all the second's tasks are still to come.
    let body = "SELECT count(*) AS n FROM (SELECT id FROM many UNION ALL SELECT n FROM gate) GROUP BY id % 100";
    let held = rig.hold(body, &["max_slots = 0"]).await;
    let filter = held.filter.clone();
    rig.add_shuffle(&[], &[]).await;
    rig.add_executor(&[], &[]).await;
    assert_eq!(held.open().await, ROWS + 2);

    let newcomer = "node_id = (SELECT max(node_id) FROM system.nodes)";
    assert!(rig.attempts(&filter, &format!("state = 'finished' AND {newcomer}")).await > 0);
    assert_eq!(rig.attempts(&filter, "cause <> 'first'").await, 0);
    rig.assert_nothing_leaked().await;
}
