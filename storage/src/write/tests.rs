//! The commit protocol, a step at a time. A copy of the folder between two steps is what a crash there would leave.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fs;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch};
use arrow::datatypes::Int64Type;
use datafusion::common::Result;
use datafusion::execution::TaskContext;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use futures::future::LocalBoxFuture;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use tempfile::TempDir;
use tokio_util::sync::CancellationToken;

use super::files::Files;
use super::log::{Head, Log};
use super::names::WriteId;
use super::*;
use crate::listing::Listed;
use crate::location::file_name;
use crate::{Access, ReadRequest, Storage, Table, TableDefinition, encode_splits};

/// More than are moved or deleted at once, so that some steps leave either half done.
const PARTITIONS: i64 = 36;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Verb {
    Create,
    Append,
    Overwrite,
}

type Running = LocalBoxFuture<'static, Result<Written>>;

/// File operations queue for one thread, which [`step`] can hold.
fn run(test: impl Future<Output = ()>) {
    tokio::runtime::Builder::new_current_thread().max_blocking_threads(1).enable_all().build().unwrap().block_on(test);
}

/// Lets `work` ask for file operations, and then carries those out.
async fn step<T>(work: &mut LocalBoxFuture<'_, T>) -> Option<T> {
    let (release, held) = std::sync::mpsc::channel::<()>();
    tokio::task::spawn_blocking(move || held.recv());
    let outcome = work.now_or_never();
    drop(release);
    tokio::task::spawn_blocking(|| ()).await.unwrap();
    outcome
}

fn storage() -> Arc<Storage> {
    Storage::new(Access::Anywhere).unwrap()
}

fn new_folder() -> (TempDir, String) {
    let parent = TempDir::new().unwrap();
    let folder = parent.path().canonicalize().unwrap().join("t").to_str().unwrap().to_owned();
    (parent, folder)
}

fn batch(ids: Range<i64>) -> RecordBatch {
    let keys: ArrayRef = Arc::new(Int64Array::from_iter_values(ids.clone().map(|id| id % PARTITIONS)));
    RecordBatch::try_from_iter([("id", Arc::new(Int64Array::from_iter_values(ids)) as ArrayRef), ("k", keys)]).unwrap()
}

async fn plan(storage: &Storage, folder: &str, verb: Verb) -> Write {
    if verb == Verb::Create {
        let clauses = Clauses { partitioned_by: vec!["k".into()], ..Clauses::default() };
        let target = storage.table_target(folder, clauses, false).await.unwrap();
        return target.write(batch(0..0).schema().fields()).unwrap();
    }
    let definition = TableDefinition::from_path(folder).unwrap();
    let target = storage.insert_target(&definition, verb == Verb::Overwrite).await.unwrap();
    target.insert(&definition, &storage.open(&definition).await.unwrap()).unwrap()
}

async fn attempt(sink: &Sink, batches: Vec<RecordBatch>, context: &TaskContext) -> Result<RecordBatch> {
    let rows = RecordBatchStreamAdapter::new(batch(0..0).schema(), stream::iter(batches.into_iter().map(Ok)));
    storage().write(&sink.encode(), Box::pin(rows), context).await
}

/// A write whose one task has two attempts, of which the first loses.
async fn start(folder: &str, verb: Verb, ids: Range<i64>) -> Running {
    let write = plan(&storage(), folder, verb).await;
    let sink = write.sink();
    let reports = stream::once(async move {
        attempt(&sink, vec![batch(-1..0)], &TaskContext::default()).await?;
        attempt(&sink, vec![batch(ids)], &TaskContext::default()).await
    });
    write
        .run(Box::pin(RecordBatchStreamAdapter::new(Staged::schema(), reports)), CancellationToken::new())
        .boxed_local()
}

async fn write(folder: &str, verb: Verb, ids: Range<i64>) {
    let written = start(folder, verb, ids.clone()).await.await.unwrap();
    assert!(written.rows == ids.count() as u64 && written.unpublished.is_none(), "{written:?}");
}

async fn open(storage: &Storage, location: &str) -> Arc<Table> {
    storage.open(&TableDefinition::from_path(location).unwrap()).await.unwrap()
}

