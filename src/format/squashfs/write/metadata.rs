//! Streams of metadata, stored as compressed blocks of 8 KiB.

use std::io;

use super::compress::Compressor;
use super::{Packing, put};
use crate::format::squashfs::{TABLE_BLOCK_SIZE, UNCOMPRESSED_TABLE};

/// A place in a stream: where its block is stored, and the offset in that block once it is decompressed.
#[derive(Clone, Copy, Default)]
pub(super) struct Position {
    pub block: u64,
    pub offset: u16,
}

impl Position {
    pub fn reference(self) -> u64 {
        self.block << 16 | u64::from(self.offset)
    }
}

pub(super) struct Stream {
    compressor: Compressor,
    open_block: Vec<u8>,
    stored: Blocks,
}

#[derive(Default)]
pub(super) struct Blocks {
    pub bytes: Vec<u8>,
    pub starts: Vec<u64>,
}

impl Stream {
    pub fn new(packing: Packing) -> io::Result<Stream> {
        Ok(Stream { compressor: Compressor::new(packing)?, open_block: Vec::new(), stored: Blocks::default() })
    }

    pub fn position(&self) -> Position {
        Position { block: self.stored.bytes.len() as u64, offset: self.open_block.len() as u16 }
    }

    pub fn append(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let (fitting, rest) = bytes.split_at(bytes.len().min(TABLE_BLOCK_SIZE - self.open_block.len()));
            self.open_block.extend_from_slice(fitting);
            if self.open_block.len() == TABLE_BLOCK_SIZE {
                self.close_block();
            }
            bytes = rest;
        }
    }

    pub fn finish(mut self) -> Blocks {
        if !self.open_block.is_empty() {
            self.close_block();
        }
        self.stored
    }

    fn close_block(&mut self) {
        let (bytes, flag) = match self.compressor.shrink(&self.open_block) {
            Some(smaller) => (smaller, 0),
            None => (self.open_block.as_slice(), UNCOMPRESSED_TABLE),
        };
        self.stored.starts.push(self.stored.bytes.len() as u64);
        put!(self.stored.bytes, bytes.len() as u16 | flag);
        self.stored.bytes.extend_from_slice(bytes);
        self.open_block.clear();
    }
}
