#!/usr/bin/env python3
"""Times planning and queries on a table of many small Parquet files, each time on a new server."""

import argparse
import io
import statistics
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from common import Session, launch

ROWS_PER_FILE = 100


def build(table: Path, partitions: int, files: int) -> None:
    """Every file has the same rows, which makes no odds to a reader and keeps the build short."""
    numbers = range(ROWS_PER_FILE)
    buffer = io.BytesIO()
    pq.write_table(pa.table({"k": numbers, "x": [n / 4 for n in numbers], "s": [f"row {n}" for n in numbers]}), buffer)
    for partition in range(partitions):
        folder = table / f"p={partition}"
        folder.mkdir(parents=True)
        for file in range(files):
            (folder / f"part-{file}.parquet").write_bytes(buffer.getvalue())


def measure(collet: str, data: Path, sql: str, expected: int | None) -> tuple[float, float]:
    """Seconds for a server's first run of `sql`, and for its second."""
    with launch(collet, "serve", "--data", str(data)) as server:
        session = Session(server)
        session.rows("SELECT 1")
        times = session.seconds(sql), session.seconds(sql)
        if expected is not None and (found := session.value(sql)) != expected:
            raise SystemExit(f"{sql} gave {found}, not {expected}")
        session.connection.close()
        return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--collet", required=True, help="the binary to measure")
    parser.add_argument("--partitions", type=int, default=1000)
    parser.add_argument("--files", type=int, default=10, help="in each partition")
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    one = f"SELECT sum(k) FROM t WHERE p = {args.partitions // 2}"
    partition_sum = args.files * sum(range(ROWS_PER_FILE))
    cases = [
        ("Plan, one partition", f"EXPLAIN {one}", None),
        ("Plan, whole table", "EXPLAIN SELECT sum(k) FROM t", None),
        ("Query, one partition", one, partition_sum),
        ("Query, whole table", "SELECT sum(k) FROM t", args.partitions * partition_sum),
    ]
    with tempfile.TemporaryDirectory(prefix="collet-bench-") as folder:
        build(Path(folder) / "t", args.partitions, args.files)
        print("| Statement | First run (s) | Second run (s) |\n|---|---|---|")
        for name, sql, expected in cases:
            runs = [measure(args.collet, Path(folder), sql, expected) for _ in range(args.runs)]
            first, second = (statistics.median(times) for times in zip(*runs, strict=True))
            print(f"| {name} | {first:.3f} | {second:.3f} |", flush=True)


if __name__ == "__main__":
    main()
