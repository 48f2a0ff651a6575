//! The current directory: whether to bind it, and where the command starts.

use std::path::{Path, PathBuf};

use super::binds;
use super::mount::{Access, Mount, Source};
use crate::format::tree::Tree;
use crate::image;
use crate::request::launch::FileRequest;

/// Binding one of these would hide the image's own.
const SYSTEM_DIRECTORIES: [&str; 10] = ["/", "/etc", "/bin", "/sbin", "/lib", "/lib64", "/usr", "/var", "/opt", "/mnt"];
const KERNEL_DIRECTORIES: [&str; 3] = ["/sys", "/proc", "/dev"];

pub enum StartDirectory {
    /// `--cwd`: the launch fails without it.
    Chosen(PathBuf),
    /// The first of `wanted` that exists, or else the home, with a warning.
    Usual { wanted: Vec<PathBuf>, home: PathBuf },
}

impl StartDirectory {
    pub fn new(files: &FileRequest, current: &[PathBuf], home: &Path) -> StartDirectory {
        match &files.start_directory {
            Some(chosen) => StartDirectory::Chosen(Path::new("/").join(chosen)),
            None if files.is_contained => StartDirectory::Usual { wanted: vec![home.into()], home: home.into() },
            None => StartDirectory::Usual { wanted: current.to_vec(), home: home.into() },
        }
    }
}

/// Binds the current directory unless it is in view. The last `user_binds` of the mounts are the user's.
pub fn bind_current(
    files: &FileRequest,
    current: &[PathBuf],
    tree: &dyn Tree,
    mounts: &mut Vec<Mount>,
    user_binds: usize,
) {
    if files.is_contained || files.leaves_out("cwd") {
        return;
    }
    for name in current.iter().rev() {
        if is_worth_binding(name, tree, mounts) {
            // Before the user's binds, which may lead into it. After ours, whose mount points must not land on the host.
            let bind = Mount::bind(name, name, Access::ReadWrite, "current directory").optional();
            mounts.insert(mounts.len() - user_binds, bind);
        }
    }
}

fn is_worth_binding(name: &Path, tree: &dyn Tree, mounts: &[Mount]) -> bool {
    if SYSTEM_DIRECTORIES.map(Path::new).contains(&name)
        || KERNEL_DIRECTORIES.iter().any(|kernel| name.starts_with(kernel))
    {
        return false;
    }
    match binds::covering(mounts, name) {
        Some(mount) => matches!(mount.source, Source::Throwaway),
        // If the image links the name to a directory of its own, that directory stays.
        None => image::resolve(tree, name).is_ok_and(|found| found.path == name || found.node.is_none()),
    }
}
