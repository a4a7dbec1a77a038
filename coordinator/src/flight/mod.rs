//! The Flight SQL server.
//!
//! It implements `FlightService` itself, because arrow-flight's `FlightSqlService` can express neither
//! `is_update` nor sessions. A session belongs to its connection, a prepared statement's handle is its SQL, and an
//! unread ticket expires, so a client that vanishes leaves nothing behind.

mod connection;
mod messages;
mod service;
mod tickets;
mod wire;

use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow_flight::flight_service_server::FlightServiceServer;
use collet_proto::link::root_cause;
use parking_lot::Mutex;
use tokio::net::TcpListener;

use self::service::{Service, Unread};
use self::tickets::{LIFETIME, Tickets};
use crate::engine::Engine;
use crate::{Coordinator, Error};

/// As much as ADBC will send, so that an oversized statement gets our refusal rather than the transport's.
const MAX_REQUEST_BYTES: usize = 16 << 20;
const EXPIRY_INTERVAL: Duration = Duration::from_secs(10);

pub async fn serve(coordinator: Coordinator, listener: TcpListener, build: &'static str) -> Result<(), Error> {
    let engine = coordinator.shared.engine.clone();
    let mut tickets = Tickets::default();
    for journal in engine.unfinished(LIFETIME)? {
        tickets.honour(Instant::now(), journal.head.ticket.clone(), Unread::Interrupted(Box::new(journal)));
    }
    let tickets = Arc::new(Mutex::new(tickets));
    let flight = FlightServiceServer::new(Service::new(Arc::clone(&tickets)));
    let server = tonic::transport::Server::builder()
        .layer(tonic::service::InterceptorLayer::new(connection::unpack))
        .add_service(flight.max_decoding_message_size(MAX_REQUEST_BYTES))
        .add_service(coordinator.shared.engine.cluster_service(build))
        .serve_with_incoming(connection::accept(coordinator, listener));
    let expiry = async {
        loop {
            tokio::time::sleep(EXPIRY_INTERVAL).await;
            tickets.lock().expire(Instant::now());
        }
    };
    // Declared last so that it is dropped first, before anything that holds a query or a journal.
    let _halting = Halting(engine);
    tokio::select! {
        result = server => result.map_err(|error| Error::new(tonic::Code::Internal, root_cause(&error))),
        never = expiry => never,
    }
}

struct Halting(Engine);

impl Drop for Halting {
    fn drop(&mut self) {
        self.0.halt();
    }
}
