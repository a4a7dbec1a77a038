//! The executor's half of a write: one attempt's rows become hidden files, and a report of them.

use std::fmt;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StringArray, UInt64Array};
use arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef, UInt64Type};
use bytes::Bytes;
use datafusion::common::{Result, exec_err, internal_datafusion_err};
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryLimit, MemoryReservation};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use futures::StreamExt;
use itertools::{Itertools, izip};
use serde::{Deserialize, Serialize};
use tokio::task::JoinSet;

use super::encoder::Encoder;
use super::files::Files;
use super::names::WriteId;
use super::shape::Shape;
use super::sorter::Sorter;
use super::staging::Staging;
use super::upload::Upload;
use crate::{Storage, StoreOptions, values};

/// A file is ended here, well below the 5 GiB that S3 copies in one request.
const FILE_BYTES: u64 = 512 << 20;
/// Rows of several partitions wait in at most this much memory, and in at most a part of the executor's.
const SORTER_BYTES: usize = 256 << 20;
const SORTER_SHARE: usize = 8;
/// Ending a file takes a round trip or a sync, which the next files need not wait for.
const FILES_CLOSING: usize = 16;

/// Where a query's rows go, in a form that can travel to executors.
#[derive(Clone, Serialize, Deserialize)]
pub struct Sink {
    pub(super) shape: Shape,
    pub(super) store: StoreOptions,
    /// Without it the rows are encoded and thrown away.
    pub(super) staging: Option<Staging>,
    /// What the statement named.
    pub(super) location: String,
}

/// A hidden file of a committed attempt.
#[derive(Clone, Debug)]
pub struct Staged {
    pub(super) name: String,
    /// The partition folders that it belongs in, joined by `/`.
    pub(super) folders: String,
    pub rows: u64,
    pub(super) bytes: u64,
}

impl Sink {
    pub fn encode(&self) -> Bytes {
        serde_json::to_vec(self).expect("a sink has only text for keys").into()
    }

    /// The places of the partition columns among the input's.
    pub fn partitioned_by(&self) -> &[usize] {
        &self.shape.partitioned_by
    }

    /// A sink that does all the work of this one, but stores nothing.
    pub fn discarding(self) -> Sink {
        Sink { staging: None, ..self }
    }
}

impl fmt::Display for Sink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Write {} to {}", self.shape.encoding.full_extension(), self.location)?;
        if let (Ok(fields), [_, ..]) = (self.shape.fields(), self.partitioned_by()) {
            write!(f, " by {}", self.partitioned_by().iter().map(|&place| fields[place].name()).format(", "))?;
        }
        if self.staging.is_none() { f.write_str(", discarding the files") } else { Ok(()) }
    }
}

impl Staged {
    /// The columns of a write's result, which has a row for each file.
    pub fn schema() -> SchemaRef {
        let text = ["file", "folders"].map(|name| Field::new(name, DataType::Utf8, true));
        let counts = ["rows", "bytes"].map(|name| Field::new(name, DataType::UInt64, true));
        Arc::new(Schema::new([text, counts].concat()))
    }

    pub fn from_batch(batch: &RecordBatch) -> Vec<Staged> {
        let text = |place: usize| batch.column(place).as_string::<i32>().iter().map(Option::unwrap_or_default);
        let count = |place: usize| batch.column(place).as_primitive::<UInt64Type>().values();
        izip!(text(0), text(1), count(2), count(3))
            .map(|(name, folders, &rows, &bytes)| Staged { name: name.into(), folders: folders.into(), rows, bytes })
            .collect()
    }

    fn to_batch(all: &[Staged]) -> Result<RecordBatch> {
        let columns: Vec<ArrayRef> = vec![
            Arc::new(StringArray::from_iter_values(all.iter().map(|file| &file.name))),
            Arc::new(StringArray::from_iter_values(all.iter().map(|file| &file.folders))),
            Arc::new(UInt64Array::from_iter_values(all.iter().map(|file| file.rows))),
            Arc::new(UInt64Array::from_iter_values(all.iter().map(|file| file.bytes))),
        ];
        Ok(RecordBatch::try_new(Self::schema(), columns)?)
    }
}

impl Storage {
    /// Writes `input` as an [encoded sink](Sink::encode) says, and gives the files in the order of their rows.
    pub async fn write(
        &self,
        sink: &[u8],
        mut input: SendableRecordBatchStream,
        context: &TaskContext,
    ) -> Result<RecordBatch> {
        let sink: Sink = serde_json::from_slice(sink).map_err(|cause| internal_datafusion_err!("bad sink: {cause}"))?;
        let (pool, batch_rows) = (context.memory_pool(), context.session_config().batch_size());
        let (fields, (stored, schema)) = (sink.shape.fields()?, sink.shape.in_files()?);
        let keys = sink.partitioned_by().to_vec();
        let mut sorter = Sorter::new(keys.iter().map(|&place| fields[place].name().clone()).collect(), batch_rows);
        let waiting = MemoryConsumer::new("rows waiting for their partition").with_can_spill(true).register(pool);
        let most_waiting = match pool.memory_limit() {
            MemoryLimit::Finite(bytes) => SORTER_BYTES.min(bytes / SORTER_SHARE),
            _ => SORTER_BYTES,
        };
        let memory = MemoryConsumer::new("files being written").register(pool);
        let mut attempt = Attempt::new(Files::new(self.store.with(&sink.store)), sink, Arc::clone(&schema), memory);
        while let Some(batch) = input.next().await {
            let columns = conform(&batch?, &fields)?;
            let pick = |places: &[usize]| places.iter().map(|&place| Arc::clone(&columns[place])).collect_vec();
            let rows = RecordBatch::try_new(Arc::clone(&schema), pick(&stored))?;
            if keys.is_empty() {
                attempt.write("", &rows).await?;
                continue;
            }
            sorter.push(&pick(&keys), rows)?;
            if sorter.bytes > most_waiting || waiting.try_resize(sorter.bytes).is_err() {
                waiting.resize(sorter.bytes);
                attempt.write_all(&mut sorter).await?;
                waiting.free();
            }
        }
        attempt.write_all(&mut sorter).await?;
        Staged::to_batch(&attempt.finish().await?)
    }
}

