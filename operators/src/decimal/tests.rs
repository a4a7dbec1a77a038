//! Compares narrow arithmetic with DataFusion's, on values at the edges of 64 and 128 bits.

use std::cell::Cell;
use std::sync::Arc;

use arrow::array::{ArrayRef, Decimal128Array, Int64Array, RecordBatch};
use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{BinaryExpr, CastExpr, Column, lit};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::TestRunner;

use super::{Expr, Narrow, Numbers, narrowed};
use crate::join::tests::seeded;

fn values() -> impl Strategy<Value = Option<i128>> {
    let near_a_power = (select(&[0, 0, 3, 3, 3, 10, 10, 20, 31, 32, 62, 63, 64, 120][..]), -1..=1_i128, any::<bool>());
    prop::option::weighted(
        0.9,
        near_a_power.prop_map(|(bits, off, negate)| ((1 << bits) + off) * if negate { -1 } else { 1 }),
    )
}

fn batches() -> impl Strategy<Value = RecordBatch> {
    prop::collection::vec(prop::array::uniform3(values()), 0..4).prop_map(|rows| {
        let decimals = |index: usize, scale| -> ArrayRef {
            Arc::new(
                Decimal128Array::from_iter(rows.iter().map(|row| row[index]))
                    .with_precision_and_scale(38, scale)
                    .unwrap(),
            )
        };
        let integers = Arc::new(Int64Array::from_iter(rows.iter().map(|row| row[2].map(|value| value as i64))));
        let columns = [("a", decimals(0, 2), true), ("b", decimals(1, -1), true), ("c", integers, true)];
        RecordBatch::try_from_iter_with_nullable(columns).unwrap()
    })
}

fn expressions() -> impl Strategy<Value = Expr> {
    let column = |name, index| Arc::new(Column::new(name, index)) as Expr;
    let cast = |(expr, kind)| Arc::new(CastExpr::new(expr, kind, None)) as Expr;
    let types = || select(vec![DataType::Decimal128(4, 2), DataType::Decimal128(20, 0), DataType::Decimal128(30, 5)]);
    let leaves = prop_oneof![
        select(vec![column("a", 0), column("b", 1)]),
        (Just(column("c", 2)), types()).prop_map(cast),
        (values(), 0..4_i8).prop_map(|(value, scale)| lit(ScalarValue::Decimal128(value, 38, scale))),
    ];
    leaves.prop_recursive(3, 6, 2, move |inner| {
        let operators = select(&[Operator::Plus, Operator::Minus, Operator::Multiply][..]);
        prop_oneof![
            4 => (inner.clone(), operators, inner.clone()).prop_map(|(a, op, b)| Arc::new(BinaryExpr::new(a, op, b)) as Expr),
            1 => (inner, types()).prop_map(cast),
        ]
    })
}

#[test]
fn gives_the_same_values_and_errors_as_datafusion() {
    let (narrow, wide, failed) = (Cell::new(0), Cell::new(0), Cell::new(0));
    let check = |(expr, batch): (Expr, RecordBatch)| {
        let ours = Arc::clone(&expr).transform_up(|expr| narrowed(expr, &batch.schema()).map(Transformed::yes));
        let ours = ours.unwrap().data;
        let outcome = |expr: &Expr| {
            let values = expr.evaluate(&batch).and_then(|value| value.into_array(batch.num_rows()));
            values.map(|values| values.to_data()).map_err(|error| error.strip_backtrace())
        };
        prop_assert_eq!(outcome(&ours), outcome(&expr));
        if ours.is::<Narrow>() && batch.num_rows() > 0 {
            let slow = if outcome(&expr).is_ok() { &wide } else { &failed };
            Numbers::of(&ours, &batch).map_or(slow, |_| &narrow).update(|count| count + 1);
        }
        Ok(())
    };
    TestRunner::new(seeded(4000)).run(&(expressions(), batches()), check).unwrap();
    assert!([&narrow, &wide, &failed].iter().all(|count| count.get() > 50), "{narrow:?} {wide:?} {failed:?}");
}
