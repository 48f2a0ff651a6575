//! Finds and decodes inodes.

use std::io;
use std::ops::Range;

use super::disk::Block;
use super::{Ext, damaged};
use crate::format::fields::Fields;
use crate::format::tree::{Attributes, Kind, NodeId};

/// The part that every inode has. Larger ones go on with more fields, and then with extended attributes.
const BASE_SIZE: usize = 128;
const USES_EXTENTS: u32 = 0x8_0000;
const HAS_INLINE_DATA: u32 = 0x1000_0000;

pub struct Inode {
    pub attributes: Attributes,
    block: Block,
    range: Range<usize>,
}

impl Ext {
    pub(super) fn inode(&self, id: NodeId) -> io::Result<Inode> {
        let superblock = &self.superblock;
        if !(1..=superblock.inode_count()).contains(&id) {
            return Err(damaged("an entry names an inode that does not exist"));
        }
        let (block, range) = superblock.descriptor_place((id - 1) / superblock.inodes_per_group);
        let descriptor = &self.disk.block(block)?[range];
        let table = u64::from(descriptor.u32_at(0x28)) << 32 | u64::from(descriptor.u32_at(0x8));

        let offset = (id - 1) % superblock.inodes_per_group * superblock.inode_size;
        let block = self.disk.block(table.saturating_add(offset / superblock.block_size))?;
        let start = (offset % superblock.block_size) as usize;
        let range = start..start + superblock.inode_size as usize;
        Ok(Inode { attributes: attributes(&block[range.clone()])?, block, range })
    }
}

impl Inode {
    fn bytes(&self) -> &[u8] {
        &self.block[self.range.clone()]
    }

    /// Block numbers, the root of an extent tree, or the start of the content itself.
    pub fn map(&self) -> &[u8] {
        &self.bytes()[0x28..0x64]
    }

    pub fn uses_extents(&self) -> bool {
        self.bytes().u32_at(0x20) & USES_EXTENTS != 0
    }

    pub fn has_inline_data(&self) -> bool {
        self.bytes().u32_at(0x20) & HAS_INLINE_DATA != 0
    }

    pub fn xattr_block(&self) -> u64 {
        u64::from(self.bytes().u16_at(0x76)) << 32 | u64::from(self.bytes().u32_at(0x68))
    }

    /// The space after the last field.
    pub fn xattr_space(&self) -> &[u8] {
        self.bytes().get(BASE_SIZE + usize::from(self.bytes().u16_at(BASE_SIZE))..).unwrap_or_default()
    }
}

fn attributes(bytes: &[u8]) -> io::Result<Attributes> {
    let mode = bytes.u16_at(0);
    let kind = Kind::of_mode(mode.into()).ok_or_else(|| damaged("an entry names an inode that is not in use"))?;
    let high_size = if kind == Kind::File { bytes.u32_at(0x6c) } else { 0 };
    if high_size > i32::MAX as u32 {
        return Err(damaged("a file has a negative size"));
    }
    // Two bits of a later field carry the time past 2038.
    let epoch = if bytes.u16_at(BASE_SIZE) >= 12 { bytes.u32_at(0x88) & 3 } else { 0 };
    Ok(Attributes {
        kind,
        permissions: mode & 0o7777,
        size: u64::from(high_size) << 32 | u64::from(bytes.u32_at(0x4)),
        modified: i64::from(bytes.u32_at(0x10) as i32) + (i64::from(epoch) << 32),
        links: bytes.u16_at(0x1a).into(),
        device: if matches!(kind, Kind::CharacterDevice | Kind::BlockDevice) { device(bytes) } else { 0 },
    })
}

fn device(bytes: &[u8]) -> u64 {
    match (bytes.u32_at(0x28), bytes.u32_at(0x2c)) {
        (0, new) => libc::makedev((new >> 8) & 0xfff, (new & 0xff) | ((new >> 12) & 0xf_ff00)),
        (old, _) => libc::makedev((old >> 8) & 0xff, old & 0xff),
    }
}
