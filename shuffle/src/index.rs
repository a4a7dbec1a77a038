//! What a node holds: each attempt's blocks, the memory they take, and what was recently released.
//!
//! The index does no I/O. It hands removed outputs back, so that their files are deleted outside its lock.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use arrow::array::RecordBatch;
use collet_proto::wire::Piece;
use collet_proto::{AttemptId, Scope, StageId, TaskId};

use crate::disk::Segment;
use crate::{Fault, piece};

/// A late write trails its release by moments, so only recent releases need remembering.
pub(crate) const TOMBSTONES: usize = 16_384;

/// Data in memory.
#[derive(Clone)]
pub(crate) enum Block {
    /// Written from this process, and never encoded.
    Batch(RecordBatch),
    Piece(Piece),
}

impl Block {
    fn weight(&self) -> u64 {
        match self {
            Self::Batch(batch) => (batch.get_array_memory_size() + size_of::<Stored>()) as u64,
            Self::Piece(piece) => piece::weight(piece) as u64,
        }
    }
}

#[derive(Clone)]
pub(crate) enum Stored {
    Memory {
        block: Block,
        weight: u64,
    },
    /// A piece whose data lies at `extent` in the attempt's segment.
    Spilled {
        header: Piece,
        extent: Range<u64>,
    },
}

impl Stored {
    pub(crate) fn memory(block: Block) -> Self {
        Self::Memory { weight: block.weight(), block }
    }

    pub(crate) fn memory_bytes(&self) -> u64 {
        match self {
            Self::Memory { weight, .. } => *weight,
            Self::Spilled { .. } => 0,
        }
    }

    /// The rows of the block, if this is all of it or its last piece.
    pub(crate) fn ends_block(&self) -> Option<u64> {
        match self {
            Self::Memory { block: Block::Batch(batch), .. } => Some(batch.num_rows() as u64),
            Self::Memory { block: Block::Piece(piece), .. } | Self::Spilled { header: piece, .. } => {
                (piece.remaining == 0).then_some(piece.rows)
            }
        }
    }

    /// The memory that it takes once it is read.
    pub(crate) fn loaded_bytes(&self) -> u64 {
        match self {
            Self::Memory { weight, .. } => *weight,
            Self::Spilled { header, extent } => piece::weight(header) as u64 + extent.end - extent.start,
        }
    }
}

/// Sorts an attempt's blocks as they are read: by bucket, then in the order written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Position {
    pub(crate) bucket: u32,
    pub(crate) sequence: u64,
}

impl Position {
    pub(crate) fn start_of(bucket: u32) -> Self {
        Self { bucket, sequence: 0 }
    }
}

/// Identifies one write, so that a writer whose output was freed cannot touch a later write of the same attempt.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Ticket {
    pub(crate) attempt: AttemptId,
    serial: u64,
}

pub(crate) struct Output {
    pub(crate) buckets: u32,
    pub(crate) blocks: BTreeMap<Position, Stored>,
    pub(crate) segment: Arc<Segment>,
    memory_bytes: u64,
    /// `None` once the output is finished.
    writer: Option<Ticket>,
}

#[derive(Default)]
pub(crate) struct Index {
    outputs: BTreeMap<AttemptId, Output>,
    memory_bytes: u64,
    next_serial: u64,
    released_queries: Tombstones,
    /// Stages and attempts are kept apart, so that one large query cannot push out the record of other queries.
    released_parts: Tombstones,
}

impl Index {
    pub(crate) fn memory_bytes(&self) -> u64 {
        self.memory_bytes
    }

    pub(crate) fn begin(&mut self, attempt: AttemptId, buckets: u32, segment: Arc<Segment>) -> Result<Ticket, Fault> {
        let TaskId { query, stage, .. } = attempt.task;
        let scopes = [Scope::Query(query), Scope::Stage(query, stage), Scope::Attempt(attempt)];
        if scopes.into_iter().any(|scope| self.tombstones(scope).contains(scope)) {
            return Err(Fault::Released(attempt));
        }
        if self.outputs.contains_key(&attempt) {
            return Err(Fault::Invalid(format!("the output of {attempt} cannot be written twice")));
        }
        self.next_serial += 1;
        let ticket = Ticket { attempt, serial: self.next_serial };
        let output = Output { buckets, blocks: BTreeMap::new(), segment, memory_bytes: 0, writer: Some(ticket) };
        self.outputs.insert(attempt, output);
        Ok(ticket)
    }

