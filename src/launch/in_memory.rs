//! Extracts images into the job's memory, on a node without FUSE whose disk must not or cannot keep them.
//!
//! Nothing of ours outlives a job to clean a disk, but a tmpfs goes with its last process, however that ends.

use std::path::{Path, PathBuf};

use anyhow::Result;
use nix::mount::MsFlags;

use super::staging;
use crate::host::memory::Limit;
use crate::image::Volume;
use crate::report::{self, Message, message};

#[derive(Default)]
pub struct InMemory {
    volumes: Vec<Volume>,
    /// What the job's memory limit leaves, so that an image which is too large gives an error and not a kill.
    room: Option<u64>,
}

impl InMemory {
    /// Runs on the host. Returns where the volume will be in the staging area.
    pub fn add(&mut self, volume: &Volume) -> PathBuf {
        self.room = Limit::of_job().map(|limit| limit.headroom().max(1));
        self.volumes.push(volume.clone());
        directory(self.volumes.len() - 1)
    }

    pub fn identities(&self) -> Vec<Option<String>> {
        self.volumes.iter().map(Volume::identity).collect()
    }

    /// Call it in the part of the staging area that ranks share, so that they have one copy.
    pub fn extract(&self) -> Result<()> {
        if self.volumes.is_empty() {
            return Ok(());
        }
        let size = self.room.map(|room| format!(",size={room}")).unwrap_or_default();
        std::fs::create_dir(FOLDER)?;
        staging::mount_kernel("tmpfs", FOLDER.as_ref(), MsFlags::MS_NODEV, &format!("mode=755{size}"))?;
        for (index, volume) in self.volumes.iter().enumerate() {
            let path = volume.path.display();
            report::note(format_args!("running without FUSE: extracting {path} into memory"));
            std::fs::create_dir(directory(index))?;
            volume.extract_into(&directory(index)).map_err(|error| explain(volume, error))?;
        }
        Ok(())
    }
}

const FOLDER: &str = "/extracted";

fn directory(index: usize) -> PathBuf {
    Path::new(FOLDER).join(index.to_string())
}

fn explain(volume: &Volume, error: anyhow::Error) -> Message {
    let failure = message!("cannot extract {} into memory", volume.path.display()).because(error);
    match (failure.is_lack_of_room(), volume.is_data) {
        (true, true) => {
            failure.hint("ask for more memory; or set GPURUN_KEEP_DATA=1, if it may stay on the node's disk")
        }
        (true, false) => failure.hint("ask for more memory, or make room in the node cache"),
        (false, _) => failure,
    }
}
