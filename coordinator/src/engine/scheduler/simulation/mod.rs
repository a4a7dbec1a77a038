//! Drives the real scheduler from a seed, through a made-up cluster in which things go wrong.
//!
//! Every stage passes on exactly the rows that it reads, so a query's result has as many rows as its input only if
//! each was counted once. In some stages a repeated task divides its rows among the buckets differently.

mod client;
mod workers;

use std::collections::BTreeSet;

use fastrand::Rng;
use itertools::Itertools;
use strum::EnumCount;

use self::client::Client;
use self::workers::Worker;
use super::*;

const SEEDS: u64 = 2000;
const QUERIES: u64 = 3;
const BUCKETS: u32 = 4;
const SCAN_TASKS: u32 = 5;
const INPUT_ROWS: u64 = 1000 * (1 << SCAN_TASKS) - 1000;
/// Far longer than a real tick, to keep the seeds quick.
const BEAT: Duration = Duration::from_millis(400);
/// A run that takes longer than this is taken to be stuck.
const LONGEST_RUN: Time = Time(Duration::from_secs(600));

/// What went wrong, and what the scheduler did about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, EnumCount)]
enum Seen {
    RepeatedReport,
    LateMessage,
    LostMessage,
    PassingError,
    Corrupt,
    Unreachable,
    OutOfMemory,
    Oversized,
    Died,
    Froze,
    Slowed,
    Drained,
    Cancelled,
    CoordinatorDied,
    CopyWon,
    Recomputed,
    StartedOver,
    Resumed,
    RefusedToMix,
}

enum Pending {
    /// For the coordinator of this life.
    Event(u32, Event),
    Message(NodeId, Message),
    Done(NodeId, AttemptId),
    /// A query's client takes its next notice. Notices keep their order.
    Client(QueryId),
    Beat,
}

#[derive(Default)]
struct World {
    scheduler: Scheduler,
    life: u32,
    random: Rng,
    now: Time,
    pending: BTreeMap<(Time, u64), Pending>,
    serial: u64,
    workers: BTreeMap<NodeId, Worker>,
    nodes_seen: u32,
    clients: BTreeMap<QueryId, Client>,
    seen: BTreeSet<Seen>,
}

impl World {
    fn run(seed: u64) -> Self {
        let mut world = Self { random: Rng::with_seed(seed), ..Self::default() };
        let roles = [Role::Shuffle, Role::Shuffle, Role::Executor, Role::Executor, Role::Executor];
        roles.into_iter().for_each(|role| world.start_worker(role));
        (0..QUERIES).for_each(|query| world.start_client(QueryId(query)));
        world.after(BEAT, Pending::Beat);
        while let Some(((now, _), next)) = world.pending.pop_first() {
            assert!(now < LONGEST_RUN, "seed {seed} does not end");
            world.now = now;
            match next {
                Pending::Event(life, event) if life == world.life => world.step(event),
                Pending::Event(..) => {}
                Pending::Message(node, message) => world.obey(node, message),
                Pending::Done(executor, attempt) => world.finish(executor, attempt),
                Pending::Client(query) => world.serve(query),
                Pending::Beat => world.beat(),
            }
        }
        world
    }

    fn after(&mut self, wait: Duration, pending: Pending) {
        self.serial += 1;
        self.pending.insert((self.now.after(wait), self.serial), pending);
    }

    /// Messages overtake one another.
    fn post(&mut self, pending: Pending) {
        let longest = if self.strikes(Seen::LateMessage, 30) { 2000 } else { 20 };
        let wait = Duration::from_millis(self.random.u64(..longest));
        self.after(wait, pending);
    }

    fn tell(&mut self, event: Event) {
        self.post(Pending::Event(self.life, event));
    }

    fn strikes(&mut self, fault: Seen, one_in: u32) -> bool {
        let strikes = self.random.u32(..one_in) == 0;
        self.seen.extend(strikes.then_some(fault));
        strikes
    }

