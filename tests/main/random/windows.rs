//! Makes a query of window functions from a seed. Batches are tiny, so that every frame crosses their edges.

use super::generator::{Generator, Query};

/// A table, its keys, and values of it that can be summed.
const TABLES: &[(&str, &[&str], &[&str])] = &[
    ("big WHERE id % 4 = 0", &["g", "n", "s", "k % 3"], &["v", "n", "v * 0.5", "CAST(n AS DOUBLE)"]),
    ("money", &["paid", "rate", "day", "id % 2"], &["price", "rate", "CASE WHEN paid THEN price END"]),
    // Adding zero makes the two zeros one key for DataFusion too.
    ("(SELECT id, f + 0.0 AS f, h + 0.0 AS h FROM floats)", &["f", "h", "id % 3"], &["id"]),
    ("(SELECT v AS id, * FROM empty)", &["k", "s"], &["v"]),
    ("(SELECT v AS id, * FROM nulls)", &["k", "s"], &["k", "v"]),
];

const FRAMES: &[&str] = &[
    "ROWS UNBOUNDED PRECEDING",
    "ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING",
    "ROWS 2 PRECEDING",
    "ROWS BETWEEN 9 PRECEDING AND 3 PRECEDING",
    "ROWS BETWEEN 1 PRECEDING AND 8 FOLLOWING",
    "ROWS BETWEEN 2 FOLLOWING AND 3 FOLLOWING",
];

pub fn query(seed: u64) -> Query {
    let mut random = Generator::new(seed);
    let (table, keys, values) = TABLES[[0, 0, 0, 1, 1, 1, 2, 2, 3, 4][random.below(10)]];
    let partition = if random.one_in(4) { String::new() } else { format!("PARTITION BY {}", random.pick(keys)) };
    // With ties in the order, only a function that treats peers alike has one right answer.
    let has_ties = random.one_in(3);
    let direction = random.pick(&["", "DESC", "NULLS FIRST", "DESC NULLS LAST"]);
    let window =
        format!("{partition} ORDER BY {} {direction}{}", random.pick(keys), if has_ties { "" } else { ", id" });
    let functions = (0..3).map(|index| {
        let (value, key, total) = (random.pick(values), random.pick(keys), random.pick(&["sum", "avg", "count"]));
        let (shift, extreme) = (random.pick(&["lag", "lead"]), random.pick(&["min", "max"]));
        let frame = if has_ties { random.pick(&["", "GROUPS UNBOUNDED PRECEDING"]) } else { random.pick(FRAMES) };
        let call = match random.below(if has_ties { 5 } else { 8 }) {
            0 => format!("{}() OVER ({window})", random.pick(&["rank", "dense_rank"])),
            1 | 2 => format!("{total}({value}) OVER ({window} {frame})"),
            3 => format!("{extreme}({value}) OVER ({window} {frame})"),
            4 => format!("{extreme}({key}) OVER ({window} {frame})"),
            5 => format!("row_number() OVER ({window})"),
            6 => format!("{shift}({key}) OVER ({window})"),
            _ => format!("{shift}({value}, {}, 7) OVER ({window})", random.pick(&["0", "2", "11"])),
        };
        format!("{call} AS w{index}")
    });
    Query { sql: format!("SELECT id, {} FROM {table}", functions.collect::<Vec<_>>().join(", ")), ordered: false }
}
