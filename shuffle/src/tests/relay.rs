//! A TCP relay in front of a node, which can break or go silent part of the way through.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tokio::io::{AsyncReadExt, copy};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use super::listen;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Failure {
    Close,
    Freeze,
}

pub(super) struct Relay {
    pub(super) address: String,
    failures: Arc<AtomicUsize>,
    _task: AbortOnDropHandle<()>,
}

impl Relay {
    /// Each connection fails once it has carried `bytes` in either direction.
    pub(super) async fn start(node: &str, bytes: u64, failure: Failure) -> Self {
        let (listener, address) = listen().await;
        let (node, failures) = (node.to_owned(), Arc::new(AtomicUsize::new(0)));
        let count = failures.clone();
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            loop {
                let (mut client, count) = (listener.accept().await.unwrap().0, count.clone());
                let mut node = TcpStream::connect(&node).await.unwrap();
                connections.spawn(async move {
                    let ((from_client, mut to_client), (from_node, mut to_node)) = (client.split(), node.split());
                    let (mut from_client, mut from_node) = (from_client.take(bytes), from_node.take(bytes));
                    tokio::select! {
                        _ = copy(&mut from_client, &mut to_node) => {}
                        _ = copy(&mut from_node, &mut to_client) => {}
                    }
                    count.fetch_add(usize::from(from_client.limit().min(from_node.limit()) == 0), Relaxed);
                    if failure == Failure::Freeze {
                        std::future::pending::<()>().await;
                    }
                });
            }
        });
        Self { address, failures, _task: AbortOnDropHandle::new(task) }
    }

    /// How many connections it has failed.
    pub(super) fn failures(&self) -> usize {
        self.failures.load(Relaxed)
    }
}
