//! Parses a statement, and refuses one so large or deep that planning it would exhaust a stack or never end.

use std::collections::HashMap;
use std::ops::ControlFlow;

use datafusion::config::SqlParserOptions;
use datafusion::error::DataFusionError;
use datafusion::sql::parser::{CopyToSource, DFParserBuilder, Statement};
use datafusion::sql::sqlparser::ast::{self, Visit, Visitor};
use datafusion::sql::sqlparser::dialect::dialect_from_str;
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::ParserError;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan, Tokenizer};

use crate::Error;

const MAX_SQL_BYTES: usize = 1 << 20;
/// Bounds the depth of what the parser builds. The exact limits below can be checked only on the finished tree.
const MAX_CHAIN_TOKENS: usize = 20_000;
const MAX_EXPRESSION_DEPTH: usize = 1000;
/// SELECTs plus the tables they read, with each use of a CTE or view counted as all that it holds.
const MAX_SIZE: usize = 1000;

/// The size of each CTE or view, by its name in lower case.
pub type Sizes = HashMap<String, usize>;

pub fn parse(sql: &str, options: &SqlParserOptions) -> Result<Statement, Error> {
    if sql.len() > MAX_SQL_BYTES {
        return Err(Error::invalid(format!("the statement is {} bytes long, and the limit is 1 MiB", sql.len())));
    }
    let dialect = dialect_from_str(options.dialect)
        .ok_or_else(|| Error::unsupported(format!("the SQL dialect {} is not supported", options.dialect)))?;
    let tokens = Tokenizer::new(dialect.as_ref(), sql)
        .tokenize_with_location()
        .map_err(|error| DataFusionError::from(ParserError::from(error)))?;
    if longest_chain(&tokens) > MAX_CHAIN_TOKENS {
        return Err(Error::invalid(format!(
            "the statement is too complex: it chains or nests more than {MAX_CHAIN_TOKENS} tokens"
        )));
    }
    let parser = DFParserBuilder::new(tokens).with_dialect(dialect.as_ref());
    let mut statements = parser.with_recursion_limit(options.recursion_limit.get()).build()?.parse_statements()?;
    match (statements.pop_front(), statements.is_empty()) {
        (Some(statement), true) => Ok(statement),
        (Some(_), false) => Err(Error::invalid("send one statement at a time")),
        (None, _) => Err(Error::invalid("the statement is empty")),
    }
}

/// The tokens between one pair of brackets.
#[derive(Default)]
struct Group {
    set_operators: usize,
    /// The tokens since the last comma, and the longest chain in brackets among them.
    item: usize,
    inner: usize,
    longest_item: usize,
}

impl Group {
    fn chain(&self) -> usize {
        self.set_operators + self.longest_item.max(self.item + self.inner)
    }
}

/// An upper bound on the depth of the syntax tree. The parser limits its own recursion, but reads `1 + 1 + ...`
/// and `... UNION ...` in a loop, into a tree of any depth. Lists are flat, so a comma starts the count again.
fn longest_chain(tokens: &[TokenWithSpan]) -> usize {
    let mut outer: Vec<Group> = Vec::new();
    let mut group = Group::default();
    for token in tokens {
        match &token.token {
            Token::Whitespace(_) => {}
            Token::LParen | Token::LBracket | Token::LBrace => outer.push(std::mem::take(&mut group)),
            Token::RParen | Token::RBracket | Token::RBrace => {
                let chain = group.chain();
                group = outer.pop().unwrap_or_default();
                group.item += 1;
                group.inner = group.inner.max(chain);
            }
            Token::Comma => {
                group.longest_item = group.longest_item.max(group.item + group.inner);
                (group.item, group.inner) = (0, 0);
            }
            Token::Word(word)
                if matches!(word.keyword, Keyword::UNION | Keyword::INTERSECT | Keyword::EXCEPT | Keyword::MINUS) =>
            {
                group.set_operators += 1;
            }
            _ => group.item += 1,
        }
    }
    outer.iter().map(|unclosed| unclosed.chain() + 1).sum::<usize>() + group.chain()
}

/// Checks the statement against the limits and returns its size, given the sizes of the views that it reads.
pub fn measure(statement: &Statement, views: Sizes) -> Result<usize, Error> {
    let mut gauge = Gauge { named: views, depth: 0, size: 0, queries: Vec::new() };
    let flow = match statement {
        Statement::Statement(statement) => statement.visit(&mut gauge),
        Statement::Explain(explain) if matches!(*explain.statement, Statement::Explain(_)) => {
            return Err(Error::invalid("EXPLAIN cannot be nested"));
        }
        Statement::Explain(explain) => return measure(&explain.statement, gauge.named),
        Statement::CopyTo(copy) => match &copy.source {
            CopyToSource::Query(query) => query.visit(&mut gauge),
            CopyToSource::Relation(_) => ControlFlow::Continue(()),
        },
        Statement::CreateExternalTable(table) => table
            .columns
            .visit(&mut gauge)
            .continue_value()
            .map_or_else(too_deep, |()| table.order_exprs.visit(&mut gauge)),
        Statement::CreateExternalCatalog(_) | Statement::Reset(_) => ControlFlow::Continue(()),
    };
    flow.break_value().map_or(Ok(gauge.size), Err)
}

struct Gauge {
    named: Sizes,
    depth: usize,
    size: usize,
    queries: Vec<OpenQuery>,
}

/// A query that the visitor is inside.
struct OpenQuery {
    size_before: usize,
    /// The names of its CTEs that are yet to be visited, last first. They are its first subqueries.
    ctes: Vec<String>,
}

