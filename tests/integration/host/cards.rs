//! Which card a number means, and what a freshly booted node and an older kernel need.

use super::node::{MODEL, Node, VERSION, require_node};
use crate::support::*;

const SHOW: &str = "$GLIBC show CUDA_VISIBLE_DEVICES CUDA_DEVICE_ORDER";
/// The driver does not support it, so the check names it if it is the job's.
const OLD: &str = "Tesla K80";

/// A slow card comes before a fast one on the bus.
fn mixed() -> Node {
    let node = Node::with_gpus(2);
    node.scratch.bash(format!("sed -i 's/{MODEL}/{OLD}/' proc/nvidia/gpus/*:00:00.0/information")).run().succeeds();
    node.add_root();
    node.add_library("root/usr/lib/libcudart.so.12.2.140", "libcudart.so.12", "image", &[]);
    node
}

fn judges_the_old_card(node: &Node, variables: &str, flags: &str) -> bool {
    let script =
        format!("BUSES=$(ls proc/nvidia/gpus | xargs) {variables} gpurun --dry-run --cuda-check=warn {flags} root sh");
    let outcome = node.run(&script);
    outcome.succeeds().stdout.contains(OLD)
}

#[test]
fn on_a_mixed_node_the_check_judges_the_card_that_cuda_will_use() {
    require_node!();
    let node = mixed();
    let soname = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"].map(String::from);
    node.compile(&format!("local/nvidia/lib64/libcuda.so.{VERSION}"), "cuda.c", &soname);
    for (variables, flags, expected) in [
        ("CUDA_VISIBLE_DEVICES=0", "", false),
        ("CUDA_VISIBLE_DEVICES=1", "", true),
        ("CUDA_VISIBLE_DEVICES=0 CUDA_DEVICE_ORDER=PCI_BUS_ID", "", true),
        ("CUDA_VISIBLE_DEVICES=0,1", "--gpus 0", false),
        ("CUDA_VISIBLE_DEVICES=0,1", "--gpus 1", true),
        ("", "--gpus 0", true),
        ("", "--gpus 0 --env CUDA_DEVICE_ORDER=FASTEST_FIRST", false),
    ] {
        assert_eq!(judges_the_old_card(&node, variables, flags), expected, "{variables} {flags}");
    }
    // The old card is busy, and is CUDA's number 1.
    let script =
        format!("BUSES=$(ls proc/nvidia/gpus | xargs) FAKE_GPUS=bi CUDA_VISIBLE_DEVICES=0,1 gpurun --gpus auto {SHOW}");
    node.run(&script).prints("CUDA_VISIBLE_DEVICES=<0>\nCUDA_DEVICE_ORDER unset\n");
}

#[test]
fn where_cuda_does_not_tell_its_order_no_card_is_guessed() {
    require_node!();
    let node = mixed();
    assert!(!judges_the_old_card(&node, "CUDA_VISIBLE_DEVICES=0", ""));
    assert!(judges_the_old_card(&node, "CUDA_VISIBLE_DEVICES=1,0", ""));
    node.run("CUDA_VISIBLE_DEVICES=0 gpurun $GLIBC true").succeeds().stderr_has("cannot tell which");
    node.run("CUDA_VISIBLE_DEVICES=0,1 gpurun --gpus auto $GLIBC true").exits(255).stderr_has("PCI_BUS_ID");
    let step = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_GPUS_ON_NODE=1 SLURM_STEP_GPUS=1 CUDA_VISIBLE_DEVICES=1";
    node.run(&format!("{step} gpurun {SHOW}"))
        .prints("CUDA_VISIBLE_DEVICES=<1>\nCUDA_DEVICE_ORDER=<PCI_BUS_ID>\n")
        .stderr_is("");
}

#[test]
fn nvidias_variable_chooses_under_nvccli_and_elsewhere_is_said_not_to() {
    require_node!();
    let node = Node::with_gpus(2);
    let launch = |value: &str, runtime: &str| {
        node.run(&format!("NVIDIA_VISIBLE_DEVICES={value} {runtime} $GLIBC show CUDA_VISIBLE_DEVICES"))
    };
    launch("1", "singularity exec --nvccli --contain").prints("CUDA_VISIBLE_DEVICES=<1>\n").stderr_is("");
    launch("0:1", "singularity exec --nvccli").exits(255).stderr_has("NVIDIA_VISIBLE_DEVICES=0:1");
    for runtime in ["singularity exec --nv", "gpurun"] {
        launch("1", runtime)
            .prints("CUDA_VISIBLE_DEVICES unset\n")
            .stderr_has("NVIDIA_VISIBLE_DEVICES chooses GPUs only");
        for harmless in ["all", "void", "0,1"] {
            launch(harmless, runtime).succeeds().stderr_is("");
        }
    }
}

#[test]
fn the_control_node_is_made_or_else_named() {
    require_node!();
    let node = Node::with_gpus(1);
    node.remove("dev/nvidiactl");
    node.run("gpurun $GLIBC true").succeeds().stderr_has("/dev/nvidiactl is missing");
    node.scratch.write_executable("local/nvidia/bin/nvidia-modprobe", "#!/bin/sh\necho $* >>/dev/nvidiactl");
    node.bash_after("chmod 777 /dev", "gpurun --contain $GLIBC cat /dev/nvidiactl")
        .run()
        .prints("-c=255\n")
        .stderr_is("");
}

#[test]
fn the_firmware_of_the_running_version_comes_in() {
    require_node!();
    let node = Node::with_gpus(1);
    for version in [VERSION, "535.104.05"] {
        node.scratch.write(format!("local/nvidia/lib/firmware/nvidia/{version}/gsp_ga10x.bin"), format!("{version}\n"));
    }
    node.run("gpurun $GLIBC sh -c 'cat /lib/firmware/nvidia/*/gsp_ga10x.bin'").prints(format!("{VERSION}\n"));
}

#[test]
fn wsls_driver_store_comes_in() {
    require_node!();
    let node = Node::bare();
    node.add_library("lib/wsl/lib/libcuda.so.1", "libcuda.so.1", "shim", &[]);
    node.scratch.write("lib/wsl/drivers/nv.inf/nvcubins.bin", "store\n");
    node.scratch.write("dev/dxg", "");
    let script = "gpurun $GLIBC sh -c './load libcuda.so.1; cat /usr/lib/wsl/drivers/*/nvcubins.bin'";
    let prelude = "mount -n -t overlay -o ro,lowerdir=$W/lib:/usr/lib overlay /usr/lib";
    node.bash_after(prelude, script).run().prints("shim\nstore\n");
}

#[test]
fn a_choice_of_gpus_beats_a_weaker_no_nv_and_is_never_dropped_in_silence() {
    require_node!();
    let node = Node::with_gpus(2);
    let launch = |words: &str| node.run(&format!("{words} $GLIBC show CUDA_VISIBLE_DEVICES"));
    launch("GPURUN_NO_NV=1 gpurun --gpus 1").prints("CUDA_VISIBLE_DEVICES=<1>\n").stderr_is("");
    launch("GPURUN_GPUS=1 gpurun --no-nv").prints("CUDA_VISIBLE_DEVICES unset\n").stderr_is("");
    launch("gpurun --no-nv --gpus 1").prints("CUDA_VISIBLE_DEVICES unset\n").stderr_has("--gpus has no effect");
}
