//! Reads ranges of one version of a file.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use datafusion::common::{Result, exec_datafusion_err, exec_err};
use futures::future::{BoxFuture, FutureExt, ready, try_join_all};
use object_store::path::Path;
use object_store::{Error, GetOptions};

use super::clients::Client;
use super::failure::{changed, deleted, explain};
use super::{Pinned, Store, Version, local, moving, ranges, remote, transport};
use crate::cost::Meter;

/// Callers [`blame`](super::blame) its errors on the path.
#[derive(Clone)]
pub struct FileReader {
    /// Absent for a local file.
    pub(super) object: Option<(Arc<Client>, Path)>,
    /// Present for a file that may be renamed while it is read.
    pub(super) moving: Option<Store>,
    pub(super) meter: Meter,
    pub file: Pinned,
    /// All of the file, if it has been fetched already.
    pub whole: Option<Bytes>,
}

impl FileReader {
    /// Starts to read, and goes on whether or not the future is polled. The reader has `lead` bytes to decode first.
    pub fn start(&self, wanted: Vec<Range<u64>>, lead: u64) -> BoxFuture<'static, Result<Vec<Bytes>>> {
        if wanted.iter().any(|range| range.start > range.end || range.end > self.file.size) {
            return ready(exec_err!("the file is corrupt: it refers to bytes beyond its end")).boxed();
        }
        if let Some(whole) = self.whole.clone().or(wanted.is_empty().then(Bytes::new)) {
            return ready(Ok(wanted.iter().map(|it| whole.slice(it.start as usize..it.end as usize)).collect()))
                .boxed();
        }
        let reader = self.clone();
        if let Some(store) = self.moving.clone() {
            return async move { moving::read(&store, &reader.file, &wanted).await }.boxed();
        }
        let Some((client, key)) = self.object.clone() else {
            self.meter.count(|cost| cost.bytes += wanted.iter().map(|range| range.end - range.start).sum::<u64>());
            let read = transport::spawn_blocking(move || local::read(&reader.file, &wanted));
            return async { read.await.map_err(|cause| exec_datafusion_err!("{cause}"))? }.boxed();
        };
        let fetch = async move {
            let requests = ranges::requests(&wanted, lead);
            let answers = try_join_all(requests.iter().map(|range| reader.get(&client, &key, range.clone())));
            let answers = reader.meter.watch(answers).await?;
            Ok(wanted.iter().map(|range| ranges::assemble(range, &requests, &answers)).collect())
        };
        transport::spawn(fetch).boxed()
    }

    pub async fn range(&self, range: Range<u64>) -> Result<Bytes> {
        Ok(self.start(vec![range], ranges::ORDINARY_LEAD).await?.swap_remove(0))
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
