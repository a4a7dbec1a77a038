//! Takes one query from its logical plan to its last row: plans when the scheduler asks, and fetches the result.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::SystemTime;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use collet_operators::{classify, conform};
use collet_planner::{Cluster, Exchange, Planner, Settings, Slot, collet_table, work_table};
use collet_proto::{QueryId, StageId, TaskError};
use datafusion::common::tree_node::{Transformed, TreeNodeRecursion};
use datafusion::common::{DataFusionError, Result};
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::datasource::source_as_provider;
use datafusion::execution::SessionState;
use datafusion::functions_table::generate_series::GenerateSeriesTable;
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_planner::{DefaultPhysicalPlanner, PhysicalPlanner};
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use tokio::sync::mpsc::UnboundedReceiver;

use super::scheduler::{Event, Failure, Notice, Piece, Sealed};
use super::{Engine, explain};

/// `system.queries` keeps this much of a query's text.
const RECORDED_SQL_BYTES: usize = 16 << 10;

type Batches = BoxStream<'static, Result<RecordBatch>>;

/// A query that the scheduler knows of. Dropping it cancels whatever is left of the query.
struct Run {
    engine: Engine,
    id: QueryId,
    schemas: HashMap<StageId, SchemaRef>,
    result: Option<SchemaRef>,
}

impl Drop for Run {
    fn drop(&mut self) {
        self.engine.driver.handle(Event::Cancelled(self.id));
    }
}

impl From<Failure> for DataFusionError {
    fn from(failure: Failure) -> Self {
        Self::External(Box::new(failure))
    }
}

pub(super) fn run(
    engine: Engine,
    mut sql: String,
    plan: LogicalPlan,
    state: SessionState,
    schema: SchemaRef,
) -> Batches {
    sql.truncate(sql.floor_char_boundary(RECORDED_SQL_BYTES));
    let (plan, analyze) = match plan {
        LogicalPlan::Analyze(analyze) => (Arc::unwrap_or_clone(analyze.input), true),
        plan => (plan, false),
    };
    Box::pin(async_stream::try_stream! {
        let (id, driver) = (QueryId::random(), engine.driver.clone());
        let mut notices = driver.subscribe(id);
        let mut run = Run { engine, id, schemas: HashMap::new(), result: None };
        driver.handle(Event::Submitted { query: id, sql, at: SystemTime::now(), terms: Settings::of(&state).into() });
        let mut planner = run.check(prepare(plan, state).await)?;
        while let Some(notice) = notices.recv().await {
            match notice {
                Notice::Plan { epoch, cluster, sealed } => {
                    let planned = run.plan(planner, epoch, cluster, sealed).await;
                    planner = run.check(planned)?;
                }
                Notice::Rows(piece) => {
                    if let Some(stored) = run.result.as_ref().filter(|_| !analyze) {
                        let mut batches = run.fetch(piece, stored);
                        while let Some(batch) = batches.next().await {
                            let batch = batch.map_err(|error| earlier_failure(&mut notices).map_or(error, Into::into));
                            yield run.check(batch.and_then(|batch| conform(&batch, &schema)))?;
                        }
                    }
                    driver.handle(Event::Consumed(id));
                }
                Notice::Ended(outcome) => {
                    let record = outcome?;
                    if analyze {
                        yield conform(&explain::analyzed(&record)?, &schema)?;
                    }
                }
            }
        }
    })
}

impl Run {
    /// Makes sure that an error is recorded as the reason why the query ended.
    fn check<T>(&self, result: Result<T>) -> Result<T> {
        result.inspect_err(|error| self.engine.driver.handle(Event::Failed(self.id, Failure::Task(classify(error)))))
    }

