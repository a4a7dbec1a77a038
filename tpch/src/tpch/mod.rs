//! The tables of TPC-H.

mod answers;
mod skew;

use std::ops::RangeInclusive;
use std::sync::Arc;

use tpchgen::generators::{
    CustomerGenerator, LineItemGenerator, NationGenerator, OrderGenerator, PartGenerator, PartSuppGenerator,
    RegionGenerator, SupplierGenerator,
};
use tpchgen_arrow::{
    CustomerArrow, LineItemArrow, NationArrow, OrderArrow, PartArrow, PartSuppArrow, RegionArrow, SupplierArrow,
};

use crate::workload::{Batches, Table};
pub(crate) use answers::expectation;
pub(crate) use skew::SCALES as SKEW_SCALES;
use skew::Skew;

pub(crate) const SCALES: RangeInclusive<f64> = 0.001..=100_000.0;

pub(crate) fn tables(scale: f64, skewed: bool) -> Vec<Table> {
    let skew = skewed.then(|| Arc::new(Skew::new(scale)));
    macro_rules! table {
        ($name:literal, $rows:expr, $generator:ident, $reader:ident) => {{
            let skew = skew.clone();
            let generate = move |file, files| -> Batches {
                let batches = $reader::new($generator::new(scale, file, files));
                match skew.clone() {
                    Some(skew) => Box::new(batches.map(move |batch| skew.apply($name, batch?))),
                    None => Box::new(batches),
                }
            };
            Table { name: $name, rows: $rows, generate: Box::new(generate) }
        }};
    }
    let exactly = |rows: i64| rows as u64..=rows as u64;
    let orders = OrderGenerator::calculate_row_count(scale, 1, 1);
    let parts = PartGenerator::calculate_row_count(scale, 1, 1);
    // An order has one to seven lines: four on average, with a standard deviation of two. This is eight deviations.
    let (lines, spread) = (4 * orders as u64, 16 * orders.isqrt() as u64);
    let offers = skew.as_ref().map_or(4 * parts, |skew| skew.partsupp_rows());
    vec![
        table!("lineitem", lines - spread..=lines + spread, LineItemGenerator, LineItemArrow),
        table!("orders", exactly(orders), OrderGenerator, OrderArrow),
        table!("partsupp", exactly(offers), PartSuppGenerator, PartSuppArrow),
        table!("part", exactly(parts), PartGenerator, PartArrow),
        table!(
            "customer",
            exactly(CustomerGenerator::calculate_row_count(scale, 1, 1)),
            CustomerGenerator,
            CustomerArrow
        ),
        table!(
            "supplier",
            exactly(SupplierGenerator::calculate_row_count(scale, 1, 1)),
            SupplierGenerator,
            SupplierArrow
        ),
        table!("nation", exactly(25), NationGenerator, NationArrow),
        table!("region", exactly(5), RegionGenerator, RegionArrow),
    ]
}

pub(crate) fn scale_from(table: &str, rows: u64) -> Option<f64> {
    (table == "orders").then(|| rows as f64 / f64::from(OrderGenerator::SCALE_BASE))
}
