//! Azure against Azurite, and GCS and web servers against the mock.

use super::mock::Mock;
use super::servers::{AZURE_SAS, Server};
use super::{assert_says, latest_cost};
use crate::harness::{Outcome, Sandbox, Session};

const TOTALS: &str = "SELECT count(*), sum(v), max(s) FROM";

async fn sql(sandbox: &Sandbox, sql: &str) -> Outcome {
    sandbox.run(&["sql", "--format", "csv", "-c", sql]).await
}

#[tokio::test]
async fn azure_takes_a_key_or_a_signature() {
    let mut sandbox = Mock::start().await.sandbox().await;
    let azurite = Server::azurite(&sandbox).await;
    azurite.upload(&sandbox.data(), "az://lake/data").await;
    sandbox.export(azurite.variables.clone());
    let expected = Session::datafusion(&sandbox).await.text(&format!("{TOTALS} big")).await;
    let server = sandbox.start("serve", &["--data", "abfss://lake/data"]).await;
    let mut session = server.session().await;
    assert_eq!(session.text(&format!("{TOTALS} big")).await, expected);

    let create = |sas: &str| {
        format!(
            "CREATE EXTERNAL TABLE t STORED AS PARQUET LOCATION 'az://lake/data/big' OPTIONS ('azure.sas_token' '{sas}')"
        )
    };
    assert_says(&session.error(&create(&AZURE_SAS.replace("sig=", "sig=hush"))).await, "403");
    session.rows(&create(AZURE_SAS)).await;
    assert_eq!(session.text(&format!("{TOTALS} t")).await, expected);
    assert_eq!(latest_cost(&mut session).await.cache_hits, 0, "other credentials may not be allowed what was cached");
    for value in ["1", "2"] {
        azurite.put("az://lake/data/one.csv", format!("k\n{value}\n")).await;
        assert_eq!(session.text("SELECT k FROM 'az://lake/data/one.csv'").await, value);
    }
}

#[tokio::test]
async fn gcs_is_listed_and_read_with_a_token() {
    let mock = Mock::start().await;
    let mut sandbox = mock.sandbox().await;
    sandbox.export([("GOOGLE_BEARER_TOKEN", "hush".to_owned())]);
    mock.put("lake/t/y=1/a.csv", "k\n1\n");
    mock.put("lake/t/y=2/a.csv", "k\n2\n");
    assert_eq!(sql(&sandbox, "SELECT sum(k * y) n FROM 'gs://lake/t'").await.success(), "n\n5\n");
    let requests = mock.take_requests();
    assert!(requests.len() > 2 && requests.iter().all(|request| request.ends_with("Bearer hush")), "{requests:?}");
}

#[tokio::test]
async fn a_web_server_gives_single_files() {
    let mock = Mock::start().await;
    let (sandbox, url) = (mock.sandbox().await, &mock.url);
    let file = std::fs::read_dir(sandbox.data().join("small")).unwrap().next().unwrap().unwrap();
    let parquet = std::fs::read(file.path()).unwrap();
    mock.put("web/a b.parquet", parquet.clone());
    mock.put("web/whole.parquet", parquet);
    let server = sandbox.start("serve", &["--allow", &format!("{url}/web"), "--allow", &format!("{url}/moved")]).await;
    let mut session = server.session().await;
    assert_eq!(session.text(&format!("SELECT sum(w) FROM '{url}/web/a%20b.parquet'")).await, "360");
    let error = session.error(&format!("SELECT w FROM '{url}/web/whole.parquet'")).await;
    assert_says(&error, "does not support range requests");
    assert_says(&session.error(&format!("SELECT * FROM '{url}/web'")).await, "does not exist");
    // The size and the time stay the same, so nothing says whether a cached copy is good.
    for value in ["1", "2"] {
        mock.put("web/whole-untagged.csv", format!("k\n{value}\n"));
        assert_eq!(session.text(&format!("SELECT k FROM '{url}/web/whole-untagged.csv'")).await, value);
    }

    mock.take_requests();
    let options = "OPTIONS ('http.authorization' 'Bearer hush', 'http.query' 'key=hush')";
    let location = format!("{url}/web/whole-untagged.csv");
    session.rows(&format!("CREATE EXTERNAL TABLE t STORED AS CSV LOCATION '{location}' {options}")).await;
    assert_eq!(session.text("SELECT k FROM t").await, "2");
    assert_eq!(mock.take_requests().pop().unwrap(), "GET /web/whole-untagged.csv?key=hush Bearer hush");

    mock.put("elsewhere/a.csv", "k\n7\n");
    let moved = format!("SELECT k FROM '{url}/moved/elsewhere/a.csv'");
    assert_says(&session.error(&moved).await, "a server follows no redirects");
    assert!(mock.take_requests().iter().all(|request| request.starts_with("HEAD /moved/")));
    assert_eq!(sql(&sandbox, &moved).await.success(), "k\n7\n");
}
