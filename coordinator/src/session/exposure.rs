//! Finds the tables whose full list of columns decides what a statement means.
//!
//! Some of a table's files may show fewer columns than all do, or in another order. That is harmless where each column
//! is asked for by a name that those files have. It is not where `*` is used by position or stored, nor where a name
//! that they lack finds something else. This errs towards saying so, which costs only the opening of more files.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::ops::ControlFlow;

use arrow::datatypes::{Schema, SchemaRef};
use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast::{
    self, Distinct, Expr, FunctionArguments, GroupByExpr, Ident, JoinConstraint, JoinOperator, ObjectName, OrderByKind,
    Query, Select, SelectItem, SelectItemQualifiedWildcardKind, SetExpr, TableAlias, TableFactor, TableWithJoins,
    Visit, Visitor,
};
use itertools::Itertools;

/// What a statement and its views do with the columns of relations, which are named in lower case.
#[derive(Default)]
pub struct Exposure {
    /// The relations whose columns are used by position, or all at once.
    positional: Vec<String>,
    /// For a view or a CTE, the relations whose columns it hands on with `*`.
    handed_on: HashMap<String, Vec<String>>,
    scopes: Vec<Scope>,
}

struct Scope {
    sources: Vec<Source>,
    outer: Option<usize>,
    names: HashSet<Name>,
}

/// A relation whose columns are all in scope.
struct Source {
    relation: String,
    qualifier: String,
}

#[derive(PartialEq, Eq, Hash)]
struct Name {
    qualifier: Option<String>,
    column: String,
    is_quoted: bool,
}

impl Exposure {
    /// `is_write` says that the statement's rows are stored.
    pub fn add(&mut self, statement: &Statement, is_write: bool) {
        match statement {
            Statement::Statement(statement) => {
                let mut walk = Walk { found: self, is_write, scope: None, output_names: HashSet::new() };
                let ControlFlow::Continue(()) = statement.visit(&mut walk);
            }
            Statement::Explain(explain) => self.add(&explain.statement, is_write),
            _ => {}
        }
    }

    /// Whether the statement could mean something else if `table` had more columns than `own`, or in another order.
    /// `schemas` has those of the statement's tables and views.
    pub fn depends_on(&self, table: &str, own: &Schema, schemas: &HashMap<String, SchemaRef>) -> bool {
        let table = table.to_lowercase();
        if self.behind(&self.positional).contains(&table) {
            return true;
        }
        let spells = |schema: &Schema, name: &Name| schema.column_with_name(&name.column).is_some();
        // Another letter case counts only where the exact name is nowhere to be found.
        let has = |schema: &Schema, name: &Name| {
            let fits = schema.fields().iter().any(|field| field.name().to_lowercase() == name.column);
            spells(schema, name) || (fits && !name.is_quoted && !schemas.values().any(|other| spells(other, name)))
        };
        let relations = |source: &Source| self.behind(std::slice::from_ref(&source.relation));
        let reach = self.scopes.iter().map(|scope| scope.sources.iter().map(relations).collect_vec()).collect_vec();
        let passes_over_table = |innermost: usize, name: &Name| {
            for scope in std::iter::successors(Some(innermost), |&scope| self.scopes[scope].outer) {
                let sources = self.scopes[scope].sources.iter().zip(&reach[scope]);
                let mut visible = sources
                    .filter(|(source, _)| name.qualifier.as_ref().is_none_or(|written| *written == source.qualifier))
                    .flat_map(|(_, relations)| relations);
                if visible.clone().contains(&table) {
                    return !has(own, name);
                }
                if visible.any(|relation| schemas.get(relation).is_some_and(|schema| has(schema, name))) {
                    break;
                }
            }
            false
        };
        self.scopes.iter().enumerate().any(|(index, it)| it.names.iter().any(|name| passes_over_table(index, name)))
    }

    /// These relations, and all whose columns they hand on.
    fn behind(&self, relations: &[String]) -> HashSet<String> {
        let (mut found, mut waiting) = (HashSet::new(), relations.iter().collect_vec());
        while let Some(relation) = waiting.pop() {
            if found.insert(relation.clone()) {
                waiting.extend(self.handed_on.get(relation).into_iter().flatten());
            }
        }
        found
    }
}

struct Walk<'a> {
    found: &'a mut Exposure,
    is_write: bool,
    scope: Option<usize>,
    /// The keys of `ORDER BY` that are a select alias, which there comes before any column.
    output_names: HashSet<*const Expr>,
}

