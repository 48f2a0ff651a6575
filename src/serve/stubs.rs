//! Adds empty files and directories to a tree, as mount points. They need no overlayfs and add no layer to a lookup.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::io;
use std::ops::ControlFlow;
use std::path::{Component, PathBuf};
use std::sync::Arc;

use crate::format::tree::{Attributes, Entry, Kind, NodeId, Tree};

/// No file system's own ids come near it.
const FIRST_ID: NodeId = 1 << 61;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stub {
    pub path: PathBuf,
    pub is_directory: bool,
}

pub struct Stubbed {
    tree: Arc<dyn Tree>,
    kinds: Vec<Kind>,
    children: HashMap<NodeId, Vec<(OsString, NodeId)>>,
}

impl Stubbed {
    /// A stub that cannot be placed, as below a file, is left out: mounting on it fails with the cause.
    pub fn new(tree: Arc<dyn Tree>, stubs: &[Stub]) -> Stubbed {
        let mut stubbed = Stubbed { tree, kinds: Vec::new(), children: HashMap::new() };
        for stub in stubs {
            let _ = stubbed.add(stub);
        }
        stubbed
    }

    fn add(&mut self, stub: &Stub) -> io::Result<()> {
        let mut names = stub.path.components().filter(|part| matches!(part, Component::Normal(_))).peekable();
        let mut parent = self.root();
        while let Some(name) = names.next().map(Component::as_os_str) {
            parent = match self.lookup(parent, name)? {
                Some(existing) => existing,
                None => {
                    let id = FIRST_ID + self.kinds.len() as u64;
                    let is_directory = stub.is_directory || names.peek().is_some();
                    self.kinds.push(if is_directory { Kind::Directory } else { Kind::File });
                    self.children.entry(parent).or_default().push((name.to_owned(), id));
                    id
                }
            };
        }
        Ok(())
    }

    fn stub_kind(&self, id: NodeId) -> Option<Kind> {
        self.kinds.get(usize::try_from(id.checked_sub(FIRST_ID)?).ok()?).copied()
    }

    pub fn is_stub(&self, id: NodeId) -> bool {
        self.stub_kind(id).is_some()
    }

    fn stubs_in(&self, directory: NodeId) -> &[(OsString, NodeId)] {
        self.children.get(&directory).map_or(&[], Vec::as_slice)
    }
}

impl Tree for Stubbed {
    fn root(&self) -> NodeId {
        self.tree.root()
    }

    fn attributes(&self, id: NodeId) -> io::Result<Attributes> {
        let Some(kind) = self.stub_kind(id) else { return self.tree.attributes(id) };
        let (permissions, links) = if kind == Kind::Directory { (0o755, 2) } else { (0o644, 1) };
        Ok(Attributes { kind, permissions, size: 0, modified: 0, links, device: 0 })
    }

    fn lookup(&self, directory: NodeId, name: &OsStr) -> io::Result<Option<NodeId>> {
        match self.stubs_in(directory).iter().find(|(stub, _)| stub == name) {
            Some(&(_, id)) => Ok(Some(id)),
            None if self.is_stub(directory) => Ok(None),
            None => self.tree.lookup(directory, name),
        }
    }

    /// The stubs take the first positions.
    fn list(
        &self,
        directory: NodeId,
        position: u64,
        visit: &mut dyn FnMut(Entry) -> ControlFlow<()>,
    ) -> io::Result<()> {
        let stubs = self.stubs_in(directory);
        for (next, (name, id)) in (1..).zip(stubs).skip(position as usize) {
            if visit(Entry { name, id: *id, kind: self.attributes(*id)?.kind, next }).is_break() {
                return Ok(());
            }
        }
        if self.is_stub(directory) {
            return Ok(());
        }
        let shift = stubs.len() as u64;
        self.tree.list(directory, position.saturating_sub(shift), &mut |entry| {
            visit(Entry { next: entry.next + shift, ..entry })
        })
    }

    fn read_link(&self, id: NodeId) -> io::Result<PathBuf> {
        self.tree.read_link(id)
    }

    fn read_at(&self, id: NodeId, offset: u64, buffer: &mut [u8]) -> io::Result<usize> {
        if self.is_stub(id) { Ok(0) } else { self.tree.read_at(id, offset, buffer) }
    }

    fn xattrs(&self, id: NodeId) -> io::Result<Vec<(OsString, Vec<u8>)>> {
        if self.is_stub(id) { Ok(Vec::new()) } else { self.tree.xattrs(id) }
    }
}
