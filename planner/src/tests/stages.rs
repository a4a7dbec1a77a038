//! Rules that add, share, cut short or take back whole stages.

use expect_test::expect;

use super::Outcome::{OutOfMemory, Rows};
use super::{CLUSTER, Case, check_fires, check_idle};
use crate::Cluster;
use crate::rules::Rule;

const SORT: &str = "SELECT id FROM sales ORDER BY amount DESC";
const SORT_LINES: &[&str] = &["Scan", "Read", "Sort", "Top"];

#[test]
fn range_sort_stores_samples_divides_and_sorts() {
    check_fires(
        Rule::RangeSort,
        Case::new(SORT, SORT_LINES),
        expect![[r#"
            stage 1 broadcast: Scan sales
            stage 2 sample: Read stage 1
            stage 3 range: Read stage 1
            stage 4 result: Sort by amount DESC NULLS FIRST
            stage 4 result: Read stage 3
            -- without range_sort
            stage 1 gather: Scan sales
            stage 2 result: Sort by amount DESC NULLS FIRST
            stage 2 result: Read stage 1
        "#]],
    );
}

#[test]
fn range_sort_leaves_a_sort_that_turns_out_small_to_one_task() {
    let case = Case::new(SORT, SORT_LINES).set("task_bytes", "10000").when("Scan sales", Rows(10));
    expect![[r#"
        stage 1 broadcast: Scan sales
        stage 2 result: Sort by amount DESC NULLS FIRST
        stage 2 result: Read stage 1
    "#]]
    .assert_eq(&case.text());
}

#[test]
fn range_sort_leaves_a_top_k() {
    check_idle(
        Rule::RangeSort,
        Case::new(&format!("{SORT} LIMIT 5"), SORT_LINES),
        expect![[r#"
            stage 1 gather: Top 5 by amount DESC NULLS FIRST
            stage 1 gather: Scan sales
            stage 2 result: Top 5 by amount DESC NULLS FIRST
            stage 2 result: Read stage 1
        "#]],
    );
}

const LIMIT_LINES: &[&str] = &["Limit", "Top", "Enough"];

#[test]
fn early_limit_counts_the_offset_too() {
    check_fires(
        Rule::EarlyLimit,
        Case::new("SELECT id FROM sales LIMIT 5 OFFSET 2", LIMIT_LINES),
        expect![[r#"
            stage 1 gather: Limit 7
            stage 1 gather: Enough at 7 rows
            stage 2 result: Limit 5 offset 2
            -- without early_limit
            stage 1 gather: Limit 7
            stage 2 result: Limit 5 offset 2
        "#]],
    );
}

#[test]
fn early_limit_lets_a_top_k_see_every_row() {
    check_idle(
        Rule::EarlyLimit,
        Case::new(&format!("{SORT} LIMIT 5"), LIMIT_LINES),
        expect![[r#"
            stage 1 gather: Top 5 by amount DESC NULLS FIRST
            stage 2 result: Top 5 by amount DESC NULLS FIRST
        "#]],
    );
}

#[test]
fn early_limit_needs_more_than_an_offset() {
    check_idle(
        Rule::EarlyLimit,
        Case::new("SELECT id FROM sales OFFSET 2", LIMIT_LINES),
        expect![[r#"
            stage 2 result: Limit all offset 2
        "#]],
    );
}

fn twice(query: &str) -> Case {
    Case::new(&format!("WITH t AS ({query}) SELECT * FROM t a JOIN t b ON a.item = b.n"), &["Scan"])
        .without(Rule::KeyFilter)
}

#[test]
fn shared_subplan_scans_once() {
    check_fires(
        Rule::SharedSubplan,
        twice("SELECT item, sum(amount) AS n FROM sales GROUP BY item"),
        expect![[r#"
            stage 1 hash: Scan sales
            -- without shared_subplan
            stage 1 hash: Scan sales
            stage 3 hash: Scan sales
        "#]],
    );
}

#[test]
fn shared_subplan_does_not_store_a_plain_scan() {
    check_idle(
        Rule::SharedSubplan,
        twice("SELECT item, amount AS n FROM sales"),
        expect![[r#"
            stage 1 broadcast: Scan sales
            stage 2 result: Scan sales
        "#]],
    );
}

#[test]
fn shared_subplan_draws_random_numbers_for_each_use() {
    check_idle(
        Rule::SharedSubplan,
        twice("SELECT item, sum(random()) AS n FROM sales GROUP BY item"),
        expect![[r#"
            stage 1 hash: Scan sales
            stage 3 hash: Scan sales
        "#]],
    );
}

/// The stage with the join runs out of memory `failures` times.
fn failing(sql: &str, failures: usize) -> Case {
    let case = Case::new(sql, &["* memory_fallback", "Join", "Aggregate"]);
    (0..failures).fold(case, |case, _| case.when("Join", OutOfMemory))
}

const JOIN: &str = "SELECT amount, reason FROM sales JOIN refunds ON id = sale";

#[test]
fn memory_fallback_first_partitions_a_broadcast_that_nearly_filled_its_budget() {
    let case = Case { cluster: Cluster { executor_memory: 8 << 20, ..CLUSTER }, ..failing(JOIN, 1) };
    check_fires(
        Rule::MemoryFallback,
        case,
        expect![[r#"
            stage 2 result: Join Inner, broadcast, on sale = id
            stage 3 hash: * memory_fallback: stage 2 ran out of memory, so the rest is planned with smaller broadcasts and buckets
            stage 5 result: Join Inner, partitioned, on sale = id
            -- without memory_fallback
            stage 2 result: Join Inner, broadcast, on sale = id
            the query fails
        "#]],
    );
}

#[test]
fn memory_fallback_then_spills_whatever_strategy_was_forced() {
    check_fires(
        Rule::MemoryFallback,
        failing(JOIN, 2).set("join_strategy", "broadcast"),
        expect![[r#"
            stage 2 result: Join Inner, broadcast, on sale = id
            stage 3 result: * memory_fallback: stage 2 ran out of memory, so the rest is planned with smaller broadcasts and buckets
            stage 3 result: Join Inner, broadcast, on sale = id
            stage 4 hash: * memory_fallback: stage 3 ran out of memory, so the rest is planned with joins that can spill
            stage 6 result: Join Inner, partitioned, on sale = id
            stage 6 result: * memory_fallback: a broadcast join cannot spill
            -- without memory_fallback
            stage 2 result: Join Inner, broadcast, on sale = id
            the query fails
        "#]],
    );
}

#[test]
fn memory_fallback_gives_up_when_a_spilling_join_fails() {
    expect![[r#"
        stage 2 result: Join Inner, broadcast, on sale = id
        stage 3 result: * memory_fallback: stage 2 ran out of memory, so the rest is planned with smaller broadcasts and buckets
        stage 3 result: Join Inner, broadcast, on sale = id
        stage 4 hash: * memory_fallback: stage 3 ran out of memory, so the rest is planned with joins that can spill
        stage 6 result: Join Inner, partitioned, on sale = id
        stage 6 result: * memory_fallback: a broadcast join cannot spill
        the query fails
    "#]].assert_eq(&failing(JOIN, 3).text());
}

#[test]
fn memory_fallback_spills_a_join_without_keys_in_one_task() {
    let sql = "SELECT amount, weight FROM sales JOIN items ON item < item_id";
    check_fires(
        Rule::MemoryFallback,
        failing(sql, 2),
        expect![[r#"
            stage 2 result: Join Inner, broadcast, where item < item_id
            stage 3 result: * memory_fallback: stage 2 ran out of memory, so the rest is planned with smaller broadcasts and buckets
            stage 3 result: Join Inner, broadcast, where item < item_id
            stage 4 gather: * memory_fallback: stage 3 ran out of memory, so the rest is planned with joins that can spill
            stage 5 result: Join Inner, local, where item < item_id
            stage 5 result: * memory_fallback: a broadcast join cannot spill
            -- without memory_fallback
            stage 2 result: Join Inner, broadcast, where item < item_id
            the query fails
        "#]],
    );
}

#[test]
fn memory_fallback_takes_back_both_halves_of_an_aggregate() {
    let sql = "SELECT reason, sum(amount) FROM sales JOIN refunds ON id = sale GROUP BY reason";
    check_fires(
        Rule::MemoryFallback,
        failing(sql, 1),
        expect![[r#"
            stage 2 hash: Aggregate partial by reason: sum = sum(amount)
            stage 2 hash: Join Inner, broadcast, on sale = id
            stage 3 hash: * memory_fallback: stage 2 ran out of memory, so the rest is planned with smaller broadcasts and buckets
            stage 3 hash: Aggregate partial by reason: sum = sum(amount)
            stage 3 hash: Join Inner, broadcast, on sale = id
            stage 4 result: Aggregate final by reason: sum = sum(amount)
            -- without memory_fallback
            stage 2 hash: Aggregate partial by reason: sum = sum(amount)
            stage 2 hash: Join Inner, broadcast, on sale = id
            the query fails
        "#]],
    );
}

#[test]
fn memory_fallback_waits_for_a_failure() {
    check_idle(
        Rule::MemoryFallback,
        failing(JOIN, 0),
        expect![[r#"
            stage 2 result: Join Inner, broadcast, on sale = id
        "#]],
    );
}
