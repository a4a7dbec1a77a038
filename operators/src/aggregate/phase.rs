//! One pass of grouping: from rows or from states, to states or to results.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, RecordBatch};
use arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::common::Result;
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::MemoryConsumer;
use datafusion::logical_expr::{EmitTo, GroupsAccumulator};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use datafusion::physical_expr_common::physical_expr::is_volatile;
use datafusion::physical_plan::aggregates::AggregateExec;
use futures::TryStreamExt;
use itertools::{Itertools, izip};

use super::keys::Keys;
use super::spilling::finish_on_disk;
use super::sum::true_rows;
use super::totals::{Lists, Total};
use crate::conform;
use crate::task::{Batches, evaluate};

/// A partial phase that has read this many rows and merged under one in ten is not worth its table: its keys have
/// over 300,000 values, which is about as many as a task has rows.
const TRIAL_ROWS: usize = 1 << 16;
const ROWS_PER_MERGE: usize = 10;
/// It then passes this many rows on as they are, and tries again.
const RESTING_ROWS: usize = 32 * TRIAL_ROWS;
/// A partial phase starts afresh at this size, where its table has outgrown the caches.
const PARTIAL_GROUPS: usize = 1 << 20;
/// An index numbers its groups in 32 bits, and keeps half of its slots vacant.
const MOST_GROUPS: usize = 1 << 30;

#[derive(Clone)]
pub(super) struct Phase {
    pub library: Arc<AggregateExec>,
    /// The keys, and then each function's state.
    pub states: SchemaRef,
    pub keys: usize,
    /// The input is states, and not rows for the library's expressions.
    pub merges: bool,
    /// The schema of the results. Without one the output is states, and a key may come out more than once.
    pub results: Option<SchemaRef>,
}

/// What one function takes from a batch.
struct Arguments {
    values: Vec<ArrayRef>,
    filter: Option<BooleanArray>,
}

pub(super) struct Table {
    phase: Phase,
    keys: Keys,
    accumulators: Vec<Box<dyn GroupsAccumulator>>,
    totals: Vec<Option<Total>>,
    lists: Lists,
    /// How many the groups were made from.
    rows: usize,
}

/// The schema of `keys` followed by the states of `functions`.
pub(super) fn states_schema(keys: &[Arc<Field>], functions: &[Arc<AggregateFunctionExpr>]) -> Result<SchemaRef> {
    let states: Vec<_> = functions.iter().map(|function| function.state_fields()).flatten_ok().try_collect()?;
    let fields = keys.iter().chain(&states).map(|field| field.as_ref().clone().with_nullable(true));
    Ok(Arc::new(Schema::new(fields.collect_vec())))
}

impl Phase {
    pub fn run(self, mut input: Batches, context: Arc<TaskContext>) -> Batches {
        Box::pin(async_stream::try_stream! {
            let memory = MemoryConsumer::new("an aggregate").with_can_spill(true).register(context.memory_pool());
            let (mut table, mut resting) = (Table::new(self.clone())?, 0_usize);
            let batch_rows = context.session_config().batch_size();
            while let Some(batch) = input.try_next().await? {
                if resting > 0 {
                    resting = resting.saturating_sub(batch.num_rows());
                    yield table.pass(&batch)?;
                    continue;
                }
                table.add(&batch)?;
                let (rows, groups) = (table.rows, table.keys.len());
                let fits = groups < MOST_GROUPS && memory.try_resize(table.bytes()).is_ok();
                if let Some(results) = &self.results {
                    if fits {
                        continue;
                    }
                    let mut batches = finish_on_disk(&self, table, input, memory, context)?;
                    while let Some(batch) = batches.try_next().await? {
                        yield conform(&batch, results)?;
                    }
                    return;
                }
                if rows >= TRIAL_ROWS && (rows - groups) * ROWS_PER_MERGE < rows {
                    resting = RESTING_ROWS;
                }
                if resting > 0 || groups >= PARTIAL_GROUPS || !fits {
                    for batch in table.drain(None, batch_rows)? {
                        yield batch?;
                    }
                    memory.free();
                }
            }
            drop(input);
            for batch in table.drain(self.results.as_ref(), batch_rows)? {
                yield batch?;
            }
        })
    }

