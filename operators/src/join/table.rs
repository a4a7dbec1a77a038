//! A join's build side, arranged by key. It never changes, so any number of tasks can probe it at once.

use arrow::array::{ArrayRef, RecordBatch};
use datafusion::common::{NullEquality, Result};

use super::directory::{Directory, NO_GROUP};

pub(crate) struct JoinTable {
    pub(super) rows: RecordBatch,
    directory: Directory,
    /// Row numbers, group after group.
    members: Vec<u32>,
    layout: Layout,
}

/// Which members a group has.
enum Layout {
    One,
    /// Where each group starts, and where the last ends.
    Runs(Vec<u32>),
    /// Group `n` is the first `n + 1` members, which are sorted.
    Prefixes,
}

/// The probe rows of one batch that have a group, and how far their pairs have been handed out.
pub(super) struct Hits {
    pub probe_rows: Vec<u32>,
    pub groups: Vec<u32>,
    pub next: usize,
    /// How many members of the next hit's group have been handed out.
    pub taken: usize,
}

/// Rows with equal keys, side by side.
#[derive(Clone, Default)]
pub(super) struct Pairs {
    pub build: Vec<u32>,
    pub probe: Vec<u32>,
}

impl JoinTable {
    pub(super) fn new(rows: RecordBatch, keys: &[ArrayRef], nulls: NullEquality) -> Result<Self> {
        let (directory, groups, count) = Directory::new(keys, rows.num_rows(), nulls)?;
        let grouped =
            || (0_u32..).zip(&groups).filter(|&(_, &group)| group != NO_GROUP).map(|(row, &g)| (row, g as usize));
        let mut members = vec![0; grouped().count()];
        if members.len() == count {
            grouped().for_each(|(row, group)| members[group] = row);
            return Ok(Self { rows, directory, members, layout: Layout::One });
        }
        // Entry `group + 1` is the group's cursor, and so ends up as the start of the next group.
        let mut starts = vec![0_u32; count + 1];
        grouped().for_each(|(_, group)| starts[group + 1] += 1);
        starts.iter_mut().fold(0, |start, size| start + std::mem::replace(size, start));
        for (row, group) in grouped() {
            members[starts[group + 1] as usize] = row;
            starts[group + 1] += 1;
        }
        Ok(Self { rows, directory, members, layout: Layout::Runs(starts) })
    }

    /// For a join on an inequality: a probe row meets the rows whose key is no later in this order than its own.
    pub(super) fn sorted(rows: RecordBatch, key: &ArrayRef, descending: bool) -> Result<Self> {
        let (directory, members) = Directory::sorted(key, descending)?;
        Ok(Self { rows, directory, members, layout: Layout::Prefixes })
    }

    /// The memory taken besides the rows.
    pub(super) fn index_bytes(&self) -> usize {
        let starts = if let Layout::Runs(starts) = &self.layout { starts.len() } else { 0 };
        self.directory.bytes() + size_of::<u32>() * (self.members.len() + starts)
    }

    pub(super) fn probe(&self, keys: &[ArrayRef], rows: usize) -> Result<Hits> {
        let mut groups = self.directory.find(keys, rows)?;
        let mut probe_rows = vec![0; rows];
        let mut count = 0;
        // Writes every row and advances only past a hit, which needs no branch.
        for row in 0..rows {
            let group = groups[row];
            (groups[count], probe_rows[count]) = (group, row as u32);
            count += usize::from(group != NO_GROUP);
        }
        groups.truncate(count);
        probe_rows.truncate(count);
        Ok(Hits { probe_rows, groups, next: 0, taken: 0 })
    }

    pub(super) fn members(&self, group: u32) -> &[u32] {
        let group = group as usize;
        match &self.layout {
            Layout::Runs(starts) => &self.members[starts[group] as usize..starts[group + 1] as usize],
            Layout::One => &self.members[group..=group],
            Layout::Prefixes => &self.members[..=group],
        }
    }

    pub(super) fn count_pairs(&self, hits: &Hits) -> u64 {
        match self.layout {
            Layout::One => hits.groups.len() as u64,
            _ => hits.groups.iter().map(|&group| self.members(group).len() as u64).sum(),
        }
    }

    /// The next pairs. Only repeated build keys can make more pairs than probe rows, and `limit` bounds those.
    pub(super) fn pairs(&self, hits: &mut Hits, limit: usize) -> Option<Pairs> {
        if hits.next == hits.groups.len() {
            return None;
        }
        if matches!(self.layout, Layout::One) {
            hits.next = hits.groups.len();
            let build = hits.groups.iter().map(|&group| self.members[group as usize]).collect();
            return Some(Pairs { build, probe: std::mem::take(&mut hits.probe_rows) });
        }
        let mut pairs = Pairs { build: Vec::with_capacity(limit), probe: Vec::with_capacity(limit) };
        while hits.next < hits.groups.len() && pairs.build.len() < limit {
            let rest = &self.members(hits.groups[hits.next])[hits.taken..];
            let taken = rest.len().min(limit - pairs.build.len());
            for &row in &rest[..taken] {
                pairs.build.push(row);
                pairs.probe.push(hits.probe_rows[hits.next]);
            }
            (hits.next, hits.taken) =
                if taken == rest.len() { (hits.next + 1, 0) } else { (hits.next, hits.taken + taken) };
        }
        Some(pairs)
    }
}
