//! Rewrites uniform TPC-H batches so that a few keys hold a large share of the rows.
//!
//! Every choice is a function of a row's keys, so files can be generated apart and still agree with each other.
//!
//! Keys stay valid, and a line's price, dates and flags follow its new part and order. An order's total price and
//! status still describe the lines that it had before.

use std::ops::RangeInclusive;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, PrimitiveArray, RecordBatch, StringViewArray};
use arrow::compute::filter_record_batch;
use arrow::datatypes::{ArrowPrimitiveType, Date32Type, Decimal128Type, Int32Type, Int64Type};
use arrow::error::ArrowError;
use tpchgen::dates::TPCHDate;
use tpchgen::generators::{
    CustomerGenerator, NationGenerator, OrderGenerator, PartGenerator, PartGeneratorIterator,
    PartSuppGeneratorIterator, SupplierGenerator,
};

/// Below this a part's suppliers may repeat. Above it a hot order's line numbers outgrow 32 bits.
pub(crate) const SCALES: RangeInclusive<f64> = 0.01..=1000.0;

/// How many orders, customers and part-supplier pairs are hot.
const HOT: i64 = 5;

/// For each skewed year, its last two digits and its 29 May, in days since 1970. No order of 1995 or 1996 is hot.
const PEAK_DAYS: [(i32, i32); HOT as usize] = [(92, 8184), (93, 8549), (94, 8914), (97, 10010), (98, 10375)];

/// 17 June 1995, the day on which the benchmark's flags were set.
const TODAY: i32 = 9298;

// The skewed years hold 70% of the orders, so these come to a half and a quarter of them all.
const PEAK_DAY_SHARE: f64 = 0.72;
const HOT_CUSTOMER_SHARE: f64 = 0.36;

/// Leaves each of a region's other nations 0.5% of the rows, and gives its first 18%.
const HOT_NATION_SHARE: f64 = 0.875;

pub(crate) struct Skew {
    scale: f64,
    customers: i64,
    parts: i64,
    suppliers: i64,
    /// The first order of each skewed year.
    hot_orders: [Order; HOT as usize],
}

#[derive(Clone, Copy)]
struct Order {
    key: i64,
    /// As the uniform generator has it.
    date: i32,
    /// The peak of its year, if that is a skewed one.
    peak_day: Option<i32>,
}

/// The columns of lineitem that change, or that others are derived from.
struct Line {
    order: i64,
    number: i32,
    part: i64,
    supplier: i64,
    days_moved: i32,
}

/// Makes each decision about one key independent of the others.
#[derive(Clone, Copy)]
enum Choice {
    PeakDay = 1,
    HotCustomer,
    WhichCustomer,
    FourthLine,
    WhichPair,
    WhichSupplier,
    HotNation,
    Returned,
}

impl Choice {
    /// One round of SplitMix64.
    fn hash(self, key: i64) -> u64 {
        let mut bits = (key as u64).wrapping_add((self as u64) << 56).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        bits ^ (bits >> 31)
    }

    fn happens(self, key: i64, share: f64) -> bool {
        (self.hash(key) as f64) < share * u64::MAX as f64
    }

    fn below(self, key: i64, bound: i64) -> i64 {
        (self.hash(key) % bound as u64) as i64
    }
}

impl Order {
    fn new(key: i64) -> Order {
        let mut dates = OrderGenerator::create_order_date_random();
        dates.advance_rows(Order::position(key) - 1);
        let date = TPCHDate::new(dates.next_value());
        let (year, ..) = date.to_ymd();
        let peak_day = PEAK_DAYS.iter().find(|peak| peak.0 == year).map(|peak| peak.1);
        Order { key, date: date.to_unix_epoch(), peak_day }
    }

    /// Counts from 1. Of every 32 keys, only the first 8 are used.
    fn position(key: i64) -> i64 {
        key / 32 * 8 + key % 32
    }

    fn skewed_date(self) -> i32 {
        self.peak_day.filter(|_| Choice::PeakDay.happens(self.key, PEAK_DAY_SHARE)).unwrap_or(self.date)
    }
}

impl Skew {
    pub fn new(scale: f64) -> Skew {
        let orders = || (1..).map(OrderGenerator::make_order_key).map(Order::new);
        let first_of = |(_, day)| orders().find(|order| order.peak_day == Some(day)).expect("the orders are endless");
        Skew {
            scale,
            customers: CustomerGenerator::calculate_row_count(scale, 1, 1),
            parts: PartGenerator::calculate_row_count(scale, 1, 1),
            suppliers: SupplierGenerator::calculate_row_count(scale, 1, 1),
            hot_orders: PEAK_DAYS.map(first_of),
        }
    }

