//! Names the question that a launch asks, so that its decision can be remembered.

use std::hash::Hash;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use xxhash_rust::xxh3::Xxh3;

use super::launch_check::{Decision, Launch, is_path};
use crate::cache::decisions;

pub fn recall_or(launch: &Launch, decide: impl FnOnce() -> Decision) -> Decision {
    match key(launch) {
        Some(key) => decisions::recall_or(key, decide),
        None => decide(),
    }
}

/// Covers all that a decision depends on. A directory can change unseen, and has no key.
fn key(launch: &Launch) -> Option<u128> {
    let Launch { image, command, driver, gpus, check, covered } = launch;
    let mut hash = Xxh3::new();
    for volume in [&image.root].into_iter().chain(&image.overlays) {
        volume.identity()?.hash(&mut hash);
    }
    (command.first(), driver, gpus, *check as u8, covered).hash(&mut hash);
    // Another build of gpurun may have other rules, and a program on the host may have been built again.
    let program = command.first().map(Path::new).filter(|word| is_path(word));
    if let Ok(own) = Path::new("/proc/self/exe").metadata() {
        // Not its change time, which a new hard link moves.
        (own.ino(), own.size(), own.mtime(), own.mtime_nsec()).hash(&mut hash);
    }
    if let Some(file) = program.and_then(|program| program.metadata().ok()) {
        (file.ino(), file.size(), file.ctime(), file.ctime_nsec()).hash(&mut hash);
    }
    Some(hash.digest128())
}
