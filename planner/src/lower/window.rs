//! Gives a window to Collet's own operator, if that has all its functions, frames and types.

use std::sync::Arc;

use arrow::datatypes::{DataType, FieldRef};
use collet_operators::{self as operators, FrameEnd, Operator, WindowKind};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, Result, ScalarValue};
use datafusion::logical_expr::expr::{NullTreatment, WindowFunction};
use datafusion::logical_expr::{
    Expr, ExprSchemable, LogicalPlan, WindowFrame, WindowFrameBound, WindowFrameUnits, lit,
};
use itertools::Itertools;

use super::{Exec, Lowering, logical_schema, schema_of};
use crate::exprs::groups_exactly;
use crate::plan::{Library, column};
use crate::rules::regroup::WIDEST_AVERAGED_DIGITS;

/// A sliding frame is summed afresh for each row, which beats DataFusion's way while it is about this short.
const WIDEST_FRAME: i32 = 100;
/// The rows that a frame reaches over are copied for each batch.
const FARTHEST_ROW: i32 = 1024;

impl Lowering {
    /// The input's columns and then the window's, or `None` to leave the operator to DataFusion.
    pub(super) fn window(&self, library: &Library, inputs: &[Exec]) -> Result<Option<Exec>> {
        let (Some(functions), [input]) = (library.window_functions()?, inputs) else { return Ok(None) };
        let keys = functions.iter().map(|function| (&function.params.partition_by, &function.params.order_by));
        let Ok((partition, order)) = keys.into_iter().all_equal_value() else { return Ok(None) };
        let (fields, added) = (input.schema().fields().clone(), &library.fields[library.input_columns[0].len()..]);
        let schema = logical_schema(&fields)?;
        let planned = functions.iter().zip(added).map(|(function, field)| plan(function, field, &schema));
        let planned = planned.collect::<Option<Vec<_>>>();
        let has_plain_keys = order.iter().all(|key| flat_type(&key.expr, &schema).is_some())
            && partition.iter().all(|key| flat_type(key, &schema).is_some_and(|kind| groups_exactly(&kind)));
        let Some(planned) = planned.filter(|_| has_plain_keys) else {
            return Ok(None);
        };
        let encode = |exprs: Vec<&Expr>| exprs.into_iter().map(|expr| self.encode(expr, &fields)).try_collect();
        let function = |(function, arguments): (_, Vec<Expr>)| {
            Ok(operators::WindowFunction { arguments: encode(arguments.iter().collect())?, ..function })
        };
        let operator = operators::Window {
            partition: encode(partition.iter().collect())?,
            order: encode(order.iter().map(|key| &key.expr).collect())?,
            descending: order.iter().map(|key| !key.asc).collect(),
            nulls_first: order.iter().map(|key| key.nulls_first).collect(),
            functions: planned.into_iter().map(function).collect::<Result<_>>()?,
        };
        Ok(Some(
            Operator::Window(operator)
                .into_plan(schema_of(fields.iter().chain(added).cloned()), vec![Arc::clone(input)]),
        ))
    }
}

impl Library {
    /// A window's functions in terms of its input's columns, unless they hold a subquery.
    pub(crate) fn window_functions(&self) -> Result<Option<Vec<WindowFunction>>> {
        let (LogicalPlan::Window(window), [columns]) = (self.plan.as_ref(), &self.input_columns[..]) else {
            return Ok(None);
        };
        // Inside a recursive query, the window may have more below it than its input.
        if !matches!(window.input.as_ref(), LogicalPlan::Extension(_)) {
            return Ok(None);
        }
        let rename = |expr: Expr| match expr {
            Expr::Column(old) => Ok(Transformed::yes(column(&columns[window.input.schema().index_of_column(&old)?]))),
            other => Ok(Transformed::no(other)),
        };
        let function = |expr: &Expr| match expr.clone().unalias_nested().data.transform_up(rename)?.data {
            Expr::WindowFunction(function) => Ok(Some(*function)),
            _ => Ok(None),
        };
        window.window_expr.iter().map(function).collect()
    }
}

