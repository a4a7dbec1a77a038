//! Why an attempt failed, in the terms that the scheduler needs to decide what happens next.

use crate::wire::{Failure, failure::Kind};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TaskError {
    /// The SQL or the data is at fault, so a repeat would fail in the same way.
    #[error("{0}")]
    Query(String),
    #[error("out of memory: {0}. Give the executors more --memory")]
    OutOfMemory(String),
    /// A shuffle node could not take or return data.
    #[error("{0}")]
    Shuffle(String),
    #[error("cancelled")]
    Cancelled,
    #[error("internal error: {0}")]
    Bug(String),
}

impl From<TaskError> for Failure {
    fn from(error: TaskError) -> Self {
        let (kind, message) = match error {
            TaskError::Query(message) => (Kind::Query, message),
            TaskError::OutOfMemory(message) => (Kind::OutOfMemory, message),
            TaskError::Shuffle(message) => (Kind::Shuffle, message),
            TaskError::Cancelled => (Kind::Cancelled, String::new()),
            TaskError::Bug(message) => (Kind::Bug, message),
        };
        Self { kind: kind.into(), message }
    }
}

impl From<Failure> for TaskError {
    fn from(failure: Failure) -> Self {
        match failure.kind() {
            Kind::Query => Self::Query(failure.message),
            Kind::OutOfMemory => Self::OutOfMemory(failure.message),
            Kind::Shuffle => Self::Shuffle(failure.message),
            Kind::Cancelled => Self::Cancelled,
            Kind::Bug => Self::Bug(failure.message),
        }
    }
}
