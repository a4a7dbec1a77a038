#!/usr/bin/env python3
"""Times TPC-H from MinIO: directly, through a proxy that imitates S3, with faults, and beside plain DataFusion.

Prints each figure with its bound. Exits non-zero if a bound is missed, and at once if an answer is wrong.
"""

import argparse
import contextlib
import os
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

import datafusion
import pyarrow
from common import TPCH, Node, Rows, Session, comparable, launch, queries
from datafusion.object_store import AmazonS3

USER, PASSWORD, BUCKET = "benchmark", "benchmark-password", "lake"
TABLES = ["customer", "lineitem", "nation", "orders", "part", "partsupp", "region", "supplier"]
DELAY_BOUND, FAULTS_BOUND, DATAFUSION_BOUND = 1.25, 1.2, 0.5
# DataFusion is stopped once it has taken this many times as long as Collet, which settles the comparison.
CLEAR_WIN = 2.5

DIRECT, DELAYED, FAULTY = "MinIO", "simulated S3", "simulated S3 with faults"
PROXY_FLAGS = {DELAYED: [], FAULTY: ["--stalls", "0.02", "--errors", "0.02"]}


@contextlib.contextmanager
def minio(program: str, folder: Path) -> Iterator[Node]:
    (folder / BUCKET).mkdir(parents=True, exist_ok=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    variables = {"MINIO_ROOT_USER": USER, "MINIO_ROOT_PASSWORD": PASSWORD, "MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    command = [program, "server", "--quiet", "--address", address, str(folder)]
    with subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.DEVNULL) as process:
        try:
            while not is_ready(address):
                if process.poll() is not None:
                    raise SystemExit(f"{command} did not start")
                time.sleep(0.05)
            yield Node(process, address)
        finally:
            process.kill()


def is_ready(address: str) -> bool:
    try:
        urllib.request.urlopen(f"http://{address}/minio/health/cluster").close()
    except OSError:
        return False
    return True


def point_at(store: Node) -> None:
    """For the processes that start from now on."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(AWS_ACCESS_KEY_ID=USER, AWS_SECRET_ACCESS_KEY=PASSWORD, AWS_ENDPOINT_URL=f"http://{store.address}")


def fetch(session: Session, sql: str) -> Rows:
    """Does not prepare the statement first, which would list its tables once more."""
    with session.connection.cursor() as cursor:
        cursor.adbc_statement.set_sql_query(sql)
        stream, _ = cursor.adbc_statement.execute_query()
        table = pyarrow.RecordBatchReader.from_stream(stream).read_all()
    return list(zip(*(column.to_pylist() for column in table.columns)))


def time_collet(sessions: dict[str, Session], texts: dict[str, str]) -> dict[str, float]:
    """Takes turns, so that a slow spell of the machine falls on all alike."""
    totals = dict.fromkeys(sessions, 0.0)
    for session in sessions.values():
        # Reads the footers and opens connections.
        for table in TABLES:
            fetch(session, f"SELECT * FROM {table} LIMIT 1")
    answers = {name: comparable(fetch(sessions[DIRECT], sql)) for name, sql in texts.items()}
    print("query", *sessions, sep=" | ")
    for name, sql in texts.items():
        print(name, end="")
        for route, session in sessions.items():
            start = time.perf_counter()
            rows = fetch(session, sql)
            totals[route] += (seconds := time.perf_counter() - start)
            if comparable(rows) != answers[name]:
                raise SystemExit(f"a wrong answer to {name} from {route}")
            print(f" {seconds:7.3f}", end="")
        print(flush=True)
    for route, session in sessions.items():
        [(requests, size, retries, hedges)] = session.rows(f"""
            SELECT sum(requests), sum(bytes_read), sum(retries), sum(hedges)
            FROM system.queries WHERE {session.latest(len(texts))}""")
        print(f"{route}: {totals[route]:.2f} s, {size / 2**30:.2f} GiB, {requests} requests,", end=" ")
        print(f"{retries} retries, {hedges} hedges")
        if route == FAULTY and not (retries and hedges):
            raise SystemExit("the faults did not fire")
    return totals


def time_datafusion(proxy: Node, data: str, texts: dict[str, str], give_up: float) -> float:
    context = datafusion.SessionContext(
        datafusion.SessionConfig().set("datafusion.sql_parser.parse_float_as_decimal", "true")
    )
    endpoint = f"http://{proxy.address}"
    store = AmazonS3(BUCKET, "us-east-1", USER, PASSWORD, endpoint=endpoint, allow_http=True)
    context.register_object_store("s3://", store, BUCKET)
    for table in TABLES:
        context.register_parquet(table, f"{data}/{table}/")
    total, done = 0.0, 0
    for sql in texts.values():
        start = time.perf_counter()
        context.sql(sql).collect()
        total, done = total + time.perf_counter() - start, done + 1
        if total > give_up:
            break
    print(f"DataFusion {datafusion.__version__} on {DELAYED}: {total:.2f} s for {done} of {len(texts)} queries")
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", default="10")
    parser.add_argument("--folder", type=Path, default=Path("data/minio"), help="MinIO's data, kept between runs")
    parser.add_argument("--minio", default=os.environ.get("COLLET_TEST_MINIO", "minio"))
    parser.add_argument("--collet", default="target/release/collet")
    args = parser.parse_args()
    data = f"s3://{BUCKET}/tpch-sf{args.scale}"
    with contextlib.ExitStack() as stack:
        stores = {DIRECT: stack.enter_context(minio(args.minio, args.folder))}
        point_at(stores[DIRECT])
        subprocess.run([args.collet, "tpch", "generate", "--scale", args.scale, "--out", data], check=True)
        for route, flags in PROXY_FLAGS.items():
            proxy = launch(args.collet, "tpch", "proxy", "--upstream", stores[DIRECT].address, *flags)
            stores[route] = stack.enter_context(proxy)
        sessions = {}
        for route, store in stores.items():
            point_at(store)
            sessions[route] = Session(stack.enter_context(launch(args.collet, "serve", "--data", data, "--cache-size", "0")))
        texts = queries(TPCH, sessions[DIRECT])
        totals = time_collet(sessions, texts)
        print(f"CPU time of the proxy without faults: {stores[DELAYED].cpu_seconds():.2f} s")
        plain = time_datafusion(stores[DELAYED], data, texts, CLEAR_WIN * totals[DELAYED])
    ratios = [
        (f"{DELAYED} over {DIRECT}", totals[DELAYED] / totals[DIRECT], DELAY_BOUND),
        (f"{FAULTY} over {DELAYED}", totals[FAULTY] / totals[DELAYED], FAULTS_BOUND),
        (f"Collet's 22 queries over those that DataFusion ran, on {DELAYED}", totals[DELAYED] / plain, DATAFUSION_BOUND),
    ]
    for what, ratio, bound in ratios:
        print(f"{what}: {ratio:.2f}, bound {bound}: {'met' if ratio <= bound else 'MISSED'}")
    raise SystemExit(any(ratio > bound for _, ratio, bound in ratios))


if __name__ == "__main__":
    main()
