//! How queries share a node's memory, and what the node holds besides.

use bytes::Bytes;
use collet_proto::QueryId;
use collet_proto::link::LOCAL;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::{MANY, Node, UNLIMITED, attempt, numbers};
use crate::budget::Budget;
use crate::draft::Draft;
use crate::index::{Position, Stored};
use crate::piece;

const LIMIT: u64 = 100_000;

/// Takes all that `query` may have.
fn fill(budget: &mut Budget, query: u64) -> u64 {
    (0..).take_while(|_| budget.take(QueryId(query), 1)).count() as u64
}

#[test]
fn a_lone_query_gets_most_and_each_later_one_half_of_what_is_left() {
    let mut budget = Budget::new(LIMIT);
    assert_eq!([1, 2, 3].map(|query| fill(&mut budget, query)), [90_000, 5_000, 2_500]);
    budget.give_back(QueryId(1), 90_000);
    assert_eq!(fill(&mut budget, 2), 82_500);
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn the_budget_is_never_used_up(steps in vec((0..6_usize, 1..LIMIT / 4, prop::bool::weighted(0.1)), 0..200)) {
        let (mut budget, mut held) = (Budget::new(LIMIT), [0; 6]);
        for (query, bytes, ends) in steps {
            if ends {
                budget.give_back(QueryId(query as u64), std::mem::take(&mut held[query]));
            } else if budget.take(QueryId(query as u64), bytes) {
                held[query] += bytes;
            }
            prop_assert_eq!(budget.used(), held.iter().sum::<u64>());
            prop_assert!(budget.used() < LIMIT);
        }
    }
}

#[tokio::test]
async fn a_query_that_fills_a_node_does_not_send_a_small_one_to_disk() {
    for address in 0..2 {
        let node = Node::start(4_000_000).await;
        let address = node.addresses()[address];
        let mut writer = node.writer(address, attempt(1, 0, 0), 1);
        for _ in 0..1_000 {
            writer.write(0, numbers(1_000)).await.unwrap();
        }
        assert!(writer.finish().await.unwrap().spill_bytes > 0);
        assert!(node.store.usage().memory_bytes > 3_300_000);
        assert_eq!(node.write(address, attempt(2, 0, 0), numbers(20_000)).await.unwrap().spill_bytes, 0);
        assert!(node.write(address, attempt(3, 0, 0), numbers(MANY)).await.unwrap().spill_bytes > 0);
    }
}

#[tokio::test]
async fn a_node_pins_no_receive_buffer_and_little_for_a_spilled_piece() {
    for budget in [UNLIMITED, 0] {
        let node = Node::start(budget).await;
        let received = Bytes::from(vec![0; 2 * piece::CHUNK_BYTES]);
        let mut draft = Draft::begin(node.store.clone(), attempt(1, 0, 0), 1).unwrap();
        draft.put(piece::split(0, 0, 1, received.slice(..piece::CHUNK_BYTES))).await.unwrap();
        assert!(node.holds_data() && received.is_unique());
    }
    assert_eq!(size_of::<(Position, Stored)>(), 64);
}

#[tokio::test]
async fn an_output_is_read_back_whole_when_room_comes_and_goes() {
    let node = Node::start(1_000_000).await;
    let mut writer = node.writer(LOCAL, attempt(1, 0, 0), 1);
    // The large blocks spill, and each leaves a tail that waits for the disk while a small block is kept.
    let blocks = [MANY, 10, MANY + 1, 20].map(numbers);
    for block in &blocks {
        writer.write(0, block.clone()).await.unwrap();
    }
    assert!(writer.finish().await.unwrap().spill_bytes > 0 && node.store.usage().memory_bytes > 0);
    assert!(node.read(&node.remote, attempt(1, 0, 0), MANY * 2 + 31).await.unwrap() == blocks);
}
