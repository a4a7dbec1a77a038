//! Decides which task runs where, when to plan, and what happens when something fails.
//!
//! [`Scheduler`] takes [`Event`]s and answers with [`Action`]s. It does no I/O and reads no clock; `driver.rs` does
//! both. The same events therefore always give the same actions.
//!
//! # Invariants
//!
//! - A task commits at most one attempt, and readers see only that attempt.
//! - A report or a plan may arrive late or twice. Neither changes a query's result.
//! - However a query ends, every worker is told to release it.

mod explosion;
mod nodes;
mod query;
mod sharing;
#[cfg(test)]
mod simulation;
mod stage;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use collet_planner::{Cluster, Exchange, Stage};
use collet_proto::wire::{self, Role, to_worker::Message};
use collet_proto::{AttemptId, NodeId, QueryId, Scope, StageId, TaskError, TaskId};

pub use self::nodes::Node;
use self::nodes::Nodes;
use self::query::Query;
pub use self::query::Sealed;
pub use self::sharing::Terms;
pub use self::stage::Piece;
use self::stage::StageRun;
use super::records::{History, QueryRecord, Span, State};

/// A task that has been lost this often is probably what kills its executors.
const MOST_ATTEMPTS: u32 = 4;

#[derive(Debug)]
pub enum Event {
    Joined(NodeId, wire::Hello),
    Heartbeat(NodeId, wire::Usage),
    Draining(NodeId),
    Left(NodeId),
    Reported {
        executor: NodeId,
        attempt: AttemptId,
        outcome: Result<wire::Output, TaskError>,
    },
    Submitted {
        query: QueryId,
        sql: String,
        at: SystemTime,
        terms: Terms,
    },
    /// The answer to [`Notice::Plan`].
    Planned {
        query: QueryId,
        epoch: u32,
        stages: Vec<Stage>,
        unneeded: Vec<StageId>,
    },
    /// The client has read a [`Notice::Rows`] to its end.
    Consumed(QueryId),
    Failed(QueryId, Failure),
    Cancelled(QueryId),
    TimePassed,
}

#[derive(Debug)]
pub enum Action {
    Send(NodeId, Message),
    Disconnect(NodeId),
    Notify(QueryId, Notice),
}

/// What the scheduler tells the part of the coordinator that plans one query and talks to its client.
#[derive(Debug)]
pub enum Notice {
    Plan {
        epoch: u32,
        cluster: Cluster,
        sealed: Vec<Sealed>,
    },
    /// The next part of the result.
    Rows(Piece),
    Ended(Result<Arc<QueryRecord>, Failure>),
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    #[error(transparent)]
    Task(TaskError),
    #[error("no executor has joined the cluster after {0} s; start one with `collet executor --coordinator URL`")]
    NoExecutor(u64),
    #[error("no shuffle node has joined the cluster after {0} s; start one with `collet shuffle --coordinator URL`")]
    NoShuffleNode(u64),
    #[error("the shuffle node at {0} was lost with data that this query needs; run the query again")]
    ShuffleNodeLost(String),
    #[error("a task was lost {MOST_ATTEMPTS} times, last with the worker at {0}; see that worker's log")]
    KeptLosing(String),
    #[error("the query took longer than collet.timeout, which is {0:?}")]
    TimedOut(Duration),
    #[error("{0} queries are waiting to start already; try again later")]
    QueueFull(usize),
}

#[derive(Default)]
pub struct Scheduler {
    nodes: Nodes,
    queries: BTreeMap<QueryId, Query>,
    history: History,
    /// The time of the last turn that a query took. See [`Query::next_turn`].
    turn: u64,
    actions: Vec<Action>,
}

impl Scheduler {
    #[must_use]
    pub fn step(&mut self, now: Instant, event: Event) -> Vec<Action> {
        match event {
            Event::Joined(id, hello) => {
                let node = Node {
                    hello,
                    usage: wire::Usage::default(),
                    running: [].into(),
                    alone: None,
                    draining: false,
                    last_heard: now,
                };
                self.nodes.all.insert(id, node);
            }
            Event::Heartbeat(id, usage) => {
                self.nodes.all.entry(id).and_modify(|node| (node.usage, node.last_heard) = (usage, now));
            }
            Event::Draining(id) => _ = self.nodes.all.entry(id).and_modify(|node| node.draining = true),
            Event::Left(node) => self.lose(now, node),
            Event::Reported { executor, attempt, outcome } => self.take_report(now, executor, attempt, outcome),
            Event::Submitted { query: id, sql, at, terms } => {
                let record =
                    QueryRecord { id, sql, started_at: at, span: Span::start(now), error: None, stages: Vec::new() };
                self.submit(now, Query::new(record, terms));
            }
            Event::Planned { query, epoch, stages, unneeded } => self.take_plan(now, query, epoch, stages, &unneeded),
            Event::Consumed(query) => self.consume(now, query),
            Event::Failed(query, failure) => self.end(now, query, State::Failed, Some(failure)),
            Event::Cancelled(query) => self.end(now, query, State::Cancelled, None),
            Event::TimePassed => {
                self.nodes.silent(now).into_iter().for_each(|node| self.lose(now, node));
                self.time_out(now);
            }
        }
        // Handlers only change state. Starting work in one place means that none of them can forget to.
        match self.nodes.missing() {
            Some(role) => self.wait_for(now, role),
            None => self.start_work(now),
        }
        self.dismiss_drained(now);
        std::mem::take(&mut self.actions)
    }

