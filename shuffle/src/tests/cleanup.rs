//! However a write ends, and whenever a release comes, nothing stays behind.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use collet_proto::link::LOCAL;
use collet_proto::{QueryId, Scope, StageId};
use futures::TryStreamExt;
use tokio::net::TcpStream;
use tokio::runtime::Handle;

use super::{LEASE, MANY, Node, UNLIMITED, attempt, eventually, input, listen, numbers};
use crate::index::TOMBSTONES;
use crate::{Client, Fault, Store};

#[tokio::test]
async fn a_release_frees_its_scope_and_no_more() {
    let ids = [attempt(1, 1, 0), attempt(1, 1, 1), attempt(1, 0, 0), attempt(2, 1, 0)];
    let scopes = [
        Scope::Attempt(ids[0]),
        Scope::Stage(QueryId(1), StageId(1)),
        Scope::Query(QueryId(1)),
        Scope::Query(QueryId(2)),
    ];
    for budget in [UNLIMITED, 0] {
        let node = Node::start(budget).await;
        for id in ids {
            node.write(LOCAL, id, numbers(10)).await.unwrap();
        }
        for (last_released, scope) in scopes.into_iter().enumerate() {
            node.store.release(scope);
            for (index, id) in ids.into_iter().enumerate() {
                assert_eq!(node.read(LOCAL, id, 10).await.is_ok(), index > last_released, "{id} after {scope:?}");
            }
            eventually(|| node.files().len() == if budget == 0 { 3 - last_released } else { 0 }).await;
        }
        eventually(|| node.is_empty()).await;
    }
}

#[tokio::test]
async fn a_release_stops_a_write_and_only_a_stage_may_be_written_again() {
    let id = attempt(1, 0, 0);
    for scope in [Scope::Query(QueryId(1)), Scope::Stage(QueryId(1), StageId(0)), Scope::Attempt(id)] {
        for (budget, address) in [(UNLIMITED, 0), (UNLIMITED, 1), (0, 0), (0, 1)] {
            let node = Node::start(budget).await;
            let address = node.addresses()[address];
            let mut writer = node.writer(address, id, 1);
            writer.write(0, numbers(MANY)).await.unwrap();
            eventually(|| node.holds_data()).await;
            node.store.release(scope);
            eventually(|| node.is_empty()).await;

            let released = Err(Fault::Released(id).at(address));
            assert_eq!(writer.finish().await, released);
            let again = node.write(address, id, numbers(10)).await;
            if matches!(scope, Scope::Stage(..)) {
                assert_eq!(node.read(address, id, 10).await.unwrap(), [numbers(10)]);
            } else {
                assert_eq!(again, released);
                assert!(node.is_empty());
            }
        }
    }
}

#[tokio::test]
async fn only_recent_releases_are_remembered() {
    let node = Node::start(UNLIMITED).await;
    node.store.release(Scope::Query(QueryId(2)));
    for task in 0..=TOMBSTONES as u32 {
        node.store.release(Scope::Attempt(attempt(1, 0, task)));
    }
    for (id, is_forgotten) in [(attempt(1, 0, 0), true), (attempt(1, 0, 1), false), (attempt(2, 0, 0), false)] {
        assert_eq!(node.write(LOCAL, id, numbers(1)).await.is_ok(), is_forgotten, "{id}");
    }
}

#[tokio::test]
async fn a_dropped_writer_leaves_nothing() {
    for budget in [UNLIMITED, 0] {
        let node = Node::start(budget).await;
        for (task, address) in (0..).zip(node.addresses()) {
            let mut writer = node.writer(address, attempt(1, 0, task), 1);
            writer.write(0, numbers(MANY)).await.unwrap();
            eventually(|| node.holds_data()).await;
            drop(writer);
            eventually(|| node.is_empty()).await;
        }
    }
}

#[tokio::test]
async fn a_connection_that_breaks_in_mid_write_leaves_nothing() {
    let node = Node::start(1_500_000).await;
    let (listener, relay_address) = listen().await;
    let mut upstream = TcpStream::connect(&node.remote).await.unwrap();
    let relay = tokio::spawn(async move {
        let (mut downstream, _) = listener.accept().await?;
        tokio::io::copy_bidirectional(&mut downstream, &mut upstream).await
    });
    let mut writer = node.writer(&relay_address, attempt(1, 0, 0), 1);
    writer.write(0, numbers(MANY)).await.unwrap();
    eventually(|| node.store.usage().memory_bytes > 0 && node.store.usage().spill_bytes > 0).await;

    relay.abort();
    eventually(|| node.is_empty()).await;
    let error = writer.finish().await.unwrap_err().to_string();
    assert!(error.starts_with(&format!("shuffle node {relay_address}: unreachable")), "{error}");
}

#[tokio::test]
async fn cancelling_many_reads_leaves_the_connection_usable() {
    let node = Node::start(UNLIMITED).await;
    node.write(&node.remote, attempt(1, 0, 0), numbers(10)).await.unwrap();
    let mut writer = node.writer(&node.remote, attempt(1, 0, 1), 1);
    writer.write(0, numbers(MANY)).await.unwrap();
    for _ in 0..10 {
        let read = || node.client.read(input(&[(&node.remote, attempt(1, 0, 0))], 0..1, 10), numbers(0).schema());
        let mut reads = futures::stream::select_all((0..200).map(|_| read()));
        assert_eq!(reads.try_next().await.unwrap(), Some(numbers(10)));
    }
    assert_eq!(writer.finish().await.unwrap().rows, [MANY as u64]);
}

#[tokio::test]
async fn the_spill_folder_is_private_and_goes_with_the_store() {
    let parent = tempfile::tempdir().unwrap();
    let client = Client::new(Some(Store::new(0, parent.path(), LEASE).unwrap()), Handle::current());
    let mut writer = client.writer(&[LOCAL.to_owned()], attempt(1, 0, 0), 1);
    writer.write(0, numbers(10)).await.unwrap();
    writer.finish().await.unwrap();

    let only_entry = |folder: &Path| folder.read_dir().unwrap().next().unwrap().unwrap().path();
    let folder = only_entry(parent.path());
    for path in [only_entry(&folder), folder] {
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o077, 0, "{}", path.display());
    }
    drop(client);
    assert_eq!(parent.path().read_dir().unwrap().count(), 0);
}
