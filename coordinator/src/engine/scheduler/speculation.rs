//! Works round slow executors: copies their tasks to fast ones, and keeps the end of a stage away from them.
//!
//! A task is copied only because of where it runs, never because of how long it has taken. So a large task on a healthy
//! executor is left alone, and a stage of one task needs no others to compare with.

use std::time::Duration;

use collet_planner::Speculation;
use collet_proto::wire::{self, report::Outcome};
use collet_proto::{AttemptId, NodeId};
use itertools::Itertools;

use super::nodes::Lease;
use super::{Action, Node, Query, Scheduler, Time};

/// Copies take at most one slot in this many, though a small cluster may run two.
const SLOTS_FOR_EACH_COPY: usize = 10;
const LEAST_COPIES: usize = 2;
const MOST_RIVALS: usize = 3;
/// Copies that lose may take one part in this many of the time of other attempts, and this much in advance.
const WORK_FOR_EACH_WASTE: u32 = 50;
const MOST_WASTE: Duration = Duration::from_secs(1);
/// An executor this many times slower than the others has all but stopped. A copy cannot lose to it.
const STALLED: f64 = 30.0;
/// A slow executor's rest between trials doubles within these bounds, unless a trial shows it this much faster.
const LEAST_REST: Duration = Duration::from_millis(100);
const MOST_REST: Duration = Duration::from_secs(5);
const IMPROVED: f64 = 1.25;

impl Lease {
    fn share_read(&self) -> f64 {
        (self.rows_read as f64 / self.input.rows.max(1) as f64).min(1.0)
    }

    /// A task that has stopped reading, as a sort does, is taken to need as long again as it has been stopped.
    fn share_left(&self, now: Time) -> f64 {
        let stopped = now.since(self.advanced).div_duration_f64(now.since(self.started).max(Duration::from_nanos(1)));
        (1.0 - self.share_read()).max(stopped)
    }
}

impl Scheduler {
    pub(super) fn take_progress(&mut self, now: Time, executor: NodeId, progress: &wire::Progress) -> Vec<Action> {
        let queries = &mut self.queries;
        self.nodes.update(now, executor, |node| {
            node.pace.read_clock(progress.process_nanos);
            for running in &progress.running {
                let id = AttemptId::from(running.attempt.unwrap_or_default());
                let Some(lease) = node.running.get_mut(&id) else { continue };
                if running.input_rows > lease.rows_read {
                    (lease.rows_read, lease.advanced) = (running.input_rows, now);
                }
                if let Some(run) = queries.get_mut(&id.task.query).and_then(|it| it.stages.get_mut(&id.task.stage)) {
                    run.record.attempts[lease.record].counts.work.cpu_nanos = running.cpu_nanos;
                }
            }
        });
        Vec::new()
    }

    /// Learns from an attempt's report how fast its executor is.
    pub(super) fn measure(&mut self, now: Time, executor: NodeId, lease: &Lease, report: &wire::Report) {
        self.wasted = self.wasted.saturating_sub(now.since(lease.started) / WORK_FOR_EACH_WASTE);
        let id = AttemptId::from(report.attempt.unwrap_or_default());
        let run = self.queries.get_mut(&id.task.query).and_then(|query| query.stages.get_mut(&id.task.stage));
        let share_read = match &report.outcome {
            // Building a table for other tasks too says nothing about speed.
            Some(Outcome::Output(output)) if output.work.is_some_and(|work| work.tables_built > 0) => 0.0,
            Some(Outcome::Output(output)) if !output.oversized => 1.0,
            _ => lease.share_read(),
        };
        self.nodes.update(now, executor, |node| {
            node.pace.read_clock(report.process_nanos);
            node.pace.count_task();
            if let Some(run) = run {
                run.record.attempts[lease.record].counts.work.cpu_nanos = report.cpu_nanos;
                let cpu = Duration::from_nanos(report.cpu_nanos);
                node.pace.count_cost(&mut run.cost, cpu, share_read * lease.input.bytes as f64);
            }
            let is_as_slow = node.slow && node.pace.speed() < lease.speed * IMPROVED;
            node.rest = if is_as_slow { (2 * node.rest).clamp(LEAST_REST, MOST_REST) } else { Duration::ZERO };
            node.rests_until = now.after(node.rest);
        });
    }

    /// `rivals` have lost to another attempt.
    pub(super) fn count_waste(&mut self, now: Time, rivals: &[(NodeId, AttemptId)]) {
        let leases = rivals.iter().filter_map(|(executor, attempt)| self.nodes.get(*executor)?.running.get(attempt));
        let waste: Duration = leases.filter(|lease| lease.is_copy).map(|lease| now.since(lease.started)).sum();
        self.wasted = (self.wasted + waste).min(2 * MOST_WASTE);
    }

    /// A slow executor gets a task if it would finish before the others run out of work, and now and then as a trial.
    pub(super) fn may_use_slow(&self, now: Time, query: &Query, node: &Node, slots: usize) -> bool {
        !query.terms.shuns_slow()
            || query.pending_tasks() as f64 >= slots as f64 * self.nodes.lag(node)
            || node.running.is_empty() && now >= node.rests_until
    }

    pub(super) fn find_stragglers(&mut self, now: Time) {
        for query in self.queries.values_mut() {
            let is_forced = query.terms.speculation == Speculation::Always;
            let is_live = |id: &AttemptId| query.stages[&id.task.stage].live(id.task.index).any(|it| it.id == *id);
            query.stragglers.retain(|id| is_forced && is_live(id));
        }
        let slow = self.nodes.iter().filter(|(_, node)| node.slow);
        let behind =
            slow.flat_map(|(_, node)| node.running.iter().map(|(&id, lease)| (id, lease, self.nodes.lag(node))));
        // The others do the whole task in the time that this executor takes for one part in `lag`.
        let worthwhile = behind.filter(|&(id, lease, lag)| {
            lease.share_left(now) * lag > 1.0 && (self.wasted < MOST_WASTE || lag > STALLED) && self.is_held_up_by(id)
        });
        let stragglers = worthwhile.sorted_by_key(|(_, lease, _)| lease.started).map(|(id, ..)| id).collect_vec();
        if stragglers.is_empty() {
            return;
        }
        let slots = self.nodes.cluster(false).map_or(0, |cluster| cluster.slots as usize);
        let fast = self.nodes.iter().filter(|(_, node)| !node.slow);
        let copies = fast.flat_map(|(_, node)| node.running.values()).filter(|lease| lease.is_copy).count();
        for id in stragglers.into_iter().take(LEAST_COPIES.max(slots / SLOTS_FOR_EACH_COPY).saturating_sub(copies)) {
            self.queries.entry(id.task.query).and_modify(|query| query.stragglers.push(id));
        }
    }

    /// Whether a task waits for this attempt, and for no other on a fast executor.
    fn is_held_up_by(&self, id: AttemptId) -> bool {
        let Some(query) = self.queries.get(&id.task.query).filter(|query| query.terms.shuns_slow()) else {
            return false;
        };
        let mut live = query.stages[&id.task.stage].live(id.task.index);
        live.clone().count() < MOST_RIVALS
            && live.clone().next().is_some_and(|first| first.id == id)
            && live.all(|rival| self.nodes.get(rival.executor).is_some_and(|node| node.slow))
    }
}
