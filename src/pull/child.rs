//! Runs threaded work in a child, because a process with a second thread cannot enter a user namespace.

use std::io::{self, Read, Write};

use anyhow::{Context, Result, bail};
use nix::sys::signal::Signal;
use nix::unistd::{getegid, geteuid, getpid, getppid};

use crate::sys::process;

const DONE: u8 = 0;
const FAILED: u8 = 1;
const DENIED: u8 = 2;

/// Returns the bytes that `work` returns, or its error as text. An error of permission keeps its kind.
pub fn run(work: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
    let (mut reader, mut writer) = io::pipe()?;
    let parent = getpid();
    let child = process::spawn(move || {
        // A download must not outlive a launch that was killed.
        let _ = nix::sys::prctl::set_pdeathsig(Signal::SIGKILL);
        if getppid() != parent {
            return FAILED;
        }
        // `ulimit -f` then gives an error with a message.
        process::set_ignored(Signal::SIGXFSZ, true);
        let (status, bytes) = match work() {
            Ok(bytes) => (DONE, bytes),
            Err(error) => (if is_denied(&error) { DENIED } else { FAILED }, format!("{error:#}").into_bytes()),
        };
        writer.write_all(&bytes).map_or(u8::MAX, |()| status)
    })
    .context("cannot start a process to prepare the image")?;
    let mut bytes = Vec::new();
    reader.read_to_end(&mut bytes)?;
    match process::wait(child)? {
        DONE => Ok(bytes),
        FAILED => bail!("{}", String::from_utf8_lossy(&bytes)),
        DENIED => Err(io::Error::new(io::ErrorKind::PermissionDenied, String::from_utf8_lossy(&bytes)).into()),
        status => match Signal::try_from(i32::from(status) - 128) {
            Ok(Signal::SIGKILL) => {
                bail!("the process that prepared the image was killed\nhint: it may have run out of memory")
            }
            Ok(signal) => bail!("the process that prepared the image died of {signal}"),
            Err(_) => bail!("the process that prepared the image ended with status {status}"),
        },
    }
}

/// Lets this process pass the permissions of its user's own files, by entering a user namespace.
pub fn override_own_permissions() -> Result<()> {
    let (uid, gid) = (geteuid(), getegid());
    nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWUSER)?;
    std::fs::write("/proc/self/setgroups", "deny")?;
    std::fs::write("/proc/self/uid_map", format!("{uid} {uid} 1"))?;
    Ok(std::fs::write("/proc/self/gid_map", format!("{gid} {gid} 1"))?)
}

pub fn is_denied(error: &anyhow::Error) -> bool {
    let is_denial = |error: &io::Error| error.kind() == io::ErrorKind::PermissionDenied;
    error.chain().any(|cause| cause.downcast_ref().is_some_and(is_denial))
}
