//! Finds the cheapest order for each group of inner joins.
//!
//! The whole group is searched each time, with finished stages as leaves of known size. Other joins stay where they
//! are and count as single relations: key filters give their neighbours most of what moving them would.

use std::rc::Rc;

use datafusion::common::{JoinType, NullEquality, Result};
use datafusion::logical_expr::utils::{conjunction, split_conjunction};
use datafusion::logical_expr::{BinaryExpr, Expr, Operator};
use itertools::Itertools;

use crate::estimate::{ColumnEstimate, Known, match_share, selectivity};
use crate::plan::{Join, Node, Plan, PlanRef};

/// The search visits three to this power pairs of subsets. Larger groups are first reduced greedily.
const EXHAUSTIVE_RELATIONS: usize = 9;
/// Estimates are rough, so a new order must be this much cheaper than the one in hand.
const CLEAR_GAIN: f64 = 0.9;
/// What storing and indexing a build row costs, where probing with a row or emitting one costs 1.
const BUILD_COST: f64 = 3.0;

/// A set of relations, a bit for each.
type Set = u64;

/// Returns the new plan, and adds a line to `changes` for each group whose order changed.
pub(crate) fn reorder(plan: &PlanRef, changes: &mut Vec<String>) -> Result<PlanRef> {
    let mut relations = Vec::new();
    let mut conditions = Vec::new();
    let written = flatten(plan, &mut relations, &mut conditions, Set::BITS as usize);
    if relations.len() < 3 {
        return plan.map_inputs(|input| reorder(input, changes));
    }
    let reordered: Vec<_> = relations.iter().map(|relation| reorder(relation, changes)).try_collect()?;
    let graph = Graph::new(reordered, conditions);
    let (current, best) = (graph.evaluate(&written), graph.search());
    if best.cost < CLEAR_GAIN * current.cost {
        let [from, to] =
            [&current, &best].map(|order| format!("{} at a cost of {:.0}", graph.show(&order.tree), order.cost));
        changes.push(format!("{from} becomes {to}"));
        return Ok(graph.build(&best.tree, &mut Vec::new()).0);
    }
    let place = |old: &PlanRef| relations.iter().position(|relation| PlanRef::ptr_eq(relation, old));
    plan.replace(&mut |old| place(old).map(|index| PlanRef::clone(&graph.relations[index])))
}

enum Tree {
    Relation(usize),
    Join(Rc<Tree>, Rc<Tree>),
}

/// Collects at most `room` relations that inner joins connect, and the conditions on them.
fn flatten(plan: &PlanRef, relations: &mut Vec<PlanRef>, conditions: &mut Vec<Expr>, room: usize) -> Rc<Tree> {
    match &plan.node {
        Node::Join(join) if is_movable(join) && room >= 2 => {
            conditions.extend(join.on.iter().map(|(left, right)| left.clone().eq(right.clone())));
            conditions.extend(join.condition.iter().flat_map(split_conjunction).cloned());
            let before = relations.len();
            let left = flatten(&plan.inputs[0], relations, conditions, room - 1);
            let right = flatten(&plan.inputs[1], relations, conditions, room - (relations.len() - before));
            Rc::new(Tree::Join(left, right))
        }
        _ => {
            relations.push(PlanRef::clone(plan));
            Rc::new(Tree::Relation(relations.len() - 1))
        }
    }
}

fn is_movable(join: &Join) -> bool {
    let mut exprs = join.keys(0).chain(join.keys(1)).chain(&join.condition);
    join.kind == JoinType::Inner && join.nulls == NullEquality::NullEqualsNothing && !exprs.any(Expr::is_volatile)
}

struct Graph {
    relations: Vec<PlanRef>,
    /// Expressions that are all equal, each with the one relation that it is over.
    classes: Vec<Vec<(usize, Expr)>>,
    /// The other conditions, the relations that each needs, and the share of rows that it keeps.
    conditions: Vec<(Expr, Set, f64)>,
}

