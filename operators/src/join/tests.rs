//! Compares the join with DataFusion's, over every join type and each kind of directory.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, Schema};
use arrow::util::display::array_value_to_string;
use datafusion::common::{JoinSide, JoinType, NullEquality, Result};
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::execution::TaskContext;
use datafusion::logical_expr::Operator as Op;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::{BinaryExpr, Column};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::joins::utils::{ColumnIndex, JoinFilter};
use datafusion::physical_plan::joins::{HashJoinExecBuilder, NestedLoopJoinExec, PartitionMode};
use datafusion::prelude::SessionConfig;
use futures::{StreamExt, TryStreamExt};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::directory::Directory;
use super::{Join, Sharing};
use crate::encode_expr;
use crate::task::Batches;

pub(crate) fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() }
}

/// Two keys, and a value for the condition to compare.
type Row = [Option<i64>; 3];

#[derive(Clone, Debug)]
struct Case {
    kind: JoinType,
    key_type: DataType,
    keys: usize,
    /// Multiplies the keys, to make them sparse or too wide to pack.
    spread: i64,
    nulls: NullEquality,
    conditional: bool,
    sides: [Vec<Row>; 2],
}

fn cases() -> impl Strategy<Value = Case> {
    use JoinType::*;
    let kinds = vec![Inner, Left, Right, Full, LeftSemi, LeftAnti, LeftMark, RightSemi, RightAnti, RightMark];
    let dictionary = DataType::Dictionary(Box::new(DataType::Int32), Box::new(DataType::Utf8));
    let wide = [DataType::Int64, DataType::Int64, DataType::Int64, DataType::Int32, DataType::UInt8];
    let types = [&wide[..], &[DataType::Float64, DataType::Utf8View, DataType::Decimal128(30, 2), dictionary]].concat();
    let side = || prop::collection::vec(prop::array::uniform3(prop::option::weighted(0.9, -4..5_i64)), 0..24);
    let nulls = vec![NullEquality::NullEqualsNothing, NullEquality::NullEqualsNull];
    let (spreads, select) = (vec![1, 1 << 24, i64::MAX / 4], prop::sample::select);
    let shape = (prop::sample::select(kinds), prop::sample::select(types), 0..3_usize, select(spreads));
    (shape, prop::sample::select(nulls), any::<bool>(), [side(), side()]).prop_map(
        |((kind, key_type, keys, spread), nulls, conditional, sides)| Case {
            kind,
            key_type,
            keys,
            spread,
            nulls,
            conditional,
            sides,
        },
    )
}

fn input(case: &Case, side: usize) -> Arc<dyn ExecutionPlan> {
    let column = |index: usize| {
        let spread = if index < 2 { case.spread } else { 1 };
        let values: Int64Array = case.sides[side].iter().map(|row| row[index].map(|value| value * spread)).collect();
        let values = cast(&values, if index < 2 { &case.key_type } else { &DataType::Int64 }).unwrap();
        (format!("c{side}{index}"), values, true)
    };
    let batch = RecordBatch::try_from_iter_with_nullable((0..3).map(column)).unwrap();
    let slices = (0..batch.num_rows()).step_by(7).map(|start| batch.slice(start, 7.min(batch.num_rows() - start)));
    MemorySourceConfig::try_new_exec(&[slices.collect()], batch.schema(), None).unwrap()
}

fn column(name: &str, index: usize) -> Arc<dyn PhysicalExpr> {
    Arc::new(Column::new(name, index))
}

