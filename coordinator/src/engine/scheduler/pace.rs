//! Measures how fast an executor works, in a way that does not depend on the size of its tasks.
//!
//! An executor is slow either because its tasks get little CPU time, as when it is throttled, frozen or waiting for a
//! bad disk, or because they get less done in that time than the same stage's tasks do elsewhere. Its speed is the
//! product of the two, and 1 is a whole core for each busy slot.

use std::time::Duration;

use super::Time;

/// The time over which old evidence fades. A frozen executor looks slow after about this long.
const MEMORY: Duration = Duration::from_millis(150);
/// Three reports of progress. Before that, silence proves nothing.
const LEAST_EVIDENCE: Duration = Duration::from_millis(120);
/// Stands for the round trip of each task, so that a run of tiny tasks does not look like starvation.
const ROUND_TRIP: Duration = Duration::from_millis(1);
/// One task moves the cost of a byte by this share, and counts as at most this many times the usual. So one skewed
/// task changes little, and it takes several in a row to make an executor look slow.
const GAIN: f64 = 0.1;
const MOST_EXCESS: f64 = 8.0;
/// A shorter task is mostly fixed costs.
const LEAST_SAMPLE: Duration = Duration::from_millis(5);

#[derive(Clone, Debug, Default)]
pub struct Pace {
    /// Fading sums, in seconds: the CPU time that it got, and the time for which its slots had tasks.
    cpu: f64,
    busy: f64,
    observed: Duration,
    updated: Time,
    process_nanos: Option<u64>,
    /// The logarithm of its CPU time for a byte, over other executors'.
    excess_cost: f64,
}

impl Pace {
    /// Counts the time since the last call, during which `slots` had tasks.
    pub fn advance(&mut self, now: Time, slots: usize) {
        let passed = now.since(std::mem::replace(&mut self.updated, now));
        if slots > 0 && !passed.is_zero() {
            let kept = (-passed.div_duration_f64(MEMORY)).exp();
            self.busy = self.busy * kept + slots as f64 * MEMORY.as_secs_f64() * (1.0 - kept);
            self.cpu *= kept;
            self.observed += passed;
        }
    }

    pub fn read_clock(&mut self, process_nanos: u64) {
        // The first reading includes the start of the process, so the executor is given the benefit of the doubt.
        let earlier = self.process_nanos.unwrap_or(0);
        self.process_nanos = Some(process_nanos.max(earlier));
        self.credit(Duration::from_nanos(process_nanos.saturating_sub(earlier)));
    }

    pub fn count_task(&mut self) {
        self.credit(ROUND_TRIP);
    }

    /// CPU time that was spent while idle cannot be saved up.
    fn credit(&mut self, cpu: Duration) {
        self.cpu = self.busy.min(self.cpu + cpu.as_secs_f64());
    }

    /// Compares what an attempt spent on `bytes` of input with its stage's `usual`, and adds it to that.
    pub fn count_cost(&mut self, usual: &mut Cost, cpu: Duration, bytes: f64) {
        if cpu < LEAST_SAMPLE || bytes < 1.0 {
            return;
        }
        let cost = (cpu.as_secs_f64() / bytes).ln();
        if usual.samples > 0 {
            let excess = (cost - usual.sum / f64::from(usual.samples)).clamp(-MOST_EXCESS.ln(), MOST_EXCESS.ln());
            self.excess_cost += GAIN * (excess - self.excess_cost);
        }
        (usual.sum, usual.samples) = (usual.sum + cost, usual.samples + 1);
    }

    /// An executor that has hardly worked yet is taken to be fast.
    pub fn speed(&self) -> f64 {
        if self.observed < LEAST_EVIDENCE { 1.0 } else { self.cpu / self.busy * (-self.excess_cost.max(0.0)).exp() }
    }
}

/// The CPU time that one stage's tasks take for a byte of input, as a sum of logarithms.
#[derive(Default)]
pub struct Cost {
    sum: f64,
    samples: u32,
}
