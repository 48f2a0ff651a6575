//! Compression of whole blocks.

use std::io;
use std::ops::RangeInclusive;

use super::Packing;
use crate::format::squashfs::TABLE_BLOCK_SIZE;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Compression {
    /// Every Singularity and every kernel reads it
    Gzip,
    /// Smaller, and faster to read
    Zstd,
    /// Largest, and fastest to read
    Lz4,
}

impl Compression {
    pub fn levels(self) -> RangeInclusive<i32> {
        match self {
            Compression::Gzip => 1..=9,
            Compression::Zstd => 1..=22,
            Compression::Lz4 => 1..=1,
        }
    }

    pub(super) fn default_level(self) -> i32 {
        match self {
            Compression::Gzip => 6,
            Compression::Zstd => 7,
            Compression::Lz4 => 1,
        }
    }

    /// The superblock's number for it.
    pub(super) fn id(self) -> u16 {
        match self {
            Compression::Gzip => 1,
            Compression::Lz4 => 5,
            Compression::Zstd => 6,
        }
    }
}

pub(super) struct Compressor {
    codec: Codec,
    output: Vec<u8>,
}

enum Codec {
    Zlib(libdeflater::Compressor),
    Zstd(zstd::bulk::Compressor<'static>),
    Lz4,
}

impl Compressor {
    pub fn new(packing: Packing) -> io::Result<Compressor> {
        let codec = match packing.compression {
            Compression::Gzip => {
                let level = libdeflater::CompressionLvl::new(packing.level);
                Codec::Zlib(libdeflater::Compressor::new(level.map_err(|_| io::Error::other("no such gzip level"))?))
            }
            Compression::Zstd => Codec::Zstd(zstd::bulk::Compressor::new(packing.level)?),
            Compression::Lz4 => Codec::Lz4,
        };
        let largest_block = (packing.block_size as usize).max(TABLE_BLOCK_SIZE);
        Ok(Compressor { codec, output: vec![0; lz4_flex::block::get_maximum_output_size(largest_block)] })
    }

    /// The compressed block, if that is smaller. The codecs fail only when it is not.
    pub fn shrink(&mut self, block: &[u8]) -> Option<&[u8]> {
        let length = match &mut self.codec {
            Codec::Zlib(zlib) => zlib.zlib_compress(block, &mut self.output).ok(),
            Codec::Zstd(zstd) => zstd.compress_to_buffer(block, self.output.as_mut_slice()).ok(),
            Codec::Lz4 => lz4_flex::block::compress_into(block, &mut self.output).ok(),
        };
        length.filter(|&length| length < block.len()).map(|length| &self.output[..length])
    }
}
