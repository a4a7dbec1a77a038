//! Turns the paths and URLs that users write into one spelling each: an absolute path, or `scheme://authority/key`.

use std::path::{Component, PathBuf};

use datafusion::common::{Result, plan_datafusion_err, plan_err};
use object_store::path::Path;
use url::Url;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Service {
    S3,
    Gcs,
    Azure,
    Http,
}

/// The parts of a URL that [`absolute`] returned.
#[derive(Clone, Copy, Debug)]
pub struct Remote<'a> {
    pub service: Service,
    /// The scheme and the authority.
    pub root: &'a str,
    /// A bucket, a container, `container@host`, or a web server.
    pub authority: &'a str,
    key: &'a str,
}

impl<'a> Remote<'a> {
    /// `None` for a local path.
    pub fn of(path: &'a str) -> Option<Remote<'a>> {
        let (scheme, rest) = path.split_once("://")?;
        let service = match scheme {
            "s3" => Service::S3,
            "gs" => Service::Gcs,
            "az" => Service::Azure,
            "http" | "https" => Service::Http,
            _ => return None,
        };
        let (authority, key) = rest.split_once('/').unwrap_or((rest, ""));
        Some(Remote { service, root: &path[..path.len() - rest.len() + authority.len()], authority, key })
    }

    /// A bucket's keys are written as they are. Only a web address is percent-encoded.
    pub fn key(&self) -> Result<Path> {
        let key = if self.service == Service::Http { Path::from_url_path(self.key) } else { Path::parse(self.key) };
        // Some web servers take a backslash or `..;` for a way up.
        let climbs = |key: &Path| key.as_ref().contains('\\') || key.as_ref().contains("..;");
        key.ok().filter(|key| self.service != Service::Http || !climbs(key)).ok_or_else(|| {
            plan_datafusion_err!("bad path {}/{}: a segment is empty, `.`, `..` or not plain text", self.root, self.key)
        })
    }
}

/// Resolves `.` and `..` by spelling alone, so that the outcome says nothing about which folders exist.
pub fn absolute(location: &str) -> Result<String> {
    let Some((scheme, rest)) = location.split_once("://") else { return local(location, location.into()) };
    let url = match scheme.to_ascii_lowercase().as_str() {
        "file" => return local(location, file_url(location)?),
        "s3" | "s3a" => bucket_url("s3", rest)?,
        "gs" | "gcs" => bucket_url("gs", rest)?,
        "az" | "azure" | "abfs" | "abfss" => bucket_url("az", rest)?,
        "http" | "https" => web_url(location)?,
        // Only the scheme is repeated, since the rest may hold a password.
        _ => return plan_err!("{scheme}:// is not supported; use a local path, s3://, gs://, az:// or https://"),
    };
    Remote::of(&url).map(|remote| remote.key()).transpose()?;
    Ok(url)
}

fn local(location: &str, written: PathBuf) -> Result<String> {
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

fn bucket_url(scheme: &str, rest: &str) -> Result<String> {
    let authority = rest.split('/').next().unwrap_or_default();
    let is_valid = match authority.split_once('@') {
        Some((container, host)) => scheme == "az" && is_name(container) && azure_account(host).is_some(),
        None => is_name(authority),
    };
    // In a key, `?` is a wildcard, but `?name=` is a signature that was pasted with its URL.
    let query = rest.split_once('?').and_then(|(_, query)| query.split('/').next());
    if !is_valid || query.is_some_and(|query| query.contains('=')) {
        return plan_err!("bad URL: write {scheme}://bucket/path, and give any credentials as options");
    }
    Ok(format!("{scheme}://{}", rest.trim_end_matches('/')))
}

/// Whether `name` can go into a host name or a URL's path without changing what the rest of it means.
pub fn is_name(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '$')
        && name.chars().all(|letter| letter.is_ascii_alphanumeric() || "-._$".contains(letter))
}

pub fn azure_account(host: &str) -> Option<&str> {
    let (account, domain) = host.split_once('.')?;
    (is_name(account) && matches!(domain, "dfs.core.windows.net" | "blob.core.windows.net")).then_some(account)
}

/// No refusal repeats the URL, since it may hold a secret.
pub fn web_url(location: &str) -> Result<String> {
    let url = Url::parse(location).map_err(|cause| plan_datafusion_err!("bad URL: {cause}"))?;
    if !matches!(url.scheme(), "http" | "https") {
        return plan_err!("bad URL: it must start with https:// or http://");
    }
    if !url.username().is_empty() || url.password().is_some() || url.query().is_some() || url.fragment().is_some() {
        return plan_err!(
            "a URL may not have a user, a password, a query or a fragment; \
             use the options http.authorization and http.query of CREATE EXTERNAL TABLE"
        );
    }
    Ok(url.as_str().trim_end_matches('/').to_owned())
}

pub fn file_name(path: &str) -> &str {
    path.rsplit_once('/').map_or(path, |(_, name)| name)
}

/// Whether `path` is `folder` or lies below it, by whole segments.
pub fn is_within(path: &str, folder: &str) -> bool {
    path.strip_prefix(folder).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}
