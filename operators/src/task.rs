//! What the operators of one attempt know about it and about their executor.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use arrow::array::{ArrayRef, RecordBatch};
use arrow::buffer::BooleanBuffer;
use arrow::datatypes::SchemaRef;
use collet_proto::wire::{self, input::Source};
use collet_proto::{AttemptId, TaskError};
use collet_shuffle::ShuffleError;
use collet_storage::{Storage, Unavailable};
use datafusion::common::{DataFusionError, Result, internal_datafusion_err};
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::physical_expr::PhysicalExpr;
use futures::stream::{BoxStream, StreamExt, TryStreamExt};
use parking_lot::Mutex;

use crate::Shared;
use crate::read::Started;

pub(crate) type Batches = BoxStream<'static, Result<RecordBatch>>;

#[derive(Clone)]
pub struct Services {
    pub storage: Arc<Storage>,
    pub shuffle: collet_shuffle::Client,
}

pub struct Task {
    pub(crate) id: AttemptId,
    pub(crate) spec: wire::Task,
    pub(crate) services: Services,
    /// What this stage's tasks on this executor have in common.
    pub(crate) shared: Arc<Shared>,
    /// For each broadcast join that emits build rows, those that this attempt matched.
    pub(crate) matches: Mutex<Vec<(u32, BooleanBuffer)>>,
    pub(crate) input_rows: AtomicU64,
    pub(crate) tables_built: AtomicU32,
    pairs: AtomicU64,
    /// Joins that fell back on spilling, and what they spilled.
    pub(crate) spilled_joins: AtomicU32,
    pub(crate) spill_bytes: AtomicU64,
    /// Memory that is claimed until the attempt ends.
    pub(crate) claims: Mutex<Vec<MemoryReservation>>,
    /// By leaf, the reads of tables that are fetching but that nothing has polled yet.
    pub(crate) started: Mutex<HashMap<u32, Started>>,
}

impl Task {
    pub fn new(id: AttemptId, spec: wire::Task, services: Services, shared: Arc<Shared>) -> Self {
        let (matches, input_rows, tables_built, pairs, spilled_joins, spill_bytes, claims) = Default::default();
        Self {
            id,
            spec,
            services,
            shared,
            matches,
            input_rows,
            tables_built,
            pairs,
            spilled_joins,
            spill_bytes,
            claims,
            started: Mutex::default(),
        }
    }

    /// How far the attempt has got.
    pub fn input_rows(&self) -> u64 {
        self.input_rows.load(Relaxed)
    }

    pub(crate) fn of(context: &TaskContext) -> Result<Arc<Self>> {
        context
            .session_config()
            .get_extension()
            .ok_or_else(|| internal_datafusion_err!("an operator ran outside a task"))
    }

    pub(crate) fn input(&self, leaf: u32) -> Result<&Source> {
        let input = self.spec.inputs.iter().find(|input| input.leaf == leaf);
        input
            .and_then(|input| input.source.as_ref())
            .ok_or_else(|| internal_datafusion_err!("{} has no input for leaf {leaf}", self.id))
    }

    /// The stripe of a leaf's rows that this task takes, if not all of them.
    pub(crate) fn stripe(&self, leaf: u32) -> Option<wire::Stripe> {
        self.spec.inputs.iter().find(|input| input.leaf == leaf)?.rows
    }

    pub(crate) fn count_pairs(&self, pairs: u64) {
        self.pairs.fetch_add(pairs, Relaxed);
    }

    pub(crate) fn is_oversized(&self) -> bool {
        (1..self.pairs.load(Relaxed)).contains(&self.spec.most_pairs)
    }

    pub(crate) fn read_shuffle(&self, input: &wire::ShuffleInput, schema: SchemaRef) -> Batches {
        self.services.shuffle.read(input.clone(), schema).map_err(shuffle_failed).boxed()
    }

    pub(crate) fn add_counts(&self, work: &mut wire::Work) {
        work.input_rows += self.input_rows();
        work.tables_built += self.tables_built.load(Relaxed);
        work.pairs += self.pairs.load(Relaxed);
        work.spilled_joins += self.spilled_joins.load(Relaxed);
        work.spill_bytes += self.spill_bytes.load(Relaxed);
    }
}

pub(crate) fn evaluate(exprs: &[Arc<dyn PhysicalExpr>], batch: &RecordBatch) -> Result<Vec<ArrayRef>> {
    exprs.iter().map(|expr| expr.evaluate(batch)?.into_array(batch.num_rows())).collect()
}

pub(crate) fn shuffle_failed(error: ShuffleError) -> DataFusionError {
    DataFusionError::External(Box::new(error))
}

/// Sorts an error by its root cause, however many operators have wrapped it.
pub fn classify(error: &DataFusionError) -> TaskError {
    match error.find_root() {
        _ if let Some(cause) = Unavailable::find(error) => TaskError::Passing(cause.to_string()),
        DataFusionError::ResourcesExhausted(message) => TaskError::OutOfMemory(message.clone()),
        DataFusionError::Internal(message) => TaskError::Bug(message.clone()),
        DataFusionError::External(cause) if let Some(error) = cause.downcast_ref::<ShuffleError>() => {
            error.clone().into()
        }
        DataFusionError::External(cause) => TaskError::Query(cause.to_string()),
        // An executor's own disk failed it, as when a spill folder is full.
        DataFusionError::IoError(cause) => TaskError::Passing(format!("an executor cannot use its disk: {cause}")),
        DataFusionError::Execution(message) => TaskError::Query(message.clone()),
        root => TaskError::Query(root.strip_backtrace()),
    }
}
