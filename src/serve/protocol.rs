//! The FUSE wire format, as far as a read-only file system needs it (`linux/fuse.h`).
//!
//! It is written by hand because speed and memory are decided here. The crates for it start all their threads at once
//! with 16 MiB of buffer each, and copy a reply that spans blocks.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use nix::errno::Errno;

use crate::format::tree::{Attributes, Kind, NodeId};

pub const ROOT: u64 = 1;
/// The kernel wants room for a write of `MAX_WRITE`, and never less than 8 KiB.
pub const REQUEST_SIZE: usize = 16 << 10;
const MAX_WRITE: u32 = 4096;
const HEADER_SIZE: usize = 40;
const VERSION: (u32, u32) = (7, 31);
/// Nothing in an image changes, so every answer holds for as long as the kernel can count.
pub const FOREVER: u64 = u32::MAX as u64;

/// What the kernel offers and the server accepts in `INIT`.
pub mod feature {
    pub const ASYNC_READ: u32 = 1 << 0;
    pub const READDIRPLUS: u32 = 1 << 13;
    pub const READDIRPLUS_AUTO: u32 = 1 << 14;
    pub const ASYNC_DIO: u32 = 1 << 15;
    pub const NO_OPEN: u32 = 1 << 17;
    pub const PARALLEL_DIROPS: u32 = 1 << 18;
    pub const MAX_PAGES: u32 = 1 << 22;
    pub const CACHE_SYMLINKS: u32 = 1 << 23;
    pub const NO_OPENDIR: u32 = 1 << 24;
}

/// The tree's id of any node but the root. The kernel reserves the numbers up to the root's.
pub fn node_id(number: u64) -> NodeId {
    number.wrapping_sub(ROOT + 1)
}

pub fn node_number(id: NodeId) -> u64 {
    id.wrapping_add(ROOT + 1)
}

pub struct Request<'a> {
    pub unique: u64,
    pub node: u64,
    /// The thread that asks.
    pub asker: u32,
    pub operation: Operation<'a>,
    /// The operation as it came, for those that only a writable file system knows.
    pub code: u32,
    pub body: &'a [u8],
}

#[derive(Clone, Copy, Debug)]
pub enum Operation<'a> {
    Init {
        read_ahead: u32,
        offered: u32,
    },
    Lookup(&'a OsStr),
    GetAttributes,
    Access {
        mask: u32,
    },
    ReadLink,
    Open,
    OpenDirectory,
    Read {
        offset: u64,
        size: u32,
    },
    List {
        position: u64,
        size: u32,
        with_attributes: bool,
    },
    GetXattr {
        name: &'a OsStr,
        size: u32,
    },
    ListXattrs {
        size: u32,
    },
    Statistics,
    Sync,
    Write,
    Ioctl,
    /// It needs an empty answer.
    Release,
    /// It needs no answer.
    Notice,
    Other,
}

impl Request<'_> {
    pub fn parse(bytes: &[u8]) -> Option<Request<'_>> {
        let word = |at: usize| Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?));
        let long = |at: usize| Some(u64::from_ne_bytes(*bytes.get(at..)?.first_chunk()?));
        let name = |at: usize| Some(OsStr::from_bytes(bytes.get(at..)?.split(|&byte| byte == 0).next()?));
        let body = HEADER_SIZE;
        let operation = match word(4)? {
            1 => Operation::Lookup(name(body)?),
            2 | 36 | 42 => Operation::Notice,
            3 => Operation::GetAttributes,
            5 => Operation::ReadLink,
            14 => Operation::Open,
            15 => Operation::Read { offset: long(body + 8)?, size: word(body + 16)? },
            16 => Operation::Write,
            17 => Operation::Statistics,
            18 | 29 | 38 => Operation::Release,
            20 | 30 => Operation::Sync,
            22 => Operation::GetXattr { name: name(body + 8)?, size: word(body)? },
            23 => Operation::ListXattrs { size: word(body)? },
            26 => Operation::Init { read_ahead: word(body + 8)?, offered: word(body + 12)? },
            27 => Operation::OpenDirectory,
            code @ (28 | 44) => {
                Operation::List { position: long(body + 8)?, size: word(body + 16)?, with_attributes: code == 44 }
            }
            34 => Operation::Access { mask: word(body)? },
            39 => Operation::Ioctl,
            _ => Operation::Other,
        };
        Some(Request {
            unique: long(8)?,
            node: long(16)?,
            asker: word(32)?,
            operation,
            code: word(4)?,
            body: bytes.get(body..)?,
        })
    }
}

