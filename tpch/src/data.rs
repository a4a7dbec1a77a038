//! Finds out what a data folder holds, and has what it lacks generated. Nothing that is there is ever changed.

use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use parquet::file::metadata::{ParquetMetaData, ParquetMetaDataReader};

use crate::generate::{LABEL, generate};
use crate::workload::{Dataset, Table, Workload};

/// What the user asked for. What is left open is taken from the data.
#[derive(Clone, Copy)]
pub(crate) struct Request {
    pub workload: Workload,
    pub scale: Option<f64>,
    pub skew: Option<bool>,
}

/// A complete data set.
pub(crate) struct Data {
    /// Absolute, so that it means the same to a server.
    pub folder: String,
    pub dataset: Dataset,
    pub tables: Vec<StoredTable>,
}

pub(crate) struct StoredTable {
    pub name: &'static str,
    /// A folder of Parquet files, or one file.
    pub path: String,
    /// Its files appear one by one, as in a bucket.
    pub may_be_unfinished: bool,
    rows: u64,
    /// For each file, the data set that it says it is part of. Other generators' files do not say.
    labels: Vec<Option<Dataset>>,
}

impl StoredTable {
    pub fn new(name: &'static str, path: String) -> StoredTable {
        StoredTable { name, path, may_be_unfinished: false, rows: 0, labels: Vec::new() }
    }

    pub fn add(&mut self, footer: &ParquetMetaData) -> Result<()> {
        let label = footer.file_metadata().key_value_metadata().into_iter().flatten().find(|pair| pair.key == LABEL);
        self.labels.push(label.and_then(|pair| serde_json::from_str(pair.value.as_ref()?).ok()));
        self.rows += u64::try_from(footer.file_metadata().num_rows())?;
        Ok(())
    }

    fn is_unfinished(&self, table: &Table) -> bool {
        self.may_be_unfinished && self.labels.len() < table.files() as usize && self.labels.iter().all(Option::is_some)
    }
}

/// `folder` is absolute.
pub(crate) fn prepare(folder: &Path, request: Request) -> Result<Data> {
    let mut lock = None;
    loop {
        let tables = survey(folder, request.workload)?;
        let (dataset, missing) = reconcile(request, &tables)?;
        if missing.is_empty() {
            return Ok(Data { folder: folder.display().to_string(), dataset, tables });
        }
        match lock {
            // Then look again, since another run may have done the work meanwhile.
            None => lock = Some(lock_folder(folder)?),
            Some(_) => generate(folder, dataset, &missing)?,
        }
    }
}

fn lock_folder(folder: &Path) -> Result<File> {
    fs::create_dir_all(folder)?;
    let handle = File::open(folder)?;
    match handle.try_lock() {
        Err(TryLockError::WouldBlock) => {
            eprintln!("Waiting for another run to finish generating {}", folder.display());
            handle.lock()?;
        }
        locked => locked?,
    }
    Ok(handle)
}

/// Decides which data set the folder is to hold, and which of its tables are still to be generated.
pub(crate) fn reconcile(request: Request, stored: &[StoredTable]) -> Result<(Dataset, Vec<Table>)> {
    const REMEDY: &str = "choose another folder";
    let labels = || stored.iter().flat_map(|table| &table.labels);
    let label = labels().flatten().next().filter(|label| label.workload == request.workload);
    let scale = (request.scale.or(label.map(|label| label.scale)))
        .or_else(|| stored.iter().find_map(|table| request.workload.scale_from(table.name, table.rows)))
        .unwrap_or(1.0);
    let skew = request.skew.or(label.map(|label| label.skew)).unwrap_or(false);
    let dataset = Dataset::new(request.workload, scale, skew)?;
    if let Some(other) = labels().flatten().find(|&&label| label != dataset) {
        bail!("it holds {other}, not {dataset}; {REMEDY}");
    }

    let mut missing = Vec::new();
    for table in dataset.tables() {
        match stored.iter().find(|stored| stored.name == table.name && !stored.is_unfinished(&table)) {
            Some(StoredTable { name, rows, .. }) => {
                ensure!(
                    table.rows.contains(rows),
                    "its {name} has {rows} rows, which does not fit {dataset}; {REMEDY}"
                );
            }
            None => missing.push(table),
        }
    }
    if let Some(table) = missing.first() {
        let ours = stored.iter().all(|table| !table.labels.is_empty()) && labels().all(Option::is_some);
        ensure!(ours, "it lacks {}, and holds tables that Collet did not generate; {REMEDY}", table.name);
    }
    Ok((dataset, missing))
}

fn survey(folder: &Path, workload: Workload) -> Result<Vec<StoredTable>> {
    let entries = visible_entries(folder)?;
    let mut tables = Vec::new();
    for name in workload.table_names() {
        // A server names a table for its file, up to the first dot.
        let is_named = |path: &&PathBuf| path.file_prefix().is_some_and(|prefix| prefix == name);
        match entries.iter().filter(is_named).collect::<Vec<_>>()[..] {
            [] => {}
            [path] => {
                let mut table = StoredTable::new(name, path.display().to_string());
                read_footers(path, &mut table)?;
                tables.push(table);
            }
            [first, second, ..] => bail!("both {} and {} would be the table {name}", first.display(), second.display()),
        }
    }
    Ok(tables)
}

