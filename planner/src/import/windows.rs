//! Spares windows their sort: of all rows where they only total whole partitions, and of most where few ranks count.

use std::sync::Arc;

use bytesize::ByteSize;
use datafusion::common::{NullEquality, Result, ScalarValue};
use datafusion::logical_expr::expr::{AggregateFunction, WindowFunction};
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{BinaryExpr, Expr, ExprSchemable, Operator, WindowFunctionDefinition};
use itertools::Itertools;

use super::{Imported, Importer};
use crate::exprs::{cannot_fail, groups_exactly, substitute};
use crate::plan::{Aggregate, Join, Leaders, Library, Node, Plan, PlanRef, column, names, position};
use crate::rules::{Rule, regroup};

/// Each partition keeps this many codes at most, and moves them along to admit a new one.
const MOST_PLACES: u32 = 256;

/// A window, with its functions in terms of its input's columns.
struct Window<'a> {
    library: &'a Library,
    input: &'a PlanRef,
    functions: Vec<WindowFunction>,
}

/// `None` unless the plan is a window whose functions agree on a partition of keys that can be grouped by.
fn as_window(plan: &Plan) -> Result<Option<Window<'_>>> {
    let (Node::Library(library), [input]) = (&plan.node, &plan.inputs[..]) else { return Ok(None) };
    let Some(functions) = library.window_functions()? else { return Ok(None) };
    let Ok(keys) = functions.iter().map(|function| &function.params.partition_by).all_equal_value() else {
        return Ok(None);
    };
    let schema = input.schema()?;
    let is_key = |key: &Expr| !key.is_volatile() && key.get_type(&schema).is_ok_and(|kind| groups_exactly(&kind));
    Ok(keys.iter().all(is_key).then_some(Window { library, input, functions }))
}

impl Importer<'_> {
    /// Turns a large window that only totals whole partitions into an aggregate, joined back to the rows.
    pub(super) fn join_totals(&mut self, imported: Imported) -> Result<Imported> {
        let plan = Arc::clone(&imported.plan);
        let Some(Window { library, input, functions }) = as_window(&plan)? else { return Ok(imported) };
        let (schema, bytes) = (input.schema()?, input.estimate().bytes());
        let total = |function| as_aggregate(function).filter(|value| regroup::can_split(value, &schema));
        let values = functions.iter().map(total).collect::<Option<Vec<_>>>();
        let Some(values) = values.filter(|_| self.settings.allows(Rule::WindowJoin) && bytes > self.large_bytes())
        else {
            return Ok(imported);
        };
        let passed_on = &library.input_columns[0];
        if passed_on.is_empty() {
            return Ok(imported);
        }
        let size = ByteSize(bytes as u64);
        self.reasons.push(format!("{}: rows estimated at {size} get their totals without a sort", Rule::WindowJoin));
        let fields = library.fields[..passed_on.len()].iter().unique_by(|field| field.name()).cloned().collect();
        let kept = self.keep(Arc::clone(input), fields)?;
        let (rows, summed) = (self.reread(&kept)?, self.reread(&kept)?);
        let own = |copy: &Plan, name: &str| position(&kept.fields, name).map(|at| copy.columns[at].name().clone());
        let over = |copy: &Plan, exprs: &[Expr]| -> Result<Vec<_>> {
            exprs.iter().map(|expr| substitute(expr, |name| own(copy, name).map(|name| column(&name)))).collect()
        };

        let (partition, totals) = (&functions[0].params.partition_by, &library.fields[passed_on.len()..]);
        let values = totals.iter().cloned().zip(over(&summed, &values)?).collect();
        let like: Vec<_> = partition.iter().map(|key| key.to_field(&schema).map(|(_, field)| field)).try_collect()?;
        let keyed = self.compute(Arc::clone(&summed), over(&summed, partition)?, &like, false);
        let keys = keyed.plan.columns.iter().filter(|field| keyed.columns.contains(field.name())).cloned().collect();
        let aggregate = Plan::new(Node::Aggregate(Aggregate::new(keys, values)), vec![keyed.plan]);
        let on = over(&rows, partition)?.into_iter().zip(keyed.columns.iter().map(|name| column(name))).collect();
        let join = Join { nulls: NullEquality::NullEqualsNull, ..Join::inner(on, None) };
        let columns = passed_on.iter().filter_map(|name| own(&rows, name)).chain(names(totals)).collect();
        Ok(Imported { plan: Plan::new(Node::Join(join), vec![rows, aggregate]), columns })
    }

    /// The input of a filter. If it is a window of ranks and the filter wants only the first, it is told so.
    pub(super) fn keep_leaders(&self, plan: &PlanRef, predicate: &Expr) -> Result<PlanRef> {
        let window = if self.settings.allows(Rule::WindowLeaders) { as_window(plan)? } else { None };
        let Some(Window { library, input, functions }) = window else { return Ok(Arc::clone(plan)) };
        let ranks = library.fields[library.input_columns[0].len()..].iter().zip(&functions);
        let limits = ranks.filter_map(|(field, function)| Some((last_rank(predicate, field.name())?, function)));
        let Some((places, function)) = limits.min_by_key(|&(places, _)| places) else { return Ok(Arc::clone(plan)) };
        let (partition, order) = (&function.params.partition_by, &function.params.order_by);
        let schema = input.schema()?;
        // A rank depends on no row after its own. Any other function could miss the rows that are dropped.
        let is_rank = |other: &WindowFunction| {
            matches!(other.fun.name(), "row_number" | "rank" | "dense_rank") && &other.params.order_by == order
        };
        let fires = (1..=MOST_PLACES).contains(&places)
            && functions.iter().all(is_rank)
            && order.iter().all(|key| cannot_fail(&key.expr, &schema))
            && order
                .first()
                .and_then(|key| key.expr.get_type(&schema).ok())
                .is_some_and(|kind| collet_operators::Leaders::can_order(&kind));
        if !fires {
            return Ok(Arc::clone(plan));
        }
        let dense = function.fun.name() == "dense_rank";
        let leaders = Some(Leaders { partition: partition.clone(), order: order[0].clone(), places, dense });
        Ok(plan.with(Node::Library(Library { leaders, ..library.clone() }), plan.inputs.clone()))
    }
}

/// The aggregate that a window function is, if its frame is the whole partition.
fn as_aggregate(WindowFunction { fun, params }: &WindowFunction) -> Option<Expr> {
    let WindowFunctionDefinition::AggregateUDF(function) = fun else { return None };
    let frame = &params.window_frame;
    (params.order_by.is_empty() && frame.start_bound.is_unbounded() && frame.end_bound.is_unbounded()).then(|| {
        let (function, arguments, filter) = (Arc::clone(function), params.args.clone(), params.filter.clone());
        Expr::AggregateFunction(AggregateFunction::new_udf(function, arguments, params.distinct, filter, vec![], None))
    })
}

/// The greatest value of the column `rank` that the predicate lets through.
fn last_rank(predicate: &Expr, rank: &str) -> Option<u32> {
    let limits = split_conjunction(predicate).into_iter().filter_map(|term| {
        let Expr::BinaryExpr(BinaryExpr { left, op, right }) = term else { return None };
        let (side, op, limit) =
            if left.as_literal().is_some() { (right, op.swap()?, left) } else { (left, *op, right) };
        let &ScalarValue::UInt64(Some(limit)) = limit.as_literal().filter(|_| **side == column(rank))? else {
            return None;
        };
        match op {
            Operator::Eq | Operator::LtEq => limit.try_into().ok(),
            Operator::Lt => limit.saturating_sub(1).try_into().ok(),
            _ => None,
        }
    });
    limits.min()
}
