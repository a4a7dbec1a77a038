//! Workers that are frozen or cut off, and that come back after they have been given up.

use super::namespaces::{Host, isolated};
use super::rig::{GROUPS, ROWS, Rig};

/// Each waits ten seconds for its worker to be given up, so they run side by side.
#[tokio::test]
async fn a_silent_worker_is_given_up_and_may_come_back() {
    isolated("faults::silence::a_silent_worker_is_given_up_and_may_come_back", async {
        tokio::join!(
            frozen_executor(),
            frozen_shuffle_node(1),
            frozen_shuffle_node(2),
            cut_off_executor(),
            cut_off_shuffle_node(),
            shuffle_node_that_only_the_coordinator_reaches(),
        );
    })
    .await;
}

async fn frozen_executor() {
    let mut rig = Rig::new().await;
    let held = rig.hold(GROUPS, &[]).await;
    let (victim, filter) = (rig.executor_at_gate(&held).await, held.filter.clone());
    rig.executors[victim].freeze().await;
    assert_eq!(held.open().await, ROWS);
    rig.executors[victim].signal("CONT");
    assert_eq!(rig.attempts(&filter, "cause = 'retry' AND state = 'finished'").await, 1);
    rig.assert_nothing_leaked().await;
}

async fn frozen_shuffle_node(replicas: u8) {
    let mut rig = Rig::new().await;
    let held = rig.hold(GROUPS, &[&format!("shuffle_replicas = {replicas}")]).await;
    let (filter, address) = (held.filter.clone(), rig.shuffles[0].address.clone());
    rig.shuffles[0].freeze().await;
    assert_eq!(held.open().await, ROWS);
    rig.assert_repaired(&filter, replicas).await;
    rig.coordinator().logged(&format!("{address} left")).await;
    rig.shuffles[0].signal("CONT");
    rig.until_state(&address, "active").await;
    rig.assert_nothing_leaked().await;
}

async fn cut_off_executor() {
    let host = Host::new(1).await;
    let mut rig = Rig::without_workers(&host.near).await;
    rig.add_shuffle(&[], &["--listen", &format!("{}:0", host.near)]).await;
    rig.add_executor(&host.wrapper(), &["--listen", &format!("{}:0", host.far)]).await;
    let held = rig.hold(GROUPS, &[]).await;
    let (filter, address) = (held.filter.clone(), rig.executors[0].address.clone());
    rig.add_executor(&[], &[]).await;
    host.ip("link set cable down").await;
    assert_eq!(held.open().await, ROWS);
    assert_eq!(rig.attempts(&filter, "cause = 'retry' AND state = 'finished'").await, 1);
    host.ip("link set cable up").await;
    rig.until_state(&address, "active").await;
    rig.assert_nothing_leaked().await;
}

async fn cut_off_shuffle_node() {
    let host = Host::new(2).await;
    let mut rig = Rig::without_workers(&host.near).await;
    rig.add_shuffle(&host.wrapper(), &["--listen", &format!("{}:0", host.far)]).await;
    rig.add_shuffle(&[], &[]).await;
    rig.add_executor(&[], &[]).await;
    let held = rig.hold(GROUPS, &[]).await;
    let (filter, address) = (held.filter.clone(), rig.shuffles[0].address.clone());
    host.ip("link set cable down").await;
    assert_eq!(held.open().await, ROWS);
    rig.assert_repaired(&filter, 1).await;
    rig.coordinator().logged(&format!("{address} left")).await;
    host.ip("link set cable up").await;
    rig.until_state(&address, "active").await;
    rig.assert_nothing_leaked().await;
}

/// Its heartbeats go on, so only the executors' complaints can show that it is of no use.
async fn shuffle_node_that_only_the_coordinator_reaches() {
    let host = Host::new(3).await;
    let mut rig = Rig::without_workers(&host.near).await;
    for ip in [&host.near_alias, &host.near] {
        rig.add_shuffle(&[], &["--listen", &format!("{ip}:0")]).await;
        rig.add_executor(&host.wrapper(), &[]).await;
    }
    let held = rig.hold(GROUPS, &[]).await;
    let (filter, address) = (held.filter.clone(), rig.shuffles[0].address.clone());
    host.ip(&format!("route add unreachable {}", host.near_alias)).await;
    assert_eq!(held.open().await, ROWS);
    rig.assert_repaired(&filter, 1).await;
    rig.until_state(&address, "set_aside").await;
    rig.assert_nothing_leaked().await;
}