fn conform(batch: &RecordBatch, fields: &Fields) -> Result<Vec<ArrayRef>> {
    let column = |(array, field): (&ArrayRef, &Arc<Field>)| match values::convert(array, field)? {
        array if field.is_nullable() || array.logical_null_count() == 0 => Ok(array),
        _ => exec_err!("column {} is NOT NULL, but a row has no value for it", field.name()),
    };
    batch.columns().iter().zip(fields).map(column).collect()
}

/// Has one file open at a time, however many partitions there are.
struct Attempt {
    files: Files,
    sink: Sink,
    schema: SchemaRef,
    /// Keeps this attempt's names apart from those of a repeat or a rival.
    id: WriteId,
    memory: MemoryReservation,
    open: Option<OpenFile>,
    closing: JoinSet<Result<()>>,
    written: Vec<Staged>,
}

struct OpenFile {
    report: Staged,
    encoder: Encoder,
    upload: Option<Upload>,
}

impl OpenFile {
    fn memory_bytes(&self) -> usize {
        self.encoder.memory_bytes() + self.upload.as_ref().map_or(0, Upload::memory_bytes)
    }
}

async fn send(upload: &mut Option<Upload>, report: &mut Staged, bytes: Bytes) -> Result<()> {
    report.bytes += bytes.len() as u64;
    let Some(upload) = upload else { return Ok(()) };
    upload.push(bytes).await
}

impl Attempt {
    fn new(files: Files, sink: Sink, schema: SchemaRef, memory: MemoryReservation) -> Attempt {
        let (id, closing) = (WriteId::random(), JoinSet::new());
        Attempt { files, sink, schema, id, memory, open: None, closing, written: Vec::new() }
    }

    async fn write_all(&mut self, sorter: &mut Sorter) -> Result<()> {
        let open = self.open.as_ref().map(|file| file.report.folders.clone());
        for sorted in sorter.drain(open.as_deref()) {
            let (folders, rows) = sorted?;
            self.write(&folders, &rows).await?;
            // This loop would otherwise keep its thread, and could not be cancelled, for as long as it has rows.
            tokio::task::yield_now().await;
        }
        Ok(())
    }

    async fn write(&mut self, folders: &str, rows: &RecordBatch) -> Result<()> {
        if rows.num_rows() == 0 {
            return Ok(());
        }
        if let Some(file) = self.open.take_if(|file| file.report.folders != folders || file.report.bytes > FILE_BYTES) {
            self.close(file).await?;
        }
        let mut file = self.open.take().map_or_else(|| self.start(folders), Ok)?;
        file.report.rows += rows.num_rows() as u64;
        file.encoder.write(rows)?;
        if self.memory.try_resize(file.memory_bytes()).is_err() {
            file.encoder.end_group()?;
            self.wait_until_closing(0).await?;
        }
        send(&mut file.upload, &mut file.report, file.encoder.take().await?).await?;
        // What is left is the least that any progress takes.
        self.memory.resize(file.memory_bytes());
        self.open = Some(file);
        Ok(())
    }

    fn start(&self, folders: &str) -> Result<OpenFile> {
        // No reader's pattern for data files matches this name.
        let name = format!("{}-{}.tmp", self.id, self.written.len());
        let upload = self.sink.staging.as_ref().map(|staging| Upload::new(&self.files, staging.file(&name)));
        Ok(OpenFile {
            report: Staged { name, folders: folders.to_owned(), rows: 0, bytes: 0 },
            encoder: Encoder::new(&self.sink.shape.encoding, &self.schema)?,
            upload: upload.transpose()?,
        })
    }

    async fn close(&mut self, OpenFile { mut report, encoder, mut upload }: OpenFile) -> Result<()> {
        send(&mut upload, &mut report, encoder.finish().await?).await?;
        self.written.push(report);
        let Some(upload) = upload else { return Ok(()) };
        let fits = self.memory.try_resize(upload.memory_bytes()).is_ok();
        self.memory.resize(upload.memory_bytes());
        let memory = self.memory.take();
        self.closing.spawn(async move {
            let _memory = memory;
            upload.finish().await
        });
        self.wait_until_closing(if fits { FILES_CLOSING } else { 0 }).await
    }

    async fn wait_until_closing(&mut self, most: usize) -> Result<()> {
        while self.closing.len() > most
            && let Some(closed) = self.closing.join_next().await
        {
            closed.map_err(|cause| internal_datafusion_err!("an upload stopped: {cause}"))??;
        }
        Ok(())
    }

    async fn finish(mut self) -> Result<Vec<Staged>> {
        if let Some(file) = self.open.take() {
            self.close(file).await?;
        }
        self.wait_until_closing(0).await?;
        Ok(self.written.clone())
    }
}

impl Drop for Attempt {
    /// An attempt that outlives its write has left files that the coordinator can no longer find.
    fn drop(&mut self) {
        let Some(staging) = self.sink.staging.take() else { return };
        let (files, mut closing) = (self.files.clone(), std::mem::take(&mut self.closing));
        super::in_background(async move {
            while closing.join_next().await.is_some() {}
            staging.remove_if_ended(&files).await
        });
    }
}