    async fn plan(
        &mut self,
        mut planner: Planner,
        epoch: u32,
        cluster: Cluster,
        sealed: Vec<Sealed>,
    ) -> Result<Planner> {
        let mut finished = Vec::new();
        for Sealed { stage, output, pieces } in sealed {
            let mut rows = Vec::new();
            for piece in pieces {
                rows.extend(self.fetch(piece, &self.schemas[&stage]).try_collect::<Vec<_>>().await?);
            }
            finished.push((stage, output, rows));
        }
        let (mut planner, stages) = off_the_event_loop(move || {
            for (stage, output, rows) in finished {
                match output {
                    Ok(output) => planner.finish(stage, Some(output), &rows)?,
                    Err(_) if planner.take_back(stage)? => {}
                    Err(error) => return Err(Failure::Task(error).into()),
                }
            }
            let stages = planner.next_stages(cluster)?;
            Ok((planner, stages))
        })
        .await?;
        for stage in &stages {
            self.schemas.insert(stage.id, Arc::clone(&stage.schema));
            if stage.exchange == Exchange::Result {
                self.result = Some(Arc::clone(&stage.schema));
            }
        }
        self.engine.driver.handle(Event::Planned { query: self.id, epoch, stages, unneeded: planner.take_unneeded() });
        Ok(planner)
    }

    fn fetch(&self, piece: Piece, schema: &SchemaRef) -> Batches {
        match piece {
            Piece::Inline(bytes) => match collet_shuffle::decode(bytes) {
                Ok(batches) => stream::iter(batches).map(Ok).boxed(),
                Err(error) => stream::iter([Err(error.into())]).boxed(),
            },
            Piece::Stored(input) => self
                .engine
                .shuffle
                .read(input, Arc::clone(schema))
                .map_err(|error| DataFusionError::External(Box::new(error)))
                .boxed(),
        }
    }
}

/// A query that fails releases its output at once. A read of it then fails too, and must not hide the cause.
fn earlier_failure(notices: &mut UnboundedReceiver<Notice>) -> Option<Failure> {
    let mut queued = std::iter::from_fn(|| notices.try_recv().ok());
    queued.find_map(|notice| if let Notice::Ended(outcome) = notice { outcome.err() } else { None })
}

/// Optimises a plan, and makes a planner for it.
pub(super) async fn prepare(plan: LogicalPlan, state: SessionState) -> Result<Planner> {
    let runtime = tokio::runtime::Handle::current();
    off_the_event_loop(move || {
        let plan = Planner::optimize(&plan, &state)?.transform_down_with_subqueries(|node| match is_local(&node) {
            true => Ok(Transformed::new(runtime.block_on(snapshot(&node, &state))?, true, TreeNodeRecursion::Jump)),
            false => Ok(Transformed::no(node)),
        })?;
        Planner::new(&plan.data, state)
    })
    .await
}

/// Whether only the coordinator can produce a leaf's rows, as for the `system` tables and `information_schema`.
fn is_local(plan: &LogicalPlan) -> bool {
    match plan {
        LogicalPlan::Show(_) => true,
        LogicalPlan::TableScan(scan) => {
            let is_series = source_as_provider(&scan.source).is_ok_and(|table| table.is::<GenerateSeriesTable>());
            !is_series && collet_table(scan).is_none() && work_table(scan).is_none()
        }
        _ => false,
    }
}

async fn snapshot(leaf: &LogicalPlan, state: &SessionState) -> Result<LogicalPlan> {
    let plan = DefaultPhysicalPlanner::default().create_physical_plan(leaf, state).await?;
    let batches = datafusion::physical_plan::collect(Arc::clone(&plan), state.task_ctx()).await?;
    Ok(Slot::fixed(MemorySourceConfig::try_new_exec(&[batches], plan.schema(), None)?, Arc::clone(leaf.schema())))
}

/// Planning can take long enough to delay heartbeats. A panic in it fails only its query.
pub(super) async fn off_the_event_loop<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let panicked = |error| Failure::Task(TaskError::Bug(format!("planning failed: {error}")));
    tokio::task::spawn_blocking(work).await.map_err(panicked)?
}
