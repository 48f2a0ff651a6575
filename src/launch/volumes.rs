//! Gets each of the plan's file systems into the staging area, and stacks the root from them.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::sys::statvfs::{FsFlags, statvfs};
use nix::unistd::Pid;

use super::namespace;
use super::ranks::Role;
use super::staging::{self, OWN, ROOT};
use crate::image::{Storage, Volume};
use crate::launch::overlay::{self, Lock, Upper, Writers};
use crate::plan::Plan;
use crate::plan::layers::Writes;
use crate::plan::mount::Access;
use crate::report::{Hint, message};
use crate::request::settings::Settings;
use crate::serve::{Cpu, Export, Reader, Server};

/// Where a file system is in the staging area.
struct Place {
    directory: PathBuf,
    /// A writable ext3 file system that is still to be mounted there.
    pending: Option<(Volume, Lock)>,
}

pub struct Volumes {
    exports: Vec<Export>,
    root: Place,
    overlays: Vec<Place>,
    upper: Upper,
    data: Vec<Place>,
    pub writers: Writers,
}

impl Volumes {
    /// Runs on the host: takes locks, and extracts what cannot be served.
    pub fn prepare(plan: &Plan, planned: Option<Reader>, settings: &Settings) -> Result<Volumes> {
        let layers = &plan.layers;
        let mut placer = Placer {
            settings,
            uses_fuse: !plan.is_extracted,
            planned,
            exports: Vec::new(),
            written: 0,
            writers: Writers::default(),
        };
        let root = placer.place(&layers.root, matches!(layers.writes, Writes::Root), layers.is_stacked())?;
        require_executable(&root.directory)?;
        if let Some(export) = placer.exports.first_mut() {
            export.stubs = plan.stubs.clone();
        }
        let overlays =
            layers.overlays.iter().map(|overlay| placer.place(overlay, false, true)).collect::<Result<_>>()?;
        let data = plan.data.iter().map(|(volume, access)| placer.place(volume, *access == Access::ReadWrite, false));
        let data = data.collect::<Result<_>>()?;
        let upper = match &layers.writes {
            Writes::Nowhere | Writes::Root => Upper::None,
            Writes::Memory => Upper::Memory,
            Writes::Overlay(volume) if matches!(volume.storage, Storage::Directory) => {
                Upper::Directory(staged(&volume.path)?)
            }
            Writes::Overlay(volume) => Upper::Ext(volume.clone(), placer.lock(volume)?),
        };
        Ok(Volumes { exports: placer.exports, root, overlays, upper, data, writers: placer.writers })
    }

    /// Launches with the same key can use one server. `None` means that there is nothing to serve.
    pub fn key(&self) -> Option<u64> {
        let mut hasher = DefaultHasher::new();
        for export in &self.exports {
            (export.reader.volume.identity(), export.is_layer).hash(&mut hasher);
        }
        (!self.exports.is_empty()).then(|| hasher.finish())
    }

    /// Ends in a staging area of this launch's own, with every served file system in it. If that takes a new server,
    /// it returns the CPU on which the server waits, and its pid.
    pub fn mount(&mut self, role: Role, settings: &Settings) -> Result<Option<(Cpu, Pid)>> {
        let exports = std::mem::take(&mut self.exports);
        let (rendezvous, announcer) = match role {
            Role::Follower => return own_staging(true).map(|()| None),
            Role::Leader(leader) => {
                leader.into_parts().map(|(rendezvous, announcer)| (Some(rendezvous), Some(announcer)))?
            }
            Role::Alone => (None, None),
        };
        let count = exports.len();
        let cpu = Cpu::current().filter(|_| count > 0);
        let (pin, mut server) = (cpu.and_then(Cpu::pin), None);
        if count > 0 || rendezvous.is_some() {
            let started = Server::start(exports, settings, rendezvous, pin.as_ref());
            server = Some(started.hint("it needs a process and a few threads; see `ulimit -u`")?);
        }
        let neighbour = cpu.zip(server.as_ref().map(|server| server.pid));
        staging::enter()?;
        if let Some(mut server) = server {
            for index in 0..count {
                std::fs::create_dir(served(index))?;
                server.mount(index, &served(index)).hint("--unsquash runs an image without FUSE")?;
            }
            server.release()?;
        }
        let is_shared = announcer.is_some();
        if let Some(announcer) = announcer {
            announcer.announce();
        }
        own_staging(is_shared).map(|()| neighbour)
    }

