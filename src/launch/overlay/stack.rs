//! Mounts layers as one tree: with the kernel's overlayfs where it agrees, and otherwise with fuse-overlayfs.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;
use nix::mount::{MsFlags, mount};
use nix::sys::statfs::statfs;

use super::helper::{FUSE_OVERLAYFS, Helper};
use super::{HOST, NONE, Upper, mount_writable_ext, scratch_space};
use crate::image::layer::WHITEOUT_PREFIX;
use crate::report::{self, message};

/// File systems that the kernel takes no upper layer on, by their magic numbers.
const SHARED_FILE_SYSTEMS: [(u32, &str); 7] = [
    (0x6969, "NFS"),
    (0x0bd0_0bd0, "Lustre"),
    (0x4750_4653, "GPFS"),
    (0x1983_0326, "BeeGFS"),
    (0xaad7_aaea, "PanFS"),
    (0x00c3_6400, "CephFS"),
    (0x6573_5546, "FUSE"),
];

struct Stack<'a> {
    /// Lowest first.
    lowers: &'a [PathBuf],
    /// Holds `upper/` and `work/`.
    writable: Option<PathBuf>,
    at: &'a Path,
}

/// Mounts `lowers` (lowest first) and `upper` as one tree on `at`.
pub fn mount_stack(lowers: &[PathBuf], upper: Upper, at: &Path) -> Result<()> {
    let stack = |writable| Stack { lowers, writable, at };
    match upper {
        Upper::None => stack(None).mount(),
        Upper::Memory => stack(Some(lay_out(scratch_space()?)?)).mount(),
        Upper::Directory(directory) => {
            let context = format!("cannot use {} as a writable overlay", as_on_host(&directory).display());
            stack(Some(lay_out(directory).context(context)?)).mount()
        }
        Upper::Ext(volume, lock) => {
            let directory = scratch_space()?;
            mount_writable_ext(&volume, lock, &directory)?;
            // The kernel takes no FUSE file system as an upper layer.
            let mounted = lay_out(directory).and_then(|directory| stack(Some(directory)).mount_with_fuse());
            mounted.with_context(|| format!("cannot write to the overlay {}", volume.path.display()))
        }
    }
}

fn lay_out(directory: PathBuf) -> Result<PathBuf> {
    for name in ["upper", "work"] {
        let path = directory.join(name);
        match fs::create_dir(&path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => ensure!(
                path.symlink_metadata()?.is_dir(),
                message!("its `{name}` is not a directory").hint("remove that, or make a new overlay")
            ),
            outcome => outcome.with_context(|| format!("cannot create its `{name}` directory"))?,
        }
    }
    Ok(directory)
}

impl Stack<'_> {
    fn mount(&self) -> Result<()> {
        let read_only = self.lowers.iter().filter(|lower| lower.ends_with("upper")).filter_map(|upper| upper.parent());
        let foreign: Vec<_> = read_only.chain(self.writable.as_deref()).filter(|it| was_written_by_fuse(it)).collect();
        if !foreign.is_empty() {
            let Err(error) = self.mount_with_fuse() else { return Ok(()) };
            for directory in foreign.into_iter().filter(|directory| has_deletion_entries(directory.join("upper"))) {
                let path = as_on_host(directory);
                report::warning(
                    message!("files deleted in {} will show again; to hide them", path.display()).because(&error),
                );
            }
        }
        let Err(errno) = self.mount_with_kernel(&scratch_space()?) else { return Ok(()) };
        let refusal = match self.writable.as_deref().and_then(|path| Some((path, shared_file_system(path)?))) {
            Some((path, name)) => {
                format!("the kernel takes no overlay on {name}, where {} is", as_on_host(path).display())
            }
            None => format!("this node's kernel refuses the overlay ({})", errno.desc()),
        };
        report::debug(format_args!("{refusal}, so fuse-overlayfs is used"));
        self.mount_with_fuse().map_err(|error| message!("{refusal}; without it").because(error).into())
    }

    fn mount_with_kernel(&self, links: &Path) -> nix::Result<()> {
        // The options are one page of text, in which commas and colons are special. So layers go by short links.
        let mut names = Vec::new();
        for (index, directory) in self.directories().iter().enumerate() {
            let link = links.join(index.to_string());
            symlink(directory, &link).map_err(|error| Errno::try_from(error).unwrap_or(Errno::EIO))?;
            names.push(link.display().to_string());
        }
        let options = self.options(&names) + ",userxattr";
        let flags = if self.writable.is_some() { MsFlags::empty() } else { MsFlags::MS_RDONLY };
        mount(
            Some("overlay"),
            self.at,
            Some("overlay"),
            flags | MsFlags::MS_NOSUID | MsFlags::MS_NODEV,
            Some(&*options),
        )
    }

    fn mount_with_fuse(&self) -> Result<()> {
        let helper = Helper {
            program: &FUSE_OVERLAYFS,
            // Most of the file systems that bring us here have no access control lists.
            arguments: &|names| vec!["-f".into(), "-o".into(), self.options(names) + ",noacl"],
            directories: &self.directories(),
            input: None,
            lifeline: None,
        };
        helper.mount(self.at)?;
        if self.writable.is_none() {
            let flags = MsFlags::MS_REMOUNT | MsFlags::MS_RDONLY | MsFlags::MS_NOSUID | MsFlags::MS_NODEV;
            mount(NONE, self.at, NONE, flags | MsFlags::MS_BIND, NONE).context("cannot make the root read-only")?;
        }
        Ok(())
    }

    /// The lower layers, highest first, and then the writable directory.
    fn directories(&self) -> Vec<PathBuf> {
        self.lowers.iter().rev().chain(&self.writable).cloned().collect()
    }

    /// `names` stand for [`Stack::directories`].
    fn options(&self, names: &[String]) -> String {
        let (lowers, writable) = names.split_at(self.lowers.len());
        let upper = writable.first().map(|name| format!(",upperdir={name}/upper,workdir={name}/work"));
        format!("lowerdir={}{}", lowers.join(":"), upper.unwrap_or_default())
    }
}

/// Whether fuse-overlayfs, which Apptainer uses, was the last to write to an overlay directory of the host. It spells
/// some deletions in a way that the kernel does not know. The kernel leaves `work/work` with no permissions at all.
fn was_written_by_fuse(directory: &Path) -> bool {
    directory.starts_with(HOST) && directory.join("work/work").symlink_metadata().is_ok_and(|it| it.mode() & 0o777 != 0)
}

fn has_deletion_entries(upper: PathBuf) -> bool {
    let mut pending = vec![upper];
    while let Some(directory) = pending.pop() {
        for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
            if entry.file_name().as_encoded_bytes().starts_with(WHITEOUT_PREFIX.as_bytes()) {
                return true;
            }
            pending.extend(entry.file_type().is_ok_and(|kind| kind.is_dir()).then(|| entry.path()));
        }
    }
    false
}

fn shared_file_system(path: &Path) -> Option<&'static str> {
    let magic = statfs(path).ok()?.filesystem_type().0 as u32;
    SHARED_FILE_SYSTEMS.iter().find(|(known, _)| *known == magic).map(|(_, name)| *name)
}

fn as_on_host(path: &Path) -> PathBuf {
    Path::new("/").join(path.strip_prefix(HOST).unwrap_or(path))
}
