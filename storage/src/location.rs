//! Turns the paths and URLs that users write into absolute paths.

use std::path::{Component, PathBuf};

use datafusion::common::{Result, plan_datafusion_err, plan_err};
use url::Url;

/// Resolves `.` and `..` by spelling alone, so that the outcome says nothing about which folders exist.
pub fn absolute(location: &str) -> Result<String> {
    let written = match location.split_once("://") {
        Some((scheme, _)) if scheme.eq_ignore_ascii_case("file") => file_url(location)?,
        // Only the scheme is repeated, since the rest may hold a password.
        Some((scheme, _)) => return plan_err!("{scheme}:// is not supported; give a local path or a file:// URL"),
        None => PathBuf::from(location),
    };
    let full = std::path::absolute(written).map_err(|cause| plan_datafusion_err!("bad path '{location}': {cause}"))?;
    let mut path = PathBuf::new();
    for component in full.components() {
        if component == Component::ParentDir {
            path.pop();
        } else {
            path.push(component);
        }
    }
    path.into_os_string().into_string().map_err(|_| plan_datafusion_err!("the path of {location} is not UTF-8"))
}

fn file_url(location: &str) -> Result<PathBuf> {
    Url::parse(location)
        .ok()
        .filter(|url| url.query().is_none() && url.fragment().is_none())
        .and_then(|url| url.to_file_path().ok())
        .ok_or_else(|| plan_datafusion_err!("bad URL {location}: write file:///absolute/path, with ? and # escaped"))
}

pub fn file_name(path: &str) -> &str {
    path.rsplit_once('/').map_or(path, |(_, name)| name)
}
