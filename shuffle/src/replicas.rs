//! Chooses the node to ask for each producer's output, from what one read has learnt about the nodes so far.

use std::collections::{BTreeMap, BTreeSet};

use collet_proto::AttemptId;

use crate::Fault;

#[derive(Default)]
pub(crate) struct Replicas {
    unreachable: BTreeSet<String>,
    lacking: BTreeMap<String, BTreeSet<AttemptId>>,
    /// Unreachable in an earlier call, so tried only when no other node is left.
    doubted: BTreeSet<String>,
}

impl Replicas {
    pub(crate) fn doubting(doubted: BTreeSet<String>) -> Self {
        Self { doubted, ..Self::default() }
    }

    /// The first of the nodes that are likeliest to return `attempt`. A node that lacked one output probably
    /// lacks the rest, and finding that out would take a round trip for each.
    pub(crate) fn choose<'a>(&self, attempt: AttemptId, nodes: &'a [String]) -> Option<&'a str> {
        let lacks = |node: &str| self.lacking.get(node).is_some_and(|lacking| lacking.contains(&attempt));
        let possible =
            nodes.iter().map(String::as_str).filter(|&node| !self.unreachable.contains(node) && !lacks(node));
        possible.min_by_key(|&node| (self.doubted.contains(node), self.lacking.contains_key(node)))
    }

    /// Says whether the read may go on elsewhere. It may not after corruption, which the scheduler must hear of.
    pub(crate) fn rule_out(&mut self, node: &str, fault: &Fault) -> bool {
        match fault {
            Fault::Unreachable(_) => self.unreachable.insert(node.to_owned()),
            Fault::Missing(attempt) => self.lacking.entry(node.to_owned()).or_default().insert(*attempt),
            _ => false,
        }
    }
}
