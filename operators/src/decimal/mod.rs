//! Decimal arithmetic in 64 bits, for the batches whose values allow it.
//!
//! Each column of a batch gives a bound on its magnitudes, and each operation a bound on its results. If all the
//! bounds fit in 64 bits nothing can overflow, so the loops need no checks and use vector instructions. Any other
//! batch is left to DataFusion, which is therefore the source of every error.

#[cfg(test)]
mod tests;

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Decimal128Array, RecordBatch};
use arrow::buffer::NullBuffer;
use arrow::datatypes::{DataType, Decimal128Type, FieldRef, Schema};
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::sort_properties::ExprProperties;
use datafusion::logical_expr::{ColumnarValue, Operator};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::{BinaryExpr, CastExpr, Column, Literal};

use crate::integers::integers;

type Expr = Arc<dyn PhysicalExpr>;

/// Bounds the recursion, which is repeated for each level as an expression is decoded.
const DEEPEST: usize = 12;

/// The same expression, in a form that tries 64 bits first if it is arithmetic on decimal columns and constants.
pub(crate) fn narrowed(expr: Expr, schema: &Schema) -> Result<Expr> {
    if !expr.is::<BinaryExpr>() || !is_arithmetic(&expr, schema, DEEPEST) {
        return Ok(expr);
    }
    let Ok(kind @ DataType::Decimal128(..)) = expr.data_type(schema) else { return Ok(expr) };
    let children = expr.children().into_iter().map(|child| Arc::clone(plain(child))).collect();
    Ok(Arc::new(Narrow { plain: expr.with_new_children(children)?, kind }))
}

fn plain(expr: &Expr) -> &Expr {
    expr.downcast_ref::<Narrow>().map_or(expr, |narrow| &narrow.plain)
}

fn is_arithmetic(expr: &Expr, schema: &Schema, depth: usize) -> bool {
    let (expr, Some(depth)) = (plain(expr), depth.checked_sub(1)) else { return false };
    let has_type = |expr: &Expr, test: fn(&DataType) -> bool| expr.data_type(schema).is_ok_and(|kind| test(&kind));
    let is_decimal = |kind: &DataType| matches!(kind, DataType::Decimal128(..));
    if let Some(binary) = expr.downcast_ref::<BinaryExpr>() {
        matches!(binary.op(), Operator::Plus | Operator::Minus | Operator::Multiply)
            && expr.children().into_iter().all(|side| is_arithmetic(side, schema, depth))
    } else if let Some(cast) = expr.downcast_ref::<CastExpr>() {
        let of_integers = cast.expr().is::<Column>() && has_type(cast.expr(), DataType::is_signed_integer);
        is_decimal(cast.cast_type()) && (of_integers || is_arithmetic(cast.expr(), schema, depth))
    } else {
        (expr.is::<Column>() || expr.is::<Literal>()) && has_type(expr, is_decimal)
    }
}

#[derive(Debug, Eq)]
struct Narrow {
    plain: Expr,
    kind: DataType,
}

impl PartialEq for Narrow {
    fn eq(&self, other: &Self) -> bool {
        self.plain.eq(&other.plain)
    }
}

impl Hash for Narrow {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.plain.hash(state);
    }
}

impl fmt::Display for Narrow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.plain)
    }
}

impl PhysicalExpr for Narrow {
    fn return_field(&self, schema: &Schema) -> Result<FieldRef> {
        self.plain.return_field(schema)
    }

    fn evaluate(&self, batch: &RecordBatch) -> Result<ColumnarValue> {
        let Some(Numbers { values: Values::Each(values), nulls, .. }) = Numbers::of(&self.plain, batch) else {
            return self.plain.evaluate(batch);
        };
        let wide = values.iter().map(|&value| i128::from(value)).collect::<Vec<_>>();
        Ok(ColumnarValue::Array(Arc::new(Decimal128Array::new(wide.into(), nulls).with_data_type(self.kind.clone()))))
    }

    fn children(&self) -> Vec<&Expr> {
        self.plain.children()
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Expr>) -> Result<Expr> {
        Ok(Arc::new(Self { plain: Arc::clone(&self.plain).with_new_children(children)?, kind: self.kind.clone() }))
    }

    fn get_properties(&self, children: &[ExprProperties]) -> Result<ExprProperties> {
        self.plain.get_properties(children)
    }

    fn fmt_sql(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.plain.fmt_sql(f)
    }
}

