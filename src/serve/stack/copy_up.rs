//! Copies nodes into the writable layer before they are changed. The job must not be able to tell, even if it fails.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use nix::errno::Errno;

use super::Answer;
use super::nodes::{ASIDE, Nodes, Slot};
use super::wire::{New, Status};
use crate::format::tree::{Kind, NodeId, Tree};
use crate::image::children;
use crate::serve::protocol::ROOT;

const CHUNK_SIZE: usize = 256 << 10;
/// For [`Nodes::copy_up`].
pub const WHOLE: u64 = u64::MAX;

impl Nodes {
    /// Of a file, only the first `kept` bytes are copied.
    pub fn copy_up(&mut self, number: u64, kept: u64) -> Answer {
        let node = self.get(number)?;
        match node.lower {
            _ if node.is_upper => Ok(()),
            Some(id) if !node.is_directory() => self.copy_up_file(number, id, kept),
            _ => self.copy_up_directory(number),
        }
    }

    fn copy_up_directory(&mut self, mut number: u64) -> Answer {
        let mut missing = Vec::new();
        while !self.get(number)?.is_upper {
            let (parent, name) = self.get(number)?.names.first().cloned().ok_or(Errno::ENOENT)?;
            missing.push((std::mem::replace(&mut number, parent), parent, name));
        }
        for (number, parent, name) in missing.into_iter().rev() {
            let (path, node) = (self.path(number)?, self.get(number)?);
            let (status, id) = (node.status, node.lower.ok_or(Errno::ESTALE)?);
            self.unnoticed(parent, |nodes| {
                nodes.store.make(&path, New::Directory { permissions: status.permissions })?;
                nodes.copy_attributes(number, id, &status, &path).inspect_err(|_| _ = nodes.store.remove(&path, true))
            })?;
            self.entries(parent)?.slots.insert(name, Slot::Node(number));
            let node = self.get_mut(number)?;
            (node.is_upper, node.entries) = (true, Some(Box::default()));
        }
        Ok(())
    }

    /// The copy is made aside, so that a part of it never takes the file's place. It gets all of the file's names.
    fn copy_up_file(&mut self, number: u64, id: NodeId, kept: u64) -> Answer {
        if self.get(number)?.status.links as usize > self.get(number)?.names.len() {
            self.look_up_other_names(id)?;
        }
        let node = self.get(number)?;
        let (names, status) = (node.names.clone(), node.status);
        if names.is_empty() && node.opens == 0 {
            return Err(Errno::ESTALE.into());
        }
        names.iter().try_for_each(|(parent, _)| self.copy_up_directory(*parent))?;
        let aside = self.store.temporary_name();
        let copy = self.path_of((ASIDE, &aside))?;
        let outcome = self.write_copy(id, &status, kept, &copy);
        let outcome = outcome.and_then(|()| self.copy_attributes(number, id, &status, &copy));
        if let Err(failure) = outcome.and_then(|()| self.publish(&copy, &names)) {
            let _ = self.store.remove(&copy, false);
            return Err(failure);
        }
        for (parent, name) in &names {
            self.entries(*parent)?.slots.insert(name.clone(), Slot::Node(number));
        }
        let node = self.get_mut(number)?;
        (node.is_upper, node.lower) = (true, None);
        if names.is_empty() {
            node.names.push((ASIDE, aside));
        }
        Ok(())
    }

    fn write_copy(&mut self, id: NodeId, status: &Status, kept: u64, copy: &Path) -> Answer {
        let (lowers, &Status { kind, permissions, .. }) = (self.lowers.clone(), status);
        let file = match kind {
            Kind::File => self.store.make(copy, New::File { permissions: 0o600, is_opened: true })?.1,
            Kind::Symlink => self.store.make(copy, New::Symlink { to: lowers.tree.read_link(id)?.as_os_str() })?.1,
            _ => self.store.make(copy, New::Special { kind, permissions })?.1,
        };
        let Some(file) = file else { return Ok(()) };
        let size = status.size.min(kept);
        let (mut buffer, mut end) = (vec![0; size.min(CHUNK_SIZE as u64) as usize], 0);
        for offset in (0..size).step_by(CHUNK_SIZE) {
            let chunk = &mut buffer[..(size - offset).min(CHUNK_SIZE as u64) as usize];
            let length = lowers.tree.read_at(id, offset, chunk)?;
            // Holes stay holes.
            if chunk[..length].iter().any(|&byte| byte != 0) {
                self.store.write_all(&file, offset, &chunk[..length])?;
                end = offset + length as u64;
            }
        }
        if end < size {
            self.store.truncate(&file, size)?;
        }
        if end > 0 {
            self.store.sync_copy(&file)?;
        }
        drop(file);
        Ok(self.store.set_permissions(copy, permissions)?)
    }

