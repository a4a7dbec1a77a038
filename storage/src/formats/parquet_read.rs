//! Decodes row groups of a Parquet file whose footer is already known.
//!
//! The decoder asks for the wanted column chunks of one row group at a time, and lets them go before the next.

use arrow::array::RecordBatch;
use async_stream::try_stream;
use datafusion::common::{Result, exec_err, internal_err};
use futures::Stream;
use parquet::DecodeResult;
use parquet::arrow::ProjectionMask;
use parquet::arrow::push_decoder::{ParquetPushDecoder, ParquetPushDecoderBuilder};

use super::FileScan;

pub fn read<'a>(scan: &'a FileScan) -> impl Stream<Item = Result<RecordBatch>> + Send + 'a {
    try_stream! {
        let mut decoder = decoder(scan)?;
        let mut rows = 0;
        loop {
            match decoder.try_decode()? {
                DecodeResult::NeedsData(ranges) => {
                    let chunks = scan.reader.ranges(&ranges).await?;
                    decoder.push_ranges(ranges, chunks)?;
                }
                DecodeResult::Data(batch) => {
                    rows += batch.num_rows() as u64;
                    yield batch;
                }
                DecodeResult::Finished => break,
            }
        }
        let expected: u64 = scan.groups.iter().map(|&group| scan.member.summary.group_rows[group]).sum();
        if rows != expected {
            exec_err!("the file is corrupt: its footer promises {expected} rows where there are {rows}")?;
        }
    }
}

fn decoder(scan: &FileScan) -> Result<ParquetPushDecoder> {
    let Some(footer) = &scan.member.summary.footer else { return internal_err!("a Parquet file has no footer") };
    let builder = ParquetPushDecoderBuilder::new_with_metadata(footer.arrow.clone())
        .with_projection(ProjectionMask::roots(footer.arrow.parquet_schema(), scan.places()))
        .with_row_groups(scan.groups.clone())
        .with_batch_size(scan.batch_rows);
    Ok(builder.build()?)
}
