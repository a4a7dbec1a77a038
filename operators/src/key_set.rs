//! The keys of a finished stage, in a form that quickly rules out rows which cannot join with it.

use arrow::array::{Array, ArrayRef};
use arrow::buffer::BooleanBuffer;
use datafusion::common::hash_utils::{QualityRandomState, with_hashes};
use datafusion::common::{Result, internal_datafusion_err};

use crate::integers::{extremes, integers};

/// A bitmap this large still fits in the last-level cache.
const SMALL_BITMAP_BITS: u64 = 64 << 20;
const BITMAP_BITS_PER_KEY: u64 = 128;
/// With four bits set in one word, this lets through under one stranger in a hundred.
const BLOOM_BITS_PER_KEY: usize = 16;
const BLOOM_HASH: QualityRandomState = QualityRandomState::with_seed(0xb100);

pub(crate) enum KeySet {
    /// Exact: one bit for each value from `min` up.
    Bitmap {
        min: i64,
        words: Vec<u64>,
    },
    Bloom {
        words: Vec<u64>,
    },
}

impl KeySet {
    pub fn new(keys: &ArrayRef) -> Result<Self> {
        if let Some(keys) = integers(keys) {
            let (min, max) = extremes(&keys).unwrap_or_default();
            let span = max.abs_diff(min);
            if span < SMALL_BITMAP_BITS.max(BITMAP_BITS_PER_KEY * keys.len() as u64) {
                let mut words = vec![0_u64; span as usize / 64 + 1];
                for offset in keys.iter().flatten().map(|key| key.abs_diff(min)) {
                    words[offset as usize / 64] |= 1 << (offset % 64);
                }
                return Ok(Self::Bitmap { min, words });
            }
        }
        let mut words = vec![0_u64; (keys.len() * BLOOM_BITS_PER_KEY / 64).next_power_of_two()];
        with_hashes([keys], &BLOOM_HASH, |hashes| {
            for &hash in hashes {
                let (word, bits) = bloom_bits(hash, words.len());
                words[word] |= bits;
            }
            Ok(())
        })?;
        Ok(Self::Bloom { words })
    }

    pub fn bytes(&self) -> usize {
        let (Self::Bitmap { words, .. } | Self::Bloom { words }) = self;
        size_of_val(words.as_slice())
    }

    /// Marks at least the rows whose key is in the set. NULL never is, so this cannot serve a join where NULLs match.
    pub fn may_contain(&self, keys: &ArrayRef) -> Result<BooleanBuffer> {
        let found = match self {
            Self::Bitmap { min, words } => {
                let keys = integers(keys).ok_or_else(|| internal_datafusion_err!("a key filter's types differ"))?;
                mark(keys.values(), |key| {
                    // A key below `min` wraps to an offset past the end, so one bounds check covers both ends.
                    let offset = key.wrapping_sub(*min).cast_unsigned();
                    words.get((offset / 64) as usize).copied().unwrap_or(0) >> (offset % 64) & 1 == 1
                })
            }
            Self::Bloom { words } => with_hashes([keys], &BLOOM_HASH, |hashes| {
                Ok(mark(hashes, |hash| {
                    let (word, bits) = bloom_bits(hash, words.len());
                    words[word] & bits == bits
                }))
            })?,
        };
        Ok(match keys.logical_nulls() {
            Some(nulls) => &found & nulls.inner(),
            None => found,
        })
    }
}

pub(crate) fn mark<T: Copy>(values: &[T], test: impl Fn(T) -> bool) -> BooleanBuffer {
    let word =
        |chunk: &[T]| chunk.iter().enumerate().fold(0, |word, (bit, &value)| word | u64::from(test(value)) << bit);
    BooleanBuffer::new(values.chunks(64).map(word).collect::<Vec<u64>>().into(), 0, values.len())
}

fn bloom_bits(hash: u64, words: usize) -> (usize, u64) {
    let bits = [0, 6, 12, 18].iter().fold(0, |bits, shift| bits | 1 << (hash >> shift & 63));
    ((hash >> 24) as usize & (words - 1), bits)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::Int64Array;
    use proptest::prelude::*;

    use super::*;

    fn keys() -> impl Strategy<Value = Vec<Option<i64>>> {
        let key = prop_oneof![20 => -70..70_i64, 1 => Just(i64::MIN), 1 => Just(i64::MAX)];
        prop::collection::vec(prop::option::of(key), 0..40)
    }

    proptest! {
        #![proptest_config(crate::join::tests::seeded(300))]

        #[test]
        fn no_member_is_dropped_and_a_bitmap_admits_no_stranger(members in keys(), rows in keys()) {
            let array = |keys: &[Option<i64>]| Arc::new(Int64Array::from(keys.to_vec())) as ArrayRef;
            let set = KeySet::new(&array(&members)).unwrap();
            for (row, kept) in rows.iter().zip(&set.may_contain(&array(&rows)).unwrap()) {
                let member = row.is_some() && members.contains(row);
                let may_err = row.is_some() && matches!(set, KeySet::Bloom { .. });
                prop_assert!(kept == member || (kept && may_err), "{row:?}");
            }
        }
    }
}
