//! Follows paths in the tree that is being built, as the container will.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;

use nix::errno::Errno;

use crate::format::links::{self, Step};
use crate::format::squashfs::write::{Body, Catalogue, Node, NodeIndex};

/// Without empty ones and `.`.
pub fn components(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/').filter(|component| !matches!(*component, b"" | b"."))
}

/// The parent's path and the last component.
pub fn split_name(path: &[u8]) -> (&[u8], &[u8]) {
    memchr::memrchr(b'/', path).map_or((&[], path), |slash| (&path[..slash], &path[slash + 1..]))
}

/// The node that has this name, which may be a link.
pub fn find(catalogue: &mut Catalogue, path: &[u8]) -> Option<NodeIndex> {
    let (parent, name) = split_name(path);
    let parent = find_directory(catalogue, parent)?;
    catalogue.child(parent, OsStr::from_bytes(name))
}

pub fn find_directory(catalogue: &mut Catalogue, path: &[u8]) -> Option<NodeIndex> {
    walk(catalogue, path, None).ok()
}

/// Makes the directories that are missing on the way. As in an overlay, one takes the place of a file.
pub fn make_directory(catalogue: &mut Catalogue, path: &[u8], time: i64) -> io::Result<NodeIndex> {
    walk(catalogue, path, Some(time))
}

fn walk(catalogue: &mut Catalogue, path: &[u8], time_for_new: Option<i64>) -> io::Result<NodeIndex> {
    let trail = links::follow(OsStr::from_bytes(path).as_ref(), |parent, name, _| {
        let parent = parent.copied().unwrap_or(Catalogue::ROOT);
        Ok(match catalogue.child(parent, name).map(|child| (child, &catalogue.node(child).body)) {
            Some((child, Body::Directory(_))) => Step::To(child),
            Some((_, Body::Symlink(target))) => Step::Link(target.into()),
            _ => Step::To(catalogue.insert(parent, name, Node::directory(time_for_new.ok_or(Errno::ENOENT)?))?),
        })
    })?;
    Ok(trail.last().copied().unwrap_or(Catalogue::ROOT))
}
