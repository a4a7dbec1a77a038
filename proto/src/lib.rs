//! The ids and messages that Collet's roles share, and the link that carries them.
//!
//! This crate knows neither Arrow nor SQL. Plans and rows cross it as opaque bytes.

mod error;
mod ids;
pub mod link;

pub use error::TaskError;
pub use ids::{AttemptId, NodeId, QueryId, Scope, StageId, TaskId};

/// The generated gRPC messages and services.
#[allow(clippy::large_enum_variant)]
pub mod wire {
    tonic::include_proto!("collet");
}

impl wire::ColumnRange {
    /// Widens this range to cover `other` too.
    pub fn include(&mut self, other: &Self) {
        self.min = self.min.into_iter().chain(other.min).min();
        self.max = self.max.into_iter().chain(other.max).max();
    }
}
