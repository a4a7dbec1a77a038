//! Drives the scheduler through races that real processes would hit only by luck.

use arrow::datatypes::Schema;
use collet_planner::{Input, Task};
use expect_test::{Expect, expect};
use itertools::Itertools;

use super::*;

const QUERY: QueryId = QueryId(1);
const SHUFFLE: NodeId = NodeId(9);

struct Sim {
    scheduler: Scheduler,
    now: Instant,
    log: Vec<String>,
}

pub(super) fn terms() -> Terms {
    collet_planner::Settings::default().into()
}

pub(super) fn stage(id: u32, exchange: Exchange, tasks: usize) -> Stage {
    let inputs = Vec::from_iter((id > 1).then(|| (0, Input::Buckets(StageId(id - 1), 0..1, None))));
    Stage {
        id: StageId(id),
        exchange,
        program: Default::default(),
        schema: Arc::new(Schema::empty()),
        buckets: 1,
        tasks: vec![Task { inputs, ..Task::default() }; tasks],
        enough_rows: None,
        ordinary_pairs: 100,
        estimated_rows: 0,
        summary: String::new(),
        description: String::new(),
    }
}

impl Sim {
    /// A shuffle node, one-slot executors numbered from 0, and a query whose first plan is `first`.
    fn new(executors: u32, first: Stage) -> Self {
        let mut sim = Self { scheduler: Scheduler::default(), now: Instant::now(), log: Vec::new() };
        sim.join(SHUFFLE, Role::Shuffle);
        (0..executors).for_each(|id| sim.join(NodeId(id), Role::Executor));
        sim.submit(QUERY, Terms { worker_wait: Duration::from_secs(5), ..terms() });
        sim.plan(1, first);
        sim
    }

    fn submit(&mut self, query: QueryId, terms: Terms) {
        let at = SystemTime::UNIX_EPOCH + Duration::from_secs(query.0);
        self.step(Event::Submitted { query, sql: String::new(), at, terms });
    }

    /// Submits a query of one stage, and plans it.
    fn start(&mut self, query: u64, terms: Terms, tasks: usize) {
        self.submit(QueryId(query), terms);
        let stages = vec![stage(1, Exchange::Gather, tasks)];
        self.step(Event::Planned { query: QueryId(query), epoch: 1, stages, unneeded: Vec::new() });
    }

    fn running(&self) -> Vec<(NodeId, AttemptId)> {
        self.scheduler
            .nodes
            .all
            .iter()
            .flat_map(|(&id, node)| node.running.iter().map(move |&attempt| (id, attempt)))
            .collect()
    }

    fn states(&self) -> BTreeMap<u64, State> {
        self.scheduler.records().iter().map(|record| (record.id.0, record.span.state)).collect()
    }

    fn join(&mut self, id: NodeId, role: Role) {
        self.step(Event::Joined(
            id,
            wire::Hello { role: role.into(), address: format!("n{}", id.0), slots: 1, memory_bytes: 1 },
        ));
    }

    fn plan(&mut self, epoch: u32, stage: Stage) {
        self.step(Event::Planned { query: QUERY, epoch, stages: vec![stage], unneeded: Vec::new() });
    }

    /// Reports ten rows from an attempt, given as stage, task and number.
    fn finish(&mut self, executor: u32, attempt: [u32; 3]) {
        self.report(executor, attempt, Ok(wire::Output { rows: vec![10], bytes: vec![80], ..wire::Output::default() }));
    }

    fn report(&mut self, executor: u32, [stage, index, number]: [u32; 3], outcome: Result<wire::Output, TaskError>) {
        let attempt = AttemptId { task: TaskId { query: QUERY, stage: StageId(stage), index }, number };
        self.step(Event::Reported { executor: NodeId(executor), attempt, outcome });
    }

    fn wait(&mut self, seconds: u64) {
        self.now += Duration::from_secs(seconds);
        self.step(Event::TimePassed);
    }

    fn step(&mut self, event: Event) {
        self.log.extend(self.scheduler.step(self.now, event).into_iter().filter_map(show));
    }

    #[track_caller]
    fn check(&self, expected: Expect) {
        expected.assert_eq(&(self.log.join("\n") + "\n"));
    }
}

