//! Holds rows until there are enough to write them a partition at a time, each in the order in which they came.

use std::collections::HashMap;
use std::mem;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch};
use arrow::compute::interleave_record_batch;
use arrow::row::{RowConverter, SortField};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use datafusion::common::Result;
use datafusion::common::utils::memory::get_record_batch_memory_size;
use itertools::Itertools;

use super::names::partition_folder;

/// A partition's key, its name and its place in the tables, roughly.
const PARTITION_BYTES: usize = 256;

pub struct Sorter {
    keys: Vec<String>,
    batch_rows: usize,
    batches: Vec<RecordBatch>,
    /// Places in `partitions`, by the values in Arrow's row format.
    places: HashMap<Box<[u8]>, usize, datafusion::common::hash_utils::RandomState>,
    partitions: Vec<Partition>,
    pub bytes: usize,
}

struct Partition {
    folders: Arc<str>,
    /// A batch, and a row of it.
    rows: Vec<(usize, usize)>,
}

impl Sorter {
    pub fn new(keys: Vec<String>, batch_rows: usize) -> Sorter {
        Sorter { keys, batch_rows, batches: Vec::new(), places: HashMap::default(), partitions: Vec::new(), bytes: 0 }
    }

    pub fn push(&mut self, values: &[ArrayRef], batch: RecordBatch) -> Result<()> {
        let fields = values.iter().map(|array| SortField::new(array.data_type().clone())).collect();
        for (row, key) in RowConverter::new(fields)?.convert_columns(values)?.iter().enumerate() {
            let place = match self.places.get(key.as_ref()) {
                Some(&place) => place,
                None => {
                    self.partitions.push(Partition { folders: self.folders(values, row)?.into(), rows: Vec::new() });
                    self.places.insert(key.as_ref().into(), self.partitions.len() - 1);
                    self.bytes += PARTITION_BYTES;
                    self.partitions.len() - 1
                }
            };
            self.partitions[place].rows.push((self.batches.len(), row));
        }
        // A vector may have twice the room that it needs.
        self.bytes += get_record_batch_memory_size(&batch) + 2 * size_of::<(usize, usize)>() * batch.num_rows();
        self.batches.push(batch);
        Ok(())
    }

    fn folders(&self, values: &[ArrayRef], row: usize) -> Result<String> {
        let options = FormatOptions::new().with_display_error(false);
        let folder = |(key, array): (&String, &ArrayRef)| {
            let text = ArrayFormatter::try_new(array, &options)?.value(row).try_to_string()?;
            partition_folder(key, array.is_valid(row).then_some(&text))
        };
        Ok(self.keys.iter().zip(values).map(folder).collect::<Result<Vec<_>>>()?.join("/"))
    }

    /// Empties the sorter. The partition `first` leads, so that a file that is still open can go on.
    pub fn drain(&mut self, first: Option<&str>) -> impl Iterator<Item = Result<(Arc<str>, RecordBatch)>> + use<> {
        let (batches, mut partitions) = (mem::take(&mut self.batches), mem::take(&mut self.partitions));
        (self.places, self.bytes) = Default::default();
        partitions.sort_by_key(|partition| Some(&*partition.folders) != first);
        let batch_rows = self.batch_rows;
        let runs = partitions.into_iter().flat_map(move |Partition { folders, rows }| {
            let starts = (0..rows.len()).step_by(batch_rows);
            starts.map(move |start| (Arc::clone(&folders), rows[start..rows.len().min(start + batch_rows)].to_vec()))
        });
        runs.map(move |(folders, rows)| Ok((folders, gather(&batches, rows)?)))
    }
}

/// Interleaving takes time for each batch that it is given, so it is given only those that the rows are in.
fn gather(batches: &[RecordBatch], mut rows: Vec<(usize, usize)>) -> Result<RecordBatch> {
    let used = rows.iter().map(|&(batch, _)| batch).dedup().map(|batch| &batches[batch]).collect_vec();
    for (place, run) in rows.chunk_by_mut(|a, b| a.0 == b.0).enumerate() {
        run.iter_mut().for_each(|row| row.0 = place);
    }
    Ok(interleave_record_batch(&used, &rows)?)
}
