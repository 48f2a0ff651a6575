//! The geometry and the features of a file system.

use std::io;

use super::damaged;
use crate::format::fields::Fields;
use crate::format::region::Region;
use crate::report::message;

const OFFSET: usize = 1024;
const SIZE: usize = 1024;
const MAGIC: u16 = 0xef53;
/// Blocks have 1 KiB to 64 KiB.
const MAX_BLOCK_SHIFT: u32 = 6;

const STATE_UNMOUNTED: u16 = 0x1;
const STATE_ERRORS: u16 = 0x2;
const SPARSE_SUPER: u32 = 0x1;
const SPARSE_SUPER_2: u32 = 0x200;

/// The features that a reader has to know.
mod feature {
    pub const FILE_TYPES: u32 = 0x2;
    pub const NEEDS_RECOVERY: u32 = 0x4;
    pub const META_GROUPS: u32 = 0x10;
    pub const WIDE_BLOCK_NUMBERS: u32 = 0x80;
    /// With the above: extents, mount protection, flexible groups, attributes in inodes, a checksum seed, large
    /// directories, inline data and case folding.
    pub const READABLE: u32 =
        0x2 | 0x4 | 0x10 | 0x40 | 0x80 | 0x100 | 0x200 | 0x400 | 0x2000 | 0x4000 | 0x8000 | 0x20000;
}

pub struct Superblock {
    bytes: [u8; SIZE],
    pub(super) block_size: u64,
    pub(super) inode_size: u64,
    pub(super) inodes_per_group: u64,
    descriptor_size: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Mounting([u8; 16], u32, u16);

impl Mounting {
    /// The file's times cannot tell that, since its writer moves them too. Storage that fails is not a no.
    pub fn is_written_over(self, region: &Region) -> bool {
        match Superblock::read(region) {
            Ok(superblock) => superblock.mounting() != self,
            Err(error) => matches!(error.kind(), io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof),
        }
    }
}

/// The size of the file system that begins with `start`, if it is of this family.
pub fn declared_size(start: &[u8]) -> Option<u64> {
    let bytes = start.get(OFFSET..)?;
    let shift = bytes.u32_at(0x18);
    let high = if bytes.u32_at(0x60) & feature::WIDE_BLOCK_NUMBERS != 0 { bytes.u32_at(0x150) } else { 0 };
    let blocks = u64::from(high) << 32 | u64::from(bytes.u32_at(0x4));
    (bytes.u16_at(0x38) == MAGIC && shift <= MAX_BLOCK_SHIFT).then(|| blocks.saturating_mul(1024 << shift))
}

impl Superblock {
    pub fn read(region: &Region) -> io::Result<Superblock> {
        Superblock::read_with(|start| region.read_exact_at(start, 0))
    }

    /// `read` fills its buffer from the start of the file system.
    pub(super) fn read_with(read: impl FnOnce(&mut [u8]) -> io::Result<()>) -> io::Result<Superblock> {
        let mut start = [0; OFFSET + SIZE];
        read(&mut start)?;
        declared_size(&start).ok_or_else(|| damaged("it has no superblock"))?;
        let bytes: [u8; SIZE] = start.array_at(OFFSET);
        let unknown = bytes.u32_at(0x60) & !feature::READABLE;
        if unknown != 0 {
            let text =
                message!("its ext file system has features that gpurun cannot read ({unknown:#x}), such as encryption")
                    .hint("copy its files into an image made by `gpurun overlay create` or mkfs.ext3");
            return Err(io::Error::new(io::ErrorKind::InvalidData, text));
        }
        let is_wide = bytes.u32_at(0x60) & feature::WIDE_BLOCK_NUMBERS != 0;
        let superblock = Superblock {
            block_size: 1024 << bytes.u32_at(0x18),
            inode_size: if bytes.u32_at(0x4c) == 0 { 128 } else { bytes.u16_at(0x58).into() },
            inodes_per_group: bytes.u32_at(0x28).into(),
            descriptor_size: if is_wide { bytes.u16_at(0xfe).into() } else { 32 },
            bytes,
        };
        let fits_block = |size: u64, least| size.is_power_of_two() && (least..=superblock.block_size).contains(&size);
        if superblock.inodes_per_group == 0
            || !fits_block(superblock.inode_size, 128)
            || !fits_block(superblock.descriptor_size, 32)
        {
            return Err(damaged("its superblock has impossible sizes"));
        }
        Ok(superblock)
    }

    /// Whether its last writer unmounted it.
    pub fn is_clean(&self) -> bool {
        self.bytes.u16_at(0x3a) & STATE_UNMOUNTED != 0 && !self.needs_recovery()
    }

    /// The file system's UUID, and the time and count of its last mounting. They stay while one writer has it.
    pub fn mounting(&self) -> Mounting {
        Mounting(self.bytes.array_at(0x68), self.bytes.u32_at(0x2c), self.bytes.u16_at(0x34))
    }

    /// Whether a writer has met damage in it.
    pub fn has_errors(&self) -> bool {
        self.bytes.u16_at(0x3a) & STATE_ERRORS != 0
    }

    pub(super) fn needs_recovery(&self) -> bool {
        self.has(feature::NEEDS_RECOVERY)
    }

    pub(super) fn has_file_types(&self) -> bool {
        self.has(feature::FILE_TYPES)
    }

    pub(super) fn inode_count(&self) -> u64 {
        self.bytes.u32_at(0).into()
    }

    pub(super) fn journal_inode(&self) -> u64 {
        self.bytes.u32_at(0xe0).into()
    }

    fn has(&self, feature: u32) -> bool {
        self.bytes.u32_at(0x60) & feature != 0
    }

    /// The block that holds a group's descriptor, and the descriptor's place in it.
    pub(super) fn descriptor_place(&self, group: u64) -> (u64, std::ops::Range<usize>) {
        let per_block = self.block_size / self.descriptor_size;
        let (index, start) = (group / per_block, (group % per_block * self.descriptor_size) as usize);
        let is_scattered = self.has(feature::META_GROUPS) && index >= self.bytes.u32_at(0x104).into() && index > 0;
        let block = if is_scattered {
            let first_group = index * per_block;
            let first_block = u64::from(self.bytes.u32_at(0x14)) + first_group * u64::from(self.bytes.u32_at(0x20));
            first_block + u64::from(self.has_backup(first_group))
        } else {
            OFFSET as u64 / self.block_size + 1 + index
        };
        (block, start..start + self.descriptor_size as usize)
    }

    /// Whether a group other than the first starts with a copy of the superblock.
    fn has_backup(&self, group: u64) -> bool {
        if self.bytes.u32_at(0x5c) & SPARSE_SUPER_2 != 0 {
            return [0x24c, 0x250].iter().any(|&field| u64::from(self.bytes.u32_at(field)) == group);
        }
        self.bytes.u32_at(0x64) & SPARSE_SUPER == 0
            || [3u64, 5, 7].iter().any(|base| base.pow(group.ilog(*base)) == group)
    }
}
