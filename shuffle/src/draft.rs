//! A node's side of one write: puts each block in memory if its query's share allows, and on disk if not.
//!
//! Nothing is evicted, so no writer ever waits for another to free memory. Back-pressure is the wait for the disk.

use std::sync::Arc;

use arrow::array::RecordBatch;
use collet_proto::AttemptId;
use collet_proto::wire::Piece;

use crate::index::{Block, Position, Spilled, Stored, Ticket};
use crate::piece::{self, CHUNK_BYTES};
use crate::{Fault, Store};

/// An unfinished output. Dropping it removes what was written.
pub(crate) struct Draft {
    store: Arc<Store>,
    ticket: Ticket,
    sequence: u64,
    /// Pieces that wait until there are enough for one disk write.
    pending: Vec<(Position, Piece)>,
    pending_bytes: usize,
    spill_bytes: u64,
}

impl Draft {
    pub(crate) fn begin(store: Arc<Store>, attempt: AttemptId, buckets: u32) -> Result<Self, Fault> {
        let ticket = store.index.lock().begin(attempt, buckets, store.disk.segment())?;
        Ok(Self { store, ticket, sequence: 0, pending: Vec::new(), pending_bytes: 0, spill_bytes: 0 })
    }

    /// Keeps a batch by reference, and says whether there was room for it.
    pub(crate) fn keep_batch(&mut self, bucket: u32, batch: RecordBatch) -> Result<bool, Fault> {
        let block = (self.next_position(bucket), Stored::memory(Block::Batch(batch)));
        self.store.index.lock().keep(self.ticket, vec![block])
    }

    /// Keeps all of the pieces in memory, or spills them all.
    pub(crate) async fn put(&mut self, pieces: Vec<Piece>) -> Result<(), Fault> {
        if self.keep_pieces(&pieces)? {
            return Ok(());
        }
        for piece in pieces {
            let position = self.next_position(piece.bucket);
            self.pending_bytes += piece::weight(&piece);
            self.pending.push((position, piece));
        }
        if self.pending_bytes >= CHUNK_BYTES {
            self.flush().await?;
        }
        Ok(())
    }

    /// Makes the output visible, and returns how many of its bytes went to disk.
    pub(crate) async fn finish(mut self) -> Result<u64, Fault> {
        if !self.pending.is_empty() {
            self.flush().await?;
        }
        self.store.index.lock().finish(self.ticket)?;
        Ok(self.spill_bytes)
    }

    fn next_position(&mut self, bucket: u32) -> Position {
        self.sequence += 1;
        Position { bucket, sequence: self.sequence }
    }

    fn keep_pieces(&mut self, pieces: &[Piece]) -> Result<bool, Fault> {
        // Asking first saves the copy when there is no room, and keeps it outside the lock when there is.
        let bytes = pieces.iter().map(piece::weight).sum::<usize>() as u64;
        if !self.store.index.lock().budget.admits(self.ticket.attempt.task.query, bytes) {
            return Ok(false);
        }
        let place = |piece: Piece| (self.next_position(piece.bucket), Stored::memory(Block::Piece(piece)));
        let blocks = piece::detach(pieces).into_iter().map(place).collect();
        self.store.index.lock().keep(self.ticket, blocks)
    }

    async fn flush(&mut self) -> Result<(), Fault> {
        // In reading order, neighbouring pieces come back in one read.
        self.pending.sort_unstable_by_key(|(position, _)| *position);
        self.pending_bytes = 0;
        let (mut chunks, mut blocks) = (Vec::new(), Vec::new());
        for (position, piece) in self.pending.drain(..) {
            blocks.push((position, Spilled::new(&piece, self.spill_bytes)));
            self.spill_bytes += piece.data.len() as u64;
            chunks.push(piece.data);
        }
        let segment = self.store.index.lock().unfinished(self.ticket)?.segment.clone();
        self.store.disk.run(move || segment.append(&chunks)).await?;
        self.store.index.lock().note_spilled(self.ticket, blocks)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        let abandoned = self.store.index.lock().abandon(self.ticket);
        drop(abandoned);
    }
}
