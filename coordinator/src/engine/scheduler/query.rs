//! One running query: its stages, and where its planning has got to.

use std::collections::BTreeMap;
use std::time::Instant;

use collet_planner::{Exchange, Input, Output};
use collet_proto::wire::{self, input::Source};
use collet_proto::{AttemptId, NodeId, StageId, TaskError};

use super::sharing::Terms;
use super::stage::{Piece, StageRun};
use crate::engine::records::{QueryRecord, State};

/// How a stage ended.
#[derive(Debug)]
pub struct Sealed {
    pub stage: StageId,
    /// Its measurements, or how it ran out of memory.
    pub output: Result<Output, TaskError>,
    /// Its rows, if they are for the planner.
    pub pieces: Vec<Piece>,
}

pub struct Query {
    /// Its stages are filled in only when a copy is made.
    pub record: QueryRecord,
    pub stages: BTreeMap<StageId, StageRun>,
    /// Stages that the planner has not been told of.
    pub sealed: Vec<Sealed>,
    /// How many times the planner has been asked, and whether its answer is still to come.
    pub epoch: u32,
    pub planning: bool,
    pub running_tasks: usize,
    /// When this query's next turn is due, on a clock that counts launches.
    pub next_turn: u64,
    pub terms: Terms,
    pub lacking_workers_since: Option<Instant>,
}

impl Query {
    pub fn new(record: QueryRecord, terms: Terms) -> Self {
        let (stages, sealed) = (BTreeMap::new(), Vec::new());
        Self {
            record,
            stages,
            sealed,
            epoch: 0,
            planning: false,
            running_tasks: 0,
            next_turn: 0,
            terms,
            lacking_workers_since: None,
        }
    }

    pub fn is_queued(&self) -> bool {
        self.epoch == 0
    }

    pub fn wants_planning(&self) -> bool {
        !self.planning && (self.is_queued() || !self.sealed.is_empty())
    }

    /// Whether it has been admitted, and is not just waiting for its client to read.
    pub fn is_active(&self, window: usize) -> bool {
        self.planning || !self.sealed.is_empty() || self.running_tasks > 0 || self.next_task(window).is_some()
    }

    pub fn has_room(&self) -> bool {
        self.terms.max_slots.is_none_or(|most| self.running_tasks < most.get() as usize)
    }

    /// Whether a shuffle node holds, or is being given, output that this query needs.
    pub fn uses(&self, node: NodeId) -> bool {
        self.stages.values().any(|run| run.depends_on(node) || !run.writing_to(node).is_empty())
    }

    pub fn next_task(&self, window: usize) -> Option<(StageId, u32)> {
        self.stages.iter().find_map(|(&id, stage)| Some((id, stage.next_task(window)?)))
    }

    /// The stage whose rows go to the client. An earlier one may have run out of memory.
    pub fn result(&mut self) -> Option<&mut StageRun> {
        self.stages.values_mut().rfind(|run| run.stage.exchange == Exchange::Result && !run.released)
    }

    pub fn pending_tasks(&self) -> usize {
        self.stages.values().map(StageRun::pending).sum()
    }

    /// What an executor needs to run an attempt. Its inputs name committed attempts only.
    pub fn message(&self, attempt: AttemptId, output_node: String) -> wire::Task {
        let run = &self.stages[&attempt.task.stage];
        let task = &run.stage.tasks[attempt.task.index as usize];
        let input = |(leaf, input): &(u32, Input)| {
            let source = match input {
                Input::Splits(splits) => Source::Splits(splits.clone()),
                Input::Buckets(stage, buckets, blocks) => Source::Shuffle(wire::ShuffleInput {
                    blocks: *blocks,
                    ..self.stages[stage].read_buckets(buckets.clone())
                }),
                Input::Producers(stage, tasks) => Source::Shuffle(self.stages[stage].read_producers(tasks.clone())),
            };
            let rows = task.rows.filter(|(striped, _)| striped == leaf).map(|(_, stripe)| stripe);
            wire::Input { leaf: *leaf, source: Some(source), rows }
        };
        let finish = task.finish.map(|finish| wire::Finish {
            join: finish.join,
            part: finish.part,
            parts: finish.parts,
            matches: Some(run.read_buckets(finish.bucket..finish.bucket + 1)),
        });
        wire::Task {
            attempt: Some(attempt.into()),
            program: run.stage.program.clone(),
            inputs: task.inputs.iter().map(input).collect(),
            branches: task.branches.clone(),
            finish,
            output_node,
            most_pairs: run.most_pairs(attempt.task.index),
        }
    }

    pub fn record(&self) -> QueryRecord {
        let stages = self.stages.values().map(|stage| stage.record.clone()).collect();
        let mut record = QueryRecord { stages, ..self.record.clone() };
        if self.is_queued() && record.span.is_running() {
            record.span.state = State::Queued;
        }
        record
    }
}
