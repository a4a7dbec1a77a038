//! Chooses the queries to run, and points their table names at the data.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::data::visible_entries;
use crate::workload::Workload;

pub(crate) struct Query {
    pub name: String,
    pub sql: String,
}

/// The queries in `folder`, or else the workload's own. If `only` names any, just those.
pub(crate) fn load(workload: Workload, folder: Option<&Path>, only: &[String]) -> Result<Vec<Query>> {
    let mut queries = match folder {
        Some(folder) => read(folder)?,
        None => workload.queries().iter().map(|&(name, sql)| Query { name: name.into(), sql: sql.into() }).collect(),
    };
    for wanted in only {
        let (first, last) = (&queries[0].name, &queries[queries.len() - 1].name);
        let known = queries.iter().any(|query| query.is_called(wanted));
        ensure!(known, "there is no query {wanted:?}; the names run from {first} to {last}");
    }
    queries.retain(|query| only.is_empty() || only.iter().any(|wanted| query.is_called(wanted)));
    Ok(queries)
}

fn read(folder: &Path) -> Result<Vec<Query>> {
    let mut queries = Vec::new();
    for path in visible_entries(folder)? {
        if let Some(name) = path.file_name().unwrap_or_default().to_string_lossy().strip_suffix(".sql") {
            let sql = fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?;
            queries.push(Query { name: name.to_owned(), sql });
        }
    }
    ensure!(!queries.is_empty(), "there are no .sql files in {}", folder.display());
    Ok(queries)
}

impl Query {
    /// `q09` is also called `q9` and `9`.
    fn is_called(&self, wanted: &str) -> bool {
        let number = |name: &str| name.trim_start_matches(['q', 'Q']).parse::<u32>().ok();
        self.name == wanted || number(wanted).is_some_and(|wanted| number(&self.name) == Some(wanted))
    }
}

/// Defines, in a `WITH` clause, each of `tables` that the query mentions.
///
/// Such a name hides a table of the same name from this one statement. So the server's catalog is never changed, a
/// run that is killed leaves nothing behind, and runs at different scales can share a server.
pub(crate) fn bind(sql: &str, tables: &[(&str, &str)]) -> String {
    let mentions = |name| sql.split(|c| !is_word(c)).any(|word| word.eq_ignore_ascii_case(name));
    let define = |(name, path): &(&str, &str)| format!("{name} AS (SELECT * FROM '{}')", path.replace('\'', "''"));
    let definitions: Vec<_> = tables.iter().filter(|(name, _)| mentions(name)).map(define).collect();
    if definitions.is_empty() {
        return sql.to_owned();
    }
    let definitions = definitions.join(", ");
    let query = ["explain", "analyze", "verbose"].iter().fold(sql, |rest, word| after(rest, word).unwrap_or(rest));
    let (rest, insertion) = match after(query, "with") {
        Some(rest) => (after(rest, "recursive").unwrap_or(rest), format!(" {definitions}, ")),
        None => (query, format!(" WITH {definitions} ")),
    };
    [&sql[..sql.len() - rest.len()], &insertion, rest].concat()
}

fn is_word(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

/// What follows `keyword`, if that is the first word after any comments.
fn after<'a>(sql: &'a str, keyword: &str) -> Option<&'a str> {
    let mut sql = sql.trim_start();
    while let Some((_, end)) = [("--", "\n"), ("/*", "*/")].iter().find(|(start, _)| sql.starts_with(start)) {
        sql = sql.split_once(end)?.1.trim_start();
    }
    let (word, rest) = sql.split_at(sql.find(|c| !is_word(c))?);
    word.eq_ignore_ascii_case(keyword).then_some(rest)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_picks_queries_by_name_or_number() {
        let names = |only: &[&str]| {
            let only: Vec<_> = only.iter().map(ToString::to_string).collect();
            load(Workload::Tpch, None, &only).map(|all| all.into_iter().map(|query| query.name).collect::<Vec<_>>())
        };
        assert_eq!(names(&["18", "q09", "Q1"]).unwrap(), ["q01", "q09", "q18"]);
        assert_eq!(names(&["23"]).unwrap_err().to_string(), "there is no query \"23\"; the names run from q01 to q22");
    }

    #[test]
    fn tables_are_defined_where_the_grammar_allows() {
        let tables = [("part", "/it's/part"), ("partsupp", "/it's/partsupp")];
        let part = "part AS (SELECT * FROM '/it''s/part')";
        let cases = [
            ("select 1", "select 1".to_owned()),
            ("select * from PART", format!(" WITH {part} select * from PART")),
            ("-- a\n/* b */ With x as (from part) y", format!("-- a\n/* b */ With {part},  x as (from part) y")),
            ("with recursive x as (from part) y", format!("with recursive {part},  x as (from part) y")),
            ("explain analyze from part", format!("explain analyze WITH {part}  from part")),
        ];
        for (sql, bound) in cases {
            assert_eq!(bind(sql, &tables), bound);
        }
    }
}
