//! Writes that lose a node go on, reads change nodes unseen, and digests tell outputs apart.

use std::collections::HashMap;
use std::fs;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::{Int64Array, ListArray, RecordBatch};
use arrow::buffer::OffsetBuffer;
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field};
use collet_proto::link::LOCAL;
use collet_proto::wire::{ShuffleInput, Stripe};
use collet_proto::{AttemptId, QueryId, Scope};
use futures::TryStreamExt;

use super::batches::every_layout;
use super::relay::{Failure, Relay};
use super::{MANY, Node, UNLIMITED, attempt, batch_of, numbers, replicated_input};
use crate::{Client, Fault, ShuffleError, Written};

const PRODUCERS: u32 = 6;

/// Long enough that a busy machine does not make a live node miss it.
const PATIENCE: Duration = Duration::from_secs(1);

/// Blocks that differ from every other, of which the second takes several pieces.
fn blocks(task: u32) -> Vec<RecordBatch> {
    let block = |(block, rows): (i64, i64)| {
        let first = (i64::from(task) * 10 + block) * MANY;
        batch_of(Arc::new(Int64Array::from_iter_values(first..first + rows)))
    };
    (0..).zip([3, MANY / 4, 500, 7]).map(block).collect()
}

async fn write(
    client: &Client,
    nodes: &[&str],
    attempt: AttemptId,
    blocks: impl IntoIterator<Item = (u32, RecordBatch)>,
) -> Result<Written, ShuffleError> {
    let nodes: Vec<_> = nodes.iter().map(|&node| node.to_owned()).collect();
    let mut writer = client.writer(&nodes, attempt, 2);
    for (bucket, block) in blocks {
        writer.write(bucket, block).await?;
    }
    writer.finish().await
}

/// Two nodes that each hold the [`blocks`] of every producer, one on disk and one in memory.
async fn pair() -> [Node; 2] {
    let [first, second] = [Node::start(0).await, Node::start(UNLIMITED).await];
    for task in 0..PRODUCERS {
        let nodes = [first.remote.as_str(), &second.remote];
        let written = write(&first.client, &nodes, attempt(1, 0, task), blocks(task).into_iter().map(|b| (0, b)));
        assert_eq!(written.await.unwrap().nodes, nodes);
    }
    [first, second]
}

fn everything() -> Vec<RecordBatch> {
    (0..PRODUCERS).flat_map(blocks).collect()
}

fn input_from<'a>(nodes: impl Fn(u32) -> Vec<&'a str>) -> ShuffleInput {
    let rows = everything().iter().map(|block| block.num_rows() as u64).sum();
    replicated_input((0..PRODUCERS).map(|task| (nodes(task), attempt(1, 0, task))), 0..1, rows)
}

async fn read(client: &Client, input: ShuffleInput) -> Result<Vec<RecordBatch>, ShuffleError> {
    client.read(input, numbers(0).schema()).try_collect().await
}

#[tokio::test]
async fn a_read_goes_on_from_a_replica_wherever_its_node_breaks() {
    let [first, second] = pair().await;
    for stripe in [None, Some(Stripe { index: 0, count: 3 }), Some(Stripe { index: 1, count: 3 })] {
        let striped = |input| ShuffleInput { blocks: stripe, ..input };
        let expected = read(&first.client, striped(input_from(|_| vec![&first.remote]))).await.unwrap();
        assert!(stripe.is_some() || expected == everything());
        for bytes in [0, 100, 300_000, 600_000, 805_000, 1_100_000, 1_500_000] {
            let relay = Relay::start(&first.remote, bytes, Failure::Close).await;
            // Only the last producer starts at the second node, so the two calls to it list different producers.
            let nodes = |task| [relay.address.as_str(), &second.remote][usize::from(task == PRODUCERS - 1)..].to_vec();
            let read = read(&first.client, striped(input_from(nodes))).await.unwrap();
            assert!(read == expected, "{stripe:?}, cut at {bytes}");
            assert!(relay.failures() == 1 || bytes > 805_000 && stripe.is_some(), "{stripe:?}, cut at {bytes}");
        }
    }
}

#[tokio::test]
async fn a_node_that_freezes_is_waited_for_once() {
    let [mut first, second] = pair().await;
    first.client.patience = PATIENCE;
    let relay = Relay::start(&first.remote, 1_200_000, Failure::Freeze).await;
    for _ in 0..2 {
        let input = input_from(|_| vec![&relay.address, &second.remote]);
        assert!(read(&first.client, input).await.unwrap() == everything());
        assert_eq!(relay.failures(), 1);
    }
}

#[tokio::test]
async fn a_read_fails_only_if_every_replica_lacks_an_output() {
    let [first, second] = pair().await;
    let input = input_from(|_| vec![LOCAL, &second.remote]);
    let lose = |node: &Node, task| node.store.release(Scope::Attempt(attempt(1, 0, task)));
    lose(&first, 1);
    lose(&second, 3);
    assert!(read(&first.client, input.clone()).await.unwrap() == everything());
    lose(&first, 3);
    let error = read(&first.client, input).await.map(drop).unwrap_err();
    assert!(matches!(error, ShuffleError::Node { fault, .. } if fault == Fault::Missing(attempt(1, 0, 3))));
}