    pub fn apply(&self, table: &str, batch: RecordBatch) -> Result<RecordBatch, ArrowError> {
        match table {
            "lineitem" => self.lineitem(&batch),
            "orders" => self.orders(&batch),
            "partsupp" => self.partsupp(&batch),
            "customer" => nations(&batch, ["c_custkey", "c_nationkey", "c_phone"]),
            "supplier" => nations(&batch, ["s_suppkey", "s_nationkey", "s_phone"]),
            _ => Ok(batch),
        }
    }

    pub fn partsupp_rows(&self) -> i64 {
        3 * (self.parts - self.hot_parts()) + self.hot_parts() * self.suppliers
    }

    /// Twenty, unless rounding at an odd scale leaves too few parts.
    fn hot_parts(&self) -> i64 {
        self.parts / self.suppliers
    }

    fn hot_part(&self, index: i64) -> i64 {
        index * self.suppliers + 1
    }

    fn orders(&self, batch: &RecordBatch) -> Result<RecordBatch, ArrowError> {
        let orders: Vec<_> = values::<Int64Type>(batch, "o_orderkey").iter().copied().map(Order::new).collect();
        let customer = |row: usize, customer| {
            let Order { key, peak_day, .. } = orders[row];
            if peak_day.is_none() || !Choice::HotCustomer.happens(key, HOT_CUSTOMER_SHARE) {
                return customer;
            }
            // A customer whose key is a multiple of three never orders.
            Choice::WhichCustomer.below(key, HOT) * (self.customers / HOT / 3) * 3 + 1
        };
        let columns = [
            rewrite::<Int64Type>(batch, "o_custkey", customer),
            rewrite::<Date32Type>(batch, "o_orderdate", |row, _| orders[row].skewed_date()),
        ];
        replace(batch, columns)
    }

    /// Each part gives up its fourth row, and those rows link the hot parts to every supplier.
    fn partsupp(&self, batch: &RecordBatch) -> Result<RecordBatch, ArrowError> {
        // So a batch never cuts a part's four rows apart.
        const { assert!(tpchgen_arrow::DEFAULT_BATCH_SIZE.is_multiple_of(4)) };
        let parts = values::<Int64Type>(batch, "ps_partkey");
        let is_fourth = |row: usize| row % 4 == 3;
        let slot = |row: usize| ((parts[row] - 1) / self.suppliers, (parts[row] - 1) % self.suppliers);
        let part = |row, part| if is_fourth(row) { self.hot_part(slot(row).0) } else { part };
        let supplier = |row, supplier| if is_fourth(row) { slot(row).1 + 1 } else { supplier };
        let keep = |row| {
            let (block, offset) = slot(row);
            let in_hot_block = block < self.hot_parts();
            // A hot part's own first three rows would repeat rows that it is given.
            if is_fourth(row) { in_hot_block } else { !(in_hot_block && offset == 0) }
        };
        let columns =
            [rewrite::<Int64Type>(batch, "ps_partkey", part), rewrite::<Int64Type>(batch, "ps_suppkey", supplier)];
        filter_record_batch(&replace(batch, columns)?, &(0..batch.num_rows()).map(keep).collect::<BooleanArray>())
    }

    fn line(&self, key: i64, number: i32, part: i64, supplier: i64) -> Line {
        let order = Order::new(key);
        let mut line = Line { order: key, number, part, supplier, days_moved: order.skewed_date() - order.date };
        let supplier_of = |index| PartSuppGeneratorIterator::select_part_supplier(part, index, self.scale);
        if number == 1 && order.peak_day.is_some() {
            let pair = Choice::WhichPair.below(key, HOT);
            (line.part, line.supplier) = (self.hot_part(pair), pair * (self.suppliers / HOT) + 1);
        } else if supplier == supplier_of(3) {
            line.supplier = supplier_of(Choice::WhichSupplier.below(key, 3));
        }
        // Of 28 lines, 6 come after a fourth and 4 are a fourth, so this moves a quarter of them all.
        if number > 4 || (number == 4 && Choice::FourthLine.happens(key, 0.25)) {
            let position = Order::position(key);
            let hot = self.hot_orders[(position % HOT) as usize];
            line.order = hot.key;
            // Each order that feeds a hot one has four numbers to itself, after the hot order's own.
            line.number = (position / HOT + 1) as i32 * 4 + number;
            line.days_moved = hot.skewed_date() - order.date;
        }
        line
    }

