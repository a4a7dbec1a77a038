//! Turns each row's key into one 64-bit code: the key itself where it can be packed, and otherwise a hash of it.

use std::hash::BuildHasher;
use std::hint::black_box;

use arrow::array::{Array, ArrayRef, AsArray, Int64Array};
use arrow::buffer::{Buffer, NullBuffer};
use arrow::datatypes::{DataType, Decimal128Type, Float32Type, Float64Type};
use datafusion::common::HashMap;
use datafusion::common::hash_utils::RandomState;

use crate::integers::{extremes, integers};

/// A string column with more values than this, or a longer one, is hashed and not packed.
const MOST_WORDS: usize = 1500;
const LONGEST_WORD: usize = 128;
const MEMO_SLOTS: usize = 4096;
/// No view is this, since no string is that long.
const NO_VIEW: u128 = u128::MAX;
const INLINE_BYTES: u32 = 12;

/// Packs keys as digits whose bases are the ranges seen so far. The first column is the most significant, so rows
/// in order of integer keys have ascending codes.
pub(super) struct Packing {
    digits: Vec<Digit>,
}

pub(super) enum Packed {
    Codes,
    /// A range had to grow. The codes that were given before are void, and none was given now.
    Widened,
    TooWide,
}

/// NULL is the digit 0, and `least` is 1.
#[derive(Default)]
struct Digit {
    least: i64,
    values: u64,
    words: Words,
}

impl Packing {
    pub fn new(columns: usize) -> Self {
        Self { digits: (0..columns).map(|_| Digit::default()).collect() }
    }

    /// How many codes there can be, if that fits in a code.
    pub fn capacity(&self) -> Option<u64> {
        self.digits.iter().try_fold(1_u64, |codes, digit| codes.checked_mul(digit.values.checked_add(1)?))
    }

    pub fn bytes(&self) -> usize {
        self.digits.iter().map(|digit| digit.words.bytes).sum()
    }

    pub fn pack(&mut self, keys: &[ArrayRef], codes: &mut Vec<u64>) -> Packed {
        let numbers = keys.iter().zip(&mut self.digits).map(|(key, digit)| numbers(key, &mut digit.words));
        let Some(numbers) = numbers.collect::<Option<Vec<_>>>() else { return Packed::TooWide };
        let mut widened = false;
        for (place, (digit, numbers)) in self.digits.iter_mut().zip(&numbers).enumerate() {
            let (least, values) = (digit.least, digit.values);
            digit.cover(numbers);
            // The first digit's base is no part of any code.
            widened |= digit.least != least || (place > 0 && digit.values != values);
        }
        if self.capacity().is_none() {
            return Packed::TooWide;
        }
        if widened {
            return Packed::Widened;
        }
        codes.clear();
        codes.resize(keys[0].len(), 0);
        for (digit, numbers) in self.digits.iter().zip(&numbers) {
            let (base, zero) = (digit.values + 1, digit.least.wrapping_sub(1));
            let append = |code: u64, number: i64| code * base + number.wrapping_sub(zero).cast_unsigned();
            fold_in(codes, numbers.values(), numbers.nulls(), append, |code| code * base);
        }
        Packed::Codes
    }
}

impl Digit {
    /// A range that must grow grows by half as much again, so that it does so seldom.
    fn cover(&mut self, numbers: &Int64Array) {
        let (low, high) = (i128::from(self.least), i128::from(self.least) + i128::from(self.values) - 1);
        if self.values > 0 && self.covers(numbers.values()) {
            return;
        }
        let Some((min, max)) = extremes(numbers).map(|(min, max)| (i128::from(min), i128::from(max))) else { return };
        let (low, high) = if self.values == 0 {
            (min - (max - min) / 16, max + (max - min) / 16)
        } else {
            let spare = (max.max(high) - min.min(low)) / 2;
            (if min < low { min - spare } else { low }, if max > high { max + spare } else { high })
        };
        let (low, high) = (low.max(i64::MIN.into()), high.min(i64::MAX.into()));
        (self.least, self.values) = (low as i64, u64::try_from(high - low + 1).unwrap_or(u64::MAX));
    }

    fn covers(&self, numbers: &[i64]) -> bool {
        // A number below `least` wraps to a digit that is too large.
        numbers.iter().fold(true, |all, number| all & (number.wrapping_sub(self.least).cast_unsigned() < self.values))
    }
}

/// Equal keys give equal numbers and unequal ones do not. `None` if this column has no such numbers.
fn numbers(key: &ArrayRef, words: &mut Words) -> Option<Int64Array> {
    let values = match key.data_type() {
        DataType::Utf8View | DataType::BinaryView => words.numbers(key)?,
        DataType::Decimal128(..) => {
            let wide = key.as_primitive::<Decimal128Type>().values();
            let fits = wide.iter().fold(true, |all, &value| all & (i128::from(value as i64) == value));
            fits.then(|| wide.iter().map(|&value| value as i64).collect())?
        }
        _ => return integers(key),
    };
    Some(Int64Array::new(values.into(), key.nulls().cloned()))
}

/// Numbers the strings of a column that has few.
#[derive(Default)]
struct Words {
    numbers: HashMap<Box<[u8]>, u16>,
    /// The views met lately and their numbers, by linear probing. Rows that came from one dictionary entry, or from
    /// one row of a join, have the same view even if their string is long, and so it need not be read.
    memo: Vec<(u128, u16)>,
    remembered: usize,
    /// The memo holds the view of a long string, which means something else in the next batch.
    expires: bool,
    bytes: usize,
}

