//! What a launch will mount, set and execute, as data. Planning reads the host and the image, and changes neither.

mod account;
mod binds;
mod defaults;
mod directory;
mod explain;
pub mod gpu;
pub mod layers;
pub mod mount;
mod stubs;

use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::Result;

use self::account::Account;
pub use self::directory::StartDirectory;
use self::layers::{Layers, Writes};
use self::mount::{Access, Mount};
pub use self::stubs::MARKER;
use crate::image::{Image, Storage, Volume};
use crate::launch::environment::{Container, Recipe};
use crate::report;
use crate::request::Action;
use crate::request::launch::{Isolation, Request};
use crate::request::settings::Settings;
use crate::serve::{Reader, Stub};

pub struct Plan {
    pub layers: Layers,
    /// The reader that planning used for the root, if the server can go on with it.
    pub reader: Option<Reader>,
    /// The images that binds take directories from.
    pub data: Vec<(Volume, Access)>,
    /// In order.
    pub mounts: Vec<Mount>,
    /// The mount points that the image lacks.
    pub stubs: Vec<Stub>,
    pub start: StartDirectory,
    pub isolation: Isolation,
    pub is_extracted: bool,
    pub action: Action,
    pub container: Container,
    pub recipe: Recipe,
    /// Locks that the command inherits.
    pub claims: Vec<OwnedFd>,
    explanation: Vec<String>,
}

impl Plan {
    pub fn new(request: Request, mut image: Image, instance: Option<String>, settings: &Settings) -> Result<Plan> {
        let reader = Reader::of_root(&image, &settings.speed);
        image.require_native_architecture()?;
        let layers = Layers::new(&request.layers, &mut image)?;
        warn_unless_root_file_system(&image);
        let account = Account::of_caller(request.isolation.is_fakeroot);
        let home = defaults::Home::new(&request.files, &account)?;
        let mut data = Vec::new();
        let user_binds = binds::of_user(&request.files.binds, &mut data)?;
        let command: &[OsString] = if let Action::Exec(command) = &request.action { command } else { &[] };
        let additions = gpu::additions(&request.gpu, settings, &image, command)?;

        let mut mounts = defaults::mounts(&request, settings, &home, &additions.devices, &layers.writes, &*image.tree)?;
        // Root's package managers replace these files by renaming, which fails on a mount point.
        let manages_own_files = account.uid == 0 && matches!(layers.writes, Writes::Root | Writes::Overlay(_));
        if !manages_own_files {
            mounts.extend(account.files(&*image.tree, &home.target));
        }
        let is_loader_cache = |mount: &Mount| mount.target == Path::new("/etc/ld.so.cache");
        mounts.extend(additions.mounts.into_iter().filter(|mount| !(manages_own_files && is_loader_cache(mount))));
        let binds: Vec<PathBuf> = user_binds.iter().map(|bind| bind.target.clone()).collect();
        binds::insert(&mut mounts, user_binds);
        directory::bind_current(&request.files, &*image.tree, &mut mounts, binds.len());
        let start = StartDirectory::new(&request.files, &home.target);

        let container =
            Container { image: image.path.clone(), home: home.target, binds, instance, host: additions.variables };
        Ok(Plan {
            stubs: stubs::missing(&*image.tree, &mounts),
            recipe: Recipe::collect(&request.environment, &request.action, container.clone())?,
            layers,
            reader,
            data,
            mounts,
            start,
            isolation: request.isolation,
            is_extracted: request.layers.is_extracted,
            action: request.action,
            container,
            claims: additions.claims,
            explanation: additions.explanation,
        })
    }
}

/// Any directory is a valid image, so a slip such as `gpurun . ls` would only end in a missing command.
fn warn_unless_root_file_system(image: &Image) {
    let has = |name: &str| image.tree.lookup(image.tree.root(), name.as_ref()).is_ok_and(|found| found.is_some());
    if matches!(image.root.storage, Storage::Directory)
        && !["bin", "usr", "etc", "opt", ".singularity.d"].into_iter().any(has)
    {
        report::warning(format_args!(
            "{} is taken as the image, but has no bin, usr or etc folder",
            image.path.display()
        ));
    }
}

/// A path without its `.` and `..` components, which is right where no link precedes a `..`.
fn tidy(path: &Path) -> PathBuf {
    let mut tidied = PathBuf::from("/");
    for component in path.components() {
        match component {
            std::path::Component::ParentDir => drop(tidied.pop()),
            std::path::Component::Normal(name) => tidied.push(name),
            _ => {}
        }
    }
    tidied
}
