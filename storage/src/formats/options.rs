//! The `STORED AS` and `OPTIONS` clauses.

use std::collections::HashMap;

use datafusion::common::{Result, plan_datafusion_err, plan_err};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::text;

/// A sample is held in memory whole.
const MAX_SAMPLE_BYTES: usize = 1 << 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    Parquet,
    Csv,
    Json,
}

impl Kind {
    pub fn from_sql(name: &str) -> Result<Kind> {
        match name.to_ascii_uppercase().as_str() {
            "PARQUET" => Ok(Kind::Parquet),
            "CSV" => Ok(Kind::Csv),
            "JSON" | "JSONL" | "NDJSON" => Ok(Kind::Json),
            _ => plan_err!("STORED AS {name} is not supported; use PARQUET, CSV or JSON"),
        }
    }

    fn option_names(self) -> &'static [&'static str] {
        match self {
            Kind::Parquet => &[],
            Kind::Csv => &["has_header", "delimiter", "compression", "sample_bytes"],
            Kind::Json => &["compression", "sample_bytes"],
        }
    }
}

/// Only what the user wrote, since a default is checked against the file and a choice is trusted.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Options {
    pub has_header: Option<bool>,
    pub delimiter: Option<u8>,
    pub compression: Option<String>,
    pub sample_bytes: Option<usize>,
}

impl Options {
    pub fn parse(kind: Kind, written: &HashMap<String, String>) -> Result<Options> {
        let mut options = Options::default();
        for (key, value) in written.iter().sorted() {
            // DataFusion's parser adds this prefix where the user did not.
            let name = key.strip_prefix("format.").unwrap_or(key);
            let bad = |expected| plan_datafusion_err!("option {name} must be {expected}, not '{value}'");
            match kind.option_names().iter().copied().find(|known| *known == name) {
                Some("has_header") => {
                    options.has_header = Some(value.to_lowercase().parse().map_err(|_| bad("true or false"))?);
                }
                Some("delimiter") => {
                    options.delimiter = Some(match value.as_bytes() {
                        b"\\t" => b'\t',
                        [byte] if !b"\"\r\n".contains(byte) => *byte,
                        _ => return Err(bad("one ASCII character other than a quote or a line break")),
                    });
                }
                Some("compression") => {
                    text::compression(value).ok_or_else(|| bad("gzip, bzip2, xz, zstd or uncompressed"))?;
                    options.compression = Some(value.clone());
                }
                Some("sample_bytes") => {
                    let bytes = value.parse().ok().filter(|bytes| (1..=MAX_SAMPLE_BYTES).contains(bytes));
                    options.sample_bytes = Some(bytes.ok_or_else(|| bad("a number of bytes, up to 1073741824"))?);
                }
                _ if kind == Kind::Parquet => return plan_err!("unknown option {name}; Parquet takes none"),
                _ => return plan_err!("unknown option {name}; the options are {}", kind.option_names().join(", ")),
            }
        }
        Ok(options)
    }
}
