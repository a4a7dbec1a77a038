//! What the scheduler remembers about queries, for the `system` tables and `EXPLAIN ANALYZE`.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use collet_planner::{Exchange, Stage};
use collet_proto::{AttemptId, NodeId, QueryId, StageId, wire};

/// History forgets its oldest queries beyond either of these.
const HISTORY_QUERIES: usize = 1000;
const HISTORY_BYTES: usize = 32 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum State {
    /// Of a query: it waits for its turn, or for workers.
    Queued,
    Running,
    Finished,
    Failed,
    Cancelled,
    /// Of an attempt: it was too large, and new tasks took its place.
    Split,
}

/// When something began and, unless it is running, how and when it ended.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub state: State,
    started: Instant,
    ended: Option<Instant>,
}

impl Span {
    pub fn start(now: Instant) -> Self {
        Self { state: State::Running, started: now, ended: None }
    }

    /// The first ending stands.
    pub fn end(&mut self, now: Instant, state: State) {
        if self.is_running() {
            (self.state, self.ended) = (state, Some(now));
        }
    }

    pub fn is_running(&self) -> bool {
        self.state == State::Running
    }

    pub fn elapsed(&self, now: Instant) -> Duration {
        self.ended.unwrap_or(now).saturating_duration_since(self.started)
    }
}

#[derive(Clone, Debug)]
pub struct QueryRecord {
    pub id: QueryId,
    pub sql: String,
    pub started_at: SystemTime,
    pub span: Span,
    pub error: Option<String>,
    pub stages: Vec<StageRecord>,
}

#[derive(Clone, Debug)]
pub struct StageRecord {
    pub id: StageId,
    pub exchange: Exchange,
    pub summary: String,
    pub description: String,
    pub tasks: usize,
    pub estimated_rows: u64,
    pub span: Span,
    pub attempts: Vec<AttemptRecord>,
}

#[derive(Clone, Debug)]
pub struct AttemptRecord {
    pub id: AttemptId,
    pub executor: NodeId,
    pub span: Span,
    /// Rows and bytes are zero unless the attempt was committed.
    pub counts: Counts,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub rows: u64,
    pub bytes: u64,
    pub work: wire::Work,
}

impl QueryRecord {
    pub fn rows(&self) -> u64 {
        self.stages.iter().filter(|stage| stage.exchange == Exchange::Result).map(|stage| stage.counts().rows).sum()
    }

    fn bytes(&self) -> usize {
        let stage = |stage: &StageRecord| stage.description.len() + size_of_val(stage.attempts.as_slice());
        self.sql.len() + self.stages.iter().map(stage).sum::<usize>()
    }
}

impl StageRecord {
    pub fn new(stage: &Stage, now: Instant) -> Self {
        Self {
            id: stage.id,
            exchange: stage.exchange,
            summary: stage.summary.clone(),
            description: stage.description.clone(),
            tasks: stage.tasks.len(),
            estimated_rows: stage.estimated_rows,
            span: Span::start(now),
            attempts: Vec::new(),
        }
    }

    pub fn counts(&self) -> Counts {
        let mut total = Counts::default();
        for AttemptRecord { counts, .. } in &self.attempts {
            total.rows += counts.rows;
            total.bytes += counts.bytes;
            total.work.input_rows += counts.work.input_rows;
            total.work.cpu_nanos += counts.work.cpu_nanos;
            total.work.spill_bytes += counts.work.spill_bytes;
            total.work.tables_built += counts.work.tables_built;
        }
        total
    }
}

/// The most recent queries that have ended.
#[derive(Default)]
pub struct History {
    records: VecDeque<Arc<QueryRecord>>,
    bytes: usize,
}

impl History {
    pub fn push(&mut self, record: Arc<QueryRecord>) {
        self.bytes += record.bytes();
        self.records.push_back(record);
        while self.records.len() > HISTORY_QUERIES || self.bytes > HISTORY_BYTES {
            self.bytes -= self.records.pop_front().map_or(0, |oldest| oldest.bytes());
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<QueryRecord>> {
        self.records.iter()
    }
}
