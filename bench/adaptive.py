#!/usr/bin/env python3
"""Measures what Collet's adaptive rules gain. docs/performance.md gives the commands and the results."""

import argparse
import collections
import contextlib
import random
import re
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from adbc_driver_flightsql import dbapi

HERE = Path(__file__).parent
TPCH = HERE.parent / "tpch/queries/tpch"

Rows = list[tuple[Any, ...]]


@dataclass
class Server:
    url: str
    executors: list[int]


class Session:
    def __init__(self, server: Server, **settings: str) -> None:
        self.connection = dbapi.connect(server.url, autocommit=True)
        for name, value in settings.items():
            self.rows(f"SET collet.{name} = '{value}'")

    def rows(self, sql: str) -> Rows:
        with self.connection.cursor() as cursor:
            cursor.execute(sql)
            return list(cursor.fetchall())

    def seconds(self, sql: str) -> float:
        start = time.perf_counter()
        self.rows(sql)
        return time.perf_counter() - start

    def last_query(self) -> str:
        """A condition on the system tables that selects the query which finished last."""
        [(query,)] = self.rows("SELECT query_id FROM system.queries WHERE state = 'finished' ORDER BY started_at DESC LIMIT 1")
        return f"query_id = '{query}'"

    def rules_fired(self) -> set[str]:
        plans = self.rows(f"SELECT plan FROM system.stages WHERE {self.last_query()}")
        return {rule for (plan,) in plans for rule in re.findall(r"\* (\w+):", plan)}


@contextlib.contextmanager
def start(args: argparse.Namespace, executor_flags: list[str] | None = None) -> Iterator[Server]:
    """`collet serve`, or with `executor_flags`, a coordinator, a shuffle node and two one-slot executors."""
    with contextlib.ExitStack() as stack:

        def role(*flags: str) -> tuple[int, str]:
            command = [args.collet, *flags, "--listen", "127.0.0.1:0"]
            process = stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
            stack.callback(process.terminate)
            assert process.stderr
            for line in process.stderr:
                if found := re.search(r"listening on (\S+:\d+)", line):
                    return process.pid, f"grpc://{found[1]}"
            raise SystemExit(f"{command} did not start")

        _, url = role("serve" if executor_flags is None else "coordinator", "--data", str(args.data))
        executors = []
        if executor_flags is not None:
            role("shuffle", "--coordinator", url)
            executors = [role("executor", "--coordinator", url, "--slots", "1", *executor_flags)[0] for _ in range(2)]
        yield Server(url, executors)


def queries(folder: Path, session: Session) -> dict[str, str]:
    texts = {path.stem: path.read_text() for path in sorted(folder.glob("*.sql"))}
    if any("{q11_fraction}" in text for text in texts.values()):
        [(suppliers,)] = session.rows("SELECT count(*) FROM supplier")
        texts = {name: text.replace("{q11_fraction}", f"{1 / suppliers:.10f}") for name, text in texts.items()}
    return texts


def medians(runs: int, work: list[tuple[Session, str]]) -> list[float]:
    """Takes turns, so that a slow spell of the machine falls on all alike. The first round only warms up."""
    rounds = [[session.seconds(sql) for session, sql in work] for _ in range(runs + 1)]
    return [statistics.median(times) for times in zip(*rounds[1:])]


def on_and_off(args: argparse.Namespace) -> None:
    """Times each query with adaptivity on and off, and counts the queries in which each rule fires."""
    with start(args) as server:
        on, off = Session(server), Session(server, adaptive="false")
        fired: collections.Counter[str] = collections.Counter()
        times = {}
        for name, sql in queries(args.queries or TPCH, on).items():
            times[name] = medians(args.runs, [(off, sql), (on, sql)])
            rules = on.rules_fired()
            fired.update(rules)
            print(f"{name:14} off {times[name][0]:7.3f} s, on {times[name][1]:7.3f} s", *sorted(rules), flush=True)
    total_off, total_on = map(sum, zip(*times.values()))
    worst = sorted(((on / off, name) for name, (off, on) in times.items()), reverse=True)[:5]
    print(f"total: off {total_off:.2f} s, on {total_on:.2f} s, {total_off / total_on:.2f} times faster")
    print("worst on/off:", ", ".join(f"{name} {ratio:.2f}" for ratio, name in worst))
    print("fired:", ", ".join(f"{rule} {count}" for rule, count in fired.most_common()))


