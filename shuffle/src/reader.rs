//! A task's side of one read: asks each node once, then verifies and decodes the blocks in the producers' order.
//!
//! When a node fails, the producers that were still to come from it are asked of their other nodes. The blocks of
//! the current producer that had already arrived are passed over, so the reader sees no difference.

use std::collections::BTreeMap;
use std::pin::Pin;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use async_stream::try_stream;
use collet_proto::AttemptId;
use collet_proto::wire::{Manifest, Piece, ReadRequest, ShuffleInput};
use futures::stream::{self, BoxStream, Peekable, Stream, StreamExt, TryStreamExt};
use prost::Message;

use crate::client::{Client, Node};
use crate::codec::{BlockDecoder, with_schema};
use crate::index::Block;
use crate::piece::{self, Joiner};
use crate::replicas::Replicas;
use crate::{Fault, ShuffleError, cursor};

pub(crate) fn read(
    client: Client,
    input: ShuffleInput,
    schema: SchemaRef,
) -> impl Stream<Item = Result<RecordBatch, ShuffleError>> {
    try_stream! {
        let mut blocks = Blocks { schema, joiner: Joiner::default(), decoder: None };
        let (stage, expected) = (input.stage, input.rows);
        let miscount = |found| ShuffleError::RowCount { stage, expected, found };
        let mut sources = Sources::open(client, input)?;
        let mut rows = 0;
        for producer in 0..sources.producers.len() {
            // This producer's whole blocks: those passed on, and those seen from its present node.
            let (mut taken, mut seen) = (0_u64, 0);
            loop {
                let block = match sources.next_of(producer).await {
                    Ok(Some(block)) => block,
                    Ok(None) => break,
                    Err(fault) => {
                        sources.fail_over(producer, fault)?;
                        (seen, blocks.joiner) = (0, Joiner::default());
                        continue;
                    }
                };
                let is_repeat = seen < taken;
                seen += u64::from(block.ends_block().is_some());
                if is_repeat {
                    continue;
                }
                taken = seen;
                if let Block::Piece(skipped) = &block && skipped.data.is_empty() {
                    rows += skipped.rows;
                    continue;
                }
                let Some(batch) = blocks.push(block)? else { continue };
                rows += batch.num_rows() as u64;
                if rows > expected {
                    Err(miscount(rows))?;
                }
                yield batch;
            }
        }
        if rows != expected {
            Err(miscount(rows))?;
        }
    }
}

struct Producer {
    attempt: AttemptId,
    nodes: Vec<String>,
    source: usize,
    /// Its place among the producers of the same source.
    position: u32,
}

/// What one node returns, for all the producers that one call asked it for.
struct Source {
    node: String,
    blocks: Peekable<Fetched>,
}

/// The calls of one read, and which of them brings each producer's blocks.
struct Sources {
    client: Client,
    input: ShuffleInput,
    replicas: Replicas,
    producers: Vec<Producer>,
    sources: Vec<Source>,
}

impl Sources {
    fn open(client: Client, input: ShuffleInput) -> Result<Self, ShuffleError> {
        let malformed = || ShuffleError::Request(format!("the manifest of stage {} is malformed", input.stage));
        let mut producers = Vec::new();
        for listed in Manifest::decode(input.manifest.clone()).map_err(|_| malformed())?.producers {
            let attempt = listed.attempt.ok_or_else(malformed)?.into();
            producers.push(Producer { attempt, nodes: listed.nodes, source: 0, position: 0 });
        }
        let (everyone, nowhere) = ((0..producers.len()).collect(), malformed());
        let replicas = Replicas::doubting(client.peers.lock().recently_lost());
        let mut sources = Self { client, input, replicas, producers, sources: Vec::new() };
        sources.ask_for(everyone).ok_or(nowhere)?;
        Ok(sources)
    }

