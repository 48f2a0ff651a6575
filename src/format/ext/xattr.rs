//! Extended attributes. They lie after an inode's fields, and in one block more.

use std::ffi::OsString;
use std::io;
use std::os::unix::ffi::OsStringExt;

use super::inode::Inode;
use super::{Ext, damaged};
use crate::format::fields::Fields;

const MAGIC: u32 = 0xea02_0000;
const BLOCK_HEADER_SIZE: usize = 32;
const ENTRY_HEADER_SIZE: usize = 16;
/// The kernel's own limit.
const MAX_VALUE_SIZE: usize = 64 << 10;
/// For all the values of one file.
const MAX_TOTAL_SIZE: usize = 1 << 20;
const SYSTEM_NAMESPACE: u8 = 7;

struct Attribute<'a> {
    namespace: u8,
    name: &'a [u8],
    value: Value<'a>,
}

enum Value<'a> {
    Here(&'a [u8]),
    InInode { number: u32, size: usize },
}

/// Access control lists are left out: they are stored in a form of their own, and name the writer's users.
pub fn all(ext: &Ext, inode: &Inode) -> io::Result<Vec<(OsString, Vec<u8>)>> {
    let mut attributes = in_inode(inode)?;
    let block = Some(inode.xattr_block()).filter(|&block| block != 0).map(|block| ext.disk.block(block)).transpose()?;
    match &block {
        Some(block) if block.u32_at(0) == MAGIC => attributes.extend(parse(block, BLOCK_HEADER_SIZE)?),
        Some(_) => return Err(broken()),
        None => {}
    }
    let (mut xattrs, mut total) = (Vec::new(), 0);
    for Attribute { namespace, name, value } in attributes {
        let prefix: &[u8] = match namespace {
            1 => b"user.",
            4 => b"trusted.",
            6 => b"security.",
            _ => continue,
        };
        let value = value.load(ext)?;
        total += value.len();
        if total > MAX_TOTAL_SIZE || name.contains(&0) {
            return Err(broken());
        }
        xattrs.push((OsString::from_vec([prefix, name].concat()), value));
    }
    Ok(xattrs)
}

/// The part of a small file's content that does not fit in place of its block numbers.
pub fn inline_data(inode: &Inode) -> io::Result<Vec<u8>> {
    let found = in_inode(inode)?.into_iter().find(|it| it.namespace == SYSTEM_NAMESPACE && it.name == b"data");
    match found.map(|attribute| attribute.value) {
        Some(Value::Here(data)) => Ok(data.to_vec()),
        Some(Value::InInode { .. }) => Err(broken()),
        None => Ok(Vec::new()),
    }
}

fn in_inode(inode: &Inode) -> io::Result<Vec<Attribute<'_>>> {
    inode.xattr_space().strip_prefix(&MAGIC.to_le_bytes()).map_or(Ok(Vec::new()), |space| parse(space, 0))
}

/// Entries start at `position`, and their values' offsets count from the start of `space`.
fn parse(space: &[u8], mut position: usize) -> io::Result<Vec<Attribute<'_>>> {
    let mut attributes = Vec::new();
    while let Some(entry) = space.get(position..).filter(|entry| entry.u32_at(0) != 0) {
        let (name_length, offset, size) =
            (usize::from(entry.u8_at(0)), usize::from(entry.u16_at(2)), entry.u32_at(8) as usize);
        let name = entry.get(ENTRY_HEADER_SIZE..ENTRY_HEADER_SIZE + name_length).ok_or_else(broken)?;
        let value = match entry.u32_at(4) {
            _ if size > MAX_VALUE_SIZE => return Err(broken()),
            0 if size == 0 => Value::Here(&[]),
            0 => Value::Here(space.get(offset..offset + size).ok_or_else(broken)?),
            number => Value::InInode { number, size },
        };
        attributes.push(Attribute { namespace: entry.u8_at(1), name, value });
        position += (ENTRY_HEADER_SIZE + name_length).next_multiple_of(4);
    }
    Ok(attributes)
}

impl Value<'_> {
    fn load(self, ext: &Ext) -> io::Result<Vec<u8>> {
        match self {
            Value::Here(value) => Ok(value.to_vec()),
            Value::InInode { number, size } => ext.content(&ext.inode(number.into())?, size as u64),
        }
    }
}

fn broken() -> io::Error {
    damaged("a file has broken extended attributes")
}
