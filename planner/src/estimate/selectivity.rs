//! Guesses the share of rows that a predicate keeps.

use datafusion::logical_expr::{BinaryExpr, Expr, Operator};

use super::Known;
use super::table::ordinal;

/// For a predicate that says nothing which statistics can check.
const UNKNOWN: f64 = 0.33;
const LIKE: f64 = 0.15;
const NULLS: f64 = 0.05;

/// Also narrows the columns in `known` to what the predicate leaves of them.
pub(crate) fn selectivity(predicate: &Expr, known: &mut Known) -> f64 {
    let unless = |negated: bool, share: f64| if negated { 1.0 - share } else { share };
    match predicate {
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::And, right }) => {
            selectivity(left, known) * selectivity(right, known)
        }
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Or, right }) => {
            let [left, right] = [left, right].map(|side| selectivity(side, &mut known.clone()));
            (left + right).min(1.0)
        }
        Expr::BinaryExpr(BinaryExpr { left, op, right }) => match op.swap() {
            Some(swapped) if !left.any_column_refs() => comparison(right, swapped, left, known),
            _ => comparison(left, *op, right, known),
        },
        Expr::InList(list) if list.negated => 1.0 - among(&list.expr, list.list.len(), &mut known.clone()).min(0.9),
        Expr::InList(list) => among(&list.expr, list.list.len(), known),
        Expr::Not(inner) => (1.0 - selectivity(inner, &mut known.clone())).max(NULLS),
        Expr::Like(like) | Expr::SimilarTo(like) => unless(like.negated, LIKE),
        Expr::IsNull(_) => NULLS,
        Expr::IsNotNull(_) => 1.0 - NULLS,
        _ => UNKNOWN,
    }
}

fn comparison(left: &Expr, op: Operator, right: &Expr, known: &mut Known) -> f64 {
    let value = right.as_literal().and_then(ordinal);
    let range = value.and_then(|value| match op {
        Operator::Lt => Some((f64::MIN, value - 1.0)),
        Operator::LtEq => Some((f64::MIN, value)),
        Operator::Gt => Some((value + 1.0, f64::MAX)),
        Operator::GtEq => Some((value, f64::MAX)),
        _ => None,
    });
    match (op, known.column_mut(left)) {
        (_, Some(column)) if range.is_some() && column.range.is_some() => column.restrict(range),
        (Operator::Eq | Operator::IsNotDistinctFrom, _) if right.any_column_refs() => {
            1.0 / known.expr(left).domain.min(known.expr(right).domain)
        }
        (Operator::Eq | Operator::IsNotDistinctFrom, _) => among(left, 1, known),
        (Operator::NotEq | Operator::IsDistinctFrom, _) => 1.0 - 1.0 / known.expr(left).domain.max(2.0),
        _ => UNKNOWN,
    }
}

/// The share of rows for which `expr` is one of `count` constants.
fn among(expr: &Expr, count: usize, known: &mut Known) -> f64 {
    let count = count as f64;
    match known.column_mut(expr) {
        Some(column) => {
            let share = (count / column.domain).min(1.0);
            column.domain = column.domain.min(count).max(1.0);
            share
        }
        // A function usually has far fewer results than arguments.
        None => (count / known.expr(expr).domain.min(25.0)).min(1.0),
    }
}
