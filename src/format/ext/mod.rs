//! Reads ext2, ext3 and ext4, which is what overlays and data images hold.
//!
//! It is ours because the crates that exist hide extended attributes and device numbers, which carry an overlay's
//! deletions, and cannot be shared between threads. A node's id is its inode number. Checksums are not verified.

mod directory;
mod disk;
mod inode;
mod journal;
mod mapping;
mod superblock;
mod xattr;

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::io;
use std::ops::ControlFlow;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use nix::errno::Errno;

use self::directory::Listing;
use self::disk::Disk;
use self::inode::Inode;
pub use self::superblock::{Mounting, Superblock, declared_size};
use super::region::Region;
use super::tree::{Attributes, Entry, Kind, NodeId, Tree};
use super::watch::{Watched, Writes};
use crate::sys::lock;

const ROOT: NodeId = 2;
/// `PATH_MAX`.
const MAX_LINK_SIZE: u64 = 4096;
const BLOCK_CACHE_SIZE: usize = 8 << 20;
const LISTING_CACHE_SIZE: usize = 16 << 20;

pub struct Ext {
    disk: Disk,
    superblock: Superblock,
    listings: Cache<Listing>,
}

impl Ext {
    pub fn open(region: Region) -> io::Result<Ext> {
        Ext::open_watched(Watched::new(region, Writes::Fatal)?)
    }

    pub fn open_watched(file: Watched) -> io::Result<Ext> {
        let superblock = Superblock::read_with(|start| file.read_exact_at(start, 0))?;
        let mut ext = Ext { disk: Disk::new(file, &superblock), superblock, listings: Cache::new(LISTING_CACHE_SIZE) };
        if ext.superblock.needs_recovery() {
            let newer = journal::committed_blocks(&ext)?;
            ext.disk.replace(newer);
        }
        match ext.inode(ROOT)?.attributes.kind {
            Kind::Directory => Ok(ext),
            _ => Err(damaged("its root is no directory")),
        }
    }

    fn listing(&self, id: NodeId) -> io::Result<Arc<Listing>> {
        self.listings.get_or_load(id, || {
            let listing = Listing::read(self, &self.inode(id)?)?;
            Ok((listing.memory(), listing))
        })
    }

    /// The first `size` bytes of a node, where the caller has bounded `size`.
    fn content(&self, inode: &Inode, size: u64) -> io::Result<Vec<u8>> {
        let mut content = vec![0; size.min(inode.attributes.size) as usize];
        mapping::read(self, inode, 0, &mut content)?;
        Ok(content)
    }
}

impl Tree for Ext {
    fn root(&self) -> NodeId {
        ROOT
    }

    fn attributes(&self, id: NodeId) -> io::Result<Attributes> {
        Ok(self.inode(id)?.attributes)
    }

    fn lookup(&self, directory: NodeId, name: &OsStr) -> io::Result<Option<NodeId>> {
        Ok(self.listing(directory)?.find(name.as_bytes()))
    }

    fn list(
        &self,
        directory: NodeId,
        position: u64,
        visit: &mut dyn FnMut(Entry) -> ControlFlow<()>,
    ) -> io::Result<()> {
        let listing = self.listing(directory)?;
        for next in position.saturating_add(1)..=listing.len() as u64 {
            let (name, id, kind) = listing.get(next as usize - 1);
            let kind = kind.map_or_else(|| self.attributes(id).map(|attributes| attributes.kind), Ok)?;
            if visit(Entry { name: OsStr::from_bytes(name), id, kind, next }).is_break() {
                break;
            }
        }
        Ok(())
    }

    fn read_link(&self, id: NodeId) -> io::Result<PathBuf> {
        let inode = self.inode(id)?;
        let size = inode.attributes.size;
        let target = match inode.map().get(..size as usize) {
            _ if inode.attributes.kind != Kind::Symlink => return Err(Errno::EINVAL.into()),
            Some(short) if short.len() < inode.map().len() => short.to_vec(),
            _ => self.content(&inode, MAX_LINK_SIZE)?,
        };
        if target.is_empty() || size > MAX_LINK_SIZE || target.contains(&0) {
            return Err(damaged("a symbolic link has no valid target"));
        }
        Ok(OsString::from_vec(target).into())
    }

    fn read_at(&self, id: NodeId, offset: u64, buffer: &mut [u8]) -> io::Result<usize> {
        let inode = self.inode(id)?;
        if inode.attributes.kind != Kind::File {
            return Err(Errno::EINVAL.into());
        }
        let length = inode.attributes.size.saturating_sub(offset).min(buffer.len() as u64) as usize;
        mapping::read(self, &inode, offset, &mut buffer[..length])?;
        Ok(length)
    }

    fn xattrs(&self, id: NodeId) -> io::Result<Vec<(OsString, Vec<u8>)>> {
        xattr::all(self, &self.inode(id)?)
    }
}

fn damaged(cause: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("its ext file system is damaged: {cause}"))
}

/// Starts afresh when it is full. The kernel caches every answer, so little is asked for twice.
struct Cache<T> {
    capacity: usize,
    /// The bytes in use, and the values.
    content: Mutex<(usize, HashMap<u64, Arc<T>>)>,
}

impl<T> Cache<T> {
    fn new(capacity: usize) -> Cache<T> {
        Cache { capacity, content: Mutex::default() }
    }

    /// `load` gives the value's size in bytes with it.
    fn get_or_load(&self, key: u64, load: impl FnOnce() -> io::Result<(usize, T)>) -> io::Result<Arc<T>> {
        if let Some(value) = lock(&self.content).1.get(&key) {
            return Ok(value.clone());
        }
        let (size, value) = load()?;
        let (used, values) = &mut *lock(&self.content);
        // Of a value larger than the whole cache, only a part counts, so that its neighbours do not keep evicting it.
        let size = size.min(self.capacity * 3 / 4);
        if *used + size > self.capacity {
            *used = 0;
            values.clear();
        }
        *used += size;
        Ok(values.entry(key).or_insert(Arc::new(value)).clone())
    }
}
