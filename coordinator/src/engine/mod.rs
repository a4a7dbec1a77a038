//! Runs planned queries on the workers.
//!
//! - `scheduler` decides, and `driver` does what it says.
//! - `run` takes one query through the planner's loop and streams its result.
//! - `records` remembers what happened, which `system` and `explain` show.

mod driver;
mod explain;
mod records;
mod run;
mod scheduler;
mod system;

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use collet_operators::conform;
use collet_planner::Cluster;
use collet_proto::link::{CoordinatorLink, MAX_MESSAGE_BYTES};
use collet_proto::wire::cluster_server::ClusterServer;
use datafusion::catalog::SchemaProvider;
use datafusion::execution::{SendableRecordBatchStream, SessionState};
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use futures::StreamExt;

use self::driver::{Driver, Gate};
pub use self::scheduler::Failure;
use self::scheduler::Scheduler;

/// What `EXPLAIN` assumes while no executor has joined.
const ASSUMED_CLUSTER: Cluster = Cluster { executors: 1, slots: 4, executor_memory: 4 << 30, slot_memory: 1 << 30 };

#[derive(Clone)]
pub struct Engine {
    driver: Driver,
    shuffle: collet_shuffle::Client,
}

impl Engine {
    pub fn start(shuffle: collet_shuffle::Client) -> Self {
        Self { driver: Driver::start(), shuffle }
    }

    /// Takes on a worker inside this process.
    pub fn attach(&self, link: CoordinatorLink) {
        tokio::spawn(self.driver.clone().follow(link, None));
    }

    /// The gRPC service that workers of the same `build` join from other processes.
    pub fn cluster_service(&self, build: &'static str) -> ClusterServer<Gate> {
        ClusterServer::new(Gate { driver: self.driver.clone(), build }).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub fn system_schema(&self) -> Arc<dyn SchemaProvider> {
        Arc::new(system::SystemSchema(self.driver.clone()))
    }

    pub fn result_schema(plan: &LogicalPlan, state: &SessionState) -> datafusion::common::Result<SchemaRef> {
        Ok(match plan {
            LogicalPlan::Explain(_) | LogicalPlan::Analyze(_) => explain::schema(),
            // Types are settled only by coercion: before it, a union has those of its first branch.
            _ => Arc::clone(
                state.analyzer().execute_and_check(plan.clone(), state.config_options(), |_, _| {})?.schema().inner(),
            ),
        })
    }

    /// Runs a plan that has not been optimised yet, and casts its columns to `schema`.
    ///
    /// Nothing happens until the stream is polled, and dropping the stream cancels the query.
    pub fn run(
        &self,
        sql: String,
        plan: LogicalPlan,
        state: SessionState,
        schema: SchemaRef,
    ) -> SendableRecordBatchStream {
        let batches = match plan {
            LogicalPlan::Explain(explain) => {
                let (cluster, schema) =
                    (self.driver.inspect(Scheduler::cluster).unwrap_or(ASSUMED_CLUSTER), Arc::clone(&schema));
                let lines = async move {
                    let planner = run::prepare(Arc::unwrap_or_clone(explain.plan), state).await?;
                    conform(&run::off_the_event_loop(move || explain::estimated(planner, cluster)).await?, &schema)
                };
                futures::stream::once(lines).boxed()
            }
            plan => run::run(self.clone(), sql, plan, state, Arc::clone(&schema)),
        };
        Box::pin(RecordBatchStreamAdapter::new(schema, batches))
    }
}
