//! What a benchmark is made of. Everything that differs between TPC-H and TPC-DS is reached through here.

use std::fmt;
use std::ops::RangeInclusive;

use anyhow::{Result, ensure};
use arrow::array::RecordBatch;
use arrow::error::ArrowError;
use serde::{Deserialize, Serialize};

use crate::check::Expectation;
use crate::{tpcds, tpch};

/// Files of this size take about a second each to generate, so even scale factor 1 keeps several cores busy.
const ROWS_PER_FILE: u64 = 1_000_000;
const MAX_FILES: u64 = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Workload {
    Tpch,
    Tpcds,
}

/// Determines the data completely.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Dataset {
    pub workload: Workload,
    pub scale: f64,
    pub skew: bool,
}

pub(crate) type Batches = Box<dyn Iterator<Item = Result<RecordBatch, ArrowError>>>;

pub(crate) struct Table {
    pub name: &'static str,
    /// A range where the generator draws the number at random, or where generators disagree.
    pub rows: RangeInclusive<u64>,
    /// Generates file `n` of `count`, numbered from 1.
    pub generate: Box<dyn Fn(i32, i32) -> Batches + Send + Sync>,
}

impl Table {
    /// Does not depend on the number of cores, so that every machine writes the same files.
    pub fn files(&self) -> i32 {
        self.rows.start().midpoint(*self.rows.end()).div_ceil(ROWS_PER_FILE).clamp(1, MAX_FILES) as i32
    }
}

impl Workload {
    pub fn command(self) -> &'static str {
        match self {
            Workload::Tpch => "tpch",
            Workload::Tpcds => "tpcds",
        }
    }

    /// Each query's name and text, in order.
    pub fn queries(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Workload::Tpch => include!(concat!(env!("OUT_DIR"), "/tpch.rs")),
            Workload::Tpcds => include!(concat!(env!("OUT_DIR"), "/tpcds.rs")),
        }
    }

    pub fn table_names(self) -> Vec<&'static str> {
        Dataset { workload: self, scale: 1.0, skew: false }.tables().iter().map(|table| table.name).collect()
    }

    /// The scale at which `table` has this many rows, if it is a table that tells.
    pub fn scale_from(self, table: &str, rows: u64) -> Option<f64> {
        match self {
            Workload::Tpch => tpch::scale_from(table, rows),
            Workload::Tpcds => tpcds::scale_from(table, rows),
        }
    }
}

impl Dataset {
    pub fn new(workload: Workload, scale: f64, skew: bool) -> Result<Dataset> {
        ensure!(!skew || workload == Workload::Tpch, "--skew is for TPC-H only");
        let scales = match workload {
            Workload::Tpch if skew => tpch::SKEW_SCALES,
            Workload::Tpch => tpch::SCALES,
            Workload::Tpcds => tpcds::SCALES,
        };
        let data = if skew { "skewed " } else { "" };
        let (least, most) = (scales.start(), scales.end());
        ensure!(scales.contains(&scale), "the scale factor of {data}{workload} is from {least} to {most}, not {scale}");
        Ok(Dataset { workload, scale, skew })
    }

    pub fn tables(self) -> Vec<Table> {
        match self.workload {
            Workload::Tpch => tpch::tables(self.scale, self.skew),
            Workload::Tpcds => tpcds::tables(self.scale),
        }
    }

    /// What is known of the answer to one of the workload's own queries.
    pub fn expectation(self, query: &str) -> Expectation {
        match self.workload {
            Workload::Tpch => tpch::expectation(query, self.scale, self.skew),
            Workload::Tpcds => Expectation::Unknown,
        }
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Workload::Tpch => "TPC-H",
            Workload::Tpcds => "TPC-DS",
        })
    }
}

impl fmt::Display for Dataset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{} at scale factor {}", if self.skew { "skewed " } else { "" }, self.workload, self.scale)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_scale_out_of_range_is_refused() {
        for scale in [0.0, -1.0, f64::NAN, f64::INFINITY, 1e9] {
            let error = Dataset::new(Workload::Tpch, scale, false).unwrap_err().to_string();
            assert!(error.starts_with("the scale factor of TPC-H is from 0.001 to 100000"), "{error}");
        }
        assert_eq!(Dataset::new(Workload::Tpcds, 1.0, true).unwrap_err().to_string(), "--skew is for TPC-H only");
    }

    #[test]
    fn large_tables_have_several_files() {
        let tables = Dataset::new(Workload::Tpch, 1.0, false).unwrap().tables();
        let files = |name| tables.iter().find(|table| table.name == name).unwrap().files();
        assert_eq!((files("lineitem"), files("orders"), files("nation")), (6, 2, 1));
    }

    #[test]
    fn every_query_is_embedded() {
        assert_eq!((Workload::Tpch.queries().len(), Workload::Tpcds.queries().len()), (22, 99));
    }
}
