//! Apptainer's lock on an ext3 file system: its bytes, shared for readers and exclusive for a writer.
//!
//! A clash fails at once, but a job that has ended holds its lock a moment longer, while its overlay is flushed. So a
//! writer of ours also locks two bytes far past the file's end: one as long as the lock itself, and one only while its
//! job runs. Locks are all that another node can see.

use std::fs::File;
use std::io::{PipeReader, PipeWriter};
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};

use crate::format::region::Region;
use crate::image::Volume;
use crate::report::{self, message};

/// A reader's image server ends within milliseconds of its job.
const READER_PATIENCE: Duration = Duration::from_secs(2);
const FLUSH_PATIENCE: Duration = Duration::from_secs(60);
const RETRY_INTERVAL: Duration = Duration::from_millis(10);
const MARKS_START: u64 = 1 << 62;

/// The right to write to an ext3 file system. Each part lasts while any process has its descriptor.
pub struct Lock {
    /// Open for writing, and locked. It goes to fuse2fs.
    pub(super) image: File,
    /// Holds the byte that says that the job runs.
    pub(super) running: File,
    /// The writing end goes to fuse2fs too, so the pipe ends when the file system has been closed.
    pub(super) lifeline: (PipeReader, PipeWriter),
}

/// Runs on the host. A reader's lock rides on the volume's own descriptor, so that the image server holds it.
pub fn lock_for_reading(volume: &Volume) -> Result<()> {
    volume.region().map_or(Ok(()), |region| acquire(volume, region, &region.file, libc::F_RDLCK))
}

impl Lock {
    pub(super) fn new(volume: &Volume, region: &Region) -> Result<Lock> {
        let (image, running) = (reopen(volume, region)?, reopen(volume, region)?);
        acquire(volume, region, &image, libc::F_WRLCK)?;
        // Without the marks, the next job merely does not wait.
        let _ = set(&running, libc::F_WRLCK, running_mark(region));
        let _ = set(&image, libc::F_WRLCK, holder_mark(region));
        Ok(Lock { image, running, lifeline: std::io::pipe()? })
    }
}

fn reopen(volume: &Volume, region: &Region) -> Result<File> {
    let path = volume.path.display();
    let file = File::options().read(true).write(true).open(&volume.path);
    let file =
        file.map_err(|error| message!("cannot write to {path}").because(error).hint("use it read-only, or copy it"))?;
    ensure!(file.metadata()?.ino() == region.file.metadata()?.ino(), "{path} was replaced during the launch");
    Ok(file)
}

fn acquire(volume: &Volume, region: &Region, file: &File, kind: i32) -> Result<()> {
    let path = volume.path.display();
    let bytes = (region.start, region.length);
    let (started, mut has_told, mut was_unexplained) = (Instant::now(), false, false);
    loop {
        match set(file, kind, bytes) {
            Ok(()) => return Ok(()),
            Err(Errno::EAGAIN | Errno::EACCES) => {}
            // Lustre is often mounted without locks.
            Err(Errno::ENOSYS | Errno::ENOLCK | Errno::EOPNOTSUPP) => {
                if kind == libc::F_WRLCK {
                    report::warning(format_args!("{path} cannot be locked here, so see that no other job uses it"));
                }
                return Ok(());
            }
            Err(errno) => return Err(errno).with_context(|| format!("cannot lock {path}")),
        }
        let is_held = |mark| holder(file, mark) != libc::F_UNLCK;
        let waited = started.elapsed();
        if holder(file, bytes) == libc::F_RDLCK {
            ensure!(
                waited < READER_PATIENCE,
                message!("cannot write to {path}: it is in use by a job that reads it")
                    .hint("add :ro, or wait for that job to end")
            );
        } else if is_held(holder_mark(region)) && !is_held(running_mark(region)) {
            ensure!(
                waited < FLUSH_PATIENCE,
                message!("{path} is still in use by a job that has ended")
                    .hint("end what that job left in the background")
            );
            if waited > READER_PATIENCE && !std::mem::replace(&mut has_told, true) {
                report::note(format_args!("waiting for the last job to let go of {path}"));
            }
        } else if std::mem::replace(&mut was_unexplained, true) {
            // The first time, the holder may have let go between two of the questions above.
            bail!(
                message!("{path} is in use by a job that writes to it")
                    .hint("wait for that job to end; jobs can share an image only if all add :ro")
            );
        }
        std::thread::sleep(RETRY_INTERVAL);
    }
}

/// A start and a length.
type Bytes = (u64, u64);

fn holder_mark(region: &Region) -> Bytes {
    (MARKS_START + region.start, 1)
}

fn running_mark(region: &Region) -> Bytes {
    (MARKS_START + region.start + 1, 1)
}

fn request(kind: i32, (start, length): Bytes) -> libc::flock {
    libc::flock { l_type: kind as _, l_whence: libc::SEEK_SET as _, l_start: start as _, l_len: length as _, l_pid: 0 }
}

fn set(file: &File, kind: i32, bytes: Bytes) -> nix::Result<()> {
    fcntl(file, FcntlArg::F_OFD_SETLK(&request(kind, bytes))).map(drop)
}

/// The kind of lock that somebody else has on these bytes.
fn holder(file: &File, bytes: Bytes) -> i32 {
    let mut question = request(libc::F_WRLCK, bytes);
    fcntl(file, FcntlArg::F_OFD_GETLK(&mut question)).map_or(libc::F_UNLCK, |_| question.l_type.into())
}
