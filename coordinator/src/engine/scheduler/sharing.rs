//! Shares the cluster among queries: which are admitted, whose task gets a free slot, and how long each may wait.

use std::cmp::Reverse;
use std::num::{NonZeroU8, NonZeroU32};
use std::time::{Duration, Instant};

use collet_planner::Settings;
use collet_proto::wire::{Role, to_worker::Message};
use itertools::Itertools;

use super::{Action, Failure, Notice, Query, Scheduler, State, deliveries};

/// Each active query holds tables and stage output, so more than this would only compete for memory.
const ACTIVE_FOR_EACH_SLOT: usize = 4;
pub(super) const LEAST_ACTIVE: usize = 16;
pub(super) const MOST_QUEUED: usize = 1000;
/// One launch moves a query's next turn on by this, over its priority.
const TURN: u64 = 1 << 16;

/// What a query's session asks of the scheduler.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    pub worker_wait: Duration,
    pub priority: NonZeroU8,
    pub max_slots: Option<NonZeroU32>,
    pub timeout: Option<Duration>,
}

impl From<Settings> for Terms {
    fn from(settings: Settings) -> Self {
        Self {
            worker_wait: Duration::from_secs(settings.worker_wait_seconds.into()),
            priority: settings.priority,
            max_slots: NonZeroU32::new(settings.max_slots),
            timeout: Some(settings.timeout).filter(|timeout| !timeout.is_zero()),
        }
    }
}

impl Terms {
    fn turn(self) -> u64 {
        TURN / u64::from(self.priority.get())
    }
}

impl Scheduler {
    pub(super) fn submit(&mut self, now: Instant, query: Query) {
        let (id, queued) = (query.record.id, self.queries.values().filter(|query| query.is_queued()).count());
        self.queries.insert(id, query);
        if queued >= MOST_QUEUED {
            self.end(now, id, State::Failed, Some(Failure::QueueFull(queued)));
        }
    }

    pub(super) fn time_out(&mut self, now: Instant) {
        let is_late = |query: &Query| query.terms.timeout.filter(|&timeout| query.record.span.elapsed(now) >= timeout);
        for (id, timeout) in self.queries.iter().filter_map(|(&id, query)| Some((id, is_late(query)?))).collect_vec() {
            self.end(now, id, State::Failed, Some(Failure::TimedOut(timeout)));
        }
    }

    pub(super) fn dismiss_drained(&mut self, now: Instant) {
        let idle =
            self.nodes.all.iter().filter(|(_, node)| node.draining && node.running.is_empty()).map(|(&id, _)| id);
        for id in idle.filter(|&id| !self.queries.values().any(|query| query.uses(id))).collect_vec() {
            self.lose(now, id);
        }
    }

    pub(super) fn wait_for(&mut self, now: Instant, role: Role) {
        let mut expired = Vec::new();
        // A query that has only its result left to send needs no executor.
        for (&id, query) in
            self.queries.iter_mut().filter(|(_, query)| query.wants_planning() || query.pending_tasks() > 0)
        {
            if now.saturating_duration_since(*query.lacking_workers_since.get_or_insert(now)) >= query.terms.worker_wait
            {
                expired.push((id, query.terms.worker_wait.as_secs()));
            }
        }
        for (id, seconds) in expired {
            let failure =
                if role == Role::Executor { Failure::NoExecutor(seconds) } else { Failure::NoShuffleNode(seconds) };
            self.end(now, id, State::Failed, Some(failure));
        }
    }

    pub(super) fn start_work(&mut self, now: Instant) {
        let Some(cluster) = self.nodes.cluster() else { return };
        let slots = cluster.slots as usize;
        for (&id, query) in &mut self.queries {
            query.lacking_workers_since = None;
            for run in query.stages.values_mut().filter(|run| run.next_task(window(slots)).is_none()) {
                if run.settle_oversized(slots) {
                    self.actions.extend(deliveries(id, run));
                }
            }
        }
        let active = self.queries.values().filter(|query| query.is_active(window(slots))).count();
        let room = LEAST_ACTIVE.max(ACTIVE_FOR_EACH_SLOT * slots).saturating_sub(active);
        let (queued, admitted): (Vec<_>, Vec<_>) =
            self.queries.values_mut().filter(|query| query.wants_planning()).partition(|query| query.is_queued());
        let next = queued
            .into_iter()
            .k_smallest_by_key(room, |query| (Reverse(query.terms.priority), query.record.started_at));
        for query in admitted.into_iter().chain(next) {
            (query.epoch, query.planning) = (query.epoch + 1, true);
            let sealed = std::mem::take(&mut query.sealed);
            self.actions.push(Action::Notify(query.record.id, Notice::Plan { epoch: query.epoch, cluster, sealed }));
        }
        while self.launch_one(now, slots).is_some() {}
    }

    /// Starts a task of the query that has the fewest running for its priority, and among those is due first.
    fn launch_one(&mut self, now: Instant, slots: usize) -> Option<()> {
        let with_room = self.queries.values_mut().filter(|query| query.has_room());
        let ready = with_room.filter_map(|query| Some((query.next_task(window(slots))?, query)));
        let ((stage, index), query) =
            ready.min_by_key(|(_, query)| (query.running_tasks as u64 * query.terms.turn(), query.next_turn))?;
        let alone = query.stages[&stage].runs_alone(index);
        // A queued task fills its executor's waits for I/O. Near the end it would only keep another executor idle.
        let ahead = query.pending_tasks() > slots;
        let executor = if alone { self.nodes.idle_executor() } else { self.nodes.executor_with_room(ahead) }?;
        let output = self.nodes.next_output_node()?;
        let attempt = query.stages.get_mut(&stage)?.launch(now, index, executor, output.clone());
        // A query that has been idle cannot save up turns.
        self.turn = self.turn.max(query.next_turn);
        (query.running_tasks, query.next_turn) = (query.running_tasks + 1, self.turn + query.terms.turn());
        let node = self.nodes.all.get_mut(&executor)?;
        node.running.insert(attempt);
        node.alone = alone.then_some(attempt);
        self.actions.push(Action::Send(executor, Message::Run(query.message(attempt, output.1))));
        Some(())
    }
}

/// How many tasks' output may wait for a slow client: enough to keep every slot busy for a quick one.
fn window(slots: usize) -> usize {
    slots + 1
}
