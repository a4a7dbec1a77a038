//! Seeded files in each of Parquet's encodings, read in patches, against the arrays that they were written from.

use arrow::array::{Array, ArrayRef, BooleanArray, Int64Array};
use arrow::buffer::BooleanBuffer;
use arrow::compute::{cast, filter};
use arrow::datatypes::{DataType, TimeUnit};
use datafusion::execution::TaskContext;
use datafusion::prelude::SessionConfig;
use fastrand::Rng;
use parquet::basic::{Compression, Encoding};
use parquet::file::properties::WriterVersion;

use super::*;
use crate::{Config, RowMask};

const SEEDS: u64 = 300;

fn column(random: &mut Rng, rows: usize) -> (ArrayRef, &'static [Encoding]) {
    use DataType::*;
    const WHOLE: &[Encoding] = &[Encoding::PLAIN, Encoding::DELTA_BINARY_PACKED, Encoding::BYTE_STREAM_SPLIT];
    const TEXT: &[Encoding] = &[Encoding::PLAIN, Encoding::DELTA_BYTE_ARRAY, Encoding::DELTA_LENGTH_BYTE_ARRAY];
    const OTHER: &[Encoding] = &[Encoding::PLAIN, Encoding::BYTE_STREAM_SPLIT];
    let kinds: [(DataType, _); 13] = [
        (Int8, WHOLE),
        (Int32, WHOLE),
        (Int64, WHOLE),
        (UInt64, WHOLE),
        (Date32, WHOLE),
        (Timestamp(TimeUnit::Microsecond, None), WHOLE),
        (Decimal128(7, 2), WHOLE),
        (Decimal128(15, 2), WHOLE),
        (Decimal128(30, 2), OTHER),
        (Float32, OTHER),
        (Float64, OTHER),
        (Utf8, TEXT),
        (Boolean, &[Encoding::PLAIN, Encoding::RLE]),
    ];
    let (kind, encodings) = random.choice(kinds).unwrap();
    let (distinct, longest_run) = (1 << random.u32(..12), 1 << random.u32(..6));
    let (nulls, scale) = (*random.choice(&[0, 0, 1, 5, 10]).unwrap(), *random.choice(&[1, 1, 1 << 50]).unwrap());
    let run = |_| {
        let value = (random.u32(..10) >= nulls).then(|| random.i64(-distinct / 2..=distinct / 2) * scale);
        std::iter::repeat_n(value, random.usize(1..=longest_run))
    };
    let numbers: Int64Array = (0..).flat_map(run).take(rows).collect_vec().into();
    (cast(&numbers, &kind).unwrap(), encodings)
}

fn file(random: &mut Rng, array: &ArrayRef, encodings: &[Encoding]) -> Vec<u8> {
    let properties = WriterProperties::builder()
        .set_writer_version(if random.bool() { WriterVersion::PARQUET_1_0 } else { WriterVersion::PARQUET_2_0 })
        .set_compression(if random.bool() { Compression::SNAPPY } else { Compression::UNCOMPRESSED })
        .set_encoding(*random.choice(encodings).unwrap())
        .set_dictionary_enabled(random.u8(..4) > 0)
        .set_dictionary_page_size_limit(1 << random.u32(6..20))
        .set_write_batch_size(random.usize(1..200))
        .set_data_page_row_count_limit(random.usize(1..2000))
        .set_max_row_group_row_count(Some(random.usize(500..4000)));
    let is_nullable = array.null_count() > 0 || random.bool();
    let batch = RecordBatch::try_from_iter_with_nullable([("c", Arc::clone(array), is_nullable)]).unwrap();
    let mut writer = ArrowWriter::try_new(Vec::new(), batch.schema(), Some(properties.build())).unwrap();
    writer.write(&batch).unwrap();
    writer.into_inner().unwrap()
}

fn request(table: &Table) -> ReadRequest {
    ReadRequest { layout: table.layout(), splits: encode_splits(&table.splits(&[0], None).unwrap()), columns: vec![0] }
}

#[tokio::test]
async fn any_rows_of_any_batches_read_as_they_were_written() {
    let (mut f, mut coded_batches) = (Fixture::new(), 0);
    for seed in 0..SEEDS {
        let random = &mut Rng::with_seed(seed);
        let rows = random.usize(..3000);
        let (array, encodings) = column(random, rows);
        f.write(&format!("{seed}.parquet"), file(random, &array, encodings));
        let config = Config { transit_bytes: 1 << 22, cache_bytes: seed % 2 * (1 << 24), ..Config::default() };
        f.storage = Storage::with_config(Access::Anywhere, config).unwrap();
        let table = f.open(&format!("$/{seed}.parquet")).await.unwrap();
        let array = cast(&array, table.schema().field(0).data_type()).unwrap();
        let context =
            TaskContext::default().with_session_config(SessionConfig::new().with_batch_size(random.usize(20..700)));
        let context = Arc::new(context);
        for skipped_in_ten in [random.u8(..10), 0] {
            let (mut batches, mut start) = (f.storage.read(request(&table), Arc::clone(&context)).unwrap(), 0);
            while let Some(mut batch) = batches.try_next().await.unwrap() {
                let written = array.slice(start, batch.num_rows());
                start += batch.num_rows();
                if random.u8(..10) < skipped_in_ten {
                    continue;
                }
                coded_batches += usize::from(batch.coded(0).unwrap().is_some());
                let share = random.u8(..=10);
                let mask = BooleanBuffer::collect_bool(written.len(), |_| random.u8(..10) < share);
                let some = batch.take(&[0], Some(&RowMask::new(mask.clone()))).unwrap();
                assert_eq!(some.column(0), &filter(&written, &BooleanArray::new(mask, None)).unwrap(), "seed {seed}");
                assert_eq!(batch.into_batch().unwrap().column(0), &written, "seed {seed}");
            }
            assert_eq!(start, rows, "seed {seed}");
        }
    }
    assert!(coded_batches > SEEDS as usize, "only {coded_batches} batches kept their codes");
}

#[tokio::test]
async fn a_damaged_page_gives_other_values_or_an_error_that_names_the_file() {
    let (f, mut errors) = (Fixture::new(), 0);
    for seed in 0..SEEDS {
        let random = &mut Rng::with_seed(seed);
        let (array, encodings) = column(random, 500);
        let (mut bytes, name) = (file(random, &array, encodings), format!("{seed}.parquet"));
        let place = random.usize(4..bytes.len() / 4);
        bytes[place] ^= 1 << random.u8(..8);
        f.write(&name, bytes);
        if let Err(error) = f.dump(&format!("$/{name}")).await {
            assert!(error.to_string().contains(&name), "seed {seed}: {error}");
            errors += 1;
        }
    }
    assert!(errors > SEEDS / 10, "only {errors} files were refused");
}
