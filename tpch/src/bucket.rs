//! Finds a data set in a bucket, and generates what it lacks. Nothing that is there is ever changed.
//!
//! A bucket has neither locks nor renames. But a file appears whole or not at all, and is the same whoever generates
//! it, so any run can finish a table that another began.

use std::num::NonZeroUsize;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use collet_storage::{Access, Config, Environment, Storage};
use futures::{StreamExt, TryStreamExt, stream};
use object_store::path::Path;
use object_store::{GetOptions, GetRange, ObjectMeta, ObjectStore, PutMode};
use parquet::errors::ParquetError;
use parquet::file::metadata::{ParquetMetaData, ParquetMetaDataReader};

use crate::data::{Data, Request, StoredTable, reconcile};
use crate::generate::{file_name, progress_bar, properties, write_parquet};
use crate::workload::{Dataset, Table};

const FOOTERS_AT_ONCE: usize = 32;
const TAIL_BYTES: u64 = 256 << 10;

pub(crate) struct Bucket {
    storage: Arc<Storage>,
    objects: Arc<dyn ObjectStore>,
    url: String,
    prefix: Path,
}

impl Bucket {
    pub fn open(url: &str, environment: Environment) -> Result<Bucket> {
        let storage = Storage::with_config(Access::Anywhere, Config { environment, ..Config::default() })?;
        let (objects, prefix) =
            storage.locate(url).map_err(|error| anyhow::Error::msg(error.message().into_owned()))?;
        Ok(Bucket { storage, objects, url: url.to_owned(), prefix })
    }

    fn failure(&self, error: object_store::Error) -> anyhow::Error {
        anyhow::Error::msg(self.storage.explain(&self.url, error).message().into_owned())
    }

    /// Each file that is neither hidden nor empty, with the first segment of its path below the prefix.
    pub async fn visible_files(&self) -> Result<Vec<(String, ObjectMeta)>> {
        let listed = self.objects.list(Some(&self.prefix)).try_collect::<Vec<_>>().await;
        let visible = |file: ObjectMeta| {
            let parts: Vec<_> = file.location.prefix_match(&self.prefix)?.map(|it| it.as_ref().to_owned()).collect();
            let is_visible = file.size > 0 && !parts.iter().any(|part| part.starts_with(['.', '_']));
            Some((parts.into_iter().next().filter(|_| is_visible)?, file))
        };
        Ok(listed.map_err(|error| self.failure(error))?.into_iter().filter_map(visible).collect())
    }

    pub async fn prepare(&self, request: Request) -> Result<Data> {
        let mut has_generated = false;
        loop {
            let files = self.visible_files().await?;
            let tables = self.survey(&files, request).await?;
            match reconcile(request, &tables)? {
                (dataset, missing) if missing.is_empty() => {
                    return Ok(Data { folder: self.url.clone(), dataset, tables });
                }
                (_, missing) if has_generated => bail!("its {} is still incomplete", missing[0].name),
                (dataset, missing) => self.generate(dataset, missing, &files).await?,
            }
            has_generated = true;
        }
    }

    async fn survey(&self, files: &[(String, ObjectMeta)], request: Request) -> Result<Vec<StoredTable>> {
        let mut tables = Vec::new();
        for name in request.workload.table_names() {
            // A server names a table for its file, up to the first dot.
            let own = files.iter().filter(|(entry, _)| entry.split('.').next() == Some(name));
            let Some((entry, _)) = own.clone().next() else { continue };
            if let Some((other, _)) = own.clone().find(|(other, _)| other != entry) {
                bail!("both {entry} and {other} would be the table {name}");
            }
            let mut table = StoredTable::new(name, format!("{}/{entry}", self.url));
            table.may_be_unfinished = true;
            let mut footers = stream::iter(own).map(|(_, file)| self.footer(file)).buffered(FOOTERS_AT_ONCE);
            while let Some(footer) = footers.try_next().await? {
                table.add(&footer)?;
            }
            tables.push(table);
        }
        Ok(tables)
    }

    async fn footer(&self, file: &ObjectMeta) -> Result<ParquetMetaData> {
        let (mut reader, mut length) = (ParquetMetaDataReader::new(), TAIL_BYTES);
        loop {
            let range = GetRange::Offset(file.size.saturating_sub(length));
            let options = GetOptions { range: Some(range), ..GetOptions::default() };
            let tail = async { self.objects.get_opts(&file.location, options).await?.bytes().await };
            match reader.try_parse_sized(&tail.await.map_err(|error| self.failure(error))?, file.size) {
                Err(ParquetError::NeedMoreData(needed)) if needed as u64 > length => length = needed as u64,
                parsed => {
                    let footer = parsed.and_then(|()| reader.finish());
                    return footer.with_context(|| format!("cannot read {} as Parquet", file.location));
                }
            }
        }
    }

    async fn generate(&self, dataset: Dataset, tables: Vec<Table>, present: &[(String, ObjectMeta)]) -> Result<()> {
        eprintln!("Generating {dataset} in {}", self.url);
        let mut jobs = Vec::new();
        for table in tables.into_iter().map(Arc::new) {
            let key = |file| self.prefix.clone().join(table.name).join(file_name(file));
            let absent = (1..=table.files()).filter(|&file| present.iter().all(|(_, it)| it.location != key(file)));
            jobs.extend(absent.map(|file| (Arc::clone(&table), file, key(file))));
        }
        let (progress, properties) = (progress_bar(jobs.len())?, properties(dataset)?);
        let put = async |(table, file, key): (Arc<Table>, i32, Path)| {
            let properties = properties.clone();
            let write = move || write_parquet(Vec::new(), (table.generate)(file, table.files()), &properties);
            let bytes = tokio::task::spawn_blocking(write).await??;
            match self.objects.put_opts(&key, bytes.into(), PutMode::Create.into()).await {
                Ok(_) | Err(object_store::Error::AlreadyExists { .. }) => progress.inc(1),
                Err(error) => return Err(self.failure(error).context(format!("cannot write {key}"))),
            }
            Ok(())
        };
        // One more than the cores, so that an upload leaves none idle.
        let at_once = std::thread::available_parallelism().map_or(1, NonZeroUsize::get) + 1;
        let outcome = stream::iter(jobs).map(put).buffer_unordered(at_once).try_collect().await;
        progress.finish_and_clear();
        outcome
    }
}
