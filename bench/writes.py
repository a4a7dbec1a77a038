#!/usr/bin/env python3
"""Times Collet and DuckDB as they write TPC-H's lineitem in several ways. Collet's times include syncing."""

import argparse
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import duckdb
from common import Session, launch

EXTENSIONS = (".parquet", ".csv", ".json")
BY_MONTH = "SELECT *, CAST(date_trunc('month', l_shipdate) AS DATE) AS month FROM lineitem"

# A name, the rows, the target, and the rest of the statement in Collet and in DuckDB.
CASES = [
    ("Parquet folder", "SELECT * FROM lineitem", "t", "", "(FORMAT parquet, PER_THREAD_OUTPUT)"),
    ("Parquet file", "SELECT * FROM lineitem", "t.parquet", "", ""),
    ("Parquet file, sorted", "SELECT * FROM lineitem ORDER BY l_shipdate", "t.parquet", "", ""),
    ("3 partitions", "SELECT * FROM lineitem", "t", "PARTITIONED BY (l_returnflag)",
     "(FORMAT parquet, PARTITION_BY l_returnflag)"),
    ("84 partitions", BY_MONTH, "t", "PARTITIONED BY (month)", "(FORMAT parquet, PARTITION_BY month)"),
    ("CSV file", "SELECT * FROM lineitem", "t.csv", "", ""),
    ("JSON file", "SELECT * FROM lineitem", "t.json", "", ""),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--collet", default="target/release/collet")
    parser.add_argument("--data", type=Path, required=True, help="a folder of TPC-H tables")
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    duck = duckdb.connect()
    duck.execute(f"CREATE VIEW lineitem AS FROM '{args.data}/lineitem/*.parquet'")
    with (
        tempfile.TemporaryDirectory(prefix="collet-writes-") as scratch,
        launch(args.collet, "serve", "--data", str(args.data), "--allow", scratch) as server,
    ):
        out, collet = Path(scratch) / "out", Session(server).connection.cursor()
        print("| Write | Collet | Files | DuckDB | Files | Ratio |\n|---|---|---|---|---|---|")
        for name, rows, target, ours, theirs in CASES:
            seconds: list[list[float]] = [[], []]
            files = ["", ""]
            # Takes turns, so that a slow spell of the machine falls on both alike. The first round only warms up.
            for _ in range(args.runs + 1):
                for side, (execute, clauses) in enumerate([(collet.execute, ours), (duck.execute, theirs)]):
                    out.mkdir()
                    start = time.perf_counter()
                    execute(f"COPY ({rows}) TO '{out / target}' {clauses}")
                    seconds[side].append(time.perf_counter() - start)
                    sizes = [path.stat().st_size for path in out.rglob("*") if path.suffix in EXTENSIONS]
                    files[side] = f"{len(sizes)}, {sum(sizes) / 2**20:.0f} MiB"
                    shutil.rmtree(out)
            a, b = (statistics.median(times[1:]) for times in seconds)
            print(f"| {name} | {a:.2f} s | {files[0]} | {b:.2f} s | {files[1]} | {a / b:.2f} |", flush=True)
        collet.close()


if __name__ == "__main__":
    main()
