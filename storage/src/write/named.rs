//! A write to one named file. Tasks encode its parts in parallel, and they are joined here without being decoded.

use std::ops::Range;

use bytes::{Buf, Bytes};
use datafusion::common::{Result, exec_err, plan_err};
use parquet::column::writer::ColumnCloseResult;
use parquet::file::FOOTER_SIZE;
use parquet::file::metadata::{FooterTail, ParquetMetaData, ParquetMetaDataReader, RowGroupMetaData};
use parquet::file::reader::{ChunkReader, Length};
use parquet::file::writer::SerializedFileWriter;

use super::commit::Write;
use super::encoder::{Encoder, parquet_writer};
use super::files::Files;
use super::shape::Shape;
use super::sink::Staged;
use super::staging::Staging;
use super::target::Mode;
use super::upload::Upload;
use crate::formats::Kind;

const COPY_BYTES: u64 = 8 << 20;
/// S3 copies no more in one request, and a copy is the only way to give an object its name.
const LARGEST_IN_S3: u64 = 5 << 30;

pub fn exists<T>(path: &str) -> Result<T> {
    plan_err!("{path} already exists; add OPTIONS ('overwrite' 'true') to replace it")
}

/// Gives the path of a hidden file that holds all the rows.
pub async fn join_parts(write: &Write, shape: &Shape, parts: &[Staged]) -> Result<String> {
    let (files, staging, schema) = (write.files(), &write.staging, shape.in_files()?.1);
    if staging.area.starts_with("s3://") && parts.iter().map(|part| part.bytes).sum::<u64>() > LARGEST_IN_S3 {
        return exec_err!("one named file in S3 can have at most 5 GiB; write to a folder");
    }
    staging.verify(files, parts).await?;
    if let ([only], Kind::Parquet | Kind::Json) = (parts, shape.encoding.kind) {
        return Ok(staging.file(&only.name));
    }
    let path = staging.file("whole.tmp");
    let mut upload = Upload::new(files, path.clone())?;
    if shape.encoding.kind == Kind::Parquet {
        let (mut writer, _) = parquet_writer(shape.encoding.compression, &schema)?.into_serialized_writer()?;
        for part in parts {
            let path = staging.file(&part.name);
            for group in footer(files, &path, part.bytes).await?.row_groups() {
                append_group(&mut writer, group, &Window::of(files, &path, group).await?)?;
                upload.push(std::mem::take(writer.inner_mut()).into()).await?;
            }
        }
        upload.push(writer.into_inner()?.into()).await?;
    } else {
        upload.push(Encoder::new(&shape.encoding, &schema)?.finish().await?).await?;
        for part in parts {
            for range in ranges(part.bytes) {
                upload.push(files.range(&staging.file(&part.name), range).await?).await?;
            }
        }
    }
    upload.finish().await?;
    Ok(path)
}

/// Gives the joined file its name, and then removes what this write and any dead one have left.
pub async fn commit(write: &Write, joined: &str) -> Result<()> {
    let (files, staging, path) = (write.files(), &write.staging, &write.target.log.folder);
    match write.target.mode {
        Mode::Replace if !files.rename(joined, path).await? => return exec_err!("{joined} was written, but is gone"),
        Mode::Create => match files.copy_if_new(joined, path).await {
            Ok(true) => {}
            // A request that was sent again may have met its own first try.
            _ if have_same_bytes(files, joined, path).await? => {}
            outcome => return outcome.and(exists(path)),
        },
        _ => {}
    }
    let sweep = async {
        for dead in staging.dead_neighbours(files, &files.list(&staging.area).await?).await? {
            Staging::of(&staging.area, dead).remove(files).await?;
        }
        Result::<()>::Ok(())
    };
    // The write has succeeded whatever comes of these, and a later one will try again.
    _ = sweep.await;
    _ = staging.remove(files).await;
    Ok(())
}

async fn have_same_bytes(files: &Files, one: &str, other: &str) -> Result<bool> {
    let size = files.size(one).await?;
    let Some(size) = files.size(other).await?.filter(|&other| size == Some(other)) else { return Ok(false) };
    for range in ranges(size) {
        if files.range(one, range.clone()).await? != files.range(other, range).await? {
            return Ok(false);
        }
    }
    Ok(true)
}

fn ranges(size: u64) -> impl Iterator<Item = Range<u64>> {
    (0..size).step_by(COPY_BYTES as usize).map(move |start| start..size.min(start + COPY_BYTES))
}

async fn footer(files: &Files, path: &str, size: u64) -> Result<ParquetMetaData> {
    let end = size - FOOTER_SIZE as u64;
    let length = FooterTail::try_from(&files.range(path, end..size).await?[..])?.metadata_length();
    Ok(ParquetMetaDataReader::decode_metadata(&files.range(path, end.saturating_sub(length as u64)..end).await?)?)
}

fn append_group(writer: &mut SerializedFileWriter<Vec<u8>>, group: &RowGroupMetaData, bytes: &Window) -> Result<()> {
    let mut appended = writer.next_row_group()?;
    for column in group.columns() {
        let chunk = ColumnCloseResult {
            bytes_written: column.compressed_size() as u64,
            rows_written: group.num_rows() as u64,
            metadata: column.clone(),
            bloom_filter: None,
            column_index: None,
            offset_index: None,
        };
        appended.append_column(bytes, chunk)?;
    }
    Ok(appended.close().map(drop)?)
}

/// The bytes of one row group, addressed as they are in their file.
struct Window {
    start: u64,
    bytes: Bytes,
}

impl Window {
    async fn of(files: &Files, path: &str, group: &RowGroupMetaData) -> Result<Window> {
        let ranges = group.columns().iter().map(|column| column.byte_range());
        let (start, end) = ranges.fold((u64::MAX, 0), |(start, end), (at, size)| (at.min(start), (at + size).max(end)));
        Ok(Window { start, bytes: files.range(path, start..end).await? })
    }
}

impl Length for Window {
    fn len(&self) -> u64 {
        self.start + self.bytes.len() as u64
    }
}

impl ChunkReader for Window {
    type T = bytes::buf::Reader<Bytes>;

    fn get_read(&self, start: u64) -> parquet::errors::Result<Self::T> {
        Ok(self.get_bytes(start, (self.len() - start) as usize)?.reader())
    }

    fn get_bytes(&self, start: u64, length: usize) -> parquet::errors::Result<Bytes> {
        self.bytes.get_bytes(start - self.start, length)
    }
}
