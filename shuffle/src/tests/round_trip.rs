//! What is written comes back, in order, wherever the node is and wherever it keeps the blocks.

use crate::ShuffleError;
use collet_proto::wire::{ShuffleInput, Stripe};
use std::ops::Range;

use arrow::array::RecordBatch;
use collet_proto::link::LOCAL;
use collet_proto::{QueryId, Scope};
use futures::{StreamExt, TryStreamExt};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use super::batches::every_layout;
use super::{DEADLINE, MANY, Node, UNLIMITED, attempt, input, numbers};
use crate::Written;

const BUCKETS: u32 = 4;
const ROWS: usize = 200;

#[derive(Debug)]
struct Case {
    columns: Vec<usize>,
    /// For each producer, its writes: a bucket, and a range of the rows of [`every_layout`].
    producers: Vec<Vec<(u32, Range<usize>)>>,
    reads: Vec<Range<u32>>,
}

fn cases(columns: usize) -> impl Strategy<Value = Case> {
    let write = (0..BUCKETS, 0..ROWS / 2, 0..ROWS / 2).prop_map(|(bucket, start, len)| (bucket, start..start + len));
    let read = (0..=BUCKETS, 0..=BUCKETS).prop_map(|(a, b)| a.min(b)..a.max(b));
    (vec(0..columns, 0..6), vec(vec(write, 0..8), 0..4), vec(read, 1..3)).prop_map(|(columns, producers, mut reads)| {
        reads.push(0..BUCKETS);
        Case { columns, producers, reads }
    })
}

/// Writes through one address and reads through both. Returns what each producer reported.
async fn run(case: &Case, source: &RecordBatch, node: &Node, address: &str) -> Vec<Written> {
    let slice = |rows: &Range<usize>| source.slice(rows.start, rows.len());
    let mut reports = Vec::new();
    for (task, writes) in (0..).zip(&case.producers) {
        let mut writer = node.writer(address, attempt(1, 0, task), BUCKETS);
        for (bucket, rows) in writes {
            writer.write(*bucket, slice(rows)).await.unwrap();
        }
        reports.push(writer.finish().await.unwrap());
    }
    for buckets in &case.reads {
        let mut expected = Vec::new();
        for writes in case.producers.iter().rev() {
            let mut writes = writes.clone();
            writes.retain(|(bucket, rows)| buckets.contains(bucket) && !rows.is_empty());
            writes.sort_by_key(|(bucket, _)| *bucket);
            expected.extend(writes.iter().map(|(_, rows)| slice(rows)));
        }
        let rows = reports.iter().flat_map(|report| buckets.clone().map(|bucket| report.rows[bucket as usize])).sum();
        // Alternating addresses makes the reader interleave two nodes.
        for first in 0..2 {
            let producer = |task: usize| (node.addresses()[(task + first) % 2], attempt(1, 0, task as u32));
            let producers: Vec<_> = (0..case.producers.len()).rev().map(producer).collect();
            let read = node.client.read(input(&producers, buckets.clone(), rows), source.schema());
            assert_eq!(read.try_collect::<Vec<_>>().await.unwrap(), expected);
        }
    }
    reports
}

/// Returns how many runs had blocks both in memory and on disk.
async fn run_everywhere(case: &Case, source: &RecordBatch) -> usize {
    let mut sizes = Vec::new();
    let mut mixed = 0;
    for address in 0..2 {
        let mut needed = 0;
        for mode in 0..3 {
            let budget = [UNLIMITED, needed / 2, 0][mode];
            let node = Node::start(budget).await;
            let reports = run(case, source, &node, node.addresses()[address]).await;
            let usage = node.store.usage();
            needed = needed.max(usage.memory_bytes);
            assert!(usage.memory_bytes <= budget);
            // Between the two, blocks that do not fit as they are may fit once encoded.
            assert!(mode == 1 || (usage.spill_bytes > 0) == (needed > budget));
            assert_eq!(usage.spill_bytes, reports.iter().map(|report| report.spill_bytes).sum::<u64>());
            mixed += usize::from(usage.memory_bytes > 0 && usage.spill_bytes > 0);
            sizes.push(reports.into_iter().map(|report| (report.rows, report.bytes)).collect::<Vec<_>>());
            node.store.release(Scope::Query(QueryId(1)));
            super::eventually(|| node.is_empty()).await;
        }
    }
    assert!(sizes.iter().all(|size| *size == sizes[0]), "{sizes:?}");
    mixed
}

#[test]
fn every_transport_and_budget_gives_the_same_batches_and_sizes() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let source = every_layout(ROWS);
    let mixed = std::cell::Cell::new(0);
    let config = Config { cases: 48, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    let outcome = TestRunner::new(config).run(&cases(source.num_columns()), |case| {
        let source = source.project(&case.columns).unwrap();
        mixed.set(mixed.get() + runtime.block_on(run_everywhere(&case, &source)));
        Ok(())
    });
    outcome.unwrap();
    assert!(mixed.get() > 10, "only {} runs were partly spilled", mixed.get());
}

