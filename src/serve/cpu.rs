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
pub struct Stay {
    cpu: Cpu,
    pub(super) allowed: CpuSet,
}

impl Cpu {
    pub fn current() -> Option<Cpu> {
        sched_getcpu().ok().map(Cpu)
    }

    /// `None` if the thread may run only there, or not there at all.
    pub fn stay(self) -> Option<Stay> {
        let (allowed, mut one) = (sched_getaffinity(THIS_THREAD).ok()?, CpuSet::new());
        one.set(self.0).ok().filter(|()| allowed.is_set(self.0) == Ok(true) && allowed != one)?;
        sched_setaffinity(THIS_THREAD, &one).ok().map(|()| Stay { cpu: self, allowed })
    }
}

impl Stay {
    /// Moves a server that was started during a stay on this CPU to the others, where it works beside the launcher.
    pub fn send_away(&self, server: Pid) {
        let mut others = self.allowed;
        let _ = others.unset(self.cpu.0).and_then(|()| sched_setaffinity(server, &others));
    }
}

impl Drop for Stay {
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