fn show(action: Action) -> Option<String> {
    let id = |attempt: Option<wire::Attempt>| AttemptId::from(attempt.unwrap());
    Some(match action {
        Action::Send(NodeId(node), Message::Run(task)) => {
            let inputs = task.inputs.into_iter().map(|input| match input.source {
                Some(wire::input::Source::Shuffle(read)) => {
                    format!(
                        " reading {} rows of {}",
                        read.rows,
                        read.producers.into_iter().map(|p| id(p.attempt)).join(" ")
                    )
                }
                _ => String::new(),
            });
            format!("run {} on n{node}{}", id(task.attempt), inputs.collect::<String>())
        }
        Action::Send(NodeId(node), Message::Cancel(attempt)) => format!("cancel {} on n{node}", id(Some(attempt))),
        Action::Send(SHUFFLE, Message::Release(release)) => match Scope::from(release.scope?) {
            Scope::Attempt(attempt) => format!("release {attempt}"),
            Scope::Stage(_, stage) => format!("release {stage}"),
            Scope::Query(_) => "release the query".into(),
        },
        Action::Send(_, Message::Release(_)) => return None,
        Action::Disconnect(NodeId(node)) => format!("disconnect n{node}"),
        Action::Notify(_, Notice::Plan { epoch, sealed, .. }) => {
            let stages = sealed.iter().map(|sealed| match &sealed.output {
                Ok(output) => format!(", {} has {} rows", sealed.stage, output.rows),
                Err(_) => format!(", {} failed", sealed.stage),
            });
            format!("plan {epoch}{}", stages.format(""))
        }
        Action::Notify(_, Notice::Rows(_)) => "deliver".into(),
        Action::Notify(_, Notice::Ended(Ok(record))) => format!("ended: {:?}", record.span.state),
        Action::Notify(_, Notice::Ended(Err(failure))) => format!("failed: {failure}"),
    })
}

