//! Follows paths in the tree that is being built, as the container will: absolute links restart at its root, and `..`
//! stops there.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;

use nix::errno::Errno;

use crate::format::squashfs::write::{Body, Catalogue, Node, NodeIndex};

/// As in Linux.
const MAX_LINKS: usize = 40;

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
    let mut walker = Walker { catalogue, time_for_new, ancestors: Vec::new(), links: 0 };
    walker.follow(path)?;
    Ok(walker.here())
}

struct Walker<'a> {
    catalogue: &'a mut Catalogue,
    time_for_new: Option<i64>,
    /// The directories from below the root down to here.
    ancestors: Vec<NodeIndex>,
    links: usize,
}

impl Walker<'_> {
    fn here(&self) -> NodeIndex {
        self.ancestors.last().copied().unwrap_or(Catalogue::ROOT)
    }

    fn follow(&mut self, path: &[u8]) -> io::Result<()> {
        if path.starts_with(b"/") {
            self.ancestors.clear();
        }
        for name in components(path).map(OsStr::from_bytes) {
            if name == ".." {
                self.ancestors.pop();
                continue;
            }
            let here = self.here();
            match self.catalogue.child(here, name).map(|child| (child, &self.catalogue.node(child).body)) {
                Some((child, Body::Directory(_))) => self.ancestors.push(child),
                Some((_, Body::Symlink(_))) if self.links == MAX_LINKS => return Err(Errno::ELOOP.into()),
                Some((_, Body::Symlink(target))) => {
                    self.links += 1;
                    self.follow(target.clone().as_bytes())?;
                }
                _ => {
                    let time = self.time_for_new.ok_or(Errno::ENOENT)?;
                    self.ancestors.push(self.catalogue.insert(here, name, Node::directory(time))?);
                }
            }
        }
        Ok(())
    }
}
