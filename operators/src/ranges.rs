//! Divides rows by their place in a sort order, so that sorting each bucket sorts the whole.

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::SortOptions;
use arrow::row::{RowConverter, Rows, SortField};
use bytes::Bytes;
use datafusion::common::Result;

#[derive(Clone, PartialEq, prost::Message)]
pub struct Ranges {
    #[prost(bool, repeated, tag = "1")]
    descending: Vec<bool>,
    #[prost(bool, repeated, tag = "2")]
    nulls_first: Vec<bool>,
    /// The least key of each bucket but the first, in Arrow's row format, whose bytes sort as the keys do.
    #[prost(bytes = "bytes", repeated, tag = "3")]
    bounds: Vec<Bytes>,
}

impl Ranges {
    /// At most `buckets` ranges that hold equal shares of a sample of the keys.
    pub fn from_sample(order: &[SortOptions], sample: &[RecordBatch], buckets: u32) -> Result<Self> {
        let (descending, nulls_first) = order.iter().map(|key| (key.descending, key.nulls_first)).unzip();
        let mut ranges = Self { descending, nulls_first, bounds: Vec::new() };
        let mut keys = Vec::new();
        for batch in sample {
            keys.extend(ranges.to_rows(batch.columns())?.iter().map(|row| Bytes::copy_from_slice(row.data())));
        }
        keys.sort_unstable();
        let buckets = buckets as usize;
        ranges.bounds = (1..buckets).filter_map(|bucket| keys.get(bucket * keys.len() / buckets).cloned()).collect();
        Ok(ranges)
    }

    pub(crate) fn buckets_of(&self, keys: &[ArrayRef]) -> Result<Vec<u32>> {
        let bucket = |key: &[u8]| self.bounds.partition_point(|bound| &bound[..] <= key) as u32;
        Ok(self.to_rows(keys)?.iter().map(|row| bucket(row.data())).collect())
    }

    fn to_rows(&self, keys: &[ArrayRef]) -> Result<Rows> {
        let fields =
            itertools::izip!(keys, &self.descending, &self.nulls_first).map(|(key, &descending, &nulls_first)| {
                SortField::new_with_options(key.data_type().clone(), SortOptions { descending, nulls_first })
            });
        Ok(RowConverter::new(fields.collect())?.convert_columns(keys)?)
    }
}
