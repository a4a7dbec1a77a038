//! Places a join: in one task, with its build side broadcast, or with both sides partitioned.

use std::sync::Arc;

use collet_operators::emits_build_rows;
use datafusion::common::Result;
use datafusion::logical_expr::Expr;
use itertools::Itertools;

use super::spread::Hashed;
use super::{Pipeline, Placer, Share, Spread};
use crate::plan::{Join, Node, Plan, PlanRef, Strategy};
use crate::rules::join_strategy;
use crate::settings::JoinStrategy;
use crate::stage::Exchange;

impl Placer<'_> {
    pub(super) fn join(&mut self, plan: &PlanRef, join: &Join) -> Result<Option<Pipeline>> {
        let side = join_strategy::build_side(&plan.inputs);
        let mut join = if side == 0 { join.clone() } else { join.swapped() };
        let (build, probe) = (&plan.inputs[side], &plan.inputs[1 - side]);
        let (strategy, reason) = join_strategy::choose(&join, build, probe, self.settings, self.cluster);
        let forced = self.settings.join_strategy;

        let built = self.place(build)?;
        let outer = self.deferred;
        self.deferred |= build.finished().is_none();
        let probed = self.place(probe)?;
        self.deferred = outer;
        let Some(built) = built else { return Ok(None) };

        // Where the rows are already together, there is nothing to measure or to move.
        if let Some(probed) = &probed {
            match (&built.spread, &probed.spread) {
                (Spread::Single(share), Spread::Single(_)) if forced == JoinStrategy::Auto => {
                    join.placed = Some((Strategy::Local, "both sides are in one task".into()));
                    return Ok(Some(self.beside(plan, join, (built.plan, share.clone()), probed.clone())));
                }
                (Spread::Hashed(left), Spread::Hashed(right)) if forced != JoinStrategy::Broadcast && aligned(&join, left, right) => {
                    join.placed = Some((Strategy::Partitioned, format!("both sides are partitioned by its keys; {reason}")));
                    return Ok(Some(self.zip(plan, join, (built.plan, left.clone()), (Arc::clone(&probed.plan), right.clone()))));
                }
                _ => {}
            }
        }
        let Some(whole) = self.whole(build, true) else {
            // Should the measurement overturn the estimate, a hashed side can still be broadcast, and the reverse
            // costs one more pass over it.
            return Ok(match strategy {
                Strategy::Partitioned => self.cut(build, built, Exchange::Hash, join.keys(0).cloned().collect()),
                Strategy::Broadcast | Strategy::Local => self.cut(build, built, Exchange::Broadcast, Vec::new()),
            });
        };
        let Some(probed) = probed else { return Ok(None) };
        join.placed = Some((strategy, reason));
        Ok(match strategy {
            Strategy::Partitioned => self.partition(plan, join, [(build, built), (probe, probed)]),
            Strategy::Broadcast | Strategy::Local => Some(self.broadcast(plan, join, whole, probed)),
        })
    }

    /// Gives the whole build side to each task of the probe side.
    fn beside(&mut self, plan: &Plan, join: Join, (build, share): (PlanRef, Share), mut probe: Pipeline) -> Pipeline {
        probe.spread.add_inputs(&share);
        Pipeline { plan: plan.placed(self.ids(1), Node::Join(join), vec![build, probe.plan]), spread: probe.spread }
    }

    fn broadcast(&mut self, plan: &Plan, mut join: Join, build: (PlanRef, Share), probe: Pipeline) -> Pipeline {
        let needs_finishing = emits_build_rows(join.kind);
        if let (Spread::Single(_), JoinStrategy::Auto, Some((strategy, _))) = (&probe.spread, self.settings.join_strategy, &mut join.placed) {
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
    fn partition(&mut self, plan: &Plan, join: Join, sides: [(&PlanRef, Pipeline); 2]) -> Option<Pipeline> {
        let sides = sides.map(|(residual, pipeline)| (residual, self.by_buckets(residual).unwrap_or(pipeline)));
        let hashed = [0, 1].map(|side| if let Spread::Hashed(hashed) = &sides[side].1.spread { Some(hashed.clone()) } else { None });
        if let [Some(left), Some(right)] = &hashed
            && aligned(&join, left, right)
        {
            let [build, probe] = sides.map(|(_, pipeline)| pipeline.plan);
            return Some(self.zip(plan, join, (build, left.clone()), (probe, right.clone())));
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
            self.cut(residual, pipeline, Exchange::Hash, keys);
        }
        None
    }

    /// Gives each task the same buckets of both sides.
    fn zip(&mut self, plan: &Plan, join: Join, (build, mut left): (PlanRef, Hashed), (probe, right): (PlanRef, Hashed)) -> Pipeline {
        // A side's keys are NULL in the rows that the other side adds by itself, and no longer say where a row is.
        let surviving = |side: usize, keys: Vec<Expr>| keys.into_iter().filter({
            let survives = !join.keeps_unmatched(1 - side);
            move |_| survives
        });
        left.keys = left.keys.into_iter().zip(right.keys).map(|(l, r)| surviving(0, l).chain(surviving(1, r)).collect()).collect();
        left.leaves.extend(right.leaves);
        left.common.add_inputs(&right.common);
        Pipeline { plan: plan.placed(self.ids(1), Node::Join(join), vec![build, probe]), spread: Spread::Hashed(left) }
    }
}

/// Whether the two sides are hashed by the same pairs of the join's keys, in the same order.
fn aligned(join: &Join, left: &Hashed, right: &Hashed) -> bool {
    let paired = |(left, right): (&Vec<Expr>, &Vec<Expr>)| join.on.iter().any(|(l, r)| left.contains(l) && right.contains(r));
    left.keys.len() == right.keys.len() && left.keys.iter().zip(&right.keys).all(paired)
}
