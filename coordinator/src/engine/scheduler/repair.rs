//! Keeps the output that is needed, and only that: frees what no task will read, and recomputes what one will but
//! is gone.
//!
//! A recomputed task may give different rows. Readers and the planner have seen the first, so its repeat must have the
//! same digest. If it has not, the query starts over, or fails if rows have reached the client.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use collet_planner::Input;
use collet_proto::wire::Role;
use collet_proto::{NodeFault, NodeId, QueryId, Scope, StageId, TaskError};
use itertools::Itertools;

use super::manifest::ALL;
use super::reports::ASIDE;
use super::{Action, Failure, Notice, Query, Scheduler, StageRun, State, Time};

const MOST_RESTARTS: u32 = 3;
/// Two executors that cannot reach a shuffle node within this time show that the fault is the node's.
const ACCUSATION: Duration = Duration::from_secs(30);

impl Scheduler {
    /// Goes from the last stage to the first, since a task that must run again needs its own inputs again.
    pub(super) fn mend(&mut self, now: Time, id: QueryId) {
        let Some(query) = self.queries.get_mut(&id) else { return };
        let mut needed: BTreeMap<StageId, BTreeSet<(usize, usize)>> = BTreeMap::new();
        let (mut pointless, mut freed) = (Vec::new(), Vec::new());
        for (&stage, run) in query.stages.iter_mut().rev() {
            let ranges = needed.remove(&stage).unwrap_or_default();
            if run.released && ranges.is_empty() {
                pointless.extend(run.stop(now, State::Cancelled));
                if !std::mem::replace(&mut run.freed, true) {
                    run.manifest.keep_holders(ALL, |_| None);
                    freed.push(stage);
                }
                continue;
            }
            ranges.into_iter().for_each(|(first, end)| run.reopen(first..end));
            run.reopen(run.own_needs());
            run.reopen(run.earlier_phases());
            for (_, input) in run.open_tasks().flat_map(|task| &task.inputs) {
                let (stage, tasks) = match input {
                    Input::Splits(_) => continue,
                    Input::Buckets(stage, ..) => (stage, &ALL),
                    Input::Producers(stage, tasks) => (stage, tasks),
                };
                needed.entry(*stage).or_default().insert((tasks.start, tasks.end));
            }
        }
        let is_spent = query.stages.values().any(StageRun::is_spent);
        // Executors let go of a stage when it is sealed, which these may never be.
        let unsealed = pointless.iter().map(|(_, attempt)| attempt.task.stage).dedup().collect_vec();
        self.cancel(pointless);
        unsealed.into_iter().for_each(|stage| self.release(Role::Executor, Scope::Stage(id, stage)));
        freed.into_iter().for_each(|stage| self.release(Role::Shuffle, Scope::Stage(id, stage)));
        if is_spent {
            self.fail(now, id, Failure::KeptLosingOutput);
        }
    }

    /// A shuffle node no longer holds anything, or anything of `only` one stage.
    pub(super) fn forget_outputs(&mut self, now: Time, node: NodeId, only: Option<(QueryId, StageId)>) {
        let mut damaged = BTreeSet::new();
        for (&id, query) in &mut self.queries {
            for (_, run) in query.stages.iter_mut().filter(|(stage, _)| only.is_none_or(|only| only == (id, **stage))) {
                if run.manifest.keep_holders(ALL, |holder| (holder != node).then_some(holder)) {
                    damaged.insert(id);
                }
            }
        }
        damaged.into_iter().for_each(|id| self.mend(now, id));
    }

    /// A task of `query` on the executor `witness`, or else the coordinator, found a shuffle node at fault.
    pub(super) fn accuse(
        &mut self,
        now: Time,
        address: &str,
        fault: NodeFault,
        query: QueryId,
        witness: Option<NodeId>,
    ) {
        let Some(id) = self.nodes.shuffle_node_at(address) else { return };
        let is_lost = match (fault, witness) {
            (NodeFault::Missing(stage), _) => return self.forget_outputs(now, id, Some((query, stage))),
            (NodeFault::Corrupt, _) | (NodeFault::Unreachable, None) => true,
            (NodeFault::Unreachable, Some(witness)) => {
                let earlier = self.nodes.update(now, id, |node| node.accuser.replace((witness, now))).flatten();
                let is_only_witness = self.nodes.cluster(false).is_some_and(|cluster| cluster.executors == 1);
                is_only_witness || earlier.is_some_and(|(other, at)| other != witness && now.since(at) < ACCUSATION)
            }
        };
        if is_lost {
            self.nodes
                .change_standing(now, id, |node| (node.accuser, node.aside_until) = (None, Some(now.after(ASIDE))));
            self.forget_outputs(now, id, None);
        }
    }

    pub(super) fn take_unread(&mut self, now: Time, id: QueryId, error: TaskError, rows_sent: u64) {
        let TaskError::Shuffle { node, fault, .. } = &error else { return self.fail(now, id, Failure::Task(error)) };
        let result = self.queries.get_mut(&id).and_then(Query::result_mut);
        if !result.is_some_and(|run| run.take_back(rows_sent)) {
            // The planner was reading. That takes a scalar or a sample of unusual size, so nothing finer is worth having.
            self.start_over(now, id);
        }
        self.accuse(now, node, *fault, id, None);
        self.mend(now, id);
        self.deliver(id);
    }

    /// Voids every stage. Any later decision of the planner may rest on the output that cannot be made again.
    pub(super) fn start_over(&mut self, now: Time, id: QueryId) {
        let Some(query) = self.queries.get_mut(&id) else { return };
        if query.result().is_some_and(StageRun::has_delivered) {
            return self.fail(now, id, Failure::Unrepeatable);
        }
        if query.record.restarts == MOST_RESTARTS {
            return self.fail(now, id, Failure::KeptLosingOutput);
        }
        query.record.restarts += 1;
        query.sealed.clear();
        (query.planning, query.unplanned) = (false, true);
        query.stages.values_mut().for_each(|run| run.released = true);
        self.actions.push(Action::Notify(id, Notice::StartOver));
        self.mend(now, id);
    }

    pub(super) fn dismiss_drained(&mut self, now: Time) {
        for id in self.nodes.draining().iter().copied().filter(|&id| !self.needs(id)).collect_vec() {
            self.lose(now, id);
        }
    }

    /// Whether a worker runs an attempt, or holds or is being given output.
    fn needs(&self, id: NodeId) -> bool {
        if !self.nodes.with_role(Role::Shuffle).contains(&id) {
            return self.nodes.get(id).is_some_and(|node| !node.running.is_empty());
        }
        let mut stages = self.queries.values().flat_map(|query| query.stages.values());
        self.nodes.iter().flat_map(|(_, node)| node.running.values()).any(|lease| lease.outputs.contains(&id))
            || stages.any(|run| run.manifest.holders().contains(&id))
    }
}
