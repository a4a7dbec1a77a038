//! Reads splits of a text file.
//!
//! A split nominally covers an equal share of the file's bytes. Each of its ends is moved on to the start of a row, by
//! a rule that looks only at the bytes from there, so two neighbours agree without talking. A split must end between
//! rows, which proves that the next one starts at a row, given that this one did.

use std::ops::Range;

use arrow::array::RecordBatch;
use async_stream::try_stream;
use datafusion::common::{DataFusionError, Result, exec_datafusion_err};
use futures::{Stream, StreamExt, TryStreamExt};

use super::text::{Fault, MAX_ROW_BYTES, Window};
use super::{FileScan, Options};
use crate::store::Unavailable;

/// Enough to find nearly any row's start in one request.
const LOOKAHEAD_BYTES: u64 = 320 << 10;

/// The rows of one file.
pub trait Rows: Send + Sync {
    /// The first place where a row is known to start, in bytes that begin anywhere. More bytes never change a `Some`.
    fn boundary(&self, bytes: &[u8]) -> Option<usize>;

    /// The whole rows at the start of the window and the bytes that they take. The last window is all consumed.
    fn decode(&self, window: &Window, place: Place) -> Result<(Vec<RecordBatch>, usize), Fault>;
}

/// Where in its file a range lies.
#[derive(Clone, Copy)]
pub struct Place {
    pub starts_file: bool,
    pub ends_file: bool,
}

pub fn read<'a>(
    rows: impl Rows + 'a,
    options: &'a Options,
    scan: &'a FileScan,
) -> impl Stream<Item = Result<RecordBatch>> + Send + 'a {
    try_stream! {
        for run in scan.groups.chunk_by(|a, b| a + 1 == *b) {
            let (start, end) = (boundary(&rows, scan, run[0]), boundary(&rows, scan, run[run.len() - 1] + 1));
            let (start, end) = futures::try_join!(start, end)?;
            if start > end {
                Err(first_error(&rows, options, scan, unsplittable(end)).await)?;
            }
            let is_whole = (start, end) == (0, scan.reader.file.size);
            let mut batches = batches(&rows, options, scan, start..end).boxed();
            while let Some(batch) = batches.next().await {
                yield match batch {
                    Ok(batch) => batch,
                    Err(error) if is_whole || Unavailable::find(&error).is_some() => Err(error)?,
                    Err(_) => Err(first_error(&rows, options, scan, unsplittable(start)).await)?,
                };
            }
        }
    }
}

/// Where the split with this number really starts.
async fn boundary(rows: &impl Rows, scan: &FileScan<'_>, group: usize) -> Result<u64> {
    let (size, groups) = (scan.reader.file.size, scan.member.summary.group_rows.len());
    if group == 0 || group == groups {
        return Ok(if group == 0 { 0 } else { size });
    }
    let nominal = size / groups as u64 * group as u64;
    let mut length = LOOKAHEAD_BYTES;
    loop {
        let end = size.min(nominal + length);
        match rows.boundary(&scan.reader.range(nominal..end).await?) {
            Some(offset) => return Ok(nominal + offset as u64),
            None if end == size => return Ok(size),
            None if length > MAX_ROW_BYTES as u64 => return Err(unsplittable(nominal)),
            None => length *= 4,
        }
    }
}

fn unsplittable(offset: u64) -> DataFusionError {
    exec_datafusion_err!(
        "cannot tell where rows start near byte {offset}; set the option split_bytes above the size of the file"
    )
}

/// A split knows neither its line numbers nor whether a fault before it misled it, so the file is read from its start.
async fn first_error(
    rows: &impl Rows,
    options: &Options,
    scan: &FileScan<'_>,
    otherwise: DataFusionError,
) -> DataFusionError {
    let whole = batches(rows, options, scan, 0..scan.reader.file.size);
    whole.try_for_each(|_| async { Ok(()) }).await.err().unwrap_or(otherwise)
}

fn batches<'a>(
    rows: &'a impl Rows,
    options: &'a Options,
    scan: &'a FileScan,
    range: Range<u64>,
) -> impl Stream<Item = Result<RecordBatch>> + Send + 'a {
    try_stream! {
        let place = Place { starts_file: range.start == 0, ends_file: range.end == scan.reader.file.size };
        let mut window = Window::open(&scan.reader, options, range)?;
        let mut consumed = 0;
        while !window.is_last {
            window.advance(consumed).await?;
            let batches;
            (batches, consumed) = rows.decode(&window, place).map_err(|fault| window.locate(fault))?;
            for batch in batches {
                yield batch;
            }
        }
    }
}
