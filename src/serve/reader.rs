//! A volume that is open for serving.
//!
//! The launcher makes it, since only the launcher can report a failure. It plans through the root's, so planning gains
//! from the node cache, and the server inherits all that planning has read.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;

use anyhow::Result;

use super::shelf::DiskShelf;
use crate::format::squashfs::read::Squashfs;
use crate::format::tree::Tree;
use crate::image::{Image, Volume};
use crate::request::settings::speed::SpeedSettings;

#[derive(Clone)]
pub struct Reader {
    pub volume: Volume,
    pub(super) tree: Arc<dyn Tree>,
    /// The same tree, where it is SquashFS.
    pub(super) squashfs: Option<Arc<Squashfs>>,
    /// Names what is learnt about the volume. Without it nothing is.
    pub(super) identity: Option<String>,
    pub(super) shelf: Option<Arc<DiskShelf>>,
}

impl Reader {
    pub fn open(volume: &Volume, settings: &SpeedSettings) -> Result<Reader> {
        if let Some(squashfs) = volume.squashfs()? {
            return Ok(Reader::of_squashfs(volume, squashfs, settings));
        }
        let identity = identity(volume, settings);
        Ok(Reader { volume: volume.clone(), tree: volume.tree()?, squashfs: None, identity, shelf: None })
    }

    /// The reader behind the image's own tree, if its root is a SquashFS.
    pub fn of_root(image: &Image, settings: &SpeedSettings) -> Option<Reader> {
        Some(Reader::of_squashfs(&image.root, image.squashfs.clone()?, settings))
    }

    /// Only blocks that are read from now on reach the shelf, so none is older than the identity that names it.
    fn of_squashfs(volume: &Volume, squashfs: Arc<Squashfs>, settings: &SpeedSettings) -> Reader {
        let identity = identity(volume, settings);
        let shelf = identity.as_ref().map(|identity| Arc::new(DiskShelf::new(settings, identity, size(volume))));
        shelf.iter().for_each(|shelf| squashfs.set_shelf(shelf.clone()));
        Reader { volume: volume.clone(), tree: squashfs.clone(), squashfs: Some(squashfs), identity, shelf }
    }

    pub(super) fn size(&self) -> u64 {
        size(&self.volume)
    }

    /// All that reading uses.
    pub(super) fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        let image = self.volume.region().map(|region| region.file.as_raw_fd());
        image.into_iter().chain(self.shelf.as_ref().and_then(|shelf| shelf.descriptor()))
    }
}

fn identity(volume: &Volume, settings: &SpeedSettings) -> Option<String> {
    settings.learns().then(|| volume.identity()).flatten()
}

fn size(volume: &Volume) -> u64 {
    volume.region().map_or(0, |region| region.length)
}
