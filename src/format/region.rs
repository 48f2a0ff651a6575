//! The part of an image file that holds one file system.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

#[derive(Clone, Debug)]
pub struct Region {
    pub file: Arc<File>,
    pub start: u64,
    pub length: u64,
}

impl Region {
    /// Fills `buffer` from `offset` within the region.
    pub fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let is_inside = offset.checked_add(buffer.len() as u64).is_some_and(|end| end <= self.length);
        match self.start.checked_add(offset) {
            Some(position) if is_inside => self.file.read_exact_at(buffer, position),
            _ => Err(io::Error::new(io::ErrorKind::InvalidData, "an offset points outside the file system")),
        }
    }
}

/// Reads a region from its start to its end.
pub struct RegionReader(pub Region);

impl Read for RegionReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.length.min(buffer.len() as u64);
        self.0.read_exact_at(&mut buffer[..count as usize], 0)?;
        self.0.start += count;
        self.0.length -= count;
        Ok(count as usize)
    }
}