/// Ours, and DataFusion's over the same inputs.
fn both_joins(case: &Case) -> (Join, Arc<dyn ExecutionPlan>) {
    let (build, probe) = (input(case, 0), input(case, 1));
    let on: Vec<_> =
        (0..case.keys).map(|key| (column(&format!("c0{key}"), key), column(&format!("c1{key}"), key))).collect();
    let condition: Arc<dyn PhysicalExpr> = Arc::new(BinaryExpr::new(column("c02", 0), Op::Lt, column("c12", 1)));
    let filter = case.conditional.then(|| {
        let sides = [JoinSide::Left, JoinSide::Right].map(|side| ColumnIndex { index: 2, side });
        let fields = ["c02", "c12"].map(|name| Field::new(name, DataType::Int64, true));
        JoinFilter::new(Arc::clone(&condition), sides.to_vec(), Arc::new(Schema::new(fields.to_vec())))
    });
    let theirs: Arc<dyn ExecutionPlan> = if on.is_empty() {
        Arc::new(NestedLoopJoinExec::try_new(build.clone(), probe.clone(), filter, &case.kind, None).unwrap())
    } else {
        let join = HashJoinExecBuilder::new(build.clone(), probe.clone(), on.clone(), case.kind);
        let join = join.with_filter(filter).with_null_equality(case.nulls);
        join.with_partition_mode(PartitionMode::CollectLeft).build_exec().unwrap()
    };
    let number = |field: &Arc<Field>| {
        ["c00", "c01", "c02", "c10", "c11", "c12", "mark"].iter().position(|name| name == field.name())
    };
    // The condition is an inequality, by which a join without keys can narrow its search.
    let is_banded = on.is_empty() && case.conditional && case.spread > 1;
    let on = if is_banded { vec![(column("c02", 2), column("c12", 2))] } else { on };
    let join = Join {
        build_is_greater: is_banded.then_some(false),
        id: 0,
        kind: case.kind.to_string(),
        sharing: Sharing::Private.into(),
        build_keys: on.iter().map(|(key, _)| encode_expr(key).unwrap()).collect(),
        probe_keys: on.iter().map(|(_, key)| encode_expr(key).unwrap()).collect(),
        nulls_match: case.nulls == NullEquality::NullEqualsNull,
        condition: case.conditional.then(|| encode_expr(&condition).unwrap()),
        condition_columns: vec![2, 5],
        may_spill: false,
        columns: theirs.schema().fields().iter().map(|field| number(field).unwrap() as u32).collect(),
    };
    (join, theirs)
}

fn sorted_rows(execute: impl FnOnce(Arc<TaskContext>) -> Result<Batches>) -> Vec<Vec<String>> {
    // Small batches make one group's pairs span several of them.
    let context = TaskContext::default().with_session_config(SessionConfig::new().with_batch_size(5));
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let batches = runtime.block_on(async { execute(Arc::new(context))?.try_collect::<Vec<_>>().await });
    let mut rows = Vec::new();
    for batch in batches.unwrap() {
        let row = |row| batch.columns().iter().map(|column| array_value_to_string(column, row).unwrap()).collect();
        rows.extend((0..batch.num_rows()).map(row));
    }
    rows.sort();
    rows
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn gives_the_same_rows_as_datafusion(case in cases()) {
        let ((ours, theirs), build, probe) = (both_joins(&case), input(&case, 0), input(&case, 1));
        let expected = sorted_rows(|context| Ok(theirs.execute(0, context)?.boxed()));
        prop_assert_eq!(&sorted_rows(|context| ours.execute(&build, &probe, theirs.schema(), context)), &expected);
        let spilling = sorted_rows(|context| {
            let prober = ours.prober(&build.schema(), &probe.schema(), theirs.schema(), &context)?;
            ours.spill(&prober, build, probe, context)
        });
        prop_assert_eq!(spilling, expected);
    }
}

#[test]
fn the_spreads_of_the_property_test_reach_each_kind_of_directory() {
    let kind = |spread: i64| {
        let key: ArrayRef = Arc::new(Int64Array::from(vec![-4 * spread, 4 * spread]));
        Directory::new(&[key.clone(), key], 2, NullEquality::NullEqualsNothing).unwrap().0
    };
    assert!(matches!(kind(1), Directory::Ranked { .. }));
    assert!(matches!(kind(1 << 24), Directory::Coded { .. }));
    assert!(matches!(kind(i64::MAX / 4), Directory::General { .. }));
}
