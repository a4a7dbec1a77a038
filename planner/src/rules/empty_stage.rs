//! Replaces whatever an empty stage has made certain to be empty.

use std::sync::Arc;

use collet_proto::StageId;
use datafusion::common::{DFSchema, Result};
use datafusion::logical_expr::{EmptyRelation, LogicalPlan};

use crate::lower::schema_of;
use crate::plan::{Library, Needs, Node, Plan, PlanRef};

/// Adds a line to `changes` for each join that is dropped with all that is below it.
pub(crate) fn skip(plan: &PlanRef, changes: &mut Vec<String>) -> Result<PlanRef> {
    let Some(stage) = matches!(plan.node, Node::Join(_)).then(|| emptied_by(plan)).flatten() else {
        return plan.map_inputs(|input| skip(input, changes));
    };
    changes.push(format!("{stage} has no rows, so {} has none", plan.node));
    let schema = Arc::new(DFSchema::try_from(schema_of(plan.columns.iter().cloned()))?);
    let nothing = Arc::new(LogicalPlan::EmptyRelation(EmptyRelation { produce_one_row: false, schema }));
    let library = Library {
        plan: nothing,
        input_columns: Vec::new(),
        fields: plan.columns.clone(),
        needs: Needs::AllRows,
        leaders: None,
    };
    Ok(Plan::new(Node::Library(library), Vec::new()))
}

fn emptied_by(plan: &Plan) -> Option<StageId> {
    let input = |index: usize| emptied_by(&plan.inputs[index]);
    match &plan.node {
        Node::Read(_) => plan.finished().filter(|stage| stage.measured && stage.output.rows == 0).map(|stage| stage.id),
        Node::Filter(_) | Node::Compute(_) | Node::Sort { .. } | Node::Limit { .. } | Node::Leaders(_) => input(0),
        // Without keys, and in a grouping set without keys, an aggregate makes a row out of nothing.
        Node::Aggregate(aggregate) => input(0).filter(|_| !aggregate.keys.is_empty() && aggregate.sets.is_none()),
        Node::Join(join) => match [input(0), input(1)] {
            [Some(stage), Some(_)] => Some(stage),
            sides => (0..2).find_map(|side| sides[side].filter(|_| !join.keeps_unmatched(1 - side))),
        },
        Node::Union(_) | Node::Library(_) => None,
    }
}
