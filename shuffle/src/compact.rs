//! Frees a batch from memory that its rows do not use, and measures what is left.
//!
//! There are two steps. [`prune`] drops the values that no row refers to, which Arrow IPC would otherwise
//! encode. [`trim`] moves slices out of the larger allocations they pin, which matters only for a batch that
//! stays in this process.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayData, ArrayRef, AsArray, MAX_INLINE_VIEW_LEN, MutableArrayData, OffsetSizeTrait, RecordBatch,
    RecordBatchOptions, downcast_run_array, make_array,
};
use arrow::buffer::Buffer;
use arrow::datatypes::{DataType, UnionMode};
use arrow::error::ArrowError;
use arrow_select::dictionary::garbage_collect_any_dictionary;

/// Allocations are rounded up to 64 bytes, and an array has several.
const ROUNDING_BYTES: usize = 256;

type Step = fn(&ArrayRef) -> Result<ArrayRef, ArrowError>;

/// The same rows, pinning little besides their own bytes. A column that is already compact is not copied.
pub fn compact(batch: &RecordBatch) -> Result<RecordBatch, ArrowError> {
    trim(&prune(batch)?)
}

/// The bytes of a batch's values, without spare capacity or the rest of what it was sliced from.
pub fn batch_bytes(batch: &RecordBatch) -> u64 {
    batch.columns().iter().map(|column| used_bytes(&column.to_data()) as u64).sum()
}

pub(crate) fn prune(batch: &RecordBatch) -> Result<RecordBatch, ArrowError> {
    map_columns(batch, prune_array)
}

pub(crate) fn trim(batch: &RecordBatch) -> Result<RecordBatch, ArrowError> {
    map_columns(batch, trim_array)
}

fn prune_array(array: &ArrayRef) -> Result<ArrayRef, ArrowError> {
    match array.data_type() {
        DataType::Utf8View | DataType::BinaryView => Ok(collect_views(array, Buffer::len)),
        DataType::Dictionary(..) => {
            let collected = garbage_collect_any_dictionary(array.as_any_dictionary())?;
            let entries = |array: &ArrayRef| array.as_any_dictionary().values().len();
            map_children(if entries(&collected) < entries(array) { &collected } else { array }, prune_array)
        }
        _ if has_unused_children(array.as_ref()) => map_children(&copy(array)?, prune_array),
        _ => map_children(array, prune_array),
    }
}

fn trim_array(array: &ArrayRef) -> Result<ArrayRef, ArrowError> {
    if !is_wasteful(array.get_buffer_memory_size(), used_bytes(&array.to_data())) {
        return Ok(array.clone());
    }
    map_children(&collect_views(&copy(array)?, Buffer::capacity), trim_array)
}

/// A little waste is cheaper than the copy that would remove it.
fn is_wasteful(held: usize, used: usize) -> bool {
    held > used + used / 8 + ROUNDING_BYTES
}

/// Rewrites a view array whose data buffers, measured by `size`, are much larger than its values.
/// Views that share their bytes, as after a join, stay as they are when rewriting would make them larger.
fn collect_views(array: &ArrayRef, size: fn(&Buffer) -> usize) -> ArrayRef {
    let wasteful = |buffers: &[Buffer], views| is_wasteful(buffers.iter().map(size).sum(), viewed_bytes(views));
    match (array.as_string_view_opt(), array.as_binary_view_opt()) {
        (Some(strings), _) if wasteful(strings.data_buffers(), strings.views()) => Arc::new(strings.gc()),
        (_, Some(bytes)) if wasteful(bytes.data_buffers(), bytes.views()) => Arc::new(bytes.gc()),
        _ => array.clone(),
    }
}

fn viewed_bytes(views: &[u128]) -> usize {
    views.iter().map(|&view| view as u32).filter(|&len| len > MAX_INLINE_VIEW_LEN).map(|len| len as usize).sum()
}

/// Slicing a struct, a fixed-size list or a sparse union slices its children. These types keep theirs whole.
fn has_unused_children(array: &dyn Array) -> bool {
    fn spans_less<O: OffsetSizeTrait>(offsets: &[O], values: usize) -> bool {
        (offsets[offsets.len() - 1] - offsets[0]).as_usize() < values
    }
    fn views_less<O: OffsetSizeTrait>(array: &dyn Array) -> bool {
        let lists = array.as_list_view::<O>();
        lists.sizes().iter().map(|size| size.as_usize()).sum::<usize>() < lists.values().len()
    }
    match array.data_type() {
        DataType::List(_) => spans_less(array.as_list::<i32>().offsets(), array.as_list::<i32>().values().len()),
        DataType::LargeList(_) => spans_less(array.as_list::<i64>().offsets(), array.as_list::<i64>().values().len()),
        DataType::Map(..) => spans_less(array.as_map().offsets(), array.as_map().entries().len()),
        DataType::ListView(_) => views_less::<i32>(array),
        DataType::LargeListView(_) => views_less::<i64>(array),
        DataType::Union(fields, UnionMode::Dense) => {
            array.len() < fields.iter().map(|(id, _)| array.as_union().child(id).len()).sum()
        }
        _ => downcast_run_array!(array => array.len() < array.run_ends().max_value(), _ => false),
    }
}

/// Copies what the rows reach, except that view data and dictionary values stay shared.
fn copy(array: &ArrayRef) -> Result<ArrayRef, ArrowError> {
    let data = array.to_data();
    let mut copy = MutableArrayData::try_new(vec![&data], false, data.len())?;
    copy.try_extend(0, 0, data.len())?;
    let mut copy = make_array(copy.freeze());
    copy.shrink_to_fit();
    Ok(copy)
}

fn map_children(array: &ArrayRef, step: Step) -> Result<ArrayRef, ArrowError> {
    let data = array.to_data();
    let before: Vec<_> = data.child_data().iter().cloned().map(make_array).collect();
    let after = before.iter().map(step).collect::<Result<Vec<_>, _>>()?;
    if before.iter().zip(&after).all(|(before, after)| Arc::ptr_eq(before, after)) {
        return Ok(array.clone());
    }
    let children = after.iter().map(|child| child.to_data()).collect();
    Ok(make_array(data.into_builder().child_data(children).build()?))
}

fn map_columns(batch: &RecordBatch, step: Step) -> Result<RecordBatch, ArrowError> {
    let columns = batch.columns().iter().map(step).collect::<Result<_, _>>()?;
    let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
    RecordBatch::try_new_with_options(batch.schema(), columns, &options)
}

fn used_bytes(data: &ArrayData) -> usize {
    // Arrow's measure follows slices, but counts the whole capacity of a view array's data buffers.
    data.get_slice_memory_size().map_or_else(|_| data.get_buffer_memory_size(), |size| size - unviewed_bytes(data))
}

fn unviewed_bytes(data: &ArrayData) -> usize {
    if !matches!(data.data_type(), DataType::Utf8View | DataType::BinaryView) {
        return data.child_data().iter().map(unviewed_bytes).sum();
    }
    let total = |size: fn(&Buffer) -> usize| data.buffers()[1..].iter().map(size).sum::<usize>();
    total(Buffer::capacity) - total(Buffer::len).min(viewed_bytes(&data.buffer(0)[..data.len()]))
}
