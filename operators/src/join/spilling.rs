//! Runs a join whose build side does not fit in memory, with DataFusion's joins, which are slower but can spill.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use arrow::compute::SortOptions;
use datafusion::common::{JoinSide, JoinType, Result};
use datafusion::execution::TaskContext;
use datafusion::physical_expr::{LexOrdering, PhysicalExpr, PhysicalSortExpr};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::execution_plan::reset_plan_states;
use datafusion::physical_plan::joins::utils::{ColumnIndex, JoinFilter};
use datafusion::physical_plan::joins::{NestedLoopJoinExec, SortMergeJoinExec};
use datafusion::physical_plan::sorts::sort::SortExec;
use futures::TryStreamExt;

use super::Join;
use super::probe::{Lone, Prober};
use crate::codec::decode_exprs;
use crate::conform;
use crate::program::spilled_bytes;
use crate::task::{Batches, Task};

type Plan = Arc<dyn ExecutionPlan>;

impl Join {
    /// A sort-merge join, or a nested-loop join where no keys are equal. The build side is read again.
    pub(super) fn spill(
        &self,
        prober: &Prober,
        build: Plan,
        probe: Plan,
        context: Arc<TaskContext>,
    ) -> Result<Batches> {
        let (build, kind) = (reset_plan_states(build)?, self.kind.parse::<JoinType>()?);
        let filter = prober.condition.as_ref().map(|(condition, gather)| {
            let source = |&index: &usize| match index.checked_sub(prober.build_width) {
                Some(index) => ColumnIndex { index, side: JoinSide::Right },
                None => ColumnIndex { index, side: JoinSide::Left },
            };
            JoinFilter::new(
                Arc::clone(condition),
                gather.columns.iter().map(source).collect(),
                Arc::clone(&gather.schema),
            )
        });
        let keys = decode_exprs(&self.build_keys, &build.schema(), &context)?;
        let plan: Plan =
            match sorted(&build, &keys).zip(sorted(&probe, &prober.keys)).filter(|_| self.build_is_greater.is_none()) {
                Some((build, probe)) => {
                    let (order, on) =
                        (vec![SortOptions::default(); keys.len()], keys.into_iter().zip(prober.keys.clone()));
                    Arc::new(SortMergeJoinExec::try_new(build, probe, on.collect(), filter, kind, order, self.nulls())?)
                }
                None => Arc::new(NestedLoopJoinExec::try_new(build, probe, filter, &kind, None)?),
            };
        // DataFusion emits only the sides that the join type keeps, where our numbering counts both.
        let emits = prober.emits;
        let place = |&index: &usize| match (emits.pairs, emits.build) {
            (true, _) => index,
            (false, Lone::Nothing) => index - prober.build_width,
            (false, _) => index.min(prober.build_width),
        };
        let (columns, schema) =
            (prober.output.columns.iter().map(place).collect::<Vec<_>>(), Arc::clone(&prober.output.schema));
        Ok(Box::pin(async_stream::try_stream! {
            let mut batches = plan.execute(0, Arc::clone(&context))?;
            while let Some(batch) = batches.try_next().await? {
                yield conform(&batch.project(&columns)?, &schema)?;
            }
            if let Ok(task) = Task::of(&context) {
                let sorts = plan.children().into_iter().filter(|child| child.is::<SortExec>());
                task.spill_bytes.fetch_add(sorts.chain([&plan]).map(|plan| spilled_bytes(plan.as_ref())).sum(), Relaxed);
                task.spilled_joins.fetch_add(1, Relaxed);
            }
        }))
    }
}

fn sorted(input: &Plan, keys: &[Arc<dyn PhysicalExpr>]) -> Option<Plan> {
    let order = LexOrdering::new(keys.iter().cloned().map(PhysicalSortExpr::new_default))?;
    Some(Arc::new(SortExec::new(order, Arc::clone(input))))
}
