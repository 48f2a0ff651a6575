//! What the job allows the server: CPUs, by affinity and by the control group's quota, and memory.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::Pid;

use super::watcher;
use crate::report::Message;
use crate::sys::lock;
use crate::sys::process::exit_now;

/// For the caches of all exports together. The rest of the server's 128 MiB is for buffers and for prefetching.
const CACHE_MEMORY: u64 = 40 << 20;
/// Fixed, because `ulimit -s` may be anything.
const STACK_SIZE: usize = 256 << 10;

/// The CPUs that the server's threads run on.
pub struct Cpus {
    /// Zero until it is known.
    count: AtomicUsize,
    /// The job's CPUs, while the server still keeps to the one that it shares with the launcher.
    withheld: Mutex<Option<CpuSet>>,
}

impl Cpus {
    pub fn new(withheld: Option<CpuSet>) -> Cpus {
        Cpus { count: 0.into(), withheld: withheld.into() }
    }

    /// Lets every thread use all of the job's CPUs.
    pub fn spread(&self) {
        let mut withheld = lock(&self.withheld);
        withheld.take().inspect(run_on);
    }

    pub fn count(&self) -> usize {
        let known = self.count.load(Relaxed);
        if known > 0 {
            return known;
        }
        self.spread();
        // The standard library reads both the affinity and the quota, of either version of control groups.
        let count = std::thread::available_parallelism().map_or(1, usize::from);
        self.count.store(count, Relaxed);
        count
    }

    /// Lets every thread use the CPUs of `rank` too. The server starts with the first rank's, often a single core.
    pub fn add_those_of(&self, rank: Pid) {
        self.spread();
        let (Ok(mut ours), Ok(theirs)) = (sched_getaffinity(Pid::this()), sched_getaffinity(rank)) else { return };
        let before = ours;
        for cpu in (0..CpuSet::count()).filter(|&cpu| theirs.is_set(cpu) == Ok(true)) {
            let _ = ours.set(cpu);
        }
        if ours != before {
            run_on(&ours);
            self.count.store(0, Relaxed);
        }
    }
}

fn run_on(cpus: &CpuSet) {
    let threads = std::fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
    for thread in threads.filter_map(|entry| entry.file_name().to_str()?.parse().ok()) {
        let _ = sched_setaffinity(Pid::from_raw(thread), cpus);
    }
}

pub fn cache_memory() -> usize {
    let address_space = getrlimit(Resource::RLIMIT_AS).map_or(u64::MAX, |(_, hard)| hard);
    CACHE_MEMORY.min(address_space / 16) as usize
}

/// The job's soft limits are meant for its command. A server that hit one would take the image away.
pub fn lift_soft_limits() {
    for resource in [
        Resource::RLIMIT_AS,
        Resource::RLIMIT_DATA,
        Resource::RLIMIT_CPU,
        Resource::RLIMIT_NOFILE,
        Resource::RLIMIT_FSIZE,
    ] {
        let _ = getrlimit(resource).and_then(|(_, hard)| setrlimit(resource, hard, hard));
    }
}

/// If the thread dies, the job is told and goes on without it.
pub fn spawn(name: &'static str, work: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    start(name, move || _ = survive(name, work, watcher::tell_job))
}

/// For a thread without which the job would wait for ever. If it dies, the server does.
pub fn spawn_vital(name: &'static str, work: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    start(name, move || {
        if !survive(name, work, watcher::tell_job) {
            exit_now(1);
        }
    })
}

fn start(name: &str, work: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    std::thread::Builder::new().name(name.into()).stack_size(STACK_SIZE).spawn(work).map(drop)
}

/// Says whether `work` returned.
fn survive(name: &str, work: impl FnOnce(), tell: impl FnOnce(Message)) -> bool {
    catch_unwind(AssertUnwindSafe(work)).map_err(|panic| tell(watcher::explain_thread(name, &*panic))).is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_that_dies_is_named_with_the_cause() {
        let mut told = String::new();
        assert!(!survive("gpurun-ranks", || panic!("a rank is lost"), |message| told = message.text));
        assert_eq!(told, "the image server's thread gpurun-ranks has died: a rank is lost");
        assert!(survive("gpurun-ranks", || (), |message| panic!("{message}")));
    }
}
