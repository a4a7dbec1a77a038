//! A node and its coordinator: heartbeats, releases, and the lease that runs while there is none.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use collet_proto::link::{self, CoordinatorLink, LOCAL};
use collet_proto::wire::{Hello, Role, Usage, from_worker, to_worker};
use collet_proto::{QueryId, Scope};
use futures::StreamExt;
use tokio::time::{sleep, timeout};

use super::{DEADLINE, LEASE, MANY, Node, attempt, eventually, numbers};
use crate::Store;

const BUDGET: u64 = 1_000_000;

async fn join(store: &Arc<Store>) -> CoordinatorLink {
    let ((worker, mut link), store) = (link::local(), store.clone());
    tokio::spawn(async move { store.work(worker, LOCAL.into()).await });
    let hello = Hello { role: Role::Shuffle.into(), address: LOCAL.into(), memory_bytes: BUDGET, ..Hello::default() };
    assert_eq!(link.incoming.next().await.unwrap().message, Some(from_worker::Message::Hello(hello)));
    link
}

async fn heartbeat_where(link: &mut CoordinatorLink, wanted: impl Fn(&Usage) -> bool) -> Usage {
    let wait = async {
        loop {
            match link.incoming.next().await.unwrap().message {
                Some(from_worker::Message::Heartbeat(usage)) if wanted(&usage) => return usage,
                _ => {}
            }
        }
    };
    timeout(DEADLINE, wait).await.expect("no such heartbeat came")
}

#[tokio::test]
async fn heartbeats_list_the_queries_and_do_not_wait_for_deletions() {
    let node = Node::start(BUDGET).await;
    for (query, task, rows) in [(1, 0, MANY), (1, 1, 10), (2, 0, 10), (u64::MAX, 0, 0)] {
        node.write(LOCAL, attempt(query, 0, task), numbers(rows)).await.unwrap();
    }
    let mut link = join(&node.store).await;
    assert_eq!(heartbeat_where(&mut link, |_| true).await.queries, [1, 2, u64::MAX]);

    let (slow_deletion, ended) = mpsc::channel::<()>();
    node.store.disk.janitor.start(move || ended.recv().unwrap());
    link.sender().send(to_worker::Message::Release(Scope::Query(QueryId(1)).into()));
    assert!(heartbeat_where(&mut link, |usage| usage.queries == [2, u64::MAX]).await.spill_files > 0);
    slow_deletion.send(()).unwrap();
    heartbeat_where(&mut link, |usage| usage.spill_files == 0).await;
    assert!(node.files().is_empty());
}

#[tokio::test]
async fn data_outlives_its_coordinator_by_one_lease() {
    let node = Node::start(BUDGET).await;
    node.write(LOCAL, attempt(1, 0, 0), numbers(MANY)).await.unwrap();
    let held = node.store.usage();
    let moment = Duration::from_millis(100);
    for _ in 0..2 {
        let link = join(&node.store).await;
        sleep(LEASE + moment).await;
        drop(link);
        sleep(moment).await;
        assert_eq!(node.store.usage(), held);
    }
    eventually(|| node.is_empty()).await;

    // What a task writes after that goes too.
    node.write(LOCAL, attempt(1, 0, 1), numbers(10)).await.unwrap();
    eventually(|| node.is_empty()).await;
}
