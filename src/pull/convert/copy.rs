//! Streams a directory's or an image's tree into the SquashFS writer.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::kept_xattrs;
use crate::format::squashfs::write::{Body, Catalogue, Node, NodeIndex, Writer};
use crate::format::tree::{Kind, NodeId, Tree};
use crate::image;
use crate::report::progress::Task;

/// Linux's `PATH_MAX`.
const MAX_PATH: usize = 4096;

/// `shown` is the tree's name in messages.
pub fn copy(tree: &dyn Tree, shown: &Path, writer: &mut Writer, task: &Task) -> Result<Catalogue> {
    let mut copier = Copier { tree, writer, task, catalogue: Catalogue::default(), copied: HashMap::new() };
    let failure = |path: &Path| format!("cannot read {}", shown.join(path).display());
    if let Some(root) = copier.node(tree.root()).with_context(|| failure(Path::new("")))? {
        *copier.catalogue.node_mut(Catalogue::ROOT) = root;
    }
    let mut waiting = vec![(PathBuf::new(), tree.root(), Catalogue::ROOT)];
    while let Some((path, id, index)) = waiting.pop() {
        ensure!(path.as_os_str().len() <= MAX_PATH, "{} has a path of more than {MAX_PATH} bytes", shown.display());
        let first_subdirectory = waiting.len();
        for child in image::children(tree, id).with_context(|| failure(&path))? {
            let added = copier.add(index, &child.name, child.id).with_context(|| failure(&path.join(&child.name)))?;
            if let Some(added) = added.filter(|&added| copier.catalogue.node(added).is_directory()) {
                waiting.push((path.join(&child.name), child.id, added));
            }
        }
        waiting[first_subdirectory..].reverse();
    }
    Ok(copier.catalogue)
}

struct Copier<'a> {
    tree: &'a dyn Tree,
    writer: &'a mut Writer,
    task: &'a Task,
    catalogue: Catalogue,
    /// Finds hard links, and a damaged image's loops of directories.
    copied: HashMap<NodeId, NodeIndex>,
}

impl Copier<'_> {
    /// Returns the node if it is new.
    fn add(&mut self, directory: NodeIndex, name: &OsStr, id: NodeId) -> Result<Option<NodeIndex>> {
        if let Some(&first) = self.copied.get(&id) {
            ensure!(!self.catalogue.node(first).is_directory(), "the directory is in the tree twice");
            self.catalogue.link(directory, name, first)?;
            return Ok(None);
        }
        let Some(node) = self.node(id)? else { return Ok(None) };
        let index = self.catalogue.insert(directory, name, node)?;
        self.copied.insert(id, index);
        Ok(Some(index))
    }

    fn node(&mut self, id: NodeId) -> Result<Option<Node>> {
        let attributes = self.tree.attributes(id)?;
        let body = match attributes.kind {
            Kind::Directory => Body::Directory(Default::default()),
            Kind::File => {
                let mut content = FileReader { tree: self.tree, id, offset: 0, task: self.task };
                Body::File(self.writer.add(&mut content, attributes.size)?)
            }
            Kind::Symlink => Body::Symlink(self.tree.read_link(id)?.into()),
            Kind::Fifo => Body::Fifo,
            Kind::Socket => Body::Socket,
            Kind::CharacterDevice | Kind::BlockDevice => return Ok(None),
        };
        let xattrs = kept_xattrs(self.tree.xattrs(id)?);
        Ok(Some(Node { xattrs, ..Node::new(body, attributes.permissions, attributes.modified) }))
    }
}

struct FileReader<'a> {
    tree: &'a dyn Tree,
    id: NodeId,
    offset: u64,
    task: &'a Task,
}

impl Read for FileReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.tree.read_at(self.id, self.offset, buffer)?;
        self.offset += count as u64;
        self.task.advance(count as u64);
        Ok(count)
    }
}
