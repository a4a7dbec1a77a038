//! Rewrites distinct aggregates so that the values of one large group are spread over tasks.
//!
//! Left alone, a distinct aggregate's state is the set of its group's values, which one task must merge and cannot
//! spill. DataFusion avoids that for a lone distinct argument. Here each argument gets a branch that groups by the
//! keys and the argument, and then by the keys. Each branch reads the input, and they are joined.

use std::sync::Arc;

use arrow::datatypes::FieldRef;
use bytesize::ByteSize;
use datafusion::common::{DFSchema, NullEquality, Result, ScalarValue, internal_datafusion_err};
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::{Expr, ExprSchemable, lit, when};
use itertools::Itertools;

use super::Importer;
use crate::exprs::substitute;
use crate::lower::logical_schema;
use crate::plan::{Aggregate, Join, Node, Plan, PlanRef, column, columns_in, position};
use crate::rules::Rule;

/// Makes -0.0 and 0.0 one value in a distinct aggregate. A grouping takes them for one, and DataFusion's sets do not.
pub(super) fn with_one_zero(value: &Expr, schema: &DFSchema) -> Result<Expr> {
    let mut value = value.clone().unalias_nested().data;
    if let Expr::AggregateFunction(AggregateFunction { params, .. }) = &mut value
        && params.distinct
        && params.order_by.is_empty()
    {
        for argument in &mut params.args {
            let kind = argument.get_type(schema)?;
            if kind.is_floating() && argument.any_column_refs() {
                *argument = argument.clone() + lit(ScalarValue::new_zero(&kind)?);
            }
        }
    }
    Ok(value)
}

/// The value that an aggregate takes the distinct ones of, with rows that its `FILTER` rejects as NULL.
fn distinct_argument(value: &Expr) -> Option<Expr> {
    let Expr::AggregateFunction(AggregateFunction { func, params }) = value else { return None };
    let ignores_nulls = matches!(func.name(), "count" | "sum" | "avg");
    match (&params.args[..], &params.filter) {
        _ if !params.distinct || !ignores_nulls || !params.order_by.is_empty() || value.is_volatile() => None,
        ([argument], None) => Some(argument.clone()),
        ([argument], Some(filter)) => when(filter.as_ref().clone(), argument.clone()).end().ok(),
        _ => None,
    }
}

fn whole(keys: Vec<FieldRef>, values: Vec<(FieldRef, Expr)>, input: PlanRef) -> PlanRef {
    Plan::new(Node::Aggregate(Aggregate::new(keys, values)), vec![input])
}

impl Importer<'_> {
    pub(super) fn should_spread(&self, aggregate: &Aggregate, input: &Plan) -> bool {
        self.settings.allows(Rule::SpreadDistinct)
            && aggregate.sets.is_none()
            && aggregate.values.iter().any(|(_, value)| distinct_argument(value).is_some())
            && input.estimate().bytes() > self.large_bytes()
    }

    /// A plan with the same columns as the aggregate.
    pub(super) fn spread_distinct(&mut self, aggregate: Aggregate, input: PlanRef) -> Result<PlanRef> {
        let mut used = columns_in(aggregate.values.iter().map(|(_, value)| value));
        used.extend(aggregate.keys.iter().map(|key| key.name().as_str()));
        let stored = input.columns.iter().filter(|field| used.contains(field.name().as_str()));
        let stored = stored.unique_by(|field| field.name()).cloned().collect_vec();
        let size = ByteSize(input.estimate().bytes() as u64);
        let kept = self.keep(input, stored)?;
        self.reasons.push(format!("{}: about {size} of values are to be made distinct", Rule::SpreadDistinct));

        let mut joined: Option<(PlanRef, Vec<Expr>)> = None;
        for argument in aggregate.values.iter().map(|(_, value)| distinct_argument(value)).unique() {
            let values = aggregate.values.iter().filter(|(_, value)| distinct_argument(value) == argument);
            let rows = self.reread(&kept)?;
            let (branch, keys) =
                self.branch(rows, &kept.fields, &aggregate.keys, argument.as_ref(), values.cloned().collect())?;
            joined = Some(match joined {
                None => (branch, keys),
                Some((earlier, first_keys)) => {
                    let on = first_keys.iter().cloned().zip(keys).collect();
                    let join = Join { nulls: NullEquality::NullEqualsNull, ..Join::inner(on, None) };
                    (Plan::new(Node::Join(join), vec![earlier, branch]), first_keys)
                }
            });
        }
        let (joined, keys) = joined.ok_or_else(|| internal_datafusion_err!("an aggregate has no values"))?;
        Ok(Plan::new(Node::Compute(aggregate.keys.into_iter().zip(keys).collect()), vec![joined]))
    }

    /// Computes the `values` that share a distinct `argument`, or have none. Also returns the branch's keys.
    ///
    /// `rows` has the columns of `stored` under names of its own.
    fn branch(
        &mut self,
        rows: PlanRef,
        stored: &[FieldRef],
        keys: &[FieldRef],
        argument: Option<&Expr>,
        mut values: Vec<(FieldRef, Expr)>,
    ) -> Result<(PlanRef, Vec<Expr>)> {
        let own = |name: &str| position(stored, name).map(|index| Arc::clone(&rows.columns[index]));
        let rename = |expr: &Expr| substitute(expr, |name| own(name).map(|field| column(field.name())));
        let keys = keys.iter().filter_map(|key| own(key.name())).collect_vec();
        let key_columns = keys.iter().map(|key| column(key.name())).collect();
        let Some(argument) = argument.map(rename).transpose()? else {
            let values =
                values.into_iter().map(|(field, value)| Ok((field, rename(&value)?))).collect::<Result<_>>()?;
            return Ok((whole(keys, values, rows), key_columns));
        };
        let field = self.names.fresh(&argument.to_field(logical_schema(&rows.columns)?.as_ref())?.1);
        for (_, value) in &mut values {
            if let Expr::AggregateFunction(AggregateFunction { params, .. }) = value {
                (params.args, params.distinct, params.filter) = (vec![column(field.name())], false, None);
            }
        }
        let computed = Plan::new(Node::Compute(vec![(Arc::clone(&field), argument)]), vec![rows]);
        let distinct = whole([&keys[..], &[field]].concat(), Vec::new(), computed);
        Ok((whole(keys, values, distinct), key_columns))
    }
}
