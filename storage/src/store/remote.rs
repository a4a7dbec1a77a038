//! Lists a bucket in as few round trips as it can, and pins the version of what it finds.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use futures::TryStreamExt;
use object_store::path::Path;
use object_store::{Error, ObjectMeta, ObjectStoreExt, Result};

use super::clients::Client;
use super::{Children, Pinned, Version};
use crate::location::is_within;

/// The children of each folder, by its URL.
pub type Tree = HashMap<String, Children>;

pub fn version(meta: &ObjectMeta) -> Version {
    match &meta.e_tag {
        Some(tag) if tag.starts_with("W/") => Version::Stamp(tag.clone()),
        // Azure quotes a tag in a header but not in a listing.
        Some(tag) => Version::Tag(tag.trim_matches('"').to_owned()),
        None => Version::Stamp(meta.last_modified.timestamp().to_string()),
    }
}

/// A file or folder in a bucket.
pub struct Place<'a> {
    pub client: Arc<Client>,
    pub root: &'a str,
    pub path: &'a str,
    pub key: Path,
}

impl Place<'_> {
    fn pin(&self, path: String, meta: &ObjectMeta) -> Pinned {
        let version = version(meta);
        let generation = match version {
            Version::Tag(_) => self.client.identity,
            // Two contents can have one stamp, so nothing cached from an earlier listing will do.
            Version::Stamp(_) => SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |now| now.as_nanos() as u64),
        };
        Pinned { path, size: meta.size, version, generation, staged: None }
    }

    /// Some tools mark a folder with an empty object of its name, which is no file in it.
    fn pin_child(&self, meta: &ObjectMeta) -> Option<Pinned> {
        let path = format!("{}/{}", self.root, meta.location);
        (path != self.path && is_within(&path, self.path)).then(|| self.pin(path, meta))
    }

    pub async fn file(&self) -> Result<Option<Pinned>> {
        match self.client.objects.head(&self.key).await {
            Ok(meta) => Ok(Some(self.pin(self.path.to_owned(), &meta))),
            Err(Error::NotFound { .. }) => Ok(None),
            Err(cause) => Err(cause),
        }
    }

    pub async fn children(&self) -> Result<Children> {
        let found = self.client.objects.list_with_delimiter(Some(&self.key)).await?;
        Ok(Children {
            files: found.objects.iter().filter_map(|meta| self.pin_child(meta)).collect(),
            folders: found.common_prefixes.iter().map(|prefix| format!("{}/{prefix}", self.root)).collect(),
        })
    }

    /// This folder and all below it, from one listing. Empty if there is no such folder.
    pub async fn tree(&self) -> Result<Tree> {
        let mut tree = Tree::new();
        let mut listing = self.client.objects.list(Some(&self.key));
        while let Some(meta) = listing.try_next().await? {
            if let Some(file) = self.pin_child(&meta) {
                self.folder_of(&file.path, &mut tree).files.push(file);
            }
        }
        Ok(tree)
    }

    /// The folder that holds `path`, which is entered in its own parent if it is new.
    fn folder_of<'t>(&self, path: &str, tree: &'t mut Tree) -> &'t mut Children {
        let folder = path.rsplit_once('/').map_or(self.path, |(folder, _)| folder);
        if folder != self.path && !tree.contains_key(folder) {
            self.folder_of(folder, tree).folders.push(folder.to_owned());
        }
        tree.entry(folder.to_owned()).or_default()
    }
}
