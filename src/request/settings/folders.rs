//! Where gpurun keeps things.

use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::unistd::{User, geteuid};

use crate::report::message;
use crate::request::variables;

/// `$HOME`, or else the account's home: Nextflow starts the runtime with an empty environment.
pub fn home() -> Option<PathBuf> {
    absolute_variable("HOME").or_else(|| Some(User::from_uid(geteuid()).ok()??.dir))
}

pub fn absolute_variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute())
}

/// The cache of images and of what was learnt about them, often on a shared file system. It need not exist.
pub fn cache() -> Option<PathBuf> {
    let base = match variables::value("CACHEDIR") {
        Some(chosen) => std::path::absolute(chosen).ok()?,
        None => absolute_variable("XDG_CACHE_HOME").or_else(|| Some(home()?.join(".cache")))?,
    };
    Some(base.join("gpurun"))
}

/// The part of the cache for what was learnt about images, by `topic`. Losing it costs only time.
pub fn learnt(topic: &str) -> Option<PathBuf> {
    Some(cache()?.join("learnt").join(topic))
}

/// Creates a folder that only the user can enter, and refuses one that somebody else prepared.
pub fn make_private(path: &Path) -> Result<()> {
    let metadata = std::fs::symlink_metadata(path)
        .or_else(|_| {
            std::fs::DirBuilder::new().recursive(true).mode(0o700).create(path)?;
            std::fs::symlink_metadata(path)
        })
        .with_context(|| format!("cannot create {}", path.display()))?;
    ensure!(
        metadata.is_dir() && metadata.uid() == geteuid().as_raw() && metadata.mode() & 0o077 == 0,
        message!("{} is not a private folder of yours", path.display()).hint("remove it, or choose another place")
    );
    Ok(())
}
