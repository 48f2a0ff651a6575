//! Shows the kernel's overlayfs the deletions that fuse-overlayfs and gpurun's server spell as entries `.wh.NAME`.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use nix::sys::stat::{Mode, SFlag, mknod};

use crate::image::layer::{FUSE_OPAQUE, OPAQUE, OPAQUE_ENTRY, WHITEOUT_PREFIX};

struct Listing {
    names: HashSet<OsString>,
    /// The entries `.wh.NAME`, and those of their names that are not there.
    marks: Vec<OsString>,
    deleted: Vec<OsString>,
    is_opaque: bool,
    directories: Vec<OsString>,
}

fn list(directory: &Path) -> io::Result<Listing> {
    let (mut names, mut directories) = (HashSet::new(), Vec::new());
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        directories.extend(entry.file_type()?.is_dir().then(|| entry.file_name()));
        names.insert(entry.file_name());
    }
    let named =
        |mark: &OsString| Some(OsStr::from_bytes(mark.as_bytes().strip_prefix(WHITEOUT_PREFIX.as_bytes())?).to_owned());
    let marks: Vec<OsString> = names.iter().filter(|name| named(name).is_some()).cloned().collect();
    let is_deleted =
        |name: &OsString| !names.contains(name) && named(name).is_none() && Path::new(name).file_name().is_some();
    let deleted = marks.iter().filter_map(named).filter(is_deleted).collect();
    let is_opaque = names.contains(OsStr::new(OPAQUE_ENTRY))
        || xattr::get(directory, FUSE_OPAQUE).is_ok_and(|value| value.is_some_and(|value| value == b"y"));
    Ok(Listing { names, marks, deleted, is_opaque, directories })
}

fn whiteout(path: &Path) -> io::Result<()> {
    Ok(mknod(path, SFlag::S_IFCHR, Mode::empty(), 0)?)
}

/// Rewrites a layer in place. Each step leaves it with the same meaning.
pub fn respell(upper: &Path) -> io::Result<()> {
    let mut pending = vec![upper.to_owned()];
    while let Some(directory) = pending.pop() {
        let (listing, modified) = (list(&directory)?, directory.metadata()?.modified()?);
        if listing.is_opaque {
            xattr::set(&directory, OPAQUE, b"y")?;
        }
        listing.deleted.iter().try_for_each(|name| whiteout(&directory.join(name)))?;
        listing.marks.iter().try_for_each(|mark| fs::remove_file(directory.join(mark)))?;
        if !listing.marks.is_empty() {
            File::open(&directory)?.set_modified(modified)?;
        }
        pending.extend(listing.directories.iter().map(|name| directory.join(name)));
    }
    Ok(())
}

/// For a layer that must not be changed: fills the empty `corrections` with a layer to lie over it, and says whether
/// that holds anything. `below` are the layers under it.
pub fn correct(layer: &Path, below: &[PathBuf], corrections: &Path) -> io::Result<bool> {
    let (mut pending, mut made) = (vec![(PathBuf::new(), below.to_vec(), false)], HashSet::new());
    while let Some((path, below, is_in_opaque)) = pending.pop() {
        let Listing { names, marks, deleted, is_opaque, directories } = list(&layer.join(&path))?;
        let is_opaque = is_in_opaque || is_opaque && path.parent().is_some();
        let mut hidden: HashSet<OsString> = marks.into_iter().chain(deleted).collect();
        if is_opaque {
            let entries = below.iter().filter_map(|lower| fs::read_dir(lower).ok()).flatten().flatten();
            hidden.extend(entries.map(|entry| entry.file_name()).filter(|name| !names.contains(name)));
        }
        if !hidden.is_empty() {
            fs::create_dir_all(corrections.join(&path))?;
            made.extend(path.ancestors().map(Path::to_owned));
            hidden.iter().try_for_each(|name| whiteout(&corrections.join(&path).join(name)))?;
        }
        for name in directories {
            let is_directory = |lower: &PathBuf| lower.symlink_metadata().is_ok_and(|found| found.is_dir());
            let below = below.iter().map(|lower| lower.join(&name)).filter(is_directory).collect();
            pending.push((path.join(name), below, is_opaque));
        }
    }
    // The job sees the highest layer's attributes of a directory.
    for path in &made {
        let (original, copy) = (layer.join(path).metadata()?, File::open(corrections.join(path))?);
        copy.set_modified(original.modified()?).and_then(|()| copy.set_permissions(original.permissions()))?;
    }
    Ok(!made.is_empty())
}
