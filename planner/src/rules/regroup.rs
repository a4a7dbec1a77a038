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
pub(crate) const WIDEST_AVERAGED_DIGITS: u8 = 20;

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

/// The parts of some values that [`can_split`].
pub(crate) struct Halves {
    /// What to compute over the finer groups.
    pub finer: Vec<(FieldRef, Expr)>,
    /// How to combine each of those.
    pub combined: Vec<(FieldRef, Expr)>,
    /// The values, in terms of `combined`.
    results: Vec<(FieldRef, Expr)>,
}

impl Halves {
    /// The values are over the columns of `input`.
    pub fn of(values: &[(FieldRef, Expr)], input: &Plan, names: &mut Names) -> Result<Self> {
        let schema = input.schema()?;
        let mut halves = Self { finer: Vec::new(), combined: Vec::new(), results: Vec::new() };
        for (field, value) in values {
            let Expr::AggregateFunction(AggregateFunction { func, params }) = value else { continue };
            let mut add = |function| halves.add(function, params, &schema, names);
            let result = match func.name() {
                "count" => {
                    let count = add(Arc::clone(func))?;
                    when(count.clone().is_null(), lit(0_i64)).otherwise(count)?
                }
                // The sum is NULL wherever the count is zero. A quotient of decimals is cut where an average is.
                "avg" if field.data_type().is_floating() => {
                    add(sum_udaf())? / cast(add(count_udaf())?, DataType::Float64)
                }
                "avg" => add(sum_udaf())? / cast(add(count_udaf())?, DataType::Decimal128(20, 0)),
                _ => add(Arc::clone(func))?,
            };
            halves.results.push((Arc::clone(field), result));
        }
        Ok(halves)
    }

    /// A plan with the columns of `aggregate`, from one that has the `finer` values.
    pub fn combine(self, aggregate: &Aggregate, finer: PlanRef) -> Result<PlanRef> {
        let combined = Aggregate { values: self.combined.clone(), is_split: true, ..aggregate.clone() };
        self.finish(Plan::new(Node::Aggregate(combined), vec![finer]))
    }

    /// Adds the values to a plan that has the `combined` ones.
    pub fn finish(self, combined: PlanRef) -> Result<PlanRef> {
        compute_as(self.results, combined)
    }

    /// The column that holds a function's combined result.
    fn add(
        &mut self,
        function: Arc<AggregateUDF>,
        params: &AggregateFunctionParams,
        schema: &DFSchema,
        names: &mut Names,
    ) -> Result<Expr> {
        let value = Expr::AggregateFunction(AggregateFunction { func: Arc::clone(&function), params: params.clone() });
        if let Some(index) = self.finer.iter().position(|(_, known)| known == &value) {
            return Ok(column(self.combined[index].0.name()));
        }
        let part = names.fresh(&value.to_field(schema)?.1);
        let whole = match function.name() {
            "count" => sum(column(part.name())),
            _ => function.call(vec![column(part.name())]),
        };
        let field = names.fresh(&whole.to_field(logical_schema(&[Arc::clone(&part)])?.as_ref())?.1);
        self.finer.push((part, value));
        self.combined.push((Arc::clone(&field), whole));
        Ok(column(field.name()))
    }
}

/// Adds columns to a plan, each cast to the type of its field.
pub(crate) fn compute_as(mut computed: Vec<(FieldRef, Expr)>, input: PlanRef) -> Result<PlanRef> {
    let schema = input.schema()?;
    for (field, expr) in &mut computed {
        *expr = expr.clone().cast_to(field.data_type(), schema.as_ref())?;
    }
    Ok(if computed.is_empty() { input } else { Plan::new(Node::Compute(computed), vec![input]) })
}
