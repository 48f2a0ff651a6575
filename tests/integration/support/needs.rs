//! What a test may need from the machine, and what happens without it.

use std::io::Write;
use std::path::Path;

use super::account::is_root;
use super::tools::{SYSTEM_PATH, tool};

#[derive(Clone, Copy, Debug)]
pub enum Need {
    /// For preludes, and for whatever else only root can arrange.
    Root,
    /// `$IMG`, and `Scratch::busybox_root`.
    Fixtures,
    Apptainer,
    TwoCpus,
    /// Root, Slurm's daemons and `cluster.sif`.
    Slurm,
    /// The cgroup v1 controllers with which Slurm tracks jobs and denies devices.
    DeviceCgroups,
    /// A part of `tests/tools/setup`, such as `bash`, `cuda` or `engines`.
    Part(&'static str),
    /// A program in one of the system's folders.
    Program(&'static str),
}

impl Need {
    fn is_met(self) -> bool {
        match self {
            Need::Root => is_root(),
            Need::Fixtures => Need::Part("fixtures").is_met(),
            Need::Apptainer => Need::Part("apptainer").is_met(),
            Need::TwoCpus => std::thread::available_parallelism().is_ok_and(|count| count.get() > 1),
            Need::Slurm => {
                [Need::Root, Need::Program("slurmctld"), Need::Part("cluster")].into_iter().all(Need::is_met)
            }
            Need::DeviceCgroups => {
                ["freezer", "devices"].iter().all(|name| Path::new(&format!("/sys/fs/cgroup/{name}/tasks")).exists())
            }
            Need::Part(part) => tool(format!(".made-{part}")).exists(),
            Need::Program(name) => SYSTEM_PATH.split(':').any(|folder| Path::new(folder).join(name).exists()),
        }
    }
}

/// Reports the running test as skipped if it lacks something. With `CI=true` that is a failure.
pub fn are_met(needs: &[Need]) -> bool {
    let lacking: Vec<_> = needs.iter().filter(|need| !need.is_met()).collect();
    if lacking.is_empty() {
        return true;
    }
    let thread = std::thread::current();
    let report = format!("skipped {}: it needs {lacking:?} (see tests/tools/setup)\n", thread.name().unwrap_or("test"));
    assert!(std::env::var_os("CI").is_none_or(|value| value != "true"), "CI=true allows no skips, but {report}");
    // The test runner would swallow `eprintln!`.
    std::io::stderr().write_all(report.as_bytes()).unwrap();
    false
}
