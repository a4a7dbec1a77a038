//! Rules that save work, or that divide a sort.

use super::{Rig, assert_shows};
use crate::harness::fixtures::Table;

/// In order of `id`. `score` has ties and NULLs, and most rows have the same `mood`.
const FACTS: Table = Table {
    name: "facts",
    files: 2,
    groups_per_file: 20,
    sql: "SELECT value AS id, CASE WHEN value % 11 > 0 THEN value * 7919 % 500 END AS score,
                 CASE WHEN value % 10 > 0 THEN 'much-the-same-as-ever' ELSE concat('mood-', value % 70) END AS mood
          FROM range(8000)",
};
const SCANS_FACTS: &str = "plan LIKE '%Scan facts%'";

async fn rig() -> Rig {
    Rig::new(&[FACTS], &["task_bytes = 1"]).await
}

#[tokio::test]
async fn a_sort_in_ranges_gives_every_row_in_order() {
    let mut rig = Rig::new(&[FACTS], &["task_bytes = 8000"]).await;
    for sql in [
        "SELECT id, score FROM facts ORDER BY score, id",
        "SELECT id, score FROM facts ORDER BY score DESC, id",
        "SELECT id, score FROM facts ORDER BY score DESC NULLS LAST, id DESC",
        "SELECT id FROM facts ORDER BY score % 7 NULLS FIRST, mood DESC, -id",
        // Rows that tie are alike, so any order of them is the same.
        "SELECT score FROM facts ORDER BY score DESC",
        "SELECT mood FROM facts ORDER BY mood",
        "SELECT id, score FROM facts ORDER BY score DESC, id OFFSET 4321",
    ] {
        let trace = rig.compare(sql).await;
        assert_eq!(rig.stages(&trace, "sum(rows)", "exchange = 'range'").await, 8000, "{sql}\n{}", trace.plan);
        let sorting = rig.tasks(&trace, "count(*) FILTER (WHERE input_rows > 0)", "plan LIKE '%Sort by%'").await;
        assert!(sorting > 1, "one task sorted {sql}\n{}", trace.plan);
    }
    let whole = rig.compare_without("range_sort", "SELECT id, score FROM facts ORDER BY score, id").await;
    assert_eq!(rig.stages(&whole, "max(tasks)", "plan LIKE '%Sort by%'").await, 1);
}

#[tokio::test]
async fn a_limit_does_not_launch_every_task() {
    let mut rig = rig().await;
    let sql = "SELECT id FROM facts WHERE id % 100 = 1 LIMIT 4 OFFSET 1";
    let trace = rig.compare(sql).await;
    assert_eq!(rig.stages(&trace, "max(tasks)", SCANS_FACTS).await, 40);
    let launched = rig.tasks(&trace, "count(*)", SCANS_FACTS).await;
    assert!(launched < 40, "all {launched} tasks were launched");

    let whole = rig.compare_without("early_limit", sql).await;
    assert_eq!(rig.tasks(&whole, "count(*)", SCANS_FACTS).await, 40);
}

#[tokio::test]
async fn a_repeated_subplan_runs_once() {
    let mut rig = rig().await;
    let sql = "WITH totals AS (SELECT score, sum(id) AS total FROM facts GROUP BY score)
               SELECT a.score, a.total - b.total FROM totals a JOIN totals b ON a.total % 500 = b.score ORDER BY 1";
    let trace = rig.compare(sql).await;
    assert_eq!(rig.stages(&trace, "sum(input_rows)", SCANS_FACTS).await, 8000, "{}", trace.plan);
    let twice = rig.compare_without("shared_subplan", sql).await;
    assert_eq!(twice.plan.matches("Scan facts").count(), 2, "{}", twice.plan);
}

#[tokio::test]
async fn an_empty_stage_spares_the_scan_that_it_would_join() {
    let mut rig = rig().await;
    let sql = "SELECT count(*), sum(score) FROM facts JOIN small ON id = k WHERE reverse(name) = 'nobody'";
    let trace = rig.compare(sql).await;
    assert_shows(&trace.plan, "* empty_stage: ");
    assert!(!trace.plan.contains("Scan facts"), "{}", trace.plan);
    assert_shows(&rig.compare_without("empty_stage", sql).await.plan, "Scan facts");
}

#[tokio::test]
async fn a_key_filter_skips_row_groups() {
    let mut rig = rig().await;
    // The keys are 1,000 to 1,007, which is not in any footer. Rows are counted as they leave the files.
    let keys = "SELECT 1000 + w / 10 - 1 AS wanted FROM small";
    let sql = format!("SELECT id, score FROM facts JOIN ({keys}) s ON id = wanted ORDER BY id");
    let trace = rig.compare(&sql).await;
    assert_shows(&trace.plan, "* key_filter: id is among wanted");
    let read = rig.stages(&trace, "sum(input_rows)", SCANS_FACTS).await;
    assert!(read < 400, "{read} rows were read, and one row group has 200\n{}", trace.plan);

    let whole = rig.compare_without("key_filter", &sql).await;
    assert!(rig.stages(&whole, "sum(input_rows)", SCANS_FACTS).await >= 8000, "{}", whole.plan);
}

#[tokio::test]
async fn a_sample_measures_a_filter_that_no_footer_can_judge() {
    let mut rig = rig().await;
    let sql =
        "SELECT count(*), sum(v) FROM facts f JOIN big b ON f.score = b.id WHERE f.id % 100 <> 1 AND f.id % 50 = 1";
    let trace = rig.compare(sql).await;
    assert_shows(&trace.plan, "* sample: the filter on facts keeps about 80 rows");
    assert_eq!(rig.stages(&trace, "sum(rows)", "exchange = 'sample'").await, 8);

    let unsampled = rig.compare_without("sample", sql).await;
    assert_eq!(rig.stages(&unsampled, "count(*)", "exchange = 'sample'").await, 0);
}
