//! One stage's tasks, from pending to committed. The committed ones are its manifest.

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::Instant;

use bytes::Bytes;
use collet_planner::{Exchange, Output, Stage, Task};
use collet_proto::wire::{self, shuffle_input::Producer};
use collet_proto::{AttemptId, NodeId, QueryId, TaskId};

use super::explosion::PairCounts;
use crate::engine::records::{AttemptRecord, Counts, Span, StageRecord, State};

/// One task's output, as the coordinator gets at it.
#[derive(Clone, Debug)]
pub enum Piece {
    Inline(Bytes),
    Stored(wire::ShuffleInput),
}

pub struct StageRun {
    pub stage: Stage,
    pub record: StageRecord,
    query: QueryId,
    tasks: Vec<TaskRun>,
    pending: BTreeSet<u32>,
    /// Totals over the committed attempts, which is all that is kept for each bucket.
    bucket_rows: Vec<u64>,
    bucket_bytes: Vec<u64>,
    ranges: Vec<wire::ColumnRange>,
    hot_keys: Vec<wire::HotKey>,
    pairs: PairCounts,
    /// Tasks that passed their limit of pairs, and wait until the others have shown what is usual.
    oversized: Vec<usize>,
    /// How many tasks from the first on have all committed, and their rows.
    leading: usize,
    leading_rows: u64,
    /// How many tasks' output has gone to the client, and how many it has read to the end.
    delivered: usize,
    pub consumed: usize,
    /// Its output has been released.
    pub released: bool,
}

#[derive(Default)]
struct TaskRun {
    attempts: u32,
    /// It ran out of memory in company, and must now have its executor to itself.
    alone: bool,
    /// The one attempt that is running, or that was committed.
    current: Option<Attempt>,
}

struct Attempt {
    /// Its place in the stage's record.
    record: usize,
    output_node: NodeId,
    output_address: String,
    inline: Option<Bytes>,
    is_stored: bool,
}

impl StageRun {
    pub fn new(query: QueryId, stage: Stage, now: Instant) -> Self {
        Self {
            record: StageRecord::new(&stage, now),
            query,
            tasks: stage.tasks.iter().map(|_| TaskRun::default()).collect(),
            pending: (0..stage.tasks.len() as u32).collect(),
            bucket_rows: Vec::new(),
            bucket_bytes: Vec::new(),
            ranges: Vec::new(),
            hot_keys: Vec::new(),
            pairs: PairCounts::default(),
            oversized: Vec::new(),
            leading: 0,
            leading_rows: 0,
            delivered: 0,
            consumed: 0,
            released: false,
            stage,
        }
    }

    pub fn pending(&self) -> usize {
        self.pending.len()
    }

    /// `window` is how many tasks' output may wait for the client.
    pub fn next_task(&self, window: usize) -> Option<u32> {
        let &index = self.pending.first()?;
        let phase = |index: usize| self.stage.tasks[index].phase;
        let too_far_ahead = self.stage.exchange == Exchange::Result && index as usize >= self.consumed + window;
        (phase(index as usize) == phase(self.leading) && !too_far_ahead).then_some(index)
    }

    pub fn launch(
        &mut self,
        now: Instant,
        index: u32,
        executor: NodeId,
        (output_node, output_address): (NodeId, String),
    ) -> AttemptId {
        self.pending.remove(&index);
        let task = &mut self.tasks[index as usize];
        let id = AttemptId { task: TaskId { query: self.query, stage: self.stage.id, index }, number: task.attempts };
        task.attempts += 1;
        task.current = Some(Attempt {
            record: self.record.attempts.len(),
            output_node,
            output_address,
            inline: None,
            is_stored: false,
        });
        self.record.attempts.push(AttemptRecord { id, executor, span: Span::start(now), counts: Counts::default() });
        id
    }

    /// The state of an attempt, unless another has taken its place.
    pub fn state_of(&self, id: AttemptId) -> Option<State> {
        let record = &self.record.attempts[self.tasks.get(id.task.index as usize)?.current.as_ref()?.record];
        (record.id == id).then_some(record.span.state)
    }

