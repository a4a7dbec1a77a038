//! A coordinator that stops and starts again, and what its shuffle nodes keep meanwhile.

use std::fs;

use arrow_flight::Ticket;
use arrow_flight::sql::client::FlightSqlServiceClient;
use futures::{StreamExt, TryStreamExt};
use tonic::transport::Channel;

use super::repeats::{CASES, Case, SETTINGS};
use super::rig::{GROUPS, ROWS, Rig, gated};
use crate::harness::{Batches, Trace, drain, eventually, in_time};

async fn resumed_stages(rig: &mut Rig, filter: &str) -> u64 {
    rig.observer.until(&format!("SELECT state = 'finished' FROM system.queries WHERE {filter}")).await;
    rig.observer.number(&format!("SELECT resumed_stages FROM system.queries WHERE {filter}")).await
}

#[tokio::test]
async fn a_query_resumes_from_its_sealed_stages() {
    let mut rig = Rig::new().await;
    for signal in ["KILL", "TERM"] {
        let held = rig.hold(GROUPS, &[]).await;
        let filter = held.filter.clone();
        let first_stage = format!("SELECT * FROM system.tasks WHERE {filter} AND stage_id = 1 ORDER BY task_id");
        let before = rig.observer.text(&first_stage).await;
        match signal {
            "KILL" => rig.take_coordinator().kill(),
            _ => rig.take_coordinator().terminate().await,
        }
        let answer = held.open();
        rig.restart_coordinator().await;
        assert_eq!(answer.await, ROWS, "{signal}");
        assert_eq!(resumed_stages(&mut rig, &filter).await, 1, "{signal}");
        assert_eq!(rig.observer.text(&first_stage).await, before, "{signal}");
        rig.assert_nothing_leaked().await;
    }
}

#[tokio::test]
async fn a_resumed_query_keeps_its_scalars_filters_and_limits() {
    let mut rig = Rig::new().await;
    for Case { body, answer, .. } in CASES {
        let held = rig.hold(body, SETTINGS).await;
        let filter = held.filter.clone();
        rig.take_coordinator().kill();
        let given = held.open();
        rig.restart_coordinator().await;
        assert_eq!(given.await, answer, "{body}");
        assert!(resumed_stages(&mut rig, &filter).await > 0, "{body}");
        assert_eq!(rig.restarts(&filter).await, 0, "{body}");
        rig.observer.until("SELECT count(*) = 4 FROM system.nodes").await;
    }
    rig.assert_nothing_leaked().await;
}

#[tokio::test]
async fn a_query_is_right_if_a_shuffle_node_goes_with_the_coordinator() {
    let mut rig = Rig::new().await;
    let held = rig.hold(CASES[0].body, &["worker_wait_seconds = 1"]).await;
    let filter = held.filter.clone();
    rig.take_coordinator().kill();
    rig.shuffles.remove(0).kill();
    let answer = held.open();
    rig.restart_coordinator().await;
    assert_eq!(answer.await, CASES[0].answer);
    rig.observer.until(&format!("SELECT state = 'finished' FROM system.queries WHERE {filter}")).await;
    rig.assert_nothing_leaked().await;
}

#[tokio::test]
async fn a_query_that_started_over_resumes_from_its_new_stages() {
    let mut rig = Rig::new().await;
    // With slots to spare, the repair goes ahead while a task waits at the gate.
    let held = rig.hold(CASES[3].body, &[SETTINGS, &["max_slots = 2"]].concat()).await;
    let filter = held.filter.clone();
    rig.shuffles.remove(0).kill();
    rig.observer.until(&format!("SELECT count(*) = 4 FROM system.stages WHERE {filter} AND state = 'finished'")).await;
    assert_eq!(rig.restarts(&filter).await, 1);
    rig.take_coordinator().kill();
    let answer = held.open();
    rig.restart_coordinator().await;
    assert_eq!(answer.await, CASES[3].answer);
    assert_eq!(resumed_stages(&mut rig, &filter).await, 2);
    rig.assert_nothing_leaked().await;
}

#[tokio::test]
async fn a_clients_settings_outlast_its_connection() {
    let mut rig = Rig::new().await;
    let mut session = rig.coordinator().session().await;
    session.text("SET collet.priority = 77").await;
    rig.take_coordinator().kill();
    rig.restart_coordinator().await;
    let setting = "SELECT value FROM information_schema.df_settings WHERE name = 'collet.priority'";
    assert_eq!(session.text(setting).await, "77");
}

