//! The Parquet tables that the tests query.
//!
//! Each is the result of a query on plain DataFusion. `noise` stands in for random numbers, so the rows never change.

use std::fs;
use std::path::{Path, PathBuf};

use arrow::compute::concat_batches;
use datafusion::prelude::{SessionConfig, SessionContext};
use parquet::arrow::ArrowWriter;
use parquet::file::properties::WriterProperties;
use tokio::sync::OnceCell;

pub struct Table<'a> {
    pub name: &'a str,
    pub files: usize,
    pub groups_per_file: usize,
    /// May read `noise(id, a, b, c)`, where `id` counts from 0 to 599 and the rest are scrambled.
    pub sql: &'a str,
}

const NOISE: &str = "
    CREATE VIEW noise AS
    SELECT value AS id,
           (value * value * 7919 + value * 104729 + 12345) % 1000003 AS a,
           (value * value * 6151 + value * 786433 + 54321) % 999983 AS b,
           (value * value * 3571 + value * 393241 + 31415) % 999979 AS c
    FROM range(600)";

pub const TABLES: &[Table] = &[
    // `n` is NULL here and there. `one_null` is `k`, but for a single NULL in the last file.
    Table {
        name: "big",
        files: 3,
        groups_per_file: 2,
        sql: "SELECT id, a % 50 AS k, b % 1000 AS v, concat('longer-than-a-view-', a % 23) AS s, c % 5 AS g,
                     CASE WHEN b % 7 > 0 THEN c % 19 END AS n, CASE WHEN id <> 431 THEN a % 50 END AS one_null,
                     concat('2024-03-1', id % 3, 'T0', id % 10, ':30:00') AS stamp
              FROM noise",
    },
    // Its keys overlap those of `big` from 30 to 49. Its `g` is narrower than that of `big`.
    Table {
        name: "mid",
        files: 2,
        groups_per_file: 1,
        sql: "SELECT id, 30 + b % 50 AS k, c % 1000 AS x, CAST(a % 5 AS INT) AS g,
                     CASE WHEN a % 6 > 0 THEN b % 23 END AS n
              FROM noise WHERE id < 120",
    },
    // One key is repeated, one is missing from `big`, and one is NULL.
    Table {
        name: "small",
        files: 1,
        groups_per_file: 1,
        sql: "SELECT * FROM (VALUES (0, 10, 'zero'), (3, 20, 'three'), (3, 30, 'drei'), (7, 40, 'seven'),
                     (21, 50, 'twenty-one'), (49, 60, 'forty-nine'), (60, 70, 'sixty'), (NULL, 80, 'nothing'))
              t (k, w, name)",
    },
    Table {
        name: "dim",
        files: 1,
        groups_per_file: 1,
        sql: "SELECT * FROM (VALUES (0, 'north'), (1, 'south'), (2, 'east'), (3, 'west'), (9, 'nowhere'))
              t (g, region)",
    },
    Table {
        name: "empty",
        files: 1,
        groups_per_file: 1,
        sql: "SELECT a AS k, b AS v, 'text' AS s FROM noise WHERE id < 0",
    },
    Table {
        name: "nulls",
        files: 2,
        groups_per_file: 1,
        sql: "SELECT CAST(NULL AS BIGINT) AS k, id AS v, CAST(NULL AS VARCHAR) AS s FROM noise WHERE id < 20",
    },
    Table {
        name: "hot",
        files: 1,
        groups_per_file: 3,
        sql: "SELECT id, CASE WHEN c % 5 > 0 THEN 7 ELSE a % 50 END AS k, a % 100 AS v FROM noise WHERE id < 180",
    },
    // Has enough row groups to be sampled.
    Table { name: "sliced", files: 1, groups_per_file: 32, sql: "SELECT id, a % 600 AS k FROM noise WHERE id < 320" },
    Table {
        name: "extremes",
        files: 1,
        groups_per_file: 2,
        sql: "SELECT id, CAST(k AS BIGINT) AS k, CAST(u AS BIGINT UNSIGNED) AS unsigned_k, CAST(t AS TINYINT) AS tiny
              FROM (VALUES (0, '-9223372036854775808', '18446744073709551615', -128), (1, '-1', '0', 127),
                           (2, '0', '9223372036854775808', -1), (3, '9223372036854775807', '9223372036854775807', 0),
                           (4, '7', '18446744073709551615', -128), (5, NULL, NULL, NULL)) t (id, k, u, t)",
    },
    Table {
        name: "floats",
        files: 2,
        groups_per_file: 2,
        sql: "SELECT id, CAST(text AS DOUBLE) AS f, CAST(text AS REAL) AS h
              FROM (SELECT id, ['0.0', '-0.0', 'NaN', NULL, '1.5', '-2.25', 'inf', '-inf'][id % 8 + 1] AS text
                    FROM noise WHERE id < 48)",
    },
    // A view holds a string of up to 12 bytes inline, so there are strings on both sides of that length.
    Table {
        name: "words",
        files: 2,
        groups_per_file: 2,
        sql: "SELECT id, b % 5 AS k, arrow_cast(word, 'Dictionary(Int32, Utf8)') AS coded,
                     arrow_cast(word, 'Utf8') AS plain, concat(repeat('all-work-', 500), c % 40) AS essay
              FROM (SELECT *, ['', 'a', 'twelve-bytes', 'thirteen-byte', 'longer-than-a-view-3', 'größe', NULL]
                              [a % 7 + 1] AS word
                    FROM noise WHERE id < 80)",
    },
    Table {
        name: "money",
        files: 2,
        groups_per_file: 2,
        sql: "SELECT id, CAST((a % 90 - 20) * 10.25 AS DECIMAL(12, 2)) AS price,
                     CAST(b % 11 * 0.01 AS DECIMAL(4, 2)) AS rate,
                     CAST(concat(c % 30 - 10, '000000000000000000000.0001') AS DECIMAL(38, 4)) AS wide,
                     CAST(CAST(a % 40 * 37 - 400 AS INT) AS DATE) AS day,
                     to_timestamp_micros(1704067200000000 + b % 100 * 3600000000) AS moment,
                     CASE WHEN c % 9 > 0 THEN c % 2 = 0 END AS paid
              FROM noise WHERE id < 120",
    },
    Table {
        name: "nested",
        files: 2,
        groups_per_file: 2,
        sql: "SELECT id, CASE WHEN id % 9 > 0 THEN range(id % 2 * 3, id % 2 * 3 + id % 4) END AS nums,
                     CASE WHEN id % 5 > 0 THEN [concat('longer-than-a-view-', a % 3), nullif(concat(b % 3), '0')]
                     END AS tags,
                     CASE WHEN id % 7 > 0 THEN named_struct('size', a % 4, 'label', concat('a-rather-long-', b % 2))
                     END AS info
              FROM noise WHERE id < 40",
    },
];

