//! Makes the plan's mounts in the container's root.

use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;
use nix::mount::MsFlags;
use nix::sys::signal::Signal;
use nix::sys::statvfs::{FsFlags, statvfs};

use super::staging::{self, OWN, ROOT, SHARED_MEMORY};
use super::targets::{self, Finder, Target};
use super::volumes::Volumes;
use crate::plan::layers::Writes;
use crate::plan::mount::{Access, KernelFileSystem, Mount, Source};
use crate::plan::{MARKER, Plan};
use crate::report::{self, message};
use crate::sys;

pub fn apply(plan: &Plan, volumes: &Volumes) -> Result<()> {
    // Under `ulimit -f`, a generated file that is too large must be an error and not a death.
    let was_ignored = sys::process::set_ignored(Signal::SIGXFSZ, true);
    let mut finder = Finder::default();
    if let Some(home) = &plan.new_home {
        let made = finder.find(home, true).map_err(Into::into).and_then(|target| mount_point(&target, true));
        if let Err(error) = made {
            report::warning(message!("cannot make the home {} in the writable layer", home.display()).because(error));
        }
    }
    for (index, mount) in plan.mounts.iter().enumerate() {
        // Such a file is written in place, so that `ldconfig` and `useradd` can replace it.
        let is_on_root = || !plan.mounts[..index].iter().any(|earlier| mount.target.starts_with(&earlier.target));
        let is_root_throwaway = matches!(plan.layers.writes, Writes::Memory) && is_on_root();
        let result = make(mount, &mut finder, volumes, is_root_throwaway)
            .with_context(|| format!("cannot mount {} ({})", mount.target.display(), mount.reason));
        match result {
            Err(error) if mount.is_optional => report::warning(error),
            other => other?,
        }
    }
    if let Some(marker) = finder.find(MARKER.as_ref(), true).ok().filter(|marker| !marker.exists()) {
        let _ = mount_point(&marker, true);
    }
    sys::process::set_ignored(Signal::SIGXFSZ, was_ignored);
    // Covers stand in for directories of the image, and must be as read-only as those.
    staging::freeze(OWN.as_ref()).context("cannot make the generated files read-only")
}

fn make(mount: &Mount, finder: &mut Finder, volumes: &Volumes, is_root_throwaway: bool) -> Result<()> {
    let follows_last_link = !mount.covers_link && !matches!(mount.source, Source::Symlink { .. });
    let target = finder.find(&mount.target, follows_last_link)?;
    ensure!(target.path() != Path::new(ROOT), message!("it leads to the image's root").hint("choose another target"));
    match &mount.source {
        Source::Host { path, access } => bind(&staging::on_host(path), &target, *access),
        Source::Data { index, directory, access } => {
            bind(&volumes.data_directory(*index).join(directory.strip_prefix("/")?), &target, *access)
        }
        Source::Memory { mode } => Ok(staging::mount_memory(&mount_point(&target, true)?, *mode)?),
        Source::Throwaway => {
            let (directory, copy) = (mount_point(&target, true)?, targets::new_own_path());
            fs::create_dir(&copy)?;
            staging::mount_memory(&copy, 0o700)?;
            targets::cover(&directory, &copy)
        }
        Source::Content { bytes, mode } => {
            let write =
                |path: &Path| OpenOptions::new().write(true).create_new(true).mode(*mode).open(path)?.write_all(bytes);
            if is_root_throwaway && replace(&target, write).is_ok() {
                return Ok(());
            }
            let file = targets::new_own_path();
            write(&file)?;
            bind(&file, &target, Access::ReadWrite)
        }
        Source::Symlink { .. } if target.exists() => Ok(()),
        Source::Symlink { to } => target.create(|path| symlink(to, path)).map(drop),
        Source::Kernel(kind) => mount_kernel(*kind, &target),
    }
}

fn replace(target: &Target, write: impl Fn(&Path) -> io::Result<()>) -> Result<()> {
    if !target.exists() {
        return target.create(write).map(drop);
    }
    fs::remove_file(&target.existing)?;
    Ok(write(&target.existing)?)
}

fn bind(source: &Path, target: &Target, access: Access) -> Result<()> {
    let metadata = fs::metadata(source).context("cannot reach its source")?;
    let there = target.exists().then(|| fs::symlink_metadata(&target.existing)).transpose()?;
    if there.as_ref().is_some_and(|there| (there.dev(), there.ino()) == (metadata.dev(), metadata.ino())) {
        let is_read_only = statvfs(&target.existing)?.flags().contains(FsFlags::ST_RDONLY);
        if access == Access::ReadWrite && !is_read_only {
            return Ok(());
        }
    }
    let point = mount_point(target, metadata.is_dir())?;
    if there.is_some_and(|there| there.is_symlink()) {
        // `mount` follows links, but not beyond what a descriptor's name in /proc stands for.
        let link = OpenOptions::new().read(true).custom_flags(libc::O_PATH | libc::O_NOFOLLOW).open(&point)?;
        staging::bind(source, &staging::on_host(format!("/proc/self/fd/{}", link.as_raw_fd()).as_ref()))?;
    } else {
        staging::bind(source, &point)?;
    }
    if access == Access::ReadOnly { staging::make_read_only(&point) } else { Ok(()) }
}

fn mount_point(target: &Target, is_directory: bool) -> Result<PathBuf> {
    if !target.exists() {
        let make = |path: &Path| if is_directory { fs::create_dir(path) } else { targets::make_file(path) };
        return target.create(make).context("cannot create the target");
    }
    let kind = |is_directory| if is_directory { "a directory" } else { "a file" };
    ensure!(
        fs::symlink_metadata(&target.existing)?.is_dir() == is_directory,
        message!("the source is {}, but the target is {}", kind(is_directory), kind(!is_directory))
            .hint("choose a target of the same kind, or a new path")
    );
    Ok(target.existing.clone())
}

fn mount_kernel(kind: KernelFileSystem, target: &Target) -> Result<()> {
    let point = &mount_point(target, true)?;
    let inert = MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
    match kind {
        KernelFileSystem::Proc => match staging::mount_kernel("proc", point, inert, "") {
            // The kernel's rule on a node that is itself a container. Nextflow passes --pid to every task.
            Err(Errno::EPERM) => {
                report::warning(
                    "/proc still shows the node's processes: parts of it are covered, so no new one is allowed",
                );
                Ok(staging::bind(&staging::on_host("/proc".as_ref()), point)?)
            }
            other => Ok(other?),
        },
        KernelFileSystem::Terminals => {
            Ok(staging::mount_kernel("devpts", point, MsFlags::MS_NOEXEC, "newinstance,ptmxmode=0666,mode=0620")?)
        }
        KernelFileSystem::MessageQueues => Ok(staging::mount_kernel("mqueue", point, inert, "")?),
        KernelFileSystem::SharedMemory => Ok(staging::bind(SHARED_MEMORY.as_ref(), point)?),
    }
}
