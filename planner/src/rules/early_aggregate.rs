//! Aggregates one side of some joins first, where that leaves the joins and the aggregate above far less to do.
//!
//! The early aggregate groups by every column of its side that is read on the way up. The rows of one group would
//! all have met the same fate, so one row that holds their totals can stand for them.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::datatypes::FieldRef;
use datafusion::common::Result;
use datafusion::logical_expr::Expr;
use datafusion::logical_expr::expr::AggregateFunction;
use itertools::Itertools;

use super::regroup::{self, Halves};
use crate::estimate::Known;
use crate::exprs::{cannot_fail, groups_exactly, inline};
use crate::import::Names;
use crate::plan::{Aggregate, Join, Node, Phase, Plan, PlanRef, column, columns_in, names};

/// Costs are for one row, where hashing and comparing eight bytes of key costs 1.
const JOIN_COST: f64 = 2.0;
const EXCHANGE_COST: f64 = 4.0;
/// Several tasks meet each group, and each sends a row for it.
const TASKS_PER_GROUP: f64 = 2.0;
/// What a lookup costs besides in a table of more than [`CACHED_ROWS`].
const MISS_COST: f64 = 3.0;
const CACHED_ROWS: f64 = 50_000.0;
const CLEAR_GAIN: f64 = 0.75;

/// Leaves inputs of up to `large_bytes` alone. Adds a line to `changes` for each aggregate that it splits.
pub(crate) fn push(plan: &PlanRef, names: &mut Names, large_bytes: f64, changes: &mut Vec<String>) -> Result<PlanRef> {
    let plan = plan.map_inputs(|input| push(input, names, large_bytes, changes))?;
    let Node::Aggregate(aggregate @ Aggregate { phase: Phase::Whole, sets: None, is_split: false, .. }) = &plan.node
    else {
        return Ok(plan);
    };
    let above = &plan.inputs[0];
    let mut site = Site {
        input: Arc::clone(above),
        read: aggregate.keys.iter().map(|key| key.name().clone()).collect(),
        values: aggregate.values.clone(),
        path: Vec::new(),
        cost_above: above.estimate().rows * grouping_cost(&aggregate.keys, above, plan.estimate().rows),
    };
    let mut best = None;
    let mut least = CLEAR_GAIN;
    while site.descend()? {
        if site.input.estimate().bytes() > large_bytes
            && let Some(share) = site.share_of_cost()?.filter(|&share| share < least)
        {
            (best, least) = (Some(site.clone()), share);
        }
    }
    let Some(site) = best else { return Ok(plan) };
    changes.push(site.explain());
    let halves = Halves::of(&site.values, &site.input, names)?;
    let joined = site.build(halves.finer.clone());
    halves.combine(aggregate, joined)
}

/// A place below an aggregate, where an early one might go.
#[derive(Clone)]
struct Site {
    input: PlanRef,
    /// The columns that are read above it, other than by `values`.
    read: BTreeSet<String>,
    /// The aggregate's, in terms of `input`.
    values: Vec<(FieldRef, Expr)>,
    /// The nodes above it from the top, each with its inputs and which of them leads here.
    path: Vec<(Node, Vec<PlanRef>, usize)>,
    cost_above: f64,
}

impl Site {
    /// Moves below the next node, if the aggregate can pass it.
    fn descend(&mut self) -> Result<bool> {
        let plan = Arc::clone(&self.input);
        let (node, side, read) = match &plan.node {
            Node::Filter(predicate) => (plan.node.clone(), 0, vec![predicate]),
            Node::Compute(computed) if !computed.iter().any(|(_, expr)| expr.is_volatile()) => {
                for (_, value) in &mut self.values {
                    *value = inline(value, computed)?;
                }
                let kept = computed.iter().filter(|(field, _)| self.read.contains(field.name())).collect_vec();
                let node = Node::Compute(kept.iter().copied().cloned().collect());
                (node, 0, kept.into_iter().map(|(_, expr)| expr).collect())
            }
            Node::Join(join) if let Some(side) = self.side_of(&plan, join) => {
                self.cost_above += plan.estimate().rows * (JOIN_COST + misses(plan.inputs[1 - side].estimate().rows));
                (plan.node.clone(), side, join.keys(0).chain(join.keys(1)).chain(&join.condition).collect())
            }
            _ => return Ok(false),
        };
        self.read.extend(columns_in(read.iter().copied()).into_iter().map(String::from));
        self.path.push((node, plan.inputs.clone(), side));
        self.input = Arc::clone(&plan.inputs[side]);
        Ok(!read.into_iter().any(Expr::is_volatile))
    }

