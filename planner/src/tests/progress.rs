//! Whatever order stages end in, and however they end, the planner always has something running until the result.

use collet_proto::StageId;

use super::{CLUSTER, Case, Outcome, output};
use crate::{Exchange, Stage};

const QUERIES: [&str; 4] = [
    "SELECT id FROM sales JOIN shops ON shop = shop_id JOIN items ON item = item_id WHERE town < 3 AND weight % 7 = 1",
    "SELECT count(*) FROM sales JOIN shops a ON shop = a.shop_id JOIN shops b ON item = b.shop_id
     WHERE a.town % 7 = 1 AND b.town % 7 = 2 AND EXISTS (SELECT 1 FROM shops WHERE town % 7 = 9)",
    "SELECT a.id FROM (SELECT id FROM sales JOIN shops ON shop = shop_id WHERE town % 3 = 1) a,
     (SELECT id FROM sales JOIN items ON item = item_id WHERE weight % 7 = 1) b ORDER BY a.id",
    "SELECT shop, count(DISTINCT item), count(DISTINCT amount) FROM sales LEFT JOIN refunds ON id = sale
     WHERE item NOT IN (SELECT item_id FROM items WHERE weight % 7 = 1) GROUP BY shop",
];

#[test]
fn the_planner_never_stalls() {
    let mut cancelled = 0;
    for seed in 0..240 {
        let mut random = fastrand::Rng::with_seed(seed);
        let strategy = random.choice(["auto", "broadcast", "partitioned"]).unwrap();
        let case = Case::new(QUERIES[seed as usize % QUERIES.len()], &[]).set("join_strategy", strategy);
        let mut planner = case.set("task_bytes", random.choice(["1", "2000"]).unwrap()).planner();
        let mut running: Vec<Stage> = Vec::new();
        for round in 0.. {
            running.extend(planner.next_stages(CLUSTER).unwrap());
            let unneeded: Vec<StageId> = planner.take_unneeded();
            cancelled += running.extract_if(.., |stage| unneeded.contains(&stage.id)).count();
            assert!(!running.is_empty() && round < 100, "seed {seed} stalls in round {round}");
            let stage = running.swap_remove(random.usize(..running.len()));
            if random.u8(..15) == 0 {
                if !planner.take_back(stage.id).unwrap() {
                    break;
                }
            } else if stage.exchange == Exchange::Result {
                break;
            } else {
                let rows = random.choice([0, 10, 100_000, 100_000_000]).unwrap();
                planner.finish(stage.id, Some(output(&stage, Outcome::Rows(rows))), &[]).unwrap();
            }
        }
    }
    assert!(cancelled > 0, "no running stage ever became unneeded");
}
