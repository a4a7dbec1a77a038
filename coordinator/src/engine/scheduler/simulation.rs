//! Drives the real scheduler from a seed, through a made-up cluster in which things go wrong.
//!
//! Every stage passes on exactly the rows that it reads, so a query's result has as many rows as its input only if
//! each was counted once. A repeated task divides its rows among the buckets differently each time.

use std::collections::BTreeSet;

use collet_planner::{Input, Task};
use collet_proto::wire::input::Source;
use fastrand::Rng;
use itertools::Itertools;

use super::tests::{stage, terms};
use super::*;

const SEEDS: u64 = 2000;
const QUERIES: u64 = 3;
const BUCKETS: u32 = 4;
const SCAN_TASKS: u32 = 5;
const INPUT_ROWS: u64 = 1000 * (1 << SCAN_TASKS) - 1000;
/// A run that takes more steps than this is taken to be going round in circles.
const MOST_STEPS: usize = 20_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    RepeatedReport,
    LateReport,
    LostWrite,
    OutOfMemory,
    Oversized,
    ExecutorDied,
    ExecutorFroze,
    ShuffleNodeDied,
    Drained,
    Cancelled,
}

/// Something that will happen, at some step or other.
enum Pending {
    Event(Event),
    Run(NodeId, wire::Task),
    Release(NodeId, Scope),
    /// A query's client takes its next notice. Notices keep their order.
    Client(QueryId),
}

#[derive(Default)]
struct Client {
    notices: std::collections::VecDeque<Notice>,
    /// The last stage that finished, how many have, and how many there are to be.
    last: Option<StageId>,
    finished: u32,
    stages: u32,
    rows: u64,
    outcome: Option<Result<State, Failure>>,
}

struct World {
    scheduler: Scheduler,
    random: Rng,
    now: Instant,
    pending: Vec<Pending>,
    workers: BTreeMap<NodeId, Role>,
    frozen: BTreeSet<NodeId>,
    nodes_seen: u32,
    /// The rows in each bucket of each attempt, by shuffle node.
    stored: BTreeMap<(NodeId, AttemptId), Vec<u64>>,
    released: Vec<(NodeId, Scope)>,
    clients: BTreeMap<QueryId, Client>,
    faults: BTreeSet<Fault>,
}

impl World {
    fn run(seed: u64) -> Self {
        let (pending, workers, frozen, stored, released, clients, faults) = Default::default();
        let (scheduler, random, now) = (Scheduler::default(), Rng::with_seed(seed), Instant::now());
        let mut world =
            Self { scheduler, random, now, pending, workers, frozen, nodes_seen: 0, stored, released, clients, faults };
        [Role::Shuffle, Role::Shuffle, Role::Executor, Role::Executor, Role::Executor]
            .into_iter()
            .for_each(|role| world.join(role));
        for query in (0..QUERIES).map(QueryId) {
            world.clients.insert(query, Client { stages: world.random.u32(1..5), ..Client::default() });
            world.step(Event::Submitted { query, sql: String::new(), at: SystemTime::UNIX_EPOCH, terms: terms() });
        }
        for _ in 0..MOST_STEPS {
            if !world.pending.is_empty() {
                world.maybe_break_something();
                let next = world.pending.swap_remove(world.random.usize(..world.pending.len()));
                world.happen(next);
            } else if !world.frozen.is_empty() {
                world.let_time_pass();
            } else {
                return world;
            }
        }
        panic!("seed {seed} does not end");
    }

    fn strikes(&mut self, fault: Fault, one_in: u32) -> bool {
        let strikes = self.random.u32(..one_in) == 0;
        self.faults.extend(strikes.then_some(fault));
        strikes
    }

    fn join(&mut self, role: Role) {
        self.nodes_seen += 1;
        let (id, slots) = (NodeId(self.nodes_seen), self.random.u32(1..3));
        self.workers.insert(id, role);
        self.step(Event::Joined(
            id,
            wire::Hello { role: role.into(), address: id.0.to_string(), slots, memory_bytes: 1 },
        ));
    }

