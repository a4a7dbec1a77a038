//! Turns a store's errors into ones that name the file and say whether to try again.

use std::error::Error;

use datafusion::common::{DataFusionError, exec_datafusion_err};
use object_store::client::HttpError;

use super::clients::Client;
use super::transport;
use crate::secrets;

/// A store gave no usable answer for as long as requests are retried. The same work may succeed later.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unavailable(String);

impl Unavailable {
    /// Looks through however many layers have wrapped it.
    pub fn find(error: &DataFusionError) -> Option<&Unavailable> {
        causes(error).find_map(|cause| cause.downcast_ref())
    }
}

impl From<Unavailable> for DataFusionError {
    fn from(error: Unavailable) -> Self {
        DataFusionError::External(Box::new(error))
    }
}

fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| error.source())
}

/// Puts the path in front of an error that arose from it.
pub fn blame(path: &str, error: DataFusionError) -> DataFusionError {
    match Unavailable::find(&error) {
        Some(cause) => Unavailable(format!("cannot read {path}: {cause}")).into(),
        None => exec_datafusion_err!("cannot read {path}: {}", error.message()),
    }
}

pub fn changed() -> DataFusionError {
    exec_datafusion_err!("the file changed after the query began; run the query again")
}

pub fn deleted() -> DataFusionError {
    exec_datafusion_err!("the file was deleted after the query began; run the query again")
}

pub fn explain(client: &Client, error: &object_store::Error) -> DataFusionError {
    let root = causes(error).last().map(ToString::to_string).unwrap_or_default();
    let cause = secrets::hide(root.trim_start_matches("Server returned non-2xx status code: "), &client.secrets);
    let cause = cause.trim_end_matches([':', ' ']);
    if causes(error).filter_map(|cause| cause.downcast_ref::<HttpError>()).any(transport::may_pass) {
        return Unavailable(format!("the store is unavailable, and retrying did not help: {cause}")).into();
    }
    if client.is_anonymous && (cause.starts_with("401") || cause.starts_with("403")) {
        return exec_datafusion_err!(
            "{cause}; the request was unsigned, so give credentials in the environment or as options, \
             or use --instance-credentials"
        );
    }
    exec_datafusion_err!("{cause}")
}