impl Walk<'_> {
    fn enter(&mut self, sources: Vec<Source>) {
        self.found.scopes.push(Scope { sources, outer: self.scope, names: HashSet::new() });
        self.scope = Some(self.found.scopes.len() - 1);
    }

    fn leave(&mut self) -> ControlFlow<Infallible> {
        self.scope = self.scope.and_then(|scope| self.found.scopes[scope].outer);
        ControlFlow::Continue(())
    }

    fn name(&mut self, qualifier: Option<&Ident>, column: &Ident) {
        let Some(scope) = self.scope else { return };
        let is_quoted = column.quote_style.is_some();
        let column = if is_quoted { column.value.clone() } else { lower(column) };
        self.found.scopes[scope].names.insert(Name { qualifier: qualifier.map(lower), column, is_quoted });
    }

    fn by_position(&mut self, body: &SetExpr) {
        self.found.positional.extend(starred(body));
    }

    fn define(&mut self, name: String, query: &Query, renames_columns: bool) {
        self.found.handed_on.entry(name).or_default().extend(starred(&query.body));
        if renames_columns {
            self.by_position(&query.body);
        }
    }

    fn joins(&mut self, from: &TableWithJoins) {
        for join in &from.joins {
            match constraint(&join.join_operator) {
                Some(JoinConstraint::Natural) => self.found.positional.extend(relations(joined(from))),
                Some(JoinConstraint::Using(names)) => {
                    names.iter().filter_map(last).for_each(|column| self.name(None, column));
                }
                _ => {}
            }
        }
    }
}

