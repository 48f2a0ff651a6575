//! Holds a launch open until what it wrote is stored, and says if it is not.
//!
//! A layer's writers learn that a job has ended only after the job's parent does. Slurm kills what is left of a step at
//! that moment, and a script may go on to copy the layer. So such a job has a parent of ours, which ends after them.

use std::fs::{self, File};
use std::io::{self, PipeReader, PipeWriter, Read};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sched::{CloneFlags, setns, unshare};
use nix::unistd::syncfs;

use super::{HOST, Lock};
use crate::format::ext::{Mounting, Superblock};
use crate::image::Volume;
use crate::report::{Message, message};
use crate::sys::process;

/// What the job left in the background keeps its layers, and must not hold up the caller.
const BACKGROUND_PATIENCE: Duration = Duration::from_millis(300);
const FLUSH_PATIENCE: Duration = Duration::from_secs(300);
const POLL_MILLISECONDS: u8 = 20;
const MAKE_ROOM: &str = "see that its disk and your quota have room, and check the files that the job wrote";

/// The overlay and the ext3 images that a launch writes to.
#[derive(Default)]
pub struct Writers {
    /// The overlay comes first.
    layers: Vec<Written>,
    /// A mount namespace that holds none of them.
    outside: Option<File>,
    held: Option<PipeWriter>,
}

struct Written {
    volume: Volume,
    /// Says to other launches that the job runs.
    running: Option<File>,
    release: PipeReader,
    /// Its root, if FUSE serves it.
    mount: Option<File>,
    /// What fuse2fs noted in it, if it is ext3.
    mounting: Option<Mounting>,
    /// Where the server says whether it stored everything.
    server: Option<UnixStream>,
}

impl Writers {
    /// Returns the layer's index.
    pub fn add(&mut self, volume: &Volume, lock: &Lock) -> Result<usize> {
        let (running, release) = (Some(lock.running.try_clone()?), lock.release.try_clone()?);
        self.layers.push(Written {
            volume: volume.clone(),
            running,
            release,
            mount: None,
            mounting: None,
            server: None,
        });
        Ok(self.layers.len() - 1)
    }

    pub(super) fn listen_to(&mut self, server: UnixStream) {
        self.layers[0].server = Some(server);
    }

    /// Where the kernel writes a layer, no process of ours knows when that ends. So the job inherits the lock.
    pub(super) fn hold_for_the_job(&mut self, lifeline: PipeWriter) -> Result<()> {
        let inherited = lifeline.try_clone()?;
        fcntl(&inherited, FcntlArg::F_SETFD(FdFlag::empty()))?;
        std::mem::forget(inherited);
        self.held = Some(lifeline);
        Ok(())
    }

    pub fn note_mount(&mut self, index: usize, at: &Path) -> Result<()> {
        let layer = &mut self.layers[index];
        layer.mount = Some(File::open(at).context("cannot open a writable layer")?);
        layer.mounting = layer.volume.region().map(Superblock::read).transpose()?.map(|it| it.mounting());
        Ok(())
    }

    /// If it is not, the job needs a parent that calls [`Writers::finish`].
    pub fn is_empty(&self) -> bool {
        self.layers.is_empty()
    }

    /// Call it in the staging area, before anything writable is mounted.
    pub fn prepare(&mut self) -> Result<()> {
        if !self.is_empty() {
            self.outside = Some(File::open(format!("{HOST}/proc/self/ns/mnt")).context("cannot read /proc")?);
            unshare(CloneFlags::CLONE_NEWNS).context("cannot create a mount namespace")?;
        }
        Ok(())
    }

    /// Call it last before the parent forks, so that it will know whether the job left processes behind.
    pub fn adopt_orphans(&self) {
        if !self.is_empty() {
            let _ = nix::sys::prctl::set_child_subreaper(true);
        }
    }

    /// The job's parent must keep these open.
    pub fn descriptors(&self) -> Vec<RawFd> {
        let mut kept: Vec<RawFd> = self.outside.iter().map(File::as_raw_fd).collect();
        kept.extend(self.held.iter().map(PipeWriter::as_raw_fd));
        for Written { volume, running, release, mount, server, .. } in &self.layers {
            let image = volume.region().map(|region| &*region.file);
            kept.extend(running.iter().chain(mount).chain(image).map(File::as_raw_fd));
            kept.extend(server.iter().map(UnixStream::as_raw_fd).chain([release.as_raw_fd()]));
        }
        kept
    }