    /// A worker that goes is replaced, so that queries can go on.
    fn maybe_break_something(&mut self) {
        let (&node, &role) = self.workers.iter().nth(self.random.usize(..self.workers.len())).unwrap();
        let is_executor = role == Role::Executor;
        if self.strikes(Fault::Cancelled, 1000) {
            return self.step(Event::Cancelled(QueryId(node.0 as u64 % QUERIES)));
        } else if self.strikes(Fault::Drained, 200) {
            self.pending.push(Pending::Event(Event::Draining(node)));
        } else if is_executor && self.strikes(Fault::ExecutorFroze, 300) {
            self.frozen.insert(node);
        } else if is_executor && self.strikes(Fault::ExecutorDied, 100)
            || !is_executor && self.strikes(Fault::ShuffleNodeDied, 600)
        {
            self.pending.push(Pending::Event(Event::Left(node)));
            self.remove(node);
        } else {
            return;
        }
        self.join(role);
    }

    fn remove(&mut self, node: NodeId) {
        self.workers.remove(&node);
        self.frozen.remove(&node);
        self.stored.retain(|&(holder, _), _| holder != node);
    }

    fn let_time_pass(&mut self) {
        self.now += Duration::from_secs(11);
        for node in self.workers.keys().copied().filter(|node| !self.frozen.contains(node)).collect_vec() {
            self.step(Event::Heartbeat(node, wire::Usage::default()));
        }
        self.step(Event::TimePassed);
    }

    fn step(&mut self, event: Event) {
        for action in self.scheduler.step(self.now, event) {
            match action {
                Action::Send(node, Message::Run(task)) => self.pending.push(Pending::Run(node, task)),
                Action::Send(node, Message::Release(release)) => {
                    self.pending.push(Pending::Release(node, release.scope.unwrap().into()))
                }
                // A cancel that always comes too late is the hardest case.
                Action::Send(_, Message::Cancel(_)) => {}
                Action::Disconnect(node) => self.remove(node),
                Action::Notify(query, notice) => {
                    self.clients.get_mut(&query).unwrap().notices.push_back(notice);
                    self.pending.push(Pending::Client(query));
                }
            }
        }
    }

    fn happen(&mut self, pending: Pending) {
        match pending {
            Pending::Event(event) => self.step(event),
            Pending::Release(node, scope) => {
                self.stored.retain(|&(holder, attempt), _| holder != node || !scope.covers(attempt));
                self.released.push((node, scope));
            }
            Pending::Run(node, _) if self.frozen.contains(&node) => {}
            Pending::Run(node, _) if !self.workers.contains_key(&node) && !self.strikes(Fault::LateReport, 2) => {}
            Pending::Run(executor, task) => {
                let (attempt, outcome) = (task.attempt.unwrap().into(), self.execute(&task));
                for _ in 0..1 + usize::from(self.strikes(Fault::RepeatedReport, 10)) {
                    self.pending.push(Pending::Event(Event::Reported { executor, attempt, outcome: outcome.clone() }));
                }
            }
            Pending::Client(query) => self.serve(query),
        }
    }

    /// The rows of an input, if all of them are still there.
    fn read(&self, input: &wire::ShuffleInput) -> Result<u64, TaskError> {
        let rows = input.producers.iter().map(|producer| {
            let buckets =
                self.stored.get(&(NodeId(producer.node.parse().unwrap()), producer.attempt.unwrap().into()))?;
            Some(buckets[input.first_bucket as usize..input.end_bucket as usize].iter().sum::<u64>())
        });
        let rows = rows.sum::<Option<u64>>().ok_or(TaskError::Shuffle("missing".into()))?;
        assert_eq!(rows, input.rows, "the manifest and the stored output disagree");
        Ok(rows)
    }

    fn execute(&mut self, task: &wire::Task) -> Result<wire::Output, TaskError> {
        let (attempt, node) = (AttemptId::from(task.attempt.unwrap()), NodeId(task.output_node.parse().unwrap()));
        let mut rows = match task.inputs.first() {
            Some(wire::Input { source: Some(Source::Shuffle(input)), rows: stripe, .. }) => {
                let (rows, wire::Stripe { index, count }) =
                    (self.read(input)?, stripe.unwrap_or(wire::Stripe { index: 0, count: 1 }));
                (rows + u64::from(count - 1 - index)) / u64::from(count)
            }
            _ => 1000 << attempt.task.index,
        };
        if self.strikes(Fault::OutOfMemory, if attempt.number == 0 { 30 } else { 4 }) {
            return Err(TaskError::OutOfMemory(String::new()));
        }
        if task.most_pairs > 0 && self.strikes(Fault::Oversized, 6) {
            let work = Some(wire::Work { pairs: task.most_pairs * self.random.u64(1..5) + 1, ..wire::Work::default() });
            return Ok(wire::Output { oversized: true, work, ..wire::Output::default() });
        }
        let is_released = self.released.iter().any(|&(holder, scope)| holder == node && scope.covers(attempt));
        if is_released || !self.workers.contains_key(&node) || self.strikes(Fault::LostWrite, 40) {
            return Err(TaskError::Shuffle("refused".into()));
        }
        let mut take = |bucket: u32| {
            let taken = if bucket + 1 == BUCKETS { rows } else { self.random.u64(..=rows) };
            rows -= taken;
            taken
        };
        let buckets = (0..BUCKETS).map(&mut take).collect_vec();
        self.stored.insert((node, attempt), buckets.clone());
        Ok(wire::Output { bytes: buckets.clone(), rows: buckets, ..wire::Output::default() })
    }

