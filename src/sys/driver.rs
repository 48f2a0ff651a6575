//! Calls into the NVIDIA driver's libraries. They start threads, so call them only in a child of the launcher.

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::path::Path;

use anyhow::ensure;
use nvml_wrapper::enum_wrappers::device::ComputeMode as NvmlMode;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Survey {
    /// The driver's CUDA version, as major and minor.
    pub cuda: Option<(u32, u32)>,
    /// The GPUs that this process may open, in PCI order.
    pub gpus: Vec<GpuState>,
}

/// Old drivers, MIG and virtual GPUs leave some of this unanswered.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct GpuState {
    pub minor: Option<u32>,
    pub uuid: Option<String>,
    pub model: Option<String>,
    pub capability: Option<(u32, u32)>,
    pub mode: Option<ComputeMode>,
    pub has_mig: bool,
    pub compute_processes: Option<u32>,
    pub memory_used: Option<u64>,
    pub memory_total: Option<u64>,
    pub percent_busy: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ComputeMode {
    Default,
    Exclusive,
    Prohibited,
}

pub fn survey(library: &Path) -> Result<Survey, NvmlError> {
    let nvml = Nvml::builder().lib_path(library.as_os_str()).init()?;
    let cuda = nvml.sys_cuda_driver_version().ok().map(|version| (version as u32 / 1000, version as u32 % 1000 / 10));
    let devices = (0..nvml.device_count()?).filter_map(|index| nvml.device_by_index(index).ok());
    Ok(Survey { cuda, gpus: devices.map(|device| state(&device)).collect() })
}

fn state(device: &Device) -> GpuState {
    let memory = device.memory_info().ok();
    GpuState {
        minor: device.minor_number().ok(),
        uuid: device.uuid().ok(),
        model: device.name().ok(),
        capability: device.cuda_compute_capability().ok().map(|found| (found.major as u32, found.minor as u32)),
        mode: device.compute_mode().ok().map(|mode| match mode {
            NvmlMode::Default => ComputeMode::Default,
            NvmlMode::ExclusiveThread | NvmlMode::ExclusiveProcess => ComputeMode::Exclusive,
            NvmlMode::Prohibited => ComputeMode::Prohibited,
        }),
        has_mig: device.mig_mode().is_ok_and(|mode| mode.current == 1),
        compute_processes: device.running_compute_processes_count().ok(),
        memory_used: memory.as_ref().map(|memory| memory.used),
        memory_total: memory.as_ref().map(|memory| memory.total),
        percent_busy: device.utilization_rates().ok().map(|rates| rates.gpu),
    }
}

/// The PCI addresses of the devices that CUDA shows this process, in CUDA's order.
pub fn cuda_devices(libcuda: &Path) -> anyhow::Result<Vec<String>> {
    let succeeds = |status: c_int| {
        ensure!(status == 0, "CUDA gives error {status}");
        Ok(())
    };
    // SAFETY: the library is the driver's, the signatures are those of cuda.h, and each pointer is to a live value of
    // the size that the call takes or is told.
    unsafe {
        // Its threads run on, so it must stay loaded.
        let cuda = std::mem::ManuallyDrop::new(libloading::Library::new(libcuda)?);
        let start = cuda.get::<unsafe extern "C" fn(c_uint) -> c_int>(b"cuInit")?;
        let get = cuda.get::<unsafe extern "C" fn(*mut c_int, c_int) -> c_int>(b"cuDeviceGet")?;
        let address = cuda.get::<unsafe extern "C" fn(*mut c_char, c_int, c_int) -> c_int>(b"cuDeviceGetPCIBusId")?;
        succeeds(start(0))?;
        let (mut buses, mut device, mut text) = (Vec::new(), 0, [0u8; 32]);
        while get(&mut device, buses.len() as c_int) == 0 {
            succeeds(address(text.as_mut_ptr().cast(), text.len() as c_int, device))?;
            buses.push(CStr::from_bytes_until_nul(&text)?.to_str()?.to_owned());
        }
        Ok(buses)
    }
}
