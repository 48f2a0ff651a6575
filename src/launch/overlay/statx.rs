//! Tells the kernel that fuse2fs has no `statx`.
//!
//! libfuse 3.18, where it was built against an old C library as on conda-forge, drops that request without an answer.
//! Whoever asks for a file's birth time, as `stat` and every Rust program do, then waits for ever. fuse2fs does not
//! need the request, and the kernel stops sending it after one `ENOSYS`.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::path::Path;

use anyhow::{Context, Result};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::Pid;

use crate::format::fields::Fields;
use crate::sys::process;

const FUSE_STATX: u32 = 52;
/// The kernel wants room for the largest write that the program accepts.
const REQUEST_SPACE: usize = 4 << 20;
const REPLY_SIZE: u32 = 16;

/// Pauses `program`, a child whose mount nobody else uses yet, and answers one request in its place.
pub fn decline(program: Pid, mount_point: &Path) -> Result<()> {
    let is_device = |entry: &fs::DirEntry| entry.path().read_link().is_ok_and(|target| target.ends_with("dev/fuse"));
    let entry = fs::read_dir(format!("/proc/{program}/fd"))?.flatten().find(is_device).context("it has no device")?;
    let number = entry.file_name().to_string_lossy().parse()?;
    let device = File::from(process::copy_descriptor(process::open_pidfd(program)?.as_fd(), number)?);

    kill(program, Signal::SIGSTOP)?;
    let _ = waitid(Id::Pid(program), WaitPidFlag::WSTOPPED | WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT);
    std::thread::scope(|scope| {
        let answered = std::thread::Builder::new().spawn_scoped(scope, || mount_point.metadata()).and_then(|asker| {
            // A kernel from before 6.6 asks something else, or nothing.
            while !asker.is_finished() {
                if poll(&mut [PollFd::new(device.as_fd(), PollFlags::POLLIN)], PollTimeout::from(1u8))? > 0 {
                    refuse_request(&device)?;
                }
            }
            Ok(())
        });
        kill(program, Signal::SIGCONT)?;
        Ok(answered?)
    })
}

fn refuse_request(mut device: &File) -> std::io::Result<()> {
    let mut request = vec![0; REQUEST_SPACE];
    let length = device.read(&mut request)?;
    let request = &request[..length];
    let errno = if u32::from_ne_bytes(request.array_at(4)) == FUSE_STATX { libc::ENOSYS } else { libc::EAGAIN };
    device.write_all(&[&REPLY_SIZE.to_ne_bytes()[..], &(-errno).to_ne_bytes(), &request.array_at::<8>(8)].concat())
}
