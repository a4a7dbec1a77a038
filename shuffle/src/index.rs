//! What a node holds: each attempt's blocks, the memory they take, and what was recently released.
//!
//! The index does no I/O. It hands removed outputs back, so that they are freed outside its lock.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::ops::{Bound, Range, RangeBounds, RangeInclusive};
use std::sync::Arc;

use arrow::array::RecordBatch;
use bytes::Bytes;
use collet_proto::wire::Piece;
use collet_proto::{AttemptId, QueryId, Scope, StageId, TaskId};

use crate::budget::Budget;
use crate::disk::Segment;
use crate::{Fault, piece};

/// A late write trails its release by moments, so only recent releases need remembering. One that is later
/// still shows in a heartbeat, and goes with its query's next release.
pub(crate) const TOMBSTONES: usize = 1_024;

/// Data in memory.
#[derive(Clone)]
pub(crate) enum Block {
    /// Written from this process, and never encoded.
    Batch(RecordBatch),
    Piece(Piece),
}

impl Block {
    /// The rows of the block, if this is all of it or its last piece.
    pub(crate) fn ends_block(&self) -> Option<u64> {
        match self {
            Self::Batch(batch) => Some(batch.num_rows() as u64),
            Self::Piece(piece) => (piece.remaining == 0).then_some(piece.rows),
        }
    }

    fn weight(&self) -> u64 {
        match self {
            Self::Batch(batch) => (batch.get_array_memory_size() + size_of::<(Position, Stored, Self)>()) as u64,
            Self::Piece(piece) => piece::weight(piece) as u64,
        }
    }
}

/// Kept small, because it is all that a spilled piece leaves in memory, and no budget can refuse it.
#[derive(Clone)]
pub(crate) enum Stored {
    Memory { block: Box<Block>, weight: u64 },
    Spilled(Spilled),
}

/// The header of a piece whose data lies in the attempt's segment.
#[derive(Clone, Copy)]
pub(crate) struct Spilled {
    offset: u64,
    len: u32,
    types: u32,
    checksum: u32,
    remaining: u64,
    rows: u64,
}

impl Spilled {
    pub(crate) fn new(piece: &Piece, offset: u64) -> Self {
        let &Piece { types, checksum, remaining, rows, .. } = piece;
        Self { offset, len: piece.data.len() as u32, types, checksum, remaining, rows }
    }

    pub(crate) fn extent(&self) -> Range<u64> {
        self.offset..self.offset + u64::from(self.len)
    }

    /// Takes the piece's data from the front of `data`.
    pub(crate) fn restore(&self, bucket: u32, data: &mut Bytes) -> Piece {
        let &Self { types, checksum, remaining, rows, .. } = self;
        Piece { bucket, types, remaining, data: data.split_to(self.len as usize), checksum, producer: 0, rows }
    }
}

impl Stored {
    pub(crate) fn memory(block: Block) -> Self {
        Self::Memory { weight: block.weight(), block: Box::new(block) }
    }

    fn memory_bytes(&self) -> u64 {
        match self {
            Self::Memory { weight, .. } => *weight,
            Self::Spilled(_) => 0,
        }
    }

    /// The rows of the block, if this is all of it or its last piece.
    pub(crate) fn ends_block(&self) -> Option<u64> {
        match self {
            Self::Memory { block, .. } => block.ends_block(),
            Self::Spilled(piece) => (piece.remaining == 0).then_some(piece.rows),
        }
    }

