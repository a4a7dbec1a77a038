//! Why an attempt failed, in the terms that the scheduler needs to decide what happens next.

use crate::StageId;
use crate::wire::{Failure, failure::Kind};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TaskError {
    /// The SQL or the data is at fault, or a shuffle node's disk is full, so a repeat would fail in the same way.
    #[error("{0}")]
    Query(String),
    #[error("out of memory: {0}. Give the executors more --memory")]
    OutOfMemory(String),
    /// Another try, or another executor, may do better.
    #[error("{0}")]
    Passing(String),
    /// A shuffle node could not take or return data.
    #[error("{message}")]
    Shuffle { node: String, fault: NodeFault, message: String },
    #[error("cancelled")]
    Cancelled,
    #[error("internal error: {0}")]
    Bug(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeFault {
    /// It lacks some of this stage's output.
    Missing(StageId),
    /// It returned damaged data, or could not read its disk.
    Corrupt,
    /// Either the node or its caller is cut off.
    Unreachable,
}

impl From<TaskError> for Failure {
    fn from(error: TaskError) -> Self {
        let failure = |kind: Kind, message| Self { kind: kind.into(), message, ..Self::default() };
        match error {
            TaskError::Query(message) => failure(Kind::Query, message),
            TaskError::OutOfMemory(message) => failure(Kind::OutOfMemory, message),
            TaskError::Passing(message) => failure(Kind::Passing, message),
            TaskError::Shuffle { node, fault, message } => match fault {
                NodeFault::Missing(StageId(stage)) => Self { node, stage, ..failure(Kind::Missing, message) },
                NodeFault::Corrupt => Self { node, ..failure(Kind::Corrupt, message) },
                NodeFault::Unreachable => Self { node, ..failure(Kind::Unreachable, message) },
            },
            TaskError::Cancelled => failure(Kind::Cancelled, String::new()),
            TaskError::Bug(message) => failure(Kind::Bug, message),
        }
    }
}

impl From<Failure> for TaskError {
    fn from(failure: Failure) -> Self {
        let (kind, Failure { message, node, stage, .. }) = (failure.kind(), failure);
        match kind {
            Kind::Query => Self::Query(message),
            Kind::OutOfMemory => Self::OutOfMemory(message),
            Kind::Passing => Self::Passing(message),
            Kind::Missing => Self::Shuffle { node, fault: NodeFault::Missing(StageId(stage)), message },
            Kind::Corrupt => Self::Shuffle { node, fault: NodeFault::Corrupt, message },
            Kind::Unreachable => Self::Shuffle { node, fault: NodeFault::Unreachable, message },
            Kind::Cancelled => Self::Cancelled,
            Kind::Bug => Self::Bug(message),
        }
    }
}
