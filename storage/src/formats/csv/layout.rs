//! Works out from a sample how a CSV file is laid out: its delimiter, its header, and which rows are data.
//!
//! What the sample proves is accepted. What it leaves in doubt is an error that names the option which settles it.

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::{DataType, Field, Fields};
use csv_nose::Sniffer;
use datafusion::common::Result;
use itertools::{Itertools, izip};

use super::grid::{Grid, Row, Syntax};
use super::spelling::{is_value, present};
use super::{Dialect, Shape, cells, check_closed, check_total, check_widths, column};
use crate::formats::Summary;
use crate::formats::options::Quote;
use crate::formats::text::{self, Fault, Sample};

const COMMON_DELIMITERS: [u8; 4] = *b",;\t|";
/// The delimiter and the header are looked for in this many lines.
const HEAD_LINES: usize = 64;
const HEAD_BYTES: usize = 64 << 10;
/// One number under a word is as likely chance as a column under its name.
const PROVING_VALUES: usize = 2;

pub fn summarise(dialect: &Dialect, sample: &Sample) -> Result<Summary> {
    let locate = |fault| sample.locate(fault);
    let (syntax, grid) = parse(dialect, sample).map_err(locate)?;
    let options = &dialect.options;
    let footer = if sample.is_whole_file { options.skip_footer.unwrap_or(0) } else { 0 };
    let rows = syntax.without_last(&grid.rows, footer);
    let Some(first) = rows.first() else { return sample.summary(Fields::empty(), 0, usize::MAX) };
    let header = dialect.has_header.then_some(first);
    let skipped = header.map_or(0, |_| options.skip_after_header.unwrap_or(0).saturating_add(1));
    let body = rows.get(skipped..).unwrap_or_default();

    // A delimiter may end each row but not the header.
    let ends_early = |row: &Row| row.width == first.width + 1 && grid.cell(row, first.width).is_empty();
    let width = first.width + usize::from(!body.is_empty() && body.iter().all(ends_early));
    text::check_width(first.width - 1)?;
    if sample.is_whole_file {
        check_total(dialect, &grid, body).map_err(locate)?;
    }
    check_widths(body, width).map_err(locate)?;
    let mut columns = (0..width).map(|index| column(&grid, body, index)).collect_vec();
    let is_filler = |index: usize| {
        let is_unnamed = match header {
            Some(header) => grid.words(header).nth(index).is_none_or(str::is_empty),
            None => index >= dialect.names.len() && (index + 1 == width || !dialect.names.is_empty()),
        };
        is_unnamed && columns[index].null_count() == body.len()
    };
    columns.truncate(width - (1..width).rev().take_while(|&index| is_filler(index)).count());

    let (types, spellings): (Vec<_>, Vec<_>) = cells::infer(&columns, options, syntax.delimiter).into_iter().unzip();
    if let Some(header) = header {
        check_header(dialect, &grid, header, body, &types).map_err(locate)?;
        check_units(dialect, body, &columns, &types, syntax.delimiter).map_err(locate)?;
    }
    let names = names(dialect, &grid, first, columns.len()).map_err(locate)?;
    let conventions = izip!(&columns, &types, &spellings)
        .map(|(column, data_type, spelling)| cells::convention(column, data_type, *spelling, sample.is_whole_file))
        .collect();
    let fields = names.into_iter().zip(types).map(|(name, data_type)| Field::new(name, data_type, true)).collect();
    let shape =
        Shape { syntax, width, start: body.first().map_or(grid.rest, |row| row.offset), spellings, conventions };
    let unsplit = if syntax.padded || options.skip_footer > Some(0) { usize::MAX } else { shape.start };
    Ok(Summary { csv: Some(shape), ..sample.summary(fields, body.len(), unsplit)? })
}

