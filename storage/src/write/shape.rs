//! What a write's files look like: their columns, their partitions and their encoding.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, Fields, Schema, SchemaRef, TimeUnit};
use datafusion::common::{Result, plan_datafusion_err, plan_err};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::encoder::Encoder;
use crate::formats::{Extension, Kind, split_extension};
use crate::location::file_name;
use crate::{columns, types, wire};

/// Part of a manifest, and so of a stored format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shape {
    /// An Arrow schema, with the partition columns. A field that is not nullable was declared `NOT NULL`.
    columns: Vec<u8>,
    /// Places in `columns`, outermost folder first.
    pub partitioned_by: Vec<usize>,
    pub encoding: Encoding,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Encoding {
    pub kind: Kind,
    /// Without the compression's.
    pub extension: String,
    pub compression: Compression,
    /// These three are for CSV.
    pub delimiter: u8,
    pub has_header: bool,
    pub escape_formulas: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, strum::EnumString)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case", ascii_case_insensitive)]
pub enum Compression {
    Uncompressed,
    Snappy,
    #[strum(to_string = "gzip", serialize = "gz")]
    Gzip,
    #[strum(to_string = "zstd", serialize = "zst")]
    Zstd,
    #[strum(to_string = "bzip2", serialize = "bz2")]
    Bzip2,
    Xz,
}

impl Encoding {
    /// What a file of this name is expected to hold, unless `kind` says otherwise.
    pub fn like(path: &str, kind: Option<Kind>) -> Encoding {
        let (named_kind, extension, delimiter) = match split_extension(file_name(path)).map(|(_, found)| found) {
            Some(Extension::Parquet) | None => (Kind::Parquet, "parquet", b','),
            Some(Extension::Csv) => (Kind::Csv, "csv", b','),
            Some(Extension::Tsv) => (Kind::Csv, "tsv", b'\t'),
            Some(Extension::Tbl) => (Kind::Csv, "tbl", b'|'),
            Some(Extension::Json) => (Kind::Json, "json", b','),
        };
        let kind = kind.unwrap_or(named_kind);
        let (extension, delimiter) = match kind {
            Kind::Csv if named_kind != kind => ("csv", b','),
            Kind::Csv => (extension, delimiter),
            Kind::Json => ("json", b','),
            Kind::Parquet => ("parquet", b','),
        };
        let suffix = path.rsplit_once('.').and_then(|(_, suffix)| suffix.parse().ok());
        let compression = match kind {
            Kind::Parquet => Compression::Snappy,
            _ => suffix.filter(|&found| found != Compression::Snappy).unwrap_or(Compression::Uncompressed),
        };
        let has_header = extension != "tbl";
        Encoding { kind, extension: extension.into(), compression, delimiter, has_header, escape_formulas: false }
    }

    /// Applies the options that concern the encoding, and leaves the rest.
    pub fn take_options(&mut self, options: &mut BTreeMap<String, String>) -> Result<()> {
        use Compression::*;
        if let Some(value) = options.remove("compression") {
            let known: &[_] = match self.kind {
                Kind::Parquet => &[Snappy, Zstd, Gzip, Uncompressed],
                Kind::Csv | Kind::Json => &[Gzip, Zstd, Bzip2, Xz, Uncompressed],
            };
            self.compression = value.parse().ok().filter(|found| known.contains(found)).ok_or_else(|| {
                plan_datafusion_err!("option compression must be one of {}, not '{value}'", known.iter().join(", "))
            })?;
        }
        if self.kind != Kind::Csv {
            return Ok(());
        }
        self.has_header = take_flag(options, "has_header")?.unwrap_or(self.has_header);
        self.escape_formulas = take_flag(options, "escape_formulas")?.unwrap_or(false);
        self.delimiter = match options.remove("delimiter").as_ref().map(String::as_bytes) {
            None => self.delimiter,
            Some(b"\\t") => b'\t',
            Some(&[byte]) if !b"\"\r\n".contains(&byte) => byte,
            Some(_) => return plan_err!("option delimiter must be one ASCII character, not a quote or a line break"),
        };
        Ok(())
    }

    pub fn full_extension(&self) -> String {
        let suffix = match self.compression {
            _ if self.kind == Kind::Parquet => "",
            Compression::Uncompressed | Compression::Snappy => "",
            Compression::Gzip => ".gz",
            Compression::Zstd => ".zst",
            Compression::Bzip2 => ".bz2",
            Compression::Xz => ".xz",
        };
        format!("{}{suffix}", self.extension)
    }
}

