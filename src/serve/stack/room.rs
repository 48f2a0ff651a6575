//! Refuses a write that the layer's file system would accept but could not keep.
//!
//! A tmpfs knows nothing of the job's memory limit, and going past that kills the job. fuse2fs knows nothing of the disk
//! under a sparse image, and damages the image when that is full.

use std::fs::File;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use nix::errno::Errno;
use nix::sys::statvfs::fstatvfs;

use crate::host::memory::Limit;

/// Looking costs a call or a few files, so it is done once for this many bytes.
const STRIDE: u64 = 4 << 20;
/// For what fuse2fs still has to write.
const DISK_RESERVE: u64 = 1 << 20;
/// A layer below this size is not what fills a job's memory.
const SMALL_LAYER: u64 = 16 << 20;

pub struct Room {
    bound: Bound,
    /// How much may be written before the next look.
    allowance: u64,
}

enum Bound {
    None,
    Memory,
    Disk(Arc<File>),
}

impl Room {
    pub fn unbounded() -> Room {
        Room { bound: Bound::None, allowance: 0 }
    }

    pub fn in_memory() -> Room {
        Room { bound: Bound::Memory, allowance: SMALL_LAYER }
    }

    pub fn under(image: Arc<File>) -> Room {
        let is_sparse = image.metadata().is_ok_and(|status| status.blocks() * 512 < status.len());
        Room { bound: if is_sparse { Bound::Disk(image) } else { Bound::None }, allowance: 0 }
    }

    pub fn take(&mut self, bytes: u64, layer: BorrowedFd) -> nix::Result<()> {
        if bytes > self.allowance {
            let free = self.free(layer).unwrap_or(u64::MAX);
            if bytes > free {
                return Err(Errno::ENOSPC);
            }
            self.allowance = (free / 2).min(STRIDE).max(bytes);
        }
        self.allowance -= bytes;
        Ok(())
    }

    fn free(&self, layer: BorrowedFd) -> Option<u64> {
        match &self.bound {
            Bound::None => None,
            Bound::Memory => Some(Limit::of_job()?.headroom().max(SMALL_LAYER.saturating_sub(used(layer)))),
            Bound::Disk(image) => {
                let space = fstatvfs(image).ok().filter(|space| space.blocks() > 0)?;
                Some((space.blocks_available() * space.fragment_size()).saturating_sub(DISK_RESERVE))
            }
        }
    }
}

/// The bytes in a tmpfs, with what the kernel needs for each file.
pub fn used(layer: BorrowedFd) -> u64 {
    let Ok(space) = fstatvfs(layer) else { return 0 };
    (space.blocks() - space.blocks_free()) * space.fragment_size() + (space.files() - space.files_free()) * 1024
}
