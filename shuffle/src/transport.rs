//! The HTTP/2 settings of both ends of a shuffle connection.

use std::time::Duration;

use tonic::transport::{Endpoint, Server};

/// How far a sender may run ahead of its receiver. This is all the prefetch that a remote read has.
const STREAM_WINDOW: u32 = 4 << 20;

/// The most that HTTP/2 allows, so that the data of stalled streams does not use up the window of the others.
const CONNECTION_WINDOW: u32 = i32::MAX as u32;

/// Eight times the default, but well below a message: tonic copies a message's first frame twice, and
/// allocates that much too many.
const FRAME_BYTES: u32 = 128 << 10;

/// How long a peer may take to answer a ping before its calls fail.
pub(crate) const PATIENCE: Duration = Duration::from_secs(10);

const PINGS_PER_PATIENCE: u32 = 5;

/// A query that stops early cancels many reads at once. By default HTTP/2 closes the connection after 20.
const PENDING_RESETS: usize = 16_384;

pub(crate) fn client(endpoint: Endpoint, patience: Duration) -> Endpoint {
    endpoint
        .tcp_nodelay(true)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_frame_size(FRAME_BYTES)
        .http2_max_local_error_reset_streams(None)
        .http2_keep_alive_interval(patience / PINGS_PER_PATIENCE)
        .keep_alive_timeout(patience)
        .keep_alive_while_idle(true)
}

pub(crate) fn server() -> Server {
    Server::builder()
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_frame_size(FRAME_BYTES)
        .http2_max_local_error_reset_streams(None)
        .http2_max_pending_accept_reset_streams(Some(PENDING_RESETS))
        .http2_keepalive_interval(Some(PATIENCE / PINGS_PER_PATIENCE))
        .http2_keepalive_timeout(Some(PATIENCE))
}
