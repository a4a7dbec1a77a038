"""Prints what other engines read, a line for each argument. Usage: read_back.py (DUCKDB_SQL | pyarrow:FOLDER)...

For a folder, that is the rows as pyarrow finds them with Hive partitions, in order of their `id`.
"""

import sys

import duckdb
import pyarrow.dataset


def read(request: str) -> object:
    if request.startswith("pyarrow:"):
        folder = pyarrow.dataset.dataset(request.removeprefix("pyarrow:"), partitioning="hive")
        return [tuple(row.values()) for row in folder.to_table().sort_by("id").to_pylist()]
    return duckdb.connect(config={"autoinstall_known_extensions": False}).sql(request).fetchall()


for argument in sys.argv[1:]:
    print(read(argument))
