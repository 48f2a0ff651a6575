//! Converted images and downloaded layers, often on a file system that many nodes share.
//!
//! Every file appears whole or not at all, and an image is never replaced, since other nodes may have it open. So the
//! cache is correct without locks, and the lock only saves work.
//!
//! ```text
//! v1/images/SOURCE/record.json    which version the source had when it was last asked; the file's time says when
//! v1/images/SOURCE/VERSION.sif
//! v1/images/SOURCE/failure        why the latest fetch failed, for those who waited for it
//! v1/blobs/ALGORITHM-DIGEST
//! ```

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use oci_spec::image::Digest;

use crate::format::digest;
use crate::pull::cached::Entry;
use crate::pull::{Fetch, Source};
use crate::report::{Hint, message};
use crate::request::settings::folders;

/// The layout's version. It also changes when a conversion's result does.
pub const VERSION: &str = "v1";
pub const IMAGES: &str = "images";
pub const BLOBS: &str = "blobs";

pub struct Cache {
    root: PathBuf,
}

impl Cache {
    /// Creates it if need be.
    pub fn open() -> Result<Cache> {
        let folder = folders::cache().context("you have no home folder").hint("set GPURUN_CACHEDIR")?;
        require_own(&folder)?;
        let root = folder.join(VERSION);
        folders::make_private(&root)?;
        // Somebody else may have created it in the meantime.
        require_own(&folder).map(|()| Cache { root })
    }

    pub fn entry<'a>(&self, source: &'a Source, fetch: &'a Fetch) -> Entry<'a> {
        let key = [source.key(), format!("\0{}", fetch.platform).into()].concat();
        Entry { folder: self.root.join(IMAGES).join(file_name(&key)), source, fetch }
    }

    /// Where a layer is kept. Its digest must be checked at each use.
    pub fn blob(&self, digest: &Digest) -> Option<PathBuf> {
        let folder = self.root.join(BLOBS);
        folders::make_private(&folder).ok()?;
        Some(folder.join(format!("{}-{}", digest.algorithm(), digest.digest())))
    }
}

pub fn file_name(key: impl AsRef<[u8]>) -> String {
    digest::sha256(key)[..32].to_owned()
}

/// In a shared place, whoever owns the folder could swap the images in it. The user's own link to it is fine.
pub fn require_own(folder: &Path) -> Result<()> {
    let mut owners = [folder.symlink_metadata(), folder.metadata()].into_iter().flatten().map(|it| it.uid());
    ensure!(
        owners.all(|owner| owner == nix::unistd::geteuid().as_raw()),
        message!("{} belongs to another user", folder.display()).hint("set GPURUN_CACHEDIR to a folder of your own")
    );
    Ok(())
}
