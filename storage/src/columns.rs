//! Works out a table's columns from its files, and which column of a file is which column of the table.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Fields};
use datafusion::common::{Result, plan_err};
use itertools::Itertools;

use crate::store::blame;
use crate::types;

/// A file's path and columns.
pub type FileColumns<'a> = (&'a str, &'a Fields);

/// For each of `wanted`, its place in `available`: by exact name, or else in any letter case if only one fits.
pub fn match_names(wanted: &Fields, available: &Fields) -> Result<Vec<Option<usize>>> {
    if wanted.iter().map(|field| field.name()).eq(available.iter().map(|field| field.name())) {
        return Ok((0..wanted.len()).map(Some).collect());
    }
    let mut unclaimed: HashMap<_, _> =
        available.iter().enumerate().map(|(index, field)| (field.name(), index)).collect();
    let mut places: Vec<_> = wanted.iter().map(|field| unclaimed.remove(field.name())).collect();
    let mut folded = unclaimed.into_iter().map(|(name, index)| (name.to_lowercase(), index)).into_group_map();
    for (place, field) in places.iter_mut().zip(wanted).filter(|(place, _)| place.is_none()) {
        match folded.remove(&field.name().to_lowercase()).as_deref() {
            None => {}
            Some([index]) => *place = Some(*index),
            Some(_) => return plan_err!("more than one column is named {} in some letter case", field.name()),
        }
    }
    Ok(places)
}

pub fn check_unique(fields: &Fields) -> Result<()> {
    if let Some(name) = fields.iter().map(|field| field.name()).duplicates().next() {
        return plan_err!("more than one column is named {name}");
    }
    fields.iter().try_for_each(|field| check_nested(field.data_type()))
}

fn check_nested(data_type: &DataType) -> Result<()> {
    match data_type {
        DataType::Struct(fields) => check_unique(fields),
        DataType::Map(entries, _) => check_nested(entries.data_type()),
        other => types::item(other).map_or(Ok(()), check_nested),
    }
}

/// Every column of any file, in order of first appearance, with a type that `widen` makes fit them all.
pub fn merge(files: &[FileColumns], widen: fn(&DataType, &DataType) -> Option<DataType>) -> Result<Fields> {
    let mut merged = Fields::empty();
    for &(path, fields) in files.iter().dedup_by(|a, b| a.1 == b.1) {
        let places = match_names(fields, &merged).map_err(|error| blame(path, error))?;
        if !merged.is_empty() && places.iter().all(Option::is_none) {
            return plan_err!("{path} has no column in common with {}; select files with a glob", files[0].0);
        }
        let mut next = merged.to_vec();
        for (field, place) in fields.iter().zip(places) {
            let Some(place) = place else {
                next.push(Arc::clone(field));
                continue;
            };
            let (name, own, so_far) = (merged[place].name(), field.data_type(), merged[place].data_type());
            let Some(wide) = widen(so_far, own) else {
                let mut named = files.iter().filter_map(|(path, fields)| {
                    Some((*path, fields.iter().find(|other| other.name().eq_ignore_ascii_case(name))?.data_type()))
                });
                let (other, theirs) =
                    named.find(|(_, theirs)| widen(theirs, own).is_none()).unwrap_or((files[0].0, so_far));
                return plan_err!(
                    "column {name} is {theirs} in {other} but {own} in {path}; \
                     declare its type in CREATE EXTERNAL TABLE"
                );
            };
            next[place] = Arc::new(Field::new(name, wide, true));
        }
        merged = next.into();
    }
    Ok(merged)
}

/// Adds the partition columns, each in place of a stored column of its name or else at the end.
pub fn with_partitions(stored: &Fields, partitions: &Fields) -> Result<Fields> {
    let mut fields = stored.to_vec();
    for (field, place) in partitions.iter().zip(match_names(partitions, stored)?) {
        match place {
            Some(place) => fields[place] = Arc::clone(field),
            None => fields.push(Arc::clone(field)),
        }
    }
    Ok(fields.into())
}

/// Gives a type to whatever had only NULLs to guess from.
pub fn settle(guessed: &Fields) -> Fields {
    let leaf = |leaf: &DataType| if leaf.is_null() { DataType::Utf8View } else { leaf.clone() };
    guessed.iter().map(|field| Field::new(field.name(), types::map_leaves(field.data_type(), &leaf), true)).collect()
}