/// One way to join some of the relations.
#[derive(Clone)]
struct Order {
    set: Set,
    tree: Rc<Tree>,
    rows: f64,
    cost: f64,
    /// For each class, its values here, if any member is here.
    keys: Vec<Option<ColumnEstimate>>,
}

impl Graph {
    fn new(relations: Vec<PlanRef>, conditions: Vec<Expr>) -> Self {
        let known = Known::of(relations.iter().map(AsRef::as_ref));
        let mut graph = Self { relations, classes: Vec::new(), conditions: Vec::new() };
        for condition in conditions {
            let member =
                |expr: &Expr| Some((graph.relations.iter().position(|plan| plan.supplies(expr))?, expr.clone()));
            match equality(&condition).and_then(|(left, right)| member(left).zip(member(right))) {
                Some((left, right)) if left.0 != right.0 => {
                    let touched = graph.classes.extract_if(.., |class| class.contains(&left) || class.contains(&right));
                    let merged = touched.flatten().chain([left.clone(), right.clone()]).unique().collect();
                    graph.classes.push(merged);
                }
                _ => {
                    let (set, share) = (graph.set_of(&condition), selectivity(&condition, &mut known.clone()));
                    graph.conditions.push((condition, set, share));
                }
            }
        }
        graph
    }

    fn set_of(&self, expr: &Expr) -> Set {
        let owners =
            expr.column_refs().into_iter().filter_map(|c| self.relations.iter().position(|plan| plan.has(&c.name)));
        owners.fold(0, |set, relation| set | 1 << relation)
    }

    fn relation(&self, index: usize) -> Order {
        let known = Known::of([self.relations[index].as_ref()]);
        let key = |class: &Vec<(usize, Expr)>| {
            class.iter().find(|member| member.0 == index).map(|member| known.expr(&member.1))
        };
        let keys = self.classes.iter().map(key).collect();
        Order { set: 1 << index, tree: Rc::new(Tree::Relation(index)), rows: known.rows, cost: 0.0, keys }
    }

    /// The conditions that can first be checked when these two sets are joined.
    fn conditions_between(&self, left: Set, right: Set) -> impl Iterator<Item = &(Expr, Set, f64)> {
        self.conditions
            .iter()
            .filter(move |(_, set, _)| set & !(left | right) == 0 && set & left != 0 && set & right != 0)
    }

    fn are_connected(&self, left: &Order, right: &Order) -> bool {
        left.keys.iter().zip(&right.keys).any(|(left, right)| left.is_some() && right.is_some())
            || self.conditions_between(left.set, right.set).next().is_some()
    }

    fn join(&self, left: &Order, right: &Order) -> Order {
        let pairs = || left.keys.iter().zip(&right.keys);
        let (share, met) = match_share(pairs().filter_map(|(left, right)| left.zip(*right)));
        let mut met = met.into_iter();
        let keys = pairs().map(|(l, r)| if l.is_some() && r.is_some() { met.next() } else { l.or(*r) }).collect();
        let matches = (left.rows * right.rows * share).min(1e30);
        let kept: f64 = self.conditions_between(left.set, right.set).map(|(.., share)| share).product();
        let cost =
            left.cost + right.cost + BUILD_COST * left.rows.min(right.rows) + left.rows.max(right.rows) + matches;
        let tree = Rc::new(Tree::Join(Rc::clone(&left.tree), Rc::clone(&right.tree)));
        Order { set: left.set | right.set, tree, rows: (matches * kept).max(1.0), cost, keys }
    }

    fn evaluate(&self, tree: &Tree) -> Order {
        match tree {
            Tree::Relation(index) => self.relation(*index),
            Tree::Join(left, right) => self.join(&self.evaluate(left), &self.evaluate(right)),
        }
    }

    fn search(&self) -> Order {
        let mut parts = (0..self.relations.len()).map(|index| self.relation(index)).collect_vec();
        loop {
            if parts.len() <= EXHAUSTIVE_RELATIONS
                && let Some(best) = self.best_without_cross_joins(&parts)
            {
                return best;
            }
            self.join_best_pair(&mut parts);
        }
    }

