//! Rewrites numbers and dates, as people and spreadsheets spell them, in the one form that casts understand.
//!
//! A value that can be read in two ways is never settled by a default.

use std::borrow::Cow;

use chrono::{Month, NaiveDate};
use itertools::Itertools;

use crate::formats::options::{DateOrder, DecimalSeparator};

/// Stand for NULL in a column that is not text.
const MISSING: [&str; 12] =
    ["", "na", "n/a", "null", "none", "\\n", "#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?"];
const CURRENCIES: [char; 5] = ['$', '€', '£', '¥', '₹'];
/// Group digits in any language: no-break spaces and apostrophes.
const GROUP_MARKS: [char; 4] = ['\u{a0}', '\u{202f}', '\'', '\u{2019}'];
/// Two-digit years from this one on are in the 1900s, as in POSIX.
const CENTURY_PIVOT: i32 = 69;

/// What is known of how one column of one file is written.
#[derive(Clone, Copy, Debug)]
pub struct Spelling {
    pub decimal: Option<DecimalSeparator>,
    /// The delimiter is a semicolon, as is usual where the decimal separator is a comma. So `1.234` is in doubt.
    pub commas_are_likely: bool,
    /// The one sign that the column's amounts may have.
    pub currency: Option<char>,
    pub order: Option<DateOrder>,
    /// The order was set as an option, and so can be trusted for two-digit years.
    pub order_is_given: bool,
    /// The column's decimal separator or order is certain, and not assumed or taken from other columns.
    pub is_shown: bool,
}

/// The decimal separator or the date order on which a column's values depend, as the option that would set it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Convention {
    pub option: &'static str,
    pub value: &'static str,
    pub is_shown: bool,
}

pub enum Reading<'a> {
    Missing,
    /// Rewritten, or as it was if it is neither a number nor a date.
    Sure(Cow<'a, str>),
    /// One of its readings, and why there is another.
    Doubtful(String, Doubt),
    /// A number or a date, but not in the column's spelling.
    Misfit,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Doubt {
    Decimal,
    Order,
    /// `(5)` or `5-`, which an accountant means as negative.
    Sign,
}

impl Doubt {
    pub fn explain(self) -> &'static str {
        match self {
            Doubt::Decimal => {
                "can be read in two ways; set the option decimal_separator to '.' or ',', or declare the column TEXT"
            }
            Doubt::Order => {
                "can be read in two ways; set the option date_order to 'DMY', 'MDY' or 'YMD', or declare the column TEXT"
            }
            Doubt::Sign => "may be a negative number; declare the column as a number or as TEXT",
        }
    }
}

impl Spelling {
    /// For a cell of which nothing is known.
    pub const UNKNOWN: Spelling = Spelling {
        decimal: None,
        commas_are_likely: false,
        currency: None,
        order: None,
        order_is_given: false,
        is_shown: false,
    };

    /// Whether `1.234` means what it does in SQL.
    pub fn has_plain_points(self) -> bool {
        self.decimal.map_or(!self.commas_are_likely, |separator| separator == DecimalSeparator::Point)
    }

    pub fn read(self, value: &str) -> Reading<'_> {
        let value = value.trim();
        if is_missing(value) {
            return Reading::Missing;
        }
        if currency(value).is_some_and(|own| Some(own) != self.currency) {
            return Reading::Misfit;
        }
        let bracketed = value.strip_prefix('(').and_then(|inner| inner.strip_suffix(')'));
        let reading = match bracketed.or(value.strip_suffix('-')) {
            Some(unsigned) => self.number(&format!("-{unsigned}")).map(|reading| match reading {
                Reading::Sure(number) => Reading::Doubtful(number.into_owned(), Doubt::Sign),
                other => other,
            }),
            None => self.number(value).or_else(|| self.date(value)),
        };
        reading.unwrap_or(Reading::Sure(value.into()))
    }

    fn number(self, value: &str) -> Option<Reading<'static>> {
        let sure = |number: String| Reading::Sure(number.into());
        let (point, comma) = (number(value, DecimalSeparator::Point), number(value, DecimalSeparator::Comma));
        Some(match (self.decimal, point, comma) {
            (_, None, None) => return None,
            (Some(DecimalSeparator::Point), number, _) | (Some(DecimalSeparator::Comma), _, number) => {
                number.map_or(Reading::Misfit, sure)
            }
            (None, Some(point), comma) if comma.as_ref().is_none_or(|comma| *comma == point) => sure(point),
            (None, Some(point), _) if self.has_plain_points() && !value.contains(',') => sure(point),
            // Such as an address or a version, 10.100.200.
            (None, None, Some(_)) if self.has_plain_points() && !value.contains(',') => Reading::Misfit,
            (None, Some(number), _) | (None, None, Some(number)) => Reading::Doubtful(number, Doubt::Decimal),
        })
    }

    fn date(self, value: &str) -> Option<Reading<'static>> {
        let (day, time) = split_time(value)?;
        let written = WrittenDate::parse(day)?;
        let spell = |date: NaiveDate| format!("{date}{time}");
        let order = self.order.filter(|_| self.order_is_given || !written.has_short_year);
        let dates = written.readings().unique().collect_vec();
        let chosen = order.and_then(|order| written.read(order));
        Some(match (chosen, dates.as_slice()) {
            (_, []) => return None,
            (Some(date), _) => Reading::Sure(spell(date).into()),
            (None, _) if order.is_some() && written.needs_order() => Reading::Misfit,
            (None, [date]) if !written.has_short_year => Reading::Sure(spell(*date).into()),
            (None, [date, ..]) => Reading::Doubtful(spell(*date), Doubt::Order),
        })
    }
}

