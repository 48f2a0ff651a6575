//! Finds a file's blocks, through extents or through indirect blocks.

use std::io;

use super::inode::Inode;
use super::{Ext, damaged, xattr};
use crate::format::fields::Fields;

const DIRECT_BLOCKS: u64 = 12;
const EXTENT_MAGIC: u16 = 0xf30a;
const EXTENT_SIZE: usize = 12;
/// The kernel's own limit.
const MAX_EXTENT_DEPTH: u16 = 5;
/// A longer extent is allocated but unwritten, and this much is added to its length.
const MAX_WRITTEN_LENGTH: u64 = 32768;

/// Blocks of a file that follow each other on the disk.
pub struct Run {
    /// `None` in a hole.
    pub start: Option<u64>,
    /// At least 1.
    pub length: u64,
}

/// Fills `buffer` from `offset`, with one request for each run.
pub fn read(ext: &Ext, inode: &Inode, mut offset: u64, mut buffer: &mut [u8]) -> io::Result<()> {
    if inode.has_inline_data() {
        let content = [inode.map(), &xattr::inline_data(inode)?].concat();
        let mut rest = content.iter().skip(offset as usize);
        buffer.fill_with(|| rest.next().copied().unwrap_or(0));
        return Ok(());
    }
    let block_size = ext.superblock.block_size;
    while !buffer.is_empty() {
        let skip = offset % block_size;
        let run = locate(ext, inode, offset / block_size)?;
        let length = (run.length.saturating_mul(block_size) - skip).min(buffer.len() as u64);
        let (part, rest) = buffer.split_at_mut(length as usize);
        match run.start {
            Some(block) => ext.disk.read(block, skip, part)?,
            None => part.fill(0),
        }
        (offset, buffer) = (offset + length, rest);
    }
    Ok(())
}

/// The run that starts at a file's block number `index`.
pub fn locate(ext: &Ext, inode: &Inode, index: u64) -> io::Result<Run> {
    if inode.uses_extents() {
        return in_extents(ext, inode.map(), MAX_EXTENT_DEPTH + 1, index, u64::MAX);
    }
    let (direct, indirect) = inode.map().split_at(DIRECT_BLOCKS as usize * 4);
    let Some(mut index) = index.checked_sub(DIRECT_BLOCKS) else { return in_table(ext, direct, 1, index) };
    let mut span = 1;
    for pointer in indirect.chunks(4) {
        span *= ext.superblock.block_size / 4;
        if index < span {
            return in_table(ext, pointer, span, index);
        }
        index -= span;
    }
    Err(damaged("a file is larger than its blocks can reach"))
}

/// Looks in a table of block numbers, each of which stands for `span` blocks of the file.
fn in_table(ext: &Ext, table: &[u8], span: u64, index: u64) -> io::Result<Run> {
    let pointers = table.as_chunks().0.iter().skip((index / span) as usize);
    let mut pointers = pointers.map(|pointer| u64::from(u32::from_le_bytes(*pointer)));
    match pointers.next().unwrap_or(0) {
        0 => Ok(Run { start: None, length: span - index % span }),
        first if span == 1 => {
            let following = pointers.zip(first + 1..).take_while(|(pointer, next)| pointer == next).count();
            Ok(Run { start: Some(first), length: following as u64 + 1 })
        }
        below => in_table(ext, &ext.disk.block(below)?, span / (ext.superblock.block_size / 4), index % span),
    }
}

/// Looks in a node of an extent tree, which covers the file up to block `end`.
fn in_extents(ext: &Ext, node: &[u8], parent_depth: u16, index: u64, end: u64) -> io::Result<Run> {
    let depth = node.u16_at(6);
    let entries = node.as_chunks::<EXTENT_SIZE>().0.get(1..=usize::from(node.u16_at(2)));
    let Some(entries) = entries.filter(|_| node.u16_at(0) == EXTENT_MAGIC && depth < parent_depth) else {
        return Err(damaged("a file has a broken extent tree"));
    };
    let first_index = |entry: &[u8; EXTENT_SIZE]| u64::from(entry.u32_at(0));
    let (before, after) = entries.split_at(entries.partition_point(|entry| first_index(entry) <= index));
    let end = after.first().map_or(end, first_index).min(end).max(index + 1);
    let hole = Run { start: None, length: end - index };
    let Some(entry) = before.last().filter(|entry| first_index(entry) <= index) else { return Ok(hole) };
    if depth > 0 {
        let below = u64::from(entry.u16_at(8)) << 32 | u64::from(entry.u32_at(4));
        return in_extents(ext, &ext.disk.block(below)?, depth, index, end);
    }
    let (length, into) = (u64::from(entry.u16_at(4)), index - first_index(entry));
    if length > MAX_WRITTEN_LENGTH || into >= length {
        return Ok(hole);
    }
    let start = u64::from(entry.u16_at(6)) << 32 | u64::from(entry.u32_at(8));
    Ok(Run { start: Some(start + into), length: length - into })
}
