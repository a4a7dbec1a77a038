//! Judges which of a stage's tasks join so many pairs of rows that they should be split.
//!
//! Bucket sizes cannot show this: a few thousand rows of one key on each side make millions of pairs. So each task
//! counts pairs before it makes them, and stops if they pass a limit. What is too many depends on the other tasks,
//! since a join that explodes everywhere is already spread evenly.

/// A task is left alone up to this many times the usual pairs.
const TOLERANCE: u64 = 2;
/// Each part reads the whole of its task's input again.
const MOST_PARTS: u64 = 1024;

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

    /// How many tasks to make of one that has `pairs`. Even a usual one is split if slots would stand idle.
    pub fn parts(&self, pairs: u64, ordinary: u64, slots: usize) -> u32 {
        let for_each_slot = self.counts.iter().sum::<u64>() / slots.max(1) as u64;
        let size = self.usual(ordinary).min((for_each_slot / TOLERANCE).max(ordinary)).max(1);
        if pairs <= TOLERANCE * size { 1 } else { pairs.div_ceil(size).min(MOST_PARTS) as u32 }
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
        assert_eq!(parts(&[80, 90, 4000, 70, 150], 2), [1, 1, 45, 1, 1]);
    }

    #[test]
    fn an_even_explosion_is_split_only_to_fill_slots() {
        assert_eq!(parts(&[9000; 4], 2), [1; 4]);
        assert_eq!(parts(&[9000; 2], 8), [8; 2]);
    }
}
