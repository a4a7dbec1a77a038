//! Feeds the scheduler and carries out its actions. All the clocks and connections are here, and no decisions.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use collet_proto::link::{self, CoordinatorLink, Link};
use collet_proto::wire::{self, FromWorker, ToWorker, from_worker::Message, report::Outcome};
use collet_proto::{NodeId, QueryId};
use futures::stream::{BoxStream, StreamExt};
use parking_lot::Mutex;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio_util::sync::{CancellationToken, DropGuard};
use tonic::{Request, Response, Status, Streaming};

use super::scheduler::{Action, Event, Notice, Scheduler};

/// Only timeouts depend on this. Everything that a query waits for is an event of its own.
const TICK: Duration = Duration::from_millis(250);

#[derive(Clone, Default)]
pub struct Driver(Arc<Inner>);

#[derive(Default)]
struct Inner {
    /// A step is short and its actions never wait, so whoever has an event runs it, with no hop to another task.
    state: Mutex<State>,
    nodes_seen: AtomicU32,
}

#[derive(Default)]
struct State {
    scheduler: Scheduler,
    workers: HashMap<NodeId, (link::Sender<ToWorker>, DropGuard)>,
    queries: HashMap<QueryId, UnboundedSender<Notice>>,
}

impl Driver {
    pub fn start() -> Self {
        let driver = Self::default();
        let weak = Arc::downgrade(&driver.0);
        tokio::spawn(async move {
            while let Some(inner) = weak.upgrade() {
                Self(inner).handle(Event::TimePassed);
                tokio::time::sleep(TICK).await;
            }
        });
        driver
    }

    pub fn inspect<T>(&self, look: impl FnOnce(&Scheduler) -> T) -> T {
        look(&self.0.state.lock().scheduler)
    }

    pub fn subscribe(&self, query: QueryId) -> UnboundedReceiver<Notice> {
        let (sender, notices) = unbounded_channel();
        self.0.state.lock().queries.insert(query, sender);
        notices
    }

    pub fn handle(&self, event: Event) {
        let state = &mut *self.0.state.lock();
        for action in state.scheduler.step(Instant::now(), event) {
            match action {
                Action::Send(node, message) => {
                    state.workers.get(&node).into_iter().for_each(|(link, _)| link.send(message.clone()))
                }
                Action::Disconnect(node) => drop(state.workers.remove(&node)),
                Action::Notify(query, notice) => {
                    let ended = matches!(notice, Notice::Ended(_));
                    // The receiver is gone only if the query is being cancelled.
                    drop(state.queries.get(&query).map(|subscriber| subscriber.send(notice)));
                    if ended {
                        state.queries.remove(&query);
                    }
                }
            }
        }
    }

    /// Follows one worker from its greeting until it leaves or is disconnected. `peer` is where it called from.
    pub async fn follow(self, mut link: CoordinatorLink, peer: Option<IpAddr>) {
        let Some(FromWorker { message: Some(Message::Hello(mut hello)) }) = link.incoming.next().await else { return };
        // A worker that listens on every interface is reached at the one that it called from.
        if let (Ok(listening), Some(peer)) = (hello.address.parse::<SocketAddr>(), peer)
            && listening.ip().is_unspecified()
        {
            hello.address = SocketAddr::new(peer, listening.port()).to_string();
        }
        let (node, connected) = (NodeId(self.0.nodes_seen.fetch_add(1, Relaxed) + 1), CancellationToken::new());
        let name = format!("{} node {} at {}", super::system::role(hello.role()), node.0, hello.address);
        if peer.is_some() {
            tracing::info!("{name} joined");
        }
        self.0.state.lock().workers.insert(node, (link.sender(), connected.clone().drop_guard()));
        self.handle(Event::Joined(node, hello));
        while let Some(Some(FromWorker { message })) = connected.run_until_cancelled(link.incoming.next()).await {
            match message {
                Some(Message::Heartbeat(usage)) => self.handle(Event::Heartbeat(node, usage)),
                Some(Message::Drain(_)) => self.handle(Event::Draining(node)),
                Some(Message::Report(wire::Report { attempt: Some(attempt), outcome: Some(outcome) })) => {
                    let outcome = match outcome {
                        Outcome::Output(output) => Ok(output),
                        Outcome::Failure(failure) => Err(failure.into()),
                    };
                    self.handle(Event::Reported { executor: node, attempt: attempt.into(), outcome });
                }
                _ => break,
            }
        }
        if peer.is_some() {
            tracing::warn!("{name} left");
        }
        self.handle(Event::Left(node));
    }
}

/// Lets workers of one build join.
pub struct Gate {
    pub driver: Driver,
    pub build: &'static str,
}

#[tonic::async_trait]
impl wire::cluster_server::Cluster for Gate {
    type JoinStream = BoxStream<'static, Result<ToWorker, Status>>;

    async fn join(&self, request: Request<Streaming<FromWorker>>) -> Result<Response<Self::JoinStream>, Status> {
        let build =
            request.metadata().get(link::BUILD_HEADER).and_then(|build| build.to_str().ok()).unwrap_or("unnamed");
        if build != self.build {
            let reason = format!(
                "the worker is build {build} and the coordinator is {}; run the same binary on both",
                self.build
            );
            return Err(Status::failed_precondition(reason));
        }
        let peer = request.remote_addr().map(|address| address.ip());
        let (link, sent) = Link::new(link::until_broken(request.into_inner()));
        tokio::spawn(self.driver.clone().follow(link, peer));
        Ok(Response::new(sent.map(Ok).boxed()))
    }
}
