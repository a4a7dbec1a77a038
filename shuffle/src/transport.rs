//! The HTTP/2 settings of both ends of a shuffle connection.

use std::time::Duration;

use tonic::transport::{Endpoint, Server};

/// How far a node may run ahead of a reader. This is all the prefetch that a remote read has.
const READ_WINDOW: u32 = 4 << 20;

/// The most that HTTP/2 allows, so that the data of stalled streams does not use up the window of the others.
const ALL_READS_WINDOW: u32 = i32::MAX as u32;

/// How far a writer may run ahead of a node, which holds that much outside its budget.
const WRITE_WINDOW: u32 = 1 << 20;

/// For all the writers of one process. They can share a window, since a node waits for nothing but its disk.
const ALL_WRITES_WINDOW: u32 = 2 << 20;

/// Four times the default, but well below a message: tonic copies a message's first frame twice, and
/// allocates that much too many.
const FRAME_BYTES: u32 = 64 << 10;

/// How long a peer may take to answer a ping before its calls fail. With the wait for the next ping, under 10 s.
pub(crate) const PATIENCE: Duration = Duration::from_secs(8);

const PINGS_PER_PATIENCE: u32 = 5;

/// A query that stops early cancels many reads at once. By default HTTP/2 closes the connection after 20.
const PENDING_RESETS: usize = 16_384;

pub(crate) fn client(endpoint: Endpoint, patience: Duration) -> Endpoint {
    endpoint
        .connect_timeout(patience / 2)
        .tcp_nodelay(true)
        .initial_stream_window_size(READ_WINDOW)
        .initial_connection_window_size(ALL_READS_WINDOW)
        .max_frame_size(FRAME_BYTES)
        .http2_max_local_error_reset_streams(None)
        .http2_keep_alive_interval(patience / PINGS_PER_PATIENCE)
        .keep_alive_timeout(patience)
        .keep_alive_while_idle(true)
}

pub(crate) fn server() -> Server {
    Server::builder()
        .initial_stream_window_size(WRITE_WINDOW)
        .initial_connection_window_size(ALL_WRITES_WINDOW)
        .max_frame_size(FRAME_BYTES)
        .http2_max_local_error_reset_streams(None)
        .http2_max_pending_accept_reset_streams(Some(PENDING_RESETS))
        .http2_keepalive_interval(Some(PATIENCE / PINGS_PER_PATIENCE))
        .http2_keepalive_timeout(Some(PATIENCE))
}
