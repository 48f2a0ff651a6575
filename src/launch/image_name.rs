//! The name under which a user's files for one image are kept.
//!
//! Users store packages under it, so it must come out the same in every release.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::Result;
use xxhash_rust::xxh3::xxh3_64;

use crate::image::{Image, Storage};
use crate::pull::Source;

/// SquashFS's, with the time of the build and the size of every table.
const SUPERBLOCK: usize = 96;
const LONGEST_LABEL: usize = 64;

/// A pulled or converted image goes by its source, so a tag keeps its name when it moves or the cache is cleaned. A
/// SquashFS goes by its file's name and content, so a copy on a node's own disk is the same image. What can be changed
/// in place goes by its path.
pub fn lasting(reference: &OsStr, image: &Image) -> Result<String> {
    if std::path::absolute(reference).is_ok_and(|path| path != image.path) {
        let source = Source::parse(reference)?;
        if !matches!(source, Source::Plain(_)) {
            return Ok(of_source(&source));
        }
    }
    let path = image.path.canonicalize().unwrap_or_else(|_| image.path.clone());
    let label = path.file_name().unwrap_or_default();
    let Storage::Squashfs(region) = &image.root.storage else { return Ok(name(label, path.as_os_str().as_bytes())) };
    let mut superblock = [0; SUPERBLOCK];
    region.read_exact_at(&mut superblock, 0)?;
    Ok(name(label, &superblock))
}

pub fn of_source(source: &Source) -> String {
    name(&source.default_name().unwrap_or_default(), &source.key())
}

/// Only plain characters, since the name ends up in `PATH` and in `#!` lines.
fn name(label: &OsStr, key: &[u8]) -> String {
    let plain =
        |&byte: &u8| if byte.is_ascii_alphanumeric() || b"._-".contains(&byte) { char::from(byte) } else { '_' };
    let stem = Path::new(label).file_stem().unwrap_or_default().as_bytes();
    format!("{}-{:016x}", stem.iter().take(LONGEST_LABEL).map(plain).collect::<String>(), xxh3_64(key))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tags_name_never_changes() {
        let folder = tempfile::tempdir().unwrap();
        let image = Image::open(folder.path()).unwrap();
        for reference in ["docker://ubuntu", "docker://docker.io/library/ubuntu:latest"] {
            assert_eq!(lasting(reference.as_ref(), &image).unwrap(), "ubuntu_latest-4cb0f7999201041c");
        }
    }
}
