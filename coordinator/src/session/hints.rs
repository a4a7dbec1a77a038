//! Guesses from SQL text which partitions a statement reads, before it can be planned.
//!
//! Planning needs a table's columns, and these come from its files. A good guess means that no other file is opened to
//! find them. Scopes are ignored here, since the guess is checked against the plan and so cannot change an answer.

use std::collections::HashMap;
use std::ops::ControlFlow;

use collet_storage::{Selection, Snapshot};
use datafusion::common::DFSchema;
use datafusion::execution::SessionState;
use datafusion::sql::parser::{CopyToSource, Statement};
use datafusion::sql::sqlparser::ast::{
    self, BinaryOperator, Expr, Ident, JoinConstraint, JoinOperator, SelectItem, Visit, Visitor, visit_expressions_mut,
};

/// How many times in all a condition's aliases are replaced by what they stand for.
const MOST_SUBSTITUTIONS: usize = 16;

/// What a statement and its views say about the rows they want. Names are in lower case.
#[derive(Default)]
pub struct Hints {
    conditions: Vec<Expr>,
    column_aliases: HashMap<String, Expr>,
    table_aliases: HashMap<String, String>,
    reads_no_rows: bool,
}

impl Hints {
    pub fn add(&mut self, statement: &Statement, reads_no_rows: bool) {
        self.reads_no_rows |= reads_no_rows;
        let _ = match statement {
            Statement::Statement(statement) => statement.visit(self),
            Statement::CopyTo(copy) if let CopyToSource::Query(query) = &copy.source => query.visit(self),
            Statement::Explain(explain) => return self.add(&explain.statement, reads_no_rows),
            _ => return,
        };
    }

    /// What to open the table `name` with, best first. A selection of no files takes its columns from any one.
    pub fn guesses(&self, name: &str, snapshot: &Snapshot, state: &SessionState) -> Vec<Selection> {
        if self.conditions.is_empty() && !self.reads_no_rows {
            return Vec::new();
        }
        let likeliest = Some(self.likeliest(name, snapshot, state)).filter(|selection| !selection.is_all());
        likeliest.into_iter().chain([snapshot.none()]).collect()
    }

    /// The files that pass as many of the conditions as any do.
    fn likeliest(&self, name: &str, snapshot: &Snapshot, state: &SessionState) -> Selection {
        // Where two conditions disagree, one that names this table counts for more.
        let (own, others): (Vec<_>, Vec<_>) = self.conditions.iter().partition(|it| self.mentions(it, name));
        own.into_iter().chain(others).fold(snapshot.all(), |so_far, condition| {
            let narrowed = so_far.and(&self.matching(condition, snapshot, state));
            if narrowed.is_none() { so_far } else { narrowed }
        })
    }

    fn mentions(&self, condition: &Expr, table: &str) -> bool {
        let found = ast::visit_expressions(condition, |expr| {
            let Expr::CompoundIdentifier(parts) = expr else { return ControlFlow::Continue(()) };
            let qualifier = parts[0].value.to_lowercase();
            match self.table_aliases.get(&qualifier).unwrap_or(&qualifier).eq_ignore_ascii_case(table) {
                true => ControlFlow::Break(()),
                false => ControlFlow::Continue(()),
            }
        });
        found.is_break()
    }

    fn matching(&self, condition: &Expr, snapshot: &Snapshot, state: &SessionState) -> Selection {
        let matching = |part| self.matching(part, snapshot, state);
        match condition {
            Expr::Nested(inner) => matching(inner),
            Expr::BinaryOp { left, op: BinaryOperator::And, right } => matching(left).and(&matching(right)),
            Expr::BinaryOp { left, op: BinaryOperator::Or, right } => matching(left).or(&matching(right)),
            part => {
                let (mut expr, mut allowance) = (part.clone(), MOST_SUBSTITUTIONS);
                let planned =
                    self.spell_with_keys(&mut expr, snapshot, &mut allowance).continue_value().and_then(|()| {
                        let keys = DFSchema::try_from(snapshot.keys().clone()).ok()?;
                        state.create_logical_expr_from_sql_expr(ast::ExprWithAlias { expr, alias: None }, &keys).ok()
                    });
                planned.map_or_else(|| snapshot.all(), |planned| snapshot.matching(&planned, state))
            }
        }
    }

    /// Breaks off if `expr` needs anything besides partition columns.
    fn spell_with_keys(&self, expr: &mut Expr, snapshot: &Snapshot, allowance: &mut usize) -> ControlFlow<()> {
        visit_expressions_mut(expr, |expr| {
            let name = match expr {
                Expr::Identifier(name) => name.value.to_lowercase(),
                Expr::CompoundIdentifier(parts) => parts[parts.len() - 1].value.to_lowercase(),
                _ => return ControlFlow::Continue(()),
            };
            let key = snapshot.keys().fields().iter().find(|key| key.name().to_lowercase() == name);
            match (key, self.column_aliases.get(&name)) {
                (Some(key), _) => *expr = Expr::Identifier(Ident::with_quote('"', key.name())),
                (None, Some(meaning)) if *allowance > 0 => {
                    *allowance -= 1;
                    *expr = Expr::Nested(Box::new(meaning.clone()));
                    self.spell_with_keys(expr, snapshot, allowance)?;
                }
                (None, _) => return ControlFlow::Break(()),
            }
            ControlFlow::Continue(())
        })
    }

    fn add_condition(&mut self, condition: &Expr) {
        match condition {
            Expr::Nested(inner) => self.add_condition(inner),
            Expr::BinaryOp { left, op: BinaryOperator::And, right } => {
                self.add_condition(left);
                self.add_condition(right);
            }
            _ => self.conditions.push(condition.clone()),
        }
    }
}

impl Visitor for Hints {
    type Break = ();

    fn pre_visit_select(&mut self, select: &ast::Select) -> ControlFlow<()> {
        use JoinOperator::{Inner, Join, Left, LeftOuter, Right, RightOuter};
        let joins = select.from.iter().flat_map(|from| &from.joins).filter_map(|join| match &join.join_operator {
            Join(on) | Inner(on) | Left(on) | LeftOuter(on) | Right(on) | RightOuter(on) => {
                if let JoinConstraint::On(condition) = on { Some(condition) } else { None }
            }
            _ => None,
        });
        select.selection.iter().chain(&select.having).chain(joins).for_each(|it| self.add_condition(it));
        for item in &select.projection {
            if let SelectItem::ExprWithAlias { expr, alias } = item {
                self.column_aliases.insert(alias.value.to_lowercase(), expr.clone());
            }
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_table_factor(&mut self, factor: &ast::TableFactor) -> ControlFlow<()> {
        if let ast::TableFactor::Table { name, alias: Some(alias), .. } = factor
            && let Some(table) = name.0.last().and_then(ast::ObjectNamePart::as_ident)
        {
            self.table_aliases.insert(alias.name.value.to_lowercase(), table.value.clone());
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_statement(&mut self, statement: &ast::Statement) -> ControlFlow<()> {
        if let ast::Statement::CreateView(view) = statement
            && let Some(select) = view.query.body.as_select()
        {
            for (column, item) in view.columns.iter().zip(&select.projection) {
                if let SelectItem::UnnamedExpr(expr) | SelectItem::ExprWithAlias { expr, .. } = item {
                    self.column_aliases.insert(column.name.value.to_lowercase(), expr.clone());
                }
            }
        }
        ControlFlow::Continue(())
    }
}