    /// For the parent, once the job has ended. It must still have its capabilities. Returns what was lost.
    pub fn finish(mut self) -> Vec<Message> {
        self.held = None;
        let overwritten: Vec<_> =
            self.layers.extract_if(.., |layer| layer.is_written_over()).map(Written::loss).collect();
        // The parent is itself in the container's namespace, and would keep the layers mounted.
        let has_left = self.outside.is_some_and(|outside| setns(outside, CloneFlags::CLONE_NEWNS).is_ok());
        let mut synced = Vec::new();
        for layer in &mut self.layers {
            layer.running = None;
            synced.push(layer.mount.take().map_or(Ok(()), |mount| layer.sync(&mount)));
        }
        let started = Instant::now();
        let losses = self.layers.into_iter().zip(synced).filter_map(|(mut layer, synced)| {
            let synced = synced.map_err(|error| Message::from(error).hint(MAKE_ROOM));
            let cause = layer.await_release(started, has_left).and(synced).err()?;
            Some(message!("not all that the job wrote is in {}", layer.volume.path.display()).because(cause))
        });
        overwritten.into_iter().chain(losses).collect()
    }
}

fn has_children() -> bool {
    std::iter::repeat_with(process::reap).find(|reaped| !matches!(reaped, Ok(Some(_)))) != Some(Err(Errno::ECHILD))
}

impl Written {
    fn is_written_over(&self) -> bool {
        let Some((mounting, region)) = self.mounting.zip(self.volume.region()) else { return false };
        // This makes NFS drop its copy, if another node has written.
        let _ = crate::sys::status::current(&region.file);
        mounting.is_written_over(region)
    }

    fn loss(self) -> Message {
        message!("{} was overwritten while in use", self.volume.path.display())
            .hint("run the job again, and check the image with e2fsck: the job may have read or written wrong bytes")
            .hint("give a new version a new name while jobs use the old one")
    }

    /// Stores all that has been written. Processes in the background may keep the layer open, and if none does, the
    /// kernel drops the pages of mapped files that are still on their way when the mount goes.
    fn sync(&self, mount: &File) -> io::Result<()> {
        syncfs(mount)?;
        if self.server.is_some() {
            return mount.sync_all();
        }
        // fuse2fs syncs only through a file that is open for writing, and then it syncs everything.
        let root = PathBuf::from(format!("{HOST}/proc/self/fd/{}", mount.as_raw_fd()));
        match any_writable_file(&root) {
            Some(file) => file.sync_all(),
            None if has_children() => tempfile::tempfile_in(&root)?.sync_all(),
            None => Ok(()),
        }
    }

    fn await_release(&mut self, started: Instant, has_left: bool) -> Result<(), Message> {
        let is_released = loop {
            let ready = PollFd::new(self.release.as_fd(), PollFlags::POLLIN);
            if poll(&mut [ready], PollTimeout::from(POLL_MILLISECONDS)) == Ok(1) {
                if self.release.read(&mut [0]).is_ok_and(|count| count > 0) {
                    let cause = message!("another launch took it over while this job was stopped");
                    return Err(cause.hint("check its content; an image may need e2fsck"));
                }
                break true;
            }
            if started.elapsed() > if has_left && !has_children() { FLUSH_PATIENCE } else { BACKGROUND_PATIENCE } {
                break false;
            }
        };
        match self.servers_report() {
            Some(Err(loss)) => return Err(loss.hint(MAKE_ROOM)),
            None if is_released && self.server.is_some() => return Err("the image server died".into()),
            _ => {}
        }
        let Some(region) = self.volume.region().filter(|_| is_released) else { return Ok(()) };
        // NFS tells of a full disk only now.
        region.file.sync_all().map_err(|error| Message::from(error).hint(MAKE_ROOM))?;
        let superblock = Superblock::read(region)?;
        if superblock.has_errors() {
            Err(message!("fuse2fs met damage in it").hint("keep a copy, and run e2fsck -f on it"))
        } else if superblock.is_clean() {
            Ok(())
        } else {
            Err(message!("fuse2fs could not close it: it was killed, or the image's disk is full").hint(MAKE_ROOM))
        }
    }

    fn servers_report(&self) -> Option<Result<(), Message>> {
        let (mut server, mut report) = (self.server.as_ref()?, Vec::new());
        // What there is has been read when this fails.
        let _ = server.set_nonblocking(true).and_then(|()| server.read_to_end(&mut report));
        serde_json::from_slice(&report).ok()
    }
}

fn any_writable_file(root: &Path) -> Option<File> {
    let mut pending = vec![root.to_owned()];
    while let Some(directory) = pending.pop() {
        for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
            let Ok(kind) = entry.file_type() else { continue };
            if kind.is_dir() {
                pending.push(entry.path());
            } else if kind.is_file()
                && let Ok(file) = File::options().write(true).open(entry.path())
            {
                return Some(file);
            }
        }
    }
    None
}
