//! Gets each of the plan's file systems into the staging area, and stacks the root from them.

use std::hash::{BuildHasher, DefaultHasher, Hash, Hasher, RandomState};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::sys::statvfs::{FsFlags, statvfs};
use nix::unistd::Pid;

use super::in_memory::InMemory;
use super::namespace;
use super::ranks::Role;
use super::staging::{self, OWN, ROOT};
use crate::image::{Storage, Volume};
use crate::launch::overlay::{self, Lock, WritableLayer, Writers};
use crate::plan::Plan;
use crate::plan::layers::{Layers, Writes};
use crate::plan::mount::Access;
use crate::report::{self, Hint, Message, message};
use crate::request::settings::Settings;
use crate::serve::{Cpu, Export, Lower, Reader, Server};

/// Where a file system is in the staging area.
struct Place {
    directory: PathBuf,
    /// A writable ext3 file system that is still to be mounted there, with its index among the writers.
    pending: Option<(Volume, Lock, usize)>,
}

pub struct Volumes {
    exports: Vec<Export>,
    in_memory: InMemory,
    root: Place,
    /// Set where the kernel stacks the root from these.
    kernel_overlays: Option<Vec<Place>>,
    writable: Option<WritableLayer>,
    data: Vec<Place>,
    pub writers: Writers,
}

impl Volumes {
    /// Runs on the host: takes locks, and extracts what cannot be served.
    pub fn prepare(plan: &Plan, planned: Option<Reader>, settings: &Settings) -> Result<Volumes> {
        let (layers, mut writers) = (&plan.layers, Writers::default());
        let mut writable = WritableLayer::lock(&layers.writes, &mut writers)?;
        let mut placer = Placer {
            settings,
            uses_fuse: !plan.is_extracted,
            planned,
            exports: Vec::new(),
            in_memory: InMemory::default(),
            writers,
        };
        let (root, kernel_overlays) = if layers.is_stacked() && !overlay::is_kernel_to_stack(layers)? {
            (placer.stack(layers, writable.as_mut())?, None)
        } else {
            let root = placer.place(&layers.root, matches!(layers.writes, Writes::Root), layers.is_stacked())?;
            let overlays = layers.overlays.iter().map(|overlay| placer.place(overlay, false, true));
            (root, Some(overlays.collect::<Result<_>>()?).filter(|_| layers.is_stacked()))
        };
        require_executable(&root.directory)?;
        if let Some(export) = placer.exports.first_mut().filter(|_| root.directory == served(0)) {
            export.stubs = plan.stubs.clone();
        }
        let data = plan.data.iter().map(|(volume, access)| placer.place(volume, *access == Access::ReadWrite, false));
        let data = data.collect::<Result<_>>()?;
        Ok(Volumes {
            exports: placer.exports,
            in_memory: placer.in_memory,
            root,
            kernel_overlays,
            writable,
            data,
            writers: placer.writers,
        })
    }

    /// Whether the server writes a layer, which is this launch's alone.
    fn is_private(&self) -> bool {
        self.writable.is_some() && self.kernel_overlays.is_none()
    }

    /// Launches with the same key can use one server. `None` means that there is nothing to serve.
    pub fn key(&self) -> Option<u64> {
        let mut hasher = DefaultHasher::new();
        for export in &self.exports {
            (export.lowers.len(), export.is_layer).hash(&mut hasher);
            for lower in &export.lowers {
                match lower {
                    Lower::Image(reader, top) => (reader.volume.identity(), top).hash(&mut hasher),
                    Lower::Folder(path, _) => path.hash(&mut hasher),
                }
            }
        }
        if self.is_private() {
            RandomState::new().hash_one(Pid::this()).hash(&mut hasher);
        }
        let in_memory = self.in_memory.identities();
        in_memory.hash(&mut hasher);
        (!self.exports.is_empty() || !in_memory.is_empty()).then(|| hasher.finish())
    }