async fn ids_of(table: &Table) -> Vec<i64> {
    let (splits, columns) = (encode_splits(&table.splits(&[0], None).unwrap()), vec![0]);
    let request = ReadRequest { layout: table.layout(), splits, columns };
    let batches: Vec<_> =
        storage().read(request, Arc::default()).unwrap().map(|rows| rows?.into_batch()).try_collect().await.unwrap();
    batches.iter().flat_map(|batch| batch.column(0).as_primitive::<Int64Type>().values().to_vec()).sorted().collect()
}

async fn ids(location: &str) -> Vec<i64> {
    ids_of(&*open(&storage(), location).await).await
}

/// Every file below `folder`, by its path from there.
fn tree(folder: impl AsRef<Path>) -> Vec<String> {
    let below = |entry: fs::DirEntry| {
        let name = entry.file_name().into_string().unwrap();
        match entry.path().is_dir() {
            true => tree(entry.path()).into_iter().map(|path| format!("{name}/{path}")).collect(),
            false => vec![name],
        }
    };
    fs::read_dir(folder).into_iter().flatten().flatten().flat_map(below).sorted().collect()
}

fn count(folder: &str, suffix: &str) -> usize {
    tree(folder).iter().filter(|path| path.ends_with(suffix)).count()
}

/// A copy as it would be a day later.
fn aged_copy(folder: &str) -> (TempDir, String) {
    let (parent, copy) = new_folder();
    for path in tree(folder) {
        let to = Path::new(&copy).join(&path);
        fs::create_dir_all(to.parent().unwrap()).unwrap();
        fs::copy(Path::new(folder).join(path), &to).unwrap();
        fs::File::open(to).unwrap().set_modified(SystemTime::now() - Duration::from_secs(86_400)).unwrap();
    }
    (parent, copy)
}

fn log(folder: &str) -> Log {
    Log { files: Files::new(storage().store.clone()), folder: folder.to_owned() }
}

async fn check_every_crash(verb: Verb, after: Vec<i64>) {
    let (_parent, folder) = new_folder();
    write(&folder, Verb::Create, 0..PARTITIONS).await;
    let (reader, before) = (storage(), (0..PARTITIONS).collect_vec());
    let mut running = start(&folder, verb, 100..100 + PARTITIONS).await;
    let (mut states, mut is_committed, mut was_torn, mut snapshots) = (BTreeSet::new(), false, false, Vec::new());
    while step(&mut running).await.is_none() {
        let staged = count(&folder, ".tmp");
        // The steps that only stage one more file are all alike.
        if !states.insert((staged.min(2), tree(&folder).into_iter().filter(|it| !it.ends_with(".tmp")).collect_vec())) {
            continue;
        }
        is_committed |= count(&folder, ".commit") == 2;
        let (expected, files) = (if is_committed { &after } else { &before }, count(&folder, ".parquet"));
        let is_torn = files != expected.len();
        assert!(!is_torn || is_committed, "a file is visible before the commit");
        was_torn |= is_torn && files != before.len();
        assert!(files == expected.len() || files == before.len() || count(&folder, "_SUCCESS") == 0);
        let table = open(&reader, &folder).await;
        assert_eq!(&ids_of(&table).await, expected);
        snapshots.extend(is_committed.then_some(table));
        assert_eq!(&ids(&format!("{folder}/*/*.parquet")).await, expected);
        let in_partition = expected.iter().copied().filter(|id| id % PARTITIONS == 1).collect_vec();
        assert_eq!(ids(&format!("{folder}/k=1")).await, in_partition);

        let (_parent, crashed) = aged_copy(&folder);
        write(&crashed, Verb::Append, 1000..1001).await;
        assert_eq!(ids(&crashed).await, [&expected[..], &[1000]].concat());
        let left = [".parquet", ".tmp", ".lease", "_SUCCESS"].map(|suffix| count(&crashed, suffix));
        assert_eq!(left, [expected.len() + 1, 0, 0, 1]);
    }
    assert!(was_torn && states.len() >= 10, "only {} states were tried", states.len());
    for table in snapshots {
        assert_eq!(ids_of(&table).await, after, "a query that began before the files moved");
    }
}