    /// Joins the two parts whose result is smallest beside its larger input, preferring any that are connected.
    fn join_best_pair(&self, parts: &mut Vec<Order>) {
        let pairs = (0..parts.len()).flat_map(|b| (0..b).map(move |a| (a, b)));
        let scored = pairs.map(|(a, b)| {
            let joined = self.join(&parts[a], &parts[b]);
            ((!self.are_connected(&parts[a], &parts[b]), joined.rows), a, b, joined)
        });
        if let Some((_, a, b, joined)) = scored.min_by(|x, y| x.0.0.cmp(&y.0.0).then(x.0.1.total_cmp(&y.0.1))) {
            parts[a] = joined;
            parts.remove(b);
        }
    }

    /// Dynamic programming over the subsets of `parts`.
    fn best_without_cross_joins(&self, parts: &[Order]) -> Option<Order> {
        let mut best: Vec<Option<Order>> = vec![None; 1 << parts.len()];
        for (index, part) in parts.iter().enumerate() {
            best[1 << index] = Some(part.clone());
        }
        for set in 1..best.len() {
            let subsets = std::iter::successors(Some((set - 1) & set), |subset| Some((subset.checked_sub(1)?) & set));
            for subset in subsets.take_while(|&subset| subset > set ^ subset) {
                if let (Some(left), Some(right)) = (&best[subset], &best[set ^ subset])
                    && self.are_connected(left, right)
                    && best[set].as_ref().is_none_or(|best| left.cost + right.cost < best.cost)
                {
                    let joined = self.join(left, right);
                    if best[set].as_ref().is_none_or(|best| joined.cost < best.cost) {
                        best[set] = Some(joined);
                    }
                }
            }
        }
        best.pop().flatten()
    }

    /// `placed` collects the conditions that are already checked.
    fn build(&self, tree: &Tree, placed: &mut Vec<usize>) -> (PlanRef, Set) {
        let (left, right) = match tree {
            Tree::Join(left, right) => (self.build(left, placed), self.build(right, placed)),
            Tree::Relation(index) => {
                // Two members of a class in one relation must be compared here, since each join compares just one.
                let members = self.classes.iter().map(|class| class.iter().filter(|member| member.0 == *index));
                let equal =
                    members.flat_map(|members| members.tuple_windows().map(|(a, b)| a.1.clone().eq(b.1.clone())));
                let plan = PlanRef::clone(&self.relations[*index]);
                let filtered =
                    conjunction(equal).map(|filter| Plan::new(Node::Filter(filter), vec![PlanRef::clone(&plan)]));
                return (filtered.unwrap_or(plan), 1 << index);
            }
        };
        let member = |class: &[(usize, Expr)], set: Set| {
            class.iter().find(|member| set >> member.0 & 1 == 1).map(|m| m.1.clone())
        };
        let mut on =
            self.classes.iter().filter_map(|class| member(class, left.1).zip(member(class, right.1))).collect_vec();
        let mut rest = Vec::new();
        for (index, (condition, set, _)) in self.conditions.iter().enumerate() {
            if set & !(left.1 | right.1) != 0 || placed.contains(&index) {
                continue;
            }
            placed.push(index);
            match equality(condition) {
                Some((a, b)) if left.0.supplies(a) && right.0.supplies(b) => on.push((a.clone(), b.clone())),
                Some((a, b)) if left.0.supplies(b) && right.0.supplies(a) => on.push((b.clone(), a.clone())),
                _ => rest.push(condition.clone()),
            }
        }
        (Plan::new(Node::Join(Join::inner(on, conjunction(rest))), vec![left.0, right.0]), left.1 | right.1)
    }

    fn show(&self, tree: &Tree) -> String {
        match tree {
            Tree::Relation(index) => {
                self.relations[*index].reads().next().map_or("rows".into(), |read| read.source.to_string())
            }
            Tree::Join(left, right) => format!("({}, {})", self.show(left), self.show(right)),
        }
    }
}

fn equality(expr: &Expr) -> Option<(&Expr, &Expr)> {
    if let Expr::BinaryExpr(BinaryExpr { left, op: Operator::Eq, right }) = expr { Some((left, right)) } else { None }
}