impl Visitor for Walk<'_> {
    type Break = Infallible;

    fn pre_visit_statement(&mut self, statement: &ast::Statement) -> ControlFlow<Infallible> {
        if let ast::Statement::CreateView(view) = statement {
            self.define(last_lower(&view.name), &view.query, !view.columns.is_empty());
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_query(&mut self, query: &Query) -> ControlFlow<Infallible> {
        for cte in query.with.iter().flat_map(|with| &with.cte_tables) {
            self.define(lower(&cte.alias.name), &cte.query, !cte.alias.columns.is_empty());
        }
        let (keys, sorts_by_all) = match query.order_by.as_ref().map(|order| &order.kind) {
            Some(OrderByKind::Expressions(keys)) => (keys.iter().map(|key| &key.expr).collect_vec(), false),
            other => (Vec::new(), other.is_some()),
        };
        let is_set_operation = matches!(*query.body, SetExpr::SetOperation { .. });
        let is_stored = self.is_write && self.scope.is_none();
        if is_stored || is_set_operation || sorts_by_all || keys.iter().any(|it| is_place(it)) {
            self.by_position(&query.body);
        }
        // Each step of a pipe has a scope of its own, and these are not followed.
        if !query.pipe_operators.is_empty() {
            ast::visit_relations(query, |name| {
                self.found.positional.push(last_lower(name));
                ControlFlow::<Infallible>::Continue(())
            })?;
        }
        let select = query.body.as_select();
        let is_alias = |key: &&Expr| {
            select.iter().flat_map(|select| &select.projection).any(|item| match (item, key) {
                (SelectItem::ExprWithAlias { alias, .. }, Expr::Identifier(name)) => alias == name,
                _ => false,
            })
        };
        self.output_names.extend(keys.into_iter().filter(is_alias).map(std::ptr::from_ref));
        // `ORDER BY` is no part of the `SELECT`, but sees its tables.
        self.enter(select.map(sources).unwrap_or_default());
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, _: &Query) -> ControlFlow<Infallible> {
        self.leave()
    }

    fn pre_visit_select(&mut self, select: &Select) -> ControlFlow<Infallible> {
        self.enter(sources(select));
        select.from.iter().for_each(|from| self.joins(from));
        if matches!(&select.group_by, GroupByExpr::Expressions(keys, _) if keys.iter().any(is_place))
            || matches!(&select.distinct, Some(Distinct::On(keys)) if keys.iter().any(is_place))
        {
            self.found.positional.extend(starred_by(select));
        }
        ControlFlow::Continue(())
    }

    fn post_visit_select(&mut self, _: &Select) -> ControlFlow<Infallible> {
        self.leave()
    }

    fn pre_visit_table_factor(&mut self, factor: &TableFactor) -> ControlFlow<Infallible> {
        if alias(factor).is_some_and(|alias| !alias.columns.is_empty()) {
            self.found.positional.extend(relations(sources_of(factor)));
        }
        if let TableFactor::NestedJoin { table_with_joins, .. } = factor {
            self.joins(table_with_joins);
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &Expr) -> ControlFlow<Infallible> {
        match expr {
            Expr::Identifier(column) if !self.output_names.contains(&std::ptr::from_ref(expr)) => {
                self.name(None, column);
            }
            Expr::CompoundIdentifier(parts) => {
                parts.iter().tuple_windows().for_each(|(qualifier, column)| self.name(Some(qualifier), column));
            }
            Expr::Subquery(query)
            | Expr::InSubquery { subquery: query, .. }
            | Expr::Function(ast::Function { args: FunctionArguments::Subquery(query), .. }) => {
                self.by_position(&query.body);
            }
            _ => {}
        }
        ControlFlow::Continue(())
    }
}

fn lower(ident: &Ident) -> String {
    ident.value.to_lowercase()
}

fn last(name: &ObjectName) -> Option<&Ident> {
    name.0.last()?.as_ident()
}

fn last_lower(name: &ObjectName) -> String {
    last(name).map(lower).unwrap_or_default()
}

/// As in `ORDER BY 1`.
fn is_place(key: &Expr) -> bool {
    match key {
        Expr::Nested(inner) => is_place(inner),
        other => matches!(other, Expr::Value(_)),
    }
}

fn constraint(operator: &JoinOperator) -> Option<&JoinConstraint> {
    use JoinOperator::*;
    match operator {
        Join(it) | Inner(it) | Left(it) | LeftOuter(it) | Right(it) | RightOuter(it) | FullOuter(it) | Semi(it)
        | LeftSemi(it) | RightSemi(it) | Anti(it) | LeftAnti(it) | RightAnti(it) => Some(it),
        _ => None,
    }
}

fn alias(factor: &TableFactor) -> Option<&TableAlias> {
    match factor {
        TableFactor::Table { alias, .. }
        | TableFactor::Derived { alias, .. }
        | TableFactor::NestedJoin { alias, .. } => alias.as_ref(),
        _ => None,
    }
}

fn relations(sources: impl IntoIterator<Item = Source>) -> Vec<String> {
    sources.into_iter().map(|source| source.relation).collect()
}

fn sources(select: &Select) -> Vec<Source> {
    select.from.iter().flat_map(joined).collect()
}

fn joined(from: &TableWithJoins) -> Vec<Source> {
    std::iter::once(&from.relation).chain(from.joins.iter().map(|join| &join.relation)).flat_map(sources_of).collect()
}

fn sources_of(factor: &TableFactor) -> Vec<Source> {
    let plain = |relation: String| Source { qualifier: relation.clone(), relation };
    let mut sources = match factor {
        TableFactor::Table { name, .. } => vec![plain(last_lower(name))],
        TableFactor::Derived { subquery, .. } => starred(&subquery.body).into_iter().map(plain).collect(),
        TableFactor::NestedJoin { table_with_joins, .. } => joined(table_with_joins),
        _ => Vec::new(),
    };
    if let Some(alias) = alias(factor) {
        sources.iter_mut().for_each(|source| source.qualifier = lower(&alias.name));
    }
    sources
}

/// The relations whose columns a query gives with `*`.
fn starred(body: &SetExpr) -> Vec<String> {
    match body {
        SetExpr::Select(select) => starred_by(select),
        SetExpr::Query(query) => starred(&query.body),
        SetExpr::SetOperation { left, right, .. } => [starred(left), starred(right)].concat(),
        _ => Vec::new(),
    }
}

fn starred_by(select: &Select) -> Vec<String> {
    let sources = sources(select);
    let qualifiers: HashSet<_> = sources.iter().map(|source| source.qualifier.clone()).collect();
    let covers = |item: &SelectItem, source: &Source| match item {
        SelectItem::QualifiedWildcard(SelectItemQualifiedWildcardKind::ObjectName(name), _) => {
            last_lower(name) == source.qualifier || !qualifiers.contains(&last_lower(name))
        }
        other => matches!(other, SelectItem::Wildcard(_) | SelectItem::QualifiedWildcard(..)),
    };
    // `FROM t` alone has no list.
    let items = &select.projection;
    relations(sources.into_iter().filter(|source| items.is_empty() || items.iter().any(|item| covers(item, source))))
}