/// The sample's rows from the header on.
fn parse(dialect: &Dialect, sample: &Sample) -> Result<(Syntax, Grid), Fault> {
    let (text, options) = (sample.text(), &dialect.options);
    let mut start = after_lines(text, 0, options.skip_rows.unwrap_or(0));
    let second = after_lines(text, start, 1);
    // Excel's way to name the delimiter.
    let named = match text[start..second].trim_end_matches(['\r', '\n']).trim_matches('"').as_bytes() {
        [b's' | b'S', b'e' | b'E', b'p' | b'P', b'=', delimiter] => Some(*delimiter),
        _ => None,
    };
    start = named.map_or(start, |_| second);
    let head = &text[..after_lines(text, start, HEAD_LINES)];
    let mut syntax = Syntax {
        delimiter: dialect.delimiter,
        quote: match options.quote {
            None => Some(b'"'),
            Some(Quote::Character(quote)) => Some(quote),
            Some(Quote::Never) => None,
        },
        escape: options.escape,
        padded: false,
        keeps_blank_lines: false,
        keeps_empty_rows: options.keep_empty_rows.unwrap_or(false),
    };
    syntax.delimiter = options.delimiter.or(named).map_or_else(|| find_delimiter(syntax, head, start), Ok)?;
    if dialect.has_header {
        let padded = Syntax { padded: true, ..syntax };
        if options.skip_rows.is_none() {
            start = find_header(&padded.parse(head, start).unwrap_or_default(), head)?.unwrap_or(start);
        }
        let line = text[start..].trim_start_matches(['\r', '\n']).split(['\r', '\n']).next().unwrap_or_default();
        let names = line.split(char::from(syntax.delimiter)).skip(1).filter(|name| !name.is_empty());
        syntax.padded = names.map(|name| name.starts_with(' ')).all_equal_value() == Ok(true);
    }
    let mut grid = syntax.parse(text, start)?;
    if options.keep_empty_rows != Some(false) && grid.rows.iter().take(2).all(|row| row.width == 1) {
        syntax.keeps_blank_lines = true;
        let start = if dialect.has_header { grid.rows.first().map_or(grid.rest, |row| row.offset) } else { start };
        grid = syntax.parse(text, start)?;
    }
    if sample.is_whole_file {
        check_closed(syntax, &grid, text)?;
    }
    Ok((syntax, grid))
}

/// Where the text goes on, `count` lines after `start`.
fn after_lines(text: &str, start: usize, count: usize) -> usize {
    let breaks = text[start..].match_indices(['\r', '\n']).map(|(at, _)| start + at + 1);
    let ends = breaks.filter(|&end| !text[end - 1..].starts_with("\r\n"));
    std::iter::once(start).chain(ends).nth(count).unwrap_or(text.len())
}

/// Sniffing is slow beside reading a small file, so it is left for files that the extension's delimiter does not fit.
fn find_delimiter(default: Syntax, head: &str, start: usize) -> Result<u8, Fault> {
    let grid = |delimiter| Syntax { delimiter, padded: true, ..default }.parse(head, start).unwrap_or_default();
    let even_width = |delimiter| grid(delimiter).rows.iter().map(|row| row.width).all_equal_value().unwrap_or(0);
    let is_candidate = |other: &u8| *other != default.delimiter && head.as_bytes()[start..].contains(other);
    let others = COMMON_DELIMITERS.into_iter().filter(is_candidate).collect_vec();
    let doubt = |other: u8| {
        let (other, own) = (other.escape_ascii(), default.delimiter.escape_ascii());
        Err(Fault::new(start, format!("its fields may be separated by '{other}' or '{own}'; set the option delimiter")))
    };
    if others.is_empty() {
        return Ok(default.delimiter);
    }
    if let width @ 2.. = even_width(default.delimiter) {
        // An extension that names another delimiter than the comma is good evidence.
        let rival = others.into_iter().find(|&other| default.delimiter == b',' && even_width(other) >= width);
        return rival.map_or(Ok(default.delimiter), doubt);
    }
    let lines = &head.as_bytes()[start..head.floor_char_boundary(start + HEAD_BYTES)];
    let sniffed = Sniffer::new().sniff_bytes(lines).map(|found| found.dialect.delimiter);
    let splits = |delimiter: &u8| usual_width(&grid(*delimiter).rows) > 1;
    match sniffed.ok().filter(|found| COMMON_DELIMITERS.contains(found) && splits(found)) {
        Some(found) => Ok(found),
        None if splits(&default.delimiter) => Ok(default.delimiter),
        None => others.into_iter().find(splits).map_or(Ok(default.delimiter), doubt),
    }
}

/// The commonest width, and the greatest of those that are equally common.
fn usual_width(rows: &[Row]) -> usize {
    let counts = rows.iter().map(|row| row.width).counts();
    counts.into_iter().max_by_key(|&(width, count)| (count, width)).map_or(0, |(width, _)| width)
}

