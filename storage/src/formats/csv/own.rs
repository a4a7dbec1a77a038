//! The files that Collet wrote, which leave nothing to guess even when other tools' files lie beside them.
//!
//! They have no title, total or gap. Any text that holds a delimiter, or could pass for a value, is in quotes.

use arrow::datatypes::{DataType, Field};
use datafusion::common::Result;
use serde::{Deserialize, Serialize};

use super::{Dialect, summarise};
use crate::formats::text::Sample;
use crate::formats::{DecimalSeparator, Extension, Options, Summary};
use crate::write::{could_be_value, is_written_by_collet};

/// How each file of a table is read.
#[derive(Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Dialects {
    pub foreign: Dialect,
    own: Dialect,
}

struct Cell<'a> {
    column: usize,
    is_in_first_row: bool,
    /// With any quotes.
    text: &'a str,
}

impl Dialects {
    pub fn new(options: &Options, extension: Option<Extension>, names: Vec<String>) -> Dialects {
        let own = Dialect::new(&options.clone().or_as_written(), extension, names.clone());
        Dialects { foreign: Dialect::new(options, extension, names), own }
    }

    pub fn of(&self, path: &str) -> &Dialect {
        if is_written_by_collet(path) { &self.own } else { &self.foreign }
    }

    pub fn summarise(&self, path: &str, sample: &Sample) -> Result<Summary> {
        if !is_written_by_collet(path) {
            return summarise(&self.foreign, sample);
        }
        let (own, text) = (&self.own, sample.text());
        let first_break = unquoted(text).map(|(_, byte)| byte).find(|byte| b",;\t|\n".contains(byte));
        let delimiter = own.options.delimiter.or(first_break.filter(|&byte| byte != b'\n')).unwrap_or(own.delimiter);
        // If the first row cannot be names, the usual check says which option to set.
        let is_names = cells(text, delimiter).take_while(|cell| cell.is_in_first_row).all(|cell| cell.is_text());
        let has_header = own.options.has_header.or(is_names.then_some(own.has_header));
        let options = Options { delimiter: Some(delimiter), has_header, ..own.options.clone() };
        let summary = summarise(&Dialect { options, names: own.names.clone(), ..*own }, sample)?;

        let mut fields = summary.fields.to_vec();
        for cell in cells(text, delimiter).filter(|cell| !(own.has_header && cell.is_in_first_row) && cell.is_text()) {
            if let Some(field) = fields.get_mut(cell.column).filter(|field| !field.data_type().is_string()) {
                *field = Field::new(field.name(), DataType::Utf8View, true).into();
            }
        }
        Ok(Summary { fields: fields.into(), ..summary })
    }
}

impl Options {
    /// So that no row can be taken for a title, a total or a gap, unless these options say that it is one.
    pub(crate) fn or_as_written(self) -> Options {
        Options {
            skip_rows: self.skip_rows.or(Some(0)),
            skip_after_header: self.skip_after_header.or(Some(0)),
            skip_footer: self.skip_footer.or(Some(0)),
            keep_empty_rows: self.keep_empty_rows.or(Some(true)),
            decimal_separator: self.decimal_separator.or(Some(DecimalSeparator::Point)),
            ..self
        }
    }
}

impl Cell<'_> {
    fn is_text(&self) -> bool {
        !matches!(self.text, "" | "\"\"") && !could_be_value(self.text.as_bytes())
    }
}

/// The bytes outside quotes, and their offsets.
fn unquoted(text: &str) -> impl Iterator<Item = (usize, u8)> {
    let mut is_quoted = false;
    text.bytes().enumerate().filter(move |&(_, byte)| {
        is_quoted ^= byte == b'"';
        !is_quoted
    })
}

fn cells(text: &str, delimiter: u8) -> impl Iterator<Item = Cell<'_>> {
    let (mut start, mut column, mut is_in_first_row) = (0, 0, true);
    unquoted(text).filter(move |&(_, byte)| byte == delimiter || byte == b'\n').map(move |(end, byte)| {
        let cell = Cell { column, is_in_first_row, text: &text[start..end] };
        (start, column) = (end + 1, if byte == b'\n' { 0 } else { column + 1 });
        is_in_first_row &= byte != b'\n';
        cell
    })
}