pub fn reply_header(unique: u64, body_length: usize, error: Option<Errno>) -> [u8; 16] {
    let mut header = [0; 16];
    header[..4].copy_from_slice(&(16 + body_length as u32).to_ne_bytes());
    header[4..8].copy_from_slice(&error.map_or(0, |errno| -(errno as i32)).to_ne_bytes());
    header[8..].copy_from_slice(&unique.to_ne_bytes());
    header
}

/// A node as the kernel sees it.
pub struct Node {
    pub number: u64,
    pub attributes: Attributes,
    pub owner: (u32, u32),
}

/// The body of a reply.
#[derive(Default)]
pub struct Body(pub Vec<u8>);

impl Body {
    pub fn words(&mut self, words: &[u32]) {
        words.iter().for_each(|word| self.0.extend_from_slice(&word.to_ne_bytes()));
    }

    pub fn longs(&mut self, longs: &[u64]) {
        longs.iter().for_each(|long| self.0.extend_from_slice(&long.to_ne_bytes()));
    }

    pub fn init(&mut self, read_ahead: u32, features: u32) {
        self.init_with(read_ahead, features, 64, MAX_WRITE);
    }

    pub fn init_with(&mut self, read_ahead: u32, features: u32, background: u16, max_write: u32) {
        let (congestion, pages): (u16, u16) = (64, 256);
        self.words(&[VERSION.0, VERSION.1, read_ahead, features]);
        self.0.extend([background, congestion].map(u16::to_ne_bytes).as_flattened());
        self.words(&[max_write, 1]);
        self.0.extend(pages.to_ne_bytes());
        self.0.resize(64, 0);
    }

    /// The answer to a lookup. `None` makes the kernel remember that the name is absent.
    pub fn entry(&mut self, node: Option<&Node>) {
        self.longs(&[node.map_or(0, |node| node.number), 0, FOREVER, FOREVER, 0]);
        match node {
            Some(node) => self.node(node),
            None => self.longs(&[0; 11]),
        }
    }

    pub fn attributes(&mut self, node: &Node) {
        self.longs(&[FOREVER, 0]);
        self.node(node);
    }

    fn node(&mut self, &Node { number, attributes, owner }: &Node) {
        let Attributes { kind, permissions, size, modified, links, device } = attributes;
        self.longs(&[number, size, size.div_ceil(512), modified as u64, modified as u64, modified as u64]);
        let mode = type_bits(kind) | u32::from(permissions);
        self.words(&[0, 0, 0, mode, links.max(1), owner.0, owner.1, device as u32, 4096, 0]);
    }

    pub fn opened(&mut self) {
        let (keep_cache, cache_listing) = (1 << 1, 1 << 3);
        self.words(&[0, 0, keep_cache | cache_listing, 0]);
    }

    pub fn xattr_size(&mut self, size: usize) {
        self.words(&[size as u32, 0]);
    }

    pub fn statistics(&mut self, bytes: u64) {
        self.longs(&[bytes.div_ceil(4096), 0, 0, 0, 0]);
        self.words(&[4096, 255, 4096, 0, 0, 0, 0, 0, 0, 0]);
    }

    /// The bytes that one name takes in a listing.
    pub fn listed_size(name: &OsStr, with_attributes: bool) -> usize {
        (24 + name.len()).next_multiple_of(8) + if with_attributes { 128 } else { 0 }
    }

    /// One name of a listing. In a listing with attributes, its [`Body::entry`] goes first.
    pub fn listed(&mut self, name: &OsStr, number: u64, kind: Kind, next: u64) {
        self.longs(&[number, next]);
        self.words(&[name.len() as u32, type_bits(kind) >> 12]);
        self.0.extend_from_slice(name.as_bytes());
        self.0.resize(self.0.len().next_multiple_of(8), 0);
    }
}

pub fn type_bits(kind: Kind) -> u32 {
    match kind {
        Kind::Directory => libc::S_IFDIR,
        Kind::File => libc::S_IFREG,
        Kind::Symlink => libc::S_IFLNK,
        Kind::CharacterDevice => libc::S_IFCHR,
        Kind::BlockDevice => libc::S_IFBLK,
        Kind::Fifo => libc::S_IFIFO,
        Kind::Socket => libc::S_IFSOCK,
    }
}
