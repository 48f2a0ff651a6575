//! Configuration of what gpurun keeps to start faster.

/// The `[speed]` table.
#[derive(Clone, Debug, Default, serde::Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct SpeedSettings {}

impl SpeedSettings {
    /// The user's folder for bulky data on this node's own disk. It need not exist: see `folders::make_private`.
    pub fn node_cache(&self) -> std::path::PathBuf {
        format!("/var/tmp/gpurun-{}", nix::unistd::geteuid()).into()
    }
}
