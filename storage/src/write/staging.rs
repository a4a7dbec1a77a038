//! The hidden folder of one write, and the lease that says that the write is still running.
//!
//! A lease is made before its folder and removed before it. So a folder without one is never needed again.

use std::collections::BTreeMap;
use std::time::Duration;

use datafusion::common::{Result, exec_err};
use serde::{Deserialize, Serialize};

use super::files::{Files, Listing};
use super::names::{WriteId, join, parent};
use super::sink::Staged;

const LEASE_SUFFIX: &str = ".lease";
pub const RENEWAL: Duration = Duration::from_secs(60);
/// A write whose lease is this much older than a running write's is taken to be dead.
const LEASE_SECONDS: i64 = 600;

#[derive(Clone, Serialize, Deserialize)]
pub struct Staging {
    /// The hidden folder that all writes to one place share.
    pub area: String,
    pub write: WriteId,
    /// The folder around `area` was not there before, so a write that fails should not leave it.
    pub makes_parent: bool,
}

impl Staging {
    pub fn of(area: &str, write: WriteId) -> Staging {
        Staging { area: area.to_owned(), write, makes_parent: false }
    }

    fn folder(&self) -> String {
        join(&self.area, &self.write.to_string())
    }

    fn lease(&self) -> String {
        self.folder() + LEASE_SUFFIX
    }

    pub fn file(&self, name: &str) -> String {
        join(&self.folder(), name)
    }

    pub async fn renew(&self, files: &Files) -> Result<()> {
        files.put_in_shared_folder(&self.lease()).await
    }

    /// Fails unless every file is here as it was reported.
    pub async fn verify(&self, files: &Files, staged: &[Staged]) -> Result<()> {
        let found = files.list(&self.folder()).await?.files;
        match staged.iter().find(|file| found.get(&file.name).is_none_or(|found| found.size != file.bytes)) {
            None => Ok(()),
            Some(file) => exec_err!(
                "{} was written, but is gone; executors and the coordinator must see the same files",
                self.file(&file.name)
            ),
        }
    }

    /// The other writes in `area` that have ended or died, and left something.
    pub async fn dead_neighbours(&self, files: &Files, area: &Listing) -> Result<Vec<WriteId>> {
        // Only the store's own clock is used.
        let leases = area.files.iter().filter_map(|(name, lease)| {
            Some((WriteId::parse(name.strip_suffix(LEASE_SUFFIX)?)?, lease.last_modified.timestamp()))
        });
        let leases: BTreeMap<_, _> = leases.collect();
        let Some(now) = leases.get(&self.write) else { return Ok(Vec::new()) };
        let mut dead: Vec<_> = leases.iter().filter(|(_, at)| now - *at > LEASE_SECONDS).map(|(id, _)| *id).collect();
        for write in area.folders.iter().filter_map(|name| WriteId::parse(name)) {
            // A listing is not a snapshot, and may have passed a lease's place just before it was made.
            if !leases.contains_key(&write) && !files.exists(&Staging::of(&self.area, write).lease()).await? {
                dead.push(write);
            }
        }
        Ok(dead)
    }

    pub async fn remove(&self, files: &Files) -> Result<()> {
        files.delete([self.lease()]).await?;
        files.remove_folder(&self.folder()).await?;
        files.remove_if_empty(&self.area);
        if let Some(parent) = parent(&self.area).filter(|_| self.makes_parent) {
            files.remove_if_empty(parent);
        }
        Ok(())
    }

    pub async fn remove_if_ended(&self, files: &Files) -> Result<()> {
        if files.exists(&self.lease()).await? { Ok(()) } else { self.remove(files).await }
    }
}
