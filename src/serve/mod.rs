//! Serves image file systems over FUSE, from a process of its own.

use std::ffi::OsString;
use std::os::fd::RawFd;
use std::path::{Path, PathBuf};

use anyhow::Result;
use nix::unistd::Pid;

use crate::image::Volume;
use crate::request::settings::Settings;

/// One file system to serve.
pub struct Export {
    pub volume: Volume,
    /// Mount points that the volume lacks. Each path is absolute and free of links; missing parents are implied.
    pub stubs: Vec<Stub>,
    /// Overlayfs will stack it, and needs its whiteouts and extended attributes.
    pub is_layer: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stub {
    pub path: PathBuf,
    pub is_directory: bool,
}

/// Work that runs on a thread of the server's process. The process ends when this has returned and every mount is gone.
pub struct Companion {
    /// The descriptors that `run` owns.
    pub descriptors: Vec<RawFd>,
    pub run: Box<dyn FnOnce(Control) + Send>,
}

/// The companion's handle on the server.
pub struct Control;

impl Control {
    /// Lets the server use the CPUs of a rank that has joined.
    pub fn welcome(&self, _rank: Pid) {}
}

/// The launcher's handle on a server whose file systems are not all mounted. If it is dropped, the server exits.
pub struct Server;

/// Whether `/dev/fuse` can be opened.
pub fn is_available() -> bool {
    false
}

impl Server {
    /// Opens `/dev/fuse` and detaches the server. Call it in the container's user namespace and the host's mount
    /// namespace. `exports` may be empty. `workload` is the command, which keys what is learnt about the image.
    pub fn start(
        _exports: Vec<Export>,
        _workload: &[OsString],
        _settings: &Settings,
        _companion: Option<Companion>,
    ) -> Result<Server> {
        anyhow::bail!("cannot serve images yet")
    }

    /// Mounts export `index` on the directory `at`. The mount answers requests when this returns.
    pub fn mount(&mut self, _index: usize, _at: &Path) -> Result<()> {
        Ok(())
    }

    /// Lets go of `/dev/fuse`, once every export is mounted, and starts to prefetch what the command read last time.
    /// At this point `/` is a staging area with no `/proc` or `/dev`, and the mounts are still where they were made.
    pub fn release(self) -> Result<()> {
        Ok(())
    }
}
