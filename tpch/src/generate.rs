//! Writes a data set's tables as Parquet, on every core.
//!
//! A table is written under a hidden name and renamed once it is whole, so a table that is visible is complete.

use std::fs::{self, File};
use std::io::Write;
use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::atomic::{AtomicI32, AtomicUsize, Ordering};
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, anyhow};
use indicatif::{ProgressBar, ProgressStyle};
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::basic::Compression;
use parquet::file::metadata::KeyValue;
use parquet::file::properties::WriterProperties;

use crate::workload::{Batches, Dataset, Table};

/// The key under which each file's footer records its [`Dataset`].
pub(crate) const LABEL: &str = "collet.dataset";

pub(crate) const STAGING: &str = ".collet-generating";

/// A thread holds one row group at a time, so this bounds its memory.
const ROW_GROUP_ROWS: usize = 128 * 1024;

/// The caller holds the folder's lock, so whatever is in the staging folder was left by a run that died.
pub(crate) fn generate(folder: &Path, dataset: Dataset, tables: &[Table]) -> Result<()> {
    eprintln!("Generating {dataset} in {}", folder.display());
    let started = Instant::now();
    let staging = folder.join(STAGING);
    if staging.exists() {
        fs::remove_dir_all(&staging)?;
    }
    for table in tables {
        fs::create_dir_all(staging.join(table.name))?;
    }
    let written = write_tables(folder, dataset, tables);
    let removed = fs::remove_dir_all(&staging);
    written?;
    eprintln!("Generated in {:.1} s", started.elapsed().as_secs_f64());
    Ok(removed?)
}

pub(crate) fn properties(dataset: Dataset) -> Result<WriterProperties> {
    Ok(WriterProperties::builder()
        .set_compression(Compression::SNAPPY)
        .set_max_row_group_row_count(Some(ROW_GROUP_ROWS))
        .set_key_value_metadata(Some(vec![KeyValue::new(LABEL.to_owned(), serde_json::to_string(&dataset)?)]))
        .build())
}

pub(crate) fn file_name(number: i32) -> String {
    format!("part-{number:04}.parquet")
}

pub(crate) fn progress_bar(files: usize) -> Result<ProgressBar> {
    let style = ProgressStyle::with_template("{bar:40} {pos}/{len} files, {elapsed}")?;
    let progress = ProgressBar::new(files as u64).with_style(style);
    progress.tick();
    Ok(progress)
}

fn write_tables(folder: &Path, dataset: Dataset, tables: &[Table]) -> Result<()> {
    let properties = properties(dataset)?;
    let unwritten: Vec<_> = tables.iter().map(|table| AtomicI32::new(table.files())).collect();
    let jobs: Vec<_> = (tables.iter().zip(&unwritten))
        .flat_map(|(table, unwritten)| (1..=table.files()).map(move |file| (table, file, unwritten)))
        .collect();
    let next = AtomicUsize::new(0);
    let progress = progress_bar(jobs.len())?;

    let work = || -> Result<()> {
        while let Some(&(table, file, unwritten)) = jobs.get(next.fetch_add(1, Ordering::Relaxed)) {
            let staged = folder.join(STAGING).join(table.name);
            let path = staged.join(file_name(file));
            write_file(&path, (table.generate)(file, table.files()), &properties)
                .with_context(|| format!("cannot write {}", path.display()))?;
            progress.inc(1);
            if unwritten.fetch_sub(1, Ordering::AcqRel) == 1 {
                // Renaming a folder fails rather than replace a file, or a folder that holds anything.
                fs::rename(&staged, folder.join(table.name))
                    .with_context(|| format!("cannot move {} into place", table.name))?;
                progress.suspend(|| eprintln!("  {}", table.name));
            }
        }
        Ok(())
    };
    let work_or_stop_all = || work().inspect_err(|_| next.store(jobs.len(), Ordering::Relaxed));
    let cores = thread::available_parallelism().map_or(1, NonZeroUsize::get);
    let outcomes: Vec<_> = thread::scope(|scope| {
        let threads: Vec<_> = (0..cores).map(|_| scope.spawn(work_or_stop_all)).collect();
        threads.into_iter().map(|thread| thread.join()).collect()
    });
    progress.finish_and_clear();
    outcomes.into_iter().try_for_each(|outcome| outcome.map_err(|_| anyhow!("the generator panicked"))?)
}

fn write_file(path: &Path, batches: Batches, properties: &WriterProperties) -> Result<()> {
    // Otherwise a power cut could keep the table's new name and lose its contents.
    Ok(write_parquet(File::create_new(path)?, batches, properties)?.sync_all()?)
}

pub(crate) fn write_parquet<W: Write + Send>(to: W, mut batches: Batches, properties: &WriterProperties) -> Result<W> {
    let first = batches.next().context("the generator gave no rows")??;
    // Without Arrow's own schema in the footer, readers that do not know string views can open the files.
    let options = ArrowWriterOptions::new().with_properties(properties.clone()).with_skip_arrow_metadata(true);
    let mut writer = ArrowWriter::try_new_with_options(to, first.schema(), options)?;
    for batch in std::iter::once(Ok(first)).chain(batches) {
        writer.write(&batch?)?;
    }
    Ok(writer.into_inner()?)
}
