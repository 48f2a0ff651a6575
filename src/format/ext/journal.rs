//! Replays a journal in memory.
//!
//! A setuid Singularity mounts overlays through the kernel. If its node dies, what the job had synced may be in the
//! journal alone. Readers share the image, so it is never repaired in place. The journal's numbers are big-endian.

use std::collections::BTreeMap;
use std::io;

use super::inode::Inode;
use super::{Ext, damaged, mapping};
use crate::format::fields::Fields;
use crate::report::Message;

pub const MAGIC: u32 = 0xc03b_3998;
/// Four times the largest journal that mkfs makes unasked.
const MAX_BLOCKS: u64 = 1 << 20;
const HEADER_SIZE: usize = 12;

const DESCRIPTOR: u32 = 1;
const COMMIT: u32 = 2;
const SUPERBLOCK_V2: u32 = 4;
const REVOCATION: u32 = 5;

const WIDE_BLOCK_NUMBERS: u32 = 0x2;
const CHECKSUM_V2: u32 = 0x8;
const CHECKSUM_V3: u32 = 0x10;

const TAG_ESCAPED: u8 = 0x1;
const TAG_SAME_UUID: u8 = 0x2;
const TAG_LAST: u8 = 0x8;

/// Where the journal keeps a block.
#[derive(Clone)]
pub struct Copy {
    pub block: u64,
    /// The block began with [`MAGIC`], and the copy has zeros there.
    pub is_escaped: bool,
}

/// The circular part of the journal.
struct Log<'a> {
    ext: &'a Ext,
    inode: Inode,
    features: u32,
    first: u64,
    end: u64,
    position: u64,
    /// How many blocks may yet be read without going round twice.
    left: u64,
}

/// The latest committed copy of each block.
pub fn committed_blocks(ext: &Ext) -> io::Result<BTreeMap<u64, Copy>> {
    let inode = ext.inode(ext.superblock.journal_inode()).map_err(|_| broken())?;
    let superblock = ext.content(&inode, 1024)?;
    let field = |offset| u64::from(number_at(&superblock, offset));
    let (end, first, position) = (field(0x10), field(0x14), field(0x1c));
    let mut committed = BTreeMap::new();
    if position == 0 {
        return Ok(committed);
    } else if field(0) != u64::from(MAGIC)
        || field(0xc) != ext.superblock.block_size
        || !(first..end).contains(&position)
    {
        return Err(broken());
    }
    let features = if field(4) == u64::from(SUPERBLOCK_V2) { number_at(&superblock, 0x28) } else { 0 };
    let mut log = Log { ext, inode, features, first, end, position, left: (end - first).min(MAX_BLOCKS) };

    let mut sequence = number_at(&superblock, 0x18);
    let (mut written, mut revoked) = (Vec::new(), Vec::new());
    loop {
        let block = ext.disk.block(log.advance()?)?;
        match number_at(&block, 4) {
            // The first block of another transaction ends the log, and what has no commit never happened.
            _ if number_at(&block, 0) != MAGIC || number_at(&block, 8) != sequence => return Ok(committed),
            DESCRIPTOR => written.extend(log.copies(&block)?),
            REVOCATION if (revoked.len() as u64) < MAX_BLOCKS => revoked.extend(log.revocations(&block)?),
            COMMIT => {
                committed.extend(written.drain(..));
                for number in revoked.drain(..) {
                    committed.remove(&number);
                }
                sequence = sequence.wrapping_add(1);
            }
            _ => return Err(broken()),
        }
    }
}

impl Log<'_> {
    /// The place on the disk of the log's next block.
    fn advance(&mut self) -> io::Result<u64> {
        self.left = self.left.checked_sub(1).ok_or_else(broken)?;
        let run = mapping::locate(self.ext, &self.inode, self.position)?;
        self.position = if self.position + 1 == self.end { self.first } else { self.position + 1 };
        run.start.ok_or_else(broken)
    }

    fn has(&self, feature: u32) -> bool {
        self.features & feature != 0
    }

    /// A descriptor block has a tag for each of the copies that follow it.
    fn copies(&mut self, block: &[u8]) -> io::Result<Vec<(u64, Copy)>> {
        let is_wide = self.has(WIDE_BLOCK_NUMBERS);
        let tag_size = match self.has(CHECKSUM_V3) {
            true => 16,
            false => 8 + 4 * usize::from(is_wide) + 2 * usize::from(self.has(CHECKSUM_V2)),
        };
        let tail = if self.has(CHECKSUM_V2 | CHECKSUM_V3) { 4 } else { 0 };
        let (mut copies, mut position) = (Vec::new(), HEADER_SIZE);
        while let Some(tag) = block[..block.len() - tail].get(position..position + tag_size) {
            // Every kind of tag has its flags' lowest byte here.
            let flags = tag[7];
            let high = if is_wide { number_at(tag, 8) } else { 0 };
            let copy = Copy { block: self.advance()?, is_escaped: flags & TAG_ESCAPED != 0 };
            copies.push((u64::from(high) << 32 | u64::from(number_at(tag, 0)), copy));
            if flags & TAG_LAST != 0 {
                break;
            }
            position += tag_size + if flags & TAG_SAME_UUID == 0 { 16 } else { 0 };
        }
        Ok(copies)
    }

    /// The blocks whose copies so far must not be applied.
    fn revocations(&self, block: &[u8]) -> io::Result<Vec<u64>> {
        let records = block.get(HEADER_SIZE + 4..number_at(block, HEADER_SIZE) as usize).ok_or_else(broken)?;
        Ok(match self.has(WIDE_BLOCK_NUMBERS) {
            true => records.as_chunks().0.iter().map(|record| u64::from_be_bytes(*record)).collect(),
            false => records.as_chunks().0.iter().map(|record| u32::from_be_bytes(*record).into()).collect(),
        })
    }
}

fn number_at(bytes: &[u8], offset: usize) -> u32 {
    u32::from_be_bytes(bytes.array_at(offset))
}

fn broken() -> io::Error {
    let cause = damaged("it was not unmounted, and its journal cannot be replayed");
    io::Error::new(cause.kind(), Message::from(cause).hint("repair it with `e2fsck -f`"))
}
