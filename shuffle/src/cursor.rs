//! A node's side of one read: walks the wanted buckets of each producer, about a message's worth at a time.
//!
//! Between steps a cursor holds only a position. A stalled reader therefore pins no released output, and finds
//! it missing if it goes on.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use collet_proto::AttemptId;
use collet_proto::wire::{Piece, Stripe};
use futures::future::{self, FutureExt};
use futures::stream::{self, BoxStream, StreamExt};

use crate::disk::{Segment, read_extent};
use crate::index::{Block, Position, Spilled, Stored};
use crate::piece::{self, CHUNK_BYTES};
use crate::{Fault, Store};

/// One step loads from disk while the reader works on the one before.
const STEPS_IN_FLIGHT: usize = 2;

/// Blocks in reading order, each with its producer's position in the request.
pub(crate) type Step = Vec<(u32, Block)>;

/// Fails at once, before any data moves, if a producer's output is missing or lacks the buckets.
pub(crate) fn read(
    store: Arc<Store>,
    producers: Vec<AttemptId>,
    buckets: Range<u32>,
    stripe: Option<Stripe>,
) -> Result<BoxStream<'static, Result<Step, Fault>>, Fault> {
    for &attempt in &producers {
        let count = store.index.lock().finished(attempt)?.buckets;
        if buckets.start > buckets.end || buckets.end > count {
            return Err(Fault::Invalid(format!("cannot read buckets {buckets:?} of {attempt}, which has {count}")));
        }
    }
    let disk = store.disk.clone();
    let cursor = Cursor {
        store,
        producers,
        producer: 0,
        next: Position::start_of(buckets.start),
        buckets,
        stripe,
        block_number: None,
    };
    // Each step starts at once, since one that waited to be polled would keep its segments from being deleted.
    let steps = stream::iter(cursor).map(move |runs| match runs {
        Ok(runs) if runs.iter().any(Run::is_spilled) => disk.run(|| load(runs)).left_future(),
        runs => future::ready(runs.and_then(load)).right_future(),
    });
    Ok(steps.buffered(STEPS_IN_FLIGHT).boxed())
}

struct Cursor {
    store: Arc<Store>,
    producers: Vec<AttemptId>,
    buckets: Range<u32>,
    producer: u32,
    next: Position,
    stripe: Option<Stripe>,
    /// The next block's number for the stripe, once its producer has been started.
    block_number: Option<u64>,
}

impl Iterator for Cursor {
    type Item = Result<Vec<Run>, Fault>;

    fn next(&mut self) -> Option<Self::Item> {
        ((self.producer as usize) < self.producers.len()).then(|| self.step())
    }
}

impl Cursor {
    fn step(&mut self) -> Result<Vec<Run>, Fault> {
        let mut runs = Vec::new();
        let mut bytes = 0;
        while let Some(&attempt) = self.producers.get(self.producer as usize) {
            let index = self.store.index.lock();
            let output = index.finished(attempt)?;
            let mut run = Run { producer: self.producer, attempt, segment: output.segment.clone(), blocks: Vec::new() };
            let blocks = output.between(self.next, self.buckets.end);
            let block_number = self.block_number.get_or_insert_with(|| first_block_number(attempt, blocks));
            for &(position, ref stored) in blocks {
                if bytes >= CHUNK_BYTES as u64 {
                    self.next = position;
                    runs.push(run);
                    return Ok(runs);
                }
                if self.stripe.is_none_or(|stripe| stripe.holds(*block_number)) {
                    bytes += stored.loaded_bytes();
                    run.blocks.push((position.bucket, stored.clone()));
                } else if let Some(rows) = stored.ends_block() {
                    run.blocks.push((position.bucket, Stored::memory(Block::Piece(piece::stand_in(rows)))));
                }
                *block_number += u64::from(stored.ends_block().is_some());
            }
            runs.push(run);
            self.producer += 1;
            self.block_number = None;
            self.next = Position::start_of(self.buckets.start);
        }
        Ok(runs)
    }
}

/// Depends only on the task and its blocks, so a replica or an equal repeat gives each stripe the same blocks.
/// Tasks with as many blocks as each other get consecutive numbers, which spreads them evenly.
fn first_block_number(attempt: AttemptId, blocks: &[(Position, Stored)]) -> u64 {
    u64::from(attempt.task.index) * blocks.iter().filter_map(|(_, stored)| stored.ends_block()).count() as u64
}

/// Consecutive blocks of one producer.
struct Run {
    producer: u32,
    attempt: AttemptId,
    segment: Arc<Segment>,
    /// Each with its bucket.
    blocks: Vec<(u32, Stored)>,
}

fn load(runs: Vec<Run>) -> Result<Step, Fault> {
    let mut step = Vec::new();
    for run in runs {
        let mut spilled = run.read_spilled().map_err(|error| run.fault(&error))?.into_iter();
        let blocks = run.blocks.into_iter().filter_map(|(_, stored)| match stored {
            Stored::Memory { block, .. } => Some(*block),
            Stored::Spilled(_) => spilled.next().map(Block::Piece),
        });
        step.extend(blocks.map(|block| (run.producer, block)));
    }
    Ok(step)
}

impl Run {
    fn spilled(&self) -> impl Iterator<Item = (u32, &Spilled)> {
        self.blocks.iter().filter_map(|(bucket, stored)| match stored {
            Stored::Memory { .. } => None,
            Stored::Spilled(piece) => Some((*bucket, piece)),
        })
    }

    fn is_spilled(&self) -> bool {
        self.spilled().next().is_some()
    }

    /// One piece for each spilled block, in order.
    fn read_spilled(&self) -> io::Result<Vec<Piece>> {
        let spilled: Vec<_> = self.spilled().collect();
        if spilled.is_empty() {
            return Ok(Vec::new());
        }
        let file = self.segment.open()?;
        let mut pieces = Vec::with_capacity(spilled.len());
        for adjacent in spilled.chunk_by(|(_, before), (_, after)| before.extent().end == after.extent().start) {
            let extent = adjacent[0].1.extent().start..adjacent[adjacent.len() - 1].1.extent().end;
            let mut data = read_extent(&file, extent)?;
            pieces.extend(adjacent.iter().map(|(bucket, piece)| piece.restore(*bucket, &mut data)));
        }
        Ok(pieces)
    }

    fn fault(&self, error: &io::Error) -> Fault {
        match error.kind() {
            io::ErrorKind::NotFound => Fault::Missing(self.attempt),
            io::ErrorKind::UnexpectedEof => Fault::Corrupt(self.attempt),
            _ => Fault::Unreadable(format!("cannot read the spilled output of {}: {error}", self.attempt)),
        }
    }
}