#[test]
fn a_crash_at_any_step_of_an_append_leaves_all_or_nothing() {
    run(check_every_crash(Verb::Append, (0..PARTITIONS).chain(100..100 + PARTITIONS).collect()));
}

#[test]
fn a_crash_at_any_step_of_an_overwrite_leaves_all_or_nothing() {
    run(check_every_crash(Verb::Overwrite, (100..100 + PARTITIONS).collect()));
}

/// Lists a folder at a time, and lets `meanwhile` run between them.
async fn slow_walk(storage: &Storage, base: &str, meanwhile: impl AsyncFn()) -> Result<Walked> {
    let mut walked = Walked::default();
    for folder in storage.store.children(base).await?.folders {
        meanwhile().await;
        if file_name(&folder) == LOG_FOLDER {
            walked.logs.insert(base.to_owned());
            continue;
        }
        let files = storage.store.children(&folder).await?.files;
        walked.files.extend(files.into_iter().map(|file| Listed { file, folders: String::new() }));
    }
    Ok(walked)
}

#[test]
fn a_listing_that_overlaps_writes_shows_each_whole_or_not_at_all() {
    run(async {
        let (mut torn_walks, mut conflicts) = (0, 0);
        for seed in 0..12 {
            let ((_parent, folder), reader) = (new_folder(), storage());
            write(&folder, Verb::Create, 0..4).await;
            let mut writers = Vec::new();
            for (verb, first) in [(Verb::Append, 36), (Verb::Overwrite, 72), (Verb::Append, 108)] {
                writers.push((first, start(&folder, verb, first..first + 4).await));
            }
            let (writers, ended) = (futures::lock::Mutex::new(writers), RefCell::new(Vec::new()));
            let random = RefCell::new(fastrand::Rng::with_seed(seed));
            let advance = async || {
                let mut writers = writers.lock().await;
                for _ in 0..seed + 1 {
                    let Some(index) = random.borrow_mut().choice(0..writers.len()) else { return };
                    if let Some(outcome) = step(&mut writers[index].1).await {
                        ended.borrow_mut().push((writers.remove(index).0, outcome));
                    }
                }
            };
            let is_whole = |walked: &Walked| {
                let versions = walked.files.iter().counts_by(|it| file_name(&it.file.path)[..13].to_owned());
                !versions.is_empty() && versions.values().all(|&files| files == 4)
            };
            while ended.borrow().len() < 3 {
                let was_torn = RefCell::new(false);
                let walk = || {
                    slow_walk(&reader, &folder, &advance)
                        .inspect(|it| *was_torn.borrow_mut() |= !is_whole(it.as_ref().unwrap()))
                };
                let settled = reader.logs.settle(&reader.store, &folder, Instant::now(), walk, |_| true).await.unwrap();
                assert!(is_whole(&settled), "seed {seed}");
                torn_walks += usize::from(was_torn.into_inner());
            }
            // An overwrite succeeds only if it comes first, so no append is ever lost.
            let (done, failed): (Vec<_>, Vec<_>) = ended.into_inner().into_iter().partition(|(_, it)| it.is_ok());
            assert!(failed.iter().all(|(first, it)| *first == 72 && format!("{it:?}").contains("another write")));
            conflicts += failed.len();
            let firsts = done.iter().map(|(first, _)| *first).chain(failed.iter().map(|_| 0)).sorted();
            assert_eq!(ids(&folder).await, firsts.flat_map(|first| first..first + 4).collect_vec(), "seed {seed}");
            assert_eq!([".tmp", ".lease"].map(|suffix| count(&folder, suffix)), [0, 0], "seed {seed}");
        }
        assert!(torn_walks > 0 && conflicts > 0, "{torn_walks} torn walks, {conflicts} conflicts");
    });
}