    /// Ends in a staging area of this launch's own, with every served file system in it. If that takes a new server,
    /// it returns the CPU on which the server waits, and its pid.
    pub fn mount(&mut self, role: Role, settings: &Settings) -> Result<Option<(Cpu, Pid)>> {
        let exports = std::mem::take(&mut self.exports);
        let (rendezvous, announcer) = match role {
            Role::Follower => return self.own_staging(true).map(|()| None),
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
        self.in_memory.extract()?;
        if !self.is_private() {
            mount_exports(server.take(), count)?;
        }
        let is_shared = announcer.is_some();
        if let Some(announcer) = announcer {
            announcer.announce();
        }
        self.own_staging(is_shared)?;
        if self.is_private() {
            self.writable.take().map(|layer| layer.mount(&mut self.writers)).transpose()?;
            mount_exports(server, count)?;
        }
        Ok(neighbour)
    }

    fn own_staging(&mut self, is_shared: bool) -> Result<()> {
        if is_shared {
            namespace::unshare_mounts()?;
        }
        staging::mount_memory(OWN.as_ref(), 0o755).context("cannot mount a tmpfs")?;
        self.writers.prepare()
    }

    pub fn assemble_root(&mut self, plan: &Plan) -> Result<()> {
        for place in [&mut self.root].into_iter().chain(&mut self.data) {
            if let Some((volume, lock, index)) = place.pending.take() {
                std::fs::create_dir(&place.directory)?;
                overlay::mount_writable_ext(&volume, lock, &place.directory)?;
                self.writers.note_mount(index, &place.directory)?;
            }
        }
        let layers = &plan.layers;
        if let Some(overlays) = &self.kernel_overlays {
            let mut lowers = vec![(self.root.directory.clone(), false)];
            for (place, volume) in overlays.iter().zip(&layers.overlays) {
                lowers.push((layer_top(&place.directory, volume)?, matches!(volume.storage, Storage::Directory)));
            }
            let writable = self.writable.take().map(|layer| layer.mount(&mut self.writers)).transpose()?;
            return overlay::mount_stack(&lowers, writable.as_deref(), ROOT.as_ref());
        }
        let context = || format!("cannot mount {}", layers.root.path.display());
        staging::bind(&self.root.directory, ROOT.as_ref()).with_context(context)?;
        match layers.writes {
            Writes::Root | Writes::Memory => Ok(()),
            Writes::Overlay(_) => self.writers.note_mount(0, ROOT.as_ref()),
            Writes::Nowhere => staging::make_read_only(ROOT.as_ref()).with_context(context),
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
    in_memory: InMemory,
    writers: Writers,
}

impl Placer<'_> {
    fn place(&mut self, volume: &Volume, is_writable: bool, is_layer: bool) -> Result<Place> {
        if is_writable && !matches!(volume.storage, Storage::Directory) {
            let lock = overlay::lock_for_writing(volume)?;
            let index = self.writers.add(volume, &lock)?;
            let directory = Path::new(OWN).join(format!("written-{index}"));
            return Ok(Place { directory, pending: Some((volume.clone(), lock, index)) });
        }
        if !self.uses_fuse && volume.region().is_some() && volume.is_data && !self.settings.speed.keeps_data() {
            if matches!(volume.storage, Storage::Ext(_)) {
                overlay::lock_for_reading(volume)?;
            }
            return Ok(Place { directory: self.in_memory.add(volume), pending: None });
        }
        let opened = match self.open(volume).map_err(Message::from) {
            // Before Linux 6.6, a tmpfs could not hold a layer's deletions.
            Err(failure) if failure.is_lack_of_room() && !self.uses_fuse && !is_layer => {
                report::warning(failure);
                return Ok(Place { directory: self.in_memory.add(volume), pending: None });
            }
            outcome => outcome?,
        };
        Ok(match opened {
            Opened::Folder(directory) => Place { directory: staged(&directory)?, pending: None },
            Opened::Image(reader) => self.export(Export {
                lowers: vec![Lower::Image(reader, None)],
                upper: None,
                stubs: Vec::new(),
                is_layer,
            }),
        })
    }

    /// Has the server make the root of all its layers.
    fn stack(&mut self, layers: &Layers, writable: Option<&mut WritableLayer>) -> Result<Place> {
        let mut lowers = vec![match self.open(&layers.root)? {
            Opened::Folder(directory) => Lower::of_folder(directory)?,
            Opened::Image(reader) => Lower::Image(reader, None),
        }];
        for volume in &layers.overlays {
            lowers.push(match self.open(volume)? {
                Opened::Folder(directory) => Lower::of_folder(layer_top(&directory, volume)?)?,
                Opened::Image(reader) if matches!(volume.storage, Storage::Squashfs(_)) => Lower::Image(reader, None),
                Opened::Image(reader) => Lower::of_ext_overlay(reader)
                    .with_context(|| format!("cannot read {}", volume.path.display()))?
                    .ok_or_else(|| lacks_upper(volume))?,
            });
        }
        let upper = writable.map(WritableLayer::for_server).transpose()?;
        Ok(self.export(Export { lowers, upper, stubs: Vec::new(), is_layer: false }))
    }

    fn export(&mut self, export: Export) -> Place {
        self.exports.push(export);
        Place { directory: served(self.exports.len() - 1), pending: None }
    }

    /// For reading.
    fn open(&mut self, volume: &Volume) -> Result<Opened> {
        let planned = self.planned.take();
        match volume.storage {
            Storage::Directory => return Ok(Opened::Folder(volume.path.clone())),
            Storage::Ext(_) => overlay::lock_for_reading(volume)?,
            Storage::Squashfs(_) => {}
        }
        Ok(match self.uses_fuse {
            true => Opened::Image(planned.map_or_else(|| Reader::open(volume, &self.settings.speed), Ok)?),
            false => Opened::Folder(volume.extracted(&self.settings.speed)?),
        })
    }
}

enum Opened {
    /// On the host.
    Folder(PathBuf),
    Image(Reader),
}

fn mount_exports(server: Option<Server>, count: usize) -> Result<()> {
    let Some(mut server) = server else { return Ok(()) };
    for index in 0..count {
        std::fs::create_dir(served(index))?;
        server.mount(index, &served(index)).hint("--unsquash runs an image without FUSE")?;
    }
    server.release()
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

fn lacks_upper(overlay: &Volume) -> Message {
    message!("the overlay {} has no upper directory", overlay.path.display())
        .hint("use it writable once, or make one with `gpurun overlay create`")
}

/// An ext3 overlay keeps its files in `upper/`, and so does a directory that has been a writable overlay.
fn layer_top(directory: &Path, volume: &Volume) -> Result<PathBuf> {
    let upper = directory.join("upper");
    let has_upper = upper.symlink_metadata().is_ok_and(|metadata| metadata.is_dir());
    ensure!(has_upper || !matches!(volume.storage, Storage::Ext(_)), lacks_upper(volume));
    Ok(if has_upper && !matches!(volume.storage, Storage::Squashfs(_)) { upper } else { directory.to_owned() })
}
