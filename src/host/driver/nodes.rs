//! The device nodes that the driver makes on first use.
//!
//! libcuda does that through the setuid `nvidia-modprobe`. Setuid has no effect inside a user namespace, so gpurun runs
//! the program before it enters one.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use super::Driver;
use crate::host::devices::{self, Gpu};

const UNIFIED_MEMORY_NODE: &str = "/dev/nvidia-uvm";

impl Driver {
    /// The node's GPUs, after any missing device nodes have been asked for. [`missing_node`] tells whether that worked.
    pub fn wake_gpus(&self) -> Vec<Gpu> {
        let gpus = devices::gpus();
        let Some(program) = missing_node(&gpus).and_then(|_| self.find_program("nvidia-modprobe")) else { return gpus };
        let run = |arguments: &[&str]| {
            let _ = Command::new(&program).args(arguments).stdin(Stdio::null()).stdout(Stdio::null()).status();
        };
        if !Path::new(UNIFIED_MEMORY_NODE).exists() {
            run(&["-u", "-c=0"]);
        }
        if first_unmade(&gpus).is_some() {
            gpus.iter().for_each(|gpu| run(&[&format!("-c={}", gpu.minor)]));
        }
        devices::gpus()
    }
}

/// Where only some GPUs lack a node, they were withheld on purpose.
fn first_unmade(gpus: &[Gpu]) -> Option<PathBuf> {
    gpus.first().map(Gpu::node).filter(|_| !gpus.iter().any(|gpu| gpu.node().exists()))
}

/// The cause and the remedy, if CUDA will fail for want of a device node.
pub fn missing_node(gpus: &[Gpu]) -> Option<(String, &'static str)> {
    if let Some(node) = first_unmade(gpus) {
        let cause = format!("{} is missing, so CUDA will find no GPU", node.display());
        return Some((
            cause,
            "ask an administrator to install nvidia-modprobe, or to start nvidia-persistenced at boot",
        ));
    }
    (!gpus.is_empty() && !Path::new(UNIFIED_MEMORY_NODE).exists()).then(|| {
        let cause = format!("{UNIFIED_MEMORY_NODE} is missing, so CUDA will fail with error 999");
        (cause, "ask an administrator to install nvidia-modprobe, or to run `nvidia-modprobe -u -c=0` at boot")
    })
}
