//! What only the driver knows about the GPUs. Asking takes longer than a whole launch, so a plain launch never does.

use anyhow::{Context, Result};

use super::devices::Gpu;
use super::driver::Driver;
pub use crate::sys::driver::{ComputeMode, GpuState, Survey};
use crate::sys::{child, driver};

/// Without the persistence daemon, waking eight GPUs takes many seconds.
const PATIENCE_SECONDS: u16 = 60;

/// Asks NVML, in a child process. The caller must have one thread.
pub fn survey(driver: &Driver) -> Result<Survey> {
    let library = &driver.library("libnvidia-ml.so.1").context("the driver has no libnvidia-ml.so.1")?.path;
    let survey = child::run_foreign("ask NVML", PATIENCE_SECONDS, || Ok(driver::survey(library)?));
    survey.with_context(|| format!("cannot use {}", library.display()))
}

/// The PCI addresses of the devices that CUDA would show this process, in its order. Only CUDA knows its heuristic.
pub fn cuda_devices(driver: &Driver) -> Result<Vec<String>> {
    let library = &driver.library("libcuda.so.1").context("the driver has no libcuda.so.1")?.path;
    child::run_foreign("ask CUDA", PATIENCE_SECONDS, || driver::cuda_devices(library))
}

impl Survey {
    /// The state of the GPU that is number `index` among those that open.
    pub fn state_of(&self, gpu: &Gpu, index: usize) -> Option<&GpuState> {
        let is_same =
            |state: &&GpuState| state.minor == Some(gpu.minor) || (gpu.uuid.is_some() && state.uuid == gpu.uuid);
        self.gpus.iter().find(is_same).or_else(|| self.gpus.get(index).filter(|state| state.minor.is_none()))
    }
}
