//! Keeps a launcher and its new server on one CPU.
//!
//! A launch asks and waits a hundred times. Left alone, the scheduler wakes each side on a CPU that has just gone idle,
//! which takes longer than the answer does, and milliseconds in a virtual machine on a busy host.

use nix::sched::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;

const THIS_THREAD: Pid = Pid::from_raw(0);

#[derive(Clone, Copy)]
pub struct Cpu(usize);

/// Holds the thread on a CPU until it is dropped. Children inherit that, so nothing of the job's may start meanwhile.
pub struct Pin {
    one: CpuSet,
    others: CpuSet,
    pub(super) allowed: CpuSet,
}

impl Cpu {
    pub fn current() -> Option<Cpu> {
        sched_getcpu().ok().map(Cpu)
    }

    /// `None` if the thread may run only there, or not there at all.
    pub fn pin(self) -> Option<Pin> {
        let allowed = sched_getaffinity(THIS_THREAD).ok()?;
        let (mut one, mut others) = (CpuSet::new(), allowed);
        one.set(self.0).and(others.unset(self.0)).ok().filter(|()| others != allowed && one != allowed)?;
        sched_setaffinity(THIS_THREAD, &one).ok().map(|()| Pin { one, others, allowed })
    }
}

impl Pin {
    /// Runs `work` with the server on the other CPUs, so that they work side by side. After a slow launch the server
    /// has chosen its own CPUs, and is left alone.
    pub fn beside(&self, server: Pid, work: impl FnOnce()) {
        let replace = |old: &CpuSet, new: &CpuSet| {
            sched_getaffinity(server).is_ok_and(|now| now == *old) && sched_setaffinity(server, new).is_ok()
        };
        let has_moved = replace(&self.one, &self.others);
        work();
        if has_moved {
            replace(&self.others, &self.allowed);
        }
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        // The kernel remembers the mask that was asked for. A job that was not bound must still grow with its cpuset.
        let mut every = CpuSet::new();
        let _ = (0..CpuSet::count()).try_for_each(|cpu| every.set(cpu));
        let _ = sched_setaffinity(THIS_THREAD, &every);
        if sched_getaffinity(THIS_THREAD) != Ok(self.allowed) {
            let _ = sched_setaffinity(THIS_THREAD, &self.allowed);
        }
    }
}