/// Where the header starts, if there is a title above it and the rows prove as much.
fn find_header(grid: &Grid, text: &str) -> Result<Option<usize>, Fault> {
    let width = usual_width(&grid.rows);
    // A header of two columns may leave the first, an index, unnamed.
    let names_index = |row: &Row| row.width == 2 && grid.cell(row, 0).is_empty();
    // A header may lack the delimiter that ends each row.
    let has_trailing_delimiter = grid.rows.iter().skip(1).all(|row| grid.words(row).next_back() == Some(""));
    let is_short = |row: &Row| row.width + usize::from(has_trailing_delimiter) < width;
    let is_title = |row: &Row| is_short(row) || (grid.filled(row).count() <= 1 && !names_index(row));
    let (titles, rest) = grid.rows.split_at(grid.rows.iter().take_while(|row| is_title(row)).count());
    let ([.., title], [header, body @ ..]) = (titles, rest) else { return Ok(None) };
    let above = &text[title.offset..header.offset];
    let stands_apart = text::line_breaks(above) > 1 || (above.starts_with('#') && title.width < width);
    let has_values_below = body.first().is_some_and(|row| grid.filled(row).any(is_value));
    if grid.filled(header).any(is_value) || !(stands_apart || has_values_below) {
        return Ok(None);
    }
    let names_values = |column: usize| {
        let cells = || present(body.iter().filter(|row| column < row.width).map(|row| grid.cell(row, column)));
        cells().count() >= PROVING_VALUES && cells().all(is_value)
    };
    // A header over rows that have too many fields.
    let may_be_header = |row: &Row| grid.filled(row).count() > 1 && !text[row.offset..].starts_with("# ");
    // A header, and rows whose other cells are empty.
    let may_be_rows = titles.len() > 1 && !titles.iter().any(is_short);
    if !titles.iter().any(may_be_header) && (stands_apart || (!may_be_rows && (0..header.width).any(names_values))) {
        return Ok(Some(header.offset));
    }
    let cause = "it may be a title or the header; set the option skip_rows to the number of lines above the header, \
                 or to 0 if this is the header, and check the option delimiter";
    Err(Fault::new(titles[0].offset, cause))
}

fn names(dialect: &Dialect, grid: &Grid, first: &Row, count: usize) -> Result<Vec<String>, Fault> {
    let numbered = |index: usize| format!("column_{}", index + 1);
    let name = |(index, name): (usize, &str)| if name.is_empty() { numbered(index) } else { name.to_owned() };
    match dialect.names.len() {
        _ if dialect.has_header => Ok(grid.words(first).take(count).enumerate().map(name).collect()),
        0 => Ok((0..count).map(numbered).collect()),
        declared if declared == count => Ok(dialect.names.clone()),
        declared => Err(Fault::new(first.offset, format!("it has {count} fields, but the table declares {declared}"))),
    }
}

fn check_header(dialect: &Dialect, grid: &Grid, header: &Row, body: &[Row], types: &[DataType]) -> Result<(), Fault> {
    if dialect.options.has_header.is_some() {
        return Ok(());
    }
    let fault = |row: &Row, cause| Err(Fault::new(row.offset, cause));
    let cells = grid.words(header).zip(types).collect_vec();
    // Only a column that is not text can show whether its first cell is a name or a value.
    let shows_value = |&(name, data_type): &(&str, &DataType)| match data_type {
        _ if name.is_empty() || data_type.is_string() => None,
        DataType::Null => is_value(name).then_some(true),
        _ => Some(is_value(name)),
    };
    if cells.iter().filter_map(shows_value).all_equal_value() == Ok(true) {
        return fault(header, "it looks like data, not a header; set the option has_header to say which");
    }
    // The first column is often an index with no name. A header read as a row makes every column text.
    let has_unnamed_values = cells.iter().skip(1).any(|(name, data_type)| name.is_empty() && !data_type.is_null());
    let may_be_title = has_unnamed_values && dialect.options.skip_rows != Some(0);
    if may_be_title && types.iter().all(|data_type| data_type.is_string() || data_type.is_null()) {
        let cause = "it looks like a title; set the option skip_rows to the number of lines above the header, \
                     or has_header to 'true' if this is the header";
        return fault(header, cause);
    }
    match body.iter().find(|row| row.width > 1 && grid.words(row).eq(grid.words(header))) {
        Some(row) => fault(row, "it repeats the header; remove it, or set the option has_header to read it as data"),
        None => Ok(()),
    }
}

/// Refuses a first row, such as one of units, that alone makes text of every column of numbers and dates.
fn check_units(
    dialect: &Dialect,
    body: &[Row],
    columns: &[ArrayRef],
    types: &[DataType],
    delimiter: u8,
) -> Result<(), Fault> {
    let blanks = body.iter().take_while(|row| row.is_blank).count();
    let body = &body[blanks..];
    if dialect.options.skip_after_header.is_some() || !dialect.names.is_empty() || body.len() < 3 {
        return Ok(());
    }
    let first = |column: &ArrayRef| column.as_string_view().value(blanks).trim().to_owned();
    if columns.iter().any(|column| is_value(&first(column))) {
        return Ok(());
    }
    let texts = columns.iter().zip(types).filter(|(_, data_type)| data_type.is_string());
    let below = texts.map(|(column, _)| column.slice(blanks + 1, body.len() - 1)).collect_vec();
    if cells::infer(&below, &dialect.options, delimiter).iter().all(|(below, _)| below.is_string() || below.is_null()) {
        return Ok(());
    }
    let cause = "it looks like units or a second header, not data; \
                 set the option skip_after_header to the number of such rows, or to 0 if it is data";
    Err(Fault::new(body[0].offset, cause))
}