pub fn take_flag(options: &mut BTreeMap<String, String>, name: &str) -> Result<Option<bool>> {
    let parse = |value: String| {
        let flag = value.to_lowercase().parse();
        flag.map_err(|_| plan_datafusion_err!("option {name} must be true or false, not '{value}'"))
    };
    options.remove(name).map(parse).transpose()
}

impl Shape {
    /// Refuses columns that could not be read back as they were written.
    pub fn new(fields: &Fields, partitioned_by: &[String], encoding: Encoding) -> Result<Shape> {
        let stored = |field: &FieldRef| Field::new(field.name(), stored_type(field.data_type()), field.is_nullable());
        let fields: Fields = fields.iter().map(stored).collect();
        columns::check_unique(&fields).map_err(|error| plan_datafusion_err!("{}; rename one", error.message()))?;
        let keys: Fields = partitioned_by.iter().map(|name| Field::new(name, DataType::Null, true)).collect();
        columns::check_unique(&keys).map_err(|error| error.context("PARTITIONED BY"))?;
        let found = |(place, name): (Option<usize>, _)| {
            place.ok_or_else(|| plan_datafusion_err!("cannot partition by {name}: there is no such column"))
        };
        let places = columns::match_names(&keys, &fields)?.into_iter().zip(partitioned_by).map(found);
        let partitioned_by: Vec<_> = places.try_collect()?;
        if partitioned_by.len() == fields.len() {
            return plan_err!("a table needs at least one column, besides any that it is PARTITIONED BY");
        }
        for (place, field) in fields.iter().enumerate() {
            check_type(field, partitioned_by.contains(&place), &encoding)?;
        }
        Ok(Shape { columns: wire::encode_fields(&fields), partitioned_by, encoding })
    }

    pub fn fields(&self) -> Result<Fields> {
        wire::decode_fields(&self.columns)
    }

    /// The places of the columns that files hold, and their schema there.
    pub fn in_files(&self) -> Result<(Vec<usize>, SchemaRef)> {
        let fields = self.fields()?;
        let places = (0..fields.len()).filter(|place| !self.partitioned_by.contains(place)).collect_vec();
        let nullable = places.iter().map(|&place| fields[place].as_ref().clone().with_nullable(true));
        let schema = Arc::new(Schema::new(nullable.collect_vec()));
        Ok((places, schema))
    }

    /// Whether a table with these columns is the one that this shape describes.
    pub fn describes(&self, columns: &Fields) -> Result<bool> {
        let plain = |fields: &Fields| fields.iter().map(|it| (it.name().clone(), it.data_type().clone())).collect_vec();
        Ok(plain(&self.fields()?) == plain(columns))
    }
}

/// Parquet has no times in seconds, nor dates in milliseconds, and other engines would read those as integers.
fn stored_type(data_type: &DataType) -> DataType {
    match types::plain(data_type) {
        DataType::Timestamp(TimeUnit::Second, zone) => DataType::Timestamp(TimeUnit::Millisecond, zone),
        DataType::Time32(TimeUnit::Second) => DataType::Time32(TimeUnit::Millisecond),
        DataType::Date64 => DataType::Date32,
        DataType::Null => DataType::Utf8View,
        other => other,
    }
}

fn check_type(field: &FieldRef, is_partition: bool, encoding: &Encoding) -> Result<()> {
    let (name, data_type) = (field.name(), field.data_type());
    let (fits, place) = match encoding.kind {
        _ if is_partition => (has_text_form(data_type), "a folder's name"),
        Kind::Csv => (has_text_form(data_type), "CSV"),
        Kind::Json => (has_json_form(data_type), "JSON"),
        Kind::Parquet => (Encoder::parquet_holds(field), "Parquet"),
    };
    if fits { Ok(()) } else { plan_err!("{place} cannot hold column {name}, which is {data_type}; CAST it") }
}

fn has_text_form(data_type: &DataType) -> bool {
    use DataType::*;
    let is_time = matches!(data_type, Date32 | Date64 | Time32(_) | Time64(_) | Timestamp(..));
    is_time || data_type.is_numeric() || data_type.is_string() || matches!(data_type, Boolean | Null)
}

fn has_json_form(data_type: &DataType) -> bool {
    match data_type {
        DataType::List(item) => has_json_form(item.data_type()),
        DataType::Struct(fields) => fields.iter().all(|field| has_json_form(field.data_type())),
        leaf => has_text_form(leaf),
    }
}
