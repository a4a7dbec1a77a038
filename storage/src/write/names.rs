//! What the files and partition folders of a write are called.

use std::fmt;

use datafusion::common::{Result, exec_err};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, Serialize};

use crate::location::file_name;
use crate::partitions::NULL_MARKER;

/// The folder in which a table keeps its log, and its writes their unpublished files.
pub const LOG_FOLDER: &str = "_collet";
/// The same for writes that have no log, beside what they create.
pub const SCRATCH_FOLDER: &str = "_collet_tmp";

const PREFIX: &str = "collet-";
/// What file systems allow.
const LONGEST_NAME: usize = 255;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

/// Names one run of one statement.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct WriteId(u64);

impl WriteId {
    pub fn random() -> Self {
        let (high, low) = uuid::Uuid::new_v4().as_u64_pair();
        Self(high ^ low)
    }

    pub fn parse(text: &str) -> Option<Self> {
        u64::from_str_radix(text, 16).ok().map(Self).filter(|id| id.to_string() == text)
    }

    fn short(self) -> String {
        format!("{:08x}", self.0 as u32)
    }
}

impl fmt::Display for WriteId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// Names sort by commit and then by row order. `shape` is the write that first gave the folder these columns.
pub fn data_file(version: u64, index: usize, write: WriteId, shape: WriteId, extension: &str) -> String {
    format!("{PREFIX}{version:06}-{index:06}-{}-{}.{extension}", write.short(), shape.short())
}

fn shape_of(path: &str) -> Option<&str> {
    let stem = file_name(path).strip_prefix(PREFIX)?.split_once('.')?.0;
    let parts: [&str; 4] = stem.split('-').collect::<Vec<_>>().try_into().ok()?;
    parts.iter().all(|part| part.len() >= 6 && part.bytes().all(|byte| byte.is_ascii_hexdigit())).then_some(parts[3])
}

pub fn is_written_by_collet(path: &str) -> bool {
    shape_of(path).is_some()
}

pub fn has_shape(path: &str, shape: WriteId) -> bool {
    shape_of(path).is_some_and(|own| own == shape.short())
}

/// One path segment, whatever the key and the value hold.
pub fn partition_folder(key: &str, value: Option<&str>) -> Result<String> {
    let text = match value {
        None => NULL_MARKER.to_owned(),
        // Readers look for their spellings of NULL before they decode.
        Some(word) if word == NULL_MARKER || word.eq_ignore_ascii_case("null") => {
            format!("%{:02X}{}", word.as_bytes()[0], &word[1..])
        }
        Some(text) => utf8_percent_encode(text, ESCAPED).to_string(),
    };
    let name = format!("{}={text}", utf8_percent_encode(key, ESCAPED));
    if name.len() > LONGEST_NAME {
        let value = value.unwrap_or_default();
        return exec_err!(
            "cannot partition by {key}: the folder for '{value:.40}...' would have a name of over {LONGEST_NAME} bytes"
        );
    }
    Ok(name)
}

pub fn join(folder: &str, name: &str) -> String {
    if folder.is_empty() { name.to_owned() } else { format!("{}/{name}", folder.trim_end_matches('/')) }
}

/// `None` for the root of a file system or a bucket.
pub fn parent(path: &str) -> Option<&str> {
    match path.rsplit_once('/')? {
        (_, "") => None,
        ("", _) => Some("/"),
        (parent, _) => (!parent.ends_with(":/")).then_some(parent),
    }
}

/// The folder and, while that is a partition, the one above it.
pub fn with_tables_above(folder: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(folder), |folder| parent(folder).filter(|_| file_name(folder).contains('=')))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_stays_within_one_segment() {
        let values = [None, Some(""), Some("../.."), Some("a\\b=%é"), Some("007"), Some("null"), Some(NULL_MARKER)];
        assert_eq!(
            values.map(|value| partition_folder("k", value).unwrap()),
            [
                "k=__HIVE_DEFAULT_PARTITION__",
                "k=",
                "k=..%2F..",
                "k=a%5Cb%3D%25%C3%A9",
                "k=007",
                "k=%6Eull",
                "k=%5F_HIVE_DEFAULT_PARTITION__"
            ]
        );
        assert_eq!(partition_folder("../k", Some("v")).unwrap(), "..%2Fk=v");
        assert!(partition_folder("k", Some(&"x".repeat(254))).unwrap_err().to_string().contains("over 255 bytes"));
    }

    #[test]
    fn only_our_own_names_are_recognised() {
        let (write, shape) = (WriteId(1), WriteId(2));
        let path = format!("/t/{}", data_file(1, 0, write, shape, "csv.gz"));
        assert!(has_shape(&path, shape) && !has_shape(&path, write));
        assert!(!is_written_by_collet("/t/collet-results-2024-01-01.csv"));
    }
}
