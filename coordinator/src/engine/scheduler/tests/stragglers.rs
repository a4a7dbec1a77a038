//! Slow executors, and tasks that only look slow.

use collet_planner::{Size, Speculation};

use super::*;

fn scan(id: u32, tasks: usize) -> Stage {
    let task = Task { scan: Size { rows: 1000, bytes: 1000 }, ..Task::default() };
    Stage { tasks: vec![task; tasks], ..stage(id, Exchange::Gather, 0) }
}

impl Sim {
    /// For a second from the start, each executor gets its share of a core, and its tasks come to have read `rows`.
    fn work(&mut self, shares: &[f64], rows: u64) {
        for tick in 1..=50 {
            self.now = self.now.after(TICK);
            for (executor, attempt) in self.running() {
                let input_rows = rows * tick / 50;
                let running = vec![wire::progress::Running { attempt: Some(attempt.into()), input_rows, cpu_nanos: 0 }];
                let process_nanos = (self.now.0.as_nanos() as f64 * shares[executor.0 as usize]) as u64;
                self.step(Event::Progress(executor, wire::Progress { process_nanos, running }));
            }
            self.step(Event::TimePassed);
        }
    }

    fn slow(&self) -> Vec<u32> {
        self.scheduler.nodes.slow().map(|(id, _)| id.0).collect()
    }
}

#[test]
fn the_only_task_of_a_stage_is_copied_off_a_frozen_executor_and_the_loser_is_cancelled() {
    let mut sim = Sim::new(2, scan(1, 1));
    sim.work(&[0.0, 1.0], 0);
    sim.finish(1, [1, 0, 1]);
    sim.finish(0, [1, 0, 0]);
    sim.plan(2, stage(2, Exchange::Result, 1));
    sim.check(expect![[r#"
        plan 1
        run s1.t0#0 on n0
        run s1.t0#1 on n1
        cancel s1.t0#0 on n0
        plan 2, stage 1 has 10 rows
        release s1.t0#0
        run s2.t0#0 on n1 reading 10 rows of s1.t0#1
    "#]]);
}

#[test]
fn a_long_task_on_a_healthy_executor_is_not_copied() {
    let mut sim = Sim::new(3, scan(1, 2));
    sim.finish(1, [1, 1, 0]);
    sim.work(&[0.9, 1.0, 1.0], 10);
    assert_eq!((sim.slow(), sim.running().len()), (vec![], 1));
}

#[test]
fn a_slow_task_that_is_nearly_done_is_not_copied() {
    for (rows, running) in [(990, 1), (300, 2)] {
        let mut sim = Sim::new(2, scan(1, 2));
        sim.work(&[0.1, 1.0], rows);
        sim.finish(1, [1, 1, 0]);
        assert_eq!((sim.slow(), sim.running().len()), (vec![0], running));
    }
}

#[test]
fn with_speculation_off_nothing_is_copied() {
    let mut sim = Sim::with_terms(2, scan(1, 1), Terms { speculation: Speculation::Off, ..terms() });
    sim.work(&[0.0, 1.0], 0);
    assert_eq!((sim.slow(), sim.running().len()), (vec![0], 1));
}

#[test]
fn a_slow_executor_gets_the_bulk_of_a_stage_but_not_its_tail() {
    for (tasks, gets_one) in [(100, true), (6, false)] {
        let mut sim = Sim::new(2, scan(1, tasks));
        sim.work(&[0.1, 1.0], 500);
        for (executor, attempt) in sim.running().into_iter().filter(|(executor, _)| executor.0 == 0) {
            sim.step(Event::Reported(executor, report(attempt, Ok(ten_rows()))));
        }
        assert_eq!(sim.running().iter().any(|(executor, _)| executor.0 == 0), gets_one);
    }
}

#[test]
fn an_executor_that_needs_more_cpu_for_each_byte_is_slow_but_one_heavy_task_proves_nothing() {
    for (heavy_tasks, slow) in [(1, vec![]), (20, vec![0])] {
        let mut sim = Sim::new(2, scan(1, 1000));
        for round in 0..20 {
            sim.now = sim.now.after(TICK);
            let running = sim.running();
            let first = running.iter().take(1).filter(|(executor, _)| executor.0 == 0);
            for &(executor, attempt) in running.iter().filter(|(executor, _)| executor.0 == 1).chain(first) {
                let cpu_nanos = if executor.0 == 0 && round >= 20 - heavy_tasks { 100_000_000 } else { 10_000_000 };
                let process_nanos = sim.now.0.as_nanos() as u64;
                let report = wire::Report { cpu_nanos, process_nanos, ..report(attempt, Ok(ten_rows())) };
                sim.step(Event::Reported(executor, report));
            }
            sim.step(Event::TimePassed);
        }
        assert_eq!(sim.slow(), slow);
    }
}

#[test]
fn copies_are_capped() {
    let mut sim = Sim::new(9, scan(1, 5));
    sim.work(&[[0.0; 5].as_slice(), &[1.0; 4]].concat(), 0);
    assert_eq!((sim.slow().len(), sim.running().len()), (5, 5 + 2));
}
