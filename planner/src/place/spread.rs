//! How a pipeline's input is divided among tasks, and how large the pieces are.

use std::ops::Range;
use std::sync::Arc;

use collet_storage::Split;
use datafusion::logical_expr::Expr;

use crate::settings::Settings;
use crate::stage::{Cluster, Finished, Input};

/// Less input than this is not worth a second task, which costs about a millisecond.
const LITTLE_BYTES: u64 = 2 << 20;
/// About a quarter of a second of scanning, so that a repeated task loses little.
const LARGEST_TASK_BYTES: u64 = 64 << 20;
/// A task that aggregates or builds a table on this much mostly stays in the processor's cache.
const BUCKET_BYTES: u64 = 8 << 20;
const MOST_BUCKETS: u64 = 1024;

/// One task's part of a pipeline.
#[derive(Clone, Default)]
pub(crate) struct Share {
    pub splits: Vec<(u32, Arc<[Split]>, Range<usize>)>,
    pub stages: Vec<(u32, Input)>,
    pub branches: Vec<(u32, u32)>,
    /// The join whose build rows this task emits, and which part of how many.
    pub finish: Option<(u32, u32, u32)>,
    pub phase: u32,
}

impl Share {
    pub fn add_inputs(&mut self, other: &Self) {
        self.splits.extend_from_slice(&other.splits);
        self.stages.extend_from_slice(&other.stages);
    }
}

#[derive(Clone)]
pub(crate) enum Spread {
    /// One task sees every row.
    Single(Share),
    Hashed(Hashed),
    /// Nothing is known about which task sees which row.
    Split(Vec<Share>),
}

/// Tasks read the same ranges of buckets from each of some stages. The ranges are chosen last, when all are known.
#[derive(Clone)]
pub(crate) struct Hashed {
    /// For each hash key, the expressions that equal it in the pipeline's output. There may be none left.
    pub keys: Vec<Vec<Expr>>,
    pub leaves: Vec<(u32, Arc<Finished>)>,
    pub common: Share,
}

impl Hashed {
    /// Where each hash key is in `exprs`. If all are there, rows that agree on `exprs` are in one task.
    pub fn keys_among(&self, exprs: &[Expr]) -> Option<Vec<usize>> {
        self.keys.iter().map(|equal| exprs.iter().position(|expr| equal.contains(expr))).collect()
    }
}

impl Spread {
    /// Gives every task the inputs of `other` as well.
    pub fn add_inputs(&mut self, other: &Share) {
        match self {
            Self::Single(share) | Self::Hashed(Hashed { common: share, .. }) => share.add_inputs(other),
            Self::Split(shares) => shares.iter_mut().for_each(|share| share.add_inputs(other)),
        }
    }

    pub fn into_shares(self, sizing: Sizing) -> Vec<Share> {
        let Hashed { leaves, common, .. } = match self {
            Self::Single(share) => return vec![share],
            Self::Split(shares) => return shares,
            Self::Hashed(hashed) => hashed,
        };
        let buckets = leaves.iter().map(|(_, stage)| stage.output.bucket_bytes.len()).min().unwrap_or(1);
        let fineness = |stage: &Finished| stage.output.bucket_bytes.len() / buckets;
        let mut sizes = vec![0; buckets];
        for (_, stage) in &leaves {
            let coarse = stage.output.bucket_bytes.chunks(fineness(stage));
            sizes.iter_mut().zip(coarse).for_each(|(size, fine)| *size += fine.iter().sum::<u64>());
        }
        let share = |run: Range<usize>| {
            let mut share = common.clone();
            for (leaf, stage) in &leaves {
                let [first, end] = [run.start, run.end].map(|bucket| (bucket * fineness(stage)) as u32);
                share.stages.push((*leaf, Input::Buckets(stage.id, first..end)));
            }
            share
        };
        sizing.runs(&sizes, sizing.bucket_bytes()).into_iter().map(share).collect()
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Sizing {
    cluster: Cluster,
    /// Set by the user.
    task_bytes: Option<u64>,
}

impl Sizing {
    pub fn new(settings: &Settings, cluster: Cluster) -> Self {
        Self { cluster, task_bytes: Some(settings.task_bytes).filter(|&bytes| bytes > 0) }
    }

    pub fn is_little(self, bytes: u64) -> bool {
        bytes < self.task_bytes.map_or(LITTLE_BYTES, |bytes| bytes - 1)
    }

    /// A hash table takes several times the bytes of its rows.
    fn bucket_bytes(self) -> u64 {
        BUCKET_BYTES.min(self.cluster.slot_memory / 16).max(1)
    }

    /// Enough buckets to keep every slot busy even if the estimate is far too low. Small ones are merged later.
    pub fn buckets(self, estimated_bytes: f64) -> u32 {
        let wanted = (estimated_bytes as u64 / self.bucket_bytes()).max(4 * u64::from(self.cluster.slots));
        wanted.clamp(8, MOST_BUCKETS).next_power_of_two() as u32
    }

    /// How many tasks should share some work that can be divided at will.
    pub fn parts(self, bytes: u64) -> u32 {
        bytes.div_ceil(self.task_bytes.unwrap_or(LITTLE_BYTES)).clamp(1, u64::from(self.cluster.slots.max(2))) as u32
    }

    pub fn stream_runs(self, sizes: &[u64]) -> Vec<Range<usize>> {
        self.runs(sizes, LARGEST_TASK_BYTES)
    }

    /// Groups neighbours into tasks, of which there is always at least one.
    ///
    /// Each task takes a fixed share of what is left. Early ones are large, which keeps their number down, and late
    /// ones are small, so that all slots finish together.
    fn runs(self, sizes: &[u64], largest: u64) -> Vec<Range<usize>> {
        let mut left: u64 = sizes.iter().sum();
        let (mut runs, mut start, mut filled) = (Vec::new(), 0, 0);
        for (index, &size) in sizes.iter().enumerate() {
            let share = left / (2 * u64::from(self.cluster.slots.max(1)));
            let target = self.task_bytes.unwrap_or(share.max(LITTLE_BYTES / 2).min(largest));
            if filled > 0 && filled + size / 2 >= target {
                runs.push(start..index);
                (start, left, filled) = (index, left - filled, 0);
            }
            filled += size;
        }
        runs.push(start..sizes.len());
        runs
    }
}

#[cfg(test)]
mod tests {
    use expect_test::{Expect, expect};

    use super::*;

    #[track_caller]
    fn check(mebibytes: &[u64], expected: Expect) {
        let cluster = Cluster { executors: 1, slots: 2, executor_memory: 1 << 30, slot_memory: 1 << 29 };
        let sizes: Vec<_> = mebibytes.iter().map(|size| size << 20).collect();
        let runs = Sizing::new(&Settings::default(), cluster).stream_runs(&sizes);
        expected.assert_eq(&format!("{:?}", runs.into_iter().map(|run| &mebibytes[run]).collect::<Vec<_>>()));
    }

    #[test]
    fn tasks_shrink_towards_the_end() {
        check(&[4; 16], expect![]);
    }

    #[test]
    fn an_oversized_piece_stands_alone_and_empty_ones_do_not() {
        check(&[0, 0, 5, 900, 5, 5], expect![]);
    }

    #[test]
    fn no_input_is_still_one_task() {
        check(&[], expect![]);
    }
}
