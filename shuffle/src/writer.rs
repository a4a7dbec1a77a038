//! A task's side of one write: compacts and counts its batches, and hands the same blocks to each of its nodes.

use std::hash::{DefaultHasher, Hash, Hasher};

use arrow::array::RecordBatch;
use collet_proto::AttemptId;
use collet_proto::wire::{Piece, WriteRequest, WriteResponse};
use futures::future::join_all;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use crate::client::{Client, Node};
use crate::codec::BlockEncoder;
use crate::draft::Draft;
use crate::peers::{Call, Remote};
use crate::piece::Packer;
use crate::{Fault, ShuffleError, batch_bytes, compact};

/// What an attempt wrote.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Written {
    /// One entry for each bucket.
    pub rows: Vec<u64>,
    /// One entry for each bucket: the compacted size, which does not depend on where the node is.
    pub bytes: Vec<u64>,
    /// Summed over `nodes`.
    pub spill_bytes: u64,
    /// The nodes that took all of it, in the order given.
    pub nodes: Vec<String>,
    /// Equal for outputs that were encoded to the same pieces in the same order, by any process of one build.
    /// `None` if a block passed by reference.
    pub digest: Option<u64>,
}

/// Writes the output of one attempt. Dropped without [`Writer::finish`], it leaves nothing behind.
///
/// A node that fails is left out. The write fails when no node is left, or when the disk of any is full.
pub struct Writer {
    /// An error from the first write that failed or was cancelled, so that an output with a gap cannot finish.
    sinks: Result<ByNode<Sink>, ShuffleError>,
    encoder: BlockEncoder,
    /// Its keys are fixed, unlike those of a hash map's.
    digest: Option<DefaultHasher>,
    written: Written,
}

type ByNode<T> = Vec<(String, T)>;

impl Writer {
    pub(crate) fn new(client: &Client, nodes: &[String], attempt: AttemptId, buckets: u32) -> Self {
        let open = |address: &String| (address.clone(), Sink::open(client, address, attempt, buckets));
        let mut digest = DefaultHasher::new();
        buckets.hash(&mut digest);
        let zeros = vec![0; buckets as usize];
        Self {
            sinks: survivors(nodes.iter().map(open)),
            encoder: BlockEncoder::default(),
            digest: Some(digest),
            written: Written { rows: zeros.clone(), bytes: zeros, ..Written::default() },
        }
    }

    /// Adds a block to `bucket`, waiting if a node cannot keep up.
    ///
    /// Buckets may come in any order, repeat, and differ in schema.
    pub async fn write(&mut self, bucket: u32, batch: RecordBatch) -> Result<(), ShuffleError> {
        let cancelled = ShuffleError::Batch("an earlier write was cancelled".to_owned());
        self.sinks = match std::mem::replace(&mut self.sinks, Err(cancelled)) {
            Ok(sinks) => self.write_to(sinks, bucket, batch).await,
            Err(error) => Err(error),
        };
        self.sinks.as_ref().map(|_| ()).map_err(Clone::clone)
    }

    /// Makes the output visible to readers.
    pub async fn finish(self) -> Result<Written, ShuffleError> {
        let finishes = self.sinks?.into_iter().map(|(node, sink)| async { (node, sink.finish().await) });
        let (nodes, spilled): (_, Vec<u64>) = survivors(join_all(finishes).await)?.into_iter().unzip();
        let digest = self.digest.map(|digest| digest.finish());
        Ok(Written { spill_bytes: spilled.iter().sum(), nodes, digest, ..self.written })
    }

    /// Returns the sinks that took the block.
    async fn write_to(
        &mut self,
        mut sinks: ByNode<Sink>,
        bucket: u32,
        batch: RecordBatch,
    ) -> Result<ByNode<Sink>, ShuffleError> {
        let buckets = self.written.rows.len();
        if bucket as usize >= buckets {
            return Err(ShuffleError::Batch(format!("there is no bucket {bucket} among {buckets}")));
        }
        if batch.num_rows() == 0 {
            return Ok(sinks);
        }
        let batch = compact::prune(&batch)?;
        let bytes = batch_bytes(&batch);
        self.written.rows[bucket as usize] += batch.num_rows() as u64;
        self.written.bytes[bucket as usize] += bytes;
        if let [(node, Sink::Local(draft))] = &mut sinks[..]
            && draft.keep_batch(bucket, compact::trim(&batch)?).map_err(|fault| fault.at(node))?
        {
            self.digest = None;
            return Ok(sinks);
        }
        let pieces = &self.encoder.encode(bucket, &batch, bytes)?;
        if let Some(digest) = &mut self.digest {
            pieces.iter().for_each(|piece| (piece.checksum, piece.bucket, piece.rows, piece.data.len()).hash(digest));
        }
        let sends = sinks.into_iter().map(|(node, sink)| async { (node, sink.push(pieces.clone()).await) });
        survivors(join_all(sends).await)
    }
}

/// Leaves out the nodes that failed, unless that is all of them or one has a full disk, which someone must see to.
fn survivors<T>(results: impl IntoIterator<Item = (String, Result<T, Fault>)>) -> Result<ByNode<T>, ShuffleError> {
    let (mut alive, mut failures) = (Vec::new(), Vec::new());
    for (node, result) in results {
        match result {
            Ok(value) => alive.push((node, value)),
            Err(fault @ Fault::DiskFull(_)) => return Err(fault.at(&node)),
            Err(fault) => failures.push(fault.at(&node)),
        }
    }
    if alive.is_empty() {
        let nowhere = || ShuffleError::Request("a write must name a shuffle node".to_owned());
        return Err(failures.into_iter().next().unwrap_or_else(nowhere));
    }
    failures.iter().for_each(|failure| tracing::debug!("a write goes on without {failure}"));
    Ok(alive)
}

enum Sink {
    Local(Draft),
    Remote(Upload),
}

impl Sink {
    fn open(client: &Client, address: &str, attempt: AttemptId, buckets: u32) -> Result<Self, Fault> {
        Ok(match client.node(address)? {
            Node::Local(store) => Self::Local(Draft::begin(store, attempt, buckets)?),
            Node::Remote(remote) => {
                Self::Remote(Upload { remote, attempt, buckets, packer: Packer::default(), stream: None })
            }
        })
    }

    async fn push(mut self, pieces: Vec<Piece>) -> Result<Self, Fault> {
        match &mut self {
            Self::Local(draft) => draft.put(pieces).await?,
            Self::Remote(upload) => upload.push(pieces).await?,
        }
        Ok(self)
    }

    /// Returns how many bytes went to disk.
    async fn finish(self) -> Result<u64, Fault> {
        match self {
            Self::Local(draft) => draft.finish().await,
            Self::Remote(upload) => upload.finish().await,
        }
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
