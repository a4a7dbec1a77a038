//! Collet's hash join. Unlike DataFusion's, its table can serve all the tasks of an executor.
//!
//! The first input is the build side, and is the "left" of the join type. A join without keys puts all build rows
//! in one group, so this operator also runs cross joins and joins on inequalities.

mod directory;
mod existence;
mod probe;
mod spilling;
mod table;
#[cfg(test)]
pub(crate) mod tests;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use arrow::array::AsArray;
use arrow::buffer::BooleanBuffer;
use arrow::compute::concat_batches;
use arrow::datatypes::{Schema, SchemaRef};
use bytes::Bytes;
use collet_proto::{TaskError, wire};
use datafusion::common::{JoinType, NullEquality, Result, exec_err, internal_err, resources_err};
use datafusion::execution::TaskContext;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::common::collect as collect_batches;
use futures::{TryFutureExt, TryStreamExt};

use self::existence::BuildMatches;
pub(crate) use self::existence::unset_bits;
use self::probe::{Emits, Gather, Lone, Prober};
pub(crate) use self::table::JoinTable;
use crate::codec::{decode_expr, decode_exprs};
use crate::shared::{Held, collect, reserve};
use crate::task::{Batches, Task, classify, evaluate};
use crate::write::matches_schema;

/// What each row takes while it is being indexed: its code, its group and its place in that group.
const BUILDING_BYTES: usize = 16;

#[derive(Clone, PartialEq, prost::Message)]
pub struct Join {
    #[prost(uint32, tag = "1")]
    pub id: u32,
    /// The name of a [`JoinType`].
    #[prost(string, tag = "2")]
    pub kind: String,
    #[prost(enumeration = "Sharing", tag = "3")]
    pub sharing: i32,
    #[prost(bytes = "bytes", repeated, tag = "4")]
    pub build_keys: Vec<Bytes>,
    #[prost(bytes = "bytes", repeated, tag = "5")]
    pub probe_keys: Vec<Bytes>,
    #[prost(bool, tag = "6")]
    pub nulls_match: bool,
    /// What a pair must satisfy besides equal keys, over a batch of `condition_columns`.
    #[prost(bytes = "bytes", optional, tag = "7")]
    pub condition: Option<Bytes>,
    /// These and `columns` count through the build side's columns, then the probe side's, then the mark.
    #[prost(uint32, repeated, tag = "8")]
    pub condition_columns: Vec<u32>,
    #[prost(uint32, repeated, tag = "9")]
    pub columns: Vec<u32>,
    /// If the table does not fit in memory, join in a way that spills. Not for a broadcast join.
    #[prost(bool, tag = "10")]
    pub may_spill: bool,
    /// If set, the one pair of keys need not be equal: the build key is at least (true) or at most (false) the probe
    /// key. That only narrows the search, and `condition` must imply it.
    #[prost(bool, optional, tag = "11")]
    pub build_is_greater: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
pub enum Sharing {
    /// The task sees every probe row that can match its build rows.
    Private = 0,
    /// One table serves all of an executor's tasks. No task sees every probe row, so if the join emits build rows,
    /// each task records those it matched, and finishing tasks emit them when all the records are in.
    Broadcast = 1,
    /// Like `Private`, and the task counts its pairs so that it can be split if there are too many.
    Partitioned = 2,
}

/// Whether a join emits build rows on their own, which it can do only when it has seen every probe row.
pub fn emits_build_rows(kind: JoinType) -> bool {
    Emits::from(kind).build != Lone::Nothing
}

impl Join {
    pub(crate) fn execute(
        &self,
        build: &Arc<dyn ExecutionPlan>,
        probe: &Arc<dyn ExecutionPlan>,
        schema: SchemaRef,
        context: Arc<TaskContext>,
    ) -> Result<Batches> {
        let prober = self.prober(&build.schema(), &probe.schema(), schema, &context)?;
        let (join, build, probe) = (self.clone(), Arc::clone(build), Arc::clone(probe));
        let batches = async move {
            match join.table(&build, &context).await {
                Ok(table) => join.hash(prober, table, probe, context),
                Err(error) if join.may_spill && matches!(classify(&error), TaskError::OutOfMemory(_)) => {
                    join.spill(&prober, build, probe, context)
                }
                Err(error) => Err(error),
            }
        };
        Ok(Box::pin(batches.try_flatten_stream().try_filter(|batch| std::future::ready(batch.num_rows() > 0))))
    }