    fn lineitem(&self, batch: &RecordBatch) -> Result<RecordBatch, ArrowError> {
        let [orders, parts, suppliers] =
            ["l_orderkey", "l_partkey", "l_suppkey"].map(|name| values::<Int64Type>(batch, name));
        let numbers = values::<Int32Type>(batch, "l_linenumber");
        let quantities = values::<Decimal128Type>(batch, "l_quantity");
        let lines: Vec<_> =
            (0..batch.num_rows()).map(|row| self.line(orders[row], numbers[row], parts[row], suppliers[row])).collect();

        let price = |row: usize, _| {
            quantities[row] / 100 * i128::from(PartGeneratorIterator::calculate_part_price(lines[row].part))
        };
        let moved = |name| rewrite::<Date32Type>(batch, name, |row, date| date + lines[row].days_moved);
        let [shipped, received] = ["l_shipdate", "l_receiptdate"].map(|name| values::<Date32Type>(batch, name));
        let is_past = |dates: &[i32], row: usize| dates[row] + lines[row].days_moved <= TODAY;
        let flag = |row: usize, flag: &str| match flag {
            _ if !is_past(received, row) => "N",
            "R" => "R",
            "N" if Choice::Returned.happens(orders[row], 0.5) => "R",
            _ => "A",
        };
        let columns = [
            rewrite::<Int64Type>(batch, "l_orderkey", |row, _| lines[row].order),
            rewrite::<Int32Type>(batch, "l_linenumber", |row, _| lines[row].number),
            rewrite::<Int64Type>(batch, "l_partkey", |row, _| lines[row].part),
            rewrite::<Int64Type>(batch, "l_suppkey", |row, _| lines[row].supplier),
            rewrite::<Decimal128Type>(batch, "l_extendedprice", price),
            moved("l_shipdate"),
            moved("l_commitdate"),
            moved("l_receiptdate"),
            rewrite_text(batch, "l_returnflag", flag),
            rewrite_text(batch, "l_linestatus", |row, _| if is_past(shipped, row) { "F" } else { "O" }),
        ];
        replace(batch, columns)
    }
}

/// Moves most customers or suppliers to the first nation of their region.
fn nations(batch: &RecordBatch, [key, nation, phone]: [&'static str; 3]) -> Result<RecordBatch, ArrowError> {
    let regions: Vec<_> = NationGenerator::default().iter().map(|nation| nation.n_regionkey).collect();
    let (keys, old) = (values::<Int64Type>(batch, key), values::<Int64Type>(batch, nation));
    let new = |row: usize| {
        let first = regions.iter().position(|&region| region == regions[old[row] as usize]);
        first.filter(|_| Choice::HotNation.happens(keys[row], HOT_NATION_SHARE)).map_or(old[row], |first| first as i64)
    };
    let columns = [
        rewrite::<Int64Type>(batch, nation, |row, _| new(row)),
        // A phone number starts with two digits that stand for the nation.
        rewrite_text(batch, phone, |row, phone| format!("{}{}", new(row) + 10, &phone[2..])),
    ];
    replace(batch, columns)
}

type Column = (&'static str, ArrayRef);

fn values<'a, T: ArrowPrimitiveType>(batch: &'a RecordBatch, name: &str) -> &'a [T::Native] {
    batch[name].as_primitive::<T>().values()
}

fn rewrite<T: ArrowPrimitiveType>(
    batch: &RecordBatch,
    name: &'static str,
    new: impl Fn(usize, T::Native) -> T::Native,
) -> Column {
    let values = values::<T>(batch, name).iter().enumerate().map(|(row, &old)| new(row, old));
    (name, Arc::new(PrimitiveArray::<T>::from_iter_values(values).with_data_type(batch[name].data_type().clone())))
}

fn rewrite_text<S: AsRef<str>>(batch: &RecordBatch, name: &'static str, new: impl Fn(usize, &str) -> S) -> Column {
    let old = batch[name].as_string_view();
    (name, Arc::new(StringViewArray::from_iter_values((0..old.len()).map(|row| new(row, old.value(row))))))
}

fn replace(batch: &RecordBatch, new: impl IntoIterator<Item = Column>) -> Result<RecordBatch, ArrowError> {
    let mut columns = batch.columns().to_vec();
    for (name, column) in new {
        columns[batch.schema_ref().index_of(name)?] = column;
    }
    RecordBatch::try_new(batch.schema(), columns)
}

#[cfg(test)]
mod tests;