impl Words {
    fn numbers(&mut self, key: &ArrayRef) -> Option<Vec<i64>> {
        if self.memo.is_empty() {
            self.bytes += MEMO_SLOTS * size_of::<(u128, u16)>();
        }
        if self.memo.is_empty() || self.expires {
            self.forget();
        }
        let (views, buffers) = views(key);
        let mut numbers = vec![0; views.len()];
        for (row, (number, &view)) in numbers.iter_mut().zip(views).enumerate() {
            let (known, found) = self.memo[home(view)];
            *number = i64::from(if known == view { found } else { self.search(view, key.is_valid(row), buffers)? });
        }
        Some(numbers)
    }

    #[cold]
    fn search(&mut self, view: u128, is_valid: bool, buffers: &[Buffer]) -> Option<u16> {
        if !is_valid {
            return Some(0);
        }
        if 2 * self.remembered >= MEMO_SLOTS {
            self.forget();
        }
        let mut place = home(view);
        while self.memo[place].0 != NO_VIEW {
            if self.memo[place].0 == view {
                return Some(self.memo[place].1);
            }
            place = (place + 1) % MEMO_SLOTS;
        }
        let (inline, long) = (view.to_le_bytes(), long_string(view, buffers));
        let word = long.unwrap_or_else(|| &inline[4..4 + view as u32 as usize]);
        let next = self.numbers.len() as u16;
        let number = self.numbers.get(word).copied().unwrap_or(next);
        if number == next {
            if self.numbers.len() == MOST_WORDS || word.len() > LONGEST_WORD {
                return None;
            }
            self.bytes += word.len() + 2 * size_of::<(Box<[u8]>, u16)>();
            self.numbers.insert(word.into(), number);
        }
        self.memo[place] = (view, number);
        self.remembered += 1;
        self.expires |= long.is_some();
        Some(number)
    }

    fn forget(&mut self) {
        self.memo.clear();
        self.memo.resize(MEMO_SLOTS, (NO_VIEW, 0));
        (self.remembered, self.expires) = (0, false);
    }
}

fn home(view: u128) -> usize {
    let word = view as u64 ^ ((view >> 64) as u64).rotate_left(11);
    (word.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - MEMO_SLOTS.ilog2())) as usize
}

/// Keys that have one hash under one seed are no more likely than others to have one under the next.
pub(super) fn hash(keys: &[ArrayRef], seed: u64, codes: &mut Vec<u64>) {
    let strings = RandomState::with_seed(seed);
    let [start, absent] = ["start", "null"].map(|word| strings.hash_one(word));
    let wide = |code: u64, value: u128| mix(mix(code, value as u64), (value >> 64) as u64);
    let null = |code: u64| mix(code, absent);
    codes.clear();
    codes.resize(keys[0].len(), start);
    for key in keys {
        match key.data_type() {
            DataType::Utf8View | DataType::BinaryView => {
                let (views, buffers) = views(key);
                // Strings that a join gathered lie far apart. Their cache misses overlap only in a loop this short.
                black_box(views.iter().filter_map(|&view| long_string(view, buffers)).fold(0, |all, s| all ^ s[0]));
                let add = |code, view| match long_string(view, buffers) {
                    Some(string) => mix(code, strings.hash_one(string)),
                    None => wide(code, view),
                };
                fold_in(codes, views, key.nulls(), add, null);
            }
            DataType::Decimal128(..) => {
                let values = key.as_primitive::<Decimal128Type>().values();
                fold_in(codes, values, key.nulls(), |code, value| wide(code, value.cast_unsigned()), null);
            }
            DataType::Float64 => {
                let values = key.as_primitive::<Float64Type>().values();
                fold_in(codes, values, key.nulls(), |code, value| mix(code, value.to_bits()), null);
            }
            DataType::Float32 => {
                let values = key.as_primitive::<Float32Type>().values();
                fold_in(codes, values, key.nulls(), |code, value| mix(code, value.to_bits().into()), null);
            }
            _ => integers(key).into_iter().for_each(|key| {
                fold_in(codes, key.values(), key.nulls(), |code, value| mix(code, value.cast_unsigned()), null);
            }),
        }
    }
}

fn mix(code: u64, word: u64) -> u64 {
    let product = u128::from(code ^ word) * 0x5851_f42d_4c95_7f2d;
    product as u64 ^ (product >> 64) as u64
}

/// Adds one column to each row's code.
fn fold_in<T: Copy>(
    codes: &mut [u64],
    values: &[T],
    nulls: Option<&NullBuffer>,
    add: impl Fn(u64, T) -> u64,
    add_null: impl Fn(u64) -> u64,
) {
    let rows = codes.iter_mut().zip(values);
    match nulls.filter(|nulls| nulls.null_count() > 0) {
        None => rows.for_each(|(code, &value)| *code = add(*code, value)),
        Some(nulls) => rows.zip(nulls).for_each(|((code, &value), is_valid)| {
            *code = if is_valid { add(*code, value) } else { add_null(*code) };
        }),
    }
}

fn views(key: &ArrayRef) -> (&[u128], &[Buffer]) {
    match key.as_string_view_opt() {
        Some(strings) => (strings.views(), strings.data_buffers()),
        None => (key.as_binary_view().views(), key.as_binary_view().data_buffers()),
    }
}

/// The bytes that a view points to, unless it holds them itself. The view of a NULL may point nowhere.
fn long_string(view: u128, buffers: &[Buffer]) -> Option<&[u8]> {
    let (length, buffer, offset) = (view as u32, (view >> 64) as u32, (view >> 96) as usize);
    (length > INLINE_BYTES).then(|| buffers.get(buffer as usize)?.get(offset..offset + length as usize))?
}
