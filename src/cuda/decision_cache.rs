//! Remembers the launch check's decisions, one small file for each question that was asked about an image.
//!
//! A decision names libraries that a job will load, so the folder is private and each file has a checksum. Any failure
//! here costs only the time to decide again.

use std::hash::Hash;
use std::io::{Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use super::launch_check::{Decision, Launch, is_path, open_on_host};
use crate::request::settings::folders;

/// The first line of a file is this and the checksum of the rest, which is JSON.
const FORMAT: &str = "gpurun-cuda-1";
const SIZE_LIMIT: u64 = 256 << 10;
/// About this many decisions are kept.
const COUNT_LIMIT: usize = 512;
/// One write in so many also forgets the oldest decisions.
const PRUNING_INTERVAL: u128 = 32;

pub fn recall_or(launch: &Launch, decide: impl FnOnce() -> Decision) -> Decision {
    let folder = || folders::learnt("cuda").filter(|folder| folders::make_private(folder).is_ok());
    let Some((key, folder)) = key(launch).and_then(|key| Some((key, folder()?))) else { return decide() };
    let path = folder.join(format!("{key:032x}"));
    read(&path).unwrap_or_else(|| {
        let decision = decide();
        if write(&folder, &path, &decision).is_some() && key % PRUNING_INTERVAL == 0 {
            prune(&folder, COUNT_LIMIT);
        }
        decision
    })
}

/// Covers all that a decision depends on. A directory can change unseen, and has no key.
fn key(launch: &Launch) -> Option<u128> {
    let Launch { image, command, driver, gpus, check, covered } = launch;
    let mut hash = Xxh3::new();
    for volume in [&image.root].into_iter().chain(&image.overlays) {
        volume.identity()?.hash(&mut hash);
    }
    (FORMAT, command.first(), driver, gpus, *check as u8, covered).hash(&mut hash);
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

fn first_line(json: &str) -> String {
    format!("{FORMAT} {:016x}", xxh3_64(json.as_bytes()))
}

fn read(path: &Path) -> Option<Decision> {
    let mut text = String::new();
    open_on_host(path)?.take(SIZE_LIMIT).read_to_string(&mut text).ok()?;
    let (_, json) = text.split_once('\n').filter(|(first, json)| *first == first_line(json))?;
    serde_json::from_str(json).ok()
}

fn write(folder: &Path, path: &Path, decision: &Decision) -> Option<()> {
    let json = serde_json::to_string(decision).ok()?;
    let text = format!("{}\n{json}", first_line(&json));
    // A write past the job's `ulimit -f` would kill the launcher.
    let (allowed, _) = nix::sys::resource::getrlimit(nix::sys::resource::Resource::RLIMIT_FSIZE).ok()?;
    let mut file =
        (text.len() as u64 <= allowed.min(SIZE_LIMIT)).then(|| tempfile::NamedTempFile::new_in(folder))?.ok()?;
    file.write_all(text.as_bytes()).ok()?;
    file.persist(path).ok().map(drop)
}

fn prune(folder: &Path, keep: usize) {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let mut files: Vec<_> = entries.filter_map(|it| Some((it.metadata().ok()?.modified().ok()?, it.path()))).collect();
    files.sort_unstable();
    for (_, path) in files.iter().rev().skip(keep) {
        // Another launch may have been quicker.
        let _ = std::fs::remove_file(path);
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, SystemTime};

    use super::*;

    #[test]
    fn a_decision_reads_back_unless_a_byte_of_it_changed() {
        let folder = tempfile::tempdir().unwrap();
        let (path, decision) =
            (folder.path().join("a"), Decision { warning: Some("old".into()), ..Decision::default() });
        write(folder.path(), &path, &decision).unwrap();
        assert_eq!(read(&path), Some(decision));
        std::fs::write(&path, std::fs::read_to_string(&path).unwrap().replace("old", "odd")).unwrap();
        assert_eq!(read(&path), None);
    }

    #[test]
    fn pruning_keeps_the_newest() {
        let folder = tempfile::tempdir().unwrap();
        for age in 0..5 {
            let file = std::fs::File::create(folder.path().join(age.to_string())).unwrap();
            file.set_modified(SystemTime::now() - Duration::from_secs(100 * age)).unwrap();
        }
        prune(folder.path(), 2);
        let exists = |age: u64| folder.path().join(age.to_string()).exists();
        assert_eq!([0, 1, 2, 3, 4].map(exists), [true, true, false, false, false]);
    }
}