    /// Starts the calls to all the nodes at once, so that their round trips overlap.
    /// Returns `None` if a producer has no node left.
    fn ask_for(&mut self, producers: Vec<usize>) -> Option<()> {
        let mut requests: BTreeMap<String, Vec<usize>> = BTreeMap::new();
        for index in producers {
            let Producer { attempt, nodes, .. } = &self.producers[index];
            requests.entry(self.replicas.choose(*attempt, nodes)?.to_owned()).or_default().push(index);
        }
        for (node, producers) in requests {
            let mut attempts = Vec::with_capacity(producers.len());
            for (position, index) in (0..).zip(producers) {
                let producer = &mut self.producers[index];
                (producer.source, producer.position) = (self.sources.len(), position);
                attempts.push(producer.attempt);
            }
            let blocks = fetch(&self.client, &node, attempts, &self.input);
            let blocks = blocks.unwrap_or_else(|fault| stream::iter([Err(fault)]).boxed());
            self.sources.push(Source { node, blocks: blocks.peekable() });
        }
        Some(())
    }

    /// The next block of a producer, verified, or `None` once its node has moved past it.
    async fn next_of(&mut self, producer: usize) -> Result<Option<Block>, Fault> {
        let Producer { attempt, source, position, .. } = self.producers[producer];
        let blocks = Pin::new(&mut self.sources[source].blocks);
        match blocks.next_if(|next| !matches!(next, Ok((later, _)) if *later > position)).await.transpose()? {
            Some((_, Block::Piece(piece))) if !piece::is_intact(&piece) => Err(Fault::Corrupt(attempt)),
            next => Ok(next.map(|(_, block)| block)),
        }
    }

    /// Replaces the source that failed during `producer`, which then starts again from its first block.
    fn fail_over(&mut self, producer: usize, fault: Fault) -> Result<(), ShuffleError> {
        let failed = self.producers[producer].source;
        let Source { node, blocks } = &mut self.sources[failed];
        *blocks = stream::empty().boxed().peekable();
        let (may_go_on, error) = (self.replicas.rule_out(node, &fault), fault.at(node));
        let stranded = (producer..self.producers.len()).filter(|&later| self.producers[later].source == failed);
        let stranded = stranded.collect();
        may_go_on.then(|| self.ask_for(stranded)).flatten().ok_or(error)
    }
}

type Fetched = BoxStream<'static, Result<(u32, Block), Fault>>;

fn fetch(client: &Client, node: &str, attempts: Vec<AttemptId>, input: &ShuffleInput) -> Result<Fetched, Fault> {
    let &ShuffleInput { first_bucket, end_bucket, blocks, .. } = input;
    match client.node(node)? {
        Node::Local(store) => {
            let steps = cursor::read(store, attempts, first_bucket..end_bucket, blocks)?;
            Ok(steps.map_ok(|step| stream::iter(step).map(Ok)).try_flatten().boxed())
        }
        Node::Remote(remote) => {
            let producers = attempts.into_iter().map(Into::into).collect();
            let request = ReadRequest { producers, first_bucket, end_bucket, blocks };
            let mut call = remote.call(|mut node| async move { node.read(request).await });
            Ok(Box::pin(try_stream! {
                let mut messages = call.response().await?;
                while let Some(message) = messages.message().await.map_err(|status| remote.failed(status))? {
                    for piece in message.pieces {
                        yield (piece.producer, Block::Piece(piece));
                    }
                }
            }))
        }
    }
}

/// Turns verified blocks into batches of the reader's schema.
struct Blocks {
    schema: SchemaRef,
    joiner: Joiner,
    /// Made on first use, since a read inside one process usually decodes nothing.
    decoder: Option<BlockDecoder>,
}

impl Blocks {
    fn push(&mut self, block: Block) -> Result<Option<RecordBatch>, ShuffleError> {
        match block {
            Block::Batch(batch) => Ok(Some(with_schema(batch, &self.schema)?)),
            Block::Piece(piece @ Piece { types, .. }) => {
                let Some(block) = self.joiner.push(piece) else { return Ok(None) };
                let decoder = match &mut self.decoder {
                    Some(decoder) => decoder,
                    absent => absent.insert(BlockDecoder::new(&self.schema)?),
                };
                Ok(Some(decoder.decode(types, block)?))
            }
        }
    }
}
