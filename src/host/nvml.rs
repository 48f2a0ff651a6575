//! What only the driver knows about the GPUs. Asking takes longer than a whole launch, so a plain launch never does.

use std::io::{Read, pipe};
use std::os::fd::{AsFd, AsRawFd};

use anyhow::{Context, Result, anyhow, bail};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{Signal, kill};

use super::devices::Gpu;
use super::driver::Driver;
pub use crate::sys::driver::{ComputeMode, GpuState, Survey};
use crate::sys::{driver, process};

/// Without the persistence daemon, waking eight GPUs takes many seconds.
const PATIENCE_MILLISECONDS: u16 = 60_000;

/// Asks NVML, in a child process. The caller must have one thread.
pub fn survey(driver: &Driver) -> Result<Survey> {
    let library = &driver.library("libnvidia-ml.so.1").context("the driver has no libnvidia-ml.so.1")?.path;
    let (mut reader, writer) = pipe()?;
    let child = process::spawn(move || {
        // NVML prints some complaints on standard output, which belongs to the job.
        process::release_descriptors(&[writer.as_raw_fd()]);
        let answer = driver::survey(library).map_err(|error| error.to_string());
        serde_json::to_writer(&writer, &answer).is_err().into()
    })?;
    if poll(&mut [PollFd::new(reader.as_fd(), PollFlags::POLLIN)], PATIENCE_MILLISECONDS) == Ok(0) {
        // A process that is stuck in the driver cannot be reaped either.
        let _ = kill(child, Signal::SIGKILL);
        bail!("{} gave no answer for a minute", library.display());
    }
    let mut answer = Vec::new();
    reader.read_to_end(&mut answer)?;
    let status = process::wait(child)?;
    serde_json::from_slice::<Result<Survey, String>>(&answer)
        .unwrap_or_else(|_| Err(format!("it crashed with status {status}")))
        .map_err(|cause| anyhow!("cannot use {}: {cause}", library.display()))
}

impl Survey {
    /// The state of the GPU that is number `index` among those that open.
    pub fn state_of(&self, gpu: &Gpu, index: usize) -> Option<&GpuState> {
        let is_same =
            |state: &&GpuState| state.minor == Some(gpu.minor) || (gpu.uuid.is_some() && state.uuid == gpu.uuid);
        self.gpus.iter().find(is_same).or_else(|| self.gpus.get(index).filter(|state| state.minor.is_none()))
    }
}
