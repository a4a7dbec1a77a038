//! Judges which of a stage's tasks join so many pairs of rows that they should be split.
//!
//! Bucket sizes cannot show this: a few thousand rows of one key on each side make millions of pairs. So each task
//! counts pairs before it makes them, and stops if they pass a limit. What is too many depends on the other tasks,
//! since a join that explodes everywhere is already spread evenly.

/// A task stops at this many times the usual pairs.
const TOLERANCE: u64 = 2;

#[derive(Default)]
pub struct PairCounts {
    /// Of each task that has counted so far, in ascending order.
    counts: Vec<u64>,
}

impl PairCounts {
    pub fn add(&mut self, pairs: u64) {
        self.counts.insert(self.counts.partition_point(|&count| count < pairs), pairs);
    }

    /// `ordinary` pairs are never too many.
    pub fn usual(&self, ordinary: u64) -> u64 {
        self.counts.get(self.counts.len().saturating_sub(1) / 2).map_or(0, |&median| median).max(ordinary / TOLERANCE)
    }

    pub fn limit(&self, ordinary: u64) -> u64 {
        self.usual(ordinary).saturating_mul(TOLERANCE)
    }

    /// How many tasks to make of one that has `pairs`.
    pub fn parts(&self, pairs: u64, ordinary: u64, slots: usize) -> u32 {
        let share = |tasks: usize| self.counts.iter().sum::<u64>() / tasks.max(1) as u64;
        // Even a usual task is split if slots would stand idle.
        let size = self.usual(ordinary).min(share(2 * slots).max(ordinary));
        // Each part reads the whole of its task's input again, so there are no more than it takes to even out.
        let size = size.max(share(2 * (self.counts.len() + slots))).max(1);
        if pairs <= size + size / 2 { 1 } else { pairs.div_ceil(size) as u32 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parts(counts: &[u64], slots: usize) -> Vec<u32> {
        let mut known = PairCounts::default();
        counts.iter().for_each(|&pairs| known.add(pairs));
        counts.iter().map(|&pairs| known.parts(pairs, 100, slots)).collect()
    }

    #[test]
    fn only_the_task_that_stands_out_is_split() {
        assert_eq!(parts(&[80, 90, 4000, 70, 150], 2), [1, 1, 13, 1, 1]);
    }

    #[test]
    fn an_even_explosion_is_split_only_to_fill_slots() {
        assert_eq!(parts(&[9000; 4], 2), [1; 4]);
        assert_eq!(parts(&[9000; 2], 8), [8; 2]);
    }
}
