//! Puts the statistics of a table's files together: totals for the planner, and bounds that rule out row groups.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BooleanArray, UInt64Array, new_null_array};
use arrow::compute::{cast, concat};
use arrow::datatypes::{DataType, FieldRef, SchemaRef};
use datafusion::common::pruning::PruningStatistics;
use datafusion::common::stats::Precision;
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{Column, ColumnStatistics, ScalarValue, Statistics};
use datafusion::physical_expr::expressions::{CastExpr, TryCastExpr};
use datafusion::physical_optimizer::pruning::PruningPredicateBuilder;
use datafusion::physical_plan::PhysicalExpr;
use itertools::Itertools;

use crate::formats::StoredColumn;
use crate::table::{Member, Source};
use crate::types;
use crate::wire::Layout;

/// The width assumed for a value of variable size when a file does not say.
const ASSUMED_VALUE_BYTES: usize = 24;

pub fn totals(layout: &Layout, members: &[Member]) -> Statistics {
    let rows = members.iter().map(|member| member.summary.rows() as usize).sum();
    let members = members.iter().filter(|member| member.summary.rows() > 0);
    let column = |(column, field): (usize, &FieldRef)| {
        let total = members.clone().map(|member| file_total(member, column, field.data_type())).reduce(add);
        let total = total.unwrap_or_else(|| ColumnStatistics::new_unknown().with_byte_size(Precision::Exact(0)));
        if layout.format.is_text() { total.to_inexact() } else { total }
    };
    let mut column_statistics = layout.fields.iter().enumerate().map(column).collect_vec();
    for column in &mut column_statistics {
        for bound in [&mut column.min_value, &mut column.max_value] {
            if bound.get_value().is_some_and(ScalarValue::is_null) {
                *bound = Precision::Absent;
            }
        }
    }
    Statistics {
        num_rows: if layout.format.is_text() { Precision::Inexact(rows) } else { Precision::Exact(rows) },
        total_byte_size: Precision::Inexact(column_statistics.iter().filter_map(|c| c.byte_size.get_value()).sum()),
        column_statistics,
    }
}

/// A NULL bound means that the file has no value, and an absent one that its values are unknown.
fn file_total(member: &Member, column: usize, data_type: &DataType) -> ColumnStatistics {
    let rows = member.summary.rows() as usize;
    let stored = stored(member, column);
    let (min_value, max_value, null_count) = match (&member.sources[column], stored) {
        (Source::Partition(value), _) => {
            let nulls = if value.is_null() { rows } else { 0 };
            (Precision::Exact(value.clone()), Precision::Exact(value.clone()), Precision::Exact(nulls))
        }
        (Source::Absent, _) if member.summary.footer.is_some() => {
            (Precision::Exact(ScalarValue::Null), Precision::Exact(ScalarValue::Null), Precision::Exact(rows))
        }
        (_, Some(stored)) => {
            let bound = |bound: &Precision<ScalarValue>| match stored.mins.data_type() {
                same if same == data_type => bound.clone(),
                other if keeps_order(other, data_type) => bound.cast_to(data_type).unwrap_or_default(),
                _ => Precision::Absent,
            };
            let nulls = stored.nulls.iter().sum::<Option<u64>>();
            (bound(&stored.min), bound(&stored.max), nulls.map_or(Precision::Absent, |n| Precision::Exact(n as usize)))
        }
        _ => Default::default(),
    };
    let byte_size = Precision::Inexact(match (data_type.primitive_width(), stored) {
        (Some(width), _) => rows.saturating_mul(width),
        (None, Some(stored)) => stored.decoded_bytes as usize,
        (None, None) => rows.saturating_mul(ASSUMED_VALUE_BYTES),
    });
    ColumnStatistics { min_value, max_value, null_count, byte_size, ..ColumnStatistics::new_unknown() }
}

fn add(a: ColumnStatistics, b: ColumnStatistics) -> ColumnStatistics {
    type Bound = Precision<ScalarValue>;
    let either = |a: Bound, b: Bound, pick: fn(&Bound, &Bound) -> Bound| match (a.get_value(), b.get_value()) {
        (Some(value), _) if value.is_null() => b,
        (_, Some(value)) if value.is_null() => a,
        _ => pick(&a, &b),
    };
    ColumnStatistics {
        min_value: either(a.min_value, b.min_value, Bound::min),
        max_value: either(a.max_value, b.max_value, Bound::max),
        null_count: a.null_count.add(&b.null_count),
        byte_size: a.byte_size.add(&b.byte_size),
        ..ColumnStatistics::new_unknown()
    }
}

