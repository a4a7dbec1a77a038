//! Runs a corpus file through `collet sql`, with no server.
//!
//! A script keeps one session but stops at its first error. So the records that should succeed run first, as one
//! script whose output is then replayed to the runner, and each that should fail gets a process of its own.

use std::collections::VecDeque;
use std::sync::Arc;
use std::{fs, io};

use async_trait::async_trait;
use sqllogictest::{AsyncDB, DBOutput, DefaultColumnType, QueryExpect, Record, StatementExpect};

use crate::harness::{Sandbox, visible};

type Output = DBOutput<DefaultColumnType>;

pub struct Replay {
    sandbox: Arc<Sandbox>,
    outputs: VecDeque<(String, Output)>,
}

impl Replay {
    pub async fn record(sandbox: Arc<Sandbox>, records: &[Record<DefaultColumnType>]) -> Self {
        let data = sandbox.data().display().to_string();
        let script = records.iter().filter_map(|record| match record {
            Record::Statement { sql, expected: StatementExpect::Ok, .. } => Some((sql, false)),
            Record::Query { sql, expected: QueryExpect::Results { .. }, .. } => Some((sql, true)),
            _ => None,
        });
        let script: Vec<_> = script.map(|(sql, has_rows)| (sql.replace("${DATA}", &data), has_rows)).collect();
        let text: String = script.iter().map(|(sql, _)| format!("{sql};\n")).collect();
        fs::write(sandbox.path("script.sql"), text).unwrap();

        let printed = sandbox.run(&["sql", "--data", "data", "-f", "script.sql"]).await.success();
        let mut lines = printed.lines();
        let outputs = script.into_iter().map(|(sql, has_rows)| {
            (sql, if has_rows { parse_table(&mut lines) } else { Output::StatementComplete(0) })
        });
        Self { outputs: outputs.collect(), sandbox }
    }
}

/// Takes one printed table: a border, the header, a border, the rows and a border.
fn parse_table<'a>(lines: &mut impl Iterator<Item = &'a str>) -> Output {
    let border = lines.next().expect("a table for each query");
    let cells = |line: &str| line[2..line.len() - 2].split(" | ").map(|cell| visible(cell.trim().to_owned())).collect();
    let rows = lines.skip(2).take_while(|&line| line != border).map(cells).collect();
    Output::Rows { types: vec![DefaultColumnType::Any; border.matches("+-").count()], rows }
}

#[async_trait]
impl AsyncDB for Replay {
    type Error = io::Error;
    type ColumnType = DefaultColumnType;

    async fn run(&mut self, sql: &str) -> io::Result<Output> {
        if let Some((_, output)) = self.outputs.pop_front_if(|(next, _)| next == sql) {
            return Ok(output);
        }
        let outcome = self.sandbox.run(&["sql", "--data", "data", "-c", sql]).await;
        outcome.error().map_or(Ok(Output::StatementComplete(0)), |message| Err(io::Error::other(message)))
    }

    async fn shutdown(&mut self) {}
}