impl Gauge {
    fn grow(&mut self, size: usize) -> ControlFlow<Error> {
        self.size += size;
        if self.size <= MAX_SIZE {
            return ControlFlow::Continue(());
        }
        ControlFlow::Break(Error::invalid(format!(
            "the statement is too complex: it has more than {MAX_SIZE} SELECTs and tables, \
             counting each use of a view or CTE in full"
        )))
    }
}

fn too_deep() -> ControlFlow<Error> {
    ControlFlow::Break(Error::invalid(format!(
        "the statement is too complex: an expression is more than {MAX_EXPRESSION_DEPTH} operators deep. \
         A long chain of OR can be written with IN"
    )))
}

impl Visitor for Gauge {
    type Break = Error;

    fn pre_visit_expr(&mut self, _: &ast::Expr) -> ControlFlow<Error> {
        self.depth += 1;
        if self.depth > MAX_EXPRESSION_DEPTH { too_deep() } else { ControlFlow::Continue(()) }
    }

    fn post_visit_expr(&mut self, _: &ast::Expr) -> ControlFlow<Error> {
        self.depth -= 1;
        ControlFlow::Continue(())
    }

    fn pre_visit_query(&mut self, query: &ast::Query) -> ControlFlow<Error> {
        let ctes = query.with.iter().flat_map(|with| &with.cte_tables);
        let ctes = ctes.map(|cte| cte.alias.name.value.to_lowercase()).rev().collect();
        self.queries.push(OpenQuery { size_before: self.size, ctes });
        let mut others = query.pipe_operators.len();
        let mut branches = vec![query.body.as_ref()];
        while let Some(branch) = branches.pop() {
            match branch {
                ast::SetExpr::SetOperation { left, right, .. } => branches.extend([left.as_ref(), right.as_ref()]),
                ast::SetExpr::Query(_) => {}
                _ => others += 1,
            }
        }
        self.grow(others)
    }

    fn post_visit_query(&mut self, _: &ast::Query) -> ControlFlow<Error> {
        if let Some(query) = self.queries.pop()
            && let Some(name) = self.queries.last_mut().and_then(|parent| parent.ctes.pop())
        {
            // A CTE counts where it is used, not where it is defined.
            self.named.insert(name, self.size - query.size_before);
            self.size = query.size_before;
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_table_factor(&mut self, factor: &ast::TableFactor) -> ControlFlow<Error> {
        let named = match factor {
            ast::TableFactor::Derived { .. } | ast::TableFactor::NestedJoin { .. } => Some(0),
            ast::TableFactor::Table { name, .. } => {
                let name = name.0.last().and_then(|part| part.as_ident());
                name.and_then(|name| self.named.get(&name.value.to_lowercase()).copied())
            }
            _ => None,
        };
        self.grow(named.unwrap_or(1))
    }
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;

    fn size(sql: &str) -> Result<usize, String> {
        let sql = sql.to_owned();
        let work = move || measure(&parse(&sql, &SqlParserOptions::default())?, Sizes::from([("v".into(), 10)]));
        let thread = std::thread::Builder::new().stack_size(crate::THREAD_STACK_BYTES).spawn(work).unwrap();
        thread.join().unwrap().map_err(|error| error.to_string())
    }

    #[track_caller]
    fn check_refused(sql: &str, reason: &str) {
        let error = size(sql).unwrap_err();
        assert!(error.contains(reason), "{error}");
    }

    #[test]
    fn each_use_of_a_view_or_cte_counts_in_full() {
        assert_eq!(size("SELECT 1"), Ok(1));
        assert_eq!(size("SELECT * FROM t, (SELECT * FROM V) UNION VALUES (1)"), Ok(14));
        assert_eq!(size("WITH a AS (SELECT * FROM t), b AS (SELECT * FROM a, a) SELECT * FROM b, b"), Ok(11));
    }

    #[test]
    fn long_lists_are_not_deep() {
        assert_eq!(size(&format!("SELECT 1 IN ({})", (0..50_000).join(","))), Ok(1));
        assert_eq!(size(&format!("VALUES {}", ["(-1, NULL)"; 30_000].join(","))), Ok(1));
    }

    #[test]
    fn long_chains_are_refused() {
        assert_eq!(size(&format!("SELECT {}", ["1"; 1000].join("+"))), Ok(1));
        check_refused(&format!("SELECT {}", ["1"; 1001].join("+")), "1000 operators deep");
        check_refused(&format!("SELECT {}", vec!["1"; 100_000].join("+")), "20000 tokens");
        check_refused(&format!("SELECT {}", vec!["f(1,1)"; 100_000].join("+")), "20000 tokens");
        check_refused(&["SELECT 1, 2"; 5000].join(" UNION "), "1000 SELECTs");
        check_refused(&vec!["SELECT 1, 2"; 50_000].join(" UNION "), "20000 tokens");
    }

    #[test]
    fn deep_nesting_is_refused() {
        check_refused(&format!("SELECT {}1{}", "(".repeat(5000), ")".repeat(5000)), "nests too deeply");
        check_refused(&format!("SELECT {}", "(".repeat(100_000)), "20000 tokens");
        check_refused(&format!("{}SELECT 1", "EXPLAIN ".repeat(5000)), "EXPLAIN cannot be nested");
    }

    #[test]
    fn ctes_that_double_are_refused() {
        let ctes = (1..40).map(|n| format!("c{n} AS (SELECT 1 FROM c{0} a, c{0} b)", n - 1)).join(",");
        check_refused(&format!("WITH {ctes} SELECT * FROM c39"), "1000 SELECTs");
    }

    #[test]
    fn a_request_holds_one_statement_of_bounded_length() {
        check_refused(" -- nothing", "empty");
        check_refused("SELECT 1; SELECT 2", "one statement");
        check_refused(&format!("SELECT '{}'", "x".repeat(MAX_SQL_BYTES)), "1 MiB");
    }
}
