//! Sends one file to a store: whole if it is small, and otherwise in parts while the rest is still being made.

use std::sync::Arc;

use bytes::Bytes;
use datafusion::common::Result;
use futures::FutureExt;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt, PutPayload, WriteMultipart};

use super::files::Files;

/// S3 takes 10,000 parts of at least 5 MiB.
const PART_BYTES: usize = 8 << 20;
const PARTS_IN_FLIGHT: usize = 3;

/// The file appears whole when it is finished, or never.
pub struct Upload {
    files: Files,
    objects: Arc<dyn ObjectStore>,
    key: Path,
    path: String,
    pub size: u64,
    /// All that has been pushed, until that is too much for one request.
    start: Vec<Bytes>,
    parts: Option<WriteMultipart>,
}

impl Upload {
    pub fn new(files: &Files, path: String) -> Result<Upload> {
        let (objects, key) = files.locate(&path)?;
        Ok(Upload { files: files.clone(), objects, key, path, size: 0, start: Vec::new(), parts: None })
    }

    pub fn memory_bytes(&self) -> usize {
        self.size.min(((PARTS_IN_FLIGHT + 1) * PART_BYTES) as u64) as usize
    }

    pub async fn push(&mut self, bytes: Bytes) -> Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        self.size += bytes.len() as u64;
        self.start.push(bytes);
        if self.parts.is_none() && self.size > PART_BYTES as u64 {
            let upload = self.files.ask("write", &self.path, self.objects.put_multipart(&self.key)).await?;
            self.parts = Some(WriteMultipart::new_with_chunk_size(upload, PART_BYTES));
        }
        let Some(parts) = &mut self.parts else { return Ok(()) };
        self.start.drain(..).for_each(|bytes| parts.put(bytes));
        self.files.ask("write", &self.path, parts.wait_for_capacity(PARTS_IN_FLIGHT)).await
    }

    pub async fn finish(mut self) -> Result<()> {
        let sent = match self.parts.take() {
            Some(parts) => parts.finish().boxed(),
            None => self.objects.put(&self.key, PutPayload::from_iter(self.start.drain(..))).boxed(),
        };
        self.files.ask("write", &self.path, sent).await.map(drop)
    }
}

impl Drop for Upload {
    /// S3 keeps the parts of an upload, and charges for them, until it is aborted.
    fn drop(&mut self) {
        if let Some(parts) = self.parts.take() {
            super::in_background(parts.abort());
        }
    }
}
