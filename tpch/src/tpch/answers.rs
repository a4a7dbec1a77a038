//! What is known of the answers to the TPC-H queries.

use tpchgen::q_and_a::answers_sf1;

use crate::check::Expectation;
use crate::check::Tolerance::{self, Exact, LeadingDigits, Number, Ratio, Sum};

/// The queries whose number of rows varies with the scale factor. From 1 up, the others' is fixed.
const GROWING: [usize; 6] = [11, 13, 15, 16, 18, 20];

/// For each query, how closely each column must match, after clause 2.1.3.5 of the specification.
/// Sums of quantities, and of ones and zeros, are exact.
const COLUMNS: [&[Tolerance]; 22] = [
    &[Exact, Exact, Number, Sum, Sum, Sum, Ratio, Ratio, Ratio, Number],
    &[Number, Exact, Exact, Number, Exact, Exact, Exact, Exact],
    &[Number, Sum, Exact, Number],
    &[Exact, Number],
    &[Exact, Sum],
    &[Sum],
    &[Exact, Exact, Number, Sum],
    &[Number, Ratio],
    &[Exact, Number, Sum],
    &[Number, Exact, Sum, Number, Exact, Exact, Exact, Exact],
    // tpchgen's copy of this answer lacks the last two digits of every part key.
    &[LeadingDigits, Sum],
    &[Exact, Number, Number],
    &[Number, Number],
    &[Ratio],
    &[Number, Exact, Exact, Exact, Sum],
    &[Exact, Exact, Number, Number],
    &[Ratio],
    &[Exact, Number, Number, Exact, Number, Number],
    &[Sum],
    &[Exact, Exact],
    &[Exact, Number],
    &[Exact, Number, Sum],
];

pub(crate) fn expectation(query: &str, scale: f64, skew: bool) -> Expectation {
    let number: usize = query.trim_start_matches('q').parse().expect("a built-in query is named for its number");
    let columns = COLUMNS[number - 1];
    let published = answers_sf1::answer(number as i32).expect("there is an answer to each query");
    let lines = published.lines().filter(|line| !line.trim().is_empty()).skip(1);
    let rows: Vec<Vec<_>> = lines.map(|line| line.split('|').map(str::trim).collect()).collect();
    if scale == 1.0 && !skew {
        return Expectation::Answer { columns, rows };
    }
    let fixed = scale > 1.0 && !skew && !GROWING.contains(&number);
    Expectation::Shape { columns: columns.len(), rows: fixed.then_some(rows.len()) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::workload::Workload;

    #[test]
    fn each_published_value_has_a_tolerance_that_fits_it() {
        for (query, _) in Workload::Tpch.queries() {
            let Expectation::Answer { columns, rows } = expectation(query, 1.0, false) else { panic!("{query}") };
            assert!(!rows.is_empty(), "{query}");
            for row in rows {
                assert_eq!(row.len(), columns.len(), "{query}");
                for (value, tolerance) in row.iter().zip(columns) {
                    assert!(*tolerance == Exact || value.parse::<f64>().is_ok(), "{query}: {value}");
                }
            }
        }
    }

    #[test]
    fn only_the_shape_is_known_of_other_data() {
        assert_eq!(expectation("q03", 10.0, false), Expectation::Shape { columns: 4, rows: Some(10) });
        for (query, scale, skew) in [("q16", 10.0, false), ("q03", 0.01, false), ("q03", 1.0, true)] {
            assert_eq!(expectation(query, scale, skew), Expectation::Shape { columns: 4, rows: None });
        }
    }
}
