//! A table's files as listed, before any is opened, and the choice of those that a query needs.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::buffer::BooleanBuffer;
use arrow::datatypes::{Fields, Schema};
use datafusion::catalog::Session;
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{DFSchema, Result, plan_err};
use datafusion::logical_expr::expr_rewriter::unnormalize_col;
use datafusion::logical_expr::{BinaryExpr, Expr, Operator};
use itertools::Itertools;

use crate::cache::Summaries;
use crate::definition::TableDefinition;
use crate::formats::{Format, Summary};
use crate::store::{Store, Unavailable};
use crate::table::Table;
use crate::wire::File;
use crate::{Storage, listing, partitions};

/// How many files are tried in turn for one that can stand for the table.
const MOST_EXAMPLES: usize = 8;

pub struct Snapshot {
    store: Store,
    summaries: Summaries,
    definition: TableDefinition,
    format: Arc<Format>,
    partitions: Fields,
    files: Vec<Arc<File>>,
    /// A row for each file, of the partition columns as the table names and types them.
    keys: RecordBatch,
    is_inferred: bool,
}

/// Some of a snapshot's files.
#[derive(Clone, Debug, PartialEq)]
pub struct Selection(BooleanBuffer);

impl Selection {
    pub fn and(&self, other: &Selection) -> Selection {
        Selection(&self.0 & &other.0)
    }

    pub fn or(&self, other: &Selection) -> Selection {
        Selection(&self.0 | &other.0)
    }

    pub fn is_none(&self) -> bool {
        self.0.count_set_bits() == 0
    }

    pub fn is_all(&self) -> bool {
        self.0.count_set_bits() == self.0.len()
    }
}

impl Snapshot {
    pub(crate) async fn take(storage: &Storage, definition: &TableDefinition) -> Result<Snapshot> {
        let (store, summaries) = (storage.store.with(&definition.store).snapshot(), storage.summaries.clone());
        let walked = listing::list(&store, &storage.logs, &definition.locations).await?;
        let definition = definition.as_written(walked.recorded)?;
        let (partitions, files) = partitions::extract(walked.files)?;
        let is_key = |name: &&String| partitions.iter().any(|key| key.name().eq_ignore_ascii_case(name));
        if let (Some(name), Some(file)) = (definition.partitioned_by.iter().find(|name| !is_key(name)), files.first()) {
            return plan_err!("the table is PARTITIONED BY {name}, but {} is in no {name}= folder", file.pinned.path);
        }
        let format = Arc::new(definition.format(&files, &partitions)?);
        let keys = partitions::columns(&files, &partitions, &definition.declared()?)?;
        let is_inferred = definition.is_inferred()?;
        Ok(Snapshot { store, summaries, definition, format, partitions, files, keys, is_inferred })
    }

    /// The partition columns. Their types come from all the folders, and so are the same for any selection.
    pub fn keys(&self) -> &Schema {
        self.keys.schema_ref()
    }

    pub fn is_partitioned(&self) -> bool {
        self.keys.num_columns() > 0
    }

    /// Whether the table's columns depend on the selection that it is opened with.
    pub fn columns_vary(&self) -> bool {
        self.is_inferred && !self.format.is_text()
    }

    pub fn all(&self) -> Selection {
        Selection(BooleanBuffer::new_set(self.files.len()))
    }

    pub fn none(&self) -> Selection {
        Selection(BooleanBuffer::new_unset(self.files.len()))
    }

    /// The files in which a row may pass `filter`. Each part of it that depends on partition columns alone is
    /// evaluated, just as it will be for the rows. Any other part may be true.
    pub fn matching(&self, filter: &Expr, session: &dyn Session) -> Selection {
        match filter {
            Expr::BinaryExpr(BinaryExpr { left, op: Operator::And, right }) => {
                self.matching(left, session).and(&self.matching(right, session))
            }
            Expr::BinaryExpr(BinaryExpr { left, op: Operator::Or, right }) => {
                self.matching(left, session).or(&self.matching(right, session))
            }
            // An error may be for a value that the rest of the filter keeps away from this part.
            part => self.evaluate(part, session).unwrap_or_else(|| self.all()),
        }
    }

    fn evaluate(&self, condition: &Expr, session: &dyn Session) -> Option<Selection> {
        let is_unknown = |expr: &Expr| match expr {
            Expr::Column(column) => Ok(self.keys.column_by_name(&column.name).is_none()),
            Expr::ScalarSubquery(_) | Expr::Placeholder(_) | Expr::OuterReferenceColumn(..) => Ok(true),
            _ => Ok(expr.is_volatile_node()),
        };
        if condition.exists(is_unknown).ok()? {
            return None;
        }
        let schema = DFSchema::try_from(self.keys.schema()).ok()?;
        let physical = session.create_physical_expr(unnormalize_col(condition.clone()), &schema).ok()?;
        let outcome = physical.evaluate(&self.keys).ok()?.into_array(self.files.len()).ok()?;
        let passes = outcome.as_boolean_opt()?;
        Some(Selection(passes.nulls().map_or_else(|| passes.values().clone(), |known| passes.values() & known.inner())))
    }

    /// A table with at least the rows of the selected files.
    pub async fn open(&self, selection: &Selection) -> Result<Arc<Table>> {
        if !self.is_inferred || self.columns_vary() {
            return Ok(Arc::new(self.table_of(selection).await?));
        }
        // A type guessed from some of the text would change values: `1.10` is a number until another file has `1.x`.
        let paths: HashSet<_> = selection.0.set_indices().map(|index| &self.files[index].pinned.path).collect();
        Ok(Arc::new(self.table_of(&self.all()).await?.retain(|file| paths.contains(&file.pinned.path))))
    }

    /// The table as if it had only the selected files. If they show no columns, one other file is added that does.
    async fn table_of(&self, selection: &Selection) -> Result<Table> {
        let files = selection.0.set_indices().map(|index| Arc::clone(&self.files[index])).collect_vec();
        let summaries = self.summaries.get_all(&self.store, &files, &self.format).await?;
        let mut files = files.into_iter().zip(summaries).collect_vec();
        let is_part = !selection.is_all();
        if is_part && self.is_inferred && files.iter().all(|(_, summary)| summary.rows() == 0) {
            files.extend(self.example(selection).await?);
        }
        Table::new(&self.definition, Arc::clone(&self.format), &self.partitions, files, is_part)
    }

    /// The last file outside the selection that has rows. The last is usually the newest, with the most columns.
    async fn example(&self, selection: &Selection) -> Result<Option<(Arc<File>, Arc<Summary>)>> {
        let others = self.files.iter().enumerate().filter(|(index, _)| !selection.0.value(*index));
        for (_, file) in others.rev().take(MOST_EXAMPLES) {
            match self.summaries.get(&self.store, &file.pinned, &self.format).await {
                Ok(summary) if summary.rows() > 0 => return Ok(Some((Arc::clone(file), summary))),
                Err(error) if Unavailable::find(&error).is_some() => return Err(error),
                // The query does not read this file, so it is no matter if it cannot.
                _ => {}
            }
        }
        Ok(None)
    }
}
