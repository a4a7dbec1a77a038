//! Where Collet's decimals differ from DataFusion's, and so cannot be in the corpus.

use crate::harness::Sandbox;

#[tokio::test]
async fn a_sum_that_overflows_is_an_error_wherever_it_stands() {
    let sandbox = Sandbox::new().await;
    let server = sandbox.serve().await;
    let mut session = server.session().await;
    let rows = "(SELECT value AS id, CAST(concat('8', repeat('0', 36), value) AS DECIMAL(38, 0)) AS n FROM range(4))";
    for query in [
        "SELECT sum(n) FROM rows",
        "SELECT sum(n) FROM rows GROUP BY id / 2",
        "SELECT sum(n), median(id) FROM rows GROUP BY ROLLUP (id)",
        "SELECT sum(n) OVER (ORDER BY id ROWS 1 PRECEDING) FROM rows",
        "SELECT sum(n) OVER (ORDER BY id ROWS 1000 PRECEDING) FROM rows",
    ] {
        let error = session.error(&query.replace("rows", rows)).await;
        assert!(error.contains("overflows 38 digits"), "{query}: {error}");
    }
    let sliding = "SELECT sum(CAST(value AS DECIMAL(38, 0))) OVER (ORDER BY value ROWS 1 PRECEDING) AS n FROM range(4)";
    assert_eq!(session.text(&format!("SELECT sum(n) FROM ({sliding})")).await, "9");
}
