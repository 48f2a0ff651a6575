//! Directories.
//!
//! A directory is read whole, once, and sorted. A hash index hides in records that look unused, so this reads indexed
//! directories too, and is right even where a writer left the index stale.

use std::io;

use nix::errno::Errno;

use super::inode::Inode;
use super::{Ext, damaged, mapping, xattr};
use crate::format::fields::Fields;
use crate::format::tree::{Kind, NodeId};

/// About three million entries.
const MAX_DIRECTORY_SIZE: u64 = 128 << 20;
const READ_SIZE: u64 = 1 << 20;
const RECORD_HEADER_SIZE: usize = 8;

#[derive(Default)]
pub struct Listing {
    names: Vec<u8>,
    /// Sorted by name.
    records: Vec<Record>,
}

struct Record {
    inode: u32,
    name_start: u32,
    name_length: u8,
    kind: Option<Kind>,
}

impl Record {
    fn name<'a>(&self, names: &'a [u8]) -> &'a [u8] {
        &names[self.name_start as usize..][..self.name_length.into()]
    }
}

impl Listing {
    pub fn read(ext: &Ext, inode: &Inode) -> io::Result<Listing> {
        let size = inode.attributes.size;
        if inode.attributes.kind != Kind::Directory {
            return Err(Errno::ENOTDIR.into());
        } else if size > MAX_DIRECTORY_SIZE.min(ext.disk.size()) {
            return Err(damaged(&format!("a directory claims {size} bytes")));
        }
        let mut listing = Listing::default();
        if inode.has_inline_data() {
            // The first four bytes name the parent.
            listing.add(ext, &inode.map()[4..])?;
            listing.add(ext, &xattr::inline_data(inode)?)?;
        } else {
            for offset in (0..size).step_by(READ_SIZE as usize) {
                let mut blocks = vec![0; READ_SIZE.min(size - offset) as usize];
                mapping::read(ext, inode, offset, &mut blocks)?;
                blocks.chunks(ext.superblock.block_size as usize).try_for_each(|block| listing.add(ext, block))?;
            }
        }
        let Listing { names, records } = &mut listing;
        records.sort_unstable_by(|left, right| left.name(names).cmp(right.name(names)));
        records.dedup_by(|left, right| left.name(names) == right.name(names));
        Ok(listing)
    }

    fn add(&mut self, ext: &Ext, mut block: &[u8]) -> io::Result<()> {
        while !block.is_empty() {
            let (inode, name_length) = (block.u32_at(0), block.u8_at(6));
            let length = match block.u16_at(4) {
                // A hole, or a record that fills a block of 64 KiB.
                0 | u16::MAX => block.len(),
                length => length.into(),
            };
            let name = block.get(RECORD_HEADER_SIZE..length).and_then(|rest| rest.get(..name_length.into()));
            let name = name.ok_or_else(|| damaged("a directory has a broken entry"))?;
            if inode != 0 && !matches!(name, b"." | b"..") {
                if name.is_empty() || name.contains(&b'/') || name.contains(&0) {
                    return Err(damaged("a directory holds an impossible name"));
                }
                let kind = kind(block.u8_at(7)).filter(|_| ext.superblock.has_file_types());
                self.records.push(Record { inode, name_start: self.names.len() as u32, name_length, kind });
                self.names.extend(name);
            }
            block = &block[length..];
        }
        Ok(())
    }

    pub fn len(&self) -> usize {
        self.records.len()
    }

    pub fn memory(&self) -> usize {
        size_of::<Listing>() + self.names.capacity() + self.records.capacity() * size_of::<Record>()
    }

    /// An entry's name and inode, and its kind if the file system records that here.
    pub fn get(&self, index: usize) -> (&[u8], NodeId, Option<Kind>) {
        let record = &self.records[index];
        (record.name(&self.names), record.inode.into(), record.kind)
    }

    pub fn find(&self, name: &[u8]) -> Option<NodeId> {
        let index = self.records.binary_search_by(|record| record.name(&self.names).cmp(name)).ok()?;
        Some(self.records[index].inode.into())
    }
}

fn kind(code: u8) -> Option<Kind> {
    use Kind::*;
    [File, Directory, CharacterDevice, BlockDevice, Fifo, Socket, Symlink]
        .get(usize::from(code.checked_sub(1)?))
        .copied()
}
