//! Chooses a join's build side, and whether to broadcast it or to partition both sides.

use bytesize::ByteSize;

use super::Rule;
use crate::plan::{Join, Plan, Strategy};
use crate::settings::{JoinStrategy, Settings};
use crate::stage::Cluster;

/// What a join's index adds to each row, at most.
const INDEX_BYTES: f64 = 16.0;
/// A pipeline may probe several tables at once, and its aggregate needs room too.
const MEMORY_SHARE: u64 = 5;
/// Below this, sending a copy to each executor costs less than one more stage would.
const ALWAYS_BROADCAST_BYTES: f64 = (8 << 20) as f64;

/// The input to build the table from: the lighter one.
pub(crate) fn build_side(inputs: &[impl AsRef<Plan>]) -> usize {
    let weight = |plan: &Plan| {
        let estimate = plan.estimate();
        // A finished stage is stored already, where the other side would have to be stored first.
        estimate.rows * (estimate.row_bytes() + 2.0 * INDEX_BYTES) * if plan.finished().is_some() { 0.5 } else { 1.0 }
    };
    usize::from(weight(inputs[1].as_ref()) <= weight(inputs[0].as_ref()))
}

/// The most that one stage's output may take if every executor is to hold it.
pub(crate) fn memory_limit(cluster: Cluster) -> f64 {
    (cluster.executor_memory / MEMORY_SHARE) as f64
}

/// The strategy, and the reason for it.
pub(crate) fn choose(
    join: &Join,
    build: &Plan,
    probe: &Plan,
    settings: &Settings,
    cluster: Cluster,
) -> (Strategy, String) {
    if join.on.is_empty() {
        return (Strategy::Broadcast, "no key to partition by".into());
    }
    match settings.join_strategy {
        JoinStrategy::Broadcast => return (Strategy::Broadcast, "set by collet.join_strategy".into()),
        JoinStrategy::Partitioned => return (Strategy::Partitioned, "set by collet.join_strategy".into()),
        JoinStrategy::Auto => {}
    }
    let show = |bytes: f64| ByteSize(bytes as u64);
    let (bytes, size) = match build.finished() {
        Some(stage) if stage.measured && settings.allows(Rule::JoinStrategy) => {
            let (measured, estimated) = (stage.output.bytes() as f64, ByteSize(stage.estimated_bytes));
            (
                measured,
                format!("{}: build side estimated at {estimated}, measured {}", Rule::JoinStrategy, show(measured)),
            )
        }
        stage => {
            let estimated = stage.map_or(build.estimate().bytes(), |stage| stage.estimated_bytes as f64);
            (estimated, format!("build side estimated at {}", show(estimated)))
        }
    };
    let limit = if settings.broadcast_bytes > 0 {
        settings.broadcast_bytes as f64
    } else {
        let row_bytes = build.estimate().row_bytes().max(1.0);
        let fits = memory_limit(cluster) * row_bytes / (row_bytes + INDEX_BYTES);
        // Broadcasting sends the build side to every other executor. Partitioning sends the probe side once.
        let pays = probe.estimate().bytes() / f64::from(cluster.executors.saturating_sub(1));
        fits.min(pays.max(ALWAYS_BROADCAST_BYTES))
    };
    let (strategy, relation) =
        if bytes <= limit { (Strategy::Broadcast, "within") } else { (Strategy::Partitioned, "over") };
    (strategy, format!("{size}, {relation} the limit of {}", show(limit)))
}

/// Whether an executor can hold one more broadcast side, besides those that the probe side's pipeline holds already.
pub(crate) fn has_room(build: &Plan, probe: &Plan, cluster: Cluster) -> bool {
    let held = |plan: &Plan| -> f64 {
        let reads = plan.nodes().into_iter().filter(|node| node.as_read().is_some_and(|read| read.broadcast));
        reads
            .filter_map(Plan::finished)
            .map(|stage| stage.output.bytes() as f64 + INDEX_BYTES * stage.output.rows as f64)
            .sum()
    };
    held(probe) == 0.0 || held(probe) + held(build) <= 2.0 * memory_limit(cluster)
}
