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
            Kind::Csv => &[
                "has_header",
                "delimiter",
                "quote",
                "escape",
                "skip_rows",
                "skip_after_header",
                "skip_footer",
                "keep_empty_rows",
                "decimal_separator",
                "date_order",
                "encoding",
                "compression",
                "sample_bytes",
                "split_bytes",
            ],
            Kind::Json => &["encoding", "compression", "sample_bytes", "split_bytes"],
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum DecimalSeparator {
    Point,
    Comma,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum DateOrder {
    Dmy,
    Mdy,
    Ymd,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Quote {
    Character(u8),
    /// Quotes are ordinary characters.
    Never,
}

/// Only what the user wrote, since a default is checked against the file and a choice is trusted.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Options {
    pub has_header: Option<bool>,
    pub delimiter: Option<u8>,
    pub quote: Option<Quote>,
    pub escape: Option<u8>,
    pub skip_rows: Option<usize>,
    pub skip_after_header: Option<usize>,
    pub skip_footer: Option<usize>,
    pub keep_empty_rows: Option<bool>,
    pub decimal_separator: Option<DecimalSeparator>,
    pub date_order: Option<DateOrder>,
    pub encoding: Option<String>,
    pub compression: Option<String>,
    pub sample_bytes: Option<usize>,
    pub split_bytes: Option<u64>,
}

impl Options {
    pub fn parse(kind: Kind, written: &HashMap<String, String>) -> Result<Options> {
        let mut options = Options::default();
        for (key, value) in written.iter().sorted() {
            // DataFusion's parser adds this prefix where the user did not.
            let name = key.strip_prefix("format.").unwrap_or(key);
            match kind.option_names() {
                [] => return plan_err!("unknown option {name}; Parquet takes none"),
                names if !names.contains(&name) => {
                    return plan_err!("unknown option {name}; the options are {}", names.join(", "));
                }
                _ => options
                    .set(name, value)
                    .map_err(|expected| plan_datafusion_err!("option {name} must be {expected}, not '{value}'"))?,
            }
        }
        if options.delimiter.is_some() && options.delimiter.map(Quote::Character) == options.quote {
            return plan_err!("the options delimiter and quote must differ");
        }
        Ok(options)
    }

    /// An error says what the value should have been.
    fn set(&mut self, name: &str, value: &str) -> Result<(), &'static str> {
        let lower = value.to_lowercase();
        let flag = || lower.parse().map(Some).map_err(|_| "true or false");
        let count = || value.parse().map(Some).map_err(|_| "a whole number");
        match (name, lower.as_bytes()) {
            ("has_header", _) => self.has_header = flag()?,
            ("keep_empty_rows", _) => self.keep_empty_rows = flag()?,
            ("skip_rows", _) => self.skip_rows = count()?,
            ("skip_after_header", _) => self.skip_after_header = count()?,
            ("skip_footer", _) => self.skip_footer = count()?,
            ("delimiter", b"\\t") => self.delimiter = Some(b'\t'),
            ("delimiter", [byte]) if !b"\"\r\n".contains(byte) => self.delimiter = value.bytes().next(),
            ("delimiter", _) => return Err("one ASCII character other than a quote or a line break"),
            ("quote", b"none") => self.quote = Some(Quote::Never),
            ("quote", [byte @ (b'"' | b'\'')]) => self.quote = Some(Quote::Character(*byte)),
            ("quote", _) => return Err("a double quote, a single quote or none"),
            ("escape", b"\\") => self.escape = Some(b'\\'),
            ("escape", _) => return Err("one backslash, or left out if quotes are doubled"),
            ("decimal_separator", b".") => self.decimal_separator = Some(DecimalSeparator::Point),
            ("decimal_separator", b",") => self.decimal_separator = Some(DecimalSeparator::Comma),
            ("decimal_separator", _) => return Err("'.' or ','"),
            ("date_order", b"dmy") => self.date_order = Some(DateOrder::Dmy),
            ("date_order", b"mdy") => self.date_order = Some(DateOrder::Mdy),
            ("date_order", b"ymd") => self.date_order = Some(DateOrder::Ymd),
            ("date_order", _) => return Err("DMY, MDY or YMD"),
            ("encoding", _) if text::encoding(value).is_some() => self.encoding = Some(lower),
            ("encoding", _) => return Err("the name of an encoding, such as windows-1252, shift_jis or utf-16le"),
            ("compression", _) if text::compression(value).is_some() => self.compression = Some(value.to_owned()),
            ("compression", _) => return Err("gzip, bzip2, xz, zstd or uncompressed"),
            ("sample_bytes", _) => {
                let bytes = value.parse().ok().filter(|bytes| (1..=MAX_SAMPLE_BYTES).contains(bytes));
                self.sample_bytes = Some(bytes.ok_or("a number of bytes, up to 1073741824")?);
            }
            ("split_bytes", _) => {
                self.split_bytes = Some(value.parse().ok().filter(|&bytes| bytes > 0).ok_or("a number of bytes")?);
            }
            _ => return Err("left out"),
        }
        Ok(())
    }
}
