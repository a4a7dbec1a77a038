//! Between a table and the shape of its files: how a written folder is read, and how a table is added to.

use arrow::datatypes::{Field, Fields};
use datafusion::catalog::TableProvider;
use datafusion::common::{Result, plan_err};
use itertools::Itertools;

use super::commit::Write;
use super::log::Recorded;
use super::names::has_shape;
use super::shape::{Encoding, Shape};
use super::target::Target;
use crate::formats::{DecimalSeparator, Kind, Options, Quote};
use crate::table::Member;
use crate::{Table, TableDefinition, wire};

impl TableDefinition {
    /// With the columns and the dialect that the files were written in, unless this definition has its own.
    ///
    /// Neither text nor a folder's name says what type a value had, and an empty table has no file to ask.
    pub(crate) fn as_written(&self, recorded: Option<Recorded>) -> Result<TableDefinition> {
        let Some(Recorded { shape, .. }) = recorded.filter(|recorded| self.can_read(&recorded.shape.encoding)) else {
            return Ok(self.clone());
        };
        let options = match shape.encoding.kind {
            Kind::Csv => Options {
                has_header: Some(shape.encoding.has_header),
                delimiter: Some(shape.encoding.delimiter),
                keep_empty_rows: Some(true),
                ..self.options.clone().or_as_written()
            },
            Kind::Parquet | Kind::Json => self.options.clone(),
        };
        let nullable: Fields = shape.fields()?.iter().map(|field| Field::clone(field).with_nullable(true)).collect();
        let columns = if self.declared()?.is_empty() { wire::encode_fields(&nullable) } else { self.columns.clone() };
        Ok(TableDefinition { kind: Some(shape.encoding.kind), options, columns, ..self.clone() })
    }

    fn can_read(&self, encoding: &Encoding) -> bool {
        self.kind.is_none_or(|kind| kind == encoding.kind)
            && self.options.has_header.is_none_or(|has_header| has_header == encoding.has_header)
            && self.options.delimiter.is_none_or(|delimiter| delimiter == encoding.delimiter)
            && misreading_option(&self.options).is_none()
    }
}

/// An option under which the text that Collet writes would not be read back as it was.
fn misreading_option(options: &Options) -> Option<&'static str> {
    let misreads = [
        ("quote", options.quote.is_some_and(|quote| quote != Quote::Character(b'"'))),
        ("escape", options.escape.is_some()),
        ("skip_rows", options.skip_rows > Some(0)),
        ("skip_after_header", options.skip_after_header > Some(0)),
        ("skip_footer", options.skip_footer > Some(0)),
        ("decimal_separator", options.decimal_separator == Some(DecimalSeparator::Comma)),
        ("encoding", options.encoding.as_ref().is_some_and(|name| name.replace('-', "") != "utf8")),
    ];
    misreads.into_iter().find_map(|(name, misreads)| misreads.then_some(name))
}

impl Target {
    /// Plans a write of rows that have the columns of `table`, in files like those that it has.
    pub fn insert(self, definition: &TableDefinition, table: &Table) -> Result<Write> {
        let (columns, (example, places)) = (table.schema().fields().clone(), table.example());
        let path = example.map(|member| member.file.pinned.path.as_str());
        if let Some(Recorded { shape, id, .. }) = self.recorded.clone()
            && definition.can_read(&shape.encoding)
            && path.is_none_or(|path| has_shape(path, id))
            && shape.describes(&columns)?
        {
            return Write::new(self, shape);
        }
        let keys = places.iter().zip(&columns).filter_map(|(place, field)| Some(((*place)?, field.name().clone())));
        let keys = match example {
            None => definition.partitioned_by.clone(),
            Some(member) if member.file.partition.len() == keys.clone().count() => {
                keys.sorted().map(|(_, name)| name).collect()
            }
            Some(_) => return plan_err!("the table's folders have a partition column that it does not declare"),
        };
        let shape = Shape::new(&columns, &keys, encoding(definition, example, &columns)?)?;
        Write::new(self, shape)
    }
}

fn encoding(definition: &TableDefinition, example: Option<&Member>, columns: &Fields) -> Result<Encoding> {
    let options = &definition.options;
    if let Some(name) = misreading_option(options) {
        return plan_err!("cannot INSERT into a table with the option {name}, since Collet does not write such files");
    }
    let mut encoding = Encoding::like(example.map_or("", |member| &member.file.pinned.path), definition.kind);
    let found = example.and_then(|member| Some(member.summary.csv.as_ref()?.delimiter()));
    encoding.delimiter = options.delimiter.or(found).unwrap_or(encoding.delimiter);
    encoding.has_header = options.has_header.unwrap_or(encoding.has_header);
    encoding
        .take_options(&mut options.compression.iter().map(|name| ("compression".into(), name.clone())).collect())?;
    let has_fractions = columns.iter().any(|field| field.data_type().is_numeric() && !field.data_type().is_integer());
    if encoding.delimiter == b';' && has_fractions && options.decimal_separator.is_none() {
        return plan_err!(
            "Collet writes decimal points, and a table separated by ';' may have commas; \
             to INSERT, define it with OPTIONS ('decimal_separator' '.')"
        );
    }
    Ok(encoding)
}
