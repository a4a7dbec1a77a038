//! The logical node at the top of a write. Its input's rows become files, and it gives a row for each file.

use std::cmp::Ordering;
use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use collet_operators::{self as operators, Operator};
use collet_storage::{Sink, Staged};
use datafusion::common::{DFSchema, DFSchemaRef, Result};
use datafusion::logical_expr::{Expr, Extension, LogicalPlan, UserDefinedLogicalNodeCore};

use crate::lower::Exec;
use crate::plan::{Needs, Node, Plan, column, position};

/// Up to this many partitions, each task writes a file for each. That is quicker than an exchange, and uses every slot.
const FEW_PARTITIONS: f64 = 16.0;

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Write {
    input: LogicalPlan,
    sink: Bytes,
    partitioned_by: Vec<usize>,
    description: String,
    schema: DFSchemaRef,
}

impl Write {
    pub fn plan(input: LogicalPlan, sink: &Sink) -> Result<LogicalPlan> {
        let write = Self {
            input,
            sink: sink.encode(),
            partitioned_by: sink.partitioned_by().to_vec(),
            description: sink.to_string(),
            schema: Arc::new(DFSchema::try_from(Staged::schema())?),
        };
        Ok(LogicalPlan::Extension(Extension { node: Arc::new(write) }))
    }

    /// Any task may write any row. But with many partitions, that would make a tiny file of each in every task.
    pub(crate) fn needs(&self, input: &Plan, columns: &[String]) -> Needs {
        let keys = self.partitioned_by.iter().map(|&place| columns[place].as_str());
        let estimates = keys.clone().filter_map(|key| position(&input.columns, key));
        let partitions: f64 = estimates.map(|index| input.estimate().columns[index].domain).product();
        match partitions <= FEW_PARTITIONS || is_ordered(input) {
            true => Needs::OneRow,
            false => Needs::FewKeys(keys.map(column).collect()),
        }
    }

    pub(crate) fn lower(&self, input: Exec) -> Exec {
        Operator::Store(operators::Store { sink: self.sink.clone() }).into_plan(Staged::schema(), vec![input])
    }
}

/// An exchange would lose the order.
fn is_ordered(plan: &Plan) -> bool {
    match plan.node {
        Node::Sort { .. } => true,
        Node::Compute(_) | Node::Filter(_) | Node::Limit { .. } => is_ordered(&plan.inputs[0]),
        _ => false,
    }
}

/// The sink may hold a store's secrets.
impl fmt::Debug for Write {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.description)
    }
}

impl PartialOrd for Write {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        (self == other).then_some(Ordering::Equal)
    }
}

impl UserDefinedLogicalNodeCore for Write {
    fn name(&self) -> &str {
        "Write"
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        vec![&self.input]
    }

    fn schema(&self) -> &DFSchemaRef {
        &self.schema
    }

    fn expressions(&self) -> Vec<Expr> {
        Vec::new()
    }

    fn fmt_for_explain(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.description)
    }

    fn with_exprs_and_inputs(&self, _: Vec<Expr>, mut inputs: Vec<LogicalPlan>) -> Result<Self> {
        Ok(Self { input: inputs.swap_remove(0), ..self.clone() })
    }

    /// Without an answer, the optimizer would prune no columns anywhere below.
    fn necessary_children_exprs(&self, _: &[usize]) -> Option<Vec<Vec<usize>>> {
        Some(vec![(0..self.input.schema().fields().len()).collect()])
    }
}