    pub fn nodes(&self) -> Vec<(NodeId, Node)> {
        self.nodes.all.iter().map(|(&id, node)| (id, node.clone())).collect()
    }

    pub fn cluster(&self) -> Option<Cluster> {
        self.nodes.cluster()
    }

    /// Recent queries, and then the running ones.
    pub fn records(&self) -> Vec<Arc<QueryRecord>> {
        self.history.iter().cloned().chain(self.queries.values().map(|query| Arc::new(query.record()))).collect()
    }

    fn take_plan(&mut self, now: Instant, id: QueryId, epoch: u32, stages: Vec<Stage>, unneeded: &[StageId]) {
        let Some(query) = self.queries.get_mut(&id).filter(|query| query.planning && query.epoch == epoch) else {
            return;
        };
        query.planning = false;
        query.stages.extend(stages.into_iter().map(|stage| (stage.id, StageRun::new(id, stage, now))));
        let mut pointless = Vec::new();
        for run in query.stages.values_mut().filter(|run| unneeded.contains(&run.stage.id)) {
            run.released = true;
            pointless.extend(run.end(now, State::Cancelled));
        }
        let stuck = query.sealed.is_empty()
            && query.result().is_none()
            && query.stages.values().all(|run| !run.record.span.is_running());
        self.cancel(pointless);
        unneeded.iter().for_each(|&stage| self.release(Role::Shuffle, Scope::Stage(id, stage)));
        if stuck {
            self.end(
                now,
                id,
                State::Failed,
                Some(Failure::Task(TaskError::Bug("the planner found no next stage".into()))),
            );
        }
    }

    fn stage_of(&mut self, attempt: AttemptId) -> Option<&mut StageRun> {
        self.queries.get_mut(&attempt.task.query)?.stages.get_mut(&attempt.task.stage)
    }

    fn take_report(
        &mut self,
        now: Instant,
        executor: NodeId,
        attempt: AttemptId,
        outcome: Result<wire::Output, TaskError>,
    ) {
        if self.nodes.all.get_mut(&executor).is_some_and(|node| node.running.remove(&attempt)) {
            self.queries.entry(attempt.task.query).and_modify(|query| query.running_tasks -= 1);
        }
        match (self.stage_of(attempt).and_then(|stage| stage.state_of(attempt)), outcome) {
            (Some(State::Running), Ok(wire::Output { oversized: true, work, .. })) => {
                self.stage_of(attempt)
                    .into_iter()
                    .for_each(|run| run.set_aside(now, attempt, work.unwrap_or_default()));
                self.release(Role::Shuffle, Scope::Attempt(attempt));
            }
            (Some(State::Running), Ok(output)) => self.commit(now, attempt, output),
            // No wildcard arm: whoever adds an error must decide what it means.
            (Some(State::Running), Err(error)) => match error {
                TaskError::Shuffle(_) | TaskError::Cancelled => self.retry(now, attempt, Failure::Task(error)),
                TaskError::OutOfMemory(_) => self.relieve(now, attempt, error),
                TaskError::Query(_) | TaskError::Bug(_) => {
                    self.end(now, attempt.task.query, State::Failed, Some(Failure::Task(error)));
                }
            },
            // A repeated report from the winner, whose output is in use.
            (Some(State::Finished), _) => {}
            (Some(State::Queued | State::Failed | State::Cancelled | State::Split) | None, _) => {
                self.release(Role::Shuffle, Scope::Attempt(attempt))
            }
        }
    }

    fn commit(&mut self, now: Instant, attempt: AttemptId, output: wire::Output) {
        let (id, stage) = (attempt.task.query, attempt.task.stage);
        let Some(query) = self.queries.get_mut(&id) else { return };
        let Some(run) = query.stages.get_mut(&stage) else { return };
        run.commit(now, attempt, output);
        self.actions.extend(deliveries(id, run));
        if !run.is_complete() {
            return;
        }
        let surplus = run.end(now, State::Finished);
        if run.stage.exchange != Exchange::Result {
            let pieces = if run.stage.exchange.is_for_planner() { run.take_pieces() } else { Vec::new() };
            query.sealed.push(Sealed { stage, output: Ok(run.output()), pieces });
        }
        self.cancel(surplus);
        self.release(Role::Executor, Scope::Stage(id, stage));
    }

