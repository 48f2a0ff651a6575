//! Volumes as plain directories, for nodes without FUSE.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::extraction::extract_and_count;
use super::layer::Layer;
use super::{Storage, Volume};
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
        extracted::obtain(settings, &identity, &self.path, |directory| self.extract_into(directory))
    }

    /// Fills an empty directory, and returns the least count of entries that it then has.
    pub fn extract_into(&self, directory: &Path) -> Result<u64> {
        let task = Task::start("extracting", None);
        extract_and_count(&Layer(self.open()?.0), directory, &mut |bytes| task.advance(bytes))
    }
}
