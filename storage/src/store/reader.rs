//! Reads ranges of one version of a file.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use datafusion::common::{Result, exec_datafusion_err, exec_err};
use futures::future::try_join_all;
use object_store::path::Path;
use object_store::{Error, GetOptions};

use super::clients::Client;
use super::failure::{changed, deleted, explain};
use super::{Pinned, Version, local, ranges, remote};
use crate::cost::Meter;

/// Callers [`blame`](super::blame) its errors on the path.
#[derive(Clone)]
pub struct FileReader {
    /// Absent for a local file.
    pub(super) object: Option<(Arc<Client>, Path)>,
    pub(super) meter: Meter,
    pub file: Pinned,
}

impl FileReader {
    pub async fn ranges(&self, wanted: &[Range<u64>]) -> Result<Vec<Bytes>> {
        if wanted.iter().any(|range| range.start > range.end || range.end > self.file.size) {
            return exec_err!("the file is corrupt: it refers to bytes beyond its end");
        }
        let Some((client, key)) = &self.object else {
            self.meter.count(|cost| cost.bytes += wanted.iter().map(|range| range.end - range.start).sum::<u64>());
            let (file, wanted) = (self.file.clone(), wanted.to_vec());
            let read = tokio::task::spawn_blocking(move || local::read(&file, &wanted)).await;
            return read.map_err(|cause| exec_datafusion_err!("{cause}"))?;
        };
        let requests = ranges::requests(wanted);
        let answers = try_join_all(requests.iter().map(|range| self.get(client, key, range.clone())));
        let answers = self.meter.watch(answers).await?;
        Ok(wanted.iter().map(|range| ranges::assemble(range, &requests, &answers)).collect())
    }

    pub async fn range(&self, range: Range<u64>) -> Result<Bytes> {
        Ok(self.ranges(&[range]).await?.swap_remove(0))
    }

    async fn get(&self, client: &Client, key: &Path, range: Range<u64>) -> Result<Bytes> {
        let length = range.end - range.start;
        let if_match = match &self.file.version {
            Version::Tag(tag) => Some(format!("\"{tag}\"")),
            Version::Stamp(_) => None,
        };
        // Without a range, even the simplest web server can answer.
        let range = (length < self.file.size).then(|| range.into());
        let failed = |error| match error {
            Error::Precondition { .. } => changed(),
            Error::NotFound { .. } => deleted(),
            error => explain(client, &error),
        };
        let options = GetOptions { if_match, range, ..GetOptions::default() };
        let answer = client.objects.get_opts(key, options).await.map_err(failed)?;
        // Not every server heeds If-Match.
        if answer.meta.size != self.file.size || remote::version(&answer.meta) != self.file.version {
            return Err(changed());
        }
        let bytes = answer.bytes().await.map_err(failed)?;
        if bytes.len() as u64 != length {
            return exec_err!("the store sent {} bytes where {length} were asked for", bytes.len());
        }
        Ok(bytes)
    }
}
