//! Places a join: in one task, with its build side broadcast, or with both sides partitioned.

use std::sync::Arc;

use collet_operators::emits_build_rows;
use datafusion::common::{JoinType, NullEquality, Result};
use datafusion::logical_expr::Expr;
use itertools::Itertools;

use super::{Caution, Cut, Hashed, Pipeline, Placer, Share, Spread};
use crate::plan::{Join, Node, Plan, PlanRef, Strategy};
use crate::rules::{Rule, join_strategy};
use crate::settings::JoinStrategy;
use crate::stage::Exchange;

/// One input of a join: its node in the residual plan, and its pipeline.
type Side<'a> = (&'a PlanRef, Pipeline);

impl Placer<'_> {
    pub(super) fn join(&mut self, plan: &PlanRef, join: &Join) -> Result<Option<Pipeline>> {
        let side = join_strategy::build_side(&plan.inputs);
        let mut join = if side == 0 { join.clone() } else { join.swapped() };
        let (build, probe) = (&plan.inputs[side], &plan.inputs[1 - side]);
        let spills = self.caution == Caution::Spilling;
        let (strategy, reason) = match (spills, join.on.is_empty()) {
            (false, _) => join_strategy::choose(&join, build, probe, self.settings, self.cluster),
            (true, keyless) => {
                let strategy = if keyless { Strategy::Local } else { Strategy::Partitioned };
                (strategy, format!("{}: a broadcast join cannot spill", Rule::MemoryFallback))
            }
        };
        join.placed = Some((strategy, reason));

        let built = self.place(build)?;
        let outer = self.deferred;
        // Without keys, nothing that the build side turns out to hold could narrow the probe side.
        self.deferred |= build.finished().is_none() && !join.on.is_empty();
        let probed = self.place(probe)?;
        self.deferred = outer;
        let Some(built) = built else { return Ok(None) };
        if let Some(together) = probed.as_ref().and_then(|probed| self.already_together(plan, &join, &built, probed)) {
            return Ok(Some(together));
        }
        if let Some(probed) =
            probed.as_ref().filter(|_| strategy == Strategy::Partitioned && self.can_stay(&join, &built))
        {
            return Ok(self.partition(plan, join, [(build, built), (probe, probed.clone())]));
        }
        let Some(whole) = self.whole(build, !spills) else {
            // Should the measurement overturn the estimate, a hashed side can still be broadcast, and the reverse
            // costs one more pass over it.
            match strategy {
                Strategy::Partitioned => self.cut_by_keys(plan, &join, (build, built), join.keys(0).cloned().collect()),
                Strategy::Broadcast | Strategy::Local => self.cut(build, built, Exchange::Broadcast, Vec::new()),
            };
            return Ok(None);
        };
        let Some(probed) = probed else { return Ok(None) };
        let exchange = match (strategy, &probed.spread) {
            (Strategy::Partitioned, _) => return Ok(self.partition(plan, join, [(build, built), (probe, probed)])),
            (Strategy::Broadcast, _) if join_strategy::has_room(&whole.0, &probed.plan, self.cluster) => {
                return Ok(Some(self.broadcast(plan, join, whole, probed)));
            }
            (Strategy::Local, Spread::Single(_)) => return Ok(Some(self.beside(plan, join, whole, probed))),
            (Strategy::Broadcast, _) => Exchange::Broadcast,
            (Strategy::Local, _) => Exchange::Gather,
        };
        self.cut(probe, probed, exchange, Vec::new());
        Ok(None)
    }

    /// Whether a build side is hashed by the join's keys, with no filter that might make it worth measuring again.
    fn can_stay(&self, join: &Join, build: &Pipeline) -> bool {
        let keys = join.keys(0).cloned().collect_vec();
        let may_shrink = build.plan.nodes().iter().any(|plan| matches!(plan.node, Node::Filter(_) | Node::Join(_)));
        matches!(&build.spread, Spread::Hashed(hashed) if hashed.keys_among(&keys).is_some())
            && (!may_shrink || self.settings.join_strategy == JoinStrategy::Partitioned)
    }

    /// Joins the sides where they are, if rows that match are already in one task. Then there is nothing to measure.
    fn already_together(&mut self, plan: &Plan, join: &Join, build: &Pipeline, probe: &Pipeline) -> Option<Pipeline> {
        let (forced, (chosen, reason)) = (self.settings.join_strategy, join.placed.as_ref()?);
        let placed = |strategy, reason| Join { placed: Some((strategy, reason)), ..join.clone() };
        match (&build.spread, &probe.spread) {
            _ if self.caution != Caution::None => None,
            (Spread::Single(share), Spread::Single(_))
                if forced == JoinStrategy::Auto && *chosen == Strategy::Broadcast =>
            {
                let join = placed(Strategy::Local, "both sides are in one task".into());
                Some(self.beside(plan, join, (Arc::clone(&build.plan), share.clone()), probe.clone()))
            }
            (Spread::Hashed(left), Spread::Hashed(right))
                if forced != JoinStrategy::Broadcast
                    && aligned(join, left, right)
                    && !self
                        .sizing
                        .is_too_coarse(left.buckets().min(right.buckets()), build.plan.estimate().bytes()) =>
            {
                let reason =
                    if *chosen == Strategy::Partitioned { reason } else { "both sides are hashed by its keys already" };
                let sides =
                    [(build, left), (probe, right)].map(|(side, hashed)| (Arc::clone(&side.plan), hashed.clone()));
                Some(self.zip(plan, placed(Strategy::Partitioned, reason.into()), sides))
            }
            _ => None,
        }
    }

    /// Gives the whole build side to each task of the probe side.
    fn beside(&mut self, plan: &Plan, join: Join, (build, share): (PlanRef, Share), mut probe: Pipeline) -> Pipeline {
        probe.spread.add_inputs(&share);
        Pipeline { plan: plan.placed(self.ids(1), Node::Join(join), vec![build, probe.plan]), spread: probe.spread }
    }

    fn broadcast(&mut self, plan: &Plan, mut join: Join, build: (PlanRef, Share), probe: Pipeline) -> Pipeline {
        let needs_finishing = emits_build_rows(join.kind);
        if let (Spread::Single(_), JoinStrategy::Auto, Some((strategy, _))) =
            (&probe.spread, self.settings.join_strategy, &mut join.placed)
        {
            *strategy = Strategy::Local;
            return self.beside(plan, join, build, probe);
        }
        let (common, parts) = (build.1.clone(), self.sizing.parts(build.0.estimate().bytes() as u64));
        let Pipeline { plan, spread } = self.beside(plan, join, build, probe);
        if !needs_finishing {
            return Pipeline { plan, spread };
        }
        let mut shares = spread.into_shares(self.sizing);
        let phase = shares.iter().map(|share| share.phase + 1).max().unwrap_or(0);
        shares.extend((0..parts).map(|part| Share { finish: Some((plan.id, part, parts)), phase, ..common.clone() }));
        Pipeline { plan, spread: Spread::Split(shares) }
    }

    /// Cuts whichever side is not yet hashed in step with the other.
    fn partition(&mut self, plan: &Plan, join: Join, sides: [Side; 2]) -> Option<Pipeline> {
        let build_bytes = sides[0].0.estimate().bytes();
        let sides = sides.map(|(residual, pipeline)| (residual, self.by_buckets(residual).unwrap_or(pipeline)));
        let hashed = [0, 1].map(|side| match &sides[side].1.spread {
            Spread::Hashed(hashed) if !self.sizing.is_too_coarse(hashed.buckets(), build_bytes) => Some(hashed.clone()),
            _ => None,
        });
        if let [Some(left), Some(right)] = &hashed
            && aligned(&join, left, right)
        {
            let [build, probe] = sides.map(|(_, pipeline)| pipeline.plan);
            return Some(self.zip(plan, join, [(build, left.clone()), (probe, right.clone())]));
        }
        // Keep the larger side's partitioning if it will do, or else the other's.
        let keys = [0, 1].map(|side| join.keys(side).cloned().collect_vec());
        let kept = [1, 0].into_iter().find_map(|side| Some((side, hashed[side].as_ref()?.keys_among(&keys[side])?)));
        for (side, (residual, pipeline)) in sides.into_iter().enumerate() {
            let keys = match &kept {
                Some((kept, _)) if *kept == side => continue,
                Some((_, places)) => places.iter().map(|&place| keys[side][place].clone()).collect(),
                None => keys[side].clone(),
            };
            self.cut_by_keys(plan, &join, (residual, pipeline), keys);
        }
        None
    }

    fn cut_by_keys(&mut self, plan: &Plan, join: &Join, (residual, pipeline): Side, keys: Vec<Expr>) -> &mut Cut {
        // Neither side of a full join can be split later, and its output is in no bucket order anyway.
        let spreads_nulls =
            join.kind == JoinType::Full && join.nulls == NullEquality::NullEqualsNothing && self.sizing.splits_skew;
        // The side with fewer buckets sets the size of the join's tasks, so both get as many as their sum needs.
        let buckets = self.sizing.buckets(plan.inputs.iter().map(|side| side.estimate().bytes()).sum());
        let cut = self.cut(residual, pipeline, Exchange::Hash, keys);
        (cut.spreads_nulls, cut.buckets) = (spreads_nulls, cut.buckets.max(buckets));
        cut
    }

    /// Gives each task the same buckets of both sides.
    fn zip(&mut self, plan: &Plan, join: Join, sides: [(PlanRef, Hashed); 2]) -> Pipeline {
        let [(build, mut left), (probe, mut right)] = sides;
        for (hashed, other, other_as_build) in [(&mut left, 1, join.kind.swap()), (&mut right, 0, join.kind)] {
            // A side's keys are NULL in the rows that the other side adds by itself, and no longer say where a row is.
            if join.keeps_unmatched(other) {
                hashed.keys.iter_mut().for_each(Vec::clear);
            }
            // To decide whether a row of the other side has a match, one task must see all the rows that could be one.
            if emits_build_rows(other_as_build) {
                hashed.keep_together();
            }
        }
        left.keys.iter_mut().zip(right.keys).for_each(|(left, right)| left.extend(right));
        left.leaves.extend(right.leaves);
        left.common.add_inputs(&right.common);
        Pipeline { plan: plan.placed(self.ids(1), Node::Join(join), vec![build, probe]), spread: Spread::Hashed(left) }
    }
}

/// Whether the two sides are hashed by the same pairs of the join's keys, in the same order.
fn aligned(join: &Join, left: &Hashed, right: &Hashed) -> bool {
    let paired =
        |(left, right): (&Vec<Expr>, &Vec<Expr>)| join.on.iter().any(|(l, r)| left.contains(l) && right.contains(r));
    left.keys.len() == right.keys.len() && left.keys.iter().zip(&right.keys).all(paired)
}
