//! Configuration of GPUs and hooks.

use std::path::PathBuf;

/// The `[gpu]` table.
#[derive(Clone, Debug, Default, serde::Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct GpuSettings {
    /// Searched for the driver first: a root file system, an installation prefix, or the libraries' own folder.
    pub driver_root: Option<PathBuf>,
    /// What a job sees when its scheduler granted it no GPU.
    pub without_grant: WithoutGrant,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum WithoutGrant {
    #[default]
    None,
    /// For a site whose scheduler does not hand out GPUs.
    All,
}

/// The `[hooks]` table.
#[derive(Clone, Debug, Default, serde::Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct HookSettings {
    /// Applied whatever their conditions, like `--hook`.
    pub enable: Vec<String>,
    /// Never applied, like `--no-hook`.
    pub disable: Vec<String>,
}
