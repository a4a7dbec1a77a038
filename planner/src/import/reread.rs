//! Gives a rewrite the same rows more than once: by scanning them again if that is cheap, and else by storing them.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::FieldRef;
use datafusion::common::Result;
use datafusion::logical_expr::Expr;

use super::Importer;
use crate::exprs::substitute;
use crate::plan::{Node, Plan, PlanRef, Read, Source, column, names};

pub(super) struct Kept {
    pub fields: Vec<FieldRef>,
    origin: Origin,
}

enum Origin {
    Scan(PlanRef),
    Subplan(usize),
}

impl Importer<'_> {
    /// Takes a plan, of which only `fields` will be read.
    pub(super) fn keep(&mut self, plan: PlanRef, fields: Vec<FieldRef>) -> Result<Kept> {
        let origin = match is_cheap_scan(&plan) {
            true => Origin::Scan(plan),
            false => Origin::Subplan(self.share(plan, names(&fields))?),
        };
        Ok(Kept { fields, origin })
    }

    /// A plan with the kept columns in their order, under names of its own.
    pub(super) fn reread(&mut self, kept: &Kept) -> Result<PlanRef> {
        match &kept.origin {
            Origin::Subplan(subplan) => Ok(self.read_subplan(*subplan, &kept.fields).plan),
            Origin::Scan(plan) => self.copy(plan, &kept.fields, &mut HashMap::new()),
        }
    }

    /// `renamed` gains the new field for each old name.
    fn copy(&mut self, plan: &Plan, columns: &[FieldRef], renamed: &mut HashMap<String, FieldRef>) -> Result<PlanRef> {
        let inputs =
            plan.inputs.iter().map(|input| self.copy(input, &input.columns, renamed)).collect::<Result<_>>()?;
        let mut node = plan.node.clone();
        let mut fresh = |field: &FieldRef, renamed: &mut HashMap<_, _>| {
            let new = self.names.fresh(field);
            renamed.insert(field.name().clone(), Arc::clone(&new));
            new
        };
        let rename = |expr: &Expr, renamed: &HashMap<String, FieldRef>| {
            substitute(expr, |name| renamed.get(name).map(|field| column(field.name())))
        };
        if let Node::Read(read) = &mut node {
            *read = read.afresh();
            read.fields = read.fields.iter().map(|field| fresh(field, renamed)).collect();
            read.filter = read.filter.as_ref().map(|filter| rename(filter, renamed)).transpose()?;
        } else if let Node::Compute(computed) = &mut node {
            for (field, expr) in computed {
                (*expr, *field) = (rename(expr, renamed)?, fresh(field, renamed));
            }
        }
        Ok(Plan::emitting(node, inputs, columns.iter().map(|field| Arc::clone(&renamed[field.name()])).collect()))
    }
}

/// Decoding a column again costs less than storing it and reading it back, unless a filter drops most of it.
fn is_cheap_scan(plan: &Plan) -> bool {
    match &plan.node {
        Node::Compute(computed) => {
            !computed.iter().any(|(_, expr)| expr.is_volatile()) && is_cheap_scan(&plan.inputs[0])
        }
        Node::Read(Read { source: Source::Table { table, .. }, base, .. }) => {
            table.is_columnar() && 2.0 * plan.estimate().rows >= base.rows
        }
        _ => false,
    }
}
