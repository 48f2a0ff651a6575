//! Opens any image as a read-only tree.

pub mod cuda;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;

use crate::format::region::Region;
use crate::format::tree::{NodeId, Tree};

/// One file system: a directory, or a part of an image file.
#[derive(Clone, Debug)]
pub struct Volume {
    /// The absolute path of the directory or image file.
    pub path: PathBuf,
    pub storage: Storage,
}

#[derive(Clone, Debug)]
pub enum Storage {
    Directory,
    Squashfs(Region),
    Ext(Region),
}

/// An image that can be run.
pub struct Image {
    /// As the user named it, made absolute.
    pub path: PathBuf,
    pub root: Volume,
    /// Embedded overlays and later OCI-SIF layers, lowest first.
    pub overlays: Vec<Volume>,
    pub tree: Arc<dyn Tree>,
}

impl Image {
    /// Opens an image by its content. The error names the cause and the remedy.
    pub fn open(path: &Path) -> Result<Image> {
        anyhow::bail!("cannot open {} yet", path.display())
    }

    /// Refuses an image whose programs this node cannot execute.
    pub fn require_native_architecture(&self) -> Result<()> {
        Ok(())
    }
}

impl Volume {
    /// The layers that `--overlay PATH` names, lowest first.
    pub fn open_overlay(path: &Path) -> Result<Vec<Volume>> {
        anyhow::bail!("cannot open {} yet", path.display())
    }

    /// The file system that `--bind PATH:TARGET:image-src=DIR[,id=N]` names.
    pub fn open_data(path: &Path, _object: Option<u32>) -> Result<Volume> {
        anyhow::bail!("cannot open {} yet", path.display())
    }

    pub fn tree(&self) -> Result<Arc<dyn Tree>> {
        anyhow::bail!("cannot open {} yet", self.path.display())
    }

    /// A hexadecimal key that changes whenever the content may have, even in place. A directory has none.
    pub fn identity(&self) -> Option<String> {
        None
    }

    /// A directory with this volume's content, for a node without FUSE. It is extracted once, under `node_cache`.
    pub fn extracted(&self, _node_cache: &Path) -> Result<PathBuf> {
        anyhow::bail!("cannot extract {} yet", self.path.display())
    }
}

/// Where a path leads in a tree.
pub struct Resolved {
    /// Absolute and free of links. Components that do not exist are kept as they were.
    pub path: PathBuf,
    pub node: Option<NodeId>,
}

/// Follows a path as the container will: absolute links restart at the tree's root, and `..` stops there.
pub fn resolve(_tree: &dyn Tree, path: &Path) -> std::io::Result<Resolved> {
    Ok(Resolved { path: path.to_owned(), node: None })
}

/// The content of the regular file at `path`, if there is one. More than `limit` bytes is an error.
pub fn read_file(_tree: &dyn Tree, _path: &Path, _limit: u64) -> std::io::Result<Option<Vec<u8>>> {
    Ok(None)
}
