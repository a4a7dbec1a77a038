//! Narrows each node to the columns that something above it uses.

use std::collections::BTreeSet;

use itertools::Itertools;

use crate::plan::{Node, Phase, Plan, PlanRef, columns_in};

pub(crate) fn prune(plan: &Plan, wanted: &BTreeSet<&str>) -> PlanRef {
    let columns = plan.columns.iter().filter(|field| wanted.contains(field.name().as_str()));
    let columns = columns.unique_by(|field| field.name()).cloned().collect_vec();
    let mut node = plan.node.clone();
    match &mut node {
        Node::Compute(computed) => computed.retain(|(field, _)| wanted.contains(field.name().as_str())),
        Node::Union(fields) => fields.retain(|(field, _)| wanted.contains(field.name().as_str())),
        _ => {}
    }
    let inputs = plan.inputs.iter().enumerate().map(|(index, input)| {
        let mut needed = used_by(&node, index, input);
        if !matches!(node, Node::Aggregate(_) | Node::Union(_) | Node::Library(_)) {
            needed.extend(columns.iter().map(|field| field.name().as_str()));
        }
        prune(input, &needed)
    });
    let inputs = inputs.collect();
    Plan::emitting(node, inputs, columns)
}

/// The columns of one input that a node reads, as opposed to passing them on.
fn used_by<'a>(node: &'a Node, index: usize, input: &'a Plan) -> BTreeSet<&'a str> {
    match node {
        Node::Read(_) | Node::Limit { .. } => BTreeSet::new(),
        Node::Filter(predicate) => columns_in([predicate]),
        Node::Compute(computed) => columns_in(computed.iter().map(|(_, expr)| expr)),
        Node::Join(join) => columns_in(join.keys(index).chain(&join.condition)),
        Node::Aggregate(aggregate) => {
            let whole = if matches!(aggregate.phase, Phase::Final(_)) { &input.columns } else { &aggregate.keys };
            let mut used = columns_in(aggregate.values.iter().map(|(_, expr)| expr));
            used.extend(whole.iter().map(|field| field.name().as_str()));
            used
        }
        Node::Sort { keys, .. } => columns_in(keys.iter().map(|key| &key.expr)),
        Node::Leaders(leaders) => columns_in(leaders.partition.iter().chain([&leaders.order.expr])),
        Node::Union(fields) => fields.iter().map(|(_, names)| names[index].as_str()).collect(),
        Node::Library(library) => library.input_columns[index].iter().map(String::as_str).collect(),
    }
}
