//! The server's process. It stays in the host's mount namespace and reads images by descriptor.

use std::fs::File;
use std::io::{self, PipeReader, Read};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use caps::{CapSet, Capability, CapsHashSet};
use nix::unistd::{getegid, geteuid};

use super::answers::Filesystem;
use super::lifetime::{self, Hold};
use super::prefetch::{Blocks, Prefetcher};
use super::session::{Helpers, Session};
use super::shelf::DiskShelf;
use super::stubs::Stubbed;
use super::{Companion, Control, Export, RELEASED, resources};
use crate::format::squashfs::read::Squashfs;
use crate::format::tree::Tree;
use crate::image::Storage;
use crate::image::layer::Layer;
use crate::request::settings::speed::SpeedSettings;
use crate::sys::memory;

/// How long caches are kept for storage on which filling them again is dear.
const SLOW_STORAGE_GRACE: Duration = Duration::from_millis(300);

/// How often a busy server saves its profile.
const SAVING_INTERVAL: Duration = Duration::from_millis(200);

/// An export that is open. The launcher makes it, since only the launcher can report a failure.
pub struct Opened {
    export: Export,
    tree: Arc<dyn Tree>,
    squashfs: Option<Arc<Squashfs>>,
    helpers: Helpers,
}

impl Opened {
    pub fn new(export: Export, memory: usize, settings: &SpeedSettings) -> Result<Opened> {
        let volume = &export.volume;
        // It is taken before any content is read, so that nothing newer than the content can name it.
        let identity = settings.learns().then(|| volume.identity()).flatten();
        let (mut squashfs, mut shelf, mut layer) = (None, None, "");
        match &volume.storage {
            Storage::Squashfs(region) => {
                shelf = identity.as_ref().map(|identity| Arc::new(DiskShelf::new(settings, identity, region.length)));
                squashfs = Squashfs::open_with(region.clone(), memory, shelf.clone().map(|shelf| shelf as _))
                    .ok()
                    .map(Arc::new);
            }
            Storage::Ext(_) => layer = "upper",
            Storage::Directory => bail!("{} is a directory, which needs no server", volume.path.display()),
        }
        // The volume explains a SquashFS that did not open.
        let tree = squashfs.clone().map_or_else(|| volume.tree(), |squashfs| Ok(squashfs as _))?;
        let image = volume.region().map(|region| region.file.as_raw_fd());
        let blocks =
            squashfs.clone().zip(image).map(|(squashfs, image)| Blocks { squashfs, image, shelf: shelf.clone() });
        let prefetcher = settings.prefetches().then(|| Prefetcher::new(identity, layer.as_ref(), blocks, memory / 2));
        Ok(Opened { export, tree, squashfs, helpers: Helpers { shelf, prefetcher } })
    }

    fn into_session(self, device: File) -> Arc<Session> {
        let Opened { export: Export { volume, stubs, is_layer }, tree, squashfs, helpers } = self;
        let filesystem = Filesystem {
            tree: Stubbed::new(if is_layer { Arc::new(Layer(tree)) } else { tree }, &stubs),
            has_xattrs: is_layer || squashfs.as_ref().is_none_or(|squashfs| squashfs.has_xattrs()),
            squashfs,
            size: volume.region().map_or(0, |region| region.length),
            owner: (geteuid().as_raw(), getegid().as_raw()),
            features: 0.into(),
            credit: 0.into(),
        };
        Session::new(device, volume.path, filesystem, helpers)
    }
}

/// Returns only if the launch is abandoned.
pub fn run(exports: Vec<(Opened, File)>, news: PipeReader, companion: Option<Companion>) -> u8 {
    let launching = Hold::new();
    drop_capabilities();
    resources::lift_soft_limits();
    memory::keep_freed();
    let sessions: Vec<_> = exports.into_iter().map(|(opened, device)| opened.into_session(device)).collect();
    // Counting reads several files. The launcher is still busy with its namespaces, so now it delays nothing.
    resources::cpus();
    if follow_launcher(news, &sessions).is_err() {
        return 1;
    }
    if let Some(Companion { run, .. }) = companion {
        let hold = Hold::new();
        let _ = resources::spawn("gpurun-ranks", move || {
            run(Control);
            drop(hold);
        });
    }
    drop(launching);
    keep_house(&sessions)
}

fn follow_launcher(mut news: PipeReader, sessions: &[Arc<Session>]) -> io::Result<()> {
    let mut next_word = || {
        let mut word = [0; 8];
        news.read_exact(&mut word).map(|()| u64::from_ne_bytes(word))
    };
    loop {
        match next_word()? {
            RELEASED => break,
            index => sessions[index as usize].add_worker()?,
        }
    }
    for session in sessions {
        let device = next_word()?;
        session.helpers.prefetcher.iter().for_each(|prefetcher| prefetcher.set_device(device));
    }
    Ok(())
}

fn keep_house(sessions: &[Arc<Session>]) -> ! {
    let mut saved = Instant::now();
    lifetime::watch(|quiet| {
        let is_slow = sessions.iter().any(|session| session.is_on_slow_storage());
        let rests = quiet > if is_slow { SLOW_STORAGE_GRACE } else { Duration::ZERO };
        if rests {
            sessions.iter().for_each(|session| session.rest());
            memory::return_freed();
        }
        if !quiet.is_zero() || saved.elapsed() >= SAVING_INTERVAL {
            sessions.iter().flat_map(|session| &session.helpers.prefetcher).for_each(|prefetcher| prefetcher.save());
            saved = Instant::now();
        }
        !rests
    })
}

/// Under `--fakeroot` the job has capabilities in its namespace, and the server cannot reach the job's standard error
/// or root directory without the one for tracing. That gives nothing that the user lacked outside.
fn drop_capabilities() {
    let is_fakeroot = geteuid().is_root() && !super::has_many_users();
    let kept: CapsHashSet = is_fakeroot.then_some(Capability::CAP_SYS_PTRACE).into_iter().collect();
    let _ = caps::clear(None, CapSet::Inheritable);
    let _ = (caps::set(None, CapSet::Effective, &kept), caps::set(None, CapSet::Permitted, &kept));
    let _ = nix::sys::prctl::set_no_new_privs();
}
