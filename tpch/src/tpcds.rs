//! The tables of TPC-DS.

use std::ops::RangeInclusive;

use tpcdsgen::config::{Scaling, SessionBuilder, Table as Source};
use tpcdsgen_arrow as generator;

use crate::workload::{Batches, Table};

pub(crate) const SCALES: RangeInclusive<f64> = 0.01..=100_000.0;

/// The generator counts sales and returns in orders, each of which has at most this many lines.
const MAX_LINES: u64 = 16;

pub(crate) fn tables(scale: f64) -> Vec<Table> {
    let session = SessionBuilder::new().with_scale_factor(scale).build().expect("the scale is in range");
    macro_rules! tables {
        ($($source:ident => $reader:ident,)*) => { vec![$({
            let session = session.clone();
            let count = session.get_scaling().get_row_count(Source::$source);
            let generate = move |file, files| -> Batches {
                let end = |file: i32| count * file as u64 / files as u64;
                Box::new(generator::$reader::new(session.clone()).with_source_row_range(end(file - 1) + 1, end(file)))
            };
            Table { name: Source::$source.get_name(), rows: rows(Source::$source, count), generate: Box::new(generate) }
        }),*] };
    }
    tables! {
        StoreSales => StoreSalesArrow,
        CatalogSales => CatalogSalesArrow,
        WebSales => WebSalesArrow,
        StoreReturns => StoreReturnsArrow,
        CatalogReturns => CatalogReturnsArrow,
        WebReturns => WebReturnsArrow,
        Inventory => InventoryArrow,
        Customer => CustomerArrow,
        CustomerAddress => CustomerAddressArrow,
        CustomerDemographics => CustomerDemographicsArrow,
        Item => ItemArrow,
        DateDim => DateDimArrow,
        TimeDim => TimeDimArrow,
        CallCenter => CallCenterArrow,
        CatalogPage => CatalogPageArrow,
        HouseholdDemographics => HouseholdDemographicsArrow,
        IncomeBand => IncomeBandArrow,
        Promotion => PromotionArrow,
        Reason => ReasonArrow,
        ShipMode => ShipModeArrow,
        Store => StoreArrow,
        Warehouse => WarehouseArrow,
        WebPage => WebPageArrow,
        WebSite => WebSiteArrow,
    }
}

fn rows(table: Source, count: u64) -> RangeInclusive<u64> {
    match table {
        Source::StoreSales | Source::CatalogSales | Source::WebSales => count..=count * MAX_LINES,
        // About one line in ten comes back.
        Source::StoreReturns | Source::CatalogReturns | Source::WebReturns => 0..=count * MAX_LINES / 4,
        // Generators disagree on the number of reasons.
        Source::Reason => 1..=count,
        _ => count..=count,
    }
}

/// No table grows in simple proportion, so this knows only the whole scale factors up to 1000.
pub(crate) fn scale_from(table: &str, rows: u64) -> Option<f64> {
    if table != Source::Customer.get_name() {
        return None;
    }
    (1..=1000).map(f64::from).find(|&scale| Scaling::new(scale).get_row_count(Source::Customer) == rows)
}

#[cfg(test)]
mod tests {
    use arrow::array::RecordBatch;
    use arrow::compute::concat_batches;

    use super::*;

    fn generate(table: &Table, files: i32) -> RecordBatch {
        let batches: Vec<_> = (1..=files).flat_map(|file| (table.generate)(file, files)).map(Result::unwrap).collect();
        concat_batches(batches[0].schema_ref(), &batches).unwrap()
    }

    #[test]
    fn a_table_cut_into_files_has_the_same_rows() {
        let is_fact = |table: &&Table| ["sales", "returns", "inventory"].iter().any(|end| table.name.ends_with(end));
        let tables = tables(*SCALES.start());
        assert_eq!(tables.iter().filter(is_fact).count(), 7);
        for table in tables.iter().filter(is_fact) {
            let whole = generate(table, 1);
            assert!(table.rows.contains(&(whole.num_rows() as u64)), "{} has {} rows", table.name, whole.num_rows());
            assert!(whole == generate(table, 3), "{} differs", table.name);
        }
    }

    #[test]
    fn the_number_of_customers_tells_the_scale() {
        assert_eq!(scale_from("customer", 500_000), Some(10.0));
        assert_eq!(scale_from("customer", 7), None);
    }
}
