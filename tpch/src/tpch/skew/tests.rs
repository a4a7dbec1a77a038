//! Checks the skew, and that the keys survive it.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;
use std::sync::LazyLock;

use arrow::compute::concat_batches;
use arrow::util::display::array_value_to_string;

use super::*;
use crate::tpch::tables;

type Tables = HashMap<&'static str, RecordBatch>;

static SKEWED: LazyLock<Tables> = LazyLock::new(|| generate(0.01, true, 1));

fn generate(scale: f64, skewed: bool, files: i32) -> Tables {
    let tables = tables(scale, skewed).into_iter().map(|table| {
        let files = if *table.rows.end() > 25 { files } else { 1 };
        let batches: Vec<_> = (1..=files).flat_map(|file| (table.generate)(file, files)).map(Result::unwrap).collect();
        let whole = concat_batches(batches[0].schema_ref(), &batches).unwrap();
        assert!(table.rows.contains(&(whole.num_rows() as u64)), "{} has {} rows", table.name, whole.num_rows());
        (table.name, whole)
    });
    tables.collect()
}

fn keys<'a>(table: &'a RecordBatch, column: &str) -> impl Iterator<Item = i64> + use<'a> {
    values::<Int64Type>(table, column).iter().copied()
}

fn pairs(table: &RecordBatch, prefix: &str) -> Vec<(i64, i64)> {
    keys(table, &format!("{prefix}_partkey")).zip(keys(table, &format!("{prefix}_suppkey"))).collect()
}

#[track_caller]
fn unique<T: Hash + Eq>(values: impl IntoIterator<Item = T>) -> HashSet<T> {
    let mut set = HashSet::new();
    assert!(values.into_iter().all(|value| set.insert(value)), "a primary key repeats");
    set
}

/// The `top` commonest values hold about `percent` of the rows, and the next is far rarer than any of them.
#[track_caller]
fn assert_hot<T: Hash + Eq>(values: impl IntoIterator<Item = T>, top: usize, percent: f64) {
    let mut counts = HashMap::new();
    values.into_iter().for_each(|value| *counts.entry(value).or_insert(0_u32) += 1);
    let mut counts: Vec<_> = counts.into_values().collect();
    counts.sort_by(|a, b| b.cmp(a));
    let share = 100.0 * f64::from(counts[..top].iter().sum::<u32>()) / f64::from(counts.iter().sum::<u32>());
    assert!((share / percent - 1.0).abs() < 0.06, "{share}%");
    assert!(counts[top] * 3 < counts[top - 1], "{:?}", &counts[..=top]);
}

#[test]
fn a_few_keys_hold_much_of_each_table() {
    assert_hot(keys(&SKEWED["lineitem"], "l_orderkey"), 5, 25.0);
    assert_hot(pairs(&SKEWED["lineitem"], "l"), 5, 17.5);
    assert_hot(keys(&SKEWED["orders"], "o_custkey"), 5, 25.0);
    assert_hot(values::<Date32Type>(&SKEWED["orders"], "o_orderdate"), 5, 50.0);
    assert_hot(keys(&SKEWED["partsupp"], "ps_partkey"), 20, 25.0);
    assert_hot(keys(&SKEWED["customer"], "c_nationkey"), 5, 90.0);
    assert_hot(keys(&SKEWED["supplier"], "s_nationkey"), 5, 90.0);
}

#[test]
fn the_named_days_are_what_they_claim() {
    let date = |day| array_value_to_string(&PrimitiveArray::<Date32Type>::from(vec![day]), 0).unwrap();
    assert_eq!(date(TODAY), "1995-06-17");
    for (year, day) in PEAK_DAYS {
        assert_eq!(date(day), format!("19{year}-05-29"));
    }
}

#[test]
fn primary_and_foreign_keys_hold() {
    // At the second scale the parts do not divide among the suppliers, and a part's fourth supplier can be its first.
    for tables in [&*SKEWED, &generate(0.01205, true, 2)] {
        let refers = |table: &str, column, parent: &str, key| {
            let parents = unique(keys(&tables[parent], key));
            assert!(keys(&tables[table], column).all(|key| parents.contains(&key)), "{column}");
        };
        refers("lineitem", "l_orderkey", "orders", "o_orderkey");
        refers("orders", "o_custkey", "customer", "c_custkey");
        refers("partsupp", "ps_partkey", "part", "p_partkey");
        refers("partsupp", "ps_suppkey", "supplier", "s_suppkey");
        refers("customer", "c_nationkey", "nation", "n_nationkey");
        refers("supplier", "s_nationkey", "nation", "n_nationkey");
        let (lineitem, offers) = (&tables["lineitem"], unique(pairs(&tables["partsupp"], "ps")));
        assert!(pairs(lineitem, "l").iter().all(|pair| offers.contains(pair)));
        unique(keys(lineitem, "l_orderkey").zip(values::<Int32Type>(lineitem, "l_linenumber")));
    }
}

#[test]
fn a_line_ships_soon_after_its_order_and_is_flagged_to_match() {
    let (orders, lineitem) = (&SKEWED["orders"], &SKEWED["lineitem"]);
    let dates: HashMap<_, _> = keys(orders, "o_orderkey").zip(values::<Date32Type>(orders, "o_orderdate")).collect();
    for (row, order) in keys(lineitem, "l_orderkey").enumerate() {
        let shipped = values::<Date32Type>(lineitem, "l_shipdate")[row];
        assert!((1..=121).contains(&(shipped - dates[&order])), "order {order}");
        assert_eq!(lineitem["l_linestatus"].as_string_view().value(row) == "F", shipped <= TODAY);
    }
}

#[test]
fn the_schema_is_unchanged_and_the_rows_do_not_depend_on_the_files() {
    assert!(*SKEWED == generate(0.01, true, 3));
    for (name, uniform) in generate(0.01, false, 1) {
        assert_eq!(SKEWED[name].schema(), uniform.schema());
    }
}
