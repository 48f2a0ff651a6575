//! The job's memory limit, from either version of control groups.

use std::path::{Path, PathBuf};

use super::kernel_value;

const CONTROL_GROUPS: &str = "/sys/fs/cgroup";
/// Version 1 spells "no limit" as a huge number.
const UNLIMITED: u64 = 1 << 60;
/// Programs need some cache to run at all.
const RESERVE: std::ops::RangeInclusive<u64> = 16 << 20..=128 << 20;

/// The names that a version of control groups uses.
struct Version {
    limit: &'static str,
    /// The keys of `memory.stat` for what the kernel cannot drop.
    held: &'static [&'static str],
    events: &'static str,
}

const FIRST: Version =
    Version { limit: "memory.limit_in_bytes", held: &["total_rss", "total_shmem"], events: "memory.oom_control" };
const SECOND: Version =
    Version { limit: "memory.max", held: &["anon", "shmem", "slab_unreclaimable"], events: "memory.events" };

pub struct Limit {
    pub bytes: u64,
    /// The group that sets it, which under Slurm lies above the task's own.
    group: PathBuf,
    own: PathBuf,
    version: &'static Version,
}

impl Limit {
    /// The tightest of the groups that this process is in.
    pub fn of_job() -> Option<Limit> {
        let groups = kernel_value("/proc/self/cgroup")?;
        let path_for = |wanted: &str| {
            let mut lines = groups.lines().filter_map(|line| line.split_once(':')?.1.split_once(":/"));
            lines.find(|(names, _)| names.split(',').any(|name| name == wanted)).map(|(_, path)| path)
        };
        let (own, version) = match path_for("memory") {
            Some(path) => (Path::new(CONTROL_GROUPS).join("memory").join(path), &FIRST),
            None => (Path::new(CONTROL_GROUPS).join(path_for("")?), &SECOND),
        };
        let limit = |group: &Path| {
            let bytes = kernel_value(group.join(version.limit))?.parse().ok().filter(|&bytes| bytes < UNLIMITED)?;
            Some(Limit { bytes, group: group.into(), own: own.clone(), version })
        };
        let groups = own.ancestors().take_while(|group| group.starts_with(CONTROL_GROUPS));
        groups.filter_map(limit).min_by_key(|limit| limit.bytes)
    }

    /// How much more the job can hold in memory. Caches do not count, since the kernel drops them.
    pub fn headroom(&self) -> u64 {
        let held = sum(&self.group.join("memory.stat"), self.version.held);
        self.bytes.saturating_sub(held + (self.bytes / 16).clamp(*RESERVE.start(), *RESERVE.end()))
    }

    /// How many processes the kernel has killed for want of memory.
    pub fn kills(&self) -> u64 {
        sum(&self.own.join(self.version.events), &["oom_kill"])
    }
}

fn sum(file: &Path, keys: &[&str]) -> u64 {
    let text = kernel_value(file).unwrap_or_default();
    let wanted = text.lines().filter_map(|line| line.split_once(' ')).filter(|(key, _)| keys.contains(key));
    wanted.filter_map(|(_, value)| value.parse::<u64>().ok()).sum()
}
