//! TPC-H and TPC-DS: their data, their queries, and a runner that is an ordinary Flight SQL client.

pub mod client;

use std::path::Path;

#[derive(clap::Args)]
pub struct Args {}

pub async fn run(_args: Args, serve: impl AsyncFnOnce(&Path) -> anyhow::Result<String>) -> anyhow::Result<()> {
    client::Client::connect(&serve(Path::new("data")).await?).await.map(drop)
}

pub async fn run_tpcds(args: Args, serve: impl AsyncFnOnce(&Path) -> anyhow::Result<String>) -> anyhow::Result<()> {
    run(args, serve).await
}