/// Whether a cell is a number, a date or a boolean in any spelling, and so is no column's name.
pub fn is_value(cell: &str) -> bool {
    is_number(cell)
        || Spelling::UNKNOWN.date(cell).is_some()
        || ["true", "false"].iter().any(|word| word.eq_ignore_ascii_case(cell))
}

pub fn is_number(cell: &str) -> bool {
    Spelling::UNKNOWN.number(cell).is_some()
}

pub fn present<'a>(values: impl Iterator<Item = &'a str>) -> impl Iterator<Item = &'a str> {
    values.map(str::trim).filter(|value| !is_missing(value))
}

fn is_missing(value: &str) -> bool {
    MISSING.iter().any(|marker| marker.eq_ignore_ascii_case(value))
}

fn currency(value: &str) -> Option<char> {
    value.chars().find(|sign| CURRENCIES.contains(sign))
}

/// The currency sign of a column's first amount that has one.
pub fn currency_shown_by<'a>(values: impl Iterator<Item = &'a str>) -> Option<char> {
    present(values).take_while(|value| is_number(value.trim_matches(['(', ')', '-']))).find_map(currency)
}

/// The one decimal separator with which all of a column's values are numbers.
pub fn decimal_shown_by<'a>(values: impl Iterator<Item = &'a str> + Clone, delimiter: u8) -> Option<DecimalSeparator> {
    let values = || present(values.clone());
    let fits = |separator| values().all(|value| number(value, separator).is_some());
    // Where commas separate things, `1,2` is as likely a list.
    let proves_comma = |value: &str| value.contains(',') && (delimiter != b',' || value.contains('.'));
    match (fits(DecimalSeparator::Point), fits(DecimalSeparator::Comma)) {
        (true, false) => Some(DecimalSeparator::Point),
        (false, true) if values().any(proves_comma) => Some(DecimalSeparator::Comma),
        _ => None,
    }
}

/// The one order of day and month in which all of a column's values are dates.
pub fn order_shown_by<'a>(values: impl Iterator<Item = &'a str> + Clone) -> Option<DateOrder> {
    let fits = |order: &DateOrder| {
        present(values.clone()).all(|value| {
            let written = split_time(value).and_then(|(day, _)| WrittenDate::parse(day));
            written.is_some_and(|written| written.needs_order() && written.read(*order).is_some())
        })
    };
    [DateOrder::Dmy, DateOrder::Mdy].into_iter().filter(fits).exactly_one().ok()
}

fn is_digits(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_digit())
}

/// Without a currency sign at either end, and with ASCII for typographic minus signs and full-width digits.
fn plain_characters(value: &str) -> Option<Cow<'_, str>> {
    if value.bytes().all(|byte| byte.is_ascii() && byte != b'$') {
        return Some(value.into());
    }
    let narrow = |wide: char| match wide {
        '\u{2212}' => '-',
        '\u{ff0b}'..='\u{ff19}' => char::from((u32::from(wide) - 0xfee0) as u8),
        other => other,
    };
    let value: String = value.chars().map(narrow).collect();
    let (before, after) = value.split_once(CURRENCIES).unwrap_or((&value, ""));
    (matches!(before, "" | "-" | "+") || after.is_empty())
        .then(|| [before.trim_end(), after.trim_start()].concat().into())
}