#[test]
fn a_repeated_report_neither_counts_twice_nor_drops_the_output() {
    let mut sim = Sim::new(2, stage(1, Exchange::Gather, 2));
    sim.finish(0, [1, 0, 0]);
    sim.finish(0, [1, 0, 0]);
    sim.finish(1, [1, 1, 0]);
    sim.plan(2, stage(2, Exchange::Result, 1));
    sim.check(expect![[r#"
        plan 1
        run s1.t0#0 on n0
        run s1.t1#0 on n1
        plan 2, stage 1 has 20 rows
        run s2.t0#0 on n0 reading 20 rows of s1.t0#0 s1.t1#0
    "#]]);
}

#[test]
fn a_lost_executors_task_runs_again_and_its_late_report_is_discarded() {
    let mut sim = Sim::new(2, stage(1, Exchange::Gather, 1));
    sim.step(Event::Left(NodeId(0)));
    sim.finish(0, [1, 0, 0]);
    sim.finish(1, [1, 0, 1]);
    sim.plan(2, stage(2, Exchange::Result, 1));
    sim.check(expect![[r#"
        plan 1
        run s1.t0#0 on n0
        disconnect n0
        release s1.t0#0
        run s1.t0#1 on n1
        release s1.t0#0
        plan 2, stage 1 has 10 rows
        run s2.t0#0 on n1 reading 10 rows of s1.t0#1
    "#]]);
}

#[test]
fn a_task_that_keeps_losing_its_executor_fails_the_query() {
    let mut sim = Sim::new(5, stage(1, Exchange::Gather, 1));
    (0..4).for_each(|executor| sim.step(Event::Left(NodeId(executor))));
    sim.check(expect![[r#"
        plan 1
        run s1.t0#0 on n0
        disconnect n0
        release s1.t0#0
        run s1.t0#1 on n1
        disconnect n1
        release s1.t0#1
        run s1.t0#2 on n2
        disconnect n2
        release s1.t0#2
        run s1.t0#3 on n3
        disconnect n3
        failed: a task was lost 4 times, last with the worker at n3; see that worker's log
        release the query
    "#]]);
}

#[test]
fn a_stale_plan_is_dropped() {
    let mut sim = Sim::new(1, stage(1, Exchange::Gather, 1));
    sim.finish(0, [1, 0, 0]);
    sim.plan(1, stage(2, Exchange::Result, 1));
    sim.check(expect![[r#"
        plan 1
        run s1.t0#0 on n0
        plan 2, stage 1 has 10 rows
    "#]]);
}

#[test]
fn results_are_delivered_in_order_and_only_a_window_ahead() {
    let mut sim = Sim::new(2, stage(1, Exchange::Result, 4));
    sim.finish(1, [1, 1, 0]);
    sim.finish(1, [1, 2, 0]);
    sim.finish(0, [1, 0, 0]);
    sim.step(Event::Consumed(QUERY));
    sim.finish(0, [1, 3, 0]);
    (0..3).for_each(|_| sim.step(Event::Consumed(QUERY)));
    sim.check(expect![[r#"
        plan 1
        run s1.t0#0 on n0
        run s1.t1#0 on n1
        run s1.t2#0 on n1
        deliver
        deliver
        deliver
        release s1.t0#0
        run s1.t3#0 on n0
        deliver
        release s1.t1#0
        release s1.t2#0
        ended: Finished
        release the query
    "#]]);
}

#[test]
fn a_later_phase_waits_for_the_earlier_one() {
    let mut first = stage(1, Exchange::Gather, 2);
    first.tasks[1].phase = 1;
    let mut sim = Sim::new(2, first);
    sim.log.push("the second executor is idle".into());
    sim.finish(0, [1, 0, 0]);
    sim.check(expect![[r#"
        plan 1
        run s1.t0#0 on n0
        the second executor is idle
        run s1.t1#0 on n0
    "#]]);
}

#[test]
fn a_limit_ends_its_stage_once_the_leading_tasks_have_enough() {
    let mut sim = Sim::new(2, Stage { enough_rows: Some(10), ..stage(1, Exchange::Gather, 4) });
    sim.finish(1, [1, 1, 0]);
    sim.finish(0, [1, 0, 0]);
    sim.finish(1, [1, 2, 0]);
    sim.check(expect![[r#"
        plan 1
        run s1.t0#0 on n0
        run s1.t1#0 on n1
        run s1.t2#0 on n1
        cancel s1.t2#0 on n1
        plan 2, stage 1 has 20 rows
        release s1.t2#0
    "#]]);
}

#[test]
fn output_written_after_a_cancel_is_released_too() {
    let mut sim = Sim::new(1, stage(1, Exchange::Gather, 1));
    sim.step(Event::Cancelled(QUERY));
    sim.finish(0, [1, 0, 0]);
    sim.check(expect![[r#"
        plan 1
        run s1.t0#0 on n0
        ended: Cancelled
        cancel s1.t0#0 on n0
        release the query
        release s1.t0#0
    "#]]);
}

#[test]
fn a_silent_executor_is_dropped_and_the_query_waits_a_bounded_time() {
    let mut sim = Sim::new(1, stage(1, Exchange::Gather, 1));
    sim.now += Duration::from_secs(9);
    sim.step(Event::Heartbeat(SHUFFLE, wire::Usage::default()));
    sim.wait(2);
    sim.wait(4);
    sim.log.push("a second passes".into());
    sim.wait(1);
    sim.check(expect![[r#"
        plan 1
        run s1.t0#0 on n0
        disconnect n0
        release s1.t0#0
        a second passes
        failed: no executor has joined the cluster after 5 s; start one with `collet executor --coordinator URL`
        release the query
    "#]]);
}

#[test]
fn losing_committed_output_fails_the_query() {
    let mut sim = Sim::new(2, stage(1, Exchange::Gather, 2));
    sim.finish(0, [1, 0, 0]);
    sim.step(Event::Left(SHUFFLE));
    sim.check(expect![[r#"
        plan 1
        run s1.t0#0 on n0
        run s1.t1#0 on n1
        disconnect n9
        cancel s1.t1#0 on n1
        failed: the shuffle node at n9 was lost with data that this query needs; run the query again
        cancel s1.t1#0 on n1
    "#]]);
}

#[test]
fn a_task_that_runs_out_of_memory_is_tried_alone_and_then_goes_back_to_the_planner() {
    let mut sim = Sim::new(1, stage(1, Exchange::Gather, 4));
    sim.report(0, [1, 0, 0], Err(TaskError::OutOfMemory("a table".into())));
    sim.log.push("the other task is still running".into());
    sim.finish(0, [1, 1, 0]);
    sim.report(0, [1, 0, 1], Err(TaskError::OutOfMemory("a table".into())));
    sim.check(expect![[r#"
        plan 1
        run s1.t0#0 on n0
        run s1.t1#0 on n0
        release s1.t0#0
        the other task is still running
        run s1.t0#1 on n0
        release stage 1
        plan 2, stage 1 failed
    "#]]);
}

#[test]
fn a_task_with_too_many_pairs_is_replaced_by_its_parts() {
    let mut first = stage(1, Exchange::Gather, 2);
    first.tasks.iter_mut().for_each(|task| task.divisible_leaf = Some(0));
    let mut sim = Sim::new(2, first);
    sim.finish(1, [1, 1, 0]);
    let work = Some(wire::Work { pairs: 150, ..wire::Work::default() });
    sim.report(0, [1, 0, 0], Ok(wire::Output { oversized: true, work, ..wire::Output::default() }));
    [(0, 2), (1, 3), (0, 4)].into_iter().for_each(|(executor, task)| sim.finish(executor, [1, task, 0]));
    sim.plan(2, stage(2, Exchange::Result, 1));
    sim.check(expect![[r#"
        plan 1
        run s1.t0#0 on n0
        run s1.t1#0 on n1
        release s1.t0#0
        run s1.t2#0 on n0
        run s1.t3#0 on n1
        run s1.t4#0 on n0
        plan 2, stage 1 has 40 rows
        run s2.t0#0 on n0 reading 40 rows of s1.t1#0 s1.t2#0 s1.t3#0 s1.t4#0
    "#]]);
}

#[test]
fn slots_are_shared_in_proportion_to_priority() {
    let mut sim = Sim::new(1, stage(1, Exchange::Gather, 1000));
    sim.start(2, Terms { priority: 30.try_into().unwrap(), ..terms() }, 1000);
    (1..4).for_each(|executor| sim.join(NodeId(executor), Role::Executor));
    for _ in 0..20 {
        for (executor, attempt) in sim.running() {
            sim.step(Event::Reported { executor, attempt, outcome: Ok(wire::Output::default()) });
        }
    }
    let running = sim.running().into_iter().counts_by(|(_, attempt)| attempt.task.query.0);
    assert_eq!((running[&1], running[&2]), (2, 6));
}

#[test]
fn a_query_keeps_within_its_slots() {
    let mut sim = Sim::new(6, stage(1, Exchange::Gather, 1));
    sim.start(2, Terms { max_slots: 2.try_into().ok(), ..terms() }, 50);
    assert_eq!(sim.running().len(), 1 + 2);
}

#[test]
fn a_query_that_takes_too_long_is_stopped() {
    let mut sim = Sim::new(2, stage(1, Exchange::Gather, 1));
    sim.start(2, Terms { timeout: Some(Duration::from_secs(3)), ..terms() }, 1);
    sim.wait(2);
    sim.log.push("a second passes".into());
    sim.wait(1);
    sim.check(expect![[r#"
        plan 1
        run s1.t0#0 on n0
        plan 1
        run s1.t0#0 on n1
        a second passes
        failed: the query took longer than collet.timeout, which is 3s
        cancel s1.t0#0 on n1
        release the query
    "#]]);
}

#[test]
fn queries_beyond_the_active_ones_queue_by_priority_and_beyond_those_are_refused() {
    let mut sim = Sim::new(1, stage(1, Exchange::Gather, 1));
    let (active, last) = (sharing::LEAST_ACTIVE as u64, (sharing::LEAST_ACTIVE + sharing::MOST_QUEUED) as u64);
    (2..last).for_each(|query| sim.submit(QueryId(query), terms()));
    sim.submit(QueryId(last), Terms { priority: 11.try_into().unwrap(), ..terms() });
    sim.submit(QueryId(last + 1), terms());
    let states = |sim: &Sim| [active, active + 1, last, last + 1].map(|query| sim.states()[&query]);
    assert_eq!(states(&sim), [State::Running, State::Queued, State::Queued, State::Failed]);
    sim.step(Event::Cancelled(QUERY));
    assert_eq!(states(&sim), [State::Running, State::Queued, State::Running, State::Failed]);
}

#[test]
fn a_draining_worker_gets_nothing_new_and_leaves_when_it_is_not_needed() {
    let mut sim = Sim::new(2, stage(1, Exchange::Result, 3));
    sim.step(Event::Draining(NodeId(0)));
    sim.finish(0, [1, 0, 0]);
    sim.step(Event::Consumed(QUERY));
    sim.finish(1, [1, 1, 0]);
    sim.step(Event::Draining(SHUFFLE));
    sim.finish(1, [1, 2, 0]);
    (0..2).for_each(|_| sim.step(Event::Consumed(QUERY)));
    sim.check(expect![[r#"
        plan 1
        run s1.t0#0 on n0
        run s1.t1#0 on n1
        deliver
        disconnect n0
        release s1.t0#0
        deliver
        run s1.t2#0 on n1
        deliver
        release s1.t1#0
        ended: Finished
        release the query
        disconnect n9
    "#]]);
}
