//! Tells the job why its image cannot be read. The server holds none of the job's descriptors, so it borrows the
//! standard error of the process that asked.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use nix::poll::{PollFd, PollFlags, poll};
use nix::unistd::Pid;

use crate::report::{self, Level, message};
use crate::sys::process::{copy_descriptor, open_pidfd};

/// How long a full pipe may hold up the answer, in milliseconds.
const PATIENCE: u16 = 1000;

pub fn deliver(asker: u32, image: &Path, error: &io::Error) -> io::Result<()> {
    let hint = match error.kind() {
        io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof | io::ErrorKind::StaleNetworkFileHandle => {
            "copy or pull the image again, and never write over an image that a job is using"
        }
        _ => "check the file system that holds the image",
    };
    let text = message!("cannot read the image {}", image.display()).because(error).hint(hint);
    let mut stderr = borrow_stderr(asker)?;
    if poll(&mut [PollFd::new(stderr.as_fd(), PollFlags::POLLOUT)], PATIENCE)? == 0 {
        return Err(io::ErrorKind::TimedOut.into());
    }
    stderr.write_all(report::render(Level::Error, text).as_bytes())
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
