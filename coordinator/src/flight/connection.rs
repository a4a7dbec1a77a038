//! Gives each TCP connection a session, which ends when the connection does.
//!
//! Nothing else identifies a client: anonymous ones have no token, and ADBC ignores cookies by default.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::{Stream, StreamExt};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tonic::transport::server::{Connected, TcpConnectInfo, TcpIncoming};
use tonic::{Request, Status};

use crate::{Coordinator, Session};

/// Finds clients whose machine went away without closing, so that their queries are cancelled.
const KEEPALIVE: Duration = Duration::from_secs(30);
/// Accepting fails when the process is out of file descriptors, and would fail again at once.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(500);

pub struct Connection {
    socket: TcpStream,
    session: Session,
}

pub fn accept(coordinator: Coordinator, listener: TcpListener) -> impl Stream<Item = io::Result<Connection>> {
    let mut sockets = TcpIncoming::from(listener)
        .with_nodelay(Some(true))
        .with_keepalive(Some(KEEPALIVE))
        .with_keepalive_interval(Some(KEEPALIVE));
    async_stream::stream! {
        while let Some(socket) = sockets.next().await {
            match socket {
                Ok(socket) => yield Ok(Connection { socket, session: coordinator.session() }),
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
                }
            }
        }
    }
}

/// tonic puts this among the extensions of each request on the connection.
impl Connected for Connection {
    type ConnectInfo = (Session, TcpConnectInfo);

    fn connect_info(&self) -> Self::ConnectInfo {
        (self.session.clone(), self.socket.connect_info())
    }
}

/// Makes the session and the caller's address extensions of their own, which is where services look for them.
pub fn unpack(mut request: Request<()>) -> Result<Request<()>, Status> {
    if let Some((session, addresses)) = request.extensions_mut().remove::<(Session, TcpConnectInfo)>() {
        request.extensions_mut().insert(session);
        request.extensions_mut().insert(addresses);
    }
    Ok(request)
}

impl AsyncRead for Connection {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(cx, buffer)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffers: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write_vectored(cx, buffers)
    }

    fn is_write_vectored(&self) -> bool {
        self.socket.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}
