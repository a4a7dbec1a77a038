//! Hive partitions: columns whose values are in folder names, as in `year=2024/`.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions, StringViewArray};
use arrow::datatypes::{Field, Fields, Schema};
use datafusion::common::{Result, ScalarValue, plan_datafusion_err, plan_err};
use itertools::Itertools;
use percent_encoding::percent_decode_str;

use crate::listing::Listed;
use crate::store::blame;
use crate::wire::File;
use crate::write::is_written_by_collet;
use crate::{columns, values};

pub const NULL_MARKER: &str = "__HIVE_DEFAULT_PARTITION__";

/// The partition columns, typed by their values, and the files with their values in the same order.
pub fn extract(listed: Vec<Listed>) -> Result<(Fields, Vec<Arc<File>>)> {
    let mut keys = Vec::new();
    let mut files: Vec<Arc<File>> = Vec::with_capacity(listed.len());
    for Listed { file, folders } in listed {
        let (own_keys, partition) = parse(&folders, &file.path)?;
        match files.first() {
            None => keys = own_keys,
            Some(_) if own_keys == keys => {}
            Some(first) => {
                let (path, other) = (&file.path, &first.pinned.path);
                let (own, expected) = (own_keys.join(", "), keys.join(", "));
                return plan_err!(
                    "{path} is partitioned by ({own}) but {other} by ({expected}); \
                     move one, or select files with a glob"
                );
            }
        }
        files.push(Arc::new(File { pinned: file, partition }));
    }
    let field = |(index, key): (usize, String)| Field::new(key, values::guess(&[text(&files, index)]), true);
    Ok((keys.into_iter().enumerate().map(field).collect(), files))
}

fn text(files: &[Arc<File>], key: usize) -> ArrayRef {
    Arc::new(files.iter().map(|file| file.partition[key].as_deref()).collect::<StringViewArray>())
}

/// A row for each file, of its partition values, named and typed as `declared` has them or else as they were guessed.
pub fn columns(files: &[Arc<File>], guessed: &Fields, declared: &Fields) -> Result<RecordBatch> {
    let mut fields = columns::settle(guessed).to_vec();
    for (field, key) in declared.iter().zip(columns::match_names(declared, guessed)?) {
        if let Some(key) = key {
            fields[key] = Arc::clone(field);
        }
    }
    let column = |(key, field): (usize, &Arc<Field>)| {
        values::convert(&text(files, key), field).map_err(|error| {
            let misfit = |file: &Arc<File>| Some(blame(&file.pinned.path, value(file, key, field).err()?));
            files.iter().find_map(misfit).unwrap_or(error)
        })
    };
    let arrays = fields.iter().enumerate().map(column).try_collect()?;
    let count = RecordBatchOptions::new().with_row_count(Some(files.len()));
    Ok(RecordBatch::try_new_with_options(Arc::new(Schema::new(fields)), arrays, &count)?)
}

fn parse(folders: &str, path: &str) -> Result<(Vec<String>, Vec<Option<String>>)> {
    let decode = |text| match percent_decode_str(text).decode_utf8() {
        Ok(decoded) => Ok(decoded.into_owned()),
        Err(_) => Err(plan_datafusion_err!("'{text}' in {path} does not decode to UTF-8")),
    };
    let (mut keys, mut values) = (Vec::new(), Vec::new());
    for (key, value) in folders.split('/').filter_map(|name| name.split_once('=')).filter(|(key, _)| !key.is_empty()) {
        keys.push(decode(key)?);
        // Other writers may mean NULL by an empty value.
        let is_null = value == NULL_MARKER || value.is_empty() && !is_written_by_collet(path);
        values.push(if is_null { None } else { Some(decode(value)?) });
    }
    if let Some(key) = keys.iter().duplicates().next() {
        return plan_err!("the folders of {path} give {key} twice");
    }
    Ok((keys, values))
}

/// The value of the file's partition `key`, as the table's column `field`.
pub fn value(file: &File, key: usize, field: &Field) -> Result<ScalarValue> {
    let text: ArrayRef = Arc::new(StringViewArray::from(vec![file.partition[key].as_deref()]));
    ScalarValue::try_from_array(&values::convert(&text, field)?, 0)
}