    /// The memory that it takes once it is read.
    pub(crate) fn loaded_bytes(&self) -> u64 {
        match self {
            Self::Memory { weight, .. } => *weight,
            Self::Spilled(piece) => u64::from(piece.len) + piece::OVERHEAD_BYTES as u64,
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
    /// Sorted once the output is finished.
    blocks: Vec<(Position, Stored)>,
    pub(crate) segment: Arc<Segment>,
    memory_bytes: u64,
    /// `None` once the output is finished.
    writer: Option<Ticket>,
}

impl Output {
    /// The blocks from `start` up to the bucket `end`.
    pub(crate) fn between(&self, start: Position, end: u32) -> &[(Position, Stored)] {
        let before = |bound| self.blocks.partition_point(|(position, _)| *position < bound);
        &self.blocks[before(start)..before(Position::start_of(end))]
    }
}

pub(crate) struct Index {
    outputs: BTreeMap<AttemptId, Output>,
    pub(crate) budget: Budget,
    next_serial: u64,
    released_queries: Tombstones,
    /// Attempts are kept apart, so that one large query cannot push out the record of other queries.
    released_attempts: Tombstones,
}

impl Index {
    pub(crate) fn new(memory_bytes: u64) -> Self {
        Self {
            outputs: BTreeMap::new(),
            budget: Budget::new(memory_bytes),
            next_serial: 0,
            released_queries: Tombstones::default(),
            released_attempts: Tombstones::default(),
        }
    }

    /// The queries that have an output here, even an empty or unfinished one.
    pub(crate) fn queries(&self) -> impl Iterator<Item = QueryId> {
        let first = self.outputs.keys().next().map(|attempt| attempt.task.query);
        std::iter::successors(first, |&query| {
            let later = (Bound::Excluded(*attempts(Scope::Query(query)).end()), Bound::Unbounded);
            self.outputs.range(later).next().map(|(attempt, _)| attempt.task.query)
        })
    }

    pub(crate) fn begin(&mut self, attempt: AttemptId, buckets: u32, segment: Arc<Segment>) -> Result<Ticket, Fault> {
        if self.released_queries.contains(Scope::Query(attempt.task.query))
            || self.released_attempts.contains(Scope::Attempt(attempt))
        {
            return Err(Fault::Released(attempt));
        }
        if self.outputs.contains_key(&attempt) {
            return Err(Fault::Invalid(format!("the output of {attempt} cannot be written twice")));
        }
        self.next_serial += 1;
        let ticket = Ticket { attempt, serial: self.next_serial };
        let output = Output { buckets, blocks: Vec::new(), segment, memory_bytes: 0, writer: Some(ticket) };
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

    /// Adds all of the blocks, or none if the query may not have the memory for them, and says which.
    pub(crate) fn keep(&mut self, ticket: Ticket, blocks: Vec<(Position, Stored)>) -> Result<bool, Fault> {
        let bytes: u64 = blocks.iter().map(|(_, stored)| stored.memory_bytes()).sum();
        self.unfinished(ticket)?;
        let admitted = self.budget.take(ticket.attempt.task.query, bytes);
        if admitted {
            let output = self.unfinished(ticket)?;
            output.blocks.extend(blocks);
            output.memory_bytes += bytes;
        }
        Ok(admitted)
    }

    pub(crate) fn note_spilled(&mut self, ticket: Ticket, pieces: Vec<(Position, Spilled)>) -> Result<(), Fault> {
        let blocks = pieces.into_iter().map(|(position, piece)| (position, Stored::Spilled(piece)));
        self.unfinished(ticket).map(|output| output.blocks.extend(blocks))
    }

    pub(crate) fn finish(&mut self, ticket: Ticket) -> Result<(), Fault> {
        let output = self.unfinished(ticket)?;
        output.blocks.sort_by_key(|(position, _)| *position);
        output.blocks.shrink_to_fit();
        output.writer = None;
        Ok(())
    }

    /// Removes the ticket's output, unless it was finished.
    #[must_use]
    pub(crate) fn abandon(&mut self, ticket: Ticket) -> Vec<Output> {
        self.remove(ticket.attempt..=ticket.attempt, |output| output.writer == Some(ticket))
    }

    #[must_use]
    pub(crate) fn release(&mut self, scope: Scope) -> Vec<Output> {
        match scope {
            Scope::Query(_) => self.released_queries.insert(scope),
            Scope::Attempt(_) => self.released_attempts.insert(scope),
            // A stage may be computed again.
            Scope::Stage(..) => {}
        }
        self.remove(attempts(scope), |_| true)
    }

    #[must_use]
    pub(crate) fn clear(&mut self) -> Vec<Output> {
        self.remove(.., |_| true)
    }

    fn remove(&mut self, attempts: impl RangeBounds<AttemptId>, only: impl Fn(&Output) -> bool) -> Vec<Output> {
        let removed = self.outputs.extract_if(attempts, |_, output| only(output));
        let refund = |(attempt, output): (AttemptId, Output)| {
            self.budget.give_back(attempt.task.query, output.memory_bytes);
            output
        };
        removed.map(refund).collect()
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
