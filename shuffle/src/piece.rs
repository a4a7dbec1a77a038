//! Cuts encoded blocks into checksummed pieces, packs pieces into messages, and joins them up again.
//!
//! A node stores and returns pieces one by one, so it never needs room for a whole block.

use std::mem;

use arrow::buffer::{Buffer, MutableBuffer};
use bytes::{Bytes, BytesMut};
use collet_proto::wire::Piece;

use crate::codec::ALIGNMENT;

/// The largest piece, and the size at which a message or a disk write is full.
/// A message is therefore under twice this. Outside its budget, a node holds a few messages for each open call.
pub(crate) const CHUNK_BYTES: usize = 256 << 10;

/// What a piece costs besides its data, in a message or in a node's index.
pub(crate) const OVERHEAD_BYTES: usize = 128;

pub(crate) fn split(bucket: u32, types: u32, rows: u64, mut block: Bytes) -> Vec<Piece> {
    let mut pieces = Vec::new();
    while !block.is_empty() {
        let data = block.split_to(block.len().min(CHUNK_BYTES));
        let piece = Piece { bucket, types, rows, remaining: block.len() as u64, data, ..Piece::default() };
        pieces.push(Piece { checksum: checksum(&piece), ..piece });
    }
    pieces
}

/// Tells a reader of the rows in a block that it is not sent.
pub(crate) fn stand_in(rows: u64) -> Piece {
    let piece = Piece { rows, ..Piece::default() };
    Piece { checksum: checksum(&piece), ..piece }
}

pub(crate) fn is_intact(piece: &Piece) -> bool {
    piece.checksum == checksum(piece)
}

fn checksum(piece: &Piece) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&piece.bucket.to_le_bytes());
    hasher.update(&piece.types.to_le_bytes());
    hasher.update(&piece.remaining.to_le_bytes());
    hasher.update(&piece.rows.to_le_bytes());
    hasher.update(&piece.data);
    hasher.finalize()
}

pub(crate) fn weight(piece: &Piece) -> usize {
    piece.data.len() + OVERHEAD_BYTES
}

/// Copies pieces into one allocation of just their size. The buffer that they arrived in may be twice as large.
pub(crate) fn detach(pieces: &[Piece]) -> Vec<Piece> {
    let mut room = BytesMut::with_capacity(pieces.iter().map(|piece| piece.data.len()).sum());
    let copy = |piece: &Piece| {
        room.extend_from_slice(&piece.data);
        Piece { data: room.split().freeze(), ..*piece }
    };
    pieces.iter().map(copy).collect()
}

/// Gathers small pieces, so that they share a message.
#[derive(Default)]
pub(crate) struct Packer {
    pieces: Vec<Piece>,
    weight: usize,
}

impl Packer {
    /// Returns the gathered pieces once they fill a message.
    pub(crate) fn push(&mut self, piece: Piece) -> Option<Vec<Piece>> {
        self.weight += weight(&piece);
        self.pieces.push(piece);
        (self.weight >= CHUNK_BYTES).then(|| self.take())
    }

    pub(crate) fn take(&mut self) -> Vec<Piece> {
        mem::take(self).pieces
    }
}

/// Joins consecutive pieces into blocks that Arrow can decode in place.
#[derive(Default)]
pub(crate) struct Joiner(Option<MutableBuffer>);

impl Joiner {
    /// Returns the block that `piece` completes, if it does.
    pub(crate) fn push(&mut self, piece: Piece) -> Option<Buffer> {
        if self.0.is_none() && piece.remaining == 0 && piece.data.as_ptr().addr().is_multiple_of(ALIGNMENT) {
            return Some(piece.data.into());
        }
        // Arrow would realign most buffers one by one anyway, and the others would pin the whole message.
        let size = piece.data.len() + piece.remaining as usize;
        self.0.get_or_insert_with(|| MutableBuffer::with_capacity(size)).extend_from_slice(&piece.data);
        self.0.take_if(|_| piece.remaining == 0).map(Buffer::from)
    }
}
