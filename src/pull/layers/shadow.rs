//! Guesses from names alone which files the higher layers hide, so that their content need not be stored.

use std::collections::HashSet;

use xxhash_rust::xxh3::xxh3_64;

use super::change::{Change, Effect};

/// Paths are held as hashes. A wrong guess costs a second reading of the layer, and nothing else.
#[derive(Default)]
pub struct Shadow {
    replaced: HashSet<u64>,
    emptied: HashSet<u64>,
}

impl Shadow {
    pub fn add(&mut self, layer: &[Change]) {
        for change in layer {
            let (replaces, empties) = match &change.effect {
                Effect::Nothing => (false, false),
                Effect::Opaque => (false, true),
                Effect::Add(node) if node.is_directory() => (true, false),
                _ => (true, true),
            };
            let hash = xxh3_64(&change.path);
            self.replaced.extend(replaces.then_some(hash));
            self.emptied.extend(empties.then_some(hash));
        }
    }

    pub fn hides(&self, file: &[u8]) -> bool {
        let mut parent_lengths = memchr::memchr_iter(b'/', file).chain([0]);
        self.replaced.contains(&xxh3_64(file))
            || !self.emptied.is_empty() && parent_lengths.any(|length| self.emptied.contains(&xxh3_64(&file[..length])))
    }
}
