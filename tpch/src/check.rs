//! Compares a query's result with what is known of its answer.

use anyhow::{Result, ensure};
use arrow::array::RecordBatch;
use arrow::util::display::{ArrayFormatter, FormatOptions};

#[derive(Debug, PartialEq)]
pub(crate) enum Expectation {
    Unknown,
    Shape {
        columns: usize,
        rows: Option<usize>,
    },
    /// Every value, in order.
    Answer {
        columns: &'static [Tolerance],
        rows: Vec<Vec<&'static str>>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Tolerance {
    /// The same text, but for spaces at either end, which the published tables use as padding.
    Exact,
    /// The same number, however it is written.
    Number,
    /// The same whole number, once its last two digits are dropped.
    LeadingDigits,
    /// Within 100.
    Sum,
    /// A ratio or an average: within 1% when rounded to hundredths, and also within 100.
    Ratio,
}

/// A query's result. `batches` holds only the rows that [`Expectation::rows_needed`] asks for.
pub(crate) struct Output {
    pub columns: usize,
    pub rows: usize,
    pub batches: Vec<RecordBatch>,
}

impl Expectation {
    pub fn rows_needed(&self) -> usize {
        match self {
            Expectation::Answer { rows, .. } => rows.len(),
            Expectation::Unknown | Expectation::Shape { .. } => 0,
        }
    }

    /// The error describes the first difference.
    pub fn check(&self, output: &Output) -> Result<()> {
        match self {
            Expectation::Unknown => Ok(()),
            Expectation::Shape { columns, rows } => check_shape(*columns, *rows, output),
            Expectation::Answer { columns, rows } => {
                check_shape(columns.len(), Some(rows.len()), output)?;
                check_values(columns, rows, &output.batches)
            }
        }
    }
}

fn check_shape(columns: usize, rows: Option<usize>, output: &Output) -> Result<()> {
    ensure!(output.columns == columns, "expected {columns} columns, got {}", output.columns);
    let rows = rows.unwrap_or(output.rows);
    ensure!(output.rows == rows, "expected {rows} rows, got {}", output.rows);
    Ok(())
}

fn check_values(columns: &[Tolerance], answer: &[Vec<&str>], batches: &[RecordBatch]) -> Result<()> {
    let options = FormatOptions::new().with_null("NULL");
    let rows = batches.iter().flat_map(|batch| (0..batch.num_rows()).map(move |index| (batch, index)));
    for (number, ((batch, index), expected)) in (1..).zip(rows.zip(answer)) {
        ensure!(batch.num_columns() == columns.len(), "a batch does not have the columns that the server announced");
        for (column, (tolerance, expected)) in columns.iter().zip(expected).enumerate() {
            let actual = ArrayFormatter::try_new(batch.column(column), &options)?.value(index).try_to_string()?;
            let name = batch.schema_ref().field(column).name();
            ensure!(
                tolerance.allows(expected, actual.trim()),
                "row {number}, {name}: expected {expected}, got {actual}"
            );
        }
    }
    Ok(())
}

impl Tolerance {
    fn allows(self, expected: &str, actual: &str) -> bool {
        // What is not a number becomes NaN, which fails every comparison.
        let [want, got] = [expected, actual].map(|text| text.parse().unwrap_or(f64::NAN));
        let near = (got - want).abs() <= 100.0;
        match self {
            Tolerance::Exact => actual == expected,
            Tolerance::Number => got == want,
            Tolerance::LeadingDigits => (got / 100.0).trunc() == want,
            Tolerance::Sum => near,
            Tolerance::Ratio => near && ((got * 100.0).round() / 100.0 - want).abs() <= want.abs() / 100.0,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::{ArrayRef, Float64Array, StringArray};

    use super::Tolerance::*;
    use super::*;

    #[test]
    fn each_tolerance_has_its_limit() {
        let cases = [
            (Exact, "13", "13", "13.0"),
            (Number, "323.00", "323", "323.01"),
            (LeadingDigits, "1297", "129760", "129860"),
            (Sum, "1000.00", "1099.99", "1100.01"),
            (Sum, "0.00", "0", "NULL"),
            (Ratio, "0.03", "0.0344", "0.0351"),
            (Ratio, "16.38", "16.54", "16.55"),
            (Ratio, "348406.02", "348406.054", "348507"),
        ];
        for (tolerance, expected, good, bad) in cases {
            assert!(tolerance.allows(expected, good), "{tolerance:?} {good}");
            assert!(!tolerance.allows(expected, bad), "{tolerance:?} {bad}");
        }
    }

    /// Gives each row a batch of its own.
    fn check(rows: &[(&str, Option<f64>)]) -> Result<(), String> {
        let batch = |&(name, total): &(&str, Option<f64>)| {
            let name: ArrayRef = Arc::new(StringArray::from(vec![name]));
            RecordBatch::try_from_iter([("name", name), ("total", Arc::new(Float64Array::from(vec![total])))]).unwrap()
        };
        let output = Output { columns: 2, rows: rows.len(), batches: rows.iter().map(batch).collect() };
        let answer = Expectation::Answer { columns: &[Exact, Sum], rows: vec![vec!["a", "5.00"], vec!["b", "7.00"]] };
        answer.check(&output).map_err(|error| error.to_string())
    }

    #[test]
    fn values_order_and_count_all_matter() {
        let (a, b) = (("a", Some(5.0)), ("b", Some(7.0)));
        assert_eq!(check(&[a, b]), Ok(()));
        assert_eq!(check(&[b, a]).unwrap_err(), "row 1, name: expected a, got b");
        assert_eq!(check(&[a, ("b", None)]).unwrap_err(), "row 2, total: expected 7.00, got NULL");
        assert_eq!(check(&[a]).unwrap_err(), "expected 2 rows, got 1");
        assert_eq!(check(&[a, b, b]).unwrap_err(), "expected 2 rows, got 3");
    }
}