impl Table<'_> {
    /// Writes the table as the folder `parent/NAME`.
    pub async fn write(&self, parent: &Path) {
        save(parent, &self.encode().await);
    }

    async fn encode(&self) -> Vec<(PathBuf, Vec<u8>)> {
        // One partition keeps the rows in order.
        let context = SessionContext::new_with_config(SessionConfig::new().with_target_partitions(1));
        context.sql(NOISE).await.unwrap();
        let frame = context.sql(self.sql).await.unwrap();
        let planned = frame.schema().inner().clone();
        let batches = frame.collect().await.unwrap();
        let rows = concat_batches(&batches.first().map_or(planned, |batch| batch.schema()), &batches).unwrap();

        let group_rows = rows.num_rows() / (self.files * self.groups_per_file);
        assert_eq!(group_rows * self.files * self.groups_per_file, rows.num_rows(), "{} divides evenly", self.name);
        let encode_file = |file| {
            let mut writer = ArrowWriter::try_new(Vec::new(), rows.schema(), Some(WriterProperties::new())).unwrap();
            for group in 0..self.groups_per_file {
                writer.write(&rows.slice((file * self.groups_per_file + group) * group_rows, group_rows)).unwrap();
                writer.flush().unwrap();
            }
            (Path::new(self.name).join(format!("part-{file}.parquet")), writer.into_inner().unwrap())
        };
        (0..self.files).map(encode_file).collect()
    }
}

/// Writes all of [`TABLES`] below `parent`.
pub async fn write_all(parent: &Path) {
    static FILES: OnceCell<Vec<(PathBuf, Vec<u8>)>> = OnceCell::const_new();
    let encode_all = async || futures::future::join_all(TABLES.iter().map(Table::encode)).await.concat();
    save(parent, FILES.get_or_init(encode_all).await);
}

fn save(parent: &Path, files: &[(PathBuf, Vec<u8>)]) {
    for (path, bytes) in files {
        let path = parent.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }
}
