//! Delimited text. Each file's sample gives its [`Shape`], by which its rows are then read.

mod cells;
mod grid;
mod layout;
mod own;
mod spelling;

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions, StringViewBuilder};
use arrow::datatypes::{Field, Fields, Schema};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use self::grid::{Grid, Row, Syntax};
use self::layout::summarise;
pub use self::own::Dialects;
use self::spelling::{Convention, Spelling};
use super::text::{Fault, SAMPLE_ADVICE, Window};
use super::text_read::{Place, Rows};
use super::{Extension, FileScan, Options};
use crate::table::Source;

/// How a row that adds up the others begins.
const TOTAL_LABELS: [&str; 9] =
    ["total", "totals", "grand total", "subtotal", "sum", "summe", "gesamt", "totale", "totaal"];

/// What a table's definition and its files' extension say about all its files.
#[derive(Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Dialect {
    pub options: Options,
    /// Used unless an option or the file says otherwise.
    delimiter: u8,
    has_header: bool,
    /// The declared columns, which a file without a header holds in order.
    names: Vec<String>,
}

impl Dialect {
    pub fn new(options: &Options, extension: Option<Extension>, names: Vec<String>) -> Dialect {
        let (delimiter, has_header) = match extension {
            Some(Extension::Tsv) => (b'\t', true),
            Some(Extension::Tbl) => (b'|', false),
            _ => (b',', true),
        };
        Dialect { delimiter, has_header: options.has_header.unwrap_or(has_header), options: options.clone(), names }
    }
}

/// How one file is written.
#[derive(Debug)]
pub struct Shape {
    syntax: Syntax,
    /// The cells in a row, which include empty ones after the last column.
    width: usize,
    /// Where in the text the first row of data starts.
    start: usize,
    /// One for each column.
    spellings: Vec<Spelling>,
    conventions: Vec<Option<Convention>>,
}

impl Shape {
    pub fn delimiter(&self) -> u8 {
        self.syntax.delimiter
    }

    pub fn convention(&self, place: usize) -> Option<Convention> {
        self.conventions[place]
    }

    /// The sign that is dropped from the amounts in the file's column at this place.
    pub fn currency(&self, place: usize) -> Option<char> {
        self.spellings[place].currency
    }
}

pub struct CsvRows<'a> {
    pub dialect: &'a Dialect,
    pub shape: &'a Shape,
    pub scan: &'a FileScan<'a>,
}

impl Rows for CsvRows<'_> {
    fn boundary(&self, bytes: &[u8]) -> Option<usize> {
        self.shape.syntax.boundary(bytes, self.shape.width)
    }

    fn decode(&self, window: &Window, place: Place) -> Result<(Vec<RecordBatch>, usize), Fault> {
        let text = window.text();
        let start = if place.starts_file { self.shape.start.saturating_sub(window.offset) } else { 0 };
        let grid = self.shape.syntax.parse(text, start.min(text.len()))?;
        if window.is_last {
            check_closed(self.shape.syntax, &grid, text)?;
        }
        // Rows that may prove to be the file's last wait for the next window.
        let held = self.dialect.options.skip_footer.unwrap_or(usize::from(!window.is_last));
        let (rows, held) = grid.rows.split_at(self.shape.syntax.without_last(&grid.rows, held).len());
        if window.is_last && place.ends_file {
            check_total(self.dialect, &grid, rows)?;
        }
        check_widths(rows, self.shape.width)?;
        let batches = rows.chunks(self.scan.batch_rows).map(|rows| self.batch(&grid, rows)).try_collect()?;
        Ok((batches, held.first().map_or(grid.rest, |row| row.offset)))
    }
}

impl CsvRows<'_> {
    fn batch(&self, grid: &Grid, rows: &[Row]) -> Result<RecordBatch, Fault> {
        let FileScan { layout, member, columns, .. } = self.scan;
        for (index, row) in (self.shape.spellings.len()..self.shape.width).cartesian_product(rows) {
            let cell = grid.cell(row, index).trim();
            if !cell.is_empty() {
                return Err(Fault::new(
                    row.offset,
                    format!("'{cell:.80}' comes after the last column; {SAMPLE_ADVICE}"),
                ));
            }
        }
        let (mut fields, mut arrays) = (Vec::new(), Vec::new());
        for &wanted in columns.iter().unique() {
            let Source::Stored(place) = member.sources[wanted] else { continue };
            let field = &layout.fields[wanted];
            let array = cells::convert(&column(grid, rows, place), field, self.shape.spellings[place], layout.guessed);
            arrays.push(array.map_err(|(row, cause)| Fault::new(rows[row].offset, cause))?);
            fields.push(Field::new(self.scan.stored_name(wanted), field.data_type().clone(), true));
        }
        let count = RecordBatchOptions::new().with_row_count(Some(rows.len()));
        RecordBatch::try_new_with_options(Arc::new(Schema::new(Fields::from(fields))), arrays, &count)
            .map_err(|cause| Fault::new(rows[0].offset, cause))
    }
}

/// An empty cell is NULL.
fn column(grid: &Grid, rows: &[Row], index: usize) -> ArrayRef {
    let mut cells = StringViewBuilder::with_capacity(rows.len());
    for row in rows {
        cells.append_option(Some(grid.cell(row, index)).filter(|cell| !cell.is_empty()));
    }
    Arc::new(cells.finish())
}

/// `text` ends with a line break, so only a quote can keep its last row open.
fn check_closed(syntax: Syntax, grid: &Grid, text: &str) -> Result<(), Fault> {
    if text[grid.rest..].trim().is_empty() {
        return Ok(());
    }
    let advice = syntax.quote_advice(&text.as_bytes()[grid.rest..]);
    Err(Fault::new(grid.rest, format!("a quote is opened and never closed; {advice}")))
}

fn check_widths(rows: &[Row], width: usize) -> Result<(), Fault> {
    let Some(row) = rows.iter().find(|row| row.width != width) else { return Ok(()) };
    let advice = "check the option delimiter, or set skip_rows for a title or skip_footer for closing lines";
    Err(Fault::new(row.offset, format!("it has {} fields where the first row has {width}; {advice}", row.width)))
}

/// `rows` are the last of their file.
fn check_total(dialect: &Dialect, grid: &Grid, rows: &[Row]) -> Result<(), Fault> {
    let Some(last) = rows.last().filter(|_| dialect.options.skip_footer.is_none()) else { return Ok(()) };
    let is_label = |cell: &str| TOTAL_LABELS.contains(&cell.trim_end_matches(':').to_lowercase().as_str());
    let mut cells = grid.filled(last);
    if cells.next().is_some_and(is_label) && cells.map(spelling::is_number).all_equal_value() == Ok(true) {
        let advice = "set the option skip_footer to the number of such rows, or to 0 if it is data";
        return Err(Fault::new(last.offset, format!("it looks like a total of the rows above; {advice}")));
    }
    Ok(())
}