/// The type of an expression that may be evaluated twice, if Arrow can compare its values.
fn flat_type(expr: &Expr, schema: &DFSchema) -> Option<DataType> {
    let is_flat = |kind: &DataType| !kind.is_nested() && !matches!(kind, DataType::Null | DataType::Dictionary(..));
    expr.get_type(schema).ok().filter(|kind| is_flat(kind) && !expr.is_volatile())
}

/// The operator's form of a function, and its arguments.
fn plan(
    WindowFunction { fun, params }: &WindowFunction,
    result: &FieldRef,
    schema: &DFSchema,
) -> Option<(operators::WindowFunction, Vec<Expr>)> {
    use DataType::*;
    if params.distinct || params.filter.is_some() || params.null_treatment == Some(NullTreatment::IgnoreNulls) {
        return None;
    }
    let rank = |kind: WindowKind| Some((operators::WindowFunction { kind: kind.into(), ..Default::default() }, vec![]));
    let given = params.args.first().and_then(|value| flat_type(value, schema));
    let is_ordered = |kind: &DataType| {
        kind.is_signed_integer() || matches!(kind, Float64 | Decimal128(..) | Date32 | Timestamp(_, None))
    };
    let kind = match (fun.name(), given) {
        ("row_number", _) => return rank(WindowKind::RowNumber),
        ("rank", _) => return rank(WindowKind::Rank),
        ("dense_rank", _) => return rank(WindowKind::DenseRank),
        (name @ ("lag" | "lead"), Some(kind)) if &kind == result.data_type() => {
            return shift(&params.args, if name == "lag" { -1 } else { 1 }, &kind);
        }
        _ if params.args.len() != 1 => return None,
        ("count", Some(_)) => WindowKind::Count,
        ("sum", Some(Int64 | Float64 | Decimal128(..))) => WindowKind::Sum,
        ("avg", Some(Float64 | Decimal128(..=WIDEST_AVERAGED_DIGITS, 0..))) => WindowKind::Average,
        ("min", Some(kind)) if is_ordered(&kind) => WindowKind::Least,
        ("max", Some(kind)) if is_ordered(&kind) => WindowKind::Greatest,
        _ => return None,
    };
    Some((operators::WindowFunction { kind: kind.into(), ..frame(&params.window_frame)? }, params.args.clone()))
}

fn shift(arguments: &[Expr], direction: i32, kind: &DataType) -> Option<(operators::WindowFunction, Vec<Expr>)> {
    let rows = direction * arguments.get(1).map_or(Some(1), |rows| distance(rows.as_literal()?))?;
    let mut values = vec![arguments[0].clone()];
    if let Some(default) = arguments.get(2) {
        values.push(lit(default.as_literal()?.cast_to(kind).ok()?));
    }
    let kind = WindowKind::Shift.into();
    Some((operators::WindowFunction { kind, first: Some(rows), last: rows, ..Default::default() }, values))
}

fn frame(frame: &WindowFrame) -> Option<operators::WindowFunction> {
    let counts_rows = frame.units == WindowFrameUnits::Rows;
    if frame.start_bound.is_unbounded() {
        let end = match &frame.end_bound {
            WindowFrameBound::CurrentRow if counts_rows => FrameEnd::Row,
            WindowFrameBound::CurrentRow => FrameEnd::Peers,
            bound => bound.is_unbounded().then_some(FrameEnd::Partition)?,
        };
        return Some(operators::WindowFunction { end: end.into(), ..Default::default() });
    }
    let offset = |bound: &WindowFrameBound| match bound {
        WindowFrameBound::Preceding(rows) => Some(-distance(rows)?),
        WindowFrameBound::CurrentRow => Some(0),
        WindowFrameBound::Following(rows) => distance(rows),
    };
    let (first, last) = (offset(&frame.start_bound)?, offset(&frame.end_bound)?);
    (counts_rows && (0..WIDEST_FRAME).contains(&(last - first))).then(|| operators::WindowFunction {
        first: Some(first),
        last,
        ..Default::default()
    })
}

fn distance(rows: &ScalarValue) -> Option<i32> {
    let rows = match *rows {
        ScalarValue::Int64(rows) => i32::try_from(rows?).ok(),
        ScalarValue::UInt64(rows) => i32::try_from(rows?).ok(),
        _ => None,
    };
    rows.filter(|rows| (0..=FARTHEST_ROW).contains(rows))
}
