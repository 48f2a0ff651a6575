//! Reads the image file in aligned windows.
//!
//! On Lustre and NFS a request costs milliseconds whatever its size, so the windows widen once reads prove slow.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::cache::Cache;
use super::{Piece, damaged, superblock};
use crate::format::watch::Watched;

const SLOW_READ: Duration = Duration::from_millis(1);
/// One slow read may be a thread that lost its CPU. This many in a row are the storage.
const SLOW_STREAK: u32 = 3;

/// A launch reads a few scattered blocks, and would only pay for the rest of their windows.
const EXACT_READS: u32 = 48;

/// Window sizes for fast and for slow storage.
#[derive(Clone, Copy, PartialEq)]
pub struct Widths(u64, u64);

pub const TABLES: Widths = Widths(16 << 10, 512 << 10);
pub const DATA: Widths = Widths(256 << 10, 1 << 20);

pub struct Source {
    pub file: Watched,
    length: u64,
    header: [u8; superblock::SIZE],
    slow_reads: AtomicU32,
    exact_reads: AtomicU32,
    windows: Cache<Vec<u8>>,
}

impl Source {
    pub fn open(file: Watched) -> io::Result<Source> {
        let (length, mut header) = (file.length(), [0; superblock::SIZE]);
        if length < header.len() as u64 {
            return Err(cut_short(header.len() as u64, length));
        }
        file.read_exact_at(&mut header, 0)?;
        Ok(Source { file, length, header, slow_reads: 0.into(), exact_reads: 0.into(), windows: Cache::new(Vec::len) })
    }

    pub fn header(&self) -> &[u8; superblock::SIZE] {
        &self.header
    }

    /// Keeps later reads within the first `length` bytes, all of which must exist.
    pub fn limit(&mut self, length: u64) -> io::Result<()> {
        if length > self.length {
            return Err(cut_short(length, self.length));
        }
        self.length = length;
        Ok(())
    }

    pub fn is_slow(&self) -> bool {
        self.slow_reads.load(Relaxed) >= SLOW_STREAK
    }

    pub fn set_budget(&self, bytes: usize) {
        self.windows.set_budget(bytes);
    }

    pub fn forget(&self) {
        self.windows.clear();
    }

    pub fn read(&self, position: u64, length: usize, widths: Widths) -> io::Result<Piece> {
        let end = position.checked_add(length as u64).filter(|&end| end <= self.length);
        let end = end.ok_or_else(|| damaged("an offset points outside the file system"))?;
        let count_exact = |count| (count < EXACT_READS).then_some(count + 1);
        if widths == DATA && !self.is_slow() && self.exact_reads.fetch_update(Relaxed, Relaxed, count_exact).is_ok() {
            return self.fetch(position, length as u64).map(Piece::from);
        }
        let width = if self.is_slow() { widths.1 } else { widths.0 };
        let mut joined = Vec::new();
        for start in (position / width * width..end).step_by(width as usize) {
            // The low bits of an aligned start are free to tell the widths apart.
            let window = self.windows.get(start | u64::from(width.ilog2()), || self.fetch(start, width))?;
            let range = position.saturating_sub(start) as usize..(end - start).min(width) as usize;
            if range.len() == length {
                return Ok(Piece { block: window, range });
            }
            joined.reserve_exact(length - joined.len());
            joined.extend_from_slice(&window[range]);
        }
        Ok(Piece { block: Arc::new(joined), range: 0..length })
    }

    fn fetch(&self, start: u64, width: u64) -> io::Result<Vec<u8>> {
        let mut window = vec![0; width.min(self.length - start) as usize];
        let began = Instant::now();
        let outcome = self.file.read_exact_at(&mut window, start);
        let is_slow = began.elapsed() > SLOW_READ;
        let _ = self.slow_reads.fetch_update(Relaxed, Relaxed, |streak| {
            (streak < SLOW_STREAK).then_some(if is_slow { streak + 1 } else { 0 })
        });
        outcome.map(|()| window)
    }
}

fn cut_short(expected: u64, actual: u64) -> io::Error {
    let text = format!("the file system is cut short: it should have {expected} bytes, but has {actual}");
    io::Error::new(io::ErrorKind::UnexpectedEof, text)
}
