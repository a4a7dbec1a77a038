//! The workers that belong to the cluster, and what each executor is running.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use collet_planner::Cluster;
use collet_proto::link::LOCAL;
use collet_proto::wire::{self, Role};
use collet_proto::{AttemptId, NodeId};

/// Ten missed heartbeats. A closed connection is noticed at once, so this is only for a frozen or cut-off worker.
const SILENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Debug)]
pub struct Node {
    pub hello: wire::Hello,
    pub usage: wire::Usage,
    /// Cancelled attempts too, since they hold their slots until they report.
    pub running: BTreeSet<AttemptId>,
    /// An attempt that must have the executor to itself while it runs.
    pub alone: Option<AttemptId>,
    /// It takes no new work, and leaves when no query needs it.
    pub draining: bool,
    pub last_heard: Instant,
}

#[derive(Default)]
pub struct Nodes {
    pub all: BTreeMap<NodeId, Node>,
    outputs_placed: usize,
}

impl Nodes {
    pub fn with_role(&self, role: Role) -> impl Iterator<Item = (NodeId, &Node)> + Clone {
        self.all.iter().filter(move |(_, node)| node.hello.role() == role).map(|(&id, node)| (id, node))
    }

    /// Those that take new work.
    fn open(&self, role: Role) -> impl Iterator<Item = (NodeId, &Node)> + Clone {
        self.with_role(role).filter(|(_, node)| !node.draining)
    }

    /// The role that nobody fills, if a query cannot run for lack of one.
    pub fn missing(&self) -> Option<Role> {
        [Role::Executor, Role::Shuffle].into_iter().find(|&role| self.open(role).next().is_none())
    }

    pub fn cluster(&self) -> Option<Cluster> {
        let executors = self.open(Role::Executor).map(|(_, node)| &node.hello);
        Some(Cluster {
            executors: executors.clone().count() as u32,
            slots: executors.clone().map(|hello| hello.slots).sum(),
            executor_memory: executors.clone().map(|hello| hello.memory_bytes).min()?,
            slot_memory: executors.map(|hello| hello.memory_bytes / u64::from(hello.slots.max(1))).min()?,
        })
    }

    /// The least busy executor that has a free slot, or with `ahead`, one that can queue a task behind its slots.
    pub fn executor_with_room(&self, ahead: bool) -> Option<NodeId> {
        let excess = |node: &Node| node.running.len() as i64 - i64::from(node.hello.slots);
        let open = self
            .with_role(Role::Executor)
            .filter(|(_, node)| node.alone.is_none_or(|alone| !node.running.contains(&alone)));
        let (id, node) = open.min_by_key(|(_, node)| excess(node))?;
        (excess(node) < i64::from(ahead)).then_some(id)
    }

    pub fn idle_executor(&self) -> Option<NodeId> {
        self.open(Role::Executor).find(|(_, node)| node.running.is_empty()).map(|(id, _)| id)
    }

    /// The shuffle nodes take turns.
    pub fn next_output_node(&mut self) -> Option<(NodeId, String)> {
        self.outputs_placed += 1;
        let turn = self.outputs_placed.checked_rem(self.open(Role::Shuffle).count())?;
        self.open(Role::Shuffle).nth(turn).map(|(id, node)| (id, node.hello.address.clone()))
    }

    pub fn silent(&self, now: Instant) -> Vec<NodeId> {
        // A worker in this process cannot be gone, and could not rejoin.
        let is_silent =
            |node: &Node| node.hello.address != LOCAL && now.saturating_duration_since(node.last_heard) > SILENCE;
        self.all.iter().filter(|(_, node)| is_silent(node)).map(|(&id, _)| id).collect()
    }
}
