//! The device nodes that the driver makes on first use.

use std::path::{Path, PathBuf};

use crate::host::devices::Gpu;

const CONTROL_NODE: &str = "/dev/nvidiactl";
const UNIFIED_MEMORY_NODE: &str = "/dev/nvidia-uvm";

pub fn lacks_control() -> bool {
    !Path::new(CONTROL_NODE).exists()
}

pub fn lacks_unified_memory() -> bool {
    !Path::new(UNIFIED_MEMORY_NODE).exists()
}

/// Where only some GPUs lack a node, they were withheld on purpose.
pub fn first_unmade(gpus: &[Gpu]) -> Option<PathBuf> {
    gpus.first().map(Gpu::node).filter(|_| !gpus.iter().any(|gpu| gpu.node().exists()))
}

/// The cause and the remedy, if CUDA will fail for want of a device node.
pub fn missing_node(gpus: &[Gpu]) -> Option<(String, &'static str)> {
    if let Some(node) =
        first_unmade(gpus).or_else(|| (!gpus.is_empty() && lacks_control()).then(|| CONTROL_NODE.into()))
    {
        let cause = format!("{} is missing, so CUDA will find no GPU", node.display());
        return Some((
            cause,
            "ask an administrator to install nvidia-modprobe, or to start nvidia-persistenced at boot",
        ));
    }
    (!gpus.is_empty() && lacks_unified_memory()).then(|| {
        let cause = format!("{UNIFIED_MEMORY_NODE} is missing, so CUDA will fail with error 999");
        (cause, "ask an administrator to install nvidia-modprobe, or to run `nvidia-modprobe -u -c=0` at boot")
    })
}
