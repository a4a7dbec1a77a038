//! Decides how long a request may stay silent before a second copy of it is sent.

use std::collections::VecDeque;
use std::time::Duration;

const WINDOW: usize = 256;
/// Until this many requests have been answered, their latencies say little.
const FEWEST_SAMPLES: usize = 4;
/// Few requests to S3 lack a first byte for this long.
const FIRST_PATIENCE: Duration = Duration::from_millis(250);
/// A busy machine holds up a request to a fast store for about this long, and a copy would only add to its load.
const LEAST_PATIENCE: Duration = Duration::from_millis(50);

/// The latest times to the first byte, for one kind of request to one host.
#[derive(Debug, Default)]
pub struct Latencies(VecDeque<Duration>);

impl Latencies {
    pub fn record(&mut self, latency: Duration) {
        if self.0.len() == WINDOW {
            self.0.pop_front();
        }
        self.0.push_back(latency);
    }

    /// Above nineteen in twenty of the latencies, so that however slow a store becomes, few requests are sent twice.
    pub fn patience(&self) -> Duration {
        if self.0.len() < FEWEST_SAMPLES {
            return FIRST_PATIENCE;
        }
        let mut sorted = Vec::from(self.0.clone());
        sorted.sort_unstable();
        let (median, slow) = (sorted[sorted.len() / 2], sorted[sorted.len() * 19 / 20]);
        (median * 2).max(slow * 5 / 4).max(LEAST_PATIENCE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patience_follows_the_store_and_ignores_rare_stalls() {
        let mut latencies = Latencies::default();
        assert_eq!(latencies.patience(), FIRST_PATIENCE);
        for (usual, expected) in [(30, 60), (400, 800), (1, 50)] {
            for request in 0..WINDOW {
                latencies.record(Duration::from_millis(if request % 25 == 0 { 2000 } else { usual }));
            }
            assert_eq!(latencies.patience(), Duration::from_millis(expected));
        }
    }
}
