//! Tells the job why its image cannot be read. The server holds none of the job's descriptors, so it borrows the
//! standard error of the process that asked.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use nix::poll::{PollFd, PollFlags, poll};
use nix::unistd::Pid;

use crate::report::{self, Level, Message, message};
use crate::sys::process::{copy_descriptor, open_pidfd};

/// How long a full pipe may hold up the answer, in milliseconds.
const PATIENCE: u16 = 1000;

pub fn deliver(asker: u32, image: &Path, error: &io::Error) -> io::Result<()> {
    let text = explain(image, error);
    let mut stderr = borrow_stderr(asker)?;
    if poll(&mut [PollFd::new(stderr.as_fd(), PollFlags::POLLOUT)], PATIENCE)? == 0 {
        return Err(io::ErrorKind::TimedOut.into());
    }
    stderr.write_all(report::render(Level::Error, text).as_bytes())
}

fn explain(image: &Path, error: &io::Error) -> Message {
    let failure = message!("cannot read the image {}", image.display());
    match error.kind() {
        io::ErrorKind::StaleNetworkFileHandle => failure
            .because("it was replaced or deleted from another node, and NFS then takes it from running jobs")
            .hint("give a new version a new name: on NFS, even `mv` onto the old name ends the jobs that use it"),
        io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof => failure
            .because(error)
            .hint("copy or pull the image again, and give a new version a new name while jobs use the old one"),
        _ => failure.because(error).hint("check the file system that holds the image"),
    }
}

/// A true copy shares the job's offset in a log file and works for a socket. Old and hardened kernels give none.
fn borrow_stderr(thread: u32) -> io::Result<File> {
    let copy = || {
        let status = std::fs::read_to_string(format!("/proc/{thread}/status")).ok()?;
        let process = status.lines().find_map(|line| line.strip_prefix("Tgid:"))?.trim().parse().ok()?;
        copy_descriptor(open_pidfd(Pid::from_raw(process)).ok()?.as_fd(), libc::STDERR_FILENO).ok()
    };
    let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
    let reopen = || File::options().append(true).custom_flags(flags).open(format!("/proc/{thread}/fd/2"));
    copy().map_or_else(reopen, |copy| Ok(copy.into()))
}
