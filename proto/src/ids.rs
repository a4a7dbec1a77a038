//! Typed ids, and their conversions to and from the wire.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::wire;

/// Random, so that what a dead coordinator left on a worker is never taken for a new query's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct QueryId(pub u64);

/// Numbers a stage within its query.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct StageId(pub u32);

/// A unit of work. It keeps its id however many times it runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TaskId {
    pub query: QueryId,
    pub stage: StageId,
    pub index: u32,
}

/// One run of a task. Output is filed under this id, so a repeat cannot overwrite what a reader is fetching.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct AttemptId {
    pub task: TaskId,
    pub number: u32,
}

/// One membership of a worker. A worker that rejoins gets a new id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct NodeId(pub u32);

/// The attempts that a release applies to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Query(QueryId),
    Stage(QueryId, StageId),
    Attempt(AttemptId),
}

impl QueryId {
    pub fn random() -> Self {
        let (high, low) = uuid::Uuid::new_v4().as_u64_pair();
        Self(high ^ low)
    }
}

impl Scope {
    pub fn covers(self, attempt: AttemptId) -> bool {
        match self {
            Self::Query(query) => attempt.task.query == query,
            Self::Stage(query, stage) => (attempt.task.query, attempt.task.stage) == (query, stage),
            Self::Attempt(only) => attempt == only,
        }
    }
}

impl fmt::Display for QueryId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl fmt::Display for StageId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "stage {}", self.0)
    }
}

impl fmt::Display for AttemptId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "s{}.t{}#{}", self.task.stage.0, self.task.index, self.number)
    }
}

impl From<AttemptId> for wire::Attempt {
    fn from(AttemptId { task, number }: AttemptId) -> Self {
        Self { query: task.query.0, stage: task.stage.0, task: task.index, number }
    }
}

impl From<wire::Attempt> for AttemptId {
    fn from(wire::Attempt { query, stage, task, number }: wire::Attempt) -> Self {
        Self { task: TaskId { query: QueryId(query), stage: StageId(stage), index: task }, number }
    }
}

impl From<Scope> for wire::Release {
    fn from(scope: Scope) -> Self {
        use wire::release::{Scope as Wire, Stage};
        let scope = match scope {
            Scope::Query(query) => Wire::Query(query.0),
            Scope::Stage(query, stage) => Wire::Stage(Stage { query: query.0, stage: stage.0 }),
            Scope::Attempt(attempt) => Wire::Attempt(attempt.into()),
        };
        Self { scope: Some(scope) }
    }
}

impl From<wire::release::Scope> for Scope {
    fn from(scope: wire::release::Scope) -> Self {
        use wire::release::{Scope as Wire, Stage};
        match scope {
            Wire::Query(query) => Self::Query(QueryId(query)),
            Wire::Stage(Stage { query, stage }) => Self::Stage(QueryId(query), StageId(stage)),
            Wire::Attempt(attempt) => Self::Attempt(attempt.into()),
        }
    }
}