    /// An attempt ran out of memory. Its task is tried alone, and if that fails too, its stage goes back to the planner.
    fn relieve(&mut self, now: Instant, attempt: AttemptId, error: TaskError) {
        let TaskId { query: id, stage, index } = attempt.task;
        let Some(run) = self.stage_of(attempt) else { return };
        if !run.runs_alone(index) {
            run.run_alone(index);
            return self.retry(now, attempt, Failure::Task(error));
        }
        // Another plan may give rows in another order, so it cannot go on where this one left off.
        if run.has_delivered() {
            return self.end(now, id, State::Failed, Some(Failure::Task(error)));
        }
        run.abandon(now, attempt);
        run.released = true;
        let running = run.end(now, State::Failed);
        self.queries
            .entry(id)
            .and_modify(|query| query.sealed.push(Sealed { stage, output: Err(error), pieces: Vec::new() }));
        self.cancel(running);
        self.release(Role::Executor, Scope::Stage(id, stage));
        self.release(Role::Shuffle, Scope::Stage(id, stage));
    }

    /// `failure` ends the query if the task has no attempts left.
    fn retry(&mut self, now: Instant, attempt: AttemptId, failure: Failure) {
        let Some(run) = self.stage_of(attempt).filter(|run| run.state_of(attempt) == Some(State::Running)) else {
            return;
        };
        if run.abandon(now, attempt) >= MOST_ATTEMPTS {
            self.end(now, attempt.task.query, State::Failed, Some(failure));
        } else {
            self.release(Role::Shuffle, Scope::Attempt(attempt));
        }
    }

    fn consume(&mut self, now: Instant, id: QueryId) {
        let Some(run) = self.queries.get_mut(&id).and_then(Query::result) else { return };
        let stored = run.consume();
        if run.is_consumed() {
            self.end(now, id, State::Finished, None);
        } else if let Some((node, attempt)) = stored {
            self.actions.push(Action::Send(node, Message::Release(Scope::Attempt(attempt).into())));
        }
    }

    fn lose(&mut self, now: Instant, id: NodeId) {
        let Some(node) = self.nodes.all.remove(&id) else { return };
        self.actions.push(Action::Disconnect(id));
        let address = node.hello.address;
        let mut lost = Vec::from_iter(node.running);
        for attempt in &lost {
            self.queries.entry(attempt.task.query).and_modify(|query| query.running_tasks -= 1);
        }
        let writing: Vec<_> =
            self.queries.values().flat_map(|query| query.stages.values()).flat_map(|run| run.writing_to(id)).collect();
        lost.extend(writing.iter().map(|&(_, attempt)| attempt));
        self.cancel(writing);
        let ruined = self.queries.iter().filter(|(_, query)| query.stages.values().any(|run| run.depends_on(id)));
        for query in ruined.map(|(&query, _)| query).collect::<Vec<_>>() {
            self.end(now, query, State::Failed, Some(Failure::ShuffleNodeLost(address.clone())));
        }
        for attempt in lost {
            self.retry(now, attempt, Failure::KeptLosing(address.clone()));
        }
    }

    fn end(&mut self, now: Instant, id: QueryId, state: State, failure: Option<Failure>) {
        let Some(mut query) = self.queries.remove(&id) else { return };
        let running = query.stages.values_mut().flat_map(|run| run.end(now, state)).collect();
        query.record.span.end(now, state);
        query.record.error = failure.as_ref().map(Failure::to_string);
        let record = Arc::new(query.record());
        self.history.push(Arc::clone(&record));
        // The reader of the result must know why the query ended before it can find the rows gone.
        self.actions.push(Action::Notify(id, Notice::Ended(failure.map_or(Ok(record), Err))));
        self.cancel(running);
        self.release(Role::Executor, Scope::Query(id));
        self.release(Role::Shuffle, Scope::Query(id));
    }

    fn cancel(&mut self, attempts: Vec<(NodeId, AttemptId)>) {
        self.actions.extend(
            attempts.into_iter().map(|(executor, attempt)| Action::Send(executor, Message::Cancel(attempt.into()))),
        );
    }

    fn release(&mut self, role: Role, scope: Scope) {
        self.actions.extend(self.nodes.with_role(role).map(|(id, _)| Action::Send(id, Message::Release(scope.into()))));
    }
}

fn deliveries(query: QueryId, run: &mut StageRun) -> impl Iterator<Item = Action> + use<> {
    let pieces = if run.stage.exchange == Exchange::Result { run.take_pieces() } else { Vec::new() };
    pieces.into_iter().map(move |piece| Action::Notify(query, Notice::Rows(piece)))
}