fn stored(member: &Member, column: usize) -> Option<&StoredColumn> {
    let Source::Stored(place) = member.sources[column] else { return None };
    Some(&member.summary.footer.as_ref()?.columns[place])
}

/// Whether bounds on stored values are still bounds once cast. Numbers read as text, for one, sort differently.
fn keeps_order(stored: &DataType, shown: &DataType) -> bool {
    types::widen(stored, shown).as_ref() == Some(shown) || (stored.is_integer() && shown.is_integer())
}

/// For each row group of each member, whether a row might match. `None` when statistics cannot tell.
pub fn prune(schema: &SchemaRef, members: &[Member], predicate: &Arc<dyn PhysicalExpr>) -> Option<Vec<bool>> {
    // DataFusion takes a cast to keep order, but -1, 0 and 1 become true, false and true.
    let casts_to_boolean = |expr: &Arc<dyn PhysicalExpr>| {
        Ok((expr.is::<CastExpr>() || expr.is::<TryCastExpr>()) && expr.data_type(schema)? == DataType::Boolean)
    };
    if predicate.exists(casts_to_boolean).ok()? {
        return None;
    }
    let pruning = PruningPredicateBuilder::new().with_file_schema(Arc::clone(schema)).build(Arc::clone(predicate))?;
    // A bound need not be a value of any row, so an error from one, such as an overflow, is not the query's error.
    pruning.prune(&Groups { schema, members }).ok()
}

struct Groups<'a> {
    schema: &'a SchemaRef,
    members: &'a [Member],
}

impl Groups<'_> {
    fn bounds(&self, column: &Column, side: fn(&StoredColumn) -> &ArrayRef) -> Option<ArrayRef> {
        let (column, field) = self.schema.column_with_name(&column.name)?;
        let data_type = field.data_type();
        let of_member = |member: &Member| {
            let groups = member.summary.group_rows.len();
            match (&member.sources[column], stored(member, column).map(side)) {
                (Source::Partition(value), _) => value.to_array_of_size(groups).ok(),
                (_, Some(bounds)) if keeps_order(bounds.data_type(), data_type) => cast(bounds, data_type).ok(),
                _ => Some(new_null_array(data_type, groups)),
            }
        };
        let parts: Vec<ArrayRef> = self.members.iter().map(of_member).collect::<Option<_>>()?;
        concat(&parts.iter().map(AsRef::as_ref).collect::<Vec<&dyn Array>>()).ok()
    }
}

impl PruningStatistics for Groups<'_> {
    fn min_values(&self, column: &Column) -> Option<ArrayRef> {
        self.bounds(column, |stored| &stored.mins)
    }

    fn max_values(&self, column: &Column) -> Option<ArrayRef> {
        self.bounds(column, |stored| &stored.maxes)
    }

    fn num_containers(&self) -> usize {
        self.members.iter().map(|member| member.summary.group_rows.len()).sum()
    }

    fn null_counts(&self, column: &Column) -> Option<ArrayRef> {
        let column = self.schema.index_of(&column.name).ok()?;
        let mut counts = UInt64Array::builder(self.num_containers());
        for member in self.members {
            let rows = &member.summary.group_rows;
            match (&member.sources[column], stored(member, column)) {
                (Source::Partition(value), _) if value.is_null() => counts.append_slice(rows),
                (Source::Partition(_), _) => counts.append_value_n(0, rows.len()),
                // A key that a sample of text lacks may still come later in the file.
                (Source::Absent, _) if member.summary.footer.is_some() => counts.append_slice(rows),
                (_, Some(stored)) => counts.append_array(&stored.nulls),
                _ => counts.append_nulls(rows.len()),
            }
        }
        Some(Arc::new(counts.finish()))
    }

    fn row_counts(&self) -> Option<ArrayRef> {
        let rows = self.members.iter().flat_map(|member| member.summary.group_rows.iter().copied());
        Some(Arc::new(UInt64Array::from_iter_values(rows)))
    }

    fn contained(&self, _column: &Column, _values: &HashSet<ScalarValue>) -> Option<BooleanArray> {
        None
    }
}
