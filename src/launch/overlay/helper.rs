//! Runs one of the host's FUSE programs, so that it ends by itself when the container does.
//!
//! The program needs the host's root for its libraries, and with libfuse 2 it insists on mounting by itself. But it ends
//! only when its mount is gone from every namespace, its own included. So it gets a namespace of its own and mounts in a
//! directory that is shared with the launcher. The launcher binds that mount into place, and a keeper then takes the
//! original away, even if the launcher was killed meanwhile. The program inherits the keeper's blocked signals.

use std::fs::{self, File};
use std::io::Read;
use std::net::Shutdown;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use caps::CapSet;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, unshare};
use nix::sys::stat::stat;
use nix::unistd::{Pid, chdir, chroot};

use super::{HOST, NONE, mount_memory, scratch_space, statx};
use crate::report::{Message, message};
use crate::sys::detach::detach;

/// In the program's namespace, a tmpfs covers the first of these that the host has. The program needs none of them.
const FOOTHOLDS: [&str; 3] = ["/sys", "/dev/shm", "/tmp"];

const POLL_INTERVAL: Duration = Duration::from_millis(1);

pub struct Program {
    name: &'static str,
    remedy: &'static str,
}

pub const FUSE2FS: Program = Program {
    name: "fuse2fs",
    remedy: "add :ro if the job only reads it; or put fuse2fs on PATH (the package fuse2fs or e2fsprogs)",
};
pub const FUSE_OVERLAYFS: Program =
    Program { name: "fuse-overlayfs", remedy: "put fuse-overlayfs on PATH (the package of that name)" };

impl Program {
    /// Needs the host's root.
    pub fn find(&self) -> Result<PathBuf> {
        let Program { name, remedy } = self;
        crate::host::find_system_program(name)
            .ok_or_else(|| message!("that needs {name}, which is not on PATH").hint(remedy).into())
    }
}

pub struct Helper<'a> {
    pub program: &'a Program,
    /// Gets the names under which the program sees `directories`. The mount point is appended.
    pub arguments: &'a dyn Fn(&[String]) -> Vec<String>,
    pub directories: &'a [PathBuf],
    pub input: Option<BorrowedFd<'a>>,
    /// Stays open until the program ends.
    pub lifeline: Option<BorrowedFd<'a>>,
}

impl Helper<'_> {
    pub fn mount(&self, at: &Path) -> Result<()> {
        let exchange = scratch_space()?;
        fs::create_dir(exchange.join("mount"))?;
        mount(NONE, &exchange, NONE, MsFlags::MS_SHARED, NONE).context("cannot share a tmpfs")?;

        let (ours, theirs) = UnixStream::pair()?;
        let mut keep = vec![theirs.as_raw_fd()];
        keep.extend([self.input, self.lifeline].iter().flatten().map(AsRawFd::as_raw_fd));
        let shared = exchange.clone();
        detach(&keep, move || self.keep(&shared, theirs))
            .with_context(|| format!("cannot start {}", self.program.name))?;

        let outcome = serde_json::from_reader::<_, Result<(), Message>>(&ours);
        outcome.map_err(|_| message!("{} was killed as it started", self.program.name))??;
        mount(Some(&exchange.join("mount")), at, NONE, MsFlags::MS_BIND, NONE)
            .and_then(|()| mount(NONE, at, NONE, MsFlags::MS_PRIVATE, NONE))
            .and_then(|()| umount2(&exchange, MntFlags::MNT_DETACH))
            .with_context(|| format!("cannot take over the mount of {}", self.program.name))
    }

    /// The keeper's whole life.
    fn keep(&self, exchange: &Path, mut launcher: UnixStream) -> u8 {
        let started = self.enter_host(exchange).and_then(|(exchange, names)| self.start(&exchange, &names));
        let _ = serde_json::to_writer(&launcher, &started.as_ref().map(drop).map_err(Message::from));
        let _ = launcher.shutdown(Shutdown::Write);
        // The end of the stream means that the launcher has bound the mount, or has died.
        let _ = launcher.read(&mut [0]);
        started.is_ok_and(|mount_point| umount2(&mount_point, MntFlags::MNT_DETACH).is_err()).into()
    }

    /// Makes the host's tree the root. Returns the new names of the exchange and of the directories.
    fn enter_host(&self, exchange: &Path) -> Result<(PathBuf, Vec<String>)> {
        unshare(CloneFlags::CLONE_NEWNS).context("cannot create a mount namespace")?;
        let exchange = File::open(exchange)?;
        let sources = self.directories.iter().map(File::open).collect::<Result<Vec<_>, _>>();
        let sources = sources.context("cannot open a layer")?;
        chroot(HOST).and_then(|()| chdir("/")).context("cannot enter the host's root")?;
        let foothold = FOOTHOLDS.into_iter().find(|path| mount_memory(path.as_ref()).is_ok());
        let foothold = foothold.context("cannot mount a tmpfs")?;
        let bind = |source: &File, name: String| {
            let (source, target) = (format!("/proc/self/fd/{}", source.as_raw_fd()), format!("{foothold}/{name}"));
            fs::create_dir(&target)?;
            mount(Some(&*source), &*target, NONE, MsFlags::MS_BIND | MsFlags::MS_REC, NONE)?;
            anyhow::Ok(target)
        };
        let names = sources.iter().enumerate().map(|(index, source)| bind(source, index.to_string()));
        Ok((bind(&exchange, "exchange".into())?.into(), names.collect::<Result<_>>().context("cannot bind a layer")?))
    }

    /// Returns the mount point, once the program serves it.
    fn start(&self, exchange: &Path, names: &[String]) -> Result<PathBuf> {
        let (mount_point, log_path) = (exchange.join("mount"), exchange.join("log"));
        let log = File::create(&log_path)?;
        let mut command = Command::new(self.program.find()?);
        command.args((self.arguments)(names)).arg(&mount_point).stdout(log.try_clone()?).stderr(log);
        if let Some(input) = self.input {
            command.stdin(input.try_clone_to_owned()?);
        }
        if let Some(lifeline) = self.lifeline {
            fcntl(lifeline, FcntlArg::F_SETFD(FdFlag::empty()))?;
        }
        // An exec would drop the capabilities that mounting takes. They reach no further than the user namespace.
        let permitted = caps::read(None, CapSet::Permitted)?;
        let _ = caps::set(None, CapSet::Inheritable, &permitted).and(caps::set(None, CapSet::Ambient, &permitted));

        let name = self.program.name;
        let mut child = command.spawn().with_context(|| format!("cannot start {name}"))?;
        if !has_mounted(&mut child, &mount_point, exchange.metadata()?.dev())? {
            let _ = umount2(&mount_point, MntFlags::MNT_DETACH);
            bail!("{name} failed: {}", String::from_utf8_lossy(&fs::read(log_path)?).trim());
        }
        // Kernels that cannot lend a descriptor do not send the request either.
        let _ = statx::decline(Pid::from_raw(child.id() as i32), &mount_point);
        Ok(mount_point)
    }
}

fn has_mounted(child: &mut Child, mount_point: &Path, device_beneath: u64) -> Result<bool> {
    while child.try_wait()?.is_none() {
        // Not `metadata`: see `statx`.
        match stat(mount_point) {
            Ok(status) if status.st_dev == device_beneath => std::thread::sleep(POLL_INTERVAL),
            status => return Ok(status.is_ok()),
        }
    }
    Ok(false)
}