    /// The one commit point. The caller has checked that `id` is running.
    pub fn commit(&mut self, now: Instant, id: AttemptId, output: wire::Output) {
        let Some(attempt) = &mut self.tasks[id.task.index as usize].current else { return };
        let of_rows = |totals: &[u64]| totals.iter().take(self.stage.buckets as usize).sum();
        let record = &mut self.record.attempts[attempt.record];
        record.span.end(now, State::Finished);
        record.counts = Counts {
            rows: of_rows(&output.rows),
            bytes: of_rows(&output.bytes),
            work: output.work.unwrap_or_default(),
        };
        attempt.is_stored = output.inline.is_none() && output.rows.iter().any(|&rows| rows > 0);
        attempt.inline = output.inline;
        add_each(&mut self.bucket_rows, &output.rows, |total, rows| *total += rows);
        add_each(&mut self.bucket_bytes, &output.bytes, |total, bytes| *total += bytes);
        add_each(&mut self.ranges, &output.ranges, wire::ColumnRange::include);
        if output.work.is_some_and(|work| work.spilled_joins > 0) {
            let task = id.task.index;
            self.record.description +=
                &format!("\n* memory_fallback: a table did not fit in task {task}, which used a join that spills");
        }
        output.hot_keys.into_iter().for_each(|key| key.add_to(&mut self.hot_keys));
        if self.stage.tasks[id.task.index as usize].divisible_leaf.is_some() {
            self.pairs.add(output.work.unwrap_or_default().pairs);
        }
        self.advance();
    }

    /// The most pairs that a new attempt may make, or 0 for any number.
    pub fn most_pairs(&self, index: u32) -> u64 {
        self.stage.tasks[index as usize].divisible_leaf.map_or(0, |_| self.pairs.limit(self.stage.ordinary_pairs))
    }

    /// Sets aside a running attempt that found too many pairs.
    pub fn set_aside(&mut self, now: Instant, id: AttemptId, work: wire::Work) {
        let Some(attempt) = &self.tasks[id.task.index as usize].current else { return };
        let record = &mut self.record.attempts[attempt.record];
        record.span.end(now, State::Cancelled);
        record.counts.work = wire::Work { input_rows: 0, ..work };
        self.pairs.add(work.pairs);
        self.oversized.push(id.task.index as usize);
    }

    /// Splits the tasks that were set aside, or runs them again with no limit. Returns whether there were any.
    ///
    /// A task that is split counts as committed with no output.
    pub fn settle_oversized(&mut self, slots: usize) -> bool {
        let oversized = std::mem::take(&mut self.oversized);
        for &index in &oversized {
            let leaf = self.stage.tasks[index].divisible_leaf.take();
            let Some((leaf, attempt)) = leaf.zip(self.tasks[index].current.as_ref()) else { continue };
            let record = &mut self.record.attempts[attempt.record];
            let (pairs, ordinary) = (record.counts.work.pairs, self.stage.ordinary_pairs);
            let count = self.pairs.parts(pairs, ordinary, slots);
            if count == 1 {
                self.pending.insert(index as u32);
                continue;
            }
            record.span.state = State::Split;
            let usual = self.pairs.usual(ordinary);
            self.record.description += &format!(
                "\n* split_explosion: task {index} joins {pairs} pairs where {usual} are usual, so {count} tasks share it"
            );
            for part in 0..count {
                let rows = Some((leaf, wire::Stripe { index: part, count }));
                self.stage.tasks.push(Task { rows, ..self.stage.tasks[index].clone() });
                self.pending.insert(self.tasks.len() as u32);
                self.tasks.push(TaskRun::default());
            }
        }
        self.record.tasks = self.tasks.len();
        self.advance();
        !oversized.is_empty()
    }

    pub fn runs_alone(&self, index: u32) -> bool {
        self.tasks[index as usize].alone
    }

    pub fn run_alone(&mut self, index: u32) {
        self.tasks[index as usize].alone = true;
    }

    /// Whether any of its rows are on their way to the client.
    pub fn has_delivered(&self) -> bool {
        self.delivered > 0
    }

    fn advance(&mut self) {
        while let Some((_, record)) = self.committed(self.leading) {
            self.leading_rows += record.counts.rows;
            self.leading += 1;
        }
    }

    /// Gives up on a running attempt, so that its task runs again. Returns how many attempts the task has had.
    pub fn abandon(&mut self, now: Instant, id: AttemptId) -> u32 {
        let task = &mut self.tasks[id.task.index as usize];
        if let Some(attempt) = task.current.take() {
            self.record.attempts[attempt.record].span.end(now, State::Failed);
        }
        self.pending.insert(id.task.index);
        task.attempts
    }

    /// Only leading tasks count towards a limit, so that the same rows are chosen however fast each task was.
    pub fn is_complete(&self) -> bool {
        self.leading == self.tasks.len() || self.stage.enough_rows.is_some_and(|enough| self.leading_rows >= enough)
    }

    pub fn is_consumed(&self) -> bool {
        self.stage.exchange == Exchange::Result && self.consumed == self.tasks.len()
    }

