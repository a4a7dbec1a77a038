//! Columns of every layout, with views and dictionaries at several depths.

use std::sync::Arc;

use arrow::array::*;
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, FieldRef, Int32Type, UnionFields};

/// Each column has `rows` rows, and each of its values belongs to few of them.
pub(super) fn every_layout(rows: usize) -> RecordBatch {
    let ints: ArrayRef = Arc::new(Int64Array::from_iter((0..rows as i64).map(|row| (row % 7 > 0).then_some(row))));
    let dictionary_lists = list(dictionary(views(rows * 2)));
    let columns = vec![
        ints.clone(),
        cast(&ints, &DataType::Decimal128(30, 2)).unwrap(),
        cast(&ints, &DataType::Boolean).unwrap(),
        Arc::new(NullArray::new(rows)),
        views(rows),
        cast(&views(rows), &DataType::BinaryView).unwrap(),
        cast(&views(rows), &DataType::Utf8).unwrap(),
        dictionary(cast(&views(rows), &DataType::Utf8).unwrap()),
        dictionary(list(views(rows * 2))),
        dictionary_lists.clone(),
        list(list(views(rows * 4))),
        structure(vec![ints.clone(), views(rows), dictionary_lists]),
        map(rows),
        union(&[ints.clone(), views(rows)], None),
        union(&[ints, views(rows)], Some((0..rows as i32).collect())),
        runs(rows),
    ];
    let item = field(&views(0));
    let lists = [
        DataType::LargeList(item.clone()),
        DataType::ListView(item.clone()),
        DataType::LargeListView(item.clone()),
        DataType::FixedSizeList(item, 2),
    ];
    let columns = columns.into_iter().chain(lists.iter().map(|to| cast(&list(views(rows * 2)), to).unwrap()));
    let named = columns.enumerate().map(|(index, column)| (format!("c{index}"), column, true));
    RecordBatch::try_from_iter_with_nullable(named).unwrap()
}

/// A mix of NULLs, strings that fit in their view, and strings that do not.
pub(super) fn views(rows: usize) -> ArrayRef {
    let text = |row: usize| match row % 5 {
        0 => None,
        1 => Some(row.to_string()),
        _ => Some(format!("a string too long to fit in its view, number {row}")),
    };
    Arc::new(StringViewArray::from_iter((0..rows).map(text)))
}

fn field(values: &ArrayRef) -> FieldRef {
    Arc::new(Field::new_list_field(values.data_type().clone(), true))
}

fn named_fields(columns: &[ArrayRef]) -> Vec<Field> {
    let named = |(index, column): (usize, _)| field(column).as_ref().clone().with_name(format!("f{index}"));
    columns.iter().enumerate().map(named).collect()
}

fn some_nulls(rows: usize) -> Option<NullBuffer> {
    Some((0..rows).map(|row| row % 11 != 3).collect())
}

fn list(values: ArrayRef) -> ArrayRef {
    let rows = values.len() / 2;
    Arc::new(ListArray::new(field(&values), OffsetBuffer::from_repeated_length(2, rows), values, some_nulls(rows)))
}

fn dictionary(values: ArrayRef) -> ArrayRef {
    let keys = Int32Array::new((0..values.len() as i32).rev().collect(), some_nulls(values.len()));
    Arc::new(DictionaryArray::new(keys, values))
}

fn structure(columns: Vec<ArrayRef>) -> ArrayRef {
    let nulls = some_nulls(columns[0].len());
    Arc::new(StructArray::new(named_fields(&columns).into(), columns, nulls))
}

fn map(rows: usize) -> ArrayRef {
    let keys = (0..rows).map(|row| row.to_string()).collect::<Vec<_>>();
    let offsets: Vec<_> = (0..=rows as u32).collect();
    Arc::new(MapArray::new_from_strings(keys.iter().map(String::as_str), &views(rows), &offsets).unwrap())
}

fn union(children: &[ArrayRef; 2], offsets: Option<Vec<i32>>) -> ArrayRef {
    let fields = UnionFields::try_new([0, 1], named_fields(children)).unwrap();
    let ids = (0..children[0].len()).map(|row| (row % 2) as i8).collect();
    Arc::new(UnionArray::try_new(fields, ids, offsets.map(Into::into), children.to_vec()).unwrap())
}

fn runs(rows: usize) -> ArrayRef {
    let ends = Int32Array::from_iter_values((1..=rows as i32 / 2).map(|run| run * 2));
    Arc::new(RunArray::<Int32Type>::try_new(&ends, &views(rows / 2)).unwrap())
}
