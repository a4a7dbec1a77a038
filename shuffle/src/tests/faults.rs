//! Lost, damaged and misdescribed data, and nodes that fail, each give an error that says so.

use std::fs;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::Float64Array;
use collet_proto::link::{self, LOCAL};
use collet_proto::wire::{Piece, WriteRequest, shuffle_client::ShuffleClient};
use futures::TryStreamExt;

use super::{DEADLINE, MANY, Node, UNLIMITED, attempt, batch_of, input, listen, numbers};
use crate::{Fault, ShuffleError, Store, piece};

#[track_caller]
fn check_unreachable<T>(result: Result<T, ShuffleError>, address: &str) {
    let error = result.map(drop).unwrap_err();
    assert!(error.to_string().starts_with(&format!("shuffle node {address}: unreachable: ")), "{error}");
}

#[tokio::test]
async fn a_damaged_spill_file_is_an_error() {
    let node = Node::start(0).await;
    let id = attempt(1, 0, 0);
    node.write(LOCAL, id, numbers(100)).await.unwrap();
    let [file] = &node.files()[..] else { panic!("expected one spill file") };
    let intact = fs::read(file).unwrap();
    let flipped = [0, 20, intact.len() / 2, intact.len() - 1].map(|at| {
        let mut bytes = intact.clone();
        bytes[at] ^= 1;
        bytes
    });
    for address in node.addresses() {
        for damaged in flipped.iter().map(Vec::as_slice).chain([&intact[..100]]) {
            fs::write(file, damaged).unwrap();
            assert_eq!(node.read(address, id, 100).await, Err(Fault::Corrupt(id).at(address)));
        }
        fs::remove_file(file).unwrap();
        assert_eq!(node.read(address, id, 100).await, Err(Fault::Missing(id).at(address)));
    }
}

#[tokio::test]
async fn a_node_refuses_a_piece_that_changed_on_the_way() {
    let node = Node::start(UNLIMITED).await;
    let id = attempt(1, 0, 0);
    let sent = piece::split(0, 0, 1, "abc".into()).remove(0);
    let pieces = vec![Piece { data: "abd".into(), ..sent }];
    let request = WriteRequest { attempt: Some(id.into()), buckets: 1, pieces, finish: true };
    let mut client = ShuffleClient::new(link::endpoint(&node.remote).unwrap().connect_lazy());
    let status = client.write(futures::stream::iter([request])).await.unwrap_err();
    assert_eq!(Fault::from(status), Fault::Corrupt(id));
    assert!(node.is_empty());
}

#[tokio::test]
async fn output_is_missing_until_it_is_finished_and_then_cannot_be_rewritten() {
    let node = Node::start(UNLIMITED).await;
    for (task, address) in (0..).zip(node.addresses()) {
        let id = attempt(1, 0, task);
        assert_eq!(node.read(address, id, 0).await, Err(Fault::Missing(id).at(address)));
        let before = node.store.usage();
        let mut writer = node.client.writer(address, id, 1);
        writer.write(0, numbers(MANY)).await.unwrap();
        super::eventually(|| node.store.usage() != before).await;
        assert_eq!(node.read(address, id, MANY).await, Err(Fault::Missing(id).at(address)));
        writer.finish().await.unwrap();

        let error = node.write(address, id, numbers(1)).await.unwrap_err();
        assert!(error.to_string().ends_with("cannot be written twice"), "{error}");
        assert!(node.read(address, id, MANY).await.unwrap() == [numbers(MANY)]);
    }
}

#[tokio::test]
async fn a_read_that_misdescribes_the_output_is_an_error() {
    let node = Node::start(UNLIMITED).await;
    for (task, address) in (0..).zip(node.addresses()) {
        let id = attempt(1, 0, task);
        node.write(address, id, numbers(10)).await.unwrap();
        for expected in [0, 9, 11] {
            let error = ShuffleError::RowCount { stage: 0, expected, found: 10 };
            assert_eq!(node.read(address, id, expected as i64).await, Err(error));
        }
        let read = |buckets, schema| node.client.read(input(&[(address, id)], buckets, 10), schema).try_collect();
        let floats = batch_of(Arc::new(Float64Array::from(vec![0.0]))).schema();
        assert!(matches!(read(0..1, floats).await, Err::<Vec<_>, _>(ShuffleError::Batch(_))));
        let error = read(0..2, numbers(0).schema()).await.unwrap_err();
        assert!(error.to_string().contains("cannot read buckets 0..2"), "{error}");
    }
}

#[tokio::test]
async fn an_output_cannot_finish_after_a_failed_write() {
    let node = Node::start(UNLIMITED).await;
    for address in node.addresses() {
        let mut writer = node.client.writer(address, attempt(1, 0, 0), 1);
        writer.write(0, numbers(1)).await.unwrap();
        let error = writer.write(1, numbers(1)).await.unwrap_err();
        assert_eq!(error.to_string(), "cannot shuffle a batch: there is no bucket 1 among 1");
        assert_eq!(writer.finish().await, Err(error));
        assert!(node.is_empty());
    }
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_full_disk_fails_the_write_and_the_node_lives_on() {
    for address in 0..2 {
        let node = Node::start(0).await;
        let address = node.addresses()[address];
        std::os::unix::fs::symlink("/dev/full", node.folder().join("0.segment")).unwrap();
        // Longer than a stream's window, so that the node refuses it while the writer is still sending.
        let error = node.write(address, attempt(1, 0, 0), numbers(MANY * 8)).await.unwrap_err().to_string();
        assert!(error.contains("No space left on device") && error.contains("--spill-dir"), "{error}");
        assert!(node.is_empty());

        node.write(address, attempt(1, 0, 1), numbers(5)).await.unwrap();
        assert_eq!(node.read(address, attempt(1, 0, 1), 5).await.unwrap(), [numbers(5)]);
    }
}

#[test]
fn an_unusable_spill_folder_is_named() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let error = Store::new(0, file.path()).map(drop).unwrap_err().to_string();
    assert!(error.contains(file.path().to_str().unwrap()), "{error}");
}

#[tokio::test]
async fn a_stopped_node_is_named() {
    let mut node = Node::start(UNLIMITED).await;
    node.write(&node.remote, attempt(1, 0, 0), numbers(1)).await.unwrap();
    node.server.abort();
    assert!((&mut node.server).await.unwrap_err().is_cancelled());
    // Only the node and its client hold the store once the connection has closed.
    super::eventually(|| Arc::strong_count(&node.store) == 2).await;
    check_unreachable(node.read(&node.remote, attempt(1, 0, 0), 1).await, &node.remote);
    check_unreachable(node.write(&node.remote, attempt(1, 0, 1), numbers(MANY)).await, &node.remote);
}

#[tokio::test]
async fn a_frozen_node_is_named() {
    let mut node = Node::start(UNLIMITED).await;
    node.client.patience = Duration::from_millis(100);
    // The kernel completes connections to a listener that never accepts them, as it does for a stopped process.
    let (_listener, frozen) = listen().await;
    let calls = async {
        check_unreachable(node.read(&frozen, attempt(1, 0, 0), 1).await, &frozen);
        check_unreachable(node.write(&frozen, attempt(1, 0, 0), numbers(1)).await, &frozen);
        check_unreachable(node.write(&frozen, attempt(1, 0, 0), numbers(MANY * 8)).await, &frozen);
    };
    tokio::time::timeout(DEADLINE, calls).await.unwrap();
}
