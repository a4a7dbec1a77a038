//! A task's side of one write: compacts and counts its batches, and hands them to a node.

use arrow::array::RecordBatch;
use collet_proto::AttemptId;
use collet_proto::wire::{Piece, WriteRequest, WriteResponse};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use crate::client::{Call, Node, Remote};
use crate::codec::BlockEncoder;
use crate::draft::Draft;
use crate::piece::Packer;
use crate::{Fault, ShuffleError, batch_bytes, compact};

/// What an attempt wrote.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Written {
    /// One entry for each bucket.
    pub rows: Vec<u64>,
    /// One entry for each bucket: the compacted size, which does not depend on where the node is.
    pub bytes: Vec<u64>,
    pub spill_bytes: u64,
}

/// Writes the output of one attempt. Dropped without [`Writer::finish`], it leaves nothing behind.
pub struct Writer {
    node: String,
    /// An error from the first write that failed or was cancelled, so that an output with a gap cannot finish.
    sink: Result<Sink, ShuffleError>,
    encoder: BlockEncoder,
    written: Written,
}

enum Sink {
    Local(Draft),
    Remote(Upload),
}

impl Writer {
    pub(crate) fn new(address: &str, node: Result<Node, Fault>, attempt: AttemptId, buckets: u32) -> Self {
        let sink = node.and_then(|node| match node {
            Node::Local(store) => Draft::begin(store, attempt, buckets).map(Sink::Local),
            Node::Remote(remote) => {
                Ok(Sink::Remote(Upload { remote, attempt, buckets, packer: Packer::default(), stream: None }))
            }
        });
        let zeros = vec![0; buckets as usize];
        Self {
            node: address.to_owned(),
            sink: sink.map_err(|fault| fault.at(address)),
            encoder: BlockEncoder::default(),
            written: Written { rows: zeros.clone(), bytes: zeros, spill_bytes: 0 },
        }
    }

    /// Adds a block to `bucket`, waiting if the node cannot keep up.
    ///
    /// Buckets may come in any order, repeat, and differ in schema.
    pub async fn write(&mut self, bucket: u32, batch: RecordBatch) -> Result<(), ShuffleError> {
        let cancelled = ShuffleError::Batch("an earlier write was cancelled".to_owned());
        let result = match std::mem::replace(&mut self.sink, Err(cancelled)) {
            Ok(mut sink) => self.write_to(&mut sink, bucket, batch).await.map(|()| sink),
            Err(error) => Err(error),
        };
        self.sink = result;
        self.sink.as_ref().map(|_| ()).map_err(Clone::clone)
    }

    /// Makes the output visible to readers.
    pub async fn finish(self) -> Result<Written, ShuffleError> {
        let spill_bytes = match self.sink? {
            Sink::Local(draft) => draft.finish().await,
            Sink::Remote(upload) => upload.finish().await,
        };
        Ok(Written { spill_bytes: spill_bytes.map_err(|fault| fault.at(&self.node))?, ..self.written })
    }

    async fn write_to(&mut self, sink: &mut Sink, bucket: u32, batch: RecordBatch) -> Result<(), ShuffleError> {
        let buckets = self.written.rows.len();
        if bucket as usize >= buckets {
            return Err(ShuffleError::Batch(format!("there is no bucket {bucket} among {buckets}")));
        }
        if batch.num_rows() == 0 {
            return Ok(());
        }
        let batch = compact::prune(&batch)?;
        let bytes = batch_bytes(&batch);
        self.written.rows[bucket as usize] += batch.num_rows() as u64;
        self.written.bytes[bucket as usize] += bytes;
        let stored = match sink {
            Sink::Local(draft) => match draft.keep_batch(bucket, compact::trim(&batch)?) {
                Ok(false) => draft.spill(self.encoder.encode(bucket, &batch, bytes)?).await,
                kept => kept.map(drop),
            },
            Sink::Remote(upload) => upload.push(self.encoder.encode(bucket, &batch, bytes)?).await,
        };
        stored.map_err(|fault| fault.at(&self.node))
    }
}

/// A write to another process. Its call starts with the first full message, so a small output takes one round trip.
struct Upload {
    remote: Remote,
    attempt: AttemptId,
    buckets: u32,
    packer: Packer,
    stream: Option<(mpsc::Sender<WriteRequest>, Call<WriteResponse>)>,
}

impl Upload {
    async fn push(&mut self, pieces: Vec<Piece>) -> Result<(), Fault> {
        for piece in pieces {
            if let Some(pieces) = self.packer.push(piece) {
                self.stream = Some(self.send(pieces, false).await?);
            }
        }
        Ok(())
    }

    async fn finish(mut self) -> Result<u64, Fault> {
        let pieces = self.packer.take();
        let (sender, mut call) = self.send(pieces, true).await?;
        drop(sender);
        Ok(call.response().await?.spill_bytes)
    }

    async fn send(
        &mut self,
        pieces: Vec<Piece>,
        finish: bool,
    ) -> Result<(mpsc::Sender<WriteRequest>, Call<WriteResponse>), Fault> {
        let message = WriteRequest { attempt: Some(self.attempt.into()), buckets: self.buckets, pieces, finish };
        let (sender, mut call) = self.stream.take().unwrap_or_else(|| {
            let (sender, messages) = mpsc::channel(1);
            (sender, self.remote.call(|mut node| async move { node.write(ReceiverStream::new(messages)).await }))
        });
        tokio::select! {
            // A send fails only when the call has ended, and its response says why.
            Ok(()) = sender.send(message) => {}
            response = call.response() => {
                response?;
                return Err(Fault::Invalid("it answered a write that was not finished".to_owned()));
            }
        }
        Ok((sender, call))
    }
}
