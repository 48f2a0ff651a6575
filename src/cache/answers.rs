//! The version that a job first got for a tag or an address, which all of its launches then use.
//!
//! An answer is never replaced: of two that are given at once one gets the name, and the other's launch takes that
//! one. `cache clean` leaves them, since a job can fetch its version again but could not learn which it was.
//!
//! ```text
//! v1/answers/XX/JOB-AND-SOURCE.N    N counts the runs that had the job's id
//! ```

use std::fs::File;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Result, anyhow};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::atomic_file::{AtomicFile, Existing};
use super::eviction::{DAY, Rule, evict};
use super::folders::{self, require_own};
use super::images::VERSION;
use crate::format::digest;
use crate::request::settings::folders::home;

const ANSWERS: &str = "answers";
/// Few sites let a job run for longer.
const LIFETIME: Duration = DAY.saturating_mul(30);
/// tmpfs, ext4, XFS, Btrfs, ZFS and overlayfs.
const NODE_DISKS: [u32; 6] = [0x0102_1994, 0xef53, 0x5846_5342, 0x9123_683e, 0x2fc1_2fc1, 0x794c_7630];

/// What was answered about one source, to the jobs with one id.
pub struct Answers {
    /// The caches that may hold them, the better first.
    caches: Vec<PathBuf>,
    name: String,
}

impl Answers {
    pub fn of(job: &str, source: &[u8]) -> Answers {
        let mut caches = Vec::from_iter(folders::shared());
        // A job's other nodes do not see a cache on this node's disk, but they do see the home.
        if let Some(in_home) = home().map(|home| home.join(".cache/gpurun")).filter(|it| !caches.contains(it)) {
            caches.insert(if caches.iter().any(|cache| is_on_node(cache)) { 0 } else { caches.len() }, in_home);
        }
        caches.retain(|cache| require_own(cache).is_ok());
        Answers { caches, name: digest::sha256([job.as_bytes(), b"\0", source].concat())[..32].to_owned() }
    }

    /// The latest that `is_ours`.
    pub fn find<T: DeserializeOwned>(&self, is_ours: impl Fn(&T) -> bool) -> Option<T> {
        self.caches.iter().find_map(|cache| self.read(cache).into_iter().flatten().rfind(&is_ours))
    }

    /// Keeps `answer`, unless one that `is_ours` came first. Returns the one that holds.
    pub fn settle<T: Serialize + DeserializeOwned>(&self, answer: T, is_ours: impl Fn(&T) -> bool) -> Result<T> {
        if let Some(first) = self.find(&is_ours) {
            return Ok(first);
        }
        let (json, mut outcome) = (serde_json::to_vec(&answer)?, Err(anyhow!("you have no home folder")));
        for cache in &self.caches {
            outcome = self.add(cache, &json, &is_ours);
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    fn add<T: DeserializeOwned>(&self, cache: &Path, json: &[u8], is_ours: impl Fn(&T) -> bool) -> Result<T> {
        let folder = self.folder(cache);
        folders::make_private(&folder)?;
        evict(&folder, &Rule { longest_unused: LIFETIME, ..Rule::KEEP_ALL }, None);
        let mut taken = None;
        loop {
            let known = self.read(cache);
            let number = known.len();
            if let Some(answer) = known.into_iter().flatten().rfind(&is_ours) {
                return Ok(answer);
            }
            anyhow::ensure!(taken.replace(number) < Some(number), "cannot read {}", self.path(cache, number).display());
            // The earlier ones must outlast it, or reading would stop at the gap.
            for earlier in 0..number {
                let _ = File::open(self.path(cache, earlier)).and_then(|file| file.set_modified(SystemTime::now()));
            }
            let file = AtomicFile::create(&folder, 0o600)?;
            (&*file.file).write_all(json).map_err(|error| file.failure(&error))?;
            file.publish(&self.path(cache, number), Existing::Keep)?;
        }
    }

    /// `None` stands for one that is damaged or too old.
    fn read<T: DeserializeOwned>(&self, cache: &Path) -> Vec<Option<T>> {
        // Opening the folder makes NFS forget the names that it did not find there.
        let _ = File::open(self.folder(cache));
        let parse = |mut file: File| {
            let (age, mut json) = (file.metadata().ok()?.modified().ok()?.elapsed().unwrap_or_default(), Vec::new());
            file.read_to_end(&mut json).ok()?;
            serde_json::from_slice(&json).ok().filter(|_| age < LIFETIME)
        };
        (0..).map_while(|number| File::open(self.path(cache, number)).ok()).map(parse).collect()
    }

    /// There are 256, so that each task of a large array has few files to look at when it evicts.
    fn folder(&self, cache: &Path) -> PathBuf {
        cache.join(VERSION).join(ANSWERS).join(&self.name[..2])
    }

    fn path(&self, cache: &Path, number: usize) -> PathBuf {
        self.folder(cache).join(format!("{}.{number}", &self.name[2..]))
    }
}

fn is_on_node(path: &Path) -> bool {
    let disk = path.ancestors().find_map(|folder| nix::sys::statfs::statfs(folder).ok());
    disk.is_some_and(|disk| NODE_DISKS.contains(&(disk.filesystem_type().0 as u32)))
}

#[cfg(test)]
mod tests {
    use super::*;

    type Answer = (char, usize);

    fn settle(answers: &Answers, answer: Answer) -> usize {
        answers.settle(answer, |other: &Answer| other.0 == answer.0).unwrap().1
    }

    #[test]
    fn all_who_answer_at_once_get_one_answer_for_each_run() {
        let cache = tempfile::tempdir().unwrap();
        let answers = &Answers { caches: vec![cache.path().into()], name: "abcd".into() };
        let settled: Vec<usize> = std::thread::scope(|scope| {
            let ranks = (0..16).map(|rank| scope.spawn(move || settle(answers, (['a', 'b'][rank % 2], rank))));
            ranks.collect::<Vec<_>>().into_iter().map(|rank| rank.join().unwrap()).collect()
        });
        assert_eq!((settled[0] % 2, settled[1] % 2), (0, 1));
        assert_eq!(settled, settled[..2].repeat(8));
    }

    #[test]
    fn an_old_or_damaged_answer_gives_way_and_an_unwritable_place_is_passed_over() {
        let cache = tempfile::tempdir().unwrap();
        let answers = Answers { caches: vec!["/dev/null/cache".into(), cache.path().into()], name: "abcd".into() };
        assert_eq!([1, 2].map(|version| settle(&answers, ('a', version))), [1, 1]);
        let first = answers.path(cache.path(), 0);
        File::open(&first).unwrap().set_modified(SystemTime::now() - LIFETIME - DAY).unwrap();
        assert_eq!([3, 4].map(|version| settle(&answers, ('a', version))), [3, 3]);
        std::fs::write(&first, "").unwrap();
        assert_eq!([5, 6].map(|version| settle(&answers, ('a', version))), [5, 5]);
    }
}
