//! Looks around in a tree without ever failing. Damage is remembered for the report.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use super::Remark;
use crate::format::elf::Contents;
use crate::format::tree::{Attributes, Kind, NodeId, Tree};
use crate::image::{Child, resolve};
use crate::sys::lock;

/// How much of a text file is read.
const TEXT_LIMIT: u64 = 256 << 10;
/// How many entries of one directory are looked at.
const LISTING_LIMIT: usize = 100_000;
/// In a directory of more bytes or entries than this, a few lookups cost less than a listing.
const LARGE_DIRECTORY: u64 = 4096;
const MANY_ENTRIES: usize = 32;
/// The most components of a folder's path.
const DEPTH_LIMIT: usize = 128;
const DAMAGE_LIMIT: usize = 8;

pub struct Files<'a> {
    pub tree: &'a dyn Tree,
    folders: Mutex<HashMap<PathBuf, Option<Found>>>,
    listings: Mutex<HashMap<PathBuf, Arc<Vec<String>>>>,
    damage: Mutex<Vec<Remark>>,
}

/// A file or a directory that exists.
#[derive(Clone, Debug)]
pub struct Found {
    /// Free of links.
    pub path: PathBuf,
    pub node: NodeId,
    pub attributes: Attributes,
}

/// A path's last component, or nothing if that is not text: no name that we look for is otherwise.
pub fn name_of(path: &Path) -> &str {
    path.file_name().and_then(OsStr::to_str).unwrap_or_default()
}

pub fn folder_of(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

/// How many leading components two paths share.
pub fn nearness(left: &Path, right: &Path) -> usize {
    left.components().zip(right.components()).take_while(|(left, right)| left == right).count()
}

impl<'a> Files<'a> {
    pub fn new(tree: &'a dyn Tree) -> Self {
        Files { tree, folders: Mutex::default(), listings: Mutex::default(), damage: Mutex::default() }
    }

    pub fn damage(&self) -> Vec<Remark> {
        lock(&self.damage).clone()
    }

    /// A loop of links or a closed directory hides nothing from us that the job could see, so only damage is kept.
    fn tolerate<T>(&self, path: &Path, result: io::Result<T>) -> Option<T> {
        let remember = |error: &io::Error| {
            let mut damage = lock(&self.damage);
            let is_damage = matches!(error.raw_os_error(), None | Some(libc::EIO));
            if is_damage && damage.len() < DAMAGE_LIMIT && damage.iter().all(|known| known.file != path) {
                damage.push(Remark { file: path.to_owned(), text: error.to_string() });
            }
        };
        result.inspect_err(remember).ok()
    }

    /// Most paths share their folder with an earlier one, and in a directory each step is a system call.
    pub fn locate(&self, path: &Path) -> Option<Found> {
        let (mut resolved, mut node) = (PathBuf::from("/"), None);
        if let Some((parent, name)) = path.parent().zip(path.file_name()) {
            let folder = self.folder(parent)?;
            node = Some(self.tolerate(path, self.tree.lookup(folder.node, name))??);
            resolved = folder.path.join(name);
        }
        let found = |path: PathBuf, node| {
            Some(Found { attributes: self.tolerate(&path, self.tree.attributes(node))?, path, node })
        };
        node.and_then(|node| found(resolved, node)).filter(|found| found.attributes.kind != Kind::Symlink).or_else(
            || {
                let resolved = self.tolerate(path, resolve(self.tree, path))?;
                found(resolved.path, resolved.node?)
            },
        )
    }

    pub fn file(&self, path: impl AsRef<Path>) -> Option<Found> {
        self.locate(path.as_ref()).filter(|found| found.attributes.kind == Kind::File)
    }

    pub fn folder(&self, path: impl AsRef<Path>) -> Option<Found> {
        let path = path.as_ref();
        let known = || lock(&self.folders);
        if let Some(folder) = known().get(path) {
            return folder.clone();
        }
        let is_sane = path.components().nth(DEPTH_LIMIT).is_none();
        let folder = is_sane.then(|| self.locate(path))?.filter(|found| found.attributes.kind == Kind::Directory);
        known().insert(path.to_owned(), folder.clone());
        folder
    }

    /// Whether a folder has an entry of this name, of any kind.
    pub fn has(&self, folder: &Found, name: &str) -> bool {
        self.tolerate(&folder.path, self.tree.lookup(folder.node, name.as_ref())).flatten().is_some()
    }

    pub fn contents(&self, file: &Found) -> Option<Contents<'a>> {
        self.tolerate(&file.path, Contents::of_node(self.tree, file.node))
    }

    /// The start of a text file.
    pub fn text(&self, path: impl AsRef<Path>) -> Option<String> {
        let file = self.file(path)?;
        let bytes = self.tolerate(&file.path, self.contents(&file)?.read_some(0, TEXT_LIMIT))?;
        Some(String::from_utf8_lossy(&crate::format::text::normalise(&bytes)).into_owned())
    }

    /// At most `limit` entries of a directory.
    pub fn children(&self, path: &Path, node: NodeId, limit: usize) -> Vec<Child> {
        let mut children = Vec::new();
        let listed = self.tree.list(node, 0, &mut |entry| {
            children.push(Child { name: entry.name.to_owned(), id: entry.id, kind: entry.kind });
            if children.len() < limit { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        });
        self.tolerate(path, listed);
        children
    }

    /// The names in a folder that are text, sorted.
    pub fn names(&self, folder: impl AsRef<Path>) -> Vec<String> {
        self.folder(folder).map(|folder| self.names_in(&folder)).unwrap_or_default()
    }

    /// The same, for a folder that is asked about again and again.
    pub fn listing(&self, folder: &Path) -> Arc<Vec<String>> {
        let known = || lock(&self.listings);
        let earlier = known().get(folder).cloned();
        earlier.unwrap_or_else(|| {
            let names = Arc::new(self.names(folder));
            known().insert(folder.to_owned(), names.clone());
            names
        })
    }

    pub fn names_in(&self, folder: &Found) -> Vec<String> {
        self.first_names(folder, LISTING_LIMIT)
    }

    fn first_names(&self, folder: &Found, limit: usize) -> Vec<String> {
        let children = self.children(&folder.path, folder.node, limit);
        let mut names: Vec<_> = children.into_iter().filter_map(|child| child.name.into_string().ok()).collect();
        names.sort();
        names
    }

    /// All the names in a small folder, but only those of `likely` that a large one has.
    pub fn names_among(&self, folder: &Found, likely: impl Iterator<Item = String>) -> Vec<String> {
        let listed = (folder.attributes.size <= LARGE_DIRECTORY).then(|| self.first_names(folder, MANY_ENTRIES));
        let complete = listed.filter(|names| names.len() < MANY_ENTRIES);
        complete.unwrap_or_else(|| likely.filter(|name| self.has(folder, name)).collect())
    }
}
