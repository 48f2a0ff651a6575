//! Applies one layer's changes to the tree, as the OCI image specification says. No name reaches the host.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use anyhow::{Context, Result, bail};

use super::change::{AUFS_LINKS, Change, Effect};
use super::shown;
use crate::format::squashfs::write::{Body, Catalogue, Node, NodeIndex};
use crate::pull::paths::{self, components, split_name};

/// Returns the files whose content is still to be read, by their entry's number in the layer.
pub fn apply(catalogue: &mut Catalogue, layer: Vec<Change>) -> Result<Vec<(usize, NodeIndex)>> {
    // A layer that renames a file may link to the old name and white it out.
    let mut lower_targets = HashMap::new();
    for (number, change) in layer.iter().enumerate() {
        if let Effect::HardLink(target) = &change.effect {
            lower_targets.extend(paths::find(catalogue, target).map(|node| (number, node)));
        }
    }
    apply_whiteouts(catalogue, &layer);

    let (mut unread, mut devices) = (Vec::new(), HashSet::new());
    for (number, Change { path, effect }) in layer.into_iter().enumerate() {
        let outcome = match effect {
            Effect::Whiteout | Effect::Opaque | Effect::Nothing => Ok(()),
            Effect::Add(node) => add(catalogue, &path, node).map(drop),
            Effect::AddUnread(node) => add(catalogue, &path, node).map(|index| unread.push((number, index))),
            Effect::HardLink(target) if !devices.contains(&target) => {
                link(catalogue, &path, &target, lower_targets.get(&number).copied())
            }
            Effect::AddDevice | Effect::HardLink(_) => {
                devices.insert(path.clone());
                parent_and_name(catalogue, &path, 0).map(|(parent, name)| catalogue.remove(parent, name))
            }
        };
        outcome.with_context(|| shown(&path))?;
    }
    catalogue.remove(Catalogue::ROOT, AUFS_LINKS.as_ref());
    Ok(unread)
}

/// Whiteouts concern the layers below alone, wherever they stand in their own, so they go first.
fn apply_whiteouts(catalogue: &mut Catalogue, layer: &[Change]) {
    let is_directory = |change: &&Change| matches!(&change.effect, Effect::Add(node) if node.is_directory());
    let directories: HashSet<&[u8]> = layer.iter().filter(is_directory).map(|change| &*change.path).collect();
    for change in layer {
        let (parent, name) = split_name(&change.path);
        match change.effect {
            Effect::Whiteout => {
                if let Some(directory) = lower_directory(catalogue, parent, &directories) {
                    catalogue.remove(directory, OsStr::from_bytes(name));
                }
            }
            Effect::Opaque => {
                if let Some(directory) = lower_directory(catalogue, &change.path, &directories) {
                    catalogue.empty(directory);
                }
            }
            _ => {}
        }
    }
}

/// A link that the layer replaces with a directory is not followed: that would remove files from the link's target.
fn lower_directory(catalogue: &mut Catalogue, path: &[u8], new_directories: &HashSet<&[u8]>) -> Option<NodeIndex> {
    let (mut directory, mut end) = (Catalogue::ROOT, 0);
    for component in components(path) {
        end += usize::from(end > 0) + component.len();
        directory = catalogue.child(directory, OsStr::from_bytes(component))?;
        if let Body::Symlink(_) = catalogue.node(directory).body {
            let is_replaced = new_directories.contains(&path[..end]);
            directory = paths::find_directory(catalogue, &path[..end]).filter(|_| !is_replaced)?;
        }
    }
    Some(directory)
}

fn add(catalogue: &mut Catalogue, path: &[u8], node: Node) -> Result<NodeIndex> {
    let (parent, name) = parent_and_name(catalogue, path, node.modified)?;
    let existing = if path.is_empty() { Some(Catalogue::ROOT) } else { catalogue.child(parent, name) };
    match existing {
        // A directory over a directory keeps its entries, and takes the new attributes.
        Some(index) if node.is_directory() && catalogue.node(index).is_directory() => {
            let kept = catalogue.node_mut(index);
            (kept.permissions, kept.modified, kept.xattrs) = (node.permissions, node.modified, node.xattrs);
            Ok(index)
        }
        _ => Ok(catalogue.insert(parent, name, node)?),
    }
}

fn link(catalogue: &mut Catalogue, path: &[u8], target: &[u8], lower_target: Option<NodeIndex>) -> Result<()> {
    let Some(node) = paths::find(catalogue, target).or(lower_target) else {
        bail!("it is a hard link to {}, which is not in the image", shown(target));
    };
    let (parent, name) = parent_and_name(catalogue, path, catalogue.node(node).modified)?;
    Ok(catalogue.link(parent, name, node)?)
}

fn parent_and_name<'a>(catalogue: &mut Catalogue, path: &'a [u8], time: i64) -> Result<(NodeIndex, &'a OsStr)> {
    let (parent, name) = split_name(path);
    Ok((paths::make_directory(catalogue, parent, time)?, OsStr::from_bytes(name)))
}
