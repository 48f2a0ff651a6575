//! Workflow engines that believe they are calling Singularity.

mod command_lines;
mod real;

use crate::store::registry::Registry;
use crate::support::*;

/// A registry on loopback, and the reference of its image with bash.
fn registry_with_bash(scratch: &Scratch) -> (Registry<'_>, String) {
    let script = "umoci init --layout layout; umoci new --image layout:bash
        tar -C $TOOLS/bash -cf layer.tar .; umoci raw add-layer --image layout:bash layer.tar; rm layer.tar";
    scratch.bash(script).run().succeeds();
    let registry = Registry::start(scratch);
    let reference = registry.push("oci:layout:bash", "tools/bash:1");
    (registry, reference)
}
