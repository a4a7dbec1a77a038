"""Drives a server that holds the test fixtures through ADBC. Usage: adbc.py URL DATA_FOLDER"""

import datetime
import decimal
import sys

import pyarrow
from adbc_driver_flightsql import dbapi

url, data = sys.argv[1:]


def run(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchall()


def check(sql, expected):
    rows = run(sql)
    assert rows == expected, f"{sql} gave {rows}"


def check_error(sql, cause):
    try:
        rows = run(sql)
    except (dbapi.Error, pyarrow.ArrowException) as error:  # An error in mid-stream is raised by pyarrow, not by the driver.
        assert cause in str(error), f"{sql} failed with {error}"
    else:
        raise AssertionError(f"{sql} gave {rows}")


with dbapi.connect(url, autocommit=True) as connection:
    check("SELECT k, name FROM small WHERE w > 60 ORDER BY w", [(60, "sixty"), (None, "nothing")])
    check("SELECT 1.50, DATE '2024-02-29', [1, 2]", [(decimal.Decimal("1.50"), datetime.date(2024, 2, 29), [1, 2])])
    check("SELECT k FROM empty", [])

    # The driver refuses batches whose types or nullability differ from what the server announced.
    check("SELECT max(id), count(*) FROM big", [(599, 600)])
    check("SELECT DISTINCT coded FROM words WHERE coded = 'a'", [("a",)])

    # A definition takes effect even though its result is never read.
    with connection.cursor() as cursor:
        cursor.execute(f"CREATE EXTERNAL TABLE regions STORED AS PARQUET LOCATION '{data}/dim'")
    check("SELECT region FROM regions WHERE g = 2", [("east",)])
    with connection.cursor() as cursor:
        cursor.execute("DROP TABLE regions")
    check_error("SELECT * FROM regions", "not found")
    check_error("SELECT 1 / (id - 431) FROM big", "Divide by zero")

    # A write runs once and reports its rows, whether it is sent as a query or as an update.
    with connection.cursor() as cursor:
        cursor.execute("CREATE TABLE copied AS SELECT id FROM big")
        assert cursor.rowcount == 600, cursor.rowcount
    with connection.cursor() as cursor:
        cursor.adbc_statement.set_sql_query("INSERT INTO copied VALUES (-1), (-2)")
        assert cursor.adbc_statement.execute_update() == 2
        stream, _ = cursor.adbc_statement.execute_query()
        assert pyarrow.RecordBatchReader.from_stream(stream).read_all().to_pylist() == [{"count": 2}]
    check("SELECT count(*) FROM copied", [(604,)])

    # A cursor reuses its prepared statement when the text repeats, and each use must run afresh.
    with connection.cursor() as cursor:
        values = set()
        for _ in range(2):
            cursor.execute("SELECT uuid()")
            values.add(cursor.fetchone())
        assert len(values) == 2, values

print("ok")
