//! Remembers where the kernel's cache holds much of an export.
//!
//! The last process of a job frees that cache as it exits, at a tenth of a second for each gigabyte. The server can do
//! it on another CPU while that process is still freeing its own memory and its GPU.

use std::collections::BTreeSet;
use std::sync::Mutex;

use super::{PART_SIZE, lock};

/// The cache is freed in spans of this size, which take a millisecond at most.
pub const SPAN: u64 = 8 << 20;
const MOST_SPANS: usize = 8192;
/// Less than this is not worth watching a job for.
const MUCH: u64 = 64 << 20;

#[derive(Default)]
pub struct Resident(Mutex<Reads>);

#[derive(Default)]
struct Reads {
    /// Node numbers and offsets.
    spans: BTreeSet<(u64, u64)>,
    bytes: u64,
}

impl Resident {
    /// Small files are left to the job, which gives the server time to end first.
    pub fn note(&self, node: u64, offset: u64, size: u32) {
        if offset.saturating_add(size.into()) > PART_SIZE {
            let mut reads = lock(&self.0);
            reads.bytes += u64::from(size);
            if reads.spans.len() < MOST_SPANS {
                reads.spans.insert((node, offset / SPAN * SPAN));
            }
        }
    }

    pub fn is_much(&self) -> bool {
        lock(&self.0).bytes >= MUCH
    }

    /// Returns each span's node number and offset, and forgets them.
    pub fn take(&self) -> BTreeSet<(u64, u64)> {
        std::mem::take(&mut *lock(&self.0)).spans
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_large_files_count_and_each_span_comes_once() {
        let resident = Resident::default();
        (100..2000).for_each(|node| resident.note(node, 0, PART_SIZE as u32));
        assert!(!resident.is_much());
        (0..=MUCH).step_by(PART_SIZE as usize).for_each(|offset| resident.note(7, offset, PART_SIZE as u32));
        assert!(resident.is_much());
        assert!(resident.take().into_iter().eq((0..=MUCH / SPAN).map(|index| (7, index * SPAN))));
        assert!(!resident.is_much());
    }
}