fn read_footers(path: &Path, table: &mut StoredTable) -> Result<()> {
    if path.is_dir() {
        return visible_entries(path)?.iter().try_for_each(|entry| read_footers(entry, table));
    }
    let read = || anyhow::Ok(ParquetMetaDataReader::new().parse_and_finish(&File::open(path)?)?);
    let footer = read().with_context(|| format!("cannot read {} as Parquet", path.display()))?;
    table.add(&footer)
}

/// In order of name, and without those that start with a dot or an underscore. An absent folder has none.
pub(crate) fn visible_entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let listing = match fs::read_dir(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        listing => listing.with_context(|| format!("cannot list {}", folder.display()))?,
    };
    let mut paths = Vec::new();
    for entry in listing {
        let entry = entry?;
        if !entry.file_name().to_string_lossy().starts_with(['.', '_']) {
            paths.push(entry.path());
        }
    }
    paths.sort();
    Ok(paths)
}

#[cfg(test)]
mod tests {
    use parquet::arrow::ArrowWriter;
    use tempfile::{TempDir, tempdir};

    use super::*;
    use crate::generate::STAGING;

    const TINY: Request = Request { workload: Workload::Tpch, scale: Some(0.001), skew: None };

    fn generated() -> TempDir {
        let folder = tempdir().unwrap();
        prepare(folder.path(), TINY).unwrap();
        folder
    }

    /// The tables as another generator might write them: a file each, with no label.
    fn foreign() -> TempDir {
        let folder = tempdir().unwrap();
        for table in Dataset::new(Workload::Tpch, 0.001, false).unwrap().tables() {
            let batch = (table.generate)(1, 1).next().unwrap().unwrap();
            let file = File::create(folder.path().join(table.name).with_extension("parquet")).unwrap();
            let mut writer = ArrowWriter::try_new(file, batch.schema(), None).unwrap();
            writer.write(&batch).unwrap();
            writer.close().unwrap();
        }
        folder
    }

    #[track_caller]
    fn assert_refused(folder: &TempDir, request: Request, reason: &str) {
        let before = visible_entries(folder.path()).unwrap();
        let error = format!("{:#}", prepare(folder.path(), request).err().expect("the folder was accepted"));
        assert!(error.contains(reason), "{error}");
        assert_eq!(visible_entries(folder.path()).unwrap(), before);
    }

    #[test]
    fn the_scale_is_taken_from_data_that_is_there() {
        for folder in [generated(), foreign()] {
            let data = prepare(folder.path(), Request { scale: None, ..TINY }).unwrap();
            assert_eq!((data.dataset.scale, data.tables.len()), (0.001, 8));
            assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 8);
        }
    }

    #[test]
    fn other_data_than_was_asked_for_is_refused() {
        let (ours, larger) = (generated(), Request { scale: Some(0.01), ..TINY });
        assert_refused(&ours, larger, "it holds TPC-H at scale factor 0.001, not TPC-H at scale factor 0.01");
        assert_refused(&ours, Request { skew: Some(true), ..larger }, "not skewed TPC-H");
        assert_refused(&ours, Request { workload: Workload::Tpcds, scale: None, skew: None }, "not TPC-DS");
        assert_refused(&foreign(), larger, "its lineitem has 6005 rows, which does not fit");
    }

    #[test]
    fn an_interrupted_run_is_finished_and_its_whole_tables_are_kept() {
        let folder = generated();
        let file = |table: &str| folder.path().join(table).join("part-0001.parquet");
        let (orders, kept) = (fs::read(file("orders")).unwrap(), fs::metadata(file("part")).unwrap());
        fs::write(file("orders"), &orders[..100]).unwrap();
        fs::create_dir(folder.path().join(STAGING)).unwrap();
        fs::rename(folder.path().join("orders"), folder.path().join(STAGING).join("orders")).unwrap();

        prepare(folder.path(), TINY).unwrap();
        assert!(fs::read(file("orders")).unwrap() == orders);
        assert_eq!(fs::metadata(file("part")).unwrap().modified().unwrap(), kept.modified().unwrap());
        assert!(!folder.path().join(STAGING).exists());
    }

    #[test]
    fn a_users_tables_are_left_alone() {
        let folder = tempdir().unwrap();
        fs::write(folder.path().join("orders.csv"), "id\n1\n").unwrap();
        assert_refused(&folder, TINY, "orders.csv as Parquet");

        let folder = foreign();
        fs::remove_file(folder.path().join("part.parquet")).unwrap();
        assert_refused(&folder, TINY, "it lacks part, and holds tables that Collet did not generate");
    }

    #[test]
    fn two_runs_at_once_both_get_the_data() {
        let folder = tempdir().unwrap();
        let tables = || prepare(folder.path(), TINY).unwrap().tables.len();
        let counts =
            std::thread::scope(|scope| [scope.spawn(tables), scope.spawn(tables)].map(|run| run.join().unwrap()));
        assert_eq!(counts, [8, 8]);
    }
}
