//! Facts about the node.

pub mod devices;
pub mod driver;
pub mod libraries;
pub mod namespaces;
pub mod nvml;

use std::path::{Path, PathBuf};

use nix::unistd::{AccessFlags, access};

pub fn name() -> String {
    nix::unistd::gethostname().map_or_else(|_| "this node".into(), |name| name.to_string_lossy().into_owned())
}

/// The trimmed text of one of the kernel's small files.
fn kernel_value(path: impl AsRef<Path>) -> Option<String> {
    Some(String::from_utf8_lossy(&std::fs::read(path).ok()?).trim().to_owned())
}

/// The paths in a directory, in no order. One that cannot be listed has none.
fn entries(directory: impl AsRef<Path>) -> impl Iterator<Item = PathBuf> {
    std::fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// The absolute directories in a variable such as `PATH`.
fn search_path(variable: &str) -> Vec<PathBuf> {
    std::env::split_paths(&std::env::var_os(variable).unwrap_or_default()).filter(|path| path.is_absolute()).collect()
}

fn is_program(path: &Path) -> bool {
    access(path, AccessFlags::X_OK).is_ok() && path.is_file()
}

/// Looks on `PATH`, then in the system's folders: a workflow engine may have emptied the environment.
pub fn find_program(name: &str) -> Option<PathBuf> {
    let directories = search_path("PATH").into_iter().chain(["/usr/bin", "/usr/sbin"].map(PathBuf::from));
    directories.map(|directory| directory.join(name)).find(|path| is_program(path))
}
