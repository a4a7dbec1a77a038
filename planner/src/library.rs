//! Has DataFusion plan a few logical nodes on top of physical plans that already exist.

use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::Session;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchemaRef, Result};
use datafusion::execution::SessionState;
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::{Expr, Extension, LogicalPlan, UserDefinedLogicalNode, UserDefinedLogicalNodeCore};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};
use datafusion::physical_planner::{DefaultPhysicalPlanner, ExtensionPlanner, PhysicalPlanner};

use crate::Write;
use crate::lower::{Exec, rename};

/// A logical leaf that stands for a physical plan.
#[derive(Clone, Debug)]
pub struct Slot {
    schema: DFSchemaRef,
    content: Content,
}

#[derive(Clone, Debug)]
enum Content {
    /// One of the inputs given to [`plan_over`].
    Input(usize),
    Fixed(Exec),
}

impl Slot {
    pub(crate) fn input(index: usize, schema: DFSchemaRef) -> LogicalPlan {
        LogicalPlan::Extension(Extension { node: Arc::new(Self { schema, content: Content::Input(index) }) })
    }

    /// A leaf for rows that only the coordinator could produce, such as those of a system table.
    pub fn fixed(rows: Exec, schema: DFSchemaRef) -> LogicalPlan {
        LogicalPlan::Extension(Extension { node: Arc::new(Self { schema, content: Content::Fixed(rows) }) })
    }

    fn identity(&self) -> (usize, &DFSchemaRef) {
        match &self.content {
            Content::Input(index) => (*index, &self.schema),
            Content::Fixed(rows) => (Arc::as_ptr(rows).addr(), &self.schema),
        }
    }
}

impl PartialEq for Slot {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for Slot {}

impl PartialOrd for Slot {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        (self == other).then_some(Ordering::Equal)
    }
}

impl Hash for Slot {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.identity().0.hash(state);
    }
}

impl UserDefinedLogicalNodeCore for Slot {
    fn name(&self) -> &str {
        "Rows"
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        Vec::new()
    }

    fn schema(&self) -> &DFSchemaRef {
        &self.schema
    }

    fn expressions(&self) -> Vec<Expr> {
        Vec::new()
    }

    fn fmt_for_explain(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Rows")
    }

    fn with_exprs_and_inputs(&self, _: Vec<Expr>, _: Vec<LogicalPlan>) -> Result<Self> {
        Ok(self.clone())
    }
}

/// Plans `plan` for one task, with `inputs` in its slots.
pub(crate) fn plan_over(plan: &LogicalPlan, inputs: Vec<Exec>, state: &SessionState) -> Result<Exec> {
    let planner = DefaultPhysicalPlanner::with_extension_planners(vec![Arc::new(FillSlots(inputs))]);
    // This never waits: whatever needs I/O was replaced by a slot.
    futures::executor::block_on(planner.create_physical_plan(plan, state))
}

struct FillSlots(Vec<Exec>);

#[async_trait]
impl ExtensionPlanner for FillSlots {
    async fn plan_extension(
        &self,
        _: &dyn PhysicalPlanner,
        node: &dyn UserDefinedLogicalNode,
        _: &[&LogicalPlan],
        inputs: &[Exec],
        _: &dyn Session,
        _: &PhysicalPlanningContext,
    ) -> Result<Option<Exec>> {
        if let Some(write) = node.as_any().downcast_ref::<Write>() {
            return Ok(Some(write.lower(Arc::clone(&inputs[0]))));
        }
        let filled = node.as_any().downcast_ref::<Slot>().map(|slot| match &slot.content {
            Content::Input(index) => rename(Arc::clone(&self.0[*index]), slot.schema.fields()),
            Content::Fixed(rows) => Ok(Arc::clone(rows)),
        });
        filled.transpose()
    }
}

/// The only physical rule: gives each operator one input stream, in the order that it asks for.
#[derive(Debug)]
pub(crate) struct SortWhereRequired;

impl PhysicalOptimizerRule for SortWhereRequired {
    fn optimize(&self, plan: Exec, _: &ConfigOptions) -> Result<Exec> {
        let rewritten = plan.transform_up(|mut plan| {
            let mut children = Vec::new();
            for (child, required) in plan.children().into_iter().zip(plan.required_input_ordering()) {
                children.push(match required.map(|required| required.into_single()) {
                    Some(order) if !child.equivalence_properties().ordering_satisfy_requirement(order.clone())? => {
                        Arc::new(SortExec::new(order.into(), Arc::clone(child)))
                    }
                    _ => Arc::clone(child),
                });
            }
            plan = replace_children_if_necessary(plan, children)?;
            if plan.output_partitioning().partition_count() > 1 {
                plan = Arc::new(CoalescePartitionsExec::new(plan)) as Arc<dyn ExecutionPlan>;
            }
            Ok(Transformed::yes(plan))
        });
        Ok(rewritten?.data)
    }

    fn name(&self) -> &str {
        "sort_where_required"
    }

    fn schema_check(&self) -> bool {
        true
    }
}
