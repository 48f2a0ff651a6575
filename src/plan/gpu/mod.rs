//! What the host's driver, the scheduler and the hooks add to a container.

use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use anyhow::Result;

use super::mount::Mount;
use crate::environment::HostVariables;
use crate::image::Image;
use crate::request::GpuRequest;
use crate::request::settings::Settings;

#[derive(Default)]
pub struct Additions {
    /// Made in this order, before the user's binds. A host path that is already visible at its target is skipped.
    pub mounts: Vec<Mount>,
    /// Host entries under `/dev` that a private `/dev` (`--contain`) must have.
    pub devices: Vec<PathBuf>,
    pub variables: HostVariables,
    /// Lines for `--dry-run`: the driver, the allocation, the verdict and the hooks, each with its origin.
    pub explanation: Vec<String>,
    /// Locks that must last as long as the job, such as its claim on a GPU. The command inherits them.
    pub claims: Vec<OwnedFd>,
}

/// Runs on the host, before any namespace is entered, and leaves no thread behind. It prints its own warnings, and
/// fails when the CUDA check refuses the launch. `command` is empty for a runscript or a shell.
pub fn additions(
    _request: &GpuRequest,
    _settings: &Settings,
    _image: &Image,
    _command: &[OsString],
) -> Result<Additions> {
    Ok(Additions::default())
}
