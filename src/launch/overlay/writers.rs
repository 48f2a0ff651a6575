//! Holds a launch open until its ext3 images are closed.
//!
//! fuse2fs learns that a job has ended only after the job's parent does. Slurm kills what is left of a step at that
//! moment, and a script may go on to copy the image. So such a job has a parent of ours, which ends after fuse2fs.

use std::fs::File;
use std::io::PipeReader;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sched::{CloneFlags, setns, unshare};

use super::{HOST, Lock};
use crate::sys::process;

/// What the job left in the background keeps its images, and must not hold up the caller.
const BACKGROUND_PATIENCE: Duration = Duration::from_secs(1);
const FLUSH_PATIENCE: Duration = Duration::from_secs(300);
const POLL_MILLISECONDS: u8 = 20;

/// The ext3 images that a launch writes to.
#[derive(Default)]
pub struct Writers {
    /// Each says to other launches that the job runs.
    running: Vec<File>,
    lifelines: Vec<PipeReader>,
    /// A mount namespace that holds none of the images.
    outside: Option<File>,
}

impl Writers {
    pub fn add(&mut self, lock: &Lock) -> Result<()> {
        self.running.push(lock.running.try_clone()?);
        self.lifelines.push(lock.lifeline.0.try_clone()?);
        Ok(())
    }

    /// If it is not, the job needs a parent that calls [`Writers::finish`].
    pub fn is_empty(&self) -> bool {
        self.lifelines.is_empty()
    }

    /// Call it in the staging area, before anything writable is mounted.
    pub fn prepare(&mut self) -> Result<()> {
        if !self.is_empty() {
            self.outside = Some(File::open(format!("{HOST}/proc/self/ns/mnt")).context("cannot read /proc")?);
            unshare(CloneFlags::CLONE_NEWNS).context("cannot create a mount namespace")?;
        }
        Ok(())
    }

    /// Call it last before the parent forks, so that it will know whether the job left processes behind.
    pub fn adopt_orphans(&self) {
        if !self.is_empty() {
            let _ = nix::sys::prctl::set_child_subreaper(true);
        }
    }

    /// The job's parent must keep these open.
    pub fn descriptors(&self) -> Vec<RawFd> {
        let files = self.running.iter().chain(&self.outside).map(File::as_raw_fd);
        files.chain(self.lifelines.iter().map(PipeReader::as_raw_fd)).collect()
    }

    /// For the parent, once the job has ended. It must still have its capabilities.
    pub fn finish(self) {
        drop(self.running);
        // The parent is itself in the container's namespace, and would keep the images mounted.
        if self.outside.is_none_or(|outside| setns(outside, CloneFlags::CLONE_NEWNS).is_err()) {
            return;
        }
        let started = Instant::now();
        for lifeline in self.lifelines {
            while poll(&mut [PollFd::new(lifeline.as_fd(), PollFlags::POLLIN)], PollTimeout::from(POLL_MILLISECONDS))
                != Ok(1)
            {
                let last = std::iter::repeat_with(process::reap).find(|reaped| !matches!(reaped, Ok(Some(_))));
                let patience = if last == Some(Err(Errno::ECHILD)) { FLUSH_PATIENCE } else { BACKGROUND_PATIENCE };
                if started.elapsed() > patience {
                    return;
                }
            }
        }
    }
}
