//! Imports the operators that Collet leaves to DataFusion, and decides how each may be split.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::datasource::cte_worktable::CteWorkTable;
use datafusion::datasource::source_as_provider;
use datafusion::logical_expr::{Expr, JoinType, LogicalPlan, LogicalPlanBuilder, Projection, TableScan};

use super::{Imported, Importer};
use crate::Write;
use crate::library::Slot;
use crate::plan::{Library, Needs, Node, Plan, names, position};

impl Importer<'_> {
    pub(super) fn library(&mut self, plan: &LogicalPlan) -> Result<Imported> {
        let mut inputs = Vec::new();
        let detached = self.detach(plan.clone(), &mut inputs)?;
        let (needs, passed_on) = self.validate(plan, &inputs)?;
        let passed_on = inputs.first().map_or(&[][..], |first| &first.columns[..passed_on]);
        let field = |(index, field): (usize, &Arc<_>)| {
            let same = passed_on.get(index).and_then(|name| position(&inputs[0].plan.columns, name));
            same.map_or_else(|| self.names.fresh(field), |same| Arc::clone(&inputs[0].plan.columns[same]))
        };
        let fields: Vec<_> = plan.schema().fields().iter().enumerate().map(field).collect();
        let columns = names(&fields);
        let (inputs, input_columns) = inputs.into_iter().map(|input| (input.plan, input.columns)).unzip();
        let library = Library { plan: Arc::new(detached), input_columns, fields, needs, leaders: None };
        Ok(Imported { plan: Plan::new(Node::Library(library), inputs), columns })
    }

    /// The validator: an operator that is not listed here sees all its input in one task.
    ///
    /// Also returns how many of its first input's columns the operator begins its output with, unchanged.
    fn validate(&mut self, plan: &LogicalPlan, inputs: &[Imported]) -> Result<(Needs, usize)> {
        Ok(match plan {
            LogicalPlan::Unnest(_) | LogicalPlan::AsOfJoin(_) => (Needs::OneRow, 0),
            // NOT IN judges each left row by itself, against the whole right side.
            LogicalPlan::Join(join) if matches!(join.join_type, JoinType::LeftAnti | JoinType::LeftMark) => {
                (Needs::OneRow, inputs[0].columns.len())
            }
            LogicalPlan::Window(window) => {
                let partitions = window.window_expr.iter().map(|expr| match expr.clone().unalias_nested().data {
                    Expr::WindowFunction(function) => function.params.partition_by,
                    _ => Vec::new(),
                });
                let common = partitions.reduce(|all, next| all.into_iter().filter(|key| next.contains(key)).collect());
                let mut keys = common.unwrap_or_default();
                keys.retain(|key| key.any_column_refs() && !key.is_volatile() && !key.contains_scalar_subquery());
                let keys = self.exprs(&keys, window.input.schema(), &inputs[0].columns)?;
                (if keys.is_empty() { Needs::AllRows } else { Needs::SameKeys(keys) }, inputs[0].columns.len())
            }
            LogicalPlan::Extension(extension) if let Some(write) = extension.node.as_any().downcast_ref::<Write>() => {
                (write.needs(&inputs[0].plan, &inputs[0].columns), 0)
            }
            _ => (Needs::AllRows, 0),
        })
    }

    /// Replaces the node's inputs, and then its subqueries, with slots for imported plans.
    fn detach(&mut self, plan: LogicalPlan, inputs: &mut Vec<Imported>) -> Result<LogicalPlan> {
        if let LogicalPlan::TableScan(scan) = &plan
            && (work_table(scan).is_some() || scan.projected_schema.fields().is_empty() && scan.filters.is_empty())
        {
            return scan_all_columns(scan);
        }
        let mut slot = |child: LogicalPlan| {
            // The step of a recursive query runs many times, so whatever depends on the last step stays inside it.
            if matches!(child, LogicalPlan::Subquery(_)) || !open_work_tables(&child)?.is_empty() {
                return self.detach(child, inputs).map(Transformed::yes);
            }
            inputs.push(self.plan(&child)?);
            Ok(Transformed::yes(Slot::input(inputs.len() - 1, Arc::clone(child.schema()))))
        };
        Ok(plan.map_children(&mut slot)?.data.map_subqueries(&mut slot)?.data)
    }
}

pub fn work_table(scan: &TableScan) -> Option<String> {
    Some(source_as_provider(&scan.source).ok()?.downcast_ref::<CteWorkTable>()?.name().to_owned())
}

/// The recursive queries that a plan reads from and does not itself define.
fn open_work_tables(plan: &LogicalPlan) -> Result<Vec<String>> {
    let mut open = Vec::new();
    let mut visit = |child: &LogicalPlan| {
        open.extend(open_work_tables(child)?);
        Ok(TreeNodeRecursion::Continue)
    };
    plan.apply_children(&mut visit)?;
    plan.apply_subqueries(&mut visit)?;
    match plan {
        LogicalPlan::TableScan(scan) => open.extend(work_table(scan)),
        LogicalPlan::RecursiveQuery(query) => open.retain(|name| name != &query.name),
        _ => {}
    }
    Ok(open)
}

/// Moves a scan's choice of columns into a projection, since neither a work table's nor an empty one survives the wire.
fn scan_all_columns(scan: &TableScan) -> Result<LogicalPlan> {
    let all = LogicalPlanBuilder::scan(scan.table_name.clone(), Arc::clone(&scan.source), None)?.build()?;
    Ok(LogicalPlan::Projection(Projection::new_from_schema(Arc::new(all), Arc::clone(&scan.projected_schema))))
}
