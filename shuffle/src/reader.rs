//! A task's side of one read: asks each node once, then verifies and decodes the blocks in the producers' order.

use std::collections::BTreeMap;
use std::pin::Pin;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use async_stream::try_stream;
use collet_proto::AttemptId;
use collet_proto::wire::{Piece, ReadRequest, ShuffleInput};
use futures::stream::{self, BoxStream, Peekable, Stream, StreamExt, TryStreamExt};

use crate::client::{Client, Node};
use crate::codec::{BlockDecoder, with_schema};
use crate::index::Block;
use crate::piece::{self, Joiner};
use crate::{Fault, ShuffleError, cursor};

pub(crate) fn read(
    client: Client,
    input: ShuffleInput,
    schema: SchemaRef,
) -> impl Stream<Item = Result<RecordBatch, ShuffleError>> {
    try_stream! {
        let (producers, mut sources) = open(&client, &input)?;
        let mut blocks = Blocks { schema, joiner: Joiner::default(), decoder: None };
        let miscount = |found| ShuffleError::RowCount { stage: input.stage, expected: input.rows, found };
        let mut rows = 0;
        for Producer { source, position, attempt } in producers {
            let source = &mut sources[source];
            while let Some(block) = source.next_of(position, attempt).await? {
                if let Block::Piece(skipped) = &block && skipped.data.is_empty() {
                    rows += skipped.rows;
                    continue;
                }
                let Some(batch) = blocks.push(block)? else { continue };
                rows += batch.num_rows() as u64;
                if rows > input.rows {
                    Err(miscount(rows))?;
                }
                yield batch;
            }
        }
        if rows != input.rows {
            Err(miscount(rows))?;
        }
    }
}

struct Producer {
    source: usize,
    /// Its place among the producers that the same node holds.
    position: u32,
    attempt: AttemptId,
}

/// Starts the reads from all the nodes at once, so that their round trips overlap.
fn open(client: &Client, input: &ShuffleInput) -> Result<(Vec<Producer>, Vec<Source>), ShuffleError> {
    let mut producers = Vec::with_capacity(input.producers.len());
    let mut requests: Vec<(&str, Vec<AttemptId>)> = Vec::new();
    let mut sources = BTreeMap::new();
    for producer in &input.producers {
        let node = producer.node.as_str();
        let unnamed = || Fault::Invalid("a read must name its attempts".to_owned()).at(node);
        let attempt = producer.attempt.ok_or_else(unnamed)?.into();
        let source = *sources.entry(node).or_insert_with(|| {
            requests.push((node, Vec::new()));
            requests.len() - 1
        });
        let attempts = &mut requests[source].1;
        producers.push(Producer { source, position: attempts.len() as u32, attempt });
        attempts.push(attempt);
    }
    let sources = requests.into_iter().map(|(node, attempts)| {
        let blocks = fetch(client, node, attempts, input).map_err(|fault| fault.at(node))?;
        Ok(Source { node: node.to_owned(), blocks: blocks.peekable() })
    });
    Ok((producers, sources.collect::<Result<_, ShuffleError>>()?))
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
                while let Some(message) = messages.message().await? {
                    for piece in message.pieces {
                        yield (piece.producer, Block::Piece(piece));
                    }
                }
            }))
        }
    }
}

/// What one node returns, for all the producers that it holds.
struct Source {
    node: String,
    blocks: Peekable<Fetched>,
}

impl Source {
    /// The next block of the producer at `position`, verified, or `None` once the node has moved past it.
    async fn next_of(&mut self, position: u32, attempt: AttemptId) -> Result<Option<Block>, ShuffleError> {
        let next = Pin::new(&mut self.blocks).next_if(|next| !matches!(next, Ok((later, _)) if *later > position));
        match next.await.transpose().map_err(|fault| fault.at(&self.node))? {
            Some((_, Block::Piece(piece))) if !piece::is_intact(&piece) => Err(Fault::Corrupt(attempt).at(&self.node)),
            next => Ok(next.map(|(_, block)| block)),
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
