//! File content: whole blocks, any of which may be a hole, and perhaps a tail that shares a fragment with other files.

use std::io;
use std::sync::Arc;

use super::inode::{Body, File};
use super::metadata::Place;
use super::source::DATA;
use super::{Piece, Squashfs, damaged};
use crate::format::squashfs::UNCOMPRESSED_DATA;
use crate::format::tree::NodeId;

const FRAGMENT_RECORD_SIZE: usize = 16;
/// 8 TiB at the usual block size, and 256 GiB at the smallest.
const MOST_BLOCKS: u64 = 1 << 26;
/// A block's position is the sum of the sizes before it, so every so many blocks the sum is noted.
const INDEX_SPACING: u64 = 256;

pub struct BlockIndex {
    sizes: Place,
    position: u64,
}

impl Squashfs {
    /// Visits the pieces that make up `length` bytes of a file from `offset`, or as many as it has, without a copy.
    pub fn read_pieces(&self, id: NodeId, offset: u64, length: usize, visit: &mut dyn FnMut(Piece)) -> io::Result<()> {
        let Body::File(file) = self.inode(id)?.body else { return Err(damaged("an inode is not a regular file")) };
        let end = offset.saturating_add(length as u64).min(file.size);
        if offset >= end {
            return Ok(());
        }
        let block_size = u64::from(self.superblock.block_size);
        let count = if file.tail.is_some() { file.size / block_size } else { file.size.div_ceil(block_size) };
        let first = offset / block_size;
        let (mut sizes, mut position, mut passed) = (file.sizes, file.first_block, 0);
        if first >= INDEX_SPACING {
            let index = self.block_indexes.get(id, || self.load_block_index(&file, count))?;
            let nearest = &index[(first / INDEX_SPACING) as usize];
            (sizes, position, passed) = (nearest.sizes, nearest.position, first - first % INDEX_SPACING);
        }
        let mut sizes = self.cursor(sizes)?;
        for _ in passed..first {
            position = position.saturating_add(stored_length(sizes.u32()?));
        }
        for index in first..end.div_ceil(block_size) {
            let start = index * block_size;
            let wanted = offset.saturating_sub(start) as usize..(end - start).min(block_size) as usize;
            let (block, skip) = match file.tail {
                Some((fragment, skip)) if index == count => (self.fragment(fragment)?, skip as usize),
                _ => {
                    let size = sizes.u32()?;
                    let block = self.block(position, size)?;
                    position = position.saturating_add(stored_length(size));
                    (block, 0)
                }
            };
            if skip + wanted.end > block.len() {
                return Err(damaged("a block is shorter than its file needs"));
            }
            visit(Piece { block, range: skip + wanted.start..skip + wanted.end });
        }
        Ok(())
    }

    fn load_block_index(&self, file: &File, count: u64) -> io::Result<Vec<BlockIndex>> {
        if count > MOST_BLOCKS {
            return Err(damaged(format!("a file has {count} blocks, and the limit is {MOST_BLOCKS}")));
        }
        let (mut sizes, mut position) = (self.cursor(file.sizes)?, file.first_block);
        let mut index = vec![BlockIndex { sizes: file.sizes, position }];
        for _ in 0..count / INDEX_SPACING {
            for _ in 0..INDEX_SPACING {
                position = position.saturating_add(stored_length(sizes.u32()?));
            }
            index.push(BlockIndex { sizes: sizes.place(), position });
        }
        Ok(index)
    }

    fn fragment(&self, index: u32) -> io::Result<Arc<Vec<u8>>> {
        if index >= self.superblock.fragment_count {
            return Err(damaged("a file ends in a fragment that does not exist"));
        }
        let mut record = self.record(self.superblock.fragment_table, index, FRAGMENT_RECORD_SIZE)?;
        self.block(record.u64()?, record.u32()?)
    }

    fn block(&self, position: u64, size: u32) -> io::Result<Arc<Vec<u8>>> {
        let (length, block_size) = (stored_length(size) as usize, self.superblock.block_size as usize);
        if length == 0 {
            return Ok(self.hole.get_or_init(|| Arc::new(vec![0; block_size])).clone());
        }
        if length > block_size {
            return Err(damaged("a block has an impossible size"));
        }
        let mut is_new = false;
        let block = self.blocks.get(position, || {
            if size & UNCOMPRESSED_DATA != 0 {
                return Ok(self.source.read(position, length, DATA)?.to_vec());
            }
            if let Some(block) = self.cached_block(position) {
                return Ok(block);
            }
            is_new = true;
            self.blocks.set_frugal(false);
            self.superblock.codec.decompress(&self.source.read(position, length, DATA)?, block_size)
        })?;
        if is_new {
            self.keep_block(position, &block);
        }
        Ok(block)
    }
}

fn stored_length(size: u32) -> u64 {
    (size & !UNCOMPRESSED_DATA).into()
}
