//! Cuts files into blocks, gathers small ones into shared blocks, and stores equal files once.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read};
use std::num::NonZeroUsize;

use xxhash_rust::xxh3::xxh3_128;

use super::pipeline::{Pipeline, Placement, Sink};
use super::{AddError, Catalogue, MAX_FILE_SIZE, Packing, tables};

/// The stored content of a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ContentId(pub u32);

impl ContentId {
    pub const EMPTY: ContentId = ContentId(0);
}

#[derive(Clone, Copy)]
pub(super) enum Place {
    Nowhere,
    Fragment { index: u32, offset: u32 },
    Run { index: u32, hole_bytes: u64 },
}

pub(super) struct Stored {
    files: Vec<(u64, Place)>,
    pub placement: Placement,
}

impl Stored {
    /// A file's size and place.
    pub fn file(&self, id: ContentId) -> (u64, Place) {
        self.files[id.0 as usize]
    }
}

pub struct Writer {
    packing: Packing,
    pipeline: Pipeline,
    zeros: Vec<u8>,
    files: Vec<(u64, Place)>,
    by_size_and_hash: HashMap<(u64, [u8; 16]), ContentId>,
    fragment: Vec<u8>,
    fragments_sent: u32,
    runs_kept: u32,
}

impl Writer {
    /// Starts a file system at byte `start` of `file`.
    pub fn new(file: &File, start: u64, packing: Packing, threads: NonZeroUsize) -> io::Result<Writer> {
        let sink = Sink::new(file.try_clone()?, start, tables::data_start(packing));
        Ok(Writer {
            packing,
            pipeline: Pipeline::start(sink, packing, threads)?,
            zeros: vec![0; packing.block_size as usize],
            files: vec![(0, Place::Nowhere)],
            by_size_and_hash: HashMap::new(),
            fragment: Vec::new(),
            fragments_sent: 0,
            runs_kept: 0,
        })
    }

    /// Stores exactly `size` bytes of `source`. Equal files are stored once, and blocks of zeros not at all.
    pub fn add(&mut self, source: &mut dyn Read, size: u64) -> Result<ContentId, AddError> {
        match size {
            0 => Ok(ContentId::EMPTY),
            _ if size < self.block_size() as u64 => self.add_small(source, size),
            _ if size <= MAX_FILE_SIZE => self.add_large(source, size),
            _ => Err(AddError::Read(io::Error::other(format!("it has {size} bytes, and the limit is 1 TiB")))),
        }
    }

    /// Writes the tables, cuts the file off behind them, and returns the file system's length.
    pub fn finish(mut self, catalogue: &Catalogue) -> io::Result<u64> {
        self.send_fragment()?;
        let (sink, placement) = self.pipeline.finish()?;
        tables::write(sink, catalogue, &Stored { files: self.files, placement }, self.packing)
    }

    fn block_size(&self) -> usize {
        self.zeros.len()
    }

    fn add_small(&mut self, source: &mut dyn Read, size: u64) -> Result<ContentId, AddError> {
        let mut bytes = vec![0; size as usize];
        fill(source, &mut bytes)?;
        let key = (size, xxh3_128(&bytes).to_le_bytes());
        if let Some(&known) = self.by_size_and_hash.get(&key) {
            return Ok(known);
        }
        if self.fragment.len() + bytes.len() > self.block_size() {
            self.send_fragment().map_err(AddError::Write)?;
        }
        let place = Place::Fragment { index: self.fragments_sent, offset: self.fragment.len() as u32 };
        self.fragment.extend_from_slice(&bytes);
        Ok(self.remember(key, place))
    }

    fn add_large(&mut self, source: &mut dyn Read, size: u64) -> Result<ContentId, AddError> {
        let (mut hash, mut hole_bytes) = (0u128, 0);
        let mut block = Vec::new();
        for offset in (0..size).step_by(self.block_size()) {
            let length = (size - offset).min(self.block_size() as u64) as usize;
            if block.len() != length {
                block = vec![0; length];
            }
            fill(source, &mut block)?;
            let (block_hash, sent) = if block == self.zeros[..length] {
                hole_bytes += length as u64;
                (0, self.pipeline.hole())
            } else {
                (xxh3_128(&block), self.pipeline.block(std::mem::take(&mut block)))
            };
            sent.map_err(AddError::Write)?;
            hash = xxh3_128([hash.to_le_bytes(), block_hash.to_le_bytes()].as_flattened());
        }
        // A stream shows only at its end that it was a copy, so the blocks of one are taken back.
        let key = (size, hash.to_le_bytes());
        let known = self.by_size_and_hash.get(&key).copied();
        self.pipeline.end_run(known.is_none()).map_err(AddError::Write)?;
        Ok(known.unwrap_or_else(|| {
            self.runs_kept += 1;
            self.remember(key, Place::Run { index: self.runs_kept - 1, hole_bytes })
        }))
    }

    fn remember(&mut self, key: (u64, [u8; 16]), place: Place) -> ContentId {
        let id = ContentId(self.files.len() as u32);
        self.files.push((key.0, place));
        self.by_size_and_hash.insert(key, id);
        id
    }

    fn send_fragment(&mut self) -> io::Result<()> {
        if self.fragment.is_empty() {
            return Ok(());
        }
        self.fragments_sent += 1;
        let next = Vec::with_capacity(self.block_size());
        self.pipeline.fragment(std::mem::replace(&mut self.fragment, next))
    }
}

fn fill(source: &mut dyn Read, buffer: &mut [u8]) -> Result<(), AddError> {
    source.read_exact(buffer).map_err(|error| match error.kind() {
        io::ErrorKind::UnexpectedEof => AddError::Read(io::Error::new(error.kind(), "it is cut short")),
        _ => AddError::Read(error),
    })
}
