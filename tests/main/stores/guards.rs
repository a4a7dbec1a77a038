//! What a client may reach, whose credentials it uses, and where secrets do not show.

use std::os::unix::fs::PermissionsExt;

use super::mock::Mock;
use super::{HUSH, assert_says};

const OWN_KEYS: &str = "'aws.access_key_id' 'hush-client', 'aws.secret_access_key' 'hush-secret'";

fn create(location: &str, options: &str) -> String {
    format!("CREATE OR REPLACE EXTERNAL TABLE t STORED AS CSV LOCATION '{location}' OPTIONS ({options})")
}

#[tokio::test]
async fn a_client_gets_no_further_than_the_operator_allowed() {
    let (mock, stranger) = (Mock::start().await, Mock::start().await);
    let mut sandbox = mock.sandbox().await;
    let keys = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "GOOGLE_BEARER_TOKEN"];
    sandbox.export(keys.map(|name| (name, "hush-server".to_owned())));
    let (own, other) = (&mock.url, &stranger.url);
    let allow = format!("s3://lake/t,gs://lake/t,az://lake/t,{own}/web,{other}/open");
    let server = sandbox.start("serve", &["--allow", &allow]).await;
    let mut session = server.session().await;

    let outside = ["s3://lake", "s3://lake/t2", "s3://lake/t*", "s3://lake2/t", "gs://lake/u"].map(String::from);
    let web = ["webs/a.csv", "web/../a.csv", "web/%2e%2e/a.csv"].map(|path| format!("{own}/{path}"));
    for location in outside.iter().chain(&web) {
        assert_says(&session.error(&format!("SELECT * FROM '{location}'")).await, "--allow");
    }
    for location in ["s3://lake/t/../u".into(), format!("{own}/web/..%2Fa.csv"), format!("{own}/web/..%5Ca.csv")] {
        assert_says(&session.error(&format!("SELECT * FROM '{location}'")).await, "bad path");
    }
    let refusals = [
        ("s3", format!("'aws.endpoint' '{other}/open'"), "does not lend its credentials"),
        ("s3", format!("'aws.endpoint' '{other}/open', 'aws.skip_signature' 'false'"), "does not lend"),
        ("s3", "'aws.request_payer' 'true'".into(), "does not lend"),
        ("s3", format!("'aws.endpoint' '{other}', {OWN_KEYS}"), "--allow"),
        (
            "s3",
            format!("'aws.endpoint' '{other}/open', 'aws.session_token' 'hush'"),
            "credentials for s3://lake are incomplete",
        ),
        ("s3", format!("'aws.virtual_hosted_style_request' 'true', {OWN_KEYS}"), "needs aws.endpoint"),
        ("s3", "'aws.region' 'a/b'".into(), "must be letters, digits and hyphens"),
        ("s3", format!("'aws.metadata_endpoint' '{other}/open'"), "unknown option aws.metadata_endpoint"),
        ("s3", "'store.instance_credentials' 'true'".into(), "unknown option"),
        ("s3", "'gcp.bearer_token' 'hush'".into(), "is not for this location"),
        ("gs", "'gcp.service_account_path' 'key.json'".into(), "reads no key file"),
        ("gs", format!("'gcp.endpoint' '{other}/open'"), "does not lend"),
        ("az", "'azure.account_name' 'other', 'azure.skip_signature' 'true'".into(), "--allow"),
    ];
    for (scheme, options, reason) in refusals {
        assert_says(&session.error(&create(&format!("{scheme}://lake/t"), &options)).await, reason);
    }
    assert_eq!((mock.take_requests(), stranger.take_requests()), (vec![], vec![]));

    session.error(&create("s3://lake/t", &format!("'aws.endpoint' '{other}/open', {OWN_KEYS}"))).await;
    let requests = stranger.take_requests();
    let is_clients = |request: &String| request.contains("hush-client") && !request.contains("security-token");
    assert!(!requests.is_empty() && requests.iter().all(is_clients), "{requests:?}");
}

#[tokio::test]
async fn a_metadata_service_is_asked_only_when_the_flag_says_so() {
    let mock = Mock::start().await;
    let sandbox = mock.sandbox().await;
    for scheme in ["s3", "gs", "az"] {
        let outcome = sandbox.run(&["sql", "-c", &format!("SELECT * FROM '{scheme}://denied/t'")]).await;
        outcome.assert_error(&["403", "the request was unsigned", "--instance-credentials"]);
        let requests = mock.take_requests();
        let is_plain = |request: &String| request.contains(" /denied") && request.ends_with("unsigned");
        assert!(!requests.is_empty() && requests.iter().all(is_plain), "{requests:?}");
    }
    mock.put("lake/t/a.csv", "k\n1\n");
    let query = ["sql", "--instance-credentials", "--format", "csv", "-c", "SELECT k FROM 's3://lake/t'"];
    assert_eq!(sandbox.run(&query).await.success(), "k\n1\n");
    let requests = mock.take_requests();
    assert!(requests[0].starts_with("PUT /metadata/") && requests.last().unwrap().contains("hush-instance"));
}

