//! Picks the pairs to test for a semi, anti or mark join that has a condition.
//!
//! Such a join is done with a row once one pair has passed. Testing every pair regardless would make an `EXISTS`
//! over a large group quadratic, even where the first candidate always passes.

use std::collections::HashMap;

use arrow::array::BooleanBufferBuilder;

use super::table::{Hits, JoinTable, Pairs};

/// It is quicker to look over a group this small than to remember anything about it.
const SMALL_GROUP: usize = 16;

/// The build rows that one task has matched.
pub(super) struct BuildMatches {
    pub bits: BooleanBufferBuilder,
    /// For each large group that has been probed, the members that were unmatched when it last was.
    undecided: HashMap<u32, Vec<u32>>,
}

impl BuildMatches {
    pub fn new(rows: usize) -> Self {
        Self { bits: unset_bits(rows), undecided: HashMap::new() }
    }

    /// Pairs the next probe rows with those members of their groups that have no match yet.
    pub fn next_pairs(&mut self, table: &JoinTable, hits: &mut Hits, limit: usize) -> Option<Pairs> {
        let mut pairs = Pairs::default();
        let is_undecided = |row: &u32| !self.bits.get_bit(*row as usize);
        hits.groups.get(hits.next)?;
        while let Some(&group) = hits.groups.get(hits.next).filter(|_| pairs.build.len() < limit) {
            let members = table.members(group);
            if members.len() <= SMALL_GROUP {
                pairs.build.extend(members.iter().copied().filter(is_undecided));
            } else {
                let undecided = self.undecided.entry(group).or_insert_with(|| members.to_vec());
                undecided.retain(is_undecided);
                pairs.build.extend_from_slice(undecided);
            }
            pairs.probe.resize(pairs.build.len(), hits.probe_rows[hits.next]);
            hits.next += 1;
        }
        Some(pairs)
    }
}

/// Goes round the probe rows that have no match yet, giving each twice as many members as it has had so far.
pub(super) fn next_pairs(
    table: &JoinTable,
    hits: &mut Hits,
    matched: &BooleanBufferBuilder,
    limit: usize,
) -> Option<Pairs> {
    let round_end = |taken: usize| taken + (taken + 1).min(limit);
    if hits.next == hits.groups.len() {
        (hits.next, hits.taken) = (0, round_end(hits.taken));
        let is_open =
            |&(row, group): &(u32, u32)| !matched.get_bit(row as usize) && table.members(group).len() > hits.taken;
        (hits.probe_rows, hits.groups) =
            hits.probe_rows.iter().copied().zip(hits.groups.iter().copied()).filter(is_open).unzip();
    }
    hits.groups.first()?;
    let mut pairs = Pairs::default();
    while let Some(&group) = hits.groups.get(hits.next).filter(|_| pairs.build.len() < limit) {
        let members = table.members(group);
        pairs.build.extend(&members[hits.taken..members.len().min(round_end(hits.taken))]);
        pairs.probe.resize(pairs.build.len(), hits.probe_rows[hits.next]);
        hits.next += 1;
    }
    Some(pairs)
}

pub(crate) fn unset_bits(count: usize) -> BooleanBufferBuilder {
    let mut bits = BooleanBufferBuilder::new(count);
    bits.append_n(count, false);
    bits
}
