//! Starts a scan's fetches before their turn, as far as memory allows, and hands them over in order.

use std::collections::VecDeque;
use std::iter::Peekable;
use std::sync::Arc;

use futures::future::BoxFuture;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// About 130 ms of decoding, in which a stalled request can be noticed and sent again.
const REMOTE_BYTES: u64 = 32 << 20;
/// Small files are limited by round trips rather than bytes.
const REMOTE_FETCHES: usize = 64;
/// The system reads ahead too, and bytes that wait long leave the processor's cache.
const LOCAL_FETCHES: usize = 1;

/// The memory that a process gives to data which has been read but is neither in use nor cached.
#[derive(Clone, Debug)]
pub struct Budget(Arc<Semaphore>);

/// A part of a [`Budget`], until it is dropped.
pub type Claim = OwnedSemaphorePermit;

impl Budget {
    pub fn new(bytes: u64) -> Budget {
        Budget(Arc::new(Semaphore::new(((bytes >> 10) as usize).min(Semaphore::MAX_PERMITS))))
    }

    /// Nothing waits for this memory, so nothing can deadlock over it.
    pub fn claim(&self, bytes: u64) -> Option<Claim> {
        Arc::clone(&self.0).try_acquire_many_owned(bytes.div_ceil(1 << 10).try_into().ok()?).ok()
    }
}

pub struct Fetch<T> {
    pub bytes: u64,
    pub is_remote: bool,
    /// Is given the bytes that will be decoded first. What it starts must go on without being polled.
    pub start: Box<dyn FnOnce(u64) -> BoxFuture<'static, T> + Send>,
}

pub struct Ahead<T, Fetches: Iterator> {
    waiting: Peekable<Fetches>,
    started: VecDeque<(BoxFuture<'static, T>, u64, Option<Claim>)>,
    budget: Budget,
}

impl<T, Fetches: Iterator<Item = Fetch<T>>> Ahead<T, Fetches> {
    pub fn start(fetches: Fetches, budget: Budget) -> Self {
        let mut ahead = Ahead { waiting: fetches.peekable(), started: VecDeque::new(), budget };
        ahead.fill(0);
        ahead
    }

    /// `lead` is the size of what the scan has taken but not yet decoded.
    fn fill(&mut self, lead: u64) {
        let mut queued: u64 = self.started.iter().map(|(_, bytes, _)| bytes).sum();
        while let Some(next) = self.waiting.peek()
            && self.started.len() < if next.is_remote { REMOTE_FETCHES } else { LOCAL_FETCHES }
            && queued < REMOTE_BYTES
            && let Some(claim) = self.budget.claim(next.bytes)
            && let Some(fetch) = self.waiting.next()
        {
            self.started.push_back(((fetch.start)(lead + queued), fetch.bytes, Some(claim)));
            queued += fetch.bytes;
        }
    }

    /// The fetch whose turn has come needs no claim: a task's own memory covers what it is decoding.
    pub fn take(&mut self) -> Option<BoxFuture<'static, T>> {
        let unstarted = |fetch: Fetch<T>| ((fetch.start)(0), fetch.bytes, None);
        let (fetched, bytes, claim) = self.started.pop_front().or_else(|| self.waiting.next().map(unstarted))?;
        drop(claim);
        self.fill(bytes);
        Some(fetched)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

    use futures::FutureExt;

    use super::*;

    #[test]
    fn fetches_run_ahead_within_the_budget_and_come_in_order() {
        for (budget, is_remote, expected) in [(0, true, 0), (5, true, 5), (99, true, 32), (99, false, 1)] {
            let (started, budget) = (Arc::new(AtomicU64::new(0)), Budget::new(budget << 20));
            let fetch = |_| {
                let started = Arc::clone(&started);
                let start = Box::new(move |_| std::future::ready(started.fetch_add(1, Relaxed)).boxed());
                Fetch { bytes: 1 << 20, is_remote, start }
            };
            let mut ahead = Ahead::start((0..50).map(fetch), budget.clone());
            for turn in 0..50 {
                assert_eq!(started.load(Relaxed), (turn + expected).min(50));
                assert_eq!(ahead.take().and_then(FutureExt::now_or_never), Some(turn));
            }
            assert!(ahead.take().is_none() && budget.claim(expected << 20).is_some());
        }
    }
}