#[tokio::test]
async fn a_read_goes_on_when_its_output_vanishes_under_it() {
    let [first, second] = pair().await;
    let mut blocks = first.client.read(input_from(|_| vec![LOCAL, &second.remote]), numbers(0).schema());
    let mut read = vec![blocks.try_next().await.unwrap().unwrap()];
    first.store.release(Scope::Query(QueryId(1)));
    read.extend(blocks.try_collect::<Vec<_>>().await.unwrap());
    assert!(read == everything());
}

#[tokio::test]
async fn corruption_is_reported_although_there_is_a_replica() {
    let [first, second] = pair().await;
    let file = first.folder().join("2.segment");
    let mut bytes = fs::read(&file).unwrap();
    bytes[1_000] ^= 1;
    fs::write(file, bytes).unwrap();
    let read = read(&first.client, input_from(|_| vec![&first.remote, &second.remote])).await;
    assert_eq!(read.map(drop), Err(Fault::Corrupt(attempt(1, 0, 2)).at(&first.remote)));
}

#[tokio::test]
async fn a_write_goes_on_without_a_node_that_fails() {
    let (failing, mut healthy) = (Node::start(UNLIMITED).await, Node::start(UNLIMITED).await);
    healthy.client.patience = PATIENCE;
    let cases = [(0, Failure::Close, 1), (700_000, Failure::Close, MANY * 4), (700_000, Failure::Freeze, MANY * 4)];
    for (task, (bytes, failure, rows)) in (0..).zip(cases) {
        let relay = Relay::start(&failing.remote, bytes, failure).await;
        let (id, nodes) = (attempt(1, 0, task), [relay.address.as_str(), LOCAL]);
        assert_eq!(write(&healthy.client, &nodes, id, [(0, numbers(rows))]).await.unwrap().nodes, [LOCAL]);
        assert!(relay.failures() > 0);
        assert!(healthy.read(&healthy.remote, id, rows).await.unwrap() == [numbers(rows)]);
    }
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_full_disk_on_any_node_fails_the_write() {
    let (roomy, full) = (Node::start(UNLIMITED).await, Node::start(0).await);
    std::os::unix::fs::symlink("/dev/full", full.folder().join("0.segment")).unwrap();
    let nodes = [roomy.remote.as_str(), &full.remote];
    let error = write(&roomy.client, &nodes, attempt(1, 0, 0), [(0, numbers(10))]).await.unwrap_err();
    assert!(matches!(error, ShuffleError::Node { node, fault: Fault::DiskFull(_) } if node == full.remote));
}

#[tokio::test]
async fn a_task_that_names_no_node_is_an_error() {
    let client = Node::start(0).await.client;
    assert!(matches!(write(&client, &[], attempt(1, 0, 0), []).await, Err(ShuffleError::Request(_))));
    for input in [input_from(|_| Vec::new()), ShuffleInput { manifest: "junk".into(), ..ShuffleInput::default() }] {
        assert!(matches!(read(&client, input).await, Err(ShuffleError::Request(_))));
    }
}

/// Built afresh, so that its hash map has an order of its own.
fn annotated() -> RecordBatch {
    let metadata: HashMap<_, _> = (0..20).map(|key| (key.to_string(), String::new())).collect();
    let item = Field::new_list_field(DataType::Int64, true).with_metadata(metadata);
    batch_of(Arc::new(ListArray::new(item.into(), OffsetBuffer::from_lengths([3]), numbers(3).column(0).clone(), None)))
}

#[tokio::test]
async fn equal_outputs_have_equal_digests_wherever_they_go() {
    let (roomy, spilling) = (Node::start(UNLIMITED).await, Node::start(0).await);
    let digest = async |node: &Node, nodes: &[&str], task| {
        let blocks = [every_layout(200), every_layout(200).slice(3, 90), annotated(), numbers(MANY)];
        write(&node.client, nodes, attempt(task, 0, task as u32), blocks.map(|block| (1, block))).await.unwrap().digest
    };
    let expected = digest(&roomy, &[&roomy.remote], 0).await;
    assert!(expected.is_some());
    assert_eq!(digest(&spilling, &[LOCAL], 1).await, expected);
    assert_eq!(digest(&roomy, &[LOCAL, &spilling.remote], 2).await, expected);
    assert_eq!(digest(&roomy, &[LOCAL], 3).await, None);
}

#[tokio::test]
async fn outputs_that_a_reader_could_tell_apart_have_different_digests() {
    let node = Node::start(UNLIMITED).await;
    let no_columns = |rows| numbers(rows).project(&[]).unwrap();
    let outputs = [
        vec![],
        vec![(0, numbers(4))],
        vec![(1, numbers(4))],
        vec![(0, numbers(5).slice(1, 4))],
        vec![(0, batch_of(cast(numbers(4).column(0), &DataType::UInt64).unwrap()))],
        vec![(0, batch_of(Arc::new(Int64Array::from(vec![None, Some(1), Some(2), Some(3)]))))],
        vec![(0, numbers(4)), (0, numbers(4))],
        vec![(0, numbers(2)), (0, numbers(4).slice(2, 2))],
        vec![(0, numbers(4).slice(2, 2)), (0, numbers(2))],
        vec![(0, no_columns(4))],
        vec![(0, no_columns(5))],
    ];
    let mut digests = Vec::new();
    for (task, blocks) in (0..).zip(outputs) {
        let digest = write(&node.client, &[&node.remote], attempt(1, 0, task), blocks).await.unwrap().digest.unwrap();
        assert!(!digests.contains(&digest), "output {task}");
        digests.push(digest);
    }
}