#[test]
fn a_put_that_meets_its_own_manifest_has_committed() {
    run(async {
        let (_parent, folder) = new_folder();
        write(&folder, Verb::Create, 0..1).await;
        let mut manifest = log(&folder).manifest(1).await.unwrap().unwrap();
        assert!(log(&folder).commit(1, &manifest).await.unwrap());
        manifest.write = WriteId::random();
        assert!(!log(&folder).commit(1, &manifest).await.unwrap());
    });
}

#[test]
fn a_named_file_that_appears_meanwhile_is_kept_and_fails_the_write_unless_it_is_the_same() {
    run(async {
        for (theirs, is_same) in [("id,k\n1,1\n", true), ("id,k\n2,2\n", false)] {
            let (parent, stem) = new_folder();
            let path = format!("{stem}.csv");
            let target = storage().copy_target(&path, Clauses::default()).await.unwrap();
            let write = target.write(batch(0..0).schema().fields()).unwrap();
            fs::write(&path, theirs).unwrap();
            let sink = write.sink();
            let reports = stream::once(async move { attempt(&sink, vec![batch(1..2)], &TaskContext::default()).await });
            let reports = Box::pin(RecordBatchStreamAdapter::new(Staged::schema(), reports));
            assert_eq!(write.run(reports, CancellationToken::new()).await.is_ok(), is_same);
            assert_eq!((fs::read_to_string(&path).unwrap().as_str(), tree(parent.path()).len()), (theirs, 1));
        }
    });
}

#[test]
fn a_writer_that_was_taken_for_dead_cannot_commit() {
    run(async {
        let (_parent, folder) = new_folder();
        write(&folder, Verb::Create, 0..1).await;
        let mut paused = start(&folder, Verb::Append, 10..11).await;
        while count(&folder, ".tmp") < 2 {
            assert!(step(&mut paused).await.is_none());
        }
        let lease = tree(&folder).into_iter().find(|path| path.ends_with(".lease")).unwrap();
        write(&folder, Verb::Append, 1..2).await;
        assert_eq!(count(&folder, ".tmp"), 2, "a live write's files were swept");
        fs::File::open(Path::new(&folder).join(lease)).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
        write(&folder, Verb::Append, 2..3).await;
        assert!(paused.await.unwrap_err().to_string().contains("nothing was written"));
        assert_eq!(ids(&folder).await, [0, 1, 2]);
    });
}

#[test]
fn old_manifests_go_and_a_newer_format_is_refused() {
    run(async {
        let (_parent, first) = new_folder();
        write(&first, Verb::Create, 0..1).await;
        write(&first, Verb::Append, 1..2).await;
        let (_parent, folder) = aged_copy(&first);
        write(&folder, Verb::Append, 2..3).await;
        assert_eq!((count(&folder, ".commit"), Head::of(&log(&folder).list().await.unwrap()).version), (2, 3));

        fs::write(format!("{folder}/_collet/00000004.commit"), r#"{"format": 2}"#).unwrap();
        let error = storage().open(&TableDefinition::from_path(&folder).unwrap()).await.unwrap_err();
        assert!(error.to_string().contains("is in format 2"), "{error}");
    });
}

#[test]
fn rows_of_many_partitions_are_written_early_when_memory_is_short() {
    run(async {
        let (_parent, folder) = new_folder();
        let sink = plan(&storage(), &folder, Verb::Create).await.sink().discarding();
        let batches = (0..20).map(|index| batch(index * 1000..(index + 1) * 1000)).collect_vec();
        let mut files = Vec::new();
        for memory in [1 << 30, 1 << 20] {
            let runtime = RuntimeEnvBuilder::new().with_memory_limit(memory, 1.0).build_arc().unwrap();
            let context = TaskContext::default().with_runtime(runtime);
            let staged = Staged::from_batch(&attempt(&sink, batches.clone(), &context).await.unwrap());
            assert_eq!(
                (staged.iter().map(|file| file.rows).sum::<u64>(), context.memory_pool().reserved()),
                (20_000, 0)
            );
            files.push(staged.len() as i64);
        }
        assert!(files[0] == PARTITIONS && files[1] > 3 * PARTITIONS, "{files:?}");
        assert_eq!(tree(&folder), [""; 0]);
    });
}
