//! Splits an aggregate in two: one over finer groups, and one that combines their results.

use std::sync::Arc;

use arrow::datatypes::{DataType, FieldRef};
use datafusion::common::{DFSchema, Result};
use datafusion::functions_aggregate::expr_fn::sum;
use datafusion::functions_aggregate::{count::count_udaf, sum::sum_udaf};
use datafusion::logical_expr::expr::{AggregateFunction, AggregateFunctionParams};
use datafusion::logical_expr::{AggregateUDF, Expr, ExprSchemable, cast, lit, when};

use crate::import::Names;
use crate::lower::logical_schema;
use crate::plan::{Aggregate, Node, Plan, PlanRef, column};

/// The sum of a wider decimal could overflow when it is scaled up for the division.
const WIDEST_AVERAGED_DIGITS: u8 = 20;

/// Whether the value can be had from its results over parts of a group.
pub(crate) fn can_split(value: &Expr, schema: &DFSchema) -> bool {
    let Expr::AggregateFunction(AggregateFunction { func, params }) = value else { return false };
    let kind = params.args.first().and_then(|argument| argument.get_type(schema).ok());
    let combines = match (func.name(), kind) {
        ("count" | "bool_and" | "bool_or", _) => true,
        ("min" | "max", Some(kind)) => !kind.is_nested(),
        ("sum", Some(kind)) => kind.is_integer() || matches!(kind, DataType::Float64 | DataType::Decimal128(..)),
        ("avg", Some(kind)) => matches!(kind, DataType::Float64 | DataType::Decimal128(..=WIDEST_AVERAGED_DIGITS, 0..)),
        _ => false,
    };
    combines && !params.distinct && params.order_by.is_empty() && !value.is_volatile()
}

/// A plan with the columns of `aggregate`, all of whose values [`can_split`].
///
/// `below` is given the values to compute over the finer groups, whose input has `fields`. It returns the plan of
/// the rows to combine.
pub(crate) fn split(
    aggregate: &Aggregate,
    fields: &[FieldRef],
    names: &mut Names,
    below: impl FnOnce(Vec<(FieldRef, Expr)>) -> PlanRef,
) -> Result<PlanRef> {
    let mut halves = Halves { names, schema: logical_schema(fields)?, finer: Vec::new(), combined: Vec::new() };
    let mut results = Vec::new();
    for (field, value) in &aggregate.values {
        let Expr::AggregateFunction(AggregateFunction { func, params }) = value else { continue };
        let result = match func.name() {
            "count" => {
                let count = halves.add(Arc::clone(func), params)?;
                when(count.clone().is_null(), lit(0_i64)).otherwise(count)?
            }
            "avg" => {
                let kind =
                    if field.data_type().is_floating() { DataType::Float64 } else { DataType::Decimal128(20, 0) };
                // The sum is NULL wherever the count is zero. A quotient of decimals is cut where an average is.
                halves.add(sum_udaf(), params)? / cast(halves.add(count_udaf(), params)?, kind)
            }
            _ => halves.add(Arc::clone(func), params)?,
        };
        results.push((Arc::clone(field), result));
    }
    let combined = Aggregate { values: halves.combined, is_split: true, ..aggregate.clone() };
    let combined = Plan::new(Node::Aggregate(combined), vec![below(halves.finer)]);
    let schema = logical_schema(&combined.columns)?;
    for (field, result) in &mut results {
        *result = result.clone().cast_to(field.data_type(), schema.as_ref())?;
    }
    Ok(if results.is_empty() { combined } else { Plan::new(Node::Compute(results), vec![combined]) })
}

struct Halves<'a> {
    names: &'a mut Names,
    schema: Arc<DFSchema>,
    finer: Vec<(FieldRef, Expr)>,
    /// One for each of `finer`.
    combined: Vec<(FieldRef, Expr)>,
}

impl Halves<'_> {
    /// The column that holds a function's combined result.
    fn add(&mut self, function: Arc<AggregateUDF>, params: &AggregateFunctionParams) -> Result<Expr> {
        let value = Expr::AggregateFunction(AggregateFunction { func: Arc::clone(&function), params: params.clone() });
        if let Some(index) = self.finer.iter().position(|(_, known)| known == &value) {
            return Ok(column(self.combined[index].0.name()));
        }
        let part = self.names.fresh(&value.to_field(self.schema.as_ref())?.1);
        let whole = match function.name() {
            "count" => sum(column(part.name())),
            _ => function.call(vec![column(part.name())]),
        };
        let field = self.names.fresh(&whole.to_field(logical_schema(&[Arc::clone(&part)])?.as_ref())?.1);
        self.finer.push((part, value));
        self.combined.push((Arc::clone(&field), whole));
        Ok(column(field.name()))
    }
}
