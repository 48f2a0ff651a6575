//! The server's process. It stays in the host's mount namespace and reads images by descriptor.

use std::fs::File;
use std::io::{PipeReader, Read};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use caps::{CapSet, Capability, CapsHashSet};
use nix::unistd::{getegid, geteuid};

use super::answers::Filesystem;
use super::lifetime::{self, Hold};
use super::session::Session;
use super::stubs::Stubbed;
use super::{Companion, Control, Export, RELEASED, resources};
use crate::format::squashfs::read::Squashfs;
use crate::format::tree::Tree;
use crate::image::Storage;
use crate::image::layer::Layer;
use crate::sys::memory;

/// How long caches are kept for storage on which filling them again is dear.
const SLOW_STORAGE_GRACE: Duration = Duration::from_millis(300);

/// An export that is open. The launcher makes it, since only the launcher can report a failure.
pub struct Opened {
    export: Export,
    tree: Arc<dyn Tree>,
    squashfs: Option<Arc<Squashfs>>,
}

impl Opened {
    pub fn new(export: Export, memory: usize) -> Result<Opened> {
        let volume = &export.volume;
        let squashfs = match &volume.storage {
            Storage::Squashfs(region) => Squashfs::open_with(region.clone(), memory, None).ok().map(Arc::new),
            Storage::Ext(_) => None,
            Storage::Directory => bail!("{} is a directory, which needs no server", volume.path.display()),
        };
        // The volume explains a SquashFS that did not open.
        let tree = squashfs.clone().map_or_else(|| volume.tree(), |squashfs| Ok(squashfs as _))?;
        Ok(Opened { export, tree, squashfs })
    }

    fn into_session(self, device: File) -> Arc<Session> {
        let Opened { export: Export { volume, stubs, is_layer }, tree, squashfs } = self;
        let filesystem = Filesystem {
            tree: Stubbed::new(if is_layer { Arc::new(Layer(tree)) } else { tree }, &stubs),
            has_xattrs: is_layer || squashfs.as_ref().is_none_or(|squashfs| squashfs.has_xattrs()),
            squashfs,
            size: volume.region().map_or(0, |region| region.length),
            owner: (geteuid().as_raw(), getegid().as_raw()),
            features: 0.into(),
        };
        Session::new(device, volume.path, filesystem)
    }
}

/// Returns only if the launch is abandoned. `news` brings the index of each export as it is mounted.
pub fn run(exports: Vec<(Opened, File)>, mut news: PipeReader, companion: Option<Companion>) -> u8 {
    let launching = Hold::new();
    drop_capabilities();
    resources::lift_soft_limits();
    memory::keep_freed();
    let sessions: Vec<_> = exports.into_iter().map(|(opened, device)| opened.into_session(device)).collect();
    loop {
        let mut word = [0; 2];
        match news.read_exact(&mut word).map(|()| u16::from_ne_bytes(word)) {
            Ok(RELEASED) => break,
            Ok(index) if sessions[usize::from(index)].add_worker().is_ok() => {}
            _ => return 1,
        }
    }
    drop(news);
    if let Some(Companion { run, .. }) = companion {
        let hold = Hold::new();
        let _ = resources::spawn("gpurun-ranks", move || {
            run(Control);
            drop(hold);
        });
    }
    drop(launching);
    lifetime::watch(|quiet| {
        let grace = if sessions.iter().any(|session| session.is_on_slow_storage()) {
            SLOW_STORAGE_GRACE
        } else {
            Duration::ZERO
        };
        if quiet > grace {
            sessions.iter().for_each(|session| session.forget());
            memory::return_freed();
        }
        quiet <= grace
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
