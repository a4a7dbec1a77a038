//! Failing executors, and shuffle output that is lost.

use collet_proto::NodeFault;

use super::*;

const SPARE: NodeId = NodeId(8);

fn shuffle_error(node: &str, fault: NodeFault) -> TaskError {
    TaskError::Shuffle { node: node.into(), fault, message: format!("{fault:?}") }
}

/// Stage 1 is sealed, with a task's output on each of two shuffle nodes, and stage 2 is running.
fn with_two_shuffle_nodes(replicas: u8) -> Sim {
    let mut sim = Sim::default();
    [SPARE, SHUFFLE].into_iter().for_each(|node| sim.join(node, Role::Shuffle));
    (0..2).for_each(|executor| sim.join(NodeId(executor), Role::Executor));
    sim.submit(QUERY, Terms { replicas: replicas.try_into().unwrap(), ..terms() });
    sim.plan(1, stage(1, Exchange::Gather, 2));
    sim.finish(0, [1, 0, 0]);
    sim.finish(1, [1, 1, 0]);
    sim.plan(2, stage(2, Exchange::Result, 1));
    sim.log.clear();
    sim
}

#[test]
fn only_the_lost_task_is_recomputed_and_its_reader_waits_for_it() {
    let mut sim = with_two_shuffle_nodes(1);
    sim.step(Event::Left(SPARE));
    sim.report(0, [2, 0, 0], Err(shuffle_error("n8", NodeFault::Unreachable)));
    sim.finish(1, [1, 1, 1]);
    sim.check(expect![[r#"
        disconnect n8
        run s1.t1#1 on n1
        release s2.t0#0
        run s2.t0#1 on n0 reading 20 rows of s1.t0#0 s1.t1#1
    "#]]);
}

#[test]
fn with_a_replica_nothing_is_recomputed() {
    let mut sim = with_two_shuffle_nodes(2);
    sim.step(Event::Left(SPARE));
    sim.finish(0, [2, 0, 0]);
    sim.check(expect![[r#"
        disconnect n8
        deliver
    "#]]);
}

#[test]
fn a_repeat_that_differs_starts_the_query_over() {
    let mut sim = with_two_shuffle_nodes(1);
    sim.step(Event::Left(SPARE));
    sim.report(1, [1, 1, 1], Ok(wire::Output { digest: Some(2), ..ten_rows() }));
    sim.check(expect![[r#"
        disconnect n8
        run s1.t1#1 on n1
        start over
        cancel s2.t0#0 on n0
        cancel s1.t1#1 on n1
        release stage 2
        release stage 1
        plan 3
    "#]]);
}

#[test]
fn a_freed_stage_is_recomputed_for_the_sake_of_a_lost_one_and_freed_again() {
    let mut sim = Sim::new(1, stage(1, Exchange::Gather, 1));
    sim.finish(0, [1, 0, 0]);
    sim.plan(2, stage(2, Exchange::Gather, 1));
    sim.finish(0, [2, 0, 0]);
    let (stages, unneeded) = (vec![stage(3, Exchange::Result, 1)], vec![StageId(1)]);
    sim.log.clear();
    sim.step(Event::Planned(QUERY, Plan { epoch: 3, stages, unneeded, ..Plan::default() }));
    sim.report(0, [3, 0, 0], Err(shuffle_error("n9", NodeFault::Missing(StageId(2)))));
    sim.finish(0, [1, 0, 1]);
    sim.finish(0, [2, 0, 1]);
    sim.check(expect![[r#"
        release stage 1
        run s3.t0#0 on n0 reading 10 rows of s2.t0#0
        release s3.t0#0
        run s1.t0#1 on n0
        run s2.t0#1 on n0 reading 10 rows of s1.t0#1
        release stage 1
        run s3.t0#1 on n0 reading 10 rows of s2.t0#1
    "#]]);
}

#[test]
fn a_broken_result_goes_on_where_it_stopped_only_if_its_repeat_is_the_same() {
    let mut sim = Sim::new(1, stage(1, Exchange::Result, 1));
    sim.finish(0, [1, 0, 0]);
    sim.step(Event::Unread(QUERY, shuffle_error("n9", NodeFault::Corrupt), 4));
    sim.finish(0, [1, 0, 1]);
    sim.step(Event::Unread(QUERY, shuffle_error("n9", NodeFault::Corrupt), 6));
    sim.report(0, [1, 0, 2], Ok(wire::Output { digest: Some(2), ..ten_rows() }));
    sim.check(expect![[r#"
        plan 1
        run s1.t0#0 on n0
        deliver
        run s1.t0#1 on n0
        deliver after 4 rows
        run s1.t0#2 on n0
        failed: shuffle output was lost after rows had been sent, and it cannot be made the same again; run the query again
        cancel s1.t0#2 on n0
        release the query
    "#]]);
}

#[test]
fn a_shuffle_node_is_lost_when_a_second_executor_cannot_reach_it() {
    let mut sim = with_two_shuffle_nodes(1);
    sim.report(0, [2, 0, 0], Err(shuffle_error("n8", NodeFault::Unreachable)));
    sim.report(1, [2, 0, 1], Err(shuffle_error("n8", NodeFault::Unreachable)));
    sim.check(expect![[r#"
        release s2.t0#0
        run s2.t0#1 on n1 reading 20 rows of s1.t0#0 s1.t1#0
        release s2.t0#1
        run s1.t1#1 on n0
    "#]]);
    assert_eq!(sim.scheduler.nodes.get(SPARE).unwrap().state(), "set_aside");
}

#[test]
fn a_users_error_is_never_retried_and_a_passing_one_has_a_budget() {
    let mut sim = Sim::new(2, stage(1, Exchange::Gather, 1));
    (0..4).for_each(|number| sim.report(number % 2, [1, 0, number], Err(TaskError::Passing("no storage".into()))));
    sim.check(expect![[r#"
        plan 1
        run s1.t0#0 on n0
        release s1.t0#0
        run s1.t0#1 on n1
        release s1.t0#1
        run s1.t0#2 on n0
        release s1.t0#2
        run s1.t0#3 on n1
        failed: no storage
        release the query
    "#]]);
    assert!(sim.scheduler.nodes.iter().all(|(_, node)| node.state() == "active"));

    let mut sim = Sim::new(2, stage(1, Exchange::Gather, 1));
    sim.report(0, [1, 0, 0], Err(TaskError::Query("divide by zero".into())));
    assert_eq!(sim.states()[&1], State::Failed);
}

#[test]
fn an_executor_whose_tasks_succeed_elsewhere_is_set_aside_for_a_while() {
    let mut sim = Sim::new(2, stage(1, Exchange::Gather, 50));
    let state = |sim: &Sim| sim.scheduler.nodes.get(NodeId(0)).unwrap().state();
    for _ in 0..6 {
        for (executor, attempt) in sim.running() {
            let outcome = if executor.0 == 0 { Err(TaskError::Passing("no disk".into())) } else { Ok(ten_rows()) };
            sim.step(Event::Reported(executor, report(attempt, outcome)));
        }
    }
    assert_eq!(state(&sim), "set_aside");
    assert!(sim.running().iter().all(|(executor, _)| executor.0 == 1));
    sim.now = sim.now.after(Duration::from_secs(60));
    sim.step(Event::Heartbeat(NodeId(0), wire::Usage::default()));
    sim.wait(1);
    assert_eq!(state(&sim), "active");
}

#[test]
fn what_a_shuffle_node_holds_for_no_known_query_is_released() {
    let mut sim = Sim::default();
    sim.join(SHUFFLE, Role::Shuffle);
    sim.step(Event::Dormant(QUERY, Time(Duration::from_secs(2))));
    for _ in 0..2 {
        sim.wait(1);
        sim.log.push("a heartbeat".into());
        sim.step(Event::Heartbeat(SHUFFLE, wire::Usage { queries: vec![QUERY.0], ..wire::Usage::default() }));
    }
    sim.check(expect![[r#"
        a heartbeat
        a heartbeat
        release the query
    "#]]);
}
