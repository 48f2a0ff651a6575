//! What one entry of a layer does to the tree.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use anyhow::{Result, ensure};

use super::tarball::{Entry, Kind};
use crate::format::squashfs::write::{Body, ContentId, Node};
use crate::pull::convert::kept_xattrs;
use crate::pull::paths::{components, split_name};

/// Linux's `PATH_MAX`.
const MAX_PATH: usize = 4096;
const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";
/// AUFS keeps the content of hard links here. The folder is there while its layer is applied, and no longer.
pub const AUFS_LINKS: &str = ".wh..wh.plnk";

pub struct Change {
    /// Relative, with no empty, `.` or `..` component. The root is empty.
    pub path: Box<[u8]>,
    pub effect: Effect,
}

pub enum Effect {
    Add(Node),
    /// A file whose content was passed over, because a higher layer seemed to hide it.
    AddUnread(Node),
    HardLink(Box<[u8]>),
    /// A device is left out, but still replaces what had its name.
    AddDevice,
    /// Removes what the layers below have at the path.
    Whiteout,
    /// Removes what the layers below have in the directory.
    Opaque,
    Nothing,
}

impl Change {
    /// A file comes back as [`Effect::AddUnread`].
    pub fn of(entry: Entry) -> Result<Change> {
        let path = clean(&entry.path)?;
        let (parent, name) = split_name(&path);
        if name == OPAQUE {
            return Ok(Change { path: parent.into(), effect: Effect::Opaque });
        } else if parent != AUFS_LINKS.as_bytes() && components(&path).any(|it| it.starts_with(b".wh..wh.")) {
            // These are the other private files of AUFS.
            return Ok(Change { path, effect: Effect::Nothing });
        } else if let Some(hidden) = name.strip_prefix(WHITEOUT) {
            ensure!(!matches!(hidden, b"" | b"." | b".."), "it is a whiteout that names no file");
            let path = [&path[..path.len() - name.len()], hidden].concat().into();
            return Ok(Change { path, effect: Effect::Whiteout });
        }
        ensure!(!path.is_empty() || entry.kind == Kind::Directory, "the root must be a directory");
        let node = |body, permissions| Node {
            xattrs: kept_xattrs(entry.xattrs),
            ..Node::new(body, permissions, entry.modified)
        };
        let effect = match entry.kind {
            Kind::File => Effect::AddUnread(node(Body::File(ContentId::EMPTY), entry.permissions)),
            Kind::Directory => Effect::Add(node(Body::Directory(Default::default()), entry.permissions)),
            Kind::Symlink => Effect::Add(node(Body::Symlink(OsString::from_vec(entry.target)), 0o777)),
            Kind::Fifo => Effect::Add(node(Body::Fifo, entry.permissions)),
            Kind::HardLink => Effect::HardLink(clean(&entry.target)?),
            Kind::Device => Effect::AddDevice,
        };
        Ok(Change { path, effect })
    }
}

/// Takes an absolute name as relative to the image's root, and refuses one that climbs above it.
pub fn clean(path: &[u8]) -> Result<Box<[u8]>> {
    ensure!(path.len() <= MAX_PATH, "a path has {} bytes, and Linux allows {MAX_PATH}", path.len());
    let mut kept = Vec::new();
    for component in components(path) {
        if component == b".." {
            ensure!(kept.pop().is_some(), "it leads outside the image");
        } else {
            kept.push(component);
        }
    }
    Ok(kept.join(&b'/').into())
}