/// The number without its groups and with a decimal point.
fn number(value: &str, separator: DecimalSeparator) -> Option<String> {
    let (point, other) = if separator == DecimalSeparator::Point { ('.', ',') } else { (',', '.') };
    let value = &*plain_characters(value)?;
    let unsigned = value.strip_prefix(['-', '+']).unwrap_or(value);
    let sign = &value[..value.len() - unsigned.len()];
    let (digits, exponent) = unsigned.split_at(unsigned.find(['e', 'E']).unwrap_or(unsigned.len()));
    if exponent.get(1..).is_some_and(|power| power.parse::<i16>().is_err()) {
        return None;
    }
    let (whole, fraction) = digits.split_once(point).unwrap_or((digits, ""));
    if !is_digits(fraction) || whole.len() + fraction.len() == 0 {
        return None;
    }
    let point = if whole.len() < digits.len() { "." } else { "" };
    let Some(mark) = whole.chars().find(|c| !c.is_ascii_digit()) else {
        return Some([sign, whole, point, fraction, exponent].concat());
    };
    // Plain spaces with no fraction are as likely a telephone number.
    let is_mark = mark == other || GROUP_MARKS.contains(&mark) || (mark == ' ' && !fraction.is_empty());
    let mut groups = whole.split(mark);
    let leads = groups.next().is_some_and(|lead| matches!(lead.len(), 1..=3) && !lead.starts_with('0'));
    (is_mark && leads && groups.all(|group| group.len() == 3 && is_digits(group)))
        .then(|| [sign, &whole.replace(mark, ""), point, fraction, exponent].concat())
}

/// The date as written, and any time of day as it follows an ISO date.
fn split_time(value: &str) -> Option<(&str, String)> {
    let Some((before, after)) = value.split_once(':') else { return Some((value, String::new())) };
    let (day, hour) = before.rsplit_once([' ', 'T', 't'])?;
    let (minutes, rest) = after.split_at_checked(2)?;
    let (hour, lower) = (hour.parse::<u8>().ok()?, rest.to_ascii_lowercase());
    let (hour, rest) = match ["am", "pm"].iter().position(|half| lower.ends_with(half)) {
        Some(half) if (1..=12).contains(&hour) => (hour % 12 + 12 * half as u8, rest[..rest.len() - 2].trim_end()),
        Some(_) => return None,
        None => (hour, rest),
    };
    let seconds = if rest.starts_with(':') { "" } else { ":00" };
    Some((day, format!("T{hour:02}:{minutes}{seconds}{rest}")))
}

/// Three parts, which are numbers but for perhaps the name of a month.
struct WrittenDate<'a> {
    parts: [&'a str; 3],
    has_short_year: bool,
}

impl<'a> WrittenDate<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        let parts: [&str; 3] = text.split(['/', '-', '.', ' ', ',']).filter(|part| !part.is_empty()).collect_array()?;
        let has_short_year = parts.iter().all(|part| part.len() != 4 || !is_digits(part));
        let between = |mark| text.matches(mark).count() == 2;
        // Without a month's name or a whole year, 1.2.10 is as likely a version and 10-11-12 a code.
        let is_date = !parts.iter().all(|part| is_digits(part))
            || between('/')
            || (!has_short_year && (between('-') || between('.')));
        is_date.then_some(WrittenDate { parts, has_short_year })
    }

    fn needs_order(&self) -> bool {
        self.parts.iter().all(|part| is_digits(part)) && self.parts[0].len() != 4
    }

    fn readings(&self) -> impl Iterator<Item = NaiveDate> {
        [DateOrder::Dmy, DateOrder::Mdy, DateOrder::Ymd].into_iter().filter_map(|order| self.read(order))
    }

    fn read(&self, order: DateOrder) -> Option<NaiveDate> {
        let (year, month, day) = match (order, self.parts) {
            (DateOrder::Dmy, [day, month, year])
            | (DateOrder::Mdy, [month, day, year])
            | (DateOrder::Ymd, [year, month, day]) => (year, month, day),
        };
        let small = |part: &str| part.parse::<u32>().ok().filter(|_| part.len() <= 2 && is_digits(part));
        let year = match (year.len(), year.parse::<i32>().ok().filter(|_| is_digits(year))?) {
            (4, year) => year,
            (2, year) => year + if year < CENTURY_PIVOT { 2000 } else { 1900 },
            _ => return None,
        };
        let month = small(month).or_else(|| Some(month.parse::<Month>().ok()?.number_from_month()))?;
        NaiveDate::from_ymd_opt(year, month, small(day)?)
    }
}
