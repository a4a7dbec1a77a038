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
use crate::index::{Block, Position, Stored};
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
        blocks_passed: 0,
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
    blocks_passed: u64,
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
            for (&position, stored) in output.blocks.range(self.next..Position::start_of(self.buckets.end)) {
                if bytes >= CHUNK_BYTES as u64 {
                    self.next = position;
                    runs.push(run);
                    return Ok(runs);
                }
                if self.stripe.is_none_or(|stripe| stripe.holds(self.blocks_passed)) {
                    bytes += stored.loaded_bytes();
                    run.blocks.push(stored.clone());
                } else if let Some(rows) = stored.ends_block() {
                    run.blocks.push(Stored::memory(Block::Piece(piece::stand_in(rows))));
                }
                self.blocks_passed += u64::from(stored.ends_block().is_some());
            }
            runs.push(run);
            self.producer += 1;
            self.next = Position::start_of(self.buckets.start);
        }
        Ok(runs)
    }
}

/// Consecutive blocks of one producer.
struct Run {
    producer: u32,
    attempt: AttemptId,
    segment: Arc<Segment>,
    blocks: Vec<Stored>,
}

fn load(runs: Vec<Run>) -> Result<Step, Fault> {
    let mut step = Vec::new();
    for run in runs {
        let mut spilled = run.read_spilled().map_err(|error| run.fault(&error))?.into_iter();
        let blocks = run.blocks.into_iter().filter_map(|stored| match stored {
            Stored::Memory { block, .. } => Some(block),
            Stored::Spilled { .. } => spilled.next().map(Block::Piece),
        });
        step.extend(blocks.map(|block| (run.producer, block)));
    }
    Ok(step)
}

impl Run {
    fn spilled(&self) -> impl Iterator<Item = (&Piece, &Range<u64>)> {
        self.blocks.iter().filter_map(|stored| match stored {
            Stored::Memory { .. } => None,
            Stored::Spilled { header, extent } => Some((header, extent)),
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
        for adjacent in spilled.chunk_by(|(_, before), (_, after)| before.end == after.start) {
            let mut data = read_extent(&file, adjacent[0].1.start..adjacent[adjacent.len() - 1].1.end)?;
            for &(header, extent) in adjacent {
                pieces.push(Piece { data: data.split_to((extent.end - extent.start) as usize), ..header.clone() });
            }
        }
        Ok(pieces)
    }

    fn fault(&self, error: &io::Error) -> Fault {
        match error.kind() {
            io::ErrorKind::NotFound => Fault::Missing(self.attempt),
            io::ErrorKind::UnexpectedEof => Fault::Corrupt(self.attempt),
            _ => Fault::Disk(format!("cannot read the spilled output of {}: {error}", self.attempt)),
        }
    }
}
