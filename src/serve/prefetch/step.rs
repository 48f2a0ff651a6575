//! One thing that the kernel had to ask the server for.

use std::hash::{BuildHasherDefault, Hasher};
use std::path::Path;
use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_64;

/// Files are prefetched in parts of this size. It is the kernel's largest read-ahead, and SquashFS's usual block.
pub const PART_SIZE: u64 = 128 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Action {
    Lookup,
    List,
    ReadLink,
    Read {
        part: u32,
    },
    /// A guess: list a directory and those below it.
    Walk,
}

/// Hashes keys and node numbers. The default is five times slower, and a miss may look at thousands of keys.
pub type QuickHash = BuildHasherDefault<Mixer>;

#[derive(Default)]
pub struct Mixer(u64);

impl Hasher for Mixer {
    fn write(&mut self, bytes: &[u8]) {
        self.0 ^= xxh3_64(bytes);
    }

    fn finish(&self) -> u64 {
        self.0
    }
}

/// A path relative to the export's root.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Place {
    pub path: Arc<Path>,
    hash: u64,
}

impl Place {
    pub fn new(path: &Path) -> Place {
        Place { path: path.into(), hash: xxh3_64(path.as_os_str().as_encoded_bytes()) }
    }

    /// About the memory that it takes as an entry of a table.
    pub fn weight(&self) -> usize {
        self.path.as_os_str().len() + 96
    }

    /// Stands for a step in sets. If two steps share a key, one of them is not prefetched.
    pub fn key(&self, action: Action) -> u64 {
        self.hash.wrapping_add(match action {
            Action::Lookup => 0,
            Action::List => 1,
            Action::ReadLink => 2,
            Action::Walk => 3,
            Action::Read { part } => 4 + u64::from(part),
        })
    }

    pub fn step(&self, action: Action) -> Step {
        Step { place: self.clone(), action }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Step {
    pub place: Place,
    pub action: Action,
}

impl Step {
    pub fn key(&self) -> u64 {
        self.place.key(self.action)
    }
}
