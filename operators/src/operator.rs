//! Fits Collet's operators into a DataFusion plan.
//!
//! An [`Operator`] is plain data and its own wire form. All its state lives in the stream that it returns, so a
//! plan can be run again, as the body of a recursive query is.

use std::fmt;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use collet_shuffle::batch_bytes;
use datafusion::common::Result;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{EquivalenceProperties, Partitioning, PhysicalExpr};
use datafusion::physical_plan::coop::make_cooperative;
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use futures::StreamExt;

use crate::shared::reserve;
use crate::task::{Batches, Task};
use crate::{Aggregate, Join, Leaders, Read, Window, conform};

#[derive(Clone, PartialEq, prost::Oneof)]
pub enum Operator {
    #[prost(message, tag = "1")]
    Read(Read),
    #[prost(message, tag = "2")]
    Join(Join),
    #[prost(message, tag = "3")]
    Concat(Concat),
    #[prost(message, tag = "4")]
    Claim(Claim),
    #[prost(message, tag = "5")]
    Store(Store),
    #[prost(message, tag = "6")]
    Aggregate(Aggregate),
    #[prost(message, tag = "8")]
    Leaders(Leaders),
    #[prost(message, tag = "9")]
    Window(Window),
}

impl Operator {
    pub fn into_plan(self, schema: SchemaRef, inputs: Vec<Arc<dyn ExecutionPlan>>) -> Arc<dyn ExecutionPlan> {
        // No order or constant is declared: what held in the task that wrote a row need not hold in its reader.
        let properties = PlanProperties::new(
            EquivalenceProperties::new(schema),
            Partitioning::UnknownPartitioning(1),
            EmissionType::Incremental,
            Boundedness::Bounded,
        );
        Arc::new(OperatorExec { operator: self, inputs, properties: Arc::new(properties) })
    }
}

/// `UNION ALL`: each input in turn.
///
/// A task that names one branch gets a plan with only that input. The others must not run on no rows, since an
/// ungrouped aggregate would still emit one.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Concat {
    #[prost(uint32, tag = "1")]
    pub id: u32,
}

fn concat(branches: Vec<Arc<dyn ExecutionPlan>>, schema: SchemaRef, context: Arc<TaskContext>) -> Batches {
    Box::pin(async_stream::try_stream! {
        for branch in branches {
            let mut batches = branch.execute(0, Arc::clone(&context))?;
            while let Some(batch) = batches.next().await {
                yield conform(&batch?, &schema)?;
            }
        }
    })
}

/// Passes rows on to an operator that keeps them all without telling the memory budget, and claims them for it.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Claim {
    /// What to call the operator if the memory runs out.
    #[prost(string, tag = "1")]
    pub purpose: String,
}

impl Claim {
    fn execute(&self, input: &Arc<dyn ExecutionPlan>, context: Arc<TaskContext>) -> Result<Batches> {
        let memory = reserve(&self.purpose, &context);
        let mut batches = input.execute(0, Arc::clone(&context))?;
        Ok(Box::pin(async_stream::try_stream! {
            while let Some(batch) = batches.next().await {
                let batch = batch?;
                memory.try_grow(batch_bytes(&batch) as usize)?;
                yield batch;
            }
            // A sort in between drops this stream long before the rows are done with.
            Task::of(&context)?.claims.lock().push(memory);
        }))
    }
}

/// Writes its input to hidden files, and gives a row for each. They count only if the attempt is committed.
#[derive(Clone, PartialEq, prost::Message)]
#[prost(skip_debug)]
pub struct Store {
    /// From [`Sink::encode`](collet_storage::Sink::encode). It may hold a store's secrets.
    #[prost(bytes = "bytes", tag = "1")]
    pub sink: bytes::Bytes,
}

impl Store {
    fn execute(&self, input: &Arc<dyn ExecutionPlan>, context: Arc<TaskContext>) -> Result<Batches> {
        let (task, sink, rows) = (Task::of(&context)?, self.sink.clone(), input.execute(0, Arc::clone(&context))?);
        Ok(futures::stream::once(async move { task.services.storage.write(&sink, rows, &context).await }).boxed())
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Store").finish_non_exhaustive()
    }
}

#[derive(Debug)]
pub(crate) struct OperatorExec {
    pub operator: Operator,
    inputs: Vec<Arc<dyn ExecutionPlan>>,
    properties: Arc<PlanProperties>,
}

impl DisplayAs for OperatorExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl ExecutionPlan for OperatorExec {
    fn name(&self) -> &str {
        match self.operator {
            Operator::Read(_) => "Read",
            Operator::Join(_) => "Join",
            Operator::Aggregate(_) => "Aggregate",
            Operator::Concat(_) => "Concat",
            Operator::Claim(_) => "Claim",
            Operator::Store(_) => "Store",
            Operator::Leaders(_) => "Leaders",
            Operator::Window(_) => "Window",
        }
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        self.inputs.iter().collect()
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, inputs: Vec<Arc<dyn ExecutionPlan>>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(self.operator.clone().into_plan(self.schema(), inputs))
    }

    fn execute(&self, _partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let batches = match &self.operator {
            Operator::Read(read) => read.execute(self.schema(), context),
            Operator::Join(join) => join.execute(&self.inputs[0], &self.inputs[1], self.schema(), context),
            Operator::Aggregate(aggregate) => aggregate.execute(&self.inputs[0], self.schema(), context),
            Operator::Claim(claim) => claim.execute(&self.inputs[0], context),
            Operator::Store(store) => store.execute(&self.inputs[0], context),
            Operator::Leaders(leaders) => leaders.execute(&self.inputs[0], context),
            Operator::Window(window) => window.execute(&self.inputs[0], self.schema(), context),
            Operator::Concat(_) => Ok(concat(self.inputs.clone(), self.schema(), context)),
        }?;
        // A task can be cancelled only when it yields, and input in memory never makes it wait.
        Ok(make_cooperative(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches))))
    }
}
