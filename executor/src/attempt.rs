//! Makes sure that an attempt ends in exactly one report, whatever happens to it.

use std::any::Any;
use std::panic::AssertUnwindSafe;
use std::time::Duration;

use collet_operators::classify;
use collet_proto::wire::{self, report::Outcome};
use collet_proto::{AttemptId, TaskError};
use cpu_time::ThreadTime;
use datafusion::common::Result;
use futures::FutureExt;
use tokio_util::sync::CancellationToken;

pub(crate) async fn supervise(
    id: AttemptId,
    run: impl Future<Output = Result<wire::Output>>,
    cancel: CancellationToken,
) -> wire::Report {
    let mut busy = Duration::ZERO;
    let mut run = Box::pin(AssertUnwindSafe(run).catch_unwind());
    let timed = std::future::poll_fn(|context| {
        let start = ThreadTime::now();
        let poll = run.poll_unpin(context);
        busy += start.elapsed();
        poll
    });
    let outcome = match cancel.run_until_cancelled(timed).await {
        Some(Ok(Ok(mut output))) => {
            output.work.get_or_insert_default().cpu_nanos = busy.as_nanos() as u64;
            Outcome::Output(output)
        }
        Some(Ok(Err(error))) => Outcome::Failure(classify(&error).into()),
        Some(Err(panic)) => Outcome::Failure(TaskError::Bug(panic_message(panic.as_ref())).into()),
        None => Outcome::Failure(TaskError::Cancelled.into()),
    };
    wire::Report { attempt: Some(id.into()), outcome: Some(outcome) }
}

fn panic_message(panic: &(dyn Any + Send)) -> String {
    let text = panic.downcast_ref::<String>().map(String::as_str).or_else(|| panic.downcast_ref::<&str>().copied());
    format!("a task panicked: {}", text.unwrap_or("no message"))
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn failure(run: impl Future<Output = Result<wire::Output>>, cancel: CancellationToken) -> TaskError {
        match supervise(wire::Attempt::default().into(), run, cancel).await.outcome {
            Some(Outcome::Failure(failure)) => failure.into(),
            other => panic!("expected a failure, not {other:?}"),
        }
    }

    #[tokio::test]
    async fn a_panic_becomes_a_report() {
        let error = failure(async { panic!("index {} is out of range", 7) }, CancellationToken::new()).await;
        assert_eq!(error, TaskError::Bug("a task panicked: index 7 is out of range".into()));
    }

    #[tokio::test]
    async fn a_cancelled_attempt_stops_and_reports() {
        let cancel = CancellationToken::new();
        let run = async {
            cancel.cancel();
            std::future::pending().await
        };
        assert_eq!(failure(run, cancel.clone()).await, TaskError::Cancelled);
    }
}
