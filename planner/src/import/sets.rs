//! Computes grouping sets from one aggregate by all their keys, so that each row is grouped once and not once a set.

use datafusion::common::Result;
use datafusion::logical_expr::{Expr, GroupingSet};

use super::Importer;
use crate::lower::logical_schema;
use crate::plan::{Aggregate, Node, Plan, PlanRef};
use crate::rules::{Rule, regroup};

/// With this many sets, one more pass costs little even if it merges no rows, so the estimate is not asked.
const MANY_SETS: usize = 4;

impl Importer<'_> {
    /// A plan with the same columns as the aggregate, if it has grouping sets that gain by it.
    pub(super) fn group_once(&mut self, aggregate: &Aggregate, input: &PlanRef) -> Result<Option<PlanRef>> {
        let (Some(Expr::GroupingSet(sets)), [keys @ .., _]) = (&aggregate.sets, &aggregate.keys[..]) else {
            return Ok(None);
        };
        let sets = match sets {
            GroupingSet::Rollup(keys) => keys.len() + 1,
            GroupingSet::Cube(keys) => 2_usize.saturating_pow(keys.len() as u32),
            GroupingSet::GroupingSets(sets) => sets.len(),
        };
        let finest = |values| Plan::new(Node::Aggregate(Aggregate::new(keys.to_vec(), values)), vec![input.clone()]);
        let (rows, groups) = (input.estimate().rows, finest(Vec::new()).estimate().rows);
        let schema = logical_schema(&input.columns)?;
        let fires = self.settings.allows(Rule::GroupOnce)
            && !keys.is_empty()
            && (sets >= MANY_SETS || sets > 1 && 4.0 * groups <= rows)
            && aggregate.values.iter().all(|(_, value)| regroup::can_split(value, &schema));
        if !fires {
            return Ok(None);
        }
        self.reasons
            .push(format!("{}: {sets} grouping sets come from groups estimated at {groups:.0}", Rule::GroupOnce));
        regroup::split(aggregate, &input.columns, self.names, finest).map(Some)
    }
}
