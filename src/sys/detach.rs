//! Starts a process that is nobody's child.
//!
//! That takes a child in between, which forks and exits. It borrows the caller's memory, as in `posix_spawn`, so the
//! address space is copied once and not twice.

use std::ffi::c_void;
use std::io;
use std::num::NonZeroUsize;
use std::os::fd::RawFd;
use std::ptr::NonNull;

use nix::sched::{CloneFlags, clone};
use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous, mprotect, munmap};
use nix::sys::signal::{SigSet, SigmaskHow};
use nix::unistd::{Pid, chdir, setsid};

use super::process::{release_descriptors, spawn, wait};

/// The detached process goes on with this stack.
const STACK_SIZE: usize = 1 << 20;
/// A whole number of pages on every architecture.
const GUARD_SIZE: usize = 64 << 10;
const MAPPED_SIZE: NonZeroUsize = NonZeroUsize::new(GUARD_SIZE + STACK_SIZE).unwrap();

/// Runs `work` in a process that the job cannot disturb and that does not hold the job up: it is nobody's child, has
/// its own session, blocks every signal, has `/dev/null` on 0 to 2, sits in `/`, and keeps only the descriptors in
/// `keep`. `work` must not use or drop any other descriptor that it captured. The caller's copy of `work` is dropped.
pub fn detach(keep: &[RawFd], work: impl FnOnce() -> u8) -> io::Result<Pid> {
    // Only the detached process takes it, from its own copy of the memory.
    let mut work = Some(work);
    let mut outcome = Err(io::ErrorKind::Interrupted.into());
    let between = Box::new(|| {
        let _ = (setsid(), chdir("/"));
        release_descriptors(keep);
        outcome = spawn(|| work.take().map_or(0, |work| work()));
        0
    });
    let mut stack = Stack::new()?;
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let flags = CloneFlags::CLONE_VM | CloneFlags::CLONE_VFORK;
    // SAFETY: the caller has one thread, which `CLONE_VFORK` suspends until the child exits, and no signal handler can
    // run. So the child has the memory, the thread's locals and the allocator to itself, on a stack with a guard.
    let child = unsafe { clone(between, stack.bytes(), flags, Some(libc::SIGCHLD)) };
    mask.thread_set_mask()?;
    wait(child?).and(outcome)
}

struct Stack(NonNull<c_void>);

impl Stack {
    fn new() -> nix::Result<Stack> {
        let (access, kind) =
            (ProtFlags::PROT_READ | ProtFlags::PROT_WRITE, MapFlags::MAP_PRIVATE | MapFlags::MAP_STACK);
        // SAFETY: the kernel chooses a place where nothing is mapped.
        let stack = Stack(unsafe { mmap_anonymous(None, MAPPED_SIZE, access, kind) }?);
        // SAFETY: the range is the start of that mapping.
        unsafe { mprotect(stack.0, GUARD_SIZE, ProtFlags::PROT_NONE) }.map(|()| stack)
    }

    fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: this part of the mapping is writable, starts as zeros, and lasts as long as `self`.
        unsafe { std::slice::from_raw_parts_mut(self.0.as_ptr().cast::<u8>().add(GUARD_SIZE), STACK_SIZE) }
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        // SAFETY: the child has exited, and the detached process has a copy of its own.
        let _ = unsafe { munmap(self.0, MAPPED_SIZE.get()) };
    }
}
