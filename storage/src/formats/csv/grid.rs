//! Cuts CSV text into rows and cells, and finds where a row starts in the middle of a file.

use csv_core::{ReadFieldResult, ReadRecordResult, Reader, ReaderBuilder};

use crate::formats::text::Fault;

/// From the middle of a file, text that reads as rows for this long is taken not to be one quoted value.
const LONGEST_LOOKALIKE_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, Debug)]
pub struct Syntax {
    pub delimiter: u8,
    pub quote: Option<u8>,
    /// Inside quotes, makes an ordinary character of a quote or of itself.
    pub escape: Option<u8>,
    /// Spaces follow each delimiter, and are no part of the cell.
    pub padded: bool,
    /// A row of bare delimiters is a row of NULLs, not a gap.
    pub keeps_empty_rows: bool,
    /// The file has one column, so a blank line is how it writes NULL.
    pub keeps_blank_lines: bool,
}

/// The whole rows at the start of some text.
#[derive(Default)]
pub struct Grid {
    cells: String,
    /// Where each cell starts in `cells`, and then where the last one ends.
    bounds: Vec<usize>,
    pub rows: Vec<Row>,
    /// Where the text that holds no whole row starts.
    pub rest: usize,
}

#[derive(Clone, Copy)]
pub struct Row {
    /// Its place in the text.
    pub offset: usize,
    pub width: usize,
    pub is_blank: bool,
    first: usize,
}

impl Grid {
    pub fn cell(&self, row: &Row, column: usize) -> &str {
        &self.cells[self.bounds[row.first + column]..self.bounds[row.first + column + 1]]
    }

    /// The row's cells, trimmed.
    pub fn words(&self, row: &Row) -> impl DoubleEndedIterator<Item = &str> + Clone {
        let row = *row;
        (0..row.width).map(move |column| self.cell(&row, column).trim())
    }

    pub fn filled(&self, row: &Row) -> impl Iterator<Item = &str> + Clone {
        self.words(row).filter(|word| !word.is_empty())
    }
}

impl Syntax {
    fn reader(self) -> Reader {
        let quote = self.quote.unwrap_or(b'"');
        ReaderBuilder::new()
            .delimiter(self.delimiter)
            .quote(quote)
            .quoting(self.quote.is_some())
            .escape(self.escape)
            .build()
    }

    /// `rows` without the last `count`, and without blank lines that end them, which any editor may leave.
    pub fn without_last(self, rows: &[Row], count: usize) -> &[Row] {
        let end =
            |rows: &[Row]| rows.iter().rposition(|row| self.keeps_empty_rows || !row.is_blank).map_or(0, |at| at + 1);
        &rows[..end(&rows[..end(rows).saturating_sub(count)])]
    }

    /// Reads `text` from `start`, where a row begins.
    pub fn parse(self, text: &str, start: usize) -> Result<Grid, Fault> {
        let (bytes, mut reader) = (text.as_bytes(), self.reader());
        let mut cells = vec![0; bytes.len() - start];
        let mut grid = Grid { bounds: vec![0], rest: start, ..Grid::default() };
        let skip = |at: usize, what: &[u8]| at + bytes[at..].iter().take_while(|byte| what.contains(byte)).count();
        let (mut at, mut written) = (start, 0);
        'rows: loop {
            let breaks = at..skip(at, b"\r\n");
            at = breaks.end;
            for offset in breaks.filter(|&at| self.keeps_blank_lines && !bytes[..=at].ends_with(b"\r\n")) {
                grid.rows.push(Row { offset, width: 1, is_blank: true, first: grid.bounds.len() - 1 });
                grid.bounds.push(written);
            }
            grid.rest = at;
            let first = grid.bounds.len() - 1;
            loop {
                at = if self.padded { skip(at, b" ") } else { at };
                if at == bytes.len() {
                    break 'rows;
                }
                let (outcome, read, mut wrote) = reader.read_field(&bytes[at..], &mut cells[written..]);
                let ReadFieldResult::Field { record_end } = outcome else { break 'rows };
                // The reader would drop the quotes without a word, and with a stray one it can merge rows.
                if Some(bytes[at]) == self.quote {
                    let quoted = &bytes[at..at + read - 1];
                    wrote = self.unquote(quoted, &mut cells[written..]).ok_or_else(|| {
                        let cause =
                            "a quoted value goes on after its closing quote, or has a quote that is not doubled";
                        Fault::new(at, format!("{cause}; {}", self.quote_advice(quoted)))
                    })?;
                }
                (at, written) = (at + read, written + wrote);
                grid.bounds.push(written);
                if record_end {
                    break;
                }
            }
            let (width, is_blank) = (grid.bounds.len() - 1 - first, self.is_gap(&bytes[grid.rest..at]));
            if !is_blank || (self.keeps_blank_lines && width == 1) {
                grid.rows.push(Row { offset: grid.rest, width, is_blank, first });
            }
        }
        cells.truncate(written);
        grid.cells = String::from_utf8(cells).map_err(|cause| Fault::new(start, cause))?;
        Ok(grid)
    }