    pub(crate) fn unfinished(&mut self, ticket: Ticket) -> Result<&mut Output, Fault> {
        let output = self.outputs.get_mut(&ticket.attempt);
        output.filter(|output| output.writer == Some(ticket)).ok_or(Fault::Released(ticket.attempt))
    }

    pub(crate) fn finished(&self, attempt: AttemptId) -> Result<&Output, Fault> {
        self.outputs.get(&attempt).filter(|output| output.writer.is_none()).ok_or(Fault::Missing(attempt))
    }

    pub(crate) fn insert(&mut self, ticket: Ticket, blocks: Vec<(Position, Stored)>) -> Result<(), Fault> {
        let bytes: u64 = blocks.iter().map(|(_, stored)| stored.memory_bytes()).sum();
        let output = self.unfinished(ticket)?;
        output.blocks.extend(blocks);
        output.memory_bytes += bytes;
        self.memory_bytes += bytes;
        Ok(())
    }

    pub(crate) fn finish(&mut self, ticket: Ticket) -> Result<(), Fault> {
        self.unfinished(ticket)?.writer = None;
        Ok(())
    }

    /// Removes the ticket's output, unless it was finished.
    #[must_use]
    pub(crate) fn abandon(&mut self, ticket: Ticket) -> Vec<Output> {
        self.remove(ticket.attempt..=ticket.attempt, |output| output.writer == Some(ticket))
    }

    #[must_use]
    pub(crate) fn release(&mut self, scope: Scope) -> Vec<Output> {
        self.tombstones(scope).insert(scope);
        self.remove(attempts(scope), |_| true)
    }

    #[must_use]
    pub(crate) fn clear(&mut self) -> Vec<Output> {
        self.memory_bytes = 0;
        std::mem::take(&mut self.outputs).into_values().collect()
    }

    fn remove(&mut self, attempts: RangeInclusive<AttemptId>, only: impl Fn(&Output) -> bool) -> Vec<Output> {
        let removed = self.outputs.extract_if(attempts, |_, output| only(output));
        let removed: Vec<_> = removed.map(|(_, output)| output).collect();
        self.memory_bytes -= removed.iter().map(|output| output.memory_bytes).sum::<u64>();
        removed
    }

    fn tombstones(&mut self, scope: Scope) -> &mut Tombstones {
        match scope {
            Scope::Query(_) => &mut self.released_queries,
            Scope::Stage(..) | Scope::Attempt(_) => &mut self.released_parts,
        }
    }
}

/// Ids sort by query and then by stage, so every scope is one range of them.
fn attempts(scope: Scope) -> RangeInclusive<AttemptId> {
    let bound = |query, stage, end| AttemptId { task: TaskId { query, stage, index: end }, number: end };
    match scope {
        Scope::Query(query) => bound(query, StageId(0), 0)..=bound(query, StageId(u32::MAX), u32::MAX),
        Scope::Stage(query, stage) => bound(query, stage, 0)..=bound(query, stage, u32::MAX),
        Scope::Attempt(attempt) => attempt..=attempt,
    }
}

/// The last [`TOMBSTONES`] scopes that were released.
#[derive(Default)]
struct Tombstones {
    scopes: HashSet<RangeInclusive<AttemptId>>,
    oldest_first: VecDeque<Scope>,
}

impl Tombstones {
    fn contains(&self, scope: Scope) -> bool {
        self.scopes.contains(&attempts(scope))
    }

    fn insert(&mut self, scope: Scope) {
        if !self.scopes.insert(attempts(scope)) {
            return;
        }
        if self.oldest_first.len() == TOMBSTONES
            && let Some(oldest) = self.oldest_first.pop_front()
        {
            self.scopes.remove(&attempts(oldest));
        }
        self.oldest_first.push_back(scope);
    }
}
