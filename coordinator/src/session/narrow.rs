//! Works out from a plan which files of a partitioned table it needs.

use std::sync::Arc;

use collet_storage::{Selection, Snapshot, Table};
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::datasource::source_as_provider;
use datafusion::error::Result;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{LogicalPlan, TableScan, TableSource};

/// A table, opened with some of its files.
#[derive(Clone)]
pub struct Narrowed {
    pub snapshot: Arc<Snapshot>,
    pub selection: Selection,
    pub table: Arc<Table>,
}

impl Narrowed {
    pub async fn open(snapshot: &Arc<Snapshot>, selection: Selection) -> Result<Self> {
        Ok(Self { snapshot: Arc::clone(snapshot), table: snapshot.open(&selection).await?, selection })
    }

    /// The files that hold every row which `optimised` can use. The optimiser gives a scan only filters that each of
    /// its rows must pass, so leaving out the other files cannot change the answer.
    pub fn needed(&self, optimised: &LogicalPlan, state: &SessionState) -> Result<Selection> {
        let snapshot = &self.snapshot;
        let of_scan = |scan: &TableScan| {
            scan.filters.iter().fold(snapshot.all(), |so_far, filter| so_far.and(&snapshot.matching(filter, state)))
        };
        let mut needed: Option<Selection> = None;
        optimised.apply_with_subqueries(|node| {
            let more = match node {
                LogicalPlan::TableScan(scan) if self.is(&scan.source) => of_scan(scan),
                LogicalPlan::Dml(write) if self.is(&write.target) => snapshot.all(),
                _ => return Ok(TreeNodeRecursion::Continue),
            };
            needed = Some(needed.as_ref().map_or_else(|| more.clone(), |needed| needed.or(&more)));
            Ok(TreeNodeRecursion::Continue)
        })?;
        // A table that is named but not scanned, as by `LIMIT 0`, is wanted for its columns.
        Ok(needed.unwrap_or_else(|| snapshot.all()))
    }

    /// Whether `optimised` reads a declared column that no selected file has. Only the rest can show it is no slip.
    pub fn lacks_a_column(&self, optimised: &LogicalPlan) -> Result<bool> {
        let lacks = |scan: &TableScan| match &scan.projection {
            Some(columns) => columns.iter().any(|&column| self.table.lacks(column)),
            None => (0..scan.source.schema().fields().len()).any(|column| self.table.lacks(column)),
        };
        let search = optimised.apply_with_subqueries(|node| match node {
            LogicalPlan::TableScan(scan) if self.is(&scan.source) && lacks(scan) => Ok(TreeNodeRecursion::Stop),
            _ => Ok(TreeNodeRecursion::Continue),
        });
        Ok(search? == TreeNodeRecursion::Stop)
    }

    fn is(&self, source: &Arc<dyn TableSource>) -> bool {
        source_as_provider(source).is_ok_and(|it| std::ptr::addr_eq(Arc::as_ptr(&it), Arc::as_ptr(&self.table)))
    }
}
