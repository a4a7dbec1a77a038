//! Plans a statement against a fresh snapshot of the tables that it names.
//!
//! The tables are opened here, all at once, before DataFusion's SQL planner asks for them one by one.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::SystemTime;

use datafusion::catalog::TableProvider;
use datafusion::common::TableReference;
use datafusion::datasource::ViewTable;
use datafusion::execution::SessionState;
use datafusion::execution::context::ExecutionProps;
use datafusion::logical_expr::{DdlStatement, LogicalPlan};
use datafusion::optimizer::Analyzer;
use datafusion::optimizer::analyzer::type_coercion::TypeCoercion;
use datafusion::sql::parser::Statement;
use datafusion::sql::planner::object_name_to_table_reference;
use datafusion::sql::sqlparser::ast;
use futures::future::{BoxFuture, FutureExt, try_join_all};
use parking_lot::Mutex;

use super::Shared;
use super::parse::{Sizes, measure, parse};
use super::settings::Settings;
use super::tables::Tables;
use crate::Error;
use crate::catalog::{Entry, View};

const MAX_VIEW_DEPTH: usize = 64;

/// The plan of `sql`, not yet optimised, and the state to run it with.
pub async fn plan(
    shared: &Arc<Shared>,
    settings: &Settings,
    sql: &str,
    started: SystemTime,
) -> Result<(LogicalPlan, SessionState), Error> {
    let Planned { plan, state, .. } = Resolver::new(shared, settings, started).plan(sql, settings, &[]).await?;
    Ok((plan, state))
}

/// One table or view, outside any statement.
pub async fn open(
    shared: &Arc<Shared>,
    settings: &Settings,
    name: &str,
) -> Result<Option<Arc<dyn TableProvider>>, Error> {
    Ok(Resolver::new(shared, settings, SystemTime::now()).open(name, settings, &[]).await?.map(|opened| opened.table))
}

struct Resolver<'a> {
    shared: &'a Arc<Shared>,
    /// Holds the start time, which the statement's views share.
    execution: ExecutionProps,
    /// A table that is reached by several paths is still one snapshot.
    opened: Mutex<HashMap<String, Opened>>,
}

#[derive(Clone)]
struct Opened {
    table: Arc<dyn TableProvider>,
    view_size: Option<usize>,
}

struct Planned {
    plan: LogicalPlan,
    state: SessionState,
    size: usize,
}

impl<'a> Resolver<'a> {
    fn new(shared: &'a Arc<Shared>, settings: &Settings, started: SystemTime) -> Self {
        let mut state = settings.state().clone();
        state.mark_start_execution();
        state.execution_props_mut().query_execution_start_time = Some(started.into());
        Self { shared, execution: state.execution_props().clone(), opened: Mutex::default() }
    }

    /// `views` names the views whose definitions lead to this SQL, outermost first.
    async fn plan(&self, sql: &str, settings: &Settings, views: &[String]) -> Result<Planned, Error> {
        let statement = parse(sql, &settings.state().config_options().sql_parser)?;
        let mut size = measure(&statement, Sizes::new())?;

        let (defined, read) = names(&statement, settings)?;
        let views: Vec<_> = views.iter().cloned().chain(defined).collect();
        let opened = try_join_all(read.iter().map(|name| self.open(name, settings, &views))).await?;
        let opened: Vec<_> = read.into_iter().zip(opened).filter_map(|(name, found)| Some((name, found?))).collect();

        let sizes: Sizes = opened.iter().filter_map(|(name, it)| Some((name.to_lowercase(), it.view_size?))).collect();
        if !sizes.is_empty() {
            size = measure(&statement, sizes)?;
        }

        let tables =
            Tables::new(self.shared, settings, opened.into_iter().map(|(name, it)| (name, it.table)).collect());
        let mut state = settings.state().clone();
        *state.execution_props_mut() = self.execution.clone();
        state.register_catalog_list(tables.catalogs()?);
        let plan = state.statement_to_plan(statement).await?;
        tables.allow_listing();
        Ok(Planned { plan, state, size })
    }

    fn open<'b>(
        &'b self,
        name: &'b str,
        settings: &'b Settings,
        views: &'b [String],
    ) -> BoxFuture<'b, Result<Option<Opened>, Error>> {
        async move {
            if views.iter().any(|view| view == name) {
                return Err(Error::invalid(format!("the view '{name}' would depend on itself")));
            }
            if let Some(opened) = self.opened.lock().get(name) {
                return Ok(Some(opened.clone()));
            }
            let opened = match self.shared.catalog.get(name) {
                Some(Entry::View(view)) => self
                    .open_view(view, settings, views)
                    .await
                    .map_err(|error| error.within(&format!("view '{name}'")))?,
                Some(Entry::Table(definition)) => {
                    self.open_table(&definition).await.map_err(|error| error.within(&format!("table '{name}'")))?
                }
                None if name.contains(['/', '.']) => {
                    self.open_table(&collet_storage::TableDefinition::from_path(name)?).await?
                }
                // It may be a table function. If not, the SQL planner reports it.
                None => return Ok(None),
            };
            Ok(Some(self.opened.lock().entry(name.to_owned()).or_insert(opened).clone()))
        }
        .boxed()
    }

    async fn open_table(&self, definition: &collet_storage::TableDefinition) -> Result<Opened, Error> {
        Ok(Opened { table: self.shared.storage.open(definition).await?, view_size: None })
    }

    async fn open_view(&self, view: View, settings: &Settings, views: &[String]) -> Result<Opened, Error> {
        if views.len() >= MAX_VIEW_DEPTH {
            return Err(Error::invalid(format!("views are nested more than {MAX_VIEW_DEPTH} deep")));
        }
        let Planned { plan, state, size } =
            self.plan(&view.sql, &settings.reading_sql_with(&view.settings)?, views).await?;
        let LogicalPlan::Ddl(DdlStatement::CreateView(create)) = plan else {
            return Err(Error::invalid("its stored definition is not a CREATE VIEW"));
        };
        // The columns of a UNION have their final types only after coercion.
        let coercion = Analyzer::with_rules(vec![Arc::new(TypeCoercion::new())]);
        let plan = coercion.execute_and_check(Arc::unwrap_or_clone(create.input), state.config_options(), |_, _| {})?;
        Ok(Opened { table: Arc::new(ViewTable::new(plan, Some(view.sql))), view_size: Some(size) })
    }
}

/// The view that a statement defines, and the tables that it reads, as far as they are in the home schema.
/// The target of a definition is not read, so a broken table can be dropped or replaced.
fn names(statement: &Statement, settings: &Settings) -> Result<(Option<String>, Vec<String>), Error> {
    let state = settings.state();
    let own =
        |references: Vec<TableReference>| references.iter().filter_map(|it| settings.name_in_catalog(it)).collect();
    match statement {
        Statement::CreateExternalTable(_) => Ok((None, Vec::new())),
        Statement::Statement(inner) => match inner.as_ref() {
            ast::Statement::Drop { .. } => Ok((None, Vec::new())),
            ast::Statement::CreateView(view) => {
                let normalize = state.config_options().sql_parser.enable_ident_normalization;
                let name = object_name_to_table_reference(view.name.clone(), normalize)?;
                let query = Statement::Statement(Box::new(ast::Statement::Query(view.query.clone())));
                Ok((settings.name_in_catalog(&name), own(state.resolve_table_references(&query)?)))
            }
            _ => Ok((None, own(state.resolve_table_references(statement)?))),
        },
        _ => Ok((None, own(state.resolve_table_references(statement)?))),
    }
}