    /// Writes the value of a field that starts with a quote, and gives its length. `None` if a quote is astray.
    fn unquote(self, quoted: &[u8], value: &mut [u8]) -> Option<usize> {
        let (quote, mut rest, mut length) = (quoted[0], &quoted[1..], 0);
        let escape = self.escape.unwrap_or(quote);
        loop {
            let at = memchr::memchr2(quote, escape, rest)?;
            value[length..length + at].copy_from_slice(&rest[..at]);
            length += at;
            (value[length], rest) = match &rest[at..] {
                [last] => return (*last == quote).then_some(length),
                [mark, next, rest @ ..] if next == mark || *next == quote => (*next, rest),
                // As in a Windows path.
                [mark, rest @ ..] if *mark != quote => (*mark, rest),
                _ => return None,
            };
            length += 1;
        }
    }

    /// What to do about `text`, whose quotes do not pair up.
    pub fn quote_advice(self, text: &[u8]) -> &'static str {
        match self.escape.is_none() && text.windows(2).any(|pair| pair[0] == b'\\' && Some(pair[1]) == self.quote) {
            true => r"if a backslash escapes quotes in this file, set OPTIONS ('escape' '\')",
            false => "if quotes are ordinary characters in this file, set OPTIONS ('quote' 'none')",
        }
    }

    fn is_gap(self, line: &[u8]) -> bool {
        line.iter()
            .all(|&byte| if byte == self.delimiter { !self.keeps_empty_rows } else { byte.is_ascii_whitespace() })
    }

    /// A line break is either inside quotes or between rows. Both readings are followed until they agree that a row
    /// ends, which the first quoted value brings about, or until one of them is ruled out.
    pub fn boundary(self, bytes: &[u8], width: usize) -> Option<usize> {
        let mut lines = bytes.split_inclusive(|&byte| byte == b'\n').take_while(|line| line.ends_with(b"\n"));
        let mut at = lines.next()?.len();
        let new = |is_partial| Reading { reader: self.reader(), is_partial, open_bytes: 0, cells: 0, misfit: false };
        let mut readings = vec![new(false)];
        if let Some(quote) = self.quote {
            readings.push(new(true));
            readings[1].follow(self, &[quote], width);
        }
        for line in lines {
            at += line.len();
            readings.iter_mut().for_each(|reading| reading.follow(self, line, width));
            let misfit = readings.iter().position(|reading| reading.misfit);
            let endless = || readings.iter().position(|reading| reading.open_bytes > LONGEST_LOOKALIKE_BYTES);
            if let (Some(wrong), 2) = (misfit.or_else(endless), readings.len()) {
                readings.remove(wrong);
            }
            // Blank lines stay with what follows them, which shows whether they are rows.
            let must_go_on = self.keeps_blank_lines && self.is_gap(line);
            if !must_go_on && readings.iter().all(|reading| reading.open_bytes == 0) {
                return Some(at);
            }
        }
        None
    }
}

/// One way to read text whose start is unknown.
struct Reading {
    reader: Reader,
    /// The current row began before the text.
    is_partial: bool,
    /// The size so far of a row that has not ended.
    open_bytes: usize,
    cells: usize,
    /// A row had the wrong number of cells.
    misfit: bool,
}

impl Reading {
    fn follow(&mut self, syntax: Syntax, mut line: &[u8], width: usize) {
        let (mut text, mut ends) = ([0; 256], [0; 32]);
        let is_gap = syntax.is_gap(line);
        while !line.is_empty() && (self.open_bytes > 0 || !line.iter().all(|byte| b"\r\n".contains(byte))) {
            let (outcome, read, _, cells) = self.reader.read_record(line, &mut text, &mut ends);
            line = &line[read..];
            self.open_bytes += read;
            self.cells += cells;
            if outcome == ReadRecordResult::Record {
                self.misfit |= !self.is_partial && !is_gap && self.cells != width;
                (self.is_partial, self.open_bytes, self.cells) = (false, 0, 0);
            }
        }
    }
}
