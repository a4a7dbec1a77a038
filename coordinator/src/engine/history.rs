//! The most recent queries that have ended. With `--state` they outlive the coordinator.

use std::collections::VecDeque;
use std::sync::Arc;

use super::archive::Archive;
use super::records::QueryRecord;
use crate::Error;

/// History forgets its oldest queries beyond either of these.
const MOST_QUERIES: usize = 1000;
const MOST_BYTES: usize = 32 << 20;
const PREFIX: &str = "history/";

#[derive(Default)]
pub struct History {
    records: VecDeque<Arc<QueryRecord>>,
    bytes: usize,
    archive: Option<Arc<Archive>>,
}

impl History {
    pub fn open(archive: Option<Arc<Archive>>) -> Result<Self, Error> {
        let stored = archive.as_ref().map(|archive| archive.load(PREFIX)).transpose()?.unwrap_or_default();
        let mut history = Self { archive, ..Self::default() };
        stored.into_iter().for_each(|(_, record)| history.keep(record));
        Ok(history)
    }

    pub fn push(&mut self, record: Arc<QueryRecord>) {
        self.archive.iter().for_each(|archive| archive.put(key(&record), Arc::clone(&record)));
        self.keep(record);
    }

    fn keep(&mut self, record: Arc<QueryRecord>) {
        self.bytes += record.bytes();
        self.records.push_back(record);
        while (self.records.len() > MOST_QUERIES || self.bytes > MOST_BYTES)
            && let Some(oldest) = self.records.pop_front()
        {
            self.bytes -= oldest.bytes();
            self.archive.iter().for_each(|archive| archive.delete(key(&oldest)));
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<QueryRecord>> {
        self.records.iter()
    }
}

/// Keys sort by age.
fn key(record: &QueryRecord) -> String {
    format!("{PREFIX}{:020}/{}", record.span.started.0.as_micros(), record.id)
}
