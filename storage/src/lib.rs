//! Tables made of files: defining them, listing them, and reading them.
//!
//! The coordinator opens a [`TableDefinition`] into a [`Table`], and cuts that into [`Split`]s. An executor is given
//! the table's layout and some of its splits, and reads them with [`Storage::read`].
//!
//! # Invariants
//!
//! - A table is a snapshot. Every read is of the version that was listed, or fails.
//! - Every folder listed and every file read has passed the process's [`Access`].
//! - Statistics rule out only splits in which no row can match.
//! - A file that does not fit its table is an error that names the file.

mod access;
mod cache;
mod columns;
mod cost;
mod definition;
mod formats;
mod listing;
mod location;
mod partitions;
mod read;
mod secrets;
mod statistics;
mod store;
mod table;
#[cfg(test)]
mod tests;
mod types;
mod values;
mod wire;

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};

pub use crate::access::Access;
use crate::cache::Summaries;
pub use crate::cost::{Cost, Meter};
pub use crate::definition::TableDefinition;
pub use crate::read::ReadRequest;
use crate::store::Store;
pub use crate::store::{Environment, StoreOptions, Unavailable};
pub use crate::table::Table;
pub use crate::wire::{Split, encode_splits};

#[derive(Debug, Default)]
pub struct Config {
    pub environment: Environment,
}

/// One process's way to the files, and what it remembers of them.
#[derive(Debug)]
pub struct Storage {
    store: Store,
    summaries: Summaries,
}

impl Storage {
    /// With no credentials of its own.
    pub fn new(access: Access) -> Result<Arc<Storage>> {
        Self::with_config(access, Config::default())
    }

    pub fn with_config(access: Access, config: Config) -> Result<Arc<Storage>> {
        Ok(Arc::new(Storage { store: Store::new(access, config.environment)?, summaries: Summaries::default() }))
    }

    /// Names a table for each subfolder and each data file of `data`, in order of name.
    pub async fn discover(&self, data: &str) -> Result<Vec<(String, TableDefinition)>> {
        let tables = listing::discover(&self.store, &location::absolute(data)?).await?;
        tables.into_iter().map(|(name, path)| Ok((name, TableDefinition::from_path(&path)?))).collect()
    }

    /// Lists the table's files now, as a snapshot for one query.
    pub async fn open(&self, definition: &TableDefinition) -> Result<Arc<Table>> {
        let store = self.store.with(&definition.store).snapshot();
        let listed = listing::list(&store, &definition.locations).await?;
        let (partitions, files) = partitions::extract(listed)?;
        let format = Arc::new(definition.format(&files, &partitions)?);
        let summaries = self.summaries.get_all(&store, &files, &format).await?;
        Ok(Arc::new(Table::new(definition, format, &partitions, files.into_iter().zip(summaries).collect())?))
    }

    /// Streams `request.columns` of the splits, in order.
    pub fn read(&self, request: ReadRequest, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        read::stream(self.store.clone(), self.summaries.clone(), request, context.session_config().batch_size())
    }
}
