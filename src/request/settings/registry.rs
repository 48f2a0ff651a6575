//! Configuration of registries.

use std::collections::BTreeMap;

use serde::Deserialize;

/// The `[registry]` table.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct RegistrySettings {
    /// By registry, the servers to try before it.
    pub mirrors: BTreeMap<String, Mirrors>,
    /// A registry that has mirrors is never asked itself.
    pub mirrors_only: bool,
    /// Registries that may speak plain HTTP.
    pub insecure: Vec<String>,
    /// For how many seconds a launch trusts the latest answer about a cached tag.
    pub recheck_seconds: u64,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(untagged, expecting = "a mirror's address, or a list of them; the registry's name must be in quotes")]
pub enum Mirrors {
    One(String),
    Several(Vec<String>),
}

impl Mirrors {
    pub fn as_slice(&self) -> &[String] {
        match self {
            Mirrors::One(address) => std::slice::from_ref(address),
            Mirrors::Several(addresses) => addresses,
        }
    }
}
