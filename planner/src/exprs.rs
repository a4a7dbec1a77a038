//! What a rewrite must know about an expression before it moves one.

use arrow::datatypes::{DECIMAL128_MAX_PRECISION, DataType, FieldRef};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, Result, ScalarValue};
use datafusion::logical_expr::{BinaryExpr, Cast, Expr, ExprSchemable, Operator};

/// Replaces each column for which `replacement` has something.
pub(crate) fn substitute(expr: &Expr, replacement: impl Fn(&str) -> Option<Expr>) -> Result<Expr> {
    let replaced = expr.clone().transform_up(|expr| match expr.try_as_col().and_then(|old| replacement(&old.name)) {
        Some(new) => Ok(Transformed::yes(new)),
        None => Ok(Transformed::no(expr)),
    });
    Ok(replaced?.data)
}

/// The same value, in terms of the input of a node that computes some of its columns.
pub(crate) fn inline(expr: &Expr, computed: &[(FieldRef, Expr)]) -> Result<Expr> {
    substitute(expr, |name| computed.iter().find(|(field, _)| field.name() == name).map(|(_, expr)| expr.clone()))
}

/// Whether values that fall in one group are the same in every way. The two zeros of a float are not.
pub(crate) fn groups_exactly(kind: &DataType) -> bool {
    !kind.is_floating() && !kind.is_nested() && !matches!(kind, DataType::Null | DataType::Dictionary(..))
}

/// Whether an expression is sure to give each row one value and no error, so that it may see more rows or fewer.
pub(crate) fn cannot_fail(expr: &Expr, schema: &DFSchema) -> bool {
    expr.exists(|part| Ok(!is_total(part, schema)?)).is_ok_and(|may_fail| !may_fail)
}

/// Judges one operation, whatever its arguments are made of.
fn is_total(expr: &Expr, schema: &DFSchema) -> Result<bool> {
    use Operator::*;
    Ok(match expr {
        Expr::Column(_) | Expr::Literal(..) | Expr::Placeholder(_) | Expr::Case(_) | Expr::InList(_) => true,
        Expr::Not(_) | Expr::IsNull(_) | Expr::IsNotNull(_) | Expr::IsTrue(_) | Expr::IsNotTrue(_) => true,
        // Wraps every float that is a sort key.
        Expr::ScalarFunction(call) => call.name() == "nanvl",
        Expr::Cast(Cast { expr, field }) => holds_all(field.data_type(), &expr.get_type(schema)?),
        Expr::BinaryExpr(BinaryExpr { op: op @ (Plus | Minus | Multiply | Divide | Modulo), left, right }) => {
            // Integers wrap round. A decimal's type has room for any result, unless it was cut to the widest.
            let kind = expr.get_type(schema)?;
            let has_room = matches!(kind, DataType::Decimal128(digits, _) if digits < DECIMAL128_MAX_PRECISION);
            let is_positive = |value: &ScalarValue| ScalarValue::new_zero(&value.data_type()).is_ok_and(|z| *value > z);
            (has_room || kind.is_integer() || kind.is_floating())
                && [left, right].iter().all(|side| side.get_type(schema).is_ok_and(|side| side.is_numeric()))
                && (!matches!(op, Divide | Modulo) || right.as_literal().is_some_and(is_positive))
        }
        Expr::BinaryExpr(BinaryExpr { op, .. }) => {
            matches!(op, Eq | NotEq | Lt | LtEq | Gt | GtEq | And | Or | IsDistinctFrom | IsNotDistinctFrom)
        }
        _ => false,
    })
}

fn holds_all(to: &DataType, from: &DataType) -> bool {
    match (to, from) {
        (DataType::Float64, from) => from.is_numeric(),
        (DataType::Int64, from) => from.is_signed_integer(),
        (&DataType::Decimal128(digits, scale), &DataType::Decimal128(from_digits, from_scale)) => {
            scale >= from_scale
                && i16::from(digits) - i16::from(scale) >= i16::from(from_digits) - i16::from(from_scale)
        }
        (&DataType::Decimal128(digits, scale), from) if from.is_integer() => {
            let from_digits = if from.primitive_width() == Some(8) { 20 } else { 10 };
            scale >= 0 && i16::from(digits) - i16::from(scale) >= from_digits
        }
        _ => to == from,
    }
}
