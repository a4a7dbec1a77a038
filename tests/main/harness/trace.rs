//! What the system tables say about how one query ran.

use super::Session;

#[derive(Debug)]
pub struct Trace {
    /// The result, as [`Session::text`] gives it.
    pub text: String,
    /// A condition that picks this query's rows out of any system table.
    pub filter: String,
    /// The operators of all the stages, in stage order.
    pub plan: String,
}

impl Trace {
    /// Runs `sql`, which must succeed, and looks it up.
    pub async fn of(session: &mut Session, sql: &str) -> Self {
        let text = session.text(sql).await;
        let filter = Self::filter_for(session, sql).await;
        session.until(&format!("SELECT state = 'finished' FROM system.queries WHERE {filter}")).await;
        let plan = session.text(&format!("SELECT plan FROM system.stages WHERE {filter} ORDER BY stage_id")).await;
        Self { text, filter, plan }
    }

    /// Waits until the server knows `sql`, and gives the [`Self::filter`] of its latest run.
    pub async fn filter_for(session: &mut Session, sql: &str) -> String {
        let runs = format!("FROM system.queries WHERE sql = '{}'", sql.replace('\'', "''"));
        session.until(&format!("SELECT count(*) > 0 {runs}")).await;
        let id = session.text(&format!("SELECT query_id {runs} ORDER BY started_at DESC LIMIT 1")).await;
        format!("query_id = '{id}'")
    }

    /// How each join was distributed, in the order of the plan.
    pub fn joins(&self) -> Vec<&'static str> {
        let lines = self.plan.lines().filter(|line| line.trim_start().starts_with("Join"));
        let distribution =
            |line: &str| ["broadcast", "partitioned", "local"].into_iter().find(|word| line.contains(word));
        lines.map(|line| distribution(line).unwrap_or_else(|| panic!("no distribution in {line:?}"))).collect()
    }
}
