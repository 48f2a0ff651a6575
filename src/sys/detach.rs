//! Starts a process that is nobody's child. That takes a child in between, which forks and exits.

use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, RawFd};

use nix::sys::signal::SigSet;
use nix::unistd::{Pid, chdir, setsid};

use super::process::{exit_now, fork, release_descriptors, spawn, wait};

/// Runs `work` in a process that the job cannot disturb and that does not hold the job up: it is nobody's child, has
/// its own session, blocks every signal, has `/dev/null` on 0 to 2, sits in `/`, and keeps only the descriptors in
/// `keep`. `work` must not use or drop any other descriptor that it captured. The caller's copy of `work` is dropped.
pub fn detach(keep: &[RawFd], work: impl FnOnce() -> u8) -> io::Result<Pid> {
    let (mut reader, writer) = io::pipe()?;
    let between = spawn(move || {
        let _ = (SigSet::all().thread_block(), setsid(), chdir("/"));
        release_descriptors(&[keep, &[writer.as_raw_fd()]].concat());
        match fork() {
            Ok(Some(pid)) => exit_now((&writer).write_all(&pid.as_raw().to_ne_bytes()).is_err().into()),
            Ok(None) => {
                drop(writer);
                work()
            }
            Err(error) => exit_now(error.raw_os_error().unwrap_or(libc::EAGAIN) as u8),
        }
    })?;
    match wait(between)? {
        0 => {
            let mut pid = [0; 4];
            reader.read_exact(&mut pid).map(|()| Pid::from_raw(i32::from_ne_bytes(pid)))
        }
        errno @ 1..128 => Err(io::Error::from_raw_os_error(errno.into())),
        _ => Err(io::ErrorKind::Interrupted.into()),
    }
}