    fn copy_attributes(&mut self, number: u64, id: NodeId, status: &Status, copy: &Path) -> Answer {
        if matches!(status.kind, Kind::File | Kind::Directory) {
            self.copy_xattrs(number, id, copy)?;
        }
        Ok(self.store.set_times(copy, status.accessed, status.modified)?)
    }

    fn publish(&mut self, copy: &Path, names: &[(u64, OsString)]) -> Answer {
        for (index, (parent, name)) in names.iter().enumerate() {
            let (path, is_last) = (self.path_of((*parent, name))?, index + 1 == names.len());
            let outcome = self.unnoticed(*parent, |nodes| {
                Ok(if is_last { nodes.store.move_to_free_name(copy, &path) } else { nodes.store.link(copy, &path) }?)
            });
            if outcome.is_err() {
                for (parent, name) in &names[..index] {
                    let _ = self.store.remove(&self.path_of((*parent, name))?, false);
                }
                return outcome;
            }
        }
        Ok(())
    }

    /// Does something in a directory of the writable layer without moving its time of modification.
    pub fn unnoticed(&mut self, directory: u64, work: impl FnOnce(&mut Nodes) -> Answer) -> Answer {
        let (path, before) = (self.path(directory)?, self.status(directory)?);
        let outcome = work(self);
        // Only its owner may set a directory's times, and a group may share an overlay.
        let _ = self.store.set_times(&path, before.accessed, before.modified);
        outcome
    }

    /// No file system lists a file's names, so the first file that has several costs a walk of the image.
    fn look_up_other_names(&mut self, id: NodeId) -> Answer {
        let links = self.lower_links.get_or_insert_with(|| hard_links(&self.lowers.tree));
        for path in links.get(&id).cloned().unwrap_or_default() {
            let mut directory = ROOT;
            for name in &path {
                match self.lookup((directory, name))? {
                    Some(number) if self.get(number)?.is_directory() => directory = number,
                    _ => break,
                }
            }
        }
        Ok(())
    }

    /// Copies up all that a directory holds, so that it no longer depends on its name. The format has no other way.
    pub fn detach(&mut self, top: u64) -> Answer {
        let (mut pending, mut merged, mut seen) = (vec![top], Vec::new(), HashSet::new());
        while let Some(directory) = pending.pop() {
            self.copy_up_directory(directory)?;
            self.entries(directory)?;
            if self.get(directory)?.lower.is_none() || !seen.insert(directory) {
                continue;
            }
            for child in self.children(directory)? {
                match self.lookup((directory, &child.name))? {
                    Some(number) if child.kind == Kind::Directory => pending.push(number),
                    Some(number) => self.copy_up(number, WHOLE)?,
                    None => {}
                }
            }
            merged.push(directory);
        }
        if !merged.is_empty() {
            self.make_opaque(top)?;
        }
        for directory in merged {
            self.get_mut(directory)?.lower = None;
            // The kernel's overlayfs would list them, in a directory that is merged with nothing.
            let _ = self.unnoticed(directory, |nodes| nodes.remove_deletions(directory, true));
        }
        Ok(())
    }
}

/// What cannot be read is passed over: the job cannot reach it either.
fn hard_links(tree: &dyn Tree) -> HashMap<NodeId, Vec<PathBuf>> {
    let (mut links, mut seen) = (HashMap::<_, Vec<_>>::new(), HashSet::new());
    let mut pending = vec![(tree.root(), PathBuf::new())];
    while let Some((directory, path)) = pending.pop() {
        for child in children(tree, directory).unwrap_or_default() {
            let Ok(attributes) = tree.attributes(child.id) else { continue };
            if attributes.kind == Kind::Directory && seen.insert(child.id) {
                pending.push((child.id, path.join(child.name)));
            } else if attributes.kind != Kind::Directory && attributes.links > 1 {
                links.entry(child.id).or_default().push(path.join(child.name));
            }
        }
    }
    links
}
