//! Shuffle nodes that die, or whose disks are damaged or full.

use std::fs;

use super::namespaces::{isolated, run};
use super::rig::{GROUPS, ROWS, Rig, gated};
use crate::harness::Trace;

#[tokio::test]
async fn killing_a_shuffle_node_recomputes_what_had_no_replica() {
    let mut rig = Rig::new().await;
    for replicas in [1, 2] {
        let held = rig.hold(GROUPS, &[&format!("shuffle_replicas = {replicas}")]).await;
        let filter = held.filter.clone();
        rig.shuffles.remove(0).kill();
        assert_eq!(held.open().await, ROWS);
        rig.assert_repaired(&filter, replicas).await;
        rig.add_shuffle(&[], &[]).await;
    }
    rig.assert_nothing_leaked().await;
}

#[tokio::test]
async fn a_query_outlives_all_its_shuffle_nodes() {
    let mut rig = Rig::new().await;
    let held = rig.hold(GROUPS, &["shuffle_replicas = 2", "worker_wait_seconds = 60"]).await;
    let filter = held.filter.clone();
    rig.shuffles.drain(..).for_each(|node| node.kill());
    rig.add_shuffle(&[], &[]).await;
    assert_eq!(held.open().await, ROWS);
    assert!(rig.attempts(&filter, "cause = 'recompute' AND stage_id = 1").await >= 8);
    rig.assert_nothing_leaked().await;
}

#[tokio::test]
async fn a_flipped_bit_in_a_spill_file_sets_its_node_aside() {
    for replicas in [1, 2] {
        let mut rig = Rig::new().await;
        let held = rig.hold(GROUPS, &[&format!("shuffle_replicas = {replicas}")]).await;
        let (filter, address) = (held.filter.clone(), rig.shuffles[0].address.clone());
        // The names do not say which files are still to be read.
        for path in rig.shuffles[0].spill_files() {
            let mut bytes = fs::read(&path).unwrap();
            let middle = bytes.len() / 2;
            bytes[middle] ^= 1;
            fs::write(path, bytes).unwrap();
        }
        assert_eq!(held.open().await, ROWS);
        rig.assert_repaired(&filter, replicas).await;
        rig.until_state(&address, "set_aside").await;
        rig.assert_nothing_leaked().await;
    }
}

#[tokio::test]
async fn a_full_disk_fails_the_query_and_the_node_lives_on() {
    isolated("faults::shuffle::a_full_disk_fails_the_query_and_the_node_lives_on", async {
        let mut rig = Rig::without_workers("127.0.0.1").await;
        let disk = rig.sandbox.path("spill").display().to_string();
        run(&format!("mkdir '{disk}'; mount -t tmpfs -o size=512k small '{disk}'")).await;
        rig.add_shuffle(&[], &[]).await;
        rig.add_executor(&[], &[]).await;
        let mut session = rig.session(&[]).await;

        // Over a megabyte that cannot be compressed.
        let text = "sha512(id || 'a'), sha512(id || 'b'), sha512(id || 'c'), sha512(id || 'd'), sha512(id || 'e')";
        let large = format!("SELECT count(*) FROM (SELECT DISTINCT {text} FROM many)");
        let error = session.error(&large).await;
        assert!(error.contains("full") && error.contains("--spill-dir"), "{error}");
        rig.assert_nothing_leaked().await;

        let trace = Trace::of(&mut session, &gated(GROUPS)).await;
        assert_eq!(trace.text, ROWS.to_string());
        assert!(rig.attempts(&trace.filter, "spill_bytes > 0").await > 0);
        run(&format!("umount --lazy '{disk}'")).await;
    })
    .await;
}
