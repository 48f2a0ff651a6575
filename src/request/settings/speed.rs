//! Configuration of what gpurun keeps to start faster.

use std::path::PathBuf;

use super::folders;
use crate::request::variables;

const DEFAULT_NODE_CACHE_MIB: u64 = 8192;

/// The `[speed]` table. The variable `GPURUN_<KEY>` overrides each key.
#[derive(Clone, Debug, Default, serde::Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct SpeedSettings {
    learn: Option<bool>,
    prefetch: Option<bool>,
    /// Each user gets a private folder in this one.
    node_cache: Option<PathBuf>,
    node_cache_mib: Option<u64>,
    #[serde(skip)]
    is_cache_disabled: bool,
}

impl SpeedSettings {
    /// Whether profiles and decompressed blocks are kept and used.
    pub fn learns(&self) -> bool {
        let is_disabled = self.is_cache_disabled || switch("DISABLE_CACHE") == Some(true);
        !is_disabled && switch("LEARN").or(self.learn).unwrap_or(true)
    }

    /// For `--disable-cache`.
    pub fn stop_learning(&mut self) {
        self.is_cache_disabled = true;
    }

    /// Whether the server reads ahead of the job.
    pub fn prefetches(&self) -> bool {
        switch("PREFETCH").or(self.prefetch).unwrap_or(true)
    }

    /// The place that the site or the user chose for bulky data, if they did.
    pub fn chosen_node_cache(&self) -> Option<PathBuf> {
        folders::absolute_variable("GPURUN_NODE_CACHE")
            .or_else(|| self.node_cache.clone().filter(|path| path.is_absolute()))
    }

    /// The most bytes of decompressed blocks that one user keeps on a node.
    pub fn node_cache_limit(&self) -> u64 {
        let variable = || variables::value("NODE_CACHE_MIB")?.to_str()?.parse().ok();
        variable().or(self.node_cache_mib).unwrap_or(DEFAULT_NODE_CACHE_MIB).saturating_mul(1 << 20)
    }
}

/// These only tune speed, so a value that makes no sense is passed over.
fn switch(name: &str) -> Option<bool> {
    variables::switch(name).ok().flatten()
}
