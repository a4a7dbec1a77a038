//! Lost, damaged and misdescribed data, and nodes that fail, each give an error that says so.

use std::fs;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::Float64Array;
use collet_proto::link::{self, LOCAL};
use collet_proto::wire::{Piece, WriteRequest, shuffle_client::ShuffleClient};
use collet_proto::{NodeFault, StageId, TaskError};
use futures::TryStreamExt;
use futures::future::join_all;
use tokio::net::{TcpSocket, TcpStream};
use tokio::time::timeout;

use super::{DEADLINE, LEASE, MANY, Node, UNLIMITED, attempt, batch_of, eventually, input, listen, numbers};
use crate::peers::RECALL;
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
async fn a_failed_disk_read_counts_as_corruption() {
    let node = Node::start(0).await;
    node.write(LOCAL, attempt(1, 0, 0), numbers(100)).await.unwrap();
    let file = &node.files()[0];
    fs::remove_file(file).unwrap();
    fs::create_dir(file).unwrap();
    for address in node.addresses() {
        let error = TaskError::from(node.read(address, attempt(1, 0, 0), 100).await.unwrap_err());
        assert!(matches!(&error, TaskError::Shuffle { fault: NodeFault::Corrupt, .. }), "{error:?}");
        assert!(error.to_string().contains("cannot read the spilled output of s0.t0#0"), "{error}");
    }
}

#[test]
fn each_fault_tells_the_scheduler_what_to_do() {
    let id = attempt(1, 7, 0);
    let node_faults = [
        (Fault::Missing(id), NodeFault::Missing(StageId(7))),
        (Fault::Corrupt(id), NodeFault::Corrupt),
        (Fault::Unreachable("refused".into()), NodeFault::Unreachable),
    ];
    for (cause, fault) in node_faults {
        let error = cause.at("n:1");
        assert_eq!(TaskError::Shuffle { node: "n:1".into(), fault, message: error.to_string() }, error.into());
    }
    for error in [Fault::Released(id).at("n:1"), ShuffleError::RowCount { stage: 7, expected: 1, found: 2 }] {
        assert_eq!(TaskError::Passing(error.to_string()), error.into());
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
        let mut writer = node.writer(address, id, 1);
        writer.write(0, numbers(MANY)).await.unwrap();
        eventually(|| node.store.usage() != before).await;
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
        let mut writer = node.writer(address, attempt(1, 0, 0), 1);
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
        let error = node.write(address, attempt(1, 0, 0), numbers(MANY * 8)).await.unwrap_err();
        let TaskError::Query(error) = error.into() else { panic!("a full disk must not be retried") };
        for part in [address, "disk is full", "No space left on device", "--spill-dir"] {
            assert!(error.contains(part), "{error}");
        }
        eventually(|| node.is_empty()).await;

        node.write(address, attempt(1, 0, 1), numbers(5)).await.unwrap();
        assert_eq!(node.read(address, attempt(1, 0, 1), 5).await.unwrap(), [numbers(5)]);
    }
}

#[test]
fn an_unusable_spill_folder_is_named() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let error = Store::new(0, file.path(), LEASE).map(drop).unwrap_err().to_string();
    assert!(error.contains(file.path().to_str().unwrap()), "{error}");
}

#[tokio::test]
async fn a_stopped_node_is_named() {
    let mut node = Node::start(UNLIMITED).await;
    node.write(&node.remote, attempt(1, 0, 0), numbers(1)).await.unwrap();
    node.server.abort();
    assert!((&mut node.server).await.unwrap_err().is_cancelled());
    // Only the node and its client hold the store once the connection has closed.
    eventually(|| Arc::strong_count(&node.store) == 2).await;
    check_unreachable(node.read(&node.remote, attempt(1, 0, 0), 1).await, &node.remote);
    check_unreachable(node.write(&node.remote, attempt(1, 0, 1), numbers(MANY)).await, &node.remote);
    assert!(node.client.peers.lock().connections.is_empty());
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
    timeout(DEADLINE, calls).await.unwrap();
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn calls_to_a_partitioned_node_time_out_together() {
    let mut node = Node::start(UNLIMITED).await;
    node.client.patience = Duration::from_millis(400);
    // Once a listener's queue is full, the kernel ignores new connections as a partition would.
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let listener = socket.listen(0).unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let _queued = TcpStream::connect(&address).await.unwrap();
    assert!(timeout(node.client.patience, TcpStream::connect(&address)).await.is_err());

    // One after another, these would take longer than the deadline.
    let reads = join_all((0..500).map(|_| node.read(&address, attempt(1, 0, 0), 1)));
    timeout(DEADLINE, reads).await.unwrap().into_iter().for_each(|read| check_unreachable(read, &address));
}

#[tokio::test]
async fn nodes_that_are_no_longer_called_are_forgotten() {
    let node = Node::start(UNLIMITED).await;
    node.write(&node.remote, attempt(1, 0, 0), numbers(1)).await.unwrap();
    let (listener, closed) = listen().await;
    let (read, ()) = tokio::join!(node.read(&closed, attempt(1, 0, 0), 1), async { drop(listener.accept().await) });
    check_unreachable(read, &closed);
    let mut peers = node.client.peers.lock();
    for (later, remembered) in [(Duration::ZERO, 1), (RECALL, 0)] {
        peers.forget_old(Instant::now() + later);
        assert_eq!((peers.connections.len(), peers.lost.len()), (remembered, remembered));
    }
}
