//! Turns `x NOT IN (SELECT y ...)` into an ordinary join, and two facts about the subquery.
//!
//! DataFusion's join for this must see the whole subquery in every task. But besides whether `x` has a match, all
//! that matters is whether the subquery is empty and whether it holds a NULL.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field};
use datafusion::common::{JoinType, Result, ScalarValue};
use datafusion::functions_aggregate::expr_fn::bool_or;
use datafusion::logical_expr::{self as df, ExprSchemable, lit, when};

use super::{Imported, Importer};
use crate::plan::{Aggregate, Join, Node, Plan, column};

/// One key, and no correlation.
pub(super) fn is_simple(join: &df::Join) -> bool {
    let is_flat = |key: &df::Expr| key.get_type(join.right.schema()).is_ok_and(|kind| !kind.is_nested());
    matches!(join.join_type, JoinType::LeftAnti | JoinType::LeftMark)
        && join.filter.is_none()
        && matches!(&join.on[..], [(_, key)] if is_flat(key))
}

impl Importer<'_> {
    pub(super) fn not_in(&mut self, join: &df::Join) -> Result<Imported> {
        let (left, right, (key, listed)) = (self.plan(&join.left)?, self.plan(&join.right)?, &join.on[0]);
        let (left, mut keys) = self.join_keys(left, [key].into_iter(), join.left.schema())?;
        let key = keys.remove(0);
        let like = [listed.to_field(join.right.schema())?.1];
        let listed = self.expr(listed, join.right.schema(), &right.columns)?;
        let Imported { plan, columns } = self.compute(right.plan, vec![listed], &like, false);
        let list = self.share(plan, columns)?;

        // NULL if the list is empty.
        let flag = Field::new("has_null", DataType::Boolean, true);
        let has_null = self.scalar(&flag, |importer| {
            let rows = importer.read_subplan(list, &like);
            let values = vec![(importer.names.fresh(&flag), bool_or(column(&rows.columns[0]).is_null()))];
            let aggregate = Aggregate::new(Vec::new(), values);
            Ok(Imported::all_of(Plan::new(Node::Aggregate(aggregate), vec![rows.plan])))
        })?;
        let absence_is_known = has_null.clone().is_null().or((!has_null).and(key.clone().is_not_null()));

        let right = self.read_subplan(list, &like);
        let mark = (join.join_type == JoinType::LeftMark).then(|| self.names.fresh(&flag.with_name("mark")));
        let node = Join {
            kind: join.join_type,
            mark: mark.clone(),
            ..Join::inner(vec![(key, column(&right.columns[0]))], None)
        };
        let Some(mark) = mark else {
            let Imported { plan, columns } = left.under(Node::Filter(absence_is_known));
            return Ok(Imported { plan: Plan::new(Node::Join(node), vec![plan, right.plan]), columns });
        };
        let matched = column(mark.name());
        let verdict = when(matched.clone().or(absence_is_known), matched).otherwise(lit(ScalarValue::Boolean(None)))?;
        let joined = Plan::new(Node::Join(node), vec![left.plan, right.plan]);
        let Imported { plan, columns } = self.compute(joined, vec![verdict], &[Arc::clone(&mark)], false);
        Ok(Imported { plan, columns: [left.columns, columns].concat() })
    }
}
