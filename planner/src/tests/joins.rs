//! The order of joins, their strategy, and the samples and empty stages that change them.

use expect_test::expect;
use itertools::Itertools;

use super::Outcome::Rows;
use super::{Case, check_fires, check_idle};
use crate::rules::Rule;

/// Joins the two large tables first, though the small one would remove most of their rows.
const BAD_ORDER: &str = "SELECT id FROM sales JOIN refunds ON id = sale JOIN shops ON shop = shop_id WHERE town = 3";
/// The filter on `items` is one that no footer can judge.
const STAR: &str =
    "SELECT id FROM sales JOIN shops ON shop = shop_id JOIN items ON item = item_id WHERE town < 3 AND weight % 7 <> 1";
const PICKED_ITEMS: &str = "SELECT id FROM sales JOIN items ON item = item_id WHERE weight % 7 = 1";

#[test]
fn join_order_puts_the_selective_join_first() {
    let case = Case::new(BAD_ORDER, &["* join_order", "Join"]).without(Rule::JoinReorder);
    check_fires(
        Rule::JoinOrder,
        case,
        expect![[r#"
            stage 1 broadcast: * join_order: ((sales, refunds), shops) at a cost of _ becomes ((shops, sales), refunds) at a cost of _
            stage 2 broadcast: Join Inner, broadcast, on shop_id = shop
            stage 4 result: Join Inner, broadcast, on id = sale
            -- without join_order
            stage 4 result: Join Inner, broadcast, on shop_id = shop
            stage 4 result: Join Inner, broadcast, on id = sale
        "#]],
    );
}

#[test]
fn join_order_leaves_a_good_order_alone() {
    let sql = "SELECT id FROM sales JOIN shops ON shop = shop_id JOIN refunds ON id = sale WHERE town = 3";
    check_idle(
        Rule::JoinOrder,
        Case::new(sql, &["* join_order", "Join"]),
        expect![[r#"
            stage 2 broadcast: Join Inner, broadcast, on shop_id = shop
            stage 4 result: Join Inner, broadcast, on id = sale
        "#]],
    );
}

#[test]
fn join_order_keeps_the_written_order_when_told_to() {
    let case = Case::new(BAD_ORDER, &["* join_", "Join"]).set("join_order", "written");
    check_idle(
        Rule::JoinOrder,
        case,
        expect![[r#"
            stage 4 result: Join Inner, broadcast, on shop_id = shop
            stage 4 result: Join Inner, broadcast, on id = sale
        "#]],
    );
}

#[test]
fn join_order_moves_an_inner_join_below_an_outer_semi_or_anti_join() {
    let orders = ["LEFT", "LEFT SEMI", "LEFT ANTI"].map(|kind| {
        let sql = BAD_ORDER.replace("JOIN refunds", &format!("{kind} JOIN refunds"));
        Case::new(&sql, &["Join"]).without(Rule::JoinReorder).text()
    });
    expect![[r#"
        stage 2 broadcast: Join Inner, broadcast, on shop_id = shop
        stage 4 result: Join Right, broadcast, on sale = id
        --
        stage 2 broadcast: Join Inner, broadcast, on shop_id = shop
        stage 4 result: Join LeftSemi, broadcast, on id = sale
        --
        stage 2 broadcast: Join Inner, broadcast, on shop_id = shop
        stage 4 result: Join RightAnti, broadcast, on sale = id
    "#]]
    .assert_eq(&orders.join("--\n"));
}

#[test]
fn join_order_moves_nothing_into_the_side_that_may_be_null_or_across_a_full_join() {
    // Either way `shops` would first narrow down `sales`, if that were legal.
    let null_side = "refunds LEFT JOIN sales ON id = sale JOIN shops ON coalesce(shop, 0) = shop_id";
    let full = "sales FULL JOIN refunds ON id = sale JOIN shops ON coalesce(shop, 0) = shop_id";
    for (tables, kinds) in [(null_side, ["Left", "Right"]), (full, ["Full"; 2])] {
        let case =
            Case::new(&format!("SELECT id FROM {tables} WHERE town = 3"), &["* join_order", "* join_reorder", "Join"]);
        let plan = case.text();
        assert!(!plan.contains("order:") && kinds.iter().any(|kind| plan.contains(kind)), "{plan}");
    }
}

#[test]
fn join_order_finds_the_selective_end_of_a_chain_too_long_to_search_in_full() {
    let joins = (1..14).map(|n| format!("JOIN sales s{n} ON s{}.amount = s{n}.id", n - 1)).join(" ");
    let sql = format!("SELECT s0.id FROM sales s0 {joins} JOIN shops ON s13.shop = shop_id WHERE shop_id = 3");
    let case = Case::new(&sql, &["* join_order", "Join"]).without(Rule::JoinReorder).without(Rule::Sample);
    let (on, off) = (case.text(), case.without(Rule::JoinOrder).text());

    assert_eq!(on.matches(", on ").count(), 14, "a join lost its keys:\n{on}");
    assert!(on.contains("* join_order: "), "the order was kept:\n{on}");
    // The join of `s0` with `s1` is the furthest from the filter. It is written first, and should run last.
    let last = on.lines().find(|line| line.contains("result: Join")).unwrap();
    assert!(last.ends_with("on id#2 = amount") || last.ends_with("on amount = id#2"), "{on}");
    assert!(!off.contains("join_order"), "{off}");
}

fn star(items: u64) -> Case {
    let case = Case::new(STAR, &["* join_reorder", "Join"]).without(Rule::KeyFilter).without(Rule::JoinOrder);
    case.when("Scan shops", Rows(30)).when("Scan items", Rows(items))
}

#[test]
fn join_reorder_follows_a_measurement() {
    check_fires(
        Rule::JoinReorder,
        star(2),
        expect![[r#"
            stage 3 result: * join_reorder: ((sales, stage 1), stage 2) at a cost of _ becomes ((stage 2, sales), stage 1) at a cost of _
            stage 3 result: Join Inner, broadcast, on shop_id = shop
            stage 3 result: Join Inner, broadcast, on item_id = item
            -- without join_reorder
            stage 3 result: Join Inner, broadcast, on item_id = item
            stage 3 result: Join Inner, broadcast, on shop_id = shop
        "#]],
    );
}

#[test]
fn join_reorder_keeps_an_order_that_the_measurements_bear_out() {
    check_idle(
        Rule::JoinReorder,
        star(860),
        expect![[r#"
            stage 3 result: Join Inner, broadcast, on item_id = item
            stage 3 result: Join Inner, broadcast, on shop_id = shop
        "#]],
    );
}

#[test]
fn join_reorder_needs_adaptive() {
    check_idle(
        Rule::JoinReorder,
        star(2).set("adaptive", "false"),
        expect![[r#"
            stage 3 result: Join Inner, broadcast, on item_id = item
            stage 3 result: Join Inner, broadcast, on shop_id = shop
        "#]],
    );
}

fn strategy(limit: &str, items: u64) -> Case {
    let case = Case::new(PICKED_ITEMS, &["Join", "* join_strategy", "* build side", "* set by"]);
    case.set("broadcast_bytes", limit).when("Scan items", Rows(items))
}

#[test]
fn join_strategy_broadcasts_a_side_that_turns_out_small() {
    check_fires(
        Rule::JoinStrategy,
        strategy("20", 2),
        expect![[r#"
            stage 2 result: Join Inner, broadcast, on item_id = item
            stage 2 result: * join_strategy: build side estimated at _, measured 16 B, within the limit of 20 B
            -- without join_strategy
            stage 3 result: Join Inner, partitioned, on item_id = item
            stage 3 result: * build side estimated at _, over the limit of 20 B
        "#]],
    );
}

#[test]
fn join_strategy_partitions_a_side_that_turns_out_large() {
    check_fires(
        Rule::JoinStrategy,
        strategy("7900", 1000).when("Read stage 1", Rows(1000)),
        expect![[r#"
            stage 4 result: Join Inner, partitioned, on item_id = item
            stage 4 result: * join_strategy: build side estimated at _, measured 7.8 KiB, over the limit of 7.7 KiB
            -- without join_strategy
            stage 2 result: Join Inner, broadcast, on item_id = item
            stage 2 result: * build side estimated at _, within the limit of 7.7 KiB
        "#]],
    );
}

#[test]
fn join_strategy_keeps_a_choice_that_the_measurement_bears_out() {
    check_idle(
        Rule::JoinStrategy,
        Case { shown: &["Join"], ..strategy("7900", 140) },
        expect![[r#"
            stage 2 result: Join Inner, broadcast, on item_id = item
        "#]],
    );
}

#[test]
fn join_strategy_yields_to_the_user() {
    check_idle(
        Rule::JoinStrategy,
        strategy("20", 2).set("join_strategy", "partitioned"),
        expect![[r#"
            stage 3 result: Join Inner, partitioned, on item_id = item
            stage 3 result: * set by collet.join_strategy
        "#]],
    );
}

fn partitioned(sql: &str) -> String {
    Case::new(sql, &["Scan", "Read", "Join", "Aggregate"])
        .set("join_strategy", "partitioned")
        .without(Rule::KeyFilter)
        .text()
}

#[test]
fn an_aggregate_by_a_joins_key_reuses_its_partitioning() {
    expect![[r#"
        stage 1 hash: Scan refunds
        stage 2 hash: Scan sales
        stage 3 result: Aggregate by sale: sum = sum(amount)
        stage 3 result: Join Inner, partitioned, on sale = id
        stage 3 result: Read stage 1
        stage 3 result: Read stage 2
    "#]]
    .assert_eq(&partitioned("SELECT sale, sum(amount) FROM sales JOIN refunds ON id = sale GROUP BY sale"));
}

#[test]
fn a_second_join_on_the_same_key_reuses_the_partitioning() {
    let sql = "SELECT amount, reason, weight FROM sales LEFT JOIN refunds ON id = sale LEFT JOIN items ON id = item_id";
    expect![[r#"
        stage 1 hash: Scan items
        stage 2 hash: Scan refunds
        stage 3 hash: Scan sales
        stage 4 result: Join Right, partitioned, on item_id = id
        stage 4 result: Read stage 1
        stage 4 result: Join Right, partitioned, on sale = id
        stage 4 result: Read stage 2
        stage 4 result: Read stage 3
    "#]]
    .assert_eq(&partitioned(sql));
}

#[test]
fn a_key_that_an_outer_join_may_blank_is_partitioned_again() {
    let sql = "SELECT sale, sum(amount) FROM sales LEFT JOIN refunds ON id = sale GROUP BY sale";
    expect![[r#"
        stage 1 hash: Scan refunds
        stage 2 hash: Scan sales
        stage 3 hash: Aggregate partial by sale: sum = sum(amount)
        stage 3 hash: Join Right, partitioned, on sale = id
        stage 3 hash: Read stage 1
        stage 3 hash: Read stage 2
        stage 4 result: Aggregate final by sale: sum = sum(amount)
        stage 4 result: Read stage 3
    "#]]
    .assert_eq(&partitioned(sql));
}

const SAMPLE_LINES: &[&str] = &["* sample", "Scan", "Join"];

#[test]
fn sample_shows_that_the_large_table_is_the_one_to_build_from() {
    let sql = "SELECT id FROM sales JOIN refunds ON id = sale WHERE amount % 7 <> 1";
    let case = Case::new(sql, SAMPLE_LINES).without(Rule::KeyFilter);
    let on = case.clone().when("Scan sales", Rows(5)).text();
    expect![[r#"
        stage 1 sample: Scan sales where amount % Int64(7) != Int64(1)
        stage 2 broadcast: * sample: the filter on sales keeps about 40 rows, estimated at _
        stage 2 broadcast: Scan sales where amount % Int64(7) != Int64(1)
        stage 3 result: Join Inner, broadcast, on id = sale
        stage 3 result: Scan refunds
    "#]]
    .assert_eq(&on);
    check_fires(
        Rule::Sample,
        Case { shown: &["Scan"], ..case },
        expect![[r#"
            stage 1 sample: Scan sales where amount % Int64(7) != Int64(1)
            stage 2 broadcast: Scan refunds
            stage 3 result: Scan sales where amount % Int64(7) != Int64(1)
            -- without sample
            stage 1 broadcast: Scan refunds
            stage 2 result: Scan sales where amount % Int64(7) != Int64(1)
        "#]],
    );
}

#[test]
fn sample_needs_a_filter() {
    let case = Case::new("SELECT id FROM sales JOIN refunds ON id = sale", SAMPLE_LINES);
    check_idle(
        Rule::Sample,
        case.without(Rule::KeyFilter),
        expect![[r#"
            stage 1 broadcast: Scan refunds
            stage 2 result: Join Inner, broadcast, on sale = id
            stage 2 result: Scan sales
        "#]],
    );
}

#[test]
fn sample_needs_a_join() {
    check_idle(
        Rule::Sample,
        Case::new("SELECT id FROM sales WHERE amount % 7 <> 1", SAMPLE_LINES),
        expect![[r#"
            stage 1 result: Scan sales where amount % Int64(7) != Int64(1)
        "#]],
    );
}

#[test]
fn sample_needs_many_row_groups() {
    let case = Case::new("SELECT sale FROM refunds JOIN shops ON sale = shop_id WHERE reason % 2 = 1", SAMPLE_LINES);
    check_idle(
        Rule::Sample,
        case.without(Rule::KeyFilter),
        expect![[r#"
            stage 1 broadcast: Scan shops
            stage 2 result: Join Inner, broadcast, on shop_id = sale
            stage 2 result: Scan refunds where reason % Int64(2) = Int64(1)
        "#]],
    );
}

fn with_items(sql: &str, items: u64) -> Case {
    Case::new(sql, &["* empty_stage", "Scan", "Join"]).without(Rule::KeyFilter).when("Scan items", Rows(items))
}

#[test]
fn empty_stage_skips_the_other_side_of_a_join() {
    check_fires(
        Rule::EmptyStage,
        with_items(PICKED_ITEMS, 0),
        expect![[r#"
            stage 1 broadcast: Scan items where weight % Int64(7) = Int64(1)
            stage 2 result: * empty_stage: stage 1 has no rows, so Join Inner, on item = item_id has none
            -- without empty_stage
            stage 1 broadcast: Scan items where weight % Int64(7) = Int64(1)
            stage 2 result: Join Inner, broadcast, on item_id = item
            stage 2 result: Scan sales
        "#]],
    );
}

#[test]
fn empty_stage_needs_no_rows_at_all() {
    check_idle(
        Rule::EmptyStage,
        with_items(PICKED_ITEMS, 1),
        expect![[r#"
            stage 1 broadcast: Scan items where weight % Int64(7) = Int64(1)
            stage 2 result: Join Inner, broadcast, on item_id = item
            stage 2 result: Scan sales
        "#]],
    );
}

#[test]
fn empty_stage_keeps_a_join_that_keeps_the_other_side() {
    for kind in ["LEFT", "FULL", "LEFT ANTI"] {
        let text = with_items(&format!("SELECT id FROM sales {kind} JOIN items ON item = item_id"), 0).text();
        assert!(text.contains("Scan sales") && !text.contains("empty_stage"), "{kind}\n{text}");
    }
}

#[test]
fn empty_stage_knows_that_a_count_of_nothing_is_a_row() {
    let sql = "SELECT id FROM sales JOIN (SELECT count(*) AS n FROM items WHERE weight % 7 = 1) i ON item = n";
    check_idle(
        Rule::EmptyStage,
        with_items(sql, 0),
        expect![[r#"
            stage 1 gather: Scan items where weight % Int64(7) = Int64(1)
            stage 3 result: Join Inner, broadcast, on count = item
            stage 3 result: Scan sales
        "#]],
    );
}
