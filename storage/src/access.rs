//! Decides which paths a process may read.

use std::path::{Path, PathBuf};

use datafusion::common::{Result, plan_datafusion_err, plan_err};

use crate::location;

#[derive(Clone, Debug)]
pub enum Access {
    Anywhere,
    /// Only these paths or `file://` URLs, and what lies below them once links are followed.
    Below(Vec<String>),
}

/// An [`Access`] whose roots have had their links followed.
#[derive(Debug)]
pub struct Guard {
    roots: Option<Vec<PathBuf>>,
}

impl Guard {
    pub fn new(access: Access) -> Result<Guard> {
        let Access::Below(roots) = access else { return Ok(Guard { roots: None }) };
        let resolve = |root: &String| {
            let path = location::absolute(root)?;
            std::fs::canonicalize(&path).map_err(|cause| plan_datafusion_err!("cannot open {path}: {cause}"))
        };
        Ok(Guard { roots: Some(roots.iter().map(resolve).collect::<Result<_>>()?) })
    }

    /// The refusal is the same whether or not `path` exists.
    pub fn check(&self, path: &str) -> Result<()> {
        let Some(roots) = &self.roots else { return Ok(()) };
        // `Path::starts_with` compares whole components, so /data does not admit /data2.
        if real_ancestor(Path::new(path)).is_some_and(|real| roots.iter().any(|root| real.starts_with(root))) {
            return Ok(());
        }
        plan_err!("{path} is outside the folders that this server may read; start the server with --allow to add one")
    }
}

/// Where `path` really is or, if it is missing, its nearest ancestor. A broken link could lead anywhere, so has none.
fn real_ancestor(path: &Path) -> Option<PathBuf> {
    path.ancestors().find(|ancestor| ancestor.symlink_metadata().is_ok())?.canonicalize().ok()
}
