//! Rules that put a cheaper computation in the place of a top-k, an aggregate or a window.

use expect_test::expect;

use super::{Case, check_fires, check_idle};
use crate::rules::Rule;

#[track_caller]
fn assert_idle(rule: Rule, queries: &[&str]) {
    for sql in queries {
        let case = Case::new(sql, &[""]);
        assert_eq!(case.text(), case.without(rule).text(), "{rule} fired on {sql}");
    }
}

#[test]
fn top_bound_scans_the_key_first_and_counts_the_offset() {
    let case =
        Case::new("SELECT * FROM events ORDER BY at DESC, a LIMIT 5 OFFSET 2", &["Scan", "Top", "Limit", "* top"]);
    check_fires(
        Rule::TopBound,
        case,
        expect![[r#"
        stage 1 gather: * top_bound: whole rows take 5 times what finding at does
        stage 1 gather: Top 7 by at DESC NULLS FIRST
        stage 1 gather: Scan events
        stage 2 scalar: Limit 2
        stage 2 scalar: Limit 1 offset 6
        stage 2 scalar: Top 7 by at DESC NULLS FIRST
        stage 3 gather: Top 7 by at DESC NULLS FIRST, a ASC NULLS LAST
        stage 3 gather: Scan events where (subquery 0) IS NULL OR at >= (subquery 0) OR at IS NULL
        stage 4 result: Limit 5 offset 2
        stage 4 result: Top 7 by at DESC NULLS FIRST, a ASC NULLS LAST
        -- without top_bound
        stage 1 gather: Top 7 by at DESC NULLS FIRST, a ASC NULLS LAST
        stage 1 gather: Scan events
        stage 2 result: Limit 5 offset 2
        stage 2 result: Top 7 by at DESC NULLS FIRST, a ASC NULLS LAST
    "#]],
    );
}

#[test]
fn top_bound_needs_a_dear_payload_a_sharp_bound_and_no_error_to_hide() {
    assert_idle(
        Rule::TopBound,
        &[
            "SELECT at, a FROM events ORDER BY at LIMIT 5",
            "SELECT * FROM events ORDER BY kind, at LIMIT 5",
            "SELECT * FROM events ORDER BY at + random() LIMIT 5",
            "SELECT * FROM events WHERE random() < 0.5 ORDER BY at LIMIT 5",
            "SELECT *, 1 / kind FROM events ORDER BY at LIMIT 5",
            "SELECT * FROM events ORDER BY at, 1 / kind LIMIT 5",
        ],
    );
}

#[test]
fn group_once_combines_the_finest_groups() {
    let sql = "SELECT kind, at % 2, count(*), avg(a) FROM events GROUP BY CUBE (kind, at % 2)";
    check_fires(
        Rule::GroupOnce,
        Case::new(sql, &["Aggregate partial", "* group"]),
        expect![[r#"
            stage 1 hash: * group_once: 4 grouping sets come from one aggregate, of groups estimated at _
            stage 1 hash: Aggregate partial by kind#2, events: count#2 = count(Int64(1)), sum#2 = sum(CAST(a AS Float64)), count#3 = count(CAST(a AS Float64))
            stage 2 hash: Aggregate partial by CUBE (kind#2, events): sum = sum(count#2), sum#3 = sum(sum#2), sum#4 = sum(count#3)
            -- without group_once
            stage 1 hash: Aggregate partial by CUBE (kind#2, events): count = count(Int64(1)), avg = avg(CAST(a AS Float64))
        "#]],
    );
}

#[test]
fn group_once_makes_each_level_of_a_large_rollup_from_the_last() {
    let sql = "SELECT a, b, c, sum(d) FROM events GROUP BY ROLLUP (a, b, c)";
    check_fires(
        Rule::GroupOnce,
        Case::new(sql, &["Aggregate partial", "Union", "* group"]),
        expect![[r#"
        stage 1 hash: Aggregate partial by a#2, b#2, c#2: sum#2 = sum(d)
        stage 3 hash: Aggregate partial by a#5, b#5: sum#7 = sum(sum#6)
        stage 5 hash: Aggregate partial by a#8: sum#11 = sum(sum#10)
        stage 7 gather: Aggregate partial: sum#15 = sum(sum#14)
        stage 9 result: * group_once: 4 grouping sets each come from the one before, of groups estimated at _
        stage 9 result: Union
        -- without group_once
        stage 1 hash: Aggregate partial by ROLLUP (a#2, b#2, c#2): sum = sum(d)
    "#]],
    );
}

#[test]
fn group_once_needs_values_that_combine_and_rows_that_merge() {
    assert_idle(
        Rule::GroupOnce,
        &[
            "SELECT median(amount) FROM sales GROUP BY CUBE (shop, item)",
            "SELECT count(DISTINCT amount), sum(id) FROM sales GROUP BY CUBE (shop, item)",
            "SELECT sum(amount) FROM sales GROUP BY ROLLUP (id)",
        ],
    );
}

const AGGREGATE_LINES: &[&str] = &["Aggregate", "Join", "* early"];

#[test]
fn early_aggregate_groups_by_the_join_key() {
    let sql = "SELECT weight, sum(amount), count(*) FROM sales JOIN items ON item = item_id GROUP BY weight";
    check_fires(
        Rule::EarlyAggregate,
        Case::new(sql, AGGREGATE_LINES),
        expect![[r#"
        stage 1 broadcast: * early_aggregate: grouping by item first leaves rows estimated at _ to join, of those estimated at _
        stage 2 hash: Aggregate partial by item: sum#2 = sum(amount), count#2 = count(Int64(1))
        stage 3 hash: Aggregate partial by weight: sum#3 = sum(sum#2), sum#4 = sum(count#2)
        stage 3 hash: Join Inner, broadcast, on item_id = item
        stage 3 hash: Aggregate final by item: sum#2 = sum(amount), count#2 = count(Int64(1))
        stage 4 result: Aggregate final by weight: sum#3 = sum(sum#2), sum#4 = sum(count#2)
        -- without early_aggregate
        stage 2 hash: Aggregate partial by weight: sum = sum(amount), count = count(Int64(1))
        stage 2 hash: Join Inner, broadcast, on item_id = item
        stage 3 result: Aggregate final by weight: sum = sum(amount), count = count(Int64(1))
    "#]],
    );
}

#[test]
fn early_aggregate_leaves_a_key_that_merges_no_rows() {
    let sql = "SELECT reason, sum(amount) FROM sales JOIN refunds ON id = sale GROUP BY reason";
    check_idle(
        Rule::EarlyAggregate,
        Case::new(sql, AGGREGATE_LINES),
        expect![[r#"
        stage 2 hash: Aggregate partial by reason: sum = sum(amount)
        stage 2 hash: Join Inner, broadcast, on sale = id
        stage 3 result: Aggregate final by reason: sum = sum(amount)
    "#]],
    );
}

#[test]
fn early_aggregate_needs_values_of_one_side_that_cannot_fail_or_count_padding() {
    assert_idle(
        Rule::EarlyAggregate,
        &[
            "SELECT weight, sum(amount * weight) FROM sales JOIN items ON item = item_id GROUP BY weight",
            "SELECT weight, sum(1 / amount) FROM sales JOIN items ON item = item_id GROUP BY weight",
            "SELECT weight, count(*) FROM items LEFT JOIN sales ON item = item_id GROUP BY weight",
            "SELECT sum(amount) FROM sales JOIN items ON item = item_id AND random() < weight + shop",
        ],
    );
}

const WINDOW_LINES: &[&str] = &["Scan", "Read", "Window", "Leaders", "Aggregate", "Join", "* window"];

#[test]
fn window_leaders_thins_rows_on_both_sides_of_the_exchange() {
    let sql = "SELECT id FROM (SELECT id, rank() OVER (PARTITION BY shop ORDER BY amount) r FROM sales) WHERE r < 4";
    check_fires(
        Rule::WindowLeaders,
        Case::new(sql, &["Scan", "Read", "Leaders", "* window"]),
        expect![[r#"
        stage 1 hash: Leaders of [shop] by amount ASC NULLS LAST
        stage 1 hash: * window_leaders: no rank after 3 is wanted
        stage 1 hash: Scan sales
        stage 2 result: Leaders of [shop] by amount ASC NULLS LAST
        stage 2 result: * window_leaders: no rank after 3 is wanted
        stage 2 result: Read stage 1
        -- without window_leaders
        stage 1 hash: Scan sales
        stage 2 result: Read stage 1
    "#]],
    );
}

#[test]
fn window_leaders_needs_a_small_upper_limit_on_nothing_but_ranks() {
    assert_idle(
        Rule::WindowLeaders,
        &[
            "SELECT * FROM (SELECT id, rank() OVER (ORDER BY amount) r FROM sales) WHERE r > 4",
            "SELECT * FROM (SELECT id, rank() OVER (ORDER BY amount) r FROM sales) WHERE r < 4 OR id = 9",
            "SELECT * FROM (SELECT id, rank() OVER (ORDER BY amount) r FROM sales) WHERE r < 4000",
            "SELECT * FROM (SELECT rank() OVER (ORDER BY id) r, lead(shop) OVER (ORDER BY id) FROM sales) WHERE r < 4",
        ],
    );
}

#[test]
fn window_join_scans_twice_and_sorts_nothing() {
    let sql = "SELECT id, sum(amount) OVER (PARTITION BY shop) FROM sales";
    check_fires(
        Rule::WindowJoin,
        Case::new(sql, WINDOW_LINES),
        expect![[r#"
        stage 1 hash: * window_join: rows estimated at _ get their totals without a sort
        stage 1 hash: Aggregate partial by shop#3: sum = sum(amount#3)
        stage 1 hash: Scan sales
        stage 2 broadcast: Aggregate final by shop#3: sum = sum(amount#3)
        stage 2 broadcast: Read stage 1
        stage 3 result: Join Inner, broadcast, on shop#3 = shop#2
        stage 3 result: Read stage 2
        stage 3 result: Scan sales
        -- without window_join
        stage 1 hash: Scan sales
        stage 2 result: WindowAggr: windowExpr=[[sum(sales.amount) PARTITION BY [sales.shop] ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING]]
        stage 2 result: Read stage 1
    "#]],
    );
}

#[test]
fn window_join_needs_whole_partitions_of_exact_keys() {
    assert_idle(
        Rule::WindowJoin,
        &[
            "SELECT sum(amount) OVER (PARTITION BY shop ORDER BY id) FROM sales",
            "SELECT sum(amount) OVER (PARTITION BY shop ROWS 2 PRECEDING) FROM sales",
            "SELECT sum(amount) OVER (PARTITION BY CAST(shop AS DOUBLE)) FROM sales",
        ],
    );
}
