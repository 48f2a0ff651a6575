//! The current directory: whether to bind it, and where the command starts.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::mount::{Access, Mount, Source};
use super::{binds, tidy};
use crate::format::tree::Tree;
use crate::image;
use crate::request::launch::FileRequest;
use crate::request::settings::folders;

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
    pub fn new(files: &FileRequest, home: &Path) -> StartDirectory {
        match &files.start_directory {
            Some(chosen) => StartDirectory::Chosen(Path::new("/").join(chosen)),
            None if files.is_contained => StartDirectory::Usual { wanted: vec![home.into()], home: home.into() },
            None => StartDirectory::Usual { wanted: current_names(), home: home.into() },
        }
    }
}

pub fn plan(files: &FileRequest, home: &Path, tree: &dyn Tree, mounts: &mut Vec<Mount>) -> StartDirectory {
    if !files.is_contained && !files.leaves_out("cwd") {
        for name in current_names().into_iter().rev() {
            if is_worth_binding(&name, tree, mounts) {
                // Before the binds into it, which it would hide.
                let position = mounts.iter().position(|mount| mount.target.starts_with(&name));
                let bind = Mount::bind(&name, &name, Access::ReadWrite, "current directory").optional();
                let after_parents =
                    mounts.iter().rposition(|mount| name.starts_with(&mount.target)).map_or(0, |index| index + 1);
                mounts.insert(position.unwrap_or(mounts.len()).max(after_parents), bind);
            }
        }
    }
    StartDirectory::new(files, home)
}

/// The name that the shell shows, then the one without links if that differs.
fn current_names() -> Vec<PathBuf> {
    let Ok(physical) = std::env::current_dir() else { return Vec::new() };
    let identity = |path: &Path| std::fs::metadata(path).ok().map(|metadata| (metadata.dev(), metadata.ino()));
    let logical = folders::absolute_variable("PWD").map(|logical| tidy(&logical));
    let logical = logical
        .filter(|logical| *logical != physical && identity(logical).is_some_and(|it| Some(it) == identity(&physical)));
    logical.into_iter().chain([physical]).collect()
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