    fn hash(
        self,
        prober: Prober,
        table: Arc<Held<JoinTable>>,
        probe: Arc<dyn ExecutionPlan>,
        context: Arc<TaskContext>,
    ) -> Result<Batches> {
        let meter =
            (self.sharing() == Sharing::Partitioned && prober.emits.pairs).then(|| Task::of(&context)).transpose()?;
        Ok(Box::pin(async_stream::try_stream! {
            let (table, build_rows) = (&table.value, table.value.rows.num_rows());
            if build_rows == 0 && matches!(prober.emits.probe, Lone::Nothing | Lone::Matched) {
                return;
            }
            let (matched, range) = match self.finishing(build_rows, &context).await? {
                Some(finishing) => finishing,
                None => {
                    let mut matched = BuildMatches::new(if prober.emits.build == Lone::Nothing { 0 } else { build_rows });
                    let mut batches = probe.execute(0, Arc::clone(&context))?;
                    while let Some(batch) = batches.try_next().await? {
                        let mut batch = prober.start(table, batch)?;
                        if let Some(task) = &meter {
                            task.count_pairs(table.count_pairs(&batch.hits));
                            // The rest are only counted, which tells the scheduler how many tasks to make of this one.
                            if task.is_oversized() {
                                continue;
                            }
                        }
                        while let Some(output) = prober.step(table, &mut batch, &mut matched)? {
                            yield output;
                            // A condition that nothing meets could otherwise hold the thread for hours.
                            tokio::task::consume_budget().await;
                        }
                        if prober.emits.probe != Lone::Nothing {
                            yield prober.lone_probe_rows(batch)?;
                        }
                    }
                    if meter.as_ref().is_some_and(|task| task.is_oversized()) {
                        exec_err!("the task has too many pairs")?;
                    }
                    self.settle(matched.bits.finish(), &context)?
                }
            };
            for start in range.clone().step_by(prober.batch_rows) {
                yield prober.lone_build_rows(table, &matched, start..range.end.min(start + prober.batch_rows))?;
            }
        }))
    }

    fn nulls(&self) -> NullEquality {
        if self.nulls_match { NullEquality::NullEqualsNull } else { NullEquality::NullEqualsNothing }
    }

    fn prober(&self, build: &Schema, probe: &Schema, schema: SchemaRef, context: &TaskContext) -> Result<Prober> {
        let indices = |columns: &[u32]| columns.iter().map(|&column| column as usize).collect::<Vec<_>>();
        let condition = self.condition.as_ref().map(|condition| -> Result<_> {
            let columns = indices(&self.condition_columns);
            let both = Schema::new(build.fields().iter().chain(probe.fields()).cloned().collect::<Vec<_>>());
            let schema = Arc::new(both.project(&columns)?);
            Ok((decode_expr(condition, &schema, context)?, Gather { columns, schema }))
        });
        Ok(Prober {
            emits: self.kind.parse::<JoinType>()?.into(),
            keys: decode_exprs(&self.probe_keys, probe, context)?,
            condition: condition.transpose()?,
            output: Gather { columns: indices(&self.columns), schema },
            build_width: build.fields().len(),
            probe_width: probe.fields().len(),
            batch_rows: context.session_config().batch_size(),
        })
    }

    async fn table(&self, build: &Arc<dyn ExecutionPlan>, context: &Arc<TaskContext>) -> Result<Arc<Held<JoinTable>>> {
        let memory = reserve("a join's build side", context);
        let index = |Held { value: rows, memory }: Held<_>| -> Result<_> {
            let keys = evaluate(&decode_exprs(&self.build_keys, &build.schema(), context)?, &rows)?;
            let for_rows = memory.size();
            memory.try_grow(BUILDING_BYTES * rows.num_rows())?;
            if rows.num_rows() >= u32::MAX as usize {
                return resources_err!("one task's side of a join has over four billion rows");
            }
            let table = match self.build_is_greater {
                Some(descending) => JoinTable::sorted(rows, &keys[0], descending),
                None => JoinTable::new(rows, &keys, self.nulls()),
            }?;
            memory.try_resize(for_rows + table.index_bytes())?;
            Ok(Held { value: table, memory })
        };
        if self.sharing() != Sharing::Broadcast {
            let rows = collect(build.execute(0, Arc::clone(context))?, &build.schema(), memory).await?;
            return index(rows).map(Arc::new);
        }
        let task = Task::of(context)?;
        let make = async {
            task.tables_built.fetch_add(1, Relaxed);
            // These rows are the executor's fetched copy, which is already counted against its memory.
            let batches = collect_batches(build.execute(0, Arc::clone(context))?).await?;
            index(Held { value: concat_batches(&build.schema(), &batches)?, memory })
        };
        task.shared.tables.get(self.id, make).await
    }

    /// After the last probe row: the build rows that matched, and the range of them that this task emits.
    fn settle(&self, matched: BooleanBuffer, context: &TaskContext) -> Result<(BooleanBuffer, Range<usize>)> {
        if self.sharing() != Sharing::Broadcast || matched.is_empty() {
            let all = 0..matched.len();
            return Ok((matched, all));
        }
        Task::of(context)?.matches.lock().push((self.id, matched.clone()));
        Ok((matched, 0..0))
    }

    /// If this task finishes this join: the build rows that any task matched, and the range of them to emit.
    async fn finishing(&self, rows: usize, context: &TaskContext) -> Result<Option<(BooleanBuffer, Range<usize>)>> {
        if self.sharing() != Sharing::Broadcast {
            return Ok(None);
        }
        let task = Task::of(context)?;
        let Some(wire::Finish { part, parts, matches: Some(matches), .. }) =
            task.spec.finish.as_ref().filter(|finish| finish.join == self.id)
        else {
            return Ok(None);
        };
        let mut matched = BooleanBuffer::new_unset(rows);
        let mut records = task.read_shuffle(matches, matches_schema());
        while let Some(record) = records.try_next().await? {
            if record.num_rows() != rows {
                return internal_err!("tasks disagree on the rows of a broadcast join");
            }
            matched = &matched | record.column(0).as_boolean().values();
        }
        let bound = |part: u32| rows * part as usize / *parts as usize;
        Ok(Some((matched, bound(*part)..bound(part + 1))))
    }
}
