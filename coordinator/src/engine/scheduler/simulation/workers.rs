//! The simulation's executors and shuffle nodes.

use std::hash::{DefaultHasher, Hash, Hasher};

use collet_proto::NodeFault;
use collet_proto::wire::input::Source;

use super::super::tests::{producers, report};
use super::*;

#[derive(Default)]
pub struct Worker {
    pub hello: wire::Hello,
    /// 0 if it is frozen.
    pub speed: f64,
    process_nanos: u64,
    running: BTreeMap<AttemptId, wire::Task>,
    /// The rows in each bucket of each attempt.
    stored: BTreeMap<AttemptId, Vec<u64>>,
    refused: Vec<Scope>,
}

impl Worker {
    pub fn is_empty(&self) -> bool {
        self.running.is_empty() && self.stored.is_empty()
    }

    pub fn after_losing_its_coordinator(self) -> Self {
        Self { running: BTreeMap::new(), ..self }
    }
}

fn fault(node: &str, fault: NodeFault) -> TaskError {
    TaskError::Shuffle { node: node.to_owned(), fault, message: format!("{fault:?}") }
}

impl World {
    pub(super) fn start_worker(&mut self, role: Role) {
        let (address, slots) = (format!("n{}", self.nodes_seen), self.random.u32(1..3));
        let hello = wire::Hello { role: role.into(), address, slots, memory_bytes: 1 };
        self.join(Worker { hello, speed: 1.0, ..Worker::default() });
    }

    pub(super) fn join(&mut self, worker: Worker) {
        self.nodes_seen += 1;
        let (id, hello) = (NodeId(self.nodes_seen), worker.hello.clone());
        self.workers.insert(id, worker);
        self.step(Event::Joined(id, hello));
    }

    pub(super) fn send_heartbeats(&mut self) {
        let mut events = Vec::new();
        for (&id, worker) in self.workers.iter_mut().filter(|(_, worker)| worker.speed > 0.0) {
            let busy = worker.running.len().min(worker.hello.slots as usize) as f64;
            worker.process_nanos += (BEAT.as_nanos() as f64 * busy * worker.speed) as u64;
            let queries = worker.stored.keys().map(|attempt| attempt.task.query.0).dedup().collect();
            events.push(Event::Heartbeat(id, wire::Usage { queries, ..wire::Usage::default() }));
            events.push(Event::Progress(id, wire::Progress { process_nanos: worker.process_nanos, running: vec![] }));
        }
        events.into_iter().for_each(|event| self.step(event));
    }

    pub(super) fn obey(&mut self, node: NodeId, message: Message) {
        let Some(worker) = self.workers.get_mut(&node).filter(|worker| worker.speed > 0.0) else { return };
        if let Message::Run(task) = message {
            let (attempt, time) = (task.attempt.unwrap().into(), 0.3 * self.random.f64() / worker.speed);
            worker.running.insert(attempt, task);
            self.after(Duration::from_secs_f64(time), Pending::Done(node, attempt));
        } else if let Message::Cancel(attempt) = message {
            if worker.running.remove(&attempt.into()).is_some() {
                self.tell(Event::Reported(node, report(attempt.into(), Err(TaskError::Cancelled))));
            }
        } else if let Message::Release(release) = message {
            let scope = Scope::from(release.scope.unwrap());
            worker.stored.retain(|&attempt, _| !scope.covers(attempt));
            worker.refused.extend((!matches!(scope, Scope::Stage(..))).then_some(scope));
        }
    }

    pub(super) fn finish(&mut self, executor: NodeId, attempt: AttemptId) {
        let worker = self.workers.get_mut(&executor).filter(|worker| worker.speed > 0.0);
        let Some(task) = worker.and_then(|worker| worker.running.remove(&attempt)) else { return };
        let report = report(attempt, self.execute(attempt, &task));
        for _ in 0..1 + usize::from(self.strikes(Seen::RepeatedReport, 10)) {
            self.tell(Event::Reported(executor, report.clone()));
        }
    }

