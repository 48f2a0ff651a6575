//! Copies what an inspection may read of a file that passes by once, as the files of a layer do.
//!
//! What is left out reads as zeros. So whoever makes the inspection read more of a file must keep it here too.

use std::io::{self, Read};
use std::ops::Range;
use std::path::Path;

use memchr::memmem;

use super::files::name_of;
use super::libraries;
use crate::format::elf::{Contents, Elf, MAGIC};
use crate::format::fatbin::SIGNATURE;
use crate::format::ld_cache;

const CHUNK: usize = 256 << 10;
/// Of a file that is no binary, an inspection reads at most the start.
const TEXT_BYTES: u64 = 256 << 10;
/// Only their names matter.
const UNREAD_KINDS: &[&str] = &["pyc", "pyi", "h", "hpp", "cuh", "a", "o", "html", "png", "gz", "mo", "npy", "npz"];
/// The tables of a library lie in so much of its start, or of its end if they were moved.
const TABLE_BYTES: u64 = 8 << 20;
/// A runtime that is linked in lies in so much of the end of the code.
const CODE_BYTES: u64 = 36 << 20;
/// Kernel code is read for its release until one with code was seen, and else only where it may be empty.
const FIRST_PAYLOAD_BYTES: u64 = 4 << 20;
const SMALL_PAYLOAD: u64 = 4096;
const HEADER_BYTES: u64 = 128;

/// Gives `keep` the parts to keep, each with its offset, in ascending order.
pub fn copy(
    path: &Path,
    size: u64,
    content: &mut dyn Read,
    keep: &mut dyn FnMut(u64, &[u8]) -> io::Result<()>,
) -> io::Result<()> {
    if path.extension().is_some_and(|kind| UNREAD_KINDS.iter().any(|unread| kind == *unread)) {
        return Ok(());
    }
    let mut window = Window { content, bytes: Vec::with_capacity(size.min(2 * CHUNK as u64) as usize), start: 0 };
    let head = window.fill(0)?;
    let is_binary = head.starts_with(MAGIC) || head.starts_with(SIGNATURE);
    let end =
        if is_binary || Path::new("/").join(path) == Path::new(ld_cache::PATH) { size } else { size.min(TEXT_BYTES) };
    let unread = unread_ranges(name_of(path), size, head);
    let (mut position, mut container_end, mut payload_bytes) = (0, 0, 0_u64);
    while position < end {
        let bytes = window.fill(position)?;
        let number = |at: usize| Some(u64::from_le_bytes(*bytes.get(at..)?.first_chunk()?));
        // So many bytes are kept, of so many that are passed.
        let (kept, passed) = if position < container_end {
            let (header, payload) = (number(0).map_or(0, |it| it >> 32), number(8).unwrap_or(u64::MAX));
            let whole = header.saturating_add(payload);
            payload_bytes = payload_bytes.saturating_add(payload);
            if !(48..1 << 16).contains(&header) || whole > container_end - position {
                container_end = 0;
                (8, 8)
            } else if payload <= SMALL_PAYLOAD || payload_bytes - payload < FIRST_PAYLOAD_BYTES {
                (whole, whole)
            } else {
                (header, whole)
            }
        } else if is_binary && bytes.starts_with(SIGNATURE) {
            container_end =
                number(8).and_then(|it| it.checked_add(position + 16)).filter(|it| *it <= size).unwrap_or(0);
            (16, 16)
        } else {
            let rest = if bytes.len() > 2 * SIGNATURE.len() { bytes.len() - SIGNATURE.len() } else { bytes.len() };
            let plain = memmem::find(bytes, SIGNATURE).filter(|_| is_binary).unwrap_or(rest).max(1) as u64;
            let is_unread = unread.iter().any(|range| range.contains(&position) && position + plain <= range.end);
            // What follows a container is padding or the next one, and is read.
            (if is_unread { plain.min(HEADER_BYTES) } else { plain }, plain)
        };
        let kept_end = end.min(position + kept);
        let mut at = position;
        while at < kept_end {
            let bytes = window.fill(at)?;
            let part = &bytes[..bytes.len().min((kept_end - at) as usize)];
            keep(at, part)?;
            at += part.len() as u64;
        }
        position += passed;
    }
    Ok(())
}

/// Machine code for the processor, and all but the tables of NVIDIA's libraries, whose constants are not searched.
fn unread_ranges(name: &str, size: u64, head: &[u8]) -> Vec<Range<u64>> {
    let Some(elf) = Elf::open(Contents::of_bytes(head)).ok().flatten() else { return Vec::new() };
    let Ok(layout) = elf.layout() else { return Vec::new() };
    if libraries::is_vendor(name) && !libraries::is_nvrtc(name) {
        let mut tables: Vec<u64> = layout.tables.into_iter().chain([0, size]).collect();
        tables.sort_unstable();
        tables.windows(2).map(|pair| pair[0].saturating_add(TABLE_BYTES)..pair[1].saturating_sub(TABLE_BYTES)).collect()
    } else {
        Vec::from_iter(
            layout.code.map(|code| code.start.saturating_add(TABLE_BYTES)..code.end.saturating_sub(CODE_BYTES)),
        )
    }
}

/// The next bytes of a stream.
struct Window<'a> {
    content: &'a mut dyn Read,
    bytes: Vec<u8>,
    start: u64,
}

impl Window<'_> {
    /// Some bytes from `position`, which never goes back: enough for a header, unless the file ends.
    fn fill(&mut self, position: u64) -> io::Result<&[u8]> {
        while position + HEADER_BYTES > self.start + self.bytes.len() as u64 {
            let passed = (position - self.start).min(self.bytes.len() as u64);
            self.bytes.drain(..passed as usize);
            self.start += passed;
            if self.content.take(CHUNK as u64).read_to_end(&mut self.bytes)? == 0 {
                break;
            }
        }
        let bytes = self.bytes.get((position - self.start) as usize..).filter(|it| !it.is_empty() || position == 0);
        bytes.ok_or_else(|| io::ErrorKind::UnexpectedEof.into())
    }
}