#[tokio::test]
async fn a_block_may_exceed_a_message_and_the_whole_budget() {
    let large = numbers(MANY * 2);
    for budget in [UNLIMITED, 2_500_000, 0] {
        let node = Node::start(budget).await;
        for (task, address) in (0..).zip(node.addresses()) {
            let mut writer = node.writer(address, attempt(1, 0, task), 1);
            let batches = [numbers(3), large.clone(), numbers(5)];
            for batch in &batches {
                writer.write(0, batch.clone()).await.unwrap();
            }
            assert_eq!(writer.finish().await.unwrap().spill_bytes > 0, budget != UNLIMITED);
            for address in node.addresses() {
                assert!(node.read(address, attempt(1, 0, task), MANY * 2 + 8).await.unwrap() == batches);
            }
        }
        assert!(node.store.usage().memory_bytes <= budget);
    }
}

#[tokio::test]
async fn buckets_may_differ_in_schema() {
    let node = Node::start(0).await;
    let batches = [numbers(10), every_layout(10), numbers(10).project(&[]).unwrap()];
    for (task, address) in (0..).zip(node.addresses()) {
        let mut writer = node.writer(address, attempt(1, 0, task), 3);
        for bucket in [2, 0, 1, 1, 0, 2] {
            writer.write(bucket, batches[bucket as usize].clone()).await.unwrap();
        }
        writer.finish().await.unwrap();
        for (bucket, batch) in (0..).zip(&batches) {
            let input = input(&[(address, attempt(1, 0, task))], bucket..bucket + 1, 20);
            let read: Vec<_> = node.client.read(input, batch.schema()).try_collect().await.unwrap();
            assert_eq!(read, [batch.clone(), batch.clone()]);
        }
    }
}

#[tokio::test]
async fn inside_one_process_a_batch_passes_by_reference() {
    let node = Node::start(UNLIMITED).await;
    let batch = numbers(1_000);
    node.write(LOCAL, attempt(1, 0, 0), batch.clone()).await.unwrap();
    let read = node.read(LOCAL, attempt(1, 0, 0), 1_000).await.unwrap();
    assert!(std::sync::Arc::ptr_eq(read[0].column(0), batch.column(0)));
}

#[tokio::test]
async fn stalled_readers_hold_up_no_other_and_pin_nothing() {
    let node = Node::start(0).await;
    let mut writer = node.writer(&node.remote, attempt(1, 0, 0), 1);
    let block = numbers(MANY / 4);
    for _ in 0..32 {
        writer.write(0, block.clone()).await.unwrap();
    }
    let rows = writer.finish().await.unwrap().rows[0];
    let mut stalled = Vec::new();
    for address in node.addresses().repeat(20) {
        let mut read = node.client.read(input(&[(address, attempt(1, 0, 0))], 0..1, rows), block.schema());
        tokio::time::timeout(DEADLINE, read.next()).await.unwrap().unwrap().unwrap();
        stalled.push(read);
    }
    let read = tokio::time::timeout(DEADLINE, node.read(&node.remote, attempt(1, 0, 0), rows as i64));
    assert_eq!(read.await.unwrap().unwrap().len(), 32);

    node.store.release(Scope::Query(QueryId(1)));
    super::eventually(|| node.is_empty()).await;
    for read in stalled {
        let error = read.try_collect::<Vec<_>>().await.map(drop).unwrap_err();
        assert!(error.to_string().ends_with("the output of s0.t0#0 is missing"), "{error}");
    }
}

#[tokio::test]
async fn stripes_share_out_the_blocks_and_each_checks_the_whole_count() {
    // The third block takes several pieces.
    let sizes = [3, 5, MANY, 7, 11];
    for memory_bytes in [0, UNLIMITED] {
        let node = Node::start(memory_bytes).await;
        for (task, address) in (0..).zip(node.addresses()) {
            let mut writer = node.writer(address, attempt(1, 0, task), 1);
            for rows in sizes {
                writer.write(0, numbers(rows)).await.unwrap();
            }
            writer.finish().await.unwrap();
            let read = async |index, rows: i64| {
                let whole = input(&[(address, attempt(1, 0, task))], 0..1, rows as u64);
                let stripe = ShuffleInput { blocks: Some(Stripe { index, count: 2 }), ..whole };
                let blocks = node.client.read(stripe, numbers(0).schema());
                blocks.map_ok(|batch| batch.num_rows() as i64).try_collect::<Vec<_>>().await
            };
            assert_eq!(read(task, sizes.iter().sum()).await.unwrap(), [3, MANY, 11]);
            assert_eq!(read(1 - task, sizes.iter().sum()).await.unwrap(), [5, 7]);
            assert!(matches!(read(1, 12).await, Err(ShuffleError::RowCount { .. })));
        }
    }
}
