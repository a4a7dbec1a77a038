//! Finds a top-k's last key from the sort column alone, so that the other columns are decoded for few rows.
//!
//! The bound is a filter that keeps at least the top rows, and all that tie with the last on the first key. The
//! top-k above it still picks among them.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::Result;
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Expr, ExprSchemable, SortExpr};

use super::Importer;
use crate::estimate::Known;
use crate::exprs::{cannot_fail, inline};
use crate::plan::{Node, Plan, PlanRef, Read, Source, column, columns_in, position};
use crate::rules::Rule;

/// The whole row must take this many times the stored bytes of the columns that are scanned twice.
const PAYLOAD_RATIO: u64 = 3;
/// The bound must be expected to keep at most one row in this many.
const SPARSENESS: f64 = 64.0;

impl Importer<'_> {
    /// The input of a top-k, with a bound on its scan if that pays.
    pub(super) fn bound_top(&mut self, input: &PlanRef, keys: &[SortExpr], fetch: usize) -> Result<PlanRef> {
        let found = if self.settings.allows(Rule::TopBound) && fetch > 0 { scan_below(input, keys)? } else { None };
        let Some((scan, key)) = found else { return Ok(Arc::clone(input)) };
        let Some(read @ Read { source: Source::Table { table, .. }, .. }) = scan.as_read() else {
            return Ok(Arc::clone(input));
        };
        let stored = |names: Vec<&str>| -> Result<u64> {
            let columns: Vec<_> = names.into_iter().filter_map(|name| position(&read.fields, name)).collect();
            Ok(table.splits(&columns, None)?.iter().map(|split| split.bytes).sum())
        };
        let narrow = stored(columns_in(read.filter.iter().chain([&key])).into_iter().collect())?;
        let wide = stored(scan.columns.iter().map(|field| field.name().as_str()).collect())?;
        let (rows, field) = (scan.estimate().rows, key.to_field(scan.schema()?.as_ref())?.1);
        let ties = rows / Known::of([scan.as_ref()]).expr(&key).domain;
        let pays = wide >= PAYLOAD_RATIO * narrow.max(1)
            && read.base.rows * scan.estimate().row_bytes() > self.large_bytes()
            && SPARSENESS * (fetch as f64 + ties) <= read.base.rows;
        if !pays || !key.any_column_refs() || !compares_as_it_sorts(field.data_type()) {
            return Ok(Arc::clone(input));
        }

        let needs = self.needs.clone();
        let bound = self.scalar(&field, |importer| {
            importer.needs = needs;
            let ratio = wide / narrow.max(1);
            importer.reasons.push(format!("{}: whole rows take {ratio} times what finding {key} does", Rule::TopBound));
            let rows = scan.with(Node::Read(read.afresh()), vec![]);
            let values = importer.compute(rows, vec![key.clone()], &[Arc::clone(&field)], false);
            let keys = vec![keys[0].with_expr(column(&values.columns[0]))];
            let top = values.under(Node::Sort { keys, fetch: Some(fetch) });
            Ok(top.under(Node::Limit { skip: fetch - 1, fetch: Some(1) }))
        })?;
        let filter = conjunction(read.filter.iter().cloned().chain([within(key, &keys[0], bound)]));
        let bounded = scan.with(Node::Read(Read { filter, ..read.afresh() }), vec![]);
        input.replace(&mut |plan| Arc::ptr_eq(plan, &scan).then(|| Arc::clone(&bounded)))
    }
}

/// The leaf of a plan that only computes columns, and the first key in its terms. `None` if to drop rows there could
/// hide an error.
fn scan_below(input: &PlanRef, keys: &[SortExpr]) -> Result<Option<(PlanRef, Expr)>> {
    let is_safe = |plan: &Plan, exprs: Vec<&Expr>| -> Result<bool> {
        let schema = plan.schema()?;
        Ok(exprs.into_iter().all(|expr| cannot_fail(expr, &schema)))
    };
    if keys.is_empty() || !is_safe(input, keys.iter().map(|key| &key.expr).collect())? {
        return Ok(None);
    }
    let (mut plan, mut key) = (input, keys[0].expr.clone());
    while let Node::Compute(computed) = &plan.node {
        plan = &plan.inputs[0];
        if !is_safe(plan, computed.iter().map(|(_, expr)| expr).collect())? {
            return Ok(None);
        }
        key = inline(&key, computed)?;
    }
    Ok(Some((Arc::clone(plan), key)))
}

/// Floats do but for their two zeros, which compare equal and so only keep more rows.
fn compares_as_it_sorts(kind: &DataType) -> bool {
    kind.is_numeric() || matches!(kind, DataType::Date32 | DataType::Timestamp(..) | DataType::Utf8View)
}

/// The bound is NULL if there are too few rows, or if the last of the top rows has no key. Every row passes then.
fn within(key: Expr, order: &SortExpr, bound: Expr) -> Expr {
    let before = if order.asc { key.clone().lt_eq(bound.clone()) } else { key.clone().gt_eq(bound.clone()) };
    let before = if order.nulls_first { before.or(key.is_null()) } else { before };
    bound.is_null().or(before)
}