    /// Goes on until every query has ended and the workers hold nothing.
    fn beat(&mut self) {
        let is_over = self.clients.values().all(|client| client.outcome.is_some());
        if !is_over {
            self.maybe_break_something();
        }
        self.send_heartbeats();
        self.step(Event::TimePassed);
        let is_clear = |node: &Node| node.running.is_empty() && !node.draining;
        let is_clean = self.scheduler.nodes.iter().all(|(_, node)| is_clear(node))
            && self.workers.values().all(Worker::is_empty)
            && self.pending.is_empty();
        if !(is_over && is_clean) {
            self.after(BEAT, Pending::Beat);
        }
    }

    /// A worker that goes is replaced, so that queries can go on.
    fn maybe_break_something(&mut self) {
        let (&node, worker) = self.workers.iter().nth(self.random.usize(..self.workers.len())).unwrap();
        let (role, speed) = (worker.hello.role(), worker.speed);
        if self.strikes(Seen::Cancelled, 300) {
            return self.step(Event::Cancelled(QueryId(u64::from(node.0) % QUERIES)));
        } else if self.strikes(Seen::CoordinatorDied, 100) {
            return self.restart_coordinator();
        } else if speed > 0.0 && self.strikes(Seen::Slowed, 10) {
            return self.workers.get_mut(&node).unwrap().speed = 0.1;
        } else if self.strikes(Seen::Drained, 60) {
            self.tell(Event::Draining(node));
        } else if self.strikes(Seen::Froze, 100) {
            self.workers.get_mut(&node).unwrap().speed = 0.0;
        } else if self.strikes(Seen::Died, 20) {
            self.workers.remove(&node);
            self.tell(Event::Left(node));
        } else {
            return;
        }
        self.start_worker(role);
    }

    fn restart_coordinator(&mut self) {
        (self.scheduler, self.life) = (Scheduler::default(), self.life + 1);
        for worker in std::mem::take(&mut self.workers).into_values().filter(|worker| worker.speed > 0.0) {
            self.join(worker.after_losing_its_coordinator());
        }
        for query in self.clients.keys().copied().collect_vec() {
            self.submit_again(query);
        }
    }

    fn step(&mut self, event: Event) {
        for action in self.scheduler.step(self.now, event) {
            match action {
                // The loss of these must do no harm. A link that loses any other message breaks.
                Action::Send(_, Message::Cancel(_) | Message::Release(_)) if self.strikes(Seen::LostMessage, 10) => {}
                Action::Send(node, message) => self.post(Pending::Message(node, message)),
                Action::Disconnect(node) => drop(self.workers.remove(&node)),
                Action::Notify(query, notice) => {
                    self.clients.get_mut(&query).unwrap().notices.push_back(notice);
                    self.post(Pending::Client(query));
                }
            }
        }
    }
}

#[test]
fn each_input_is_counted_once_every_query_ends_and_nothing_leaks() {
    let (mut seen, mut finished) = (BTreeSet::new(), 0);
    for seed in 0..SEEDS {
        let world = World::run(seed);
        for (query, client) in &world.clients {
            let is_expected = match &client.outcome {
                Some(Ok(State::Finished)) => client.rows == INPUT_ROWS,
                Some(Ok(_)) => world.seen.contains(&Seen::Cancelled),
                Some(Err(Failure::Unrepeatable)) => client.varies || world.seen.contains(&Seen::OutOfMemory),
                // A task may be unlucky as often as it is allowed, or run out of memory after rows were sent.
                Some(Err(Failure::KeptLosing(_) | Failure::KeptLosingOutput)) => true,
                Some(Err(Failure::Task(error))) => !matches!(error, TaskError::Bug(_) | TaskError::Query(_)),
                Some(Err(_)) | None => false,
            };
            assert!(is_expected, "seed {seed}: query {query} gave {:?} after {} rows", client.outcome, client.rows);
            finished += u64::from(client.outcome == Some(Ok(State::Finished)));
        }
        assert!(world.scheduler.queries.is_empty() && world.scheduler.users.is_empty(), "seed {seed}");
        seen.extend(world.seen);
    }
    assert_eq!(seen.len(), Seen::COUNT, "only {seen:?} happened");
    assert!(finished > SEEDS * QUERIES * 9 / 10, "only {finished} queries finished");
}