    /// A batch's keys, and each function's arguments or states.
    fn read(&self, batch: &RecordBatch) -> Result<(Vec<ArrayRef>, Vec<Arguments>)> {
        let functions = self.library.aggr_expr();
        if self.merges {
            let mut columns = batch.columns().iter().cloned();
            let keys = columns.by_ref().take(self.keys).collect();
            let states = functions.iter().map(|function| {
                let values = columns.by_ref().take(function.state_fields()?.len()).collect();
                Ok(Arguments { values, filter: None })
            });
            return Ok((keys, states.collect::<Result<_>>()?));
        }
        let (rows, mut known) = (batch.num_rows(), Vec::<(Arc<dyn PhysicalExpr>, ArrayRef)>::new());
        let arguments = functions.iter().zip(self.library.filter_expr()).map(|(function, filter)| {
            let filter = evaluate(filter.as_slice(), batch)?.pop().map(|filter| true_rows(filter.as_boolean()));
            let values = function.expressions().into_iter().map(|expr| match &filter {
                // The filter may be there to keep rows from an argument that would fail on them.
                Some(filter) => expr.evaluate_selection(batch, filter)?.into_array(rows),
                None if let Some((_, values)) = known.iter().find(|(earlier, _)| earlier.eq(&expr)) => {
                    Ok(Arc::clone(values))
                }
                None => {
                    let values = expr.evaluate(batch)?.into_array(rows)?;
                    known.extend((!is_volatile(&expr)).then(|| (expr, Arc::clone(&values))));
                    Ok(values)
                }
            });
            Ok(Arguments { values: values.collect::<Result<_>>()?, filter })
        });
        Ok((evaluate(&self.library.group_expr().input_exprs(), batch)?, arguments.collect::<Result<_>>()?))
    }
}

impl Table {
    fn new(phase: Phase) -> Result<Self> {
        let functions = phase.library.aggr_expr();
        let total = |(function, filter): (&Arc<_>, &Option<_>)| Total::of(function).filter(|_| filter.is_none());
        Ok(Self {
            keys: Keys::new(phase.states.fields()[..phase.keys].iter().map(|field| field.data_type()))?,
            accumulators: functions.iter().map(|function| function.create_groups_accumulator()).try_collect()?,
            totals: functions.iter().zip(phase.library.filter_expr()).map(total).collect(),
            lists: Lists::default(),
            rows: 0,
            phase,
        })
    }

    fn bytes(&self) -> usize {
        self.keys.bytes() + self.accumulators.iter().map(|accumulator| accumulator.size()).sum::<usize>()
    }

    fn add(&mut self, batch: &RecordBatch) -> Result<()> {
        let (keys, arguments) = self.phase.read(batch)?;
        let (groups, count) = self.keys.group(&keys)?;
        self.rows += groups.len();
        // Listing the rows costs about as much as one accumulator does.
        let listed = !self.phase.merges && self.totals.iter().flatten().count() > 1 && self.lists.fill(groups, count);
        for (accumulator, total, Arguments { values, filter }) in izip!(&mut self.accumulators, &self.totals, arguments)
        {
            if self.phase.merges {
                accumulator.merge_batch(&values, groups, count)?;
            } else if let Some(total) = total.as_ref().filter(|_| listed)
                && let Some(states) = self.lists.states(total, &values[0])?
            {
                accumulator.merge_batch(&states, &(0..count).collect_vec(), count)?;
            } else {
                accumulator.update_batch(&values, groups, filter.as_ref(), count)?;
            }
        }
        Ok(())
    }

    /// A state for each row, which the table takes no note of.
    pub fn pass(&self, batch: &RecordBatch) -> Result<RecordBatch> {
        if self.phase.merges {
            return conform(batch, &self.phase.states);
        }
        let (mut columns, arguments) = self.phase.read(batch)?;
        for (accumulator, Arguments { values, filter }) in self.accumulators.iter().zip(arguments) {
            columns.extend(accumulator.convert_to_state(&values, filter.as_ref())?);
        }
        assemble(columns, &self.phase.states)
    }

    /// Empties the table, into `results` or else into states.
    pub fn drain(
        &mut self,
        results: Option<&SchemaRef>,
        batch_rows: usize,
    ) -> Result<impl Iterator<Item = Result<RecordBatch>> + use<>> {
        let mut full = std::mem::replace(self, Self::new(self.phase.clone())?);
        let (count, mut columns) = (full.keys.len(), full.keys.take()?);
        for accumulator in full.accumulators.iter_mut().filter(|_| count > 0) {
            match results {
                Some(_) => columns.push(accumulator.evaluate(EmitTo::All)?),
                None => columns.extend(accumulator.state(EmitTo::All)?),
            }
        }
        let schema = Arc::clone(results.unwrap_or(&self.phase.states));
        Ok((0..count).step_by(batch_rows).map(move |start| {
            assemble(columns.iter().map(|column| column.slice(start, batch_rows.min(count - start))).collect(), &schema)
        }))
    }
}

/// A batch of columns that may have to be cast from the types that they were held as.
pub(super) fn assemble(columns: Vec<ArrayRef>, schema: &SchemaRef) -> Result<RecordBatch> {
    let named = columns.into_iter().map(|column| ("", column, true));
    conform(&RecordBatch::try_from_iter_with_nullable(named)?, schema)
}
