//! The size and times of an open file. Only `statx` can make NFS ask its server for them.

use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;

use nix::errno::Errno;

/// Seconds and nanoseconds.
type Time = (i64, u32);

#[derive(Clone, Copy, Debug)]
pub struct Status {
    pub size: u64,
    pub accessed: Time,
    pub modified: Time,
    pub changed: Time,
}

/// As `stat` gives it. Asking for less would get an estimate from Lustre.
pub fn known(file: &File) -> io::Result<Status> {
    ask(file, libc::AT_STATX_SYNC_AS_STAT)
}

/// With what other nodes have done. NFS would otherwise trust its own copy for up to a minute.
pub fn current(file: &File) -> io::Result<Status> {
    ask(file, libc::AT_STATX_FORCE_SYNC)
}

fn ask(file: &File, flags: libc::c_int) -> io::Result<Status> {
    let wanted = libc::STATX_SIZE | libc::STATX_ATIME | libc::STATX_MTIME | libc::STATX_CTIME;
    let mut status = MaybeUninit::<libc::statx>::zeroed();
    // SAFETY: the path is a C string, and `status` has room for the answer. All zeros are a valid value of it too.
    let status = unsafe {
        let flags = flags | libc::AT_EMPTY_PATH;
        Errno::result(libc::statx(file.as_raw_fd(), c"".as_ptr(), flags, wanted, status.as_mut_ptr()))?;
        status.assume_init()
    };
    let time = |time: libc::statx_timestamp| (time.tv_sec, time.tv_nsec);
    let [accessed, modified, changed] = [status.stx_atime, status.stx_mtime, status.stx_ctime].map(time);
    Ok(Status { size: status.stx_size, accessed, modified, changed })
}
