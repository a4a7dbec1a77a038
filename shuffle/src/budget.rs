//! Decides whose blocks may stay in a node's memory.
//!
//! Most of the memory goes to whoever comes first. The rest is a reserve, from which a query may take only while
//! it holds no more than it leaves free. So large queries, however many, always leave some room for a small one.

use std::collections::BTreeMap;

use collet_proto::QueryId;

/// The reserve is one part in this many.
const RESERVE_DIVISOR: u64 = 10;

pub(crate) struct Budget {
    limit: u64,
    used: u64,
    /// Only the queries that hold something.
    held: BTreeMap<QueryId, u64>,
}

impl Budget {
    pub(crate) fn new(limit: u64) -> Self {
        Self { limit, used: 0, held: BTreeMap::new() }
    }

    pub(crate) fn limit(&self) -> u64 {
        self.limit
    }

    pub(crate) fn used(&self) -> u64 {
        self.used
    }

    pub(crate) fn admits(&self, query: QueryId, bytes: u64) -> bool {
        let held = self.held.get(&query).unwrap_or(&0) + bytes;
        self.limit.checked_sub(self.used + bytes).is_some_and(|free| free >= held.min(self.limit / RESERVE_DIVISOR))
    }

    /// Charges `bytes` to `query` if it may have them, and says whether it did.
    pub(crate) fn take(&mut self, query: QueryId, bytes: u64) -> bool {
        let admitted = self.admits(query, bytes);
        if admitted {
            *self.held.entry(query).or_default() += bytes;
            self.used += bytes;
        }
        admitted
    }

    pub(crate) fn give_back(&mut self, query: QueryId, bytes: u64) {
        self.used -= bytes;
        let held = self.held.remove(&query).unwrap_or(0) - bytes;
        if held > 0 {
            self.held.insert(query, held);
        }
    }
}
