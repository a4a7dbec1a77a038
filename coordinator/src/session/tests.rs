//! Sessions on a coordinator with no workers: all that happens before a query runs.

use std::path::Path;

use collet_storage::{Access, Storage};
use itertools::Itertools;

use super::*;
use crate::Coordinator;

async fn coordinator(allowed: &Path) -> Coordinator {
    let storage = Storage::new(Access::Below(vec![allowed.display().to_string()])).unwrap();
    Coordinator::start(None, None, storage, collet_shuffle::Client::new(None, Handle::current())).await.unwrap()
}

/// The columns of a query, "ok" for an update, or the error.
async fn outcome(session: &Session, sql: &str) -> String {
    match session.execute(sql.to_owned()).await {
        Ok(Outcome::Query(query)) => {
            query.schema.fields().iter().map(|it| format!("{} {}", it.name(), it.data_type())).join(", ")
        }
        Ok(Outcome::Written(_) | Outcome::Done) => "ok".to_owned(),
        Err(error) => error.to_string(),
    }
}

async fn check(session: &Session, script: &[(&str, &str)]) {
    for (sql, expected) in script {
        let outcome = outcome(session, sql).await;
        assert!(outcome.contains(expected), "{sql}\n   gave: {outcome}\n wanted: {expected}");
    }
}

#[tokio::test]
async fn describing_a_statement_changes_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let session = coordinator(folder.path()).await.session();
    assert!(session.describe("CREATE VIEW v AS SELECT 1".into()).await.unwrap().is_none());
    check(&session, &[("SELECT * FROM v", "not found")]).await;
}

#[tokio::test]
async fn a_setting_reaches_functions_in_its_own_session_only() {
    let folder = tempfile::tempdir().unwrap();
    let coordinator = coordinator(folder.path()).await;
    let (mine, theirs) = (coordinator.session(), coordinator.session());
    let default = outcome(&theirs, "SELECT now()").await;
    let script = [
        ("SET timezone = 'Asia/Tokyo'", "ok"),
        ("SET collet.adaptive = maybe", "true or false"),
        ("SET collet.nonsense = 1", "no setting 'collet.nonsense'"),
        ("SET datafusion.runtime.memory_limit = '1G'", "cannot be set by a session"),
        ("SET datafusion.execution.batch_size = 1000000000000", "at most"),
        ("RESET collet.adaptive", "ok"),
        ("SELECT now()", "Asia/Tokyo"),
    ];
    check(&mine, &script).await;
    assert_eq!(outcome(&theirs, "SELECT now()").await, default);
    check(&mine, &[("RESET timezone", "ok")]).await;
    assert_eq!(outcome(&mine, "SELECT now()").await, default);
}

#[tokio::test]
async fn views_follow_their_sources_and_cannot_form_a_cycle() {
    let folder = tempfile::tempdir().unwrap();
    let script = [
        ("CREATE VIEW a AS SELECT 1 AS x", "ok"),
        ("CREATE VIEW b (y) AS SELECT * FROM a", "ok"),
        ("CREATE OR REPLACE VIEW a AS SELECT true AS x", "ok"),
        ("CREATE OR REPLACE VIEW a AS SELECT * FROM b", "'a' would depend on itself"),
        ("CREATE OR REPLACE VIEW a AS SELECT * FROM public.a", "'a' would depend on itself"),
        ("SELECT * FROM b", "y Boolean"),
        ("DROP VIEW a", "ok"),
        ("SELECT * FROM b", "view 'b': table"),
        ("DROP VIEW b", "ok"),
    ];
    check(&coordinator(folder.path()).await.session(), &script).await;
}

#[tokio::test]
async fn a_view_is_read_as_its_author_meant_it() {
    let folder = tempfile::tempdir().unwrap();
    let script = [
        ("SET datafusion.sql_parser.enable_ident_normalization = false", "ok"),
        ("CREATE VIEW v AS SELECT 1 AS Mixed", "ok"),
        ("RESET ALL", "ok"),
        ("SELECT * FROM v", "Mixed Int64"),
    ];
    check(&coordinator(folder.path()).await.session(), &script).await;
}

#[tokio::test]
async fn a_table_is_opened_anew_by_each_statement_and_its_files_are_never_removed() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("t.csv");
    let session = coordinator(folder.path()).await.session();
    let create = format!("CREATE EXTERNAL TABLE t STORED AS CSV LOCATION '{}'", file.display());
    check(&session, &[(&create, "t.csv"), ("SELECT * FROM t", "not found")]).await;

    std::fs::write(&file, "a\n1\n").unwrap();
    let by_path = format!("SELECT * FROM '{}'", file.display());
    check(&session, &[(&create, "ok"), ("DROP TABLE t", "ok"), (&create, "ok"), (&by_path, "a Int64")]).await;

    std::fs::remove_file(&file).unwrap();
    check(&session, &[("SELECT * FROM t", "table 't': "), ("DROP TABLE t", "ok")]).await;
}

#[tokio::test]
async fn a_path_outside_the_allowed_folders_is_refused() {
    let (allowed, other) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let file = other.path().join("t.csv");
    std::fs::write(&file, "a\n1\n").unwrap();
    let sql = format!("SELECT * FROM '{}'", file.display());
    check(&coordinator(allowed.path()).await.session(), &[(&sql, "--allow")]).await;
}

#[tokio::test]
async fn unsupported_statements_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    let script = [
        ("CREATE VIEW v AS SELECT 1 AS x", "ok"),
        ("INSERT INTO v VALUES (1)", "only a table takes an INSERT"),
        ("DELETE FROM v", "DELETE is not supported"),
        ("WITH w AS (SELECT 1) INSERT INTO v SELECT * FROM w", "put any WITH after INSERT INTO"),
        ("COPY v TO 'out.parquet'", "--allow"),
        ("EXPLAIN ANALYZE COPY v TO 'out.parquet'", "--allow"),
        ("CREATE TABLE t AS SELECT 1", "give it a LOCATION"),
        ("SELECT 1 INTO t", "SELECT INTO is not supported"),
        ("CREATE VIEW system.v AS SELECT 1", "belong in the schema 'public'"),
        ("START TRANSACTION", "transactions are not supported"),
        ("SELECT * FROM v WHERE x = $1", "parameters are not supported"),
    ];
    check(&coordinator(folder.path()).await.session(), &script).await;
}

#[tokio::test]
async fn a_type_too_deep_for_clients_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let sql = format!("SELECT NULL::INT{} AS x", "[]".repeat(51));
    check(&coordinator(folder.path()).await.session(), &[(&sql, "that of x is deeper")]).await;
}

#[tokio::test]
async fn a_panic_while_planning_fails_only_that_statement() {
    let folder = tempfile::tempdir().unwrap();
    let session = coordinator(folder.path()).await.session();
    let error = session.off_runtime::<()>(async |_| panic!("a planner's bug")).await.unwrap_err();
    assert!(error.to_string().contains("a planner's bug"), "{error}");
    check(&session, &[("SELECT 1 AS x", "x Int64")]).await;
}
