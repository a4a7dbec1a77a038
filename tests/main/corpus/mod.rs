//! Runs the sqllogictest files in `tests/sql` in every mode.
//!
//! `COLLET_TEST_FILE=joins` picks the files with that in their name. `UPDATE_EXPECT=1 cargo test corpus::datafusion`
//! rewrites the expected results from plain DataFusion. Records that only Collet can run say `skipif datafusion`.
//! `COLLET_TEST_SEED` shifts which rule is off for which record in `each_rule_off_in_turn`.

mod embedded;
mod firing;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{env, fs, io};

use async_trait::async_trait;
use sqllogictest::{
    AsyncDB, DBOutput, DefaultColumnType, MakeConnection, Record, Runner, default_normalizer, default_validator,
    strict_column_validator,
};

use self::embedded::Replay;
use crate::harness::{Answer, Sandbox, Session};
use crate::modes::{Deployment, Mode};

#[async_trait]
impl AsyncDB for Session {
    type Error = io::Error;
    type ColumnType = DefaultColumnType;

    async fn run(&mut self, sql: &str) -> io::Result<DBOutput<DefaultColumnType>> {
        match Session::run(self, sql).await {
            Ok(Answer { types, .. }) if types.is_empty() => Ok(DBOutput::StatementComplete(0)),
            Ok(Answer { types, rows }) => Ok(DBOutput::Rows { types, rows }),
            Err(error) => Err(io::Error::other(format!("{error:#}"))),
        }
    }

    async fn shutdown(&mut self) {}

    fn engine_name(&self) -> &str {
        if matches!(self, Self::DataFusion(_)) { "datafusion" } else { "collet" }
    }
}

fn files() -> Vec<PathBuf> {
    let wanted = env::var("COLLET_TEST_FILE").unwrap_or_default();
    let entries = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/sql")).unwrap().map(Result::unwrap);
    let entries = entries.filter(|entry| entry.file_name().to_string_lossy().contains(&wanted));
    let mut files: Vec<_> = entries.map(|entry| entry.path()).collect();
    assert!(!files.is_empty(), "no file in tests/sql matches {wanted:?}");
    files.sort();
    files
}

/// Each file has its own runner, and so its own session.
fn runner(deployment: &Deployment) -> Runner<Session, impl MakeConnection<Conn = Session>> {
    let mut runner = Runner::new(move || async move { Ok(deployment.session().await) });
    runner.with_column_validator(strict_column_validator);
    runner.set_var("DATA".to_owned(), deployment.sandbox.data().display().to_string());
    runner
}

/// Prints every record that fails, not only the first, and counts them.
async fn failures<D: AsyncDB>(
    mut runner: Runner<D, impl MakeConnection<Conn = D>>,
    records: Vec<Record<D::ColumnType>>,
) -> usize {
    let mut failures = 0;
    for record in records {
        if let Err(error) = runner.run_async(record).await {
            eprintln!("{}", error.display(false));
            failures += 1;
        }
    }
    failures
}

async fn check(mode: Mode) {
    let mut deployment = mode.deploy().await;
    let mut failed = 0;
    for file in files() {
        failed += failures(runner(&deployment), sqllogictest::parse_file(file).unwrap()).await;
    }
    assert_eq!(failed, 0, "records failed in mode {mode:?}");
    if env::var_os("COLLET_TEST_FILE").is_none() {
        firing::assert_rules_fired(&mut deployment.session().await, mode).await;
    }
    deployment.assert_effective().await;
}

/// Rules lean on each other, so one missing rule is not the same as all of them.
#[tokio::test]
async fn each_rule_off_in_turn() {
    let mut deployment = Mode::OneRuleOff.deploy().await;
    let first = env::var("COLLET_TEST_SEED").map_or(0, |seed| seed.parse().unwrap());
    let mut failed = 0;
    for file in files() {
        let mut runner = runner(&deployment);
        let mut rules = firing::RULES.iter().map(|(rule, _)| rule).cycle().skip(first % firing::RULES.len());
        for record in sqllogictest::parse_file(file).unwrap() {
            let rule = if matches!(record, Record::Query { .. }) { rules.next() } else { None };
            if let Some(rule) = rule {
                runner.run_script_async(&format!("statement ok\nSET collet.disabled_rules = '{rule}'")).await.unwrap();
            }
            if let Err(error) = runner.run_async(record).await {
                eprintln!("without {rule:?}: {}", error.display(false));
                failed += 1;
            }
        }
    }
    assert_eq!(failed, 0, "records failed with one rule off");
    deployment.assert_effective().await;
}

#[tokio::test]
async fn embedded() {
    let sandbox = Arc::new(Sandbox::new().await);
    let mut failed = 0;
    for file in files() {
        let records = sqllogictest::parse_file(file).unwrap();
        let mut runner = Runner::new(|| async { Ok(Replay::record(sandbox.clone(), &records).await) });
        runner.set_var("DATA".to_owned(), sandbox.data().display().to_string());
        failed += failures(runner, records.clone()).await;
    }
    assert_eq!(failed, 0, "records failed in `collet sql`");
}

#[tokio::test]
async fn datafusion() {
    if env::var_os("UPDATE_EXPECT").is_some() {
        let deployment = Mode::DataFusion.deploy().await;
        for file in files() {
            let mut runner = runner(&deployment);
            let update =
                runner.update_test_file(file, " ", default_validator, default_normalizer, strict_column_validator);
            update.await.unwrap();
        }
    }
    check(Mode::DataFusion).await;
}

#[tokio::test]
async fn serve() {
    check(Mode::Serve).await;
}

#[tokio::test]
async fn cluster() {
    check(Mode::Cluster).await;
}

#[tokio::test]
async fn tiny_tasks() {
    check(Mode::TinyTasks).await;
}

#[tokio::test]
async fn broadcast_forced() {
    check(Mode::Broadcast).await;
}

#[tokio::test]
async fn broadcast_forbidden() {
    check(Mode::Partitioned).await;
}

#[tokio::test]
async fn adaptive_off() {
    check(Mode::NotAdaptive).await;
}

#[tokio::test]
async fn written_join_order() {
    check(Mode::WrittenOrder).await;
}

#[tokio::test]
async fn spill_forced() {
    check(Mode::Spill).await;
}

#[tokio::test]
async fn every_task_copied() {
    check(Mode::Copies).await;
}

#[tokio::test]
async fn rules_off() {
    check(Mode::RulesOff).await;
}
