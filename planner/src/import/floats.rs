//! Makes floats sort as they compare: the two zeros tie, and so do all NaNs, above every number.
//!
//! Arrow sorts by bits. That puts `-0.0` first, splits a window's partition at it, and puts some NaNs below `-inf`.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::{DFSchema, Result};
use datafusion::functions::math::expr_fn::nanvl;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, Window, lit};

pub(super) fn key(expr: &Expr, schema: &DFSchema) -> Result<Expr> {
    Ok(match expr.get_type(schema)? {
        DataType::Float32 => nanvl(expr.clone() + lit(0_f32), lit(f32::NAN)),
        DataType::Float64 => nanvl(expr.clone() + lit(0_f64), lit(f64::NAN)),
        _ => expr.clone(),
    })
}

pub(super) fn window(window: &Window) -> Result<LogicalPlan> {
    let mut exprs = window.window_expr.clone();
    for mut expr in &mut exprs {
        while let Expr::Alias(alias) = expr {
            expr = &mut alias.expr;
        }
        if let Expr::WindowFunction(function) = expr {
            let params = &mut function.params;
            for own in params.partition_by.iter_mut().chain(params.order_by.iter_mut().map(|sort| &mut sort.expr)) {
                *own = key(own, window.input.schema())?;
            }
        }
    }
    Window::try_new_with_schema(exprs, Arc::clone(&window.input), Arc::clone(&window.schema)).map(LogicalPlan::Window)
}
