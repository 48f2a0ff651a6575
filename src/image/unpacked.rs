//! Volumes as plain directories, for nodes without FUSE.

use std::path::PathBuf;

use anyhow::{Context, Result};

use super::layer::Layer;
use super::{Storage, Volume, extract};
use crate::cache::extracted;
use crate::report::progress::Task;
use crate::request::settings::speed::SpeedSettings;

impl Volume {
    /// A directory with this volume's content. It is extracted once, into the node cache.
    pub fn extracted(&self, settings: &SpeedSettings) -> Result<PathBuf> {
        if matches!(self.storage, Storage::Directory) {
            return Ok(self.path.clone());
        }
        let identity = self.identity().with_context(|| format!("cannot read {}", self.path.display()))?;
        extracted::obtain(settings, &identity, &self.path, |directory| {
            let task = Task::start("extracting", None);
            extract(&Layer(self.tree()?), directory, &mut |bytes| task.advance(bytes))
        })
    }
}