#[tokio::test]
async fn a_partition_of_a_delta_table_in_a_bucket_is_refused() {
    let mock = Mock::start().await;
    let sandbox = mock.sandbox().await;
    mock.put("lake/t/_delta_log/0.json", "{}");
    mock.put("lake/t/p=1/a.csv", "k\n1\n");
    for sql in ["SELECT * FROM 's3://lake/t/p=1'", "COPY (SELECT 1) TO 's3://lake/t/p=2'"] {
        sandbox.run(&["sql", "-c", sql]).await.assert_error(&["s3://lake/t is a Delta Lake table"]);
    }
}

#[tokio::test]
async fn no_secret_is_shown() {
    let mock = Mock::start().await;
    let mut sandbox = mock.sandbox().await;
    sandbox.export([("COLLET_LOG", "debug,sqlparser::parser=trace".to_owned())]);
    mock.put("lake/t/a.csv", "k\n1\n");
    let allow = format!("s3://lake,s3://denied,gs://lake,{}", mock.url);
    let flags = ["--data", "data", "--allow", &allow, "--state", "state"];
    let server = sandbox.start("serve", &flags).await;
    let mut session = server.session().await;
    session.rows(&create("s3://lake/t", OWN_KEYS)).await;

    let (web, host) = (format!("{}/denied/a.csv", mock.url), mock.url.trim_start_matches("http://"));
    let failures = [
        (create("s3://denied/t", OWN_KEYS), "AccessDenied"),
        (create(&web, "'http.query' 'key=hush'"), "403"),
        (create("s3://lake/t", "'aws.secret_access_key' 'a' 'hush'"), "syntax error"),
        (create("s3://lake/t", "'aws.secret_acess_key' = 'hush' 'hush'"), "syntax error"),
        (create("s3://lake/t", "'aws.secret_access_key' 'hush"), "syntax error"),
        (create("s3://lake/t", "'aws.secret_access_key' X'ab' 'hush'"), "syntax error"),
        (create("s3://lake/t", "'aws.secret_access_key=hush' 'true'"), "unknown option"),
        (create("s3://lake/t", "'secret_access_key' 'hush'"), "unknown option"),
        (create("s3://lake/t", "'aws.skip_signature' 'hush'"), "true or false"),
        (create("s3://lake/t", "'aws.session_token' 'hush\n'"), "one line"),
        (create("gs://lake/t", "'gcp.service_account_key' '\"hush\"'"), "a key in JSON"),
        (create("gs://lake/t", r#"'gcp.service_account_key' '{"disable_oauth": "hush"}'"#), "cannot use gs://lake"),
        (format!("EXPLAIN {}", create("s3://lake/t", OWN_KEYS)), "not supported"),
        (format!("SELECT * FROM 'http://user:hush@{host}/a.csv'"), "http.authorization"),
        (format!("SELECT * FROM '{web}?key=hush'"), "http.query"),
        (format!("SELECT * FROM t t2 '{web}?key=hush'"), "syntax error"),
        ("SELECT * FROM 's3://user:hush@lake/t'".into(), "bad URL"),
        ("SELECT * FROM 's3://lake/t?X-Amz-Signature=hush'".into(), "bad URL"),
        ("CREATE TABLE u (a INT) WITH ('aws.secret_access_key' = 'hush')".into(), "statement: CREATE TABLE ..."),
        ("CREATE TABLE u (a INT) TBLPROPERTIES ('aws.secret_access_key' = 'hush')".into(), "CREATE TABLE ..."),
        ("CREATE TABLE u (a INT) WITH SERDEPROPERTIES ('aws.secret_access_key' = 'hush')".into(), "supported"),
        ("CREATE SECRET (TYPE S3, SECRET hush)".into(), "statement: CREATE SECRET ..."),
        ("CREATE SECRET (TYPE S3, SECRET 'hush')".into(), ""),
        ("CREATE SECRET (TYPE S3, SECRET a 'hush')".into(), "syntax error"),
    ];
    for (sql, reason) in failures {
        assert_says(&session.error(&sql).await, reason);
    }
    let copy = format!("COPY (SELECT k FROM t) TO 's3://lake/u' STORED AS PARQUET OPTIONS ({OWN_KEYS})");
    let named = format!("CREATE TABLE options (a INT) LOCATION 's3://lake/u' OPTIONS ({OWN_KEYS}) AS SELECT 1");
    session.rows(&format!("EXPLAIN ANALYZE {named}")).await;
    session.check("SELECT count(*) = 1 FROM system.queries WHERE sql LIKE 'EXPLAIN%(a INT)%OPTIONS (***) AS%'").await;
    let shown = ["EXPLAIN VERBOSE SELECT k FROM t", "EXPLAIN ANALYZE SELECT k FROM t", "SHOW CREATE TABLE t"];
    let tables =
        ["information_schema.views", "system.queries", "system.stages"].map(|it| format!("SELECT * FROM {it}"));
    for sql in shown.map(String::from).into_iter().chain([format!("EXPLAIN {copy}"), copy]).chain(tables) {
        let text = session.run(&sql).await.map_or_else(|error| format!("{error:#}"), |it| format!("{:?}", it.rows));
        assert!(!text.contains(HUSH), "{sql}\nshows {text}");
    }
    assert!(!server.log().contains(HUSH));
    assert_eq!(sandbox.path("state/metastore").metadata().unwrap().permissions().mode() & 0o777, 0o700);

    server.kill();
    mock.take_requests();
    let server = sandbox.start("serve", &flags).await;
    assert_eq!(server.session().await.text("SELECT k FROM t").await, "1");
    assert!(mock.take_requests().pop().unwrap().contains("hush-client"));
}
