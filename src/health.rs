//! Answers `GET /health`, for load balancers and process supervisors.

use anyhow::{Context, Result};
use axum::Router;
use axum::routing::get;
use tokio::net::TcpListener;
use tonic::service::Routes;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;

pub async fn serve(listener: TcpListener) -> Result<()> {
    let routes = Routes::from(Router::new().route("/health", get(async || "ok\n")));
    let server = Server::builder().accept_http1(true).add_routes(routes);
    server.serve_with_incoming(TcpIncoming::from(listener)).await.context("the HTTP server failed")
}