async fn flight(rig: &mut Rig) -> FlightSqlServiceClient<Channel> {
    let endpoint = collet_proto::link::endpoint(&rig.coordinator().url()).unwrap();
    FlightSqlServiceClient::new(endpoint.connect().await.unwrap())
}

async fn fetch(client: &mut FlightSqlServiceClient<Channel>, ticket: &Ticket) -> Batches {
    in_time("a result", client.do_get(ticket.clone())).await.unwrap().map_err(Into::into).boxed()
}

#[tokio::test]
async fn a_ticket_presented_again_gives_the_whole_result() {
    let mut rig = Rig::new().await;
    let mut client = flight(&mut rig).await;
    client.handshake("ada", "").await.unwrap();
    client.execute_update("SET collet.task_bytes = 1".to_owned(), None).await.unwrap();
    // Far more than a connection buffers.
    let sql = "SELECT id, repeat('x', 10000 + min(id) % 2) FROM many GROUP BY id";
    let ticket = client.execute(sql.to_owned(), None).await.unwrap().endpoint.remove(0).ticket.unwrap();
    let mut batches = fetch(&mut client, &ticket).await;
    in_time(sql, batches.next()).await.unwrap().unwrap();
    let filter = Trace::filter_for(&mut rig.observer, sql).await;
    rig.take_coordinator().kill();
    assert!(drain(batches).await.is_err(), "the whole result had been sent");

    rig.restart_coordinator().await;
    let mut ids = drain(fetch(&mut flight(&mut rig).await, &ticket).await).await.unwrap();
    ids.sort();
    assert!(ids.into_iter().eq(0..ROWS), "rows were lost or repeated");
    assert_eq!(resumed_stages(&mut rig, &filter).await, 1);
    assert_eq!(rig.observer.text(&format!("SELECT \"user\" FROM system.queries WHERE {filter}")).await, "ada");
    rig.assert_nothing_leaked().await;
}

#[tokio::test]
async fn history_outlives_the_coordinator() {
    let mut rig = Rig::new().await;
    let mut session = rig.session(&[]).await;
    let finished = Trace::of(&mut session, &gated(GROUPS)).await.filter;
    let bad = "SELECT sum(1 / (id - 3000)) FROM many";
    assert!(session.error(bad).await.contains("Divide by zero"));
    let failed = Trace::filter_for(&mut session, bad).await;
    let history = async |rig: &mut Rig| {
        let mut tables = Vec::new();
        for table in ["queries", "stages", "tasks"] {
            let sql = format!("SELECT * FROM system.{table} WHERE {finished} OR {failed} ORDER BY 1, 2, 3, 4");
            tables.push(rig.observer.rows(&sql).await);
        }
        tables
    };
    let before = history(&mut rig).await;
    assert!(before.iter().all(|rows| rows.len() >= 2), "{before:?}");

    rig.take_coordinator().kill();
    rig.restart_coordinator().await;
    assert_eq!(history(&mut rig).await, before);
    rig.take_coordinator().terminate().await;
    rig.restart_coordinator().await;
    assert_eq!(history(&mut rig).await, before);
}

#[tokio::test]
async fn a_node_drops_its_data_when_its_lease_ends_and_the_query_still_resumes() {
    let mut rig = Rig::without_workers("127.0.0.1").await;
    rig.add_shuffle(&[], &["--lease", "1s"]).await;
    rig.add_shuffle(&[], &[]).await;
    rig.add_executor(&[], &[]).await;
    let held = rig.hold(GROUPS, &[]).await;
    let filter = held.filter.clone();
    rig.take_coordinator().kill();
    let answer = held.open();
    eventually("the lease to end", async || rig.shuffles[0].spill_files().is_empty().then_some(())).await;
    assert!(!rig.shuffles[1].spill_files().is_empty(), "the default lease ended too");

    rig.restart_coordinator().await;
    assert_eq!(answer.await, ROWS);
    assert!(rig.attempts(&filter, "cause = 'recompute' AND stage_id = 1").await > 0);
    rig.assert_nothing_leaked().await;
}

#[tokio::test]
async fn a_coordinator_without_a_journal_of_a_query_releases_it() {
    let mut rig = Rig::new().await;
    let held = rig.hold(GROUPS, &[]).await;
    rig.take_coordinator().kill();
    for node in &mut rig.shuffles {
        node.logged("lost the coordinator").await;
        assert!(!node.spill_files().is_empty());
    }
    fs::remove_dir_all(rig.sandbox.path("state")).unwrap();
    let result = held.try_open();
    rig.restart_coordinator().await;
    let error = result.await.unwrap_err().to_string();
    assert!(error.contains("ticket"), "{error}");
    rig.assert_nothing_leaked().await;
}
