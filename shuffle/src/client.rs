//! Finds the node behind an address: the store in this process, or a cached connection to another.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use collet_proto::wire::shuffle_client::ShuffleClient;
use collet_proto::{AttemptId, link, wire};
use futures::stream::{BoxStream, StreamExt};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio_util::task::AbortOnDropHandle;
use tonic::transport::Channel;
use tonic::{Response, Status};

use crate::{Fault, ShuffleError, Store, Writer, reader, transport};

/// Writes to and reads from any shuffle node. Clones share their connections.
#[derive(Clone)]
pub struct Client {
    local: Option<Arc<Store>>,
    io: Handle,
    channels: Arc<Mutex<HashMap<String, Channel>>>,
    pub(crate) patience: Duration,
}

pub(crate) enum Node {
    Local(Arc<Store>),
    Remote(Remote),
}

impl Client {
    /// The node [`link::LOCAL`] is `local`. Connections to other nodes are driven on `io`.
    pub fn new(local: Option<Arc<Store>>, io: Handle) -> Self {
        Self { local, io, channels: Arc::default(), patience: transport::PATIENCE }
    }

    /// Starts the output of `attempt` on `node`. The writer's methods report any failure to do so.
    pub fn writer(&self, node: &str, attempt: AttemptId, buckets: u32) -> Writer {
        Writer::new(node, self.node(node), attempt, buckets)
    }

    /// The blocks of the input's buckets: by producer as listed, then by bucket, then in the order written.
    ///
    /// Fails unless exactly `input.rows` rows arrive, with the column types of `schema`.
    pub fn read(
        &self,
        input: wire::ShuffleInput,
        schema: SchemaRef,
    ) -> BoxStream<'static, Result<RecordBatch, ShuffleError>> {
        reader::read(self.clone(), input, schema).boxed()
    }

    pub(crate) fn node(&self, address: &str) -> Result<Node, Fault> {
        if address == link::LOCAL {
            let absent = || Fault::Unreachable("it is inside another process".to_owned());
            return self.local.clone().map(Node::Local).ok_or_else(absent);
        }
        let mut channels = self.channels.lock();
        if !channels.contains_key(address) {
            let endpoint = link::endpoint(address).map_err(|error| Fault::Invalid(error.to_string()))?;
            // The channel spawns its driver on the current runtime.
            let _io = self.io.enter();
            channels.insert(address.to_owned(), transport::client(endpoint, self.patience).connect_lazy());
        }
        Ok(Node::Remote(Remote { channel: channels[address].clone(), io: self.io.clone() }))
    }
}

pub(crate) struct Remote {
    channel: Channel,
    io: Handle,
}

impl Remote {
    /// Starts a call that makes progress whether or not the caller is polled.
    pub(crate) fn call<T, F>(&self, call: impl FnOnce(ShuffleClient<Channel>) -> F) -> Call<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<Response<T>, Status>> + Send + 'static,
    {
        Call(AbortOnDropHandle::new(self.io.spawn(call(ShuffleClient::new(self.channel.clone())))))
    }
}

/// A call in progress. Dropping it cancels the call.
pub(crate) struct Call<T>(AbortOnDropHandle<Result<Response<T>, Status>>);

impl<T> Call<T> {
    /// May be awaited again only if it was cancelled.
    pub(crate) async fn response(&mut self) -> Result<T, Fault> {
        let response = (&mut self.0).await.map_err(|error| Fault::Unreachable(error.to_string()))?;
        Ok(response?.into_inner())
    }
}