def shuffle_from(sql: str, generator: random.Random) -> str:
    """Reorders the longest list of tables."""
    table = r"\w+(?:[ ]+\w+)?"
    lists = re.findall(rf"(?i)\bfrom\s+((?:{table}\s*,\s*)+{table})\s+where", sql)
    tables = re.split(r"\s*,\s*", written := max(lists, key=len))
    return sql.replace(written, ", ".join(generator.sample(tables, len(tables))) + "\n")


def orders(args: argparse.Namespace) -> None:
    """Times ten random FROM orders of the queries that join the most tables."""
    with start(args) as server:
        session, generator = Session(server), random.Random(1)
        texts = queries(TPCH, session)
        for name in ["q05", "q07", "q08", "q09", "q21"]:
            times = medians(args.runs, [(session, shuffle_from(texts[name], generator)) for _ in range(10)])
            print(f"{name}: {min(times):.3f} to {max(times):.3f} s, {max(times) / min(times):.2f} times", flush=True)


def skew(args: argparse.Namespace) -> None:
    """Compares the busiest task of each partitioned join with its stage's median, attempts that gave up included."""
    with start(args, []) as server:
        sessions = {on: Session(server, join_strategy="partitioned", adaptive=on) for on in ["true", "false"]}
        for name, sql in queries(args.queries or HERE / "skewed", sessions["true"]).items():
            for adaptive, session in sessions.items():
                [seconds] = medians(1, [(session, sql)])
                [(ratio,)] = session.rows(f"""
                    SELECT max(ratio) FROM (
                        SELECT max(t.cpu_ms) / median(t.cpu_ms) AS ratio
                        FROM system.tasks t JOIN system.stages s USING (query_id, stage_id)
                        WHERE t.{session.last_query()} AND s.plan LIKE '%, partitioned%' GROUP BY s.stage_id)""")
                print(f"{name:14} adaptive {adaptive:5} {seconds:6.2f} s, busiest/median {ratio or 1:6.1f}", flush=True)


def memory(args: argparse.Namespace) -> None:
    """Runs the queries, and a join of two sides that each exceed all executor memory, on executors of 768 MiB."""
    large_join = """
        SELECT count(*), max(a.l_comment), min(b.l_comment), sum(a.l_extendedprice - b.l_extendedprice)
        FROM lineitem a JOIN lineitem b ON a.l_orderkey = b.l_orderkey AND a.l_linenumber = b.l_linenumber"""
    with start(args, ["--memory", "768MiB"]) as server:
        session = Session(server)
        for name, sql in (queries(args.queries or TPCH, session) | {"large join": large_join}).items():
            seconds = session.seconds(sql)
            statuses = [Path(f"/proc/{pid}/status").read_text() for pid in server.executors]
            peak = max(int(kib) for status in statuses for kib in re.findall(r"VmHWM:\s*(\d+)", status)) // 1024
            print(f"{name:10} {seconds:6.2f} s, peak resident memory so far {peak} MiB", flush=True)


def main() -> None:
    measurements: dict[str, Callable[[argparse.Namespace], None]] = {
        "on-and-off": on_and_off,
        "orders": orders,
        "skew": skew,
        "memory": memory,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurement", choices=measurements)
    parser.add_argument("data", type=Path, help="a folder of tables")
    parser.add_argument("--queries", type=Path, help="a folder of .sql files")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--collet", default="target/release/collet")
    args = parser.parse_args()
    measurements[args.measurement](args)


if __name__ == "__main__":
    main()
