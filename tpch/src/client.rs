//! A small Flight SQL client: one statement in, a stream of batches out.

use std::error::Error;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use arrow::array::RecordBatch;
use arrow::datatypes::{Schema, SchemaRef};
use arrow_flight::error::FlightError;
use arrow_flight::flight_service_client::FlightServiceClient;
use arrow_flight::sql::client::FlightSqlServiceClient;
use collet_proto::link::{self, root_cause};
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use tonic::transport::Channel;

/// One connection, and so one session: a `SET` lasts as long as the client.
pub struct Client {
    service: FlightSqlServiceClient<Channel>,
}

impl Client {
    pub async fn connect(url: &str) -> Result<Client> {
        let connected = link::endpoint(url)?.connect().await;
        let channel = connected.map_err(|error| anyhow!("cannot connect to {url}: {}", root_cause(&error)))?;
        let service = FlightServiceClient::new(channel).max_decoding_message_size(link::MAX_MESSAGE_BYTES);
        Ok(Client { service: FlightSqlServiceClient::new_from_inner(service) })
    }

    /// Starts one statement. Dropping the stream cancels it. An error from the server has just the server's message.
    pub async fn query(&mut self, sql: &str) -> Result<(SchemaRef, BoxStream<'static, Result<RecordBatch>>)> {
        let mut info = self.service.execute(sql.to_owned(), None).await.map_err(describe)?;
        let endpoints = std::mem::take(&mut info.endpoint);
        let schema = if info.schema.is_empty() { Schema::empty() } else { info.try_decode_schema()? };
        let service = self.service.clone();
        let parts = stream::iter(endpoints).then(move |endpoint| {
            let mut service = service.clone();
            async move {
                let ticket = endpoint.ticket.context("the server gave no ticket for the result")?;
                anyhow::Ok(service.do_get(ticket).await.map_err(describe)?.map_err(describe))
            }
        });
        Ok((Arc::new(schema), parts.try_flatten().boxed()))
    }
}

fn describe(error: FlightError) -> anyhow::Error {
    match error {
        // Only a status made on this side, from a transport error, has a source.
        FlightError::Tonic(status) => match status.source() {
            Some(cause) => anyhow!("lost the connection to the server: {}", root_cause(cause)),
            None if status.message().is_empty() => anyhow!("the server answered: {}", status.code()),
            None => anyhow!("{}", status.message()),
        },
        other => other.into(),
    }
}