    pub fn assemble_root(&mut self, plan: &Plan) -> Result<()> {
        self.writers.prepare()?;
        for place in [&mut self.root].into_iter().chain(&mut self.data) {
            if let Some((volume, lock)) = place.pending.take() {
                std::fs::create_dir(&place.directory)?;
                overlay::mount_writable_ext(&volume, lock, &place.directory)?;
            }
        }
        let layers = &plan.layers;
        if layers.is_stacked() {
            let mut lowers = vec![self.root.directory.clone()];
            for (place, volume) in self.overlays.iter().zip(&layers.overlays) {
                lowers.push(layer_top(&place.directory, volume)?);
            }
            return overlay::mount_stack(&lowers, std::mem::replace(&mut self.upper, Upper::None), ROOT.as_ref());
        }
        let context = || format!("cannot mount {}", layers.root.path.display());
        staging::bind(&self.root.directory, ROOT.as_ref()).with_context(context)?;
        match layers.writes {
            Writes::Root => Ok(()),
            _ => staging::make_read_only(ROOT.as_ref()).with_context(context),
        }
    }

    pub fn data_directory(&self, index: usize) -> &Path {
        &self.data[index].directory
    }
}

struct Placer<'a> {
    settings: &'a Settings,
    uses_fuse: bool,
    /// The root's reader, until the root is placed.
    planned: Option<Reader>,
    exports: Vec<Export>,
    written: usize,
    writers: Writers,
}

impl Placer<'_> {
    fn lock(&mut self, volume: &Volume) -> Result<Lock> {
        let lock = overlay::lock_for_writing(volume)?;
        self.writers.add(&lock).map(|()| lock)
    }

    fn place(&mut self, volume: &Volume, is_writable: bool, is_layer: bool) -> Result<Place> {
        let directory = match volume.storage {
            Storage::Directory => staged(&volume.path)?,
            _ if is_writable => {
                self.written += 1;
                let pending = Some((volume.clone(), self.lock(volume)?));
                return Ok(Place { directory: Path::new(OWN).join(format!("written-{}", self.written)), pending });
            }
            _ => {
                if matches!(volume.storage, Storage::Ext(_)) {
                    overlay::lock_for_reading(volume)?;
                }
                if self.uses_fuse {
                    let reader = self.planned.take().map_or_else(|| Reader::open(volume, &self.settings.speed), Ok)?;
                    self.exports.push(Export { reader, stubs: Vec::new(), is_layer });
                    served(self.exports.len() - 1)
                } else {
                    staged(&volume.extracted(&self.settings.speed)?)?
                }
            }
        };
        Ok(Place { directory, pending: None })
    }
}

fn served(index: usize) -> PathBuf {
    format!("/served-{index}").into()
}

fn staged(directory: &Path) -> Result<PathBuf> {
    let resolved = std::fs::canonicalize(directory).with_context(|| format!("cannot reach {}", directory.display()))?;
    Ok(staging::on_host(&resolved))
}

/// The kernel locks `noexec` on a bind, so nothing in such a directory could run.
fn require_executable(staged: &Path) -> Result<()> {
    let Some(directory) = staging::as_on_host(staged) else { return Ok(()) };
    let is_noexec = statvfs(&directory).is_ok_and(|mount| mount.flags().contains(FsFlags::ST_NOEXEC));
    let hint = format!("move it, or run the SIF that `gpurun build image.sif {}` makes", directory.display());
    ensure!(!is_noexec, message!("{} is on a file system that is mounted noexec", directory.display()).hint(hint));
    Ok(())
}

fn own_staging(is_shared: bool) -> Result<()> {
    if is_shared {
        namespace::unshare_mounts()?;
    }
    staging::mount_memory(OWN.as_ref(), 0o755).context("cannot mount a tmpfs")
}

/// An ext3 overlay keeps its files in `upper/`, and so does a directory that has been a writable overlay.
fn layer_top(directory: &Path, volume: &Volume) -> Result<PathBuf> {
    let upper = directory.join("upper");
    let has_upper = upper.symlink_metadata().is_ok_and(|metadata| metadata.is_dir());
    ensure!(
        has_upper || !matches!(volume.storage, Storage::Ext(_)),
        message!("the overlay {} has no upper directory", volume.path.display())
            .hint("use it writable once, or make one with `gpurun overlay create`")
    );
    Ok(if has_upper && !matches!(volume.storage, Storage::Squashfs(_)) { upper } else { directory.to_owned() })
}
