//! What `%post` and `%test` get in place of the host's: temporary folders, and the files that name hosts.
//!
//! The temporary folders are the image's own, so that a script finds there what `%files` copied.

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::Request;
use super::sandbox::Sandbox;
use crate::sys::file::remove_tree;

const TEMPORARY: [&str; 2] = ["/tmp", "/var/tmp"];
pub const NETWORK_FILES: [&str; 2] = ["/etc/hosts", "/etc/resolv.conf"];

/// What the temporary folders held before the scripts ran.
pub struct Temporary(Vec<(PathBuf, HashSet<PathBuf>)>);

impl Temporary {
    pub fn note(sandbox: &Sandbox) -> Temporary {
        Temporary(folders(sandbox).map(|(_, folder)| (folder.clone(), entries(&folder).collect())).collect())
    }

    /// Removes what the scripts added. They may have put a link in a folder's place.
    pub fn clear(&self, sandbox: &Sandbox) -> Result<()> {
        for (folder, before) in self.0.iter().filter(|(folder, _)| folders(sandbox).any(|(_, it)| it == *folder)) {
            for path in entries(folder).filter(|path| !before.contains(path)) {
                remove_tree(&path).with_context(|| format!("cannot remove {}", path.display()))?;
            }
        }
        Ok(())
    }
}

/// Each with its place on the host. A link that leads to a folder with another use does not count.
fn folders(sandbox: &Sandbox) -> impl Iterator<Item = (&'static str, PathBuf)> {
    let located = TEMPORARY.into_iter().filter_map(|path| Some((path, sandbox.locate(path).ok()?)));
    located.filter(|(_, folder)| folder.ends_with("tmp") && *folder != sandbox.root && folder.is_dir())
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path())
}

/// The launch flags that keep the temporary folders writable in a read-only image.
pub fn temporary_mounts(sandbox: &Sandbox, request: &Request) -> Vec<OsString> {
    let mut folders: Vec<_> = folders(sandbox).collect();
    // One may be a link to the other.
    let bound: Vec<_> = folders.iter().filter(|(path, _)| is_bound(path, request)).map(|it| it.1.clone()).collect();
    folders.dedup_by(|one, other| one.1 == other.1);
    folders.iter().filter(|(_, folder)| !bound.contains(folder)).map(|(path, folder)| mount(folder, path)).collect()
}

/// The launch flags that mount fresh copies of the host's files, which are made in `workspace`.
pub fn network_mounts(workspace: &Path, request: &Request) -> Result<Vec<OsString>> {
    let mut mounts = Vec::new();
    for path in NETWORK_FILES.into_iter().filter(|path| !is_bound(path, request)) {
        let copy = workspace.join(Path::new(path).file_name().unwrap_or_default());
        fs::write(&copy, fs::read(path).unwrap_or_default())
            .with_context(|| format!("cannot write {}", copy.display()))?;
        mounts.push(mount(&copy, path));
    }
    Ok(mounts)
}

/// Whether the user brings the path in, or a folder above it.
pub fn is_bound(path: &str, request: &Request) -> bool {
    request.binds.iter().any(|bind| bind.target() != "/" && Path::new(path).starts_with(bind.target()))
}

/// `--mount` takes a line of CSV, which can hold any path.
fn mount(source: &Path, target: &str) -> OsString {
    let quoted = source.as_os_str().as_bytes().split(|&byte| byte == b'"').collect::<Vec<_>>().join(&b"\"\""[..]);
    OsString::from_vec([b"--mount=type=bind,\"source=", &quoted[..], b"\",destination=", target.as_bytes()].concat())
}