    fn reach(&mut self, address: &str) -> Result<&mut Worker, TaskError> {
        let is_cut_off = self.strikes(Seen::Unreachable, 1000);
        let node = self.workers.values_mut().find(|node| node.hello.address == address && node.speed > 0.0);
        node.filter(|_| !is_cut_off).ok_or_else(|| fault(address, NodeFault::Unreachable))
    }

    /// The rows of an input, if all of them are still there.
    pub(super) fn read(&mut self, input: &wire::ShuffleInput) -> Result<u64, TaskError> {
        let mut rows = 0;
        for producer in producers(input) {
            let first = producer.nodes.first().expect("a task was started while its input was lost");
            if self.strikes(Seen::Corrupt, 1000) {
                return Err(fault(first, NodeFault::Corrupt));
            }
            let from = |node: &String| {
                let stored = self.reach(node)?.stored.get(&producer.attempt.unwrap().into());
                let buckets = stored.ok_or_else(|| fault(node, NodeFault::Missing(StageId(input.stage))))?;
                Ok::<_, TaskError>(buckets[input.first_bucket as usize..input.end_bucket as usize].iter().sum::<u64>())
            };
            rows += producer.nodes.iter().map(from).find_or_last(Result::is_ok).unwrap()?;
        }
        assert_eq!(rows, input.rows, "the manifest and the stored output disagree");
        Ok(rows)
    }

    /// A program is two flags: whether repeats differ, and whether some rows are left to a finishing task.
    fn execute(&mut self, attempt: AttemptId, task: &wire::Task) -> Result<wire::Output, TaskError> {
        let mut rows = match (task.inputs.first(), &task.finish) {
            (_, Some(finish)) => self.read(finish.matches.as_ref().unwrap())?,
            (Some(wire::Input { source: Some(Source::Shuffle(input)), rows: stripe, .. }), _) => {
                let wire::Stripe { index, count } = stripe.unwrap_or(wire::Stripe { index: 0, count: 1 });
                (self.read(input)? + u64::from(count - 1 - index)) / u64::from(count)
            }
            _ => 1000 << attempt.task.index,
        };
        if self.strikes(Seen::OutOfMemory, if attempt.number == 0 { 40 } else { 15 }) {
            return Err(TaskError::OutOfMemory(String::new()));
        } else if self.strikes(Seen::PassingError, 40) {
            return Err(TaskError::Passing(String::new()));
        } else if task.most_pairs > 0 && self.strikes(Seen::Oversized, 6) {
            let work = Some(wire::Work { pairs: task.most_pairs * self.random.u64(1..5) + 1, ..wire::Work::default() });
            return Ok(wire::Output { oversized: true, work, ..wire::Output::default() });
        }
        let mut division = Rng::with_seed(if task.program[0] == 1 { self.random.u64(..) } else { rows });
        let left = if task.program[1] == 1 && task.finish.is_none() { division.u64(..=rows) } else { 0 };
        rows -= left;
        let take = |bucket: u32| {
            let taken = if bucket + 1 == BUCKETS { rows } else { division.u64(..=rows) };
            rows -= taken;
            taken
        };
        let buckets = (0..BUCKETS).map(take).chain([left]).collect_vec();
        let (nodes, mut errors): (Vec<_>, Vec<_>) =
            task.output_nodes.iter().map(|node| self.write(node, attempt, &buckets)).partition_result();
        if nodes.is_empty() {
            return Err(errors.remove(0));
        }
        let mut digest = DefaultHasher::new();
        buckets.hash(&mut digest);
        let digest = Some(digest.finish());
        Ok(wire::Output { bytes: buckets.clone(), rows: buckets, nodes, digest, ..wire::Output::default() })
    }

    fn write(&mut self, address: &str, attempt: AttemptId, buckets: &[u64]) -> Result<String, TaskError> {
        let node = self.reach(address)?;
        if node.refused.iter().any(|scope| scope.covers(attempt)) {
            return Err(TaskError::Passing("released".into()));
        }
        assert!(node.stored.insert(attempt, buckets.to_vec()).is_none(), "two attempts were both {attempt}");
        Ok(address.to_owned())
    }
}
