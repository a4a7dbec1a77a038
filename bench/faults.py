#!/usr/bin/env python3
"""Measures how a cluster bears slow and lost nodes, little shuffle memory and many clients.

Prints each figure with its bound. Exits non-zero if a bound is missed, and at once if an answer is wrong.
"""

import argparse
import contextlib
import functools
import math
import operator
import random
import signal
import statistics
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from adbc_driver_flightsql import dbapi
from common import TPCH, Node, Rows, Session, comparable, launch, queries

PERIOD_MICROS = 20_000
HEALTHY_CORES = 0.5
SLOW_CORES = HEALTHY_CORES / 10
STRAGGLER_BOUND = 1.15
# A run that is meant to miss that bound is stopped here.
CLEAR_MISS = 1.3

SMALL_QUERY = "SELECT r_name, count(*) FROM nation JOIN region ON n_regionkey = r_regionkey GROUP BY r_name"


class Quota:
    """A cgroup that limits one process's CPU time."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def limit(self, cores: float) -> None:
        micros = round(cores * PERIOD_MICROS)
        if (self.folder / "cpu.max").exists():
            (self.folder / "cpu.max").write_text(f"{micros} {PERIOD_MICROS}")
        else:
            (self.folder / "cpu.cfs_period_us").write_text(str(PERIOD_MICROS))
            (self.folder / "cpu.cfs_quota_us").write_text(str(micros))


class Workload:
    """The TPC-H queries on one folder, and their answers from `collet serve` with no speculation."""

    def __init__(self, collet: str, folder: Path, scale: int) -> None:
        self.collet, self.folder, self.name = collet, folder.resolve(), f"SF{scale}"
        if len(list(folder.glob("[a-z]*"))) < 8:
            subprocess.run([collet, "tpch", "generate", "--scale", str(scale), "--out", folder], check=True)
        self.answers: dict[str, Rows] = {}
        with self.reference() as session:
            self.queries = queries(TPCH, session)

    @contextlib.contextmanager
    def reference(self) -> Iterator[Session]:
        with launch(self.collet, "serve", "--data", str(self.folder)) as server:
            yield Session(server, speculation="false")

    def learn(self, *texts: str) -> None:
        """Finds the right answers to `texts`, or else to all the queries. This also fills the page cache."""
        if unknown := [sql for sql in texts or self.queries.values() if sql not in self.answers]:
            with self.reference() as session:
                self.answers |= {sql: comparable(session.rows(sql)) for sql in unknown}

    def check(self, sql: str, rows: Rows) -> None:
        if comparable(rows) != self.answers[sql]:
            raise SystemExit(f"a wrong answer at {self.name} to:\n{sql}")

    def seconds(self, session: Session, sql: str) -> float:
        start = time.perf_counter()
        rows = session.rows(sql)
        seconds = time.perf_counter() - start
        self.check(sql, rows)
        return seconds

    def total_seconds(self, session: Session, give_up: float = math.inf) -> float:
        total = 0.0
        for sql in self.queries.values():
            total += self.seconds(session, sql)
            if total > give_up:
                break
        return total


class Cluster(contextlib.ExitStack):
    """A coordinator, two shuffle nodes, and one-slot executors of half a core each."""

    def __init__(self, bench: "Bench", data: Workload, shuffle_flags: list[str]) -> None:
        super().__init__()
        self.bench, self.shuffle_flags = bench, shuffle_flags
        state = self.enter_context(tempfile.TemporaryDirectory(prefix="collet-bench-"))
        self.flags = ["--data", str(data.folder), "--allow", str(bench.small.folder), "--state", state]
        self.workers: dict[str, list[Node]] = {"executor": [], "shuffle": []}
        self.quotas: dict[str, Quota] = {}

    def start_coordinator(self, listen: str = "127.0.0.1:0") -> None:
        self.coordinator = self.enter_context(launch(self.bench.collet, "coordinator", *self.flags, listen=listen))

    def add(self, role: str) -> None:
        flags = [self.bench.collet, role, "--coordinator", self.coordinator.url]
        if role == "shuffle":
            node = self.enter_context(launch(*flags, *self.shuffle_flags))
        else:
            folder = Path(tempfile.mkdtemp(prefix="collet-bench-", dir=self.bench.cgroup))
            self.callback(folder.rmdir)
            # With a cache, a run would also pay for the data that only the missing executor had.
            node = self.enter_context(launch(*flags, "--slots", "1", "--cache-size", "0"))
            (folder / "cgroup.procs").write_text(str(node.process.pid))
            self.quotas[node.address] = Quota(folder)
            self.limit(node, HEALTHY_CORES)
        self.workers[role].append(node)

    def limit(self, executor: Node, cores: float) -> None:
        self.quotas[executor.address].limit(cores)

    def replace(self, role: str, node: Node) -> None:
        """Waits for a worker that has been told to end, and for another to join in its place."""
        node.process.wait()
        self.workers[role].remove(node)
        self.add(role)
        self.wait_for_workers()

    def wait_for_workers(self) -> None:
        session, expected = self.session(), sorted((node.address,) for nodes in self.workers.values() for node in nodes)
        deadline = time.monotonic() + 30
        while (joined := sorted(session.rows("SELECT address FROM system.nodes"))) != expected:
            if time.monotonic() > deadline:
                raise SystemExit(f"the workers are {joined}, and should be {expected}")
            time.sleep(0.01)

    def session(self, **settings: str) -> Session:
        # The timeout turns a hang into an error.
        return Session(self.coordinator, timeout="5m", **settings)


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.collet, self.cgroup = args, args.collet, args.cgroup
        self.small = Workload(args.collet, args.sf1, 1)
        self.misses = 0

    @functools.cached_property
    def large(self) -> Workload:
        return Workload(self.collet, self.args.sf10, 10)

    @contextlib.contextmanager
    def cluster(self, data: Workload, executors: int = 3, shuffle_bytes: int | None = None) -> Iterator[Cluster]:
        """A cluster that has warmed up on the small data."""
        with Cluster(self, data, [] if shuffle_bytes is None else ["--memory", str(shuffle_bytes)]) as cluster:
            cluster.start_coordinator()
            for role in ["shuffle"] * 2 + ["executor"] * executors:
                cluster.add(role)
            cluster.wait_for_workers()
            warm_up = [self.collet, "tpch", "--data", str(self.small.folder), "--connect", cluster.coordinator.url]
            if (run := subprocess.run(warm_up, capture_output=True, text=True, check=False)).returncode:
                raise SystemExit(f"the warm-up failed:\n{run.stdout}{run.stderr}")
            yield cluster

    @functools.cached_property
    def healthy(self) -> tuple[float, float, int]:
        """Of a healthy run on the large data: seconds, percent of work added by copies, and most bytes shuffled."""
        self.large.learn()
        with self.cluster(self.large) as cluster:
            session = cluster.session()
            seconds = self.large.total_seconds(session)
            latest = session.latest(len(self.large.queries))
            added = session.value(f"""
                SELECT 100 * sum(CASE WHEN lost THEN cpu_ms ELSE 0 END) / sum(cpu_ms) FILTER (WHERE NOT lost)
                FROM (SELECT cpu_ms, state <> 'finished'
                             AND bool_or(cause = 'copy') OVER (PARTITION BY query_id, stage_id, task_id) AS lost
                      FROM system.tasks WHERE {latest})""")
            volume = session.value(f"""
                SELECT max(bytes) FROM (
                    SELECT sum(bytes) AS bytes FROM system.stages
                    WHERE {latest} AND exchange <> 'result' GROUP BY query_id)""")
        return seconds, added, volume

    def report(self, what: str, figure: float, relation: str, bound: float, note: str = "") -> None:
        passed = {"<=": operator.le, "<": operator.lt, ">": operator.gt, ">=": operator.ge}[relation](figure, bound)
        self.misses += not passed
        print(f"{what:62} {figure:8.4g} {relation:>2} {bound:<6.4g} {'pass' if passed else 'MISS'}  {note}", flush=True)

    def ratio(self, what: str, seconds: float, base: float, relation: str, bound: float, note: str = "") -> None:
        self.report(what, seconds / base, relation, bound, f"{seconds:.2f} s against {base:.2f} s{note}")


def stragglers(bench: Bench, data: Workload, runs: int) -> None:
    def timed(fault: str, speculation: str = "true", give_up: float = math.inf) -> float:
        # Each run has its own cluster, which has not yet learnt that an executor is slow.
        with bench.cluster(data, executors=2 if fault == "absent" else 3) as cluster:
            session, victim = cluster.session(speculation=speculation), cluster.workers["executor"][0]
            if fault == "slow":
                cluster.limit(victim, SLOW_CORES)
            elif fault == "frozen":
                victim.process.send_signal(signal.SIGSTOP)
            seconds = data.total_seconds(session, give_up)
            cluster.limit(victim, HEALTHY_CORES)
            return seconds

    data.learn()
    rounds = [[timed(fault) for fault in ["absent", "slow", "frozen"]] for _ in range(runs)]
    absent, *times = map(statistics.median, zip(*rounds))
    for fault, seconds in zip(["slow", "frozen"], times):
        what = f"{data.name}, an executor {fault}, over it absent"
        bench.ratio(what, seconds, absent, "<=", STRAGGLER_BOUND)
        seconds = timed(fault, "false", give_up=CLEAR_MISS * absent)
        note = ", or more" if seconds > CLEAR_MISS * absent else ""
        bench.ratio(f"{what}, speculation off", seconds, absent, ">", STRAGGLER_BOUND, note)


def overhead(bench: Bench) -> None:
    bench.report("SF10, healthy, percent of CPU time added by speculation", bench.healthy[1], "<", 3)


def struck(delay: float, strike: Callable[[], None], run: Callable[[], float]) -> float | None:
    """The result of `run`, with `strike` called `delay` seconds into it, or None if it ended before then."""
    fired = threading.Event()

    def fire() -> None:
        fired.set()
        strike()

    timer = threading.Timer(delay, fire)
    timer.start()
    try:
        seconds, was_in_time = run(), fired.is_set()
    finally:
        timer.cancel()
        timer.join()
    return seconds if was_in_time else None


def kills(bench: Bench) -> None:
    data, sql = bench.large, bench.large.queries["q09"]
    data.learn(sql)
    with bench.cluster(data) as cluster:

        def kill_halfway(role: str, replicas: str = "1") -> tuple[float, float, int]:
            """The median times with the kill and without, and how many tasks were recomputed in all."""
            session, rounds = cluster.session(shuffle_replicas=replicas), list[tuple[float, float, int]]()
            while len(rounds) < 3:
                # The worker that has just joined is cold, which would flatter the ratio.
                healthy, victim = min(data.seconds(session, sql) for _ in range(2)), cluster.workers[role][0]
                if seconds := struck(healthy / 2, victim.process.kill, lambda: data.seconds(session, sql)):
                    again = f"SELECT count(*) FROM system.tasks WHERE {session.latest()} AND cause = 'recompute'"
                    rounds.append((seconds, healthy, session.value(again)))
                victim.process.kill()
                cluster.replace(role, victim)
            killed, whole, recomputed = zip(*rounds)
            return statistics.median(killed), statistics.median(whole), sum(recomputed)

        for role, name, bound in [("executor", "an executor", 1.4), ("shuffle", "a shuffle node", 2)]:
            seconds, healthy, recomputed = kill_halfway(role)
            what = f"SF10 Q9, {name} killed halfway, over healthy"
            bench.ratio(what, seconds, healthy, "<=", bound, f", {recomputed} tasks recomputed in 3 runs")
        seconds, healthy, recomputed = kill_halfway("shuffle", replicas="2")
        what = "SF10 Q9, the same with two replicas, tasks recomputed"
        bench.report(what, recomputed, "<=", 0, f"{seconds:.2f} s against {healthy:.2f} s")


def restart(bench: Bench) -> None:
    data, sql = bench.large, bench.large.queries["q09"]
    data.learn(sql)

    def read(session: Session, ticket: bytes) -> Rows:
        with session.connection.cursor() as cursor:
            cursor.adbc_read_partition(ticket)
            return list(cursor.fetchall())

    with bench.cluster(data) as cluster, ThreadPoolExecutor() as pool:
        session, observer = cluster.session(), cluster.session()
        healthy = min(data.seconds(session, sql) for _ in range(2))
        with session.connection.cursor() as cursor:
            [ticket], _ = cursor.adbc_execute_partitions(sql)
        interrupted = pool.submit(read, session, ticket)
        time.sleep(healthy / 2)
        query = observer.latest()
        committed = f"""
            SELECT stage_id, count(*), sum(t.input_rows), max(t.elapsed_ms)
            FROM system.stages s JOIN system.tasks t USING (query_id, stage_id)
            WHERE s.{query} AND s.state = 'finished' GROUP BY stage_id"""
        before = set(observer.rows(committed))
        cluster.coordinator.process.kill()
        cluster.coordinator.process.wait()
        if not interrupted.exception():
            raise SystemExit("Q9 ended before the coordinator could be killed")
        if not before:
            raise SystemExit("no stage of Q9 had committed when the coordinator was killed")

        start = time.perf_counter()
        cluster.start_coordinator(listen=cluster.coordinator.address)
        data.check(sql, read(session := cluster.session(), ticket))
        seconds = time.perf_counter() - start
        resumed = session.value(f"SELECT max(resumed_stages) FROM system.queries WHERE {query}") or 0
        again = max(len(before - set(session.rows(committed))), len(before) - resumed)
        note = f"{len(before)} had committed; done {seconds:.2f} s after the kill, of {healthy:.2f} s in all"
        bench.report("SF10 Q9, the coordinator restarted, committed stages run again", again, "<=", 0, note)


def run_with_random_fault(cluster: Cluster, generator: random.Random, delay: float, run: Callable[[], float]) -> bool:
    """Says whether the fault struck before `run` ended. Afterwards the cluster is whole again."""
    role = generator.choice(["executor", "shuffle"])
    victim = generator.choice(cluster.workers[role])
    fault = generator.choice(["kill", "kill", "drain", "pause"] + ["slow"] * (role == "executor"))
    pause = generator.uniform(0.05, 0.5)

    def freeze() -> None:
        victim.process.send_signal(signal.SIGSTOP)
        time.sleep(pause)
        victim.process.send_signal(signal.SIGCONT)

    strikes = {"kill": victim.process.kill, "drain": victim.process.terminate, "pause": freeze}
    try:
        return struck(delay, strikes.get(fault, lambda: cluster.limit(victim, SLOW_CORES)), run) is not None
    finally:
        if fault == "slow":
            cluster.limit(victim, HEALTHY_CORES)
        elif fault != "pause":
            victim.process.kill()
            cluster.replace(role, victim)


def random_faults(bench: Bench) -> None:
    data, generator, right, failed = bench.small, random.Random(1), 0, 0
    data.learn()
    with bench.cluster(data) as cluster:
        sessions = [cluster.session(shuffle_replicas=replicas) for replicas in "12"]
        healthy = {sql: data.seconds(sessions[0], sql) for sql in data.queries.values()}
        while right + failed < bench.args.fault_runs:
            name, sql = generator.choice(list(data.queries.items()))
            run = functools.partial(data.seconds, generator.choice(sessions), sql)
            try:
                right += run_with_random_fault(cluster, generator, generator.uniform(0, 0.8) * healthy[sql], run)
            except (dbapi.Error, OSError) as error:
                print(f"{name} failed: {error}", flush=True)
                failed += 1
    bench.report("SF1, right answers under a random worker fault", right, ">=", bench.args.fault_runs)


def pressure(bench: Bench) -> None:
    healthy, _, volume = bench.healthy
    # The two nodes share the tenth.
    budget = volume // 20
    with bench.cluster(bench.large, shuffle_bytes=budget) as cluster:
        session = cluster.session()
        seconds = bench.large.total_seconds(session)
        latest = session.latest(len(bench.large.queries))
        spilled = session.value(f"SELECT sum(spill_bytes) FROM system.stages WHERE {latest}")
        peak = max(node.mebibytes("VmHWM") for node in cluster.workers["shuffle"])
    what = "SF10, shuffle memory a tenth of the largest query's"
    bench.ratio(f"{what}, time", seconds, healthy, "<=", 1.5, f", {spilled / 2**20:.0f} MiB spilled")
    note = f"a node's budget is {budget / 2**20:.0f} MiB"
    bench.report(f"{what}, peak MiB", peak, "<=", 1.25 * budget / 2**20 + 64, note)


def latency(bench: Bench) -> None:
    data, large = bench.large, [bench.large.queries[name] for name in ["q01", "q09", "q18", "q21"]]
    data.learn(SMALL_QUERY, *large)
    with bench.cluster(data) as cluster, ThreadPoolExecutor() as pool:
        busy, session, times = cluster.session(), cluster.session(), []
        running = pool.submit(lambda: [data.seconds(busy, sql) for sql in large])
        while not running.done():
            times.append(1000 * data.seconds(session, SMALL_QUERY))
            time.sleep(0.1)
        running.result()
    note = f"median {statistics.median(times):.0f} of {len(times)}"
    bench.report("SF10, slowest small query beside a large one, ms", max(times), "<=", 250, note)


def clients(bench: Bench) -> None:
    data, count = bench.small, 64
    data.learn()
    with bench.cluster(data) as cluster, ThreadPoolExecutor(count) as pool:
        together = threading.Barrier(count, timeout=60)

        def client(seed: int) -> float:
            session = cluster.session()
            together.wait()
            return sum(data.seconds(session, sql) for sql in random.Random(seed).sample(list(data.queries.values()), 2))

        times = list(pool.map(client, range(count)))
    bench.report("SF1, concurrent clients with right answers", len(times), ">=", count, f"{max(times):.1f} s in all")


def leaks(bench: Bench) -> None:
    data, total = bench.small, bench.args.leak_queries
    data.learn(SMALL_QUERY)
    with bench.cluster(data) as cluster, ThreadPoolExecutor() as pool:
        # With tiny tasks, a small query has several stages and uses the shuffle nodes.
        sessions = [cluster.session(task_bytes=size) for size in ["0", "0", "0", "100"]]
        nodes = [cluster.coordinator, *cluster.workers["shuffle"], *cluster.workers["executor"]]

        def resident_after(count: int) -> list[float]:
            each = range(count // len(sessions))
            list(pool.map(lambda session: [data.seconds(session, SMALL_QUERY) for _ in each], sessions))
            return [node.mebibytes("VmRSS") for node in nodes]

        # By then the coordinator's history is full.
        early = resident_after(total // 5)
        late = resident_after(total - total // 5)
    note = ", ".join(f"{before:.0f} to {after:.0f}" for before, after in zip(early, late)) + " MiB"
    growth = max(after / before for before, after in zip(early, late))
    bench.report(f"A process's memory after {total} queries, over after {total // 5}", growth, "<=", 1.1, note)


MEASUREMENTS: dict[str, Callable[[Bench], None]] = {
    "stragglers-sf1": lambda bench: stragglers(bench, bench.small, runs=3),
    "stragglers-sf10": lambda bench: stragglers(bench, bench.large, runs=1),
    "overhead": overhead,
    "kills": kills,
    "restart": restart,
    "random-faults": random_faults,
    "pressure": pressure,
    "latency": latency,
    "clients": clients,
    "leaks": leaks,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurements", nargs="*", help=f"all, or some of: {' '.join(MEASUREMENTS)}")
    parser.add_argument("--collet", default="target/release/collet")
    parser.add_argument("--sf1", type=Path, default="data/tpch-sf1", help="generated if absent")
    parser.add_argument("--sf10", type=Path, default="data/tpch-sf10", help="generated if absent")
    version_1 = Path("/sys/fs/cgroup/cpu")
    default = version_1 if version_1.exists() else version_1.parent
    parser.add_argument("--cgroup", type=Path, default=default, help="where to make the executors' cgroups")
    parser.add_argument("--fault-runs", type=int, default=200)
    parser.add_argument("--leak-queries", type=int, default=10_000)
    args = parser.parse_args()
    if unknown := set(args.measurements) - set(MEASUREMENTS):
        parser.error(f"there is no measurement {min(unknown)}; choose from {' '.join(MEASUREMENTS)}")
    try:
        Path(tempfile.mkdtemp(prefix="collet-bench-", dir=args.cgroup)).rmdir()
    except OSError as error:
        parser.error(f"cannot make a cgroup in {args.cgroup}: {error.strerror}. Run as root, or set --cgroup")

    # Leaving by an exception ends the servers and removes their cgroups.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    bench = Bench(args)
    for name in args.measurements or MEASUREMENTS:
        MEASUREMENTS[name](bench)
    raise SystemExit(bench.misses > 0)


if __name__ == "__main__":
    main()
