//! Which scans the keys of a finished stage may reach. Crossing the wrong operator gives a wrong answer.

use expect_test::expect;

use super::Outcome::Rows;
use super::{Case, check_fires, check_idle};
use crate::rules::Rule;

const ITEMS: &str = "(SELECT item_id FROM items WHERE weight % 50 = 1) i";

/// `items` finishes first, with ten rows.
fn case(sql: &str) -> Case {
    Case::new(sql, &["Scan sales", "Scan items"]).when("Scan items", Rows(10))
}

fn joined_with(sales: &str) -> Case {
    case(&format!("SELECT * FROM ({sales}) s JOIN {ITEMS} ON item = item_id"))
}

#[test]
fn reaches_the_other_side_of_a_join() {
    check_fires(
        Rule::KeyFilter,
        joined_with("SELECT item FROM sales"),
        expect![[r#"
            stage 1 broadcast: Scan items where weight % Int64(50) = Int64(1)
            stage 2 result: Scan sales; key_filter: item is among item_id of stage 1, 10 rows
            -- without key_filter
            stage 1 broadcast: Scan items where weight % Int64(50) = Int64(1)
            stage 2 result: Scan sales
        "#]],
    );
}

#[test]
fn crosses_a_group_key() {
    check_fires(
        Rule::KeyFilter,
        joined_with("SELECT item, sum(amount) FROM sales GROUP BY item"),
        expect![[r#"
            stage 1 broadcast: Scan items where weight % Int64(50) = Int64(1)
            stage 2 hash: Scan sales; key_filter: item is among item_id of stage 1, 10 rows
            -- without key_filter
            stage 1 broadcast: Scan items where weight % Int64(50) = Int64(1)
            stage 2 hash: Scan sales
        "#]],
    );
}

#[test]
fn crosses_a_windows_partition_key() {
    let sales = "SELECT item, sum(amount) OVER (PARTITION BY item ORDER BY id) FROM sales";
    check_fires(
        Rule::KeyFilter,
        joined_with(sales),
        expect![[r#"
            stage 1 broadcast: Scan items where weight % Int64(50) = Int64(1)
            stage 2 hash: Scan sales; key_filter: item is among item_id of stage 1, 10 rows
            -- without key_filter
            stage 1 broadcast: Scan items where weight % Int64(50) = Int64(1)
            stage 2 hash: Scan sales
        "#]],
    );
}

#[test]
fn is_not_made_of_nearly_every_key() {
    let case = Case::new("SELECT id FROM sales JOIN items ON item = item_id", &["Scan"]);
    check_idle(
        Rule::KeyFilter,
        case.when("Scan items", Rows(1000)),
        expect![[r#"
            stage 1 broadcast: Scan items
            stage 2 result: Scan sales
        "#]],
    );
}

#[test]
fn does_not_cross_a_limit() {
    check_idle(
        Rule::KeyFilter,
        joined_with("SELECT item FROM sales LIMIT 50000"),
        expect![[r#"
            stage 1 broadcast: Scan items where weight % Int64(50) = Int64(1)
            stage 2 gather: Scan sales
        "#]],
    );
}

#[test]
fn does_not_cross_a_top_k() {
    check_idle(
        Rule::KeyFilter,
        joined_with("SELECT item FROM sales ORDER BY amount LIMIT 200"),
        expect![[r#"
            stage 1 broadcast: Scan items where weight % Int64(50) = Int64(1)
            stage 2 gather: Scan sales
        "#]],
    );
}

#[test]
fn does_not_cross_grouping_sets() {
    let sales = "SELECT item, shop, sum(amount) FROM sales GROUP BY ROLLUP (item, shop)";
    check_idle(
        Rule::KeyFilter,
        joined_with(sales),
        expect![[r#"
            stage 1 broadcast: Scan items where weight % Int64(50) = Int64(1)
            stage 2 hash: Scan sales
        "#]],
    );
}

#[test]
fn reaches_both_scans_of_a_window_that_became_a_join() {
    let sales = "SELECT item, sum(amount) OVER (PARTITION BY item) FROM sales";
    check_fires(
        Rule::KeyFilter,
        joined_with(sales),
        expect![[r#"
        stage 1 broadcast: Scan items where weight % Int64(50) = Int64(1)
        stage 2 hash: Scan sales; key_filter: item#3 is among item_id of stage 1, 10 rows
        stage 4 result: Scan sales; key_filter: item#2 is among item_id of stage 1, 10 rows
        -- without key_filter
        stage 1 broadcast: Scan items where weight % Int64(50) = Int64(1)
        stage 2 hash: Scan sales
        stage 4 result: Scan sales
    "#]],
    );
}

#[test]
fn does_not_cross_a_window_over_other_keys() {
    let sales = "SELECT item, sum(amount) OVER (PARTITION BY shop ORDER BY id) FROM sales";
    check_idle(
        Rule::KeyFilter,
        joined_with(sales),
        expect![[r#"
            stage 1 broadcast: Scan items where weight % Int64(50) = Int64(1)
            stage 2 hash: Scan sales
        "#]],
    );
}

#[test]
fn does_not_come_from_a_join_where_nulls_are_equal() {
    let sql = format!("SELECT id FROM sales JOIN {ITEMS} ON item IS NOT DISTINCT FROM item_id");
    check_idle(
        Rule::KeyFilter,
        case(&sql),
        expect![[r#"
            stage 1 broadcast: Scan items where weight % Int64(50) = Int64(1)
            stage 2 result: Scan sales
        "#]],
    );
}

#[test]
fn never_reaches_a_side_whose_unmatched_rows_are_kept() {
    let kinds = ["INNER", "LEFT", "RIGHT", "FULL", "LEFT SEMI", "RIGHT SEMI", "LEFT ANTI", "RIGHT ANTI"];
    let joins = kinds.map(|kind| (kind, format!("SELECT * FROM sales {kind} JOIN {ITEMS} ON item = item_id")));
    let others = [
        (
            "mark",
            format!("SELECT id FROM sales WHERE id = shop OR EXISTS (SELECT 1 FROM {ITEMS} WHERE item = item_id)"),
        ),
        ("NOT IN", format!("SELECT id FROM sales WHERE item NOT IN (SELECT item_id FROM {ITEMS})")),
    ];
    let line = |(kind, sql): (&str, String)| {
        let is_filtered = case(&sql).text().contains("key_filter");
        format!("sales {kind} items: sales is {}\n", if is_filtered { "filtered" } else { "whole" })
    };
    expect![[r#"
        sales INNER items: sales is filtered
        sales LEFT items: sales is whole
        sales RIGHT items: sales is filtered
        sales FULL items: sales is whole
        sales LEFT SEMI items: sales is filtered
        sales RIGHT SEMI items: sales is filtered
        sales LEFT ANTI items: sales is whole
        sales RIGHT ANTI items: sales is filtered
        sales mark items: sales is whole
        sales NOT IN items: sales is whole
    "#]]
    .assert_eq(&joins.into_iter().chain(others).map(line).collect::<String>());
}