    /// Plays one query's planner and client.
    fn serve(&mut self, query: QueryId) {
        let notice = self.clients.get_mut(&query).unwrap().notices.pop_front().unwrap();
        let read = if let Notice::Rows(Piece::Stored(input)) = &notice { self.read(input) } else { Ok(0) };
        let client = self.clients.get_mut(&query).unwrap();
        let event = match (notice, read) {
            (Notice::Ended(outcome), _) => return client.outcome = Some(outcome.map(|record| record.span.state)),
            (Notice::Rows(_), Err(error)) => Event::Failed(query, Failure::Task(error)),
            (Notice::Rows(_), Ok(rows)) => {
                client.rows += rows;
                Event::Consumed(query)
            }
            (Notice::Plan { epoch, sealed, .. }, _) => {
                // A stage that ran out of memory is simply planned again.
                let finished = sealed.iter().filter(|sealed| sealed.output.is_ok());
                let unneeded = finished
                    .inspect(|_| client.finished += 1)
                    .filter_map(|sealed| client.last.replace(sealed.stage))
                    .collect();
                let exchange = if client.finished + 1 == client.stages { Exchange::Result } else { Exchange::Hash };
                let reader = |last, bucket: u32| {
                    let inputs = vec![(0, Input::Buckets(last, bucket..bucket + 1, None))];
                    Task { inputs, divisible_leaf: Some(0), ..Task::default() }
                };
                let tasks = match client.last {
                    Some(last) => (0..BUCKETS).map(|bucket| reader(last, bucket)).collect(),
                    None => vec![Task::default(); SCAN_TASKS as usize],
                };
                Event::Planned {
                    query,
                    epoch,
                    stages: vec![Stage { tasks, buckets: BUCKETS, ..stage(epoch, exchange, 0) }],
                    unneeded,
                }
            }
        };
        self.step(event);
    }
}

#[test]
fn each_input_is_counted_once_every_query_ends_and_nothing_leaks() {
    let (mut faults, mut finished) = (BTreeSet::new(), 0);
    for seed in 0..SEEDS {
        let world = World::run(seed);
        for (query, client) in &world.clients {
            let is_expected = match &client.outcome {
                Some(Ok(State::Finished)) => client.rows == INPUT_ROWS,
                Some(Ok(_)) => world.faults.contains(&Fault::Cancelled),
                Some(Err(Failure::ShuffleNodeLost(_))) => world.faults.contains(&Fault::ShuffleNodeDied),
                Some(Err(Failure::Task(TaskError::Shuffle(cause)))) if cause == "missing" => {
                    world.faults.contains(&Fault::ShuffleNodeDied)
                }
                // A task may be unlucky as often as it is allowed attempts, or run out of memory after rows were sent.
                Some(Err(
                    Failure::KeptLosing(_) | Failure::Task(TaskError::Shuffle(_) | TaskError::OutOfMemory(_)),
                )) => true,
                Some(Err(_)) | None => false,
            };
            assert!(is_expected, "seed {seed}: query {query} gave {:?} after {} rows", client.outcome, client.rows);
            finished += u64::from(client.outcome == Some(Ok(State::Finished)));
        }
        assert!(world.stored.is_empty(), "seed {seed} left {:?}", world.stored.keys());
        let is_idle = |node: &Node| node.running.is_empty() && !node.draining;
        assert!(world.scheduler.queries.is_empty() && world.scheduler.nodes.all.values().all(is_idle), "seed {seed}");
        faults.extend(world.faults);
    }
    assert_eq!(faults.len(), Fault::Cancelled as usize + 1, "only {faults:?} struck");
    assert!(finished > SEEDS * QUERIES * 3 / 4, "only {finished} queries finished");
}
