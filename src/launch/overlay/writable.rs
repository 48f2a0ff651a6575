//! The writable layer of a stack, from its lock to the folder that holds its `upper/` and `work/`.

use std::fs::{self, File};
use std::io::{ErrorKind, PipeWriter};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::{Lock, Writers, lock_for_writing, mount_writable_ext, scratch_space};
use crate::image::{Storage, Volume};
use crate::launch::staging;
use crate::plan::layers::Writes;
use crate::report::message;
use crate::serve::{Medium, TEMPORARY_PREFIX, Upper};

pub struct WritableLayer {
    place: Place,
    /// Leads to the server, if that stacks the layers.
    server: Option<UnixStream>,
}

enum Place {
    Memory,
    /// On the host, and free of links. The layer is locked while the pipe is open.
    Folder(PathBuf, Option<PipeWriter>),
    Ext(Volume, Lock),
}

impl WritableLayer {
    /// Runs on the host.
    pub fn lock(writes: &Writes, writers: &mut Writers) -> Result<Option<WritableLayer>> {
        let place = match writes {
            Writes::Nowhere | Writes::Root => return Ok(None),
            Writes::Memory => Place::Memory,
            Writes::Overlay(volume) if matches!(volume.storage, Storage::Directory) => {
                let context = || format!("cannot use {} as a writable overlay", volume.path.display());
                let folder = volume.path.canonicalize().with_context(context)?;
                lay_out(&folder).with_context(context)?;
                let lock = Lock::of_folder(&volume.path, &folder)?;
                writers.add(volume, &lock)?;
                clear_work(&folder);
                Place::Folder(folder, Some(lock.lifeline))
            }
            Writes::Overlay(volume) => {
                let lock = lock_for_writing(volume)?;
                writers.add(volume, &lock)?;
                Place::Ext(volume.clone(), lock)
            }
        };
        Ok(Some(WritableLayer { place, server: None }))
    }

    /// What the server needs to write the layer.
    pub fn for_server(&mut self) -> Result<Upper> {
        let (medium, lifeline) = match &mut self.place {
            Place::Memory => (Medium::Memory, None),
            Place::Folder(_, lifeline) => (Medium::Folder, lifeline.take()),
            Place::Ext(volume, _) => {
                let image = volume.region().context("it is no ext3 image")?.file.clone();
                (Medium::Ext { image, tree: volume.tree()? }, None)
            }
        };
        let (ours, launcher) = UnixStream::pair()?;
        self.server = Some(ours);
        Ok(Upper { medium, launcher, lifeline })
    }

    /// Returns the folder in the staging area, which the server has too by then.
    pub fn mount(self, writers: &mut Writers) -> Result<PathBuf> {
        let is_kept = !matches!(self.place, Place::Memory);
        let folder = match self.place {
            Place::Memory => scratch_space().and_then(|folder| lay_out(&folder).map(|()| folder))?,
            Place::Folder(folder, lifeline) => {
                lifeline.map_or(Ok(()), |lifeline| writers.hold_for_the_job(lifeline))?;
                staging::on_host(&folder)
            }
            Place::Ext(volume, lock) => {
                let folder = scratch_space()?;
                mount_writable_ext(&volume, lock, &folder)?;
                lay_out(&folder).with_context(|| format!("cannot write to the overlay {}", volume.path.display()))?;
                clear_work(&folder);
                folder
            }
        };
        if let Some(server) = self.server {
            let opened = File::open(&folder).context("cannot open the writable layer")?;
            crate::sys::socket::send_descriptors(server.as_fd(), 0, &[opened.as_fd()])
                .context("the image server has ended")?;
            if is_kept {
                writers.listen_to(server);
            }
        }
        Ok(folder)
    }
}

fn lay_out(folder: &Path) -> Result<()> {
    for name in ["upper", "work"] {
        let path = folder.join(name);
        match fs::create_dir(&path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => ensure!(
                path.symlink_metadata()?.is_dir(),
                message!("its `{name}` is not a directory").hint("remove that, or make a new overlay")
            ),
            outcome => outcome.with_context(|| format!("cannot create its `{name}` directory"))?,
        }
    }
    Ok(())
}

/// Removes the unfinished copies and the open, deleted files of a job that was killed.
fn clear_work(folder: &Path) {
    for entry in fs::read_dir(folder.join("work")).into_iter().flatten().flatten() {
        if entry.file_name().as_bytes().starts_with(TEMPORARY_PREFIX.as_bytes()) {
            let _ = fs::remove_file(entry.path());
        }
    }
}
