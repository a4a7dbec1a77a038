//! Computes grouping sets from one aggregate by all their keys, so that each row is grouped once and not once a set.

use std::sync::Arc;

use arrow::datatypes::FieldRef;
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::{Expr, ExprSchemable, GroupingSet, lit};
use itertools::Itertools;

use super::Importer;
use crate::exprs::substitute;
use crate::plan::{Aggregate, Node, Plan, PlanRef, column, names, position};
use crate::rules::Rule;
use crate::rules::regroup::{Halves, can_split, compute_as};

/// With this many sets, one more pass costs little even if it merges no rows, so the estimate is not asked.
const MANY_SETS: usize = 4;

impl Importer<'_> {
    /// A plan with the same columns as the aggregate, if it has grouping sets that gain by it.
    pub(super) fn group_once(&mut self, aggregate: &Aggregate, input: &PlanRef) -> Result<Option<PlanRef>> {
        let (Some(Expr::GroupingSet(sets)), [keys @ .., _]) = (&aggregate.sets, &aggregate.keys[..]) else {
            return Ok(None);
        };
        let count = match sets {
            GroupingSet::Rollup(keys) => keys.len() + 1,
            GroupingSet::Cube(keys) => 2_usize.saturating_pow(keys.len() as u32),
            GroupingSet::GroupingSets(sets) => sets.len(),
        };
        let finest = |values| Plan::new(Node::Aggregate(Aggregate::new(keys.to_vec(), values)), vec![input.clone()]);
        let (rows, groups) = (input.estimate().rows, finest(Vec::new()).estimate().rows);
        let schema = input.schema()?;
        let fires = self.settings.allows(Rule::GroupOnce)
            && !keys.is_empty()
            && (count >= MANY_SETS || count > 1 && 4.0 * groups <= rows)
            && aggregate.values.iter().all(|(_, value)| can_split(value, &schema));
        if !fires {
            return Ok(None);
        }
        let halves = Halves::of(&aggregate.values, input, self.names)?;
        let finest = finest(halves.finer.clone());
        let is_rollup = matches!(sets, GroupingSet::Rollup(keys) if keys.len() < 64 && keys.iter().all_unique());
        // Whether the groups are many is known only once the rows have been filtered, so the scans' size decides too.
        let most_rows = input.reads().map(|read| read.base.rows).fold(rows, f64::max);
        let most_groups = if groups < rows { groups } else { most_rows };
        let in_levels = is_rollup
            && !halves.finer.is_empty()
            && count >= MANY_SETS
            && most_groups * finest.estimate().row_bytes() > self.large_bytes();
        let origin = if in_levels { "each come from the one before" } else { "come from one aggregate" };
        self.reasons
            .push(format!("{}: {count} grouping sets {origin}, of groups estimated at {groups:.0}", Rule::GroupOnce));
        match in_levels {
            true => self.roll_up(&aggregate.keys, finest, &halves).and_then(|levels| halves.finish(levels)),
            false => halves.combine(aggregate, finest),
        }
        .map(Some)
    }

    /// Stores each level of a rollup and makes the next from it, since each tends to be far smaller than the last.
    ///
    /// The plan has the columns `keys`, of which the last says which are blank, and then the combined values.
    fn roll_up(&mut self, keys: &[FieldRef], finest: PlanRef, halves: &Halves) -> Result<PlanRef> {
        let combined = halves.combined.iter().map(|(field, _)| Arc::clone(field));
        let fields = keys.iter().cloned().chain(combined).collect_vec();
        let (mut level, mut branches, mut sources) = (finest, Vec::new(), vec![Vec::new(); fields.len()]);
        for (blank, kept) in (0..keys.len()).rev().enumerate() {
            let stored = level.columns.clone();
            let subplan = self.share(Arc::clone(&level), names(&stored))?;

            let rows = self.read_subplan(subplan, &stored).plan;
            let own = rows.columns.iter().map(|field| column(field.name())).collect_vec();
            let blanks = std::iter::repeat_n(lit(ScalarValue::Null), blank).chain([lit((1_u64 << blank) - 1)]);
            let exprs = own[..kept].iter().cloned().chain(blanks).chain(own[kept..].iter().cloned());
            let computed = fields.iter().map(|field| self.names.fresh(field)).zip(exprs).collect_vec();
            sources.iter_mut().zip(&computed).for_each(|(names, (field, _))| names.push(field.name().clone()));
            branches.push(compute_as(computed, rows)?);

            if kept > 0 {
                let rows = self.read_subplan(subplan, &stored).plan;
                level = self.coarser(rows, kept, halves)?;
            }
        }
        Ok(Plan::new(Node::Union(fields.into_iter().zip(sources).collect()), branches))
    }

    /// Combines groups that differ only in their last key. `rows` has `keys` keys and then a part of each value.
    fn coarser(&mut self, rows: PlanRef, keys: usize, halves: &Halves) -> Result<PlanRef> {
        let parts = halves.finer.iter().map(|(field, _)| Arc::clone(field)).collect_vec();
        let schema = rows.schema()?;
        let mut values = Vec::new();
        for (_, combine) in &halves.combined {
            let value = substitute(combine, |name| Some(column(rows.columns[keys + position(&parts, name)?].name())))?;
            values.push((self.names.fresh(&value.to_field(schema.as_ref())?.1), value));
        }
        Ok(Plan::new(Node::Aggregate(Aggregate::new(rows.columns[..keys - 1].to_vec(), values)), vec![rows]))
    }
}
