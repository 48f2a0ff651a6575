//! The file or the sandbox that `pull` and `build` write. What was there before stays until the new one is complete.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::IMAGE_MODE;
use super::convert::Conversion;
use crate::cache::atomic_file::{self, AtomicFile, Existing, PARTIAL, folder_of};
use crate::image::{self, Image};
use crate::report::message;
use crate::report::progress::Task;
use crate::sys::file::remove_tree;

#[derive(Clone, Debug, Default)]
pub struct Output {
    pub path: PathBuf,
    /// A directory, in place of a SIF.
    pub is_sandbox: bool,
    pub overwrite: bool,
    pub conversion: Conversion,
}

impl Output {
    pub fn sandbox(path: impl Into<PathBuf>) -> Output {
        Output { path: path.into(), is_sandbox: true, ..Output::default() }
    }

    pub fn folder(&self) -> &Path {
        folder_of(&self.path)
    }

    /// Refuses, before any work is done, a path that cannot be written or must not be replaced.
    pub fn check(&self) -> Result<()> {
        let shown = self.path.display();
        ensure!(
            self.path.file_name().is_some(),
            message!("{shown:?} names no new image").hint("give a name such as image.sif")
        );
        atomic_file::require_writable(self.folder())?;
        let Ok(existing) = self.path.symlink_metadata() else { return Ok(()) };
        let is_empty_folder = existing.is_dir() && self.path.read_dir().is_ok_and(|mut it| it.next().is_none());
        if self.is_sandbox && is_empty_folder {
            return Ok(());
        }
        let is_image = existing.is_file() || existing.is_symlink() || self.path.join(".singularity.d").is_dir();
        ensure!(
            is_image,
            message!("{shown} exists, and is neither a file nor a sandbox").hint("choose another name, or remove it")
        );
        if self.overwrite { Ok(()) } else { Err(atomic_file::already_exists(&self.path)) }
    }

    /// `file` must have been created in [`Output::folder`].
    pub(super) fn publish_file(&self, file: AtomicFile) -> Result<()> {
        let existing = if self.overwrite { Existing::Replace } else { Existing::Refuse };
        let path = self.plain_path();
        if path.symlink_metadata().is_ok_and(|it| it.is_dir()) {
            return self.in_staging(|staged| file.publish(staged, Existing::Refuse));
        }
        file.publish(&path, existing)
    }

    pub(super) fn publish_copy(&self, image: &Path) -> Result<()> {
        let mut source = File::open(image).with_context(|| format!("cannot read {}", image.display()))?;
        let copy = AtomicFile::create(self.folder(), IMAGE_MODE)?;
        io::copy(&mut source, &mut &*copy.file).map_err(|error| copy.failure(&error))?;
        self.publish_file(copy)
    }

    pub(super) fn publish_sandbox(&self, image: &Path) -> Result<()> {
        let (image, task) = (Image::open(image)?, Task::start("extracting", None));
        self.in_staging(|staged| {
            std::fs::create_dir(staged).map_err(|error| atomic_file::unwritable(self.folder(), &error))?;
            image::extract(&*image.tree, staged, &mut |bytes| task.advance(bytes))
        })
    }

    /// Lets `fill` create the new image in a private folder, and then swaps it for the old one.
    fn in_staging(&self, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        let unwritable = |error: io::Error| atomic_file::unwritable(self.folder(), &error);
        atomic_file::remove_abandoned(self.folder());
        let staging = tempfile::Builder::new().prefix(PARTIAL).tempdir_in(self.folder()).map_err(unwritable)?.keep();
        let (new, old) = (staging.join("new"), staging.join(atomic_file::SET_ASIDE));
        let outcome = fill(&new)
            .and_then(|()| self.check())
            .and_then(|()| swap(&new, &self.plain_path(), &old).map_err(unwritable));
        // If the old image could not be put back, it must not be deleted either.
        if outcome.is_ok() || !old.exists() {
            let _ = remove_tree(&staging);
        }
        outcome
    }

    /// Without the `/` that a shell's completion adds.
    fn plain_path(&self) -> PathBuf {
        self.path.components().collect()
    }
}

fn swap(new: &Path, path: &Path, old: &Path) -> io::Result<()> {
    use nix::fcntl::{AT_FDCWD, RenameFlags, renameat2};
    if path.symlink_metadata().is_err() {
        return std::fs::rename(new, path);
    } else if renameat2(AT_FDCWD, new, AT_FDCWD, path, RenameFlags::RENAME_EXCHANGE).is_ok() {
        return Ok(());
    }
    // NFS and Lustre cannot exchange two names in one step.
    std::fs::rename(path, old)?;
    std::fs::rename(new, path).inspect_err(|_| drop(std::fs::rename(old, path)))
}