    /// Ends the stage, and returns the attempts that were still running, with their executors.
    pub fn end(&mut self, now: Instant, state: State) -> Vec<(NodeId, AttemptId)> {
        self.record.span.end(now, state);
        self.pending.clear();
        self.oversized.clear();
        let running = self.record.attempts.iter_mut().filter(|attempt| attempt.span.is_running());
        let cancel = |attempt: &mut AttemptRecord| {
            attempt.span.end(now, State::Cancelled);
            (attempt.executor, attempt.id)
        };
        running.map(cancel).collect()
    }

    pub fn output(&self) -> Output {
        Output {
            rows: self.bucket_rows.iter().take(self.stage.buckets as usize).sum(),
            bucket_bytes: self.bucket_bytes.iter().take(self.stage.buckets as usize).copied().collect(),
            producer_bytes: (0..self.tasks.len())
                .map(|task| self.committed(task).map_or(0, |(_, r)| r.counts.bytes))
                .collect(),
            ranges: self.ranges.clone(),
            hot_keys: self.hot_keys.clone(),
        }
    }

    pub fn read_buckets(&self, buckets: Range<u32>) -> wire::ShuffleInput {
        let rows = self.bucket_rows.iter().take(buckets.end as usize).skip(buckets.start as usize).sum();
        self.read(0..self.tasks.len(), buckets, rows)
    }

    pub fn read_producers(&self, tasks: Range<usize>) -> wire::ShuffleInput {
        let rows = tasks.clone().filter_map(|task| self.committed(task)).map(|(_, record)| record.counts.rows).sum();
        self.read(tasks, 0..self.stage.buckets, rows)
    }

    fn read(&self, tasks: Range<usize>, buckets: Range<u32>, rows: u64) -> wire::ShuffleInput {
        let stored = tasks.filter_map(|task| self.committed(task)).filter(|(attempt, _)| attempt.is_stored && rows > 0);
        let producers = stored.map(|(attempt, record)| Producer {
            node: attempt.output_address.clone(),
            attempt: Some(record.id.into()),
        });
        wire::ShuffleInput {
            stage: self.stage.id.0,
            producers: producers.collect(),
            first_bucket: buckets.start,
            end_bucket: buckets.end,
            rows,
            blocks: None,
        }
    }

    /// The output, in task order, that has become ready for the coordinator since the last call.
    pub fn take_pieces(&mut self) -> Vec<Piece> {
        let ready = std::mem::replace(&mut self.delivered, self.leading)..self.leading;
        let piece = |task: usize| match self.tasks[task].current.as_mut().and_then(|attempt| attempt.inline.take()) {
            Some(rows) => Piece::Inline(rows),
            None => Piece::Stored(self.read_producers(task..task + 1)),
        };
        ready.map(piece).collect()
    }

    /// The client has read one more task's output. Returns where that is stored, if it can be released.
    pub fn consume(&mut self) -> Option<(NodeId, AttemptId)> {
        self.consumed += 1;
        let (attempt, record) = self.committed(self.consumed - 1)?;
        (attempt.is_stored && !self.has_phases()).then_some((attempt.output_node, record.id))
    }

    /// Whether a shuffle node holds committed output that is still needed.
    pub fn depends_on(&self, node: NodeId) -> bool {
        let mut needed = (if self.has_phases() { 0 } else { self.consumed }..self.tasks.len())
            .filter_map(|task| self.committed(task));
        !self.released && needed.any(|(attempt, _)| attempt.is_stored && attempt.output_node == node)
    }

    /// The running attempts that write to a shuffle node, with their executors.
    pub fn writing_to(&self, node: NodeId) -> Vec<(NodeId, AttemptId)> {
        let attempts =
            self.tasks.iter().filter_map(|task| task.current.as_ref()).filter(|attempt| attempt.output_node == node);
        let records = attempts.map(|attempt| &self.record.attempts[attempt.record]);
        records.filter(|record| record.span.is_running()).map(|record| (record.executor, record.id)).collect()
    }

    /// Later phases read what earlier ones stored beside their rows.
    fn has_phases(&self) -> bool {
        self.stage.tasks.last().is_some_and(|task| task.phase > 0)
    }

    fn committed(&self, task: usize) -> Option<(&Attempt, &AttemptRecord)> {
        let attempt = self.tasks.get(task)?.current.as_ref()?;
        Some((attempt, &self.record.attempts[attempt.record]))
            .filter(|(_, record)| matches!(record.span.state, State::Finished | State::Split))
    }
}

fn add_each<T: Clone + Default>(totals: &mut Vec<T>, values: &[T], add: impl Fn(&mut T, &T)) {
    totals.resize(totals.len().max(values.len()), T::default());
    totals.iter_mut().zip(values).for_each(|(total, value)| add(total, value));
}
