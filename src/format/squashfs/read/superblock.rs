//! The first 96 bytes of the file system.

use std::io;

use super::damaged;
use crate::format::codec::Codec;

pub const SIZE: usize = 96;

pub struct Superblock {
    pub block_size: u32,
    pub fragment_count: u32,
    pub codec: Codec,
    pub root: u64,
    pub bytes_used: u64,
    pub xattr_table: Option<u64>,
    pub inode_table: u64,
    pub directory_table: u64,
    pub fragment_table: u64,
}

impl Superblock {
    pub fn parse(bytes: &[u8; SIZE]) -> io::Result<Superblock> {
        let number = |at: usize, width: usize| {
            bytes[at..at + width].iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte))
        };
        if !bytes.starts_with(b"hsqs") {
            return Err(damaged("the SquashFS signature is missing"));
        }
        let (major, minor) = (number(28, 2), number(30, 2));
        if (major, minor) != (4, 0) {
            return Err(unsupported(format!("SquashFS {major}.{minor} is not supported, only 4.0")));
        }
        let codec = match number(20, 2) {
            1 => Codec::Gzip,
            2 => Codec::Lzma,
            3 => Codec::Lzo,
            4 => Codec::Xz,
            5 => Codec::Lz4,
            6 => Codec::Zstd,
            other => return Err(unsupported(format!("SquashFS compression method {other} is not supported"))),
        };
        let (block_size, block_log) = (number(12, 4), number(22, 2));
        if !(12..=20).contains(&block_log) || block_size != 1 << block_log {
            return Err(damaged(format!("the block size {block_size} is impossible")));
        }
        let superblock = Superblock {
            block_size: block_size as u32,
            fragment_count: number(16, 4) as u32,
            codec,
            root: number(32, 8),
            bytes_used: number(40, 8),
            xattr_table: Some(number(56, 8)).filter(|&position| position != u64::MAX),
            inode_table: number(64, 8),
            directory_table: number(72, 8),
            fragment_table: number(80, 8),
        };
        if superblock.inode_table >= superblock.directory_table || superblock.directory_table > superblock.bytes_used {
            return Err(damaged("the tables are out of order"));
        }
        Ok(superblock)
    }
}

fn unsupported(text: String) -> io::Error {
    io::Error::new(io::ErrorKind::Unsupported, text)
}
