//! Runs the runner against a Flight SQL server that gives set replies.

use std::fs;
use std::sync::{Arc, Mutex};

use arrow::array::{ArrayRef, Float64Array, RecordBatch};
use arrow_flight::encode::FlightDataEncoderBuilder;
use arrow_flight::flight_service_server::{FlightService, FlightServiceServer};
use arrow_flight::sql::server::FlightSqlService;
use arrow_flight::sql::{CommandStatementQuery, ProstMessageExt, SqlInfo, TicketStatementQuery};
use arrow_flight::{FlightDescriptor, FlightEndpoint, FlightInfo, Ticket};
use clap::Parser;
use futures::{StreamExt, stream};
use prost::Message;
use tempfile::tempdir;
use tonic::transport::server::{Server, TcpIncoming};
use tonic::{Response, Status};

use super::*;

/// Answers its nth statement with the nth reply, or the last: one number, or an error in mid-stream.
struct Stub {
    replies: Vec<Option<f64>>,
    statements: Statements,
}

type Statements = Arc<Mutex<Vec<String>>>;

fn batch(value: f64) -> RecordBatch {
    RecordBatch::try_from_iter([("n", Arc::new(Float64Array::from(vec![value])) as ArrayRef)]).unwrap()
}

#[tonic::async_trait]
impl FlightSqlService for Stub {
    type FlightService = Stub;

    async fn get_flight_info_statement(
        &self,
        command: CommandStatementQuery,
        _: tonic::Request<FlightDescriptor>,
    ) -> Result<Response<FlightInfo>, Status> {
        self.statements.lock().unwrap().push(command.query);
        let ticket = Ticket::new(TicketStatementQuery::default().as_any().encode_to_vec());
        let info = FlightInfo::new().try_with_schema(&batch(0.0).schema()).unwrap();
        Ok(Response::new(info.with_endpoint(FlightEndpoint::new().with_ticket(ticket))))
    }

    async fn do_get_statement(
        &self,
        _: TicketStatementQuery,
        _: tonic::Request<Ticket>,
    ) -> Result<Response<<Self as FlightService>::DoGetStream>, Status> {
        let reply = self.replies[self.statements.lock().unwrap().len().min(self.replies.len()) - 1];
        let mut batches = vec![Ok(batch(reply.unwrap_or_default()))];
        batches.extend(reply.is_none().then(|| Err(Status::internal("out of luck").into())));
        Ok(Response::new(FlightDataEncoderBuilder::new().build(stream::iter(batches)).map_err(Status::from).boxed()))
    }

    async fn register_sql_info(&self, _: i32, _: &SqlInfo) {}
}

fn start(replies: &[Option<f64>]) -> (String, Statements) {
    let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
    let url = format!("grpc://{}", incoming.local_addr().unwrap());
    let statements = Statements::default();
    let service = FlightServiceServer::new(Stub { replies: replies.to_vec(), statements: statements.clone() });
    tokio::spawn(Server::builder().serve_with_incoming(service, incoming));
    (url, statements)
}

fn args(flags: &[&str]) -> Args {
    #[derive(Parser)]
    struct Line {
        #[command(flatten)]
        args: Args,
    }
    Line::try_parse_from(["tpch"].iter().chain(flags)).unwrap().args
}

async fn no_server(_: &str, _: Environment) -> Result<String> {
    panic!("a server was started")
}

#[tokio::test]
async fn every_run_is_checked() {
    const ANSWER: Option<f64> = Some(123_141_078.228_3);
    let measure = async |replies: &[Option<f64>]| {
        let mut session = Session { client: Client::connect(&start(replies).0).await.unwrap(), tables: Vec::new() };
        let expectation = Dataset::new(Workload::Tpch, 1.0, false).unwrap().expectation("q06");
        let outcome = session.measure(&Query { name: "q06".into(), sql: "?".into() }, &expectation, 3).await;
        assert_eq!(outcome.seconds.is_some(), outcome.error.is_none());
        (outcome.result, outcome.runs.len(), outcome.error.unwrap_or_default())
    };
    assert_eq!(measure(&[ANSWER]).await, (Verdict::Right, 3, String::new()));
    let difference = "row 1, n: expected 123141078.23, got 7.0";
    assert_eq!(measure(&[ANSWER, Some(7.0)]).await, (Verdict::Wrong, 2, difference.into()));
    assert_eq!(measure(&[ANSWER, None]).await, (Verdict::Failed, 1, "out of luck".into()));
}

#[tokio::test]
async fn a_remote_server_is_sent_only_queries_and_a_wrong_answer_fails_the_run() {
    let (folder, (url, statements)) = (tempdir().unwrap(), start(&[Some(10.0)]));
    let data = folder.path().to_str().unwrap();
    let args = args(&["--scale", "0.001", "--data", data, "--connect", &url, "--only", "6,11"]);
    let error = run(Workload::Tpch, args, no_server).await.unwrap_err();
    assert_eq!(error.to_string(), "1 of 2 queries failed or gave a wrong answer: q11");

    let statements = statements.lock().unwrap();
    assert!(statements.iter().all(|sql| sql.starts_with(" WITH ")));
    assert!(statements[1].contains(&format!("lineitem AS (SELECT * FROM '{data}/lineitem')")));
    assert!(statements[3].contains("* 0.1000000000"));
}

#[tokio::test]
async fn a_users_queries_run_on_the_users_tables() {
    let (folder, (url, statements)) = (tempdir().unwrap(), start(&[Some(1.0)]));
    fs::write(folder.path().join("mine.sql"), "select * from orders").unwrap();
    let path = folder.path().to_str().unwrap();
    run(Workload::Tpch, args(&["--queries", path, "--connect", &url]), no_server).await.unwrap();
    run(Workload::Tpch, args(&["--queries", path, "--data", path]), async |_, _| Ok(url.clone())).await.unwrap();
    assert_eq!(*statements.lock().unwrap(), ["select * from orders"; 2]);
    assert_eq!(fs::read_dir(path).unwrap().count(), 1);
}

#[tokio::test]
async fn generate_starts_no_server() {
    let folder = tempdir().unwrap();
    let out = folder.path().join("new");
    let args = args(&["generate", "--scale", "0.01", "--skew", "--out", out.to_str().unwrap()]);
    run(Workload::Tpch, args, no_server).await.unwrap();
    let data = data::prepare(&out, Request { workload: Workload::Tpch, scale: None, skew: None }).unwrap();
    assert_eq!(data.dataset, Dataset { workload: Workload::Tpch, scale: 0.01, skew: true });
}
