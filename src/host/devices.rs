//! The node's NVIDIA GPUs, from their device nodes and procfs. Nothing here enters the driver.

use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::unistd::{AccessFlags, access};

use super::{entries, kernel_value};

const WSL_NODE: &str = "/dev/dxg";
const AMD_NODE: &str = "/dev/kfd";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Gpu {
    /// The N of `/dev/nvidiaN`, which is not CUDA's index.
    pub minor: u32,
    /// As the driver names it: `NVIDIA H100 80GB HBM3`.
    pub model: Option<String>,
    /// With its `GPU-` prefix. procfs does not know it before the GPU's first use.
    pub uuid: Option<String>,
    pub bus: Option<String>,
    /// This process may open it. CUDA counts only such GPUs.
    pub is_open: bool,
}

impl Gpu {
    pub fn node(&self) -> PathBuf {
        format!("/dev/nvidia{}", self.minor).into()
    }
}

/// Every GPU that has a device node or a procfs entry, in PCI order.
pub fn gpus() -> Vec<Gpu> {
    gpus_with(&nodes())
}

/// The same, for a caller that has the [`nodes`].
pub fn gpus_with(nodes: &[PathBuf]) -> Vec<Gpu> {
    let mut folders: Vec<PathBuf> = entries("/proc/driver/nvidia/gpus").collect();
    folders.sort();
    let mut gpus: Vec<Gpu> = folders.iter().zip(0..).filter_map(|(folder, place)| describe(folder, place)).collect();
    for node in nodes {
        let minor = node.to_str().and_then(|node| node.strip_prefix("/dev/nvidia")?.parse().ok());
        if let Some(minor) = minor.filter(|&minor| gpus.iter().all(|gpu| gpu.minor != minor)) {
            gpus.push(Gpu { minor, ..Gpu::default() });
        }
    }
    // A device cgroup answers `access` as it does `open`.
    let answers: Vec<_> = gpus.iter().map(|gpu| access(&gpu.node(), AccessFlags::R_OK | AccessFlags::W_OK)).collect();
    // On a node that has just booted, the first use makes the nodes.
    let are_unmade = answers.iter().all(|&answer| answer == Err(Errno::ENOENT));
    for (gpu, answer) in gpus.iter_mut().zip(answers) {
        gpu.is_open = are_unmade || answer.is_ok();
    }
    // Sites make spare nodes, which lead nowhere and must not shift the indices of real GPUs.
    gpus.sort_by_key(|gpu| (gpu.bus.is_none(), gpu.bus.clone(), gpu.minor));
    gpus
}

pub fn open_only(gpus: &[Gpu]) -> Vec<Gpu> {
    gpus.iter().filter(|gpu| gpu.is_open).cloned().collect()
}

/// The node has GPUs that [`gpus`] cannot count, and that obey `CUDA_VISIBLE_DEVICES` too: AMD's, or any under WSL.
pub fn has_uncounted() -> bool {
    [WSL_NODE, AMD_NODE].iter().any(|node| Path::new(node).exists())
}

/// Everything under `/dev` that belongs to the driver.
pub fn nodes() -> Vec<PathBuf> {
    let is_ours =
        |path: &PathBuf| path.to_str().is_some_and(|path| path.starts_with("/dev/nvidia") || path == WSL_NODE);
    let mut nodes: Vec<PathBuf> = entries("/dev").filter(is_ours).collect();
    nodes.sort();
    nodes
}

fn describe(folder: &Path, place: u32) -> Option<Gpu> {
    let mut gpu = parse_information(&kernel_value(folder.join("information"))?, place);
    gpu.bus = gpu.bus.or_else(|| Some(folder.file_name()?.to_string_lossy().into_owned()));
    Some(gpu)
}

/// The oldest drivers give no minor, which is then taken to follow the PCI order.
fn parse_information(text: &str, place: u32) -> Gpu {
    let field = |key: &str| {
        let (_, value) = text.lines().filter_map(|line| line.split_once(':')).find(|(name, _)| name.trim() == key)?;
        Some(value.trim().to_owned()).filter(|value| !value.is_empty() && !value.contains('?') && value != "Unknown")
    };
    Gpu {
        minor: field("Device Minor").and_then(|minor| minor.parse().ok()).unwrap_or(place),
        model: field("Model"),
        uuid: field("GPU UUID"),
        bus: field("Bus Location"),
        is_open: false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn procfs_fields_are_split_at_the_first_colon_and_unknown_ones_dropped() {
        let text = "Model: \t\t NVIDIA A100 80GB PCIe\nGPU UUID: \t GPU-????????-????\nBus Location: \t 0000:06:00.0\n\
                    Device Minor: \t 3\n";
        let model = Some("NVIDIA A100 80GB PCIe".into());
        let expected = Gpu { minor: 3, model, uuid: None, bus: Some("0000:06:00.0".into()), is_open: false };
        assert_eq!(parse_information(text, 0), expected);
    }
}
