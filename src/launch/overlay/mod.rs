//! Stacks layers over an image, and makes ext3 images writable.
//!
//! The `mount_` functions run in the launcher's staging area: `/` is a small tmpfs, and the host's tree is under
//! `/host`. The launcher has every capability over its namespaces, and one thread.

mod ext;
mod helper;
mod lock;
mod stack;
mod statx;
mod writers;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::mount::{MsFlags, mount};

pub use self::ext::{lock_for_writing, mount_writable_ext};
pub use self::lock::{Lock, lock_for_reading};
pub use self::stack::mount_stack;
pub use self::writers::Writers;
use crate::image::Volume;

const HOST: &str = "/host";
const NONE: Option<&str> = None;

/// Where changes go.
pub enum Upper {
    /// Nowhere: the stack is read-only.
    None,
    /// Into memory, with no cap of ours.
    Memory,
    /// Into `upper/` of this directory of the staging area. It and `work/` are created on first use.
    Directory(PathBuf),
    /// Into `upper/` of an ext3 file system.
    Ext(Volume, Lock),
}

/// Mounts a tmpfs on a new directory of the staging area that no other rank sees.
fn scratch_space() -> Result<PathBuf> {
    let context = "cannot mount a tmpfs";
    let path = PathBuf::from(format!("/own/s{}", std::fs::read_dir("/own").context(context)?.count()));
    std::fs::create_dir(&path).context(context)?;
    mount_memory(&path).context(context)?;
    Ok(path)
}

fn mount_memory(at: &Path) -> nix::Result<()> {
    mount(Some("tmpfs"), at, Some("tmpfs"), MsFlags::MS_NOSUID, Some("mode=755"))
}
