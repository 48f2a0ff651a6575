//! Turns a stored layer into its tar stream. Compression is told by content, since media types are often wrong.

use std::io::{self, BufRead, BufReader, Read};
use std::sync::mpsc::{Receiver, sync_channel};
use std::thread::Scope;

use crate::format::digest::Hasher;

const CHUNK_SIZE: usize = 1 << 20;
const CHUNKS_AHEAD: usize = 8;
const XZ_MEMORY_LIMIT: u64 = 256 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codec {
    Gzip,
    Zstd,
    Xz,
    Bzip2,
}

impl Codec {
    pub fn of(start: &[u8]) -> Option<Codec> {
        match start {
            [0x1f, 0x8b, 8, ..] => Some(Codec::Gzip),
            // The second is a frame to be skipped.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Some(Codec::Zstd),
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Some(Codec::Xz),
            [b'B', b'Z', b'h', _, b'1', b'A', b'Y', ..] => Some(Codec::Bzip2),
            _ => None,
        }
    }
}

pub fn decompress<'a>(stored: impl Read + Send + 'a) -> io::Result<Box<dyn Read + Send + 'a>> {
    let mut stored = BufReader::with_capacity(CHUNK_SIZE, stored);
    Ok(match Codec::of(stored.fill_buf()?) {
        None => Box::new(stored),
        Some(Codec::Gzip) => Box::new(flate2::bufread::MultiGzDecoder::new(stored)),
        Some(Codec::Zstd) => Box::new(zstd::Decoder::with_buffer(stored)?),
        Some(Codec::Xz) => {
            let stream = liblzma::stream::Stream::new_stream_decoder(XZ_MEMORY_LIMIT, liblzma::stream::CONCATENATED)?;
            Box::new(liblzma::bufread::XzDecoder::new_stream(stored, stream))
        }
        Some(Codec::Bzip2) => return Err(io::Error::other("it is compressed with bzip2, not with gzip or zstd")),
    })
}

/// A stream that another thread reads ahead, since decompression is the one step that cannot be shared out.
pub struct ReadAhead {
    chunks: Receiver<io::Result<Vec<u8>>>,
    chunk: Vec<u8>,
    consumed: usize,
    hasher: Option<Hasher>,
}

impl ReadAhead {
    pub fn start<'scope>(
        scope: &'scope Scope<'scope, '_>,
        mut source: impl Read + Send + 'scope,
        hasher: Option<Hasher>,
    ) -> io::Result<ReadAhead> {
        let (sender, chunks) = sync_channel(CHUNKS_AHEAD);
        std::thread::Builder::new().spawn_scoped(scope, move || {
            loop {
                let mut chunk = Vec::with_capacity(CHUNK_SIZE);
                let outcome = source.by_ref().take(CHUNK_SIZE as u64).read_to_end(&mut chunk);
                let is_last = !matches!(outcome, Ok(CHUNK_SIZE));
                if sender.send(outcome.map(|_| chunk)).is_err() || is_last {
                    break;
                }
            }
        })?;
        Ok(ReadAhead { chunks, chunk: Vec::new(), consumed: 0, hasher })
    }

    /// Reads to the end, and returns the hasher that has then seen every byte.
    pub fn finish(mut self) -> io::Result<Option<Hasher>> {
        while !self.fill_buf()?.is_empty() {
            self.consumed = self.chunk.len();
        }
        Ok(self.hasher)
    }
}

impl BufRead for ReadAhead {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.consumed == self.chunk.len()
            && let Ok(next) = self.chunks.recv()
        {
            (self.chunk, self.consumed) = (next?, 0);
            if let Some(hasher) = &mut self.hasher {
                hasher.update(&self.chunk);
            }
        }
        Ok(&self.chunk[self.consumed..])
    }

    fn consume(&mut self, count: usize) {
        self.consumed += count;
    }
}

impl Read for ReadAhead {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(buffer)?;
        self.consume(count);
        Ok(count)
    }
}
