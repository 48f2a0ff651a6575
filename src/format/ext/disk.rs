//! Blocks, as they will be once the journal has been applied.

use std::collections::BTreeMap;
use std::io;
use std::ops::{Deref, Range};
use std::sync::Arc;

use super::journal::{self, Copy};
use super::{BLOCK_CACHE_SIZE, Cache, Superblock, damaged};
use crate::format::watch::Watched;

/// Metadata is read in pieces of this size. Neighbours are soon wanted too, and on Lustre each request is slow.
const PIECE_SIZE: u64 = 32 << 10;

pub struct Disk {
    file: Watched,
    block_size: u64,
    /// Blocks whose latest content is in the journal.
    newer: BTreeMap<u64, Copy>,
    pieces: Cache<Vec<u8>>,
}

pub struct Block {
    piece: Arc<Vec<u8>>,
    range: Range<usize>,
}

impl Deref for Block {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.piece[self.range.clone()]
    }
}

impl Disk {
    pub fn new(file: Watched, superblock: &Superblock) -> Disk {
        Disk { file, block_size: superblock.block_size, newer: BTreeMap::new(), pieces: Cache::new(BLOCK_CACHE_SIZE) }
    }

    pub fn size(&self) -> u64 {
        self.file.length()
    }

    pub fn replace(&mut self, newer: BTreeMap<u64, Copy>) {
        self.newer = newer;
        self.pieces = Cache::new(BLOCK_CACHE_SIZE);
    }

    /// A block of metadata, through the cache.
    pub fn block(&self, number: u64) -> io::Result<Block> {
        if number >= self.size() / self.block_size {
            return Err(outside());
        }
        let per_piece = (PIECE_SIZE / self.block_size).max(1);
        let first = number - number % per_piece;
        let piece = self.pieces.get_or_load(first, || {
            let mut piece = vec![0; (per_piece * self.block_size).min(self.size() - first * self.block_size) as usize];
            self.read(first, 0, &mut piece)?;
            Ok((piece.len(), piece))
        })?;
        let start = ((number - first) * self.block_size) as usize;
        Ok(Block { piece, range: start..start + self.block_size as usize })
    }

    /// Fills `buffer` from consecutive blocks, starting `skip` bytes into the first.
    pub fn read(&self, first: u64, skip: u64, buffer: &mut [u8]) -> io::Result<()> {
        let start = first.checked_mul(self.block_size).and_then(|at| at.checked_add(skip)).ok_or_else(outside)?;
        self.file.read_exact_at(buffer, start)?;
        let end = start + buffer.len() as u64;
        for (number, copy) in self.newer.range(start / self.block_size..end.div_ceil(self.block_size)) {
            let mut content = vec![0; self.block_size as usize];
            self.file.read_exact_at(&mut content, copy.block.saturating_mul(self.block_size))?;
            if copy.is_escaped {
                content[..4].copy_from_slice(&journal::MAGIC.to_be_bytes());
            }
            let position = number * self.block_size;
            let (from, to) = (position.max(start), (position + self.block_size).min(end));
            buffer[(from - start) as usize..(to - start) as usize]
                .copy_from_slice(&content[(from - position) as usize..(to - position) as usize]);
        }
        Ok(())
    }
}

fn outside() -> io::Error {
    damaged("a block number points past its end")
}
