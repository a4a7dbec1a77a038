//! Compaction, sizes, and whole IPC streams.

use std::sync::Arc;

use arrow::array::{Array, AsArray, StringViewArray, UInt32Array};
use arrow::compute::take;

use super::batches::{every_layout, views};
use super::{batch_of, numbers};
use crate::{batch_bytes, compact, decode, encode};

#[test]
fn a_slice_of_any_layout_shrinks_and_keeps_its_rows() {
    let whole = every_layout(10_000);
    for column in whole.columns().iter().filter(|column| !column.data_type().is_null()) {
        let slice = batch_of(column.slice(5_001, 10));
        let compacted = compact(&slice).unwrap();
        assert_eq!(compacted, slice);
        let (before, after) = (column.get_buffer_memory_size(), compacted.column(0).get_buffer_memory_size());
        assert!(after * 10 < before && after < 5_000, "{}: {before} became {after}", column.data_type());
        let encoded = encode(&slice.schema(), &[slice]).unwrap().len();
        assert!(encoded < 7_000, "{}: encoded as {encoded}", column.data_type());
    }
}

#[test]
fn single_rows_survive_even_when_all_their_values_are_null() {
    let whole = every_layout(100);
    let rows: Vec<_> = (0..whole.num_rows()).map(|row| whole.slice(row, 1)).collect();
    let compacted: Vec<_> = rows.iter().map(|row| compact(row).unwrap()).collect();
    assert_eq!(compacted, rows);
    assert_eq!(decode(encode(&whole.schema(), &compacted).unwrap()).unwrap(), rows);
}

#[test]
fn a_compact_column_is_not_copied() {
    let once = compact(&every_layout(2_000).slice(500, 1_000)).unwrap();
    let twice = compact(&once).unwrap();
    for (once, twice) in once.columns().iter().zip(twice.columns()) {
        assert!(Arc::ptr_eq(once, twice), "{}", once.data_type());
    }
}

#[test]
fn views_that_share_their_bytes_are_not_expanded() {
    let long = StringViewArray::from_iter_values(["x".repeat(1_000)]);
    let repeated = batch_of(take(&long, &UInt32Array::from(vec![0; 1_000]), None).unwrap());
    assert_eq!(batch_bytes(&compact(&repeated).unwrap()), 1_000 * 16 + 1_000);
}

#[test]
fn a_size_counts_only_the_rows_of_a_slice() {
    assert_eq!(batch_bytes(&numbers(1_000).slice(10, 100)), 800);
    let one = views(1_000).slice(2, 1);
    assert_eq!(batch_bytes(&batch_of(one.clone())), 16 + one.as_string_view().value(0).len() as u64);
}

#[test]
fn a_stream_keeps_every_layout_and_the_rows_of_a_batch_without_columns() {
    let whole = every_layout(100);
    for whole in [whole.project(&[]).unwrap(), whole] {
        let batches = [whole.slice(0, 30), whole.slice(30, 0), whole.slice(31, 69)];
        assert_eq!(decode(encode(&whole.schema(), &batches).unwrap()).unwrap(), batches);
        assert_eq!(decode(encode(&whole.schema(), &[]).unwrap()).unwrap(), []);
    }
}

#[test]
fn a_stream_cut_anywhere_is_an_error() {
    let stream = encode(&numbers(0).schema(), &[numbers(3), numbers(4)]).unwrap();
    for len in 0..stream.len() {
        assert!(decode(stream.slice(..len)).is_err(), "cut at {len}");
    }
}
