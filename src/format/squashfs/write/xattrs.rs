//! The table of extended attributes. Each distinct set is stored once.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::os::unix::ffi::OsStrExt;

use super::metadata::Stream;
use super::{MAX_NAME, Packing, Xattrs, narrow, put};
use crate::format::squashfs::{ABSENT, MAX_XATTR_VALUE, XATTR_NAMESPACES};

pub(super) struct XattrTable {
    pub pairs: Stream,
    /// One 16-byte record for each set.
    pub records: Vec<u8>,
    indexes: HashMap<Vec<u8>, u32>,
}

impl XattrTable {
    pub fn new(packing: Packing) -> io::Result<XattrTable> {
        Ok(XattrTable { pairs: Stream::new(packing)?, records: Vec::new(), indexes: HashMap::new() })
    }

    pub fn set_count(&self) -> u32 {
        self.indexes.len() as u32
    }

    /// The index of this set, less what the format or the kernel cannot hold.
    pub fn index(&mut self, xattrs: &Xattrs) -> io::Result<u32> {
        let sorted: BTreeMap<_, _> = xattrs.iter().map(|(name, value)| (name.as_bytes(), value)).collect();
        let (mut encoded, mut count, mut listed_size) = (Vec::new(), 0u32, 0);
        for (name, value) in sorted {
            let Some(namespace) = XATTR_NAMESPACES.iter().position(|prefix| name.starts_with(prefix)) else { continue };
            let suffix = &name[XATTR_NAMESPACES[namespace].len()..];
            if suffix.is_empty() || suffix.contains(&0) || name.len() > MAX_NAME || value.len() > MAX_XATTR_VALUE {
                continue;
            }
            put!(encoded, namespace as u16, suffix.len() as u16);
            encoded.extend_from_slice(suffix);
            put!(encoded, value.len() as u32);
            encoded.extend_from_slice(value);
            count += 1;
            listed_size += name.len() + 1 + value.len();
        }
        if count == 0 {
            return Ok(ABSENT);
        }
        if let Some(&known) = self.indexes.get(&encoded) {
            return Ok(known);
        }
        let index = self.set_count();
        put!(self.records, self.pairs.position().reference(), count, narrow(listed_size)?);
        self.pairs.append(&encoded);
        self.indexes.insert(encoded, index);
        Ok(index)
    }
}
