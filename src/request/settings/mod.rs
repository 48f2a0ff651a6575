//! The site's and the user's configuration.

pub mod folders;
pub mod gpu;
pub mod registry;
pub mod speed;

use std::path::PathBuf;

/// The user's file laid over the site's, key by key.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub gpu: gpu::GpuSettings,
    pub hooks: gpu::HookSettings,
    pub registry: registry::RegistrySettings,
    pub speed: speed::SpeedSettings,
    /// The site's configuration folder, then the user's. They need not exist.
    pub folders: Vec<PathBuf>,
    /// The files that were read.
    pub files: Vec<PathBuf>,
}