    /// The larger side of a join that has all that the values need.
    fn side_of(&self, plan: &Plan, join: &Join) -> Option<usize> {
        let values = || self.values.iter().map(|(_, value)| value);
        // A row that an outer join pads must add nothing to any value, as it will have no totals to add.
        let skips_padding = |value: &Expr| {
            matches!(value, Expr::AggregateFunction(AggregateFunction { params, .. })
                if matches!(params.args[..], [Expr::Column(_)]))
        };
        let sides = (0..2).filter(|&side| {
            join.emits(side)
                && columns_in(values()).into_iter().all(|name| plan.inputs[side].has(name))
                && (!join.keeps_unmatched(1 - side) || values().all(skips_padding))
        });
        sides.max_by(|&a, &b| plan.inputs[a].estimate().rows.total_cmp(&plan.inputs[b].estimate().rows))
    }

    fn keys(&self) -> Vec<FieldRef> {
        let keys = self.input.columns.iter().filter(|field| self.read.contains(field.name()));
        keys.unique_by(|field| field.name()).cloned().collect()
    }

    fn aggregate(&self, values: Vec<(FieldRef, Expr)>) -> PlanRef {
        let aggregate = Aggregate { is_split: true, ..Aggregate::new(self.keys(), values) };
        Plan::new(Node::Aggregate(aggregate), vec![Arc::clone(&self.input)])
    }

    /// The cost with an early aggregate here, over the cost without. `None` if there can be none.
    fn share_of_cost(&self) -> Result<Option<f64>> {
        let (keys, schema) = (self.keys(), self.input.schema()?);
        // The values will be computed for rows that the joins would have dropped.
        let is_safe = |value: &Expr| match value {
            Expr::AggregateFunction(AggregateFunction { params, .. }) if regroup::can_split(value, &schema) => {
                params.args.iter().chain(params.filter.as_deref()).all(|part| cannot_fail(part, &schema))
            }
            _ => false,
        };
        // Without keys, an aggregate makes a row out of nothing.
        let is_possible = matches!(self.path.last(), Some((Node::Join(_), ..)))
            && !keys.is_empty()
            && keys.iter().all(|key| groups_exactly(key.data_type()))
            && self.values.iter().all(|(_, value)| is_safe(value));
        Ok(is_possible.then(|| {
            let (rows, groups) = (self.input.estimate().rows, self.aggregate(Vec::new()).estimate().rows);
            let early =
                rows * grouping_cost(&keys, &self.input, groups) + rows.min(TASKS_PER_GROUP * groups) * EXCHANGE_COST;
            early / self.cost_above + groups / rows
        }))
    }

    fn explain(&self) -> String {
        let (rows, groups) = (self.input.estimate().rows, self.aggregate(Vec::new()).estimate().rows);
        let keys = names(&self.keys()).join(", ");
        format!(
            "grouping by {keys} first leaves rows estimated at {groups:.0} to join, of those estimated at {rows:.0}"
        )
    }

    fn build(&self, values: Vec<(FieldRef, Expr)>) -> PlanRef {
        self.path.iter().rfold(self.aggregate(values), |below, (node, inputs, side)| {
            let mut inputs = inputs.clone();
            inputs[*side] = below;
            Plan::new(node.clone(), inputs)
        })
    }
}

fn grouping_cost(keys: &[FieldRef], input: &Plan, groups: f64) -> f64 {
    let known = Known::of([input]);
    1.0 + keys.iter().map(|key| known.expr(&column(key.name())).bytes / 8.0).sum::<f64>() + misses(groups)
}

fn misses(table_rows: f64) -> f64 {
    if table_rows > CACHED_ROWS { MISS_COST } else { 0.0 }
}
