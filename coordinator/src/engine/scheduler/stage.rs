//! One stage's tasks, from pending to committed. The committed ones are its manifest.

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::Instant;

use bytes::Bytes;
use collet_planner::{Exchange, Output, Stage};
use collet_proto::wire::{self, shuffle_input::Producer};
use collet_proto::{AttemptId, NodeId, QueryId, TaskId};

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

    pub fn launch(&mut self, now: Instant, index: u32, executor: NodeId, (output_node, output_address): (NodeId, String)) -> AttemptId {
        self.pending.remove(&index);
        let task = &mut self.tasks[index as usize];
        let id = AttemptId { task: TaskId { query: self.query, stage: self.stage.id, index }, number: task.attempts };
        task.attempts += 1;
        task.current = Some(Attempt { record: self.record.attempts.len(), output_node, output_address, inline: None, is_stored: false });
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
        record.counts = Counts { rows: of_rows(&output.rows), bytes: of_rows(&output.bytes), work: output.work.unwrap_or_default() };
        attempt.is_stored = output.inline.is_none() && output.rows.iter().any(|&rows| rows > 0);
        attempt.inline = output.inline;
        add_each(&mut self.bucket_rows, &output.rows, |total, rows| *total += rows);
        add_each(&mut self.bucket_bytes, &output.bytes, |total, bytes| *total += bytes);
        add_each(&mut self.ranges, &output.ranges, wire::ColumnRange::include);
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
            producer_bytes: (0..self.tasks.len()).map(|task| self.committed(task).map_or(0, |(_, r)| r.counts.bytes)).collect(),
            ranges: self.ranges.clone(),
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
        let producers = stored.map(|(attempt, record)| Producer { node: attempt.output_address.clone(), attempt: Some(record.id.into()) });
        wire::ShuffleInput { stage: self.stage.id.0, producers: producers.collect(), first_bucket: buckets.start, end_bucket: buckets.end, rows }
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

    /// The client has read one more task's output. Returns where that is stored, if it is.
    pub fn consume(&mut self) -> Option<(NodeId, AttemptId)> {
        self.consumed += 1;
        let (attempt, record) = self.committed(self.consumed - 1)?;
        attempt.is_stored.then_some((attempt.output_node, record.id))
    }

    /// Whether a shuffle node holds committed output that is still needed.
    pub fn depends_on(&self, node: NodeId) -> bool {
        let mut needed = (self.consumed..self.tasks.len()).filter_map(|task| self.committed(task));
        !self.released && needed.any(|(attempt, _)| attempt.is_stored && attempt.output_node == node)
    }

    /// The running attempts that write to a shuffle node, with their executors.
    pub fn writing_to(&self, node: NodeId) -> Vec<(NodeId, AttemptId)> {
        let attempts = self.tasks.iter().filter_map(|task| task.current.as_ref()).filter(|attempt| attempt.output_node == node);
        let records = attempts.map(|attempt| &self.record.attempts[attempt.record]);
        records.filter(|record| record.span.is_running()).map(|record| (record.executor, record.id)).collect()
    }

    fn committed(&self, task: usize) -> Option<(&Attempt, &AttemptRecord)> {
        let attempt = self.tasks.get(task)?.current.as_ref()?;
        Some((attempt, &self.record.attempts[attempt.record])).filter(|(_, record)| record.span.state == State::Finished)
    }
}

fn add_each<T: Clone + Default>(totals: &mut Vec<T>, values: &[T], add: impl Fn(&mut T, &T)) {
    totals.resize(totals.len().max(values.len()), T::default());
    totals.iter_mut().zip(values).for_each(|(total, value)| add(total, value));
}
