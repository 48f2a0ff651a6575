//! Paths in a tree, followed as the container will follow them.

use std::ffi::OsString;
use std::io;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use crate::format::links::{self, Step};
use crate::format::tree::{Kind, NodeId, Tree, damaged};

/// Where a path leads in a tree.
pub struct Resolved {
    /// Absolute and free of links. Components that do not exist are kept as they were.
    pub path: PathBuf,
    pub node: Option<NodeId>,
}

/// Nothing exists below a file. A loop of links gives `ELOOP`.
pub fn resolve(tree: &dyn Tree, path: &Path) -> io::Result<Resolved> {
    let walked = links::follow::<(OsString, Option<(NodeId, Kind)>)>(path, |parent, name, _| {
        let found = match parent {
            None => tree.lookup(tree.root(), name)?,
            Some((_, Some((directory, Kind::Directory)))) => tree.lookup(*directory, name)?,
            Some(_) => None,
        };
        Ok(match found.map(|id| tree.attributes(id).map(|attributes| (id, attributes.kind))).transpose()? {
            Some((link, Kind::Symlink)) => Step::Link(tree.read_link(link)?),
            node => Step::To((name.to_owned(), node)),
        })
    })?;
    let node = walked.last().map_or(Some(tree.root()), |(_, node)| node.map(|(id, _)| id));
    let mut path = PathBuf::from("/");
    path.extend(walked.iter().map(|(name, _)| name));
    Ok(Resolved { path, node })
}

/// The node of this kind that `path` leads to, if there is one.
pub fn find(tree: &dyn Tree, path: &Path, kind: Kind) -> io::Result<Option<NodeId>> {
    match resolve(tree, path)?.node {
        Some(id) if tree.attributes(id)?.kind == kind => Ok(Some(id)),
        _ => Ok(None),
    }
}

/// The content of the regular file at `path`, if there is one. More than `limit` bytes is an error.
pub fn read_file(tree: &dyn Tree, path: &Path, limit: u64) -> io::Result<Option<Vec<u8>>> {
    let Some(id) = find(tree, path, Kind::File)? else { return Ok(None) };
    let size = tree.attributes(id)?.size;
    if size > limit {
        let text = format!("{} has {size} bytes, and the limit is {limit}", path.display());
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, text));
    }
    let mut content = vec![0; size as usize];
    let length = tree.read_at(id, 0, &mut content)?;
    content.truncate(length);
    Ok(Some(content))
}

/// An entry of a directory.
pub struct Child {
    pub name: OsString,
    pub id: NodeId,
    pub kind: Kind,
}

/// The most entries of one directory that are held in memory.
pub const MAX_CHILDREN: usize = 4 << 20;

/// A directory's entries, sorted by name.
pub fn children(tree: &dyn Tree, directory: NodeId) -> io::Result<Vec<Child>> {
    let mut children = Vec::new();
    tree.list(directory, 0, &mut |entry| {
        children.push(Child { name: entry.name.to_owned(), id: entry.id, kind: entry.kind });
        if children.len() > MAX_CHILDREN { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    })?;
    if children.len() > MAX_CHILDREN {
        return Err(damaged(format!("a directory has more than {MAX_CHILDREN} entries")));
    }
    children.sort_by(|left, right| left.name.cmp(&right.name));
    Ok(children)
}
