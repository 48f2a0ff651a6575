//! Stacks layers over an image, and makes ext3 images writable.
//!
//! The `mount_` functions run in the launcher's staging area: `/` is a small tmpfs, and the host's tree is under
//! `/host`. The launcher has every capability over its namespaces, and one thread.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::image::Volume;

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

/// Apptainer's lock on an ext3 file system. It lasts while any process has the descriptor.
pub struct Lock(pub OwnedFd);

/// Runs on the host. A reader's lock rides on the volume's own descriptor, so that the image server holds it.
pub fn lock_for_reading(_volume: &Volume) -> Result<()> {
    Ok(())
}

/// Runs on the host. It also finds the programs that writing needs, and says so when they are missing.
pub fn lock_for_writing(volume: &Volume) -> Result<Lock> {
    anyhow::bail!("cannot write to {} yet", volume.path.display())
}

/// Mounts `lowers` (lowest first) and `upper` as one tree on `at`.
pub fn mount_stack(_lowers: &[PathBuf], _upper: Upper, _at: &Path) -> Result<()> {
    anyhow::bail!("cannot stack layers yet")
}

/// Mounts an ext3 file system on `at`, writable.
pub fn mount_writable_ext(_volume: &Volume, _lock: Lock, _at: &Path) -> Result<()> {
    anyhow::bail!("cannot write to ext3 images yet")
}