/// A batch's worth of decimals.
struct Numbers {
    values: Values,
    nulls: Option<NullBuffer>,
    scale: i8,
    /// No value is further from zero, even under a NULL.
    bound: i64,
}

enum Values {
    Each(Vec<i64>),
    All(i64),
}

impl Numbers {
    /// `None` unless every step is sure to fit.
    fn of(expr: &Expr, batch: &RecordBatch) -> Option<Self> {
        let expr = plain(expr);
        if let Some(binary) = expr.downcast_ref::<BinaryExpr>() {
            Self::of(binary.left(), batch)?.apply(*binary.op(), Self::of(binary.right(), batch)?)
        } else if let Some(cast) = expr.downcast_ref::<CastExpr>() {
            let &DataType::Decimal128(precision, scale) = cast.cast_type() else { return None };
            let numbers = Self::of(cast.expr(), batch)?.rescale(scale)?;
            (i128::from(numbers.bound) < 10_i128.pow(precision.into())).then_some(numbers)
        } else if let Some(literal) = expr.downcast_ref::<Literal>() {
            let &ScalarValue::Decimal128(Some(value), _, scale) = literal.value() else { return None };
            Self::constant(value.try_into().ok()?, scale)
        } else {
            Self::column(batch.column(expr.downcast_ref::<Column>()?.index()))
        }
    }

    fn constant(value: i64, scale: i8) -> Option<Self> {
        Some(Self { values: Values::All(value), nulls: None, scale, bound: value.checked_abs()? })
    }

    fn column(column: &ArrayRef) -> Option<Self> {
        // A value's bits, inverted if it is negative, are its magnitude or one less.
        let (mut high, mut bits) = (0, 0);
        let (values, scale) = if let Some(decimals) = column.as_primitive_opt::<Decimal128Type>() {
            let mut values = vec![0; decimals.len()];
            for (low, &wide) in values.iter_mut().zip(decimals.values()) {
                *low = wide as i64;
                high |= (wide >> 64) as i64 ^ *low >> 63;
                bits |= *low ^ *low >> 63;
            }
            (values, decimals.scale())
        } else {
            let values = integers(column).filter(|_| column.data_type().is_signed_integer())?.values().to_vec();
            bits = values.iter().fold(0, |bits, value| bits | value ^ value >> 63);
            (values, 0)
        };
        let bound = bits.checked_add(1).filter(|_| high == 0)?;
        Some(Self { values: Values::Each(values), nulls: column.nulls().cloned(), scale, bound })
    }

    /// To a scale that is no smaller, since that needs no rounding.
    fn rescale(self, scale: i8) -> Option<Self> {
        match scale.checked_sub(self.scale)? {
            0 => Some(self),
            digits => {
                self.apply(Operator::Multiply, Self::constant(10_i64.checked_pow(digits.try_into().ok()?)?, digits)?)
            }
        }
    }

    fn apply(self, operator: Operator, other: Self) -> Option<Self> {
        let nulls = NullBuffer::union(self.nulls.as_ref(), other.nulls.as_ref());
        if operator == Operator::Multiply {
            let (scale, bound) = (self.scale.checked_add(other.scale)?, self.bound.checked_mul(other.bound)?);
            return Some(Self { values: self.values.combine(other.values, |a, b| a * b), nulls, scale, bound });
        }
        let scale = self.scale.max(other.scale);
        let (left, right) = (self.rescale(scale)?, other.rescale(scale)?);
        let bound = left.bound.checked_add(right.bound)?;
        let values = match operator {
            Operator::Plus => left.values.combine(right.values, |a, b| a + b),
            Operator::Minus => left.values.combine(right.values, |a, b| a - b),
            _ => return None,
        };
        Some(Self { values, nulls, scale, bound })
    }
}

impl Values {
    fn combine(self, other: Self, operate: impl Fn(i64, i64) -> i64) -> Self {
        Self::Each(match (self, other) {
            (Self::All(a), Self::All(b)) => return Self::All(operate(a, b)),
            (Self::Each(each), Self::All(b)) => each.into_iter().map(|a| operate(a, b)).collect(),
            (Self::All(a), Self::Each(each)) => each.into_iter().map(|b| operate(a, b)).collect(),
            (Self::Each(mut left), Self::Each(right)) => {
                left.iter_mut().zip(right).for_each(|(a, b)| *a = operate(*a, b));
                left
            }
        })
    }
}
