//! What can go wrong in the shuffle tier, and how a node's faults cross gRPC without losing their kind.

use std::error::Error;

use arrow::error::ArrowError;
use collet_proto::{AttemptId, NodeFault, TaskError, link, wire};
use prost::Message;
use tonic::{Code, Status};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ShuffleError {
    #[error("shuffle node {node}: {fault}")]
    Node { node: String, fault: Fault },
    #[error("the shuffle output of stage {stage} should hold {expected} rows, but {found} arrived")]
    RowCount { stage: u32, expected: u64, found: u64 },
    /// The batches themselves are at fault, so another node would do no better.
    #[error("cannot shuffle a batch: {0}")]
    Batch(String),
    /// The task itself is malformed.
    #[error("{0}")]
    Request(String),
    #[error("cannot run a shuffle node: {0}")]
    Start(String),
}

/// Why one node could not take or return data.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    #[error("the output of {0} is missing")]
    Missing(AttemptId),
    #[error("the output of {0} is corrupt")]
    Corrupt(AttemptId),
    #[error("the output of {0} was released before it was finished")]
    Released(AttemptId),
    /// The spill disk is full, or cannot be written for another reason.
    #[error("{0}")]
    DiskFull(String),
    #[error("{0}")]
    Unreadable(String),
    /// The request itself is wrong.
    #[error("{0}")]
    Invalid(String),
    #[error("unreachable: {0}")]
    Unreachable(String),
}

impl Fault {
    pub(crate) fn at(self, node: &str) -> ShuffleError {
        ShuffleError::Node { node: node.to_owned(), fault: self }
    }
}

impl From<ArrowError> for ShuffleError {
    fn from(error: ArrowError) -> Self {
        Self::Batch(error.to_string())
    }
}

impl From<ShuffleError> for TaskError {
    fn from(error: ShuffleError) -> Self {
        let message = error.to_string();
        match error {
            ShuffleError::Node { node, fault } => {
                let fault = match fault {
                    Fault::Missing(attempt) => NodeFault::Missing(attempt.task.stage),
                    Fault::Corrupt(_) | Fault::Unreadable(_) => NodeFault::Corrupt,
                    Fault::Unreachable(_) => NodeFault::Unreachable,
                    Fault::DiskFull(_) => return Self::Query(message),
                    Fault::Released(_) => return Self::Passing(message),
                    Fault::Invalid(_) => return Self::Bug(message),
                };
                Self::Shuffle { node, fault, message }
            }
            ShuffleError::RowCount { .. } => Self::Passing(message),
            ShuffleError::Batch(_) => Self::Query(message),
            ShuffleError::Request(_) | ShuffleError::Start(_) => Self::Bug(message),
        }
    }
}

impl From<Fault> for Status {
    fn from(fault: Fault) -> Self {
        let about = |code, attempt: AttemptId| {
            Status::with_details(code, fault.to_string(), wire::Attempt::from(attempt).encode_to_vec().into())
        };
        match &fault {
            Fault::Missing(attempt) => about(Code::NotFound, *attempt),
            Fault::Corrupt(attempt) => about(Code::DataLoss, *attempt),
            Fault::Released(attempt) => about(Code::Aborted, *attempt),
            Fault::Unreadable(message) => Status::data_loss(message),
            Fault::DiskFull(message) => Status::failed_precondition(message),
            Fault::Invalid(message) => Status::invalid_argument(message),
            Fault::Unreachable(message) => Status::unavailable(message),
        }
    }
}

impl From<Status> for Fault {
    fn from(status: Status) -> Self {
        // gRPC itself never produces the codes named here, so they can only be a node's own.
        match (status.code(), wire::Attempt::decode(status.details())) {
            (Code::NotFound, Ok(attempt)) => Self::Missing(attempt.into()),
            (Code::DataLoss, _) if status.details().is_empty() => Self::Unreadable(status.message().to_owned()),
            (Code::DataLoss, Ok(attempt)) => Self::Corrupt(attempt.into()),
            (Code::Aborted, Ok(attempt)) => Self::Released(attempt.into()),
            (Code::FailedPrecondition, _) => Self::DiskFull(status.message().to_owned()),
            (Code::InvalidArgument, _) => Self::Invalid(status.message().to_owned()),
            _ => Self::Unreachable(status.source().map_or_else(|| status.message().to_owned(), link::root_cause)),
        }
    }
}
