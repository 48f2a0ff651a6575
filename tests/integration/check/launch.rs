//! The launch check and `check` on a made-up GPU node.

use super::root::*;
use crate::host::node::{MODEL, Node, VERSION, require_node};
use crate::support::*;

/// Its driver is for CUDA 12.4, and its GPU is an A100.
fn node_and_programs() -> Node {
    let node = Node::with_gpus(1);
    node.add_root();
    let root = Root::new(&node.scratch);
    root.compile("bin/fits", with_kernels(real("12.0-sm_80"))).compile("bin/old", with_kernels(real("12.0-sm_60")));
    node
}

#[test]
fn with_no_target_the_check_is_against_this_node() {
    require_node!();
    let node = node_and_programs();
    node.run("gpurun check root fits").succeeds().stdout_has(VERSION).stdout_has(MODEL).stdout_has("works");
    node.run("gpurun check root old").exits(1);
    let without_driver = Node::bare();
    without_driver.run("gpurun check $GLIBC").exits(2).stderr_has("no NVIDIA driver").stderr_has("--driver");
}

#[test]
fn a_program_without_kernels_for_the_gpu_is_refused_and_one_with_them_runs_in_silence() {
    require_node!();
    let node = node_and_programs();
    node.run("gpurun root fits").prints("ran\n").stderr_is("");
    node.run("gpurun root old").exits(255).stdout_is("").stderr_has("(209)").stderr_has("code=sm_80");
    node.run("gpurun --cuda-check=warn root old").prints("ran\n").stderr_has("warning").stderr_has("(209)");
    // Which file a relative path leads to is certain only inside the container.
    node.run("cp root/bin/old .; gpurun root ./old").prints("ran\n").stderr_has("warning");
}

#[test]
fn decisions_are_remembered_but_never_for_an_image_that_changed() {
    require_node!();
    require!(Program("mksquashfs"));
    let node = node_and_programs();
    let (root, memory) = (Root::new(&node.scratch), node.scratch.cache().join("learnt/cuda"));
    let decisions =
        || std::fs::read_dir(&memory).into_iter().flatten().map(|it| it.unwrap().path()).collect::<Vec<_>>();
    root.pack();
    node.run("GPURUN_LEARN=false gpurun image.sqfs old").exits(255);
    assert_eq!(decisions().len(), 0);
    node.run("gpurun image.sqfs fits; gpurun image.sqfs fits").prints("ran\nran\n");
    node.run("gpurun image.sqfs old").exits(255);
    assert_eq!(decisions().len(), 2);

    decisions().iter().for_each(|file| std::fs::write(file, "gpurun-cuda-2 0\n{").unwrap());
    node.run("gpurun image.sqfs old").exits(255);
    node.run("GPURUN_CACHEDIR=/proc/none gpurun image.sqfs fits").prints("ran\n").stderr_is("");

    root.compile("bin/old", with_kernels(real("12.0-sm_80"))).pack();
    node.run("gpurun image.sqfs old").prints("ran\n").stderr_is("");
}

#[test]
fn a_launch_is_judged_by_its_script_and_again_when_that_or_a_bound_environment_changes() {
    require_node!();
    require!(Program("mksquashfs"));
    let node = node_and_programs();
    let (scratch, root) = (&node.scratch, Root::new(&node.scratch));
    root.pytorch(PACKAGES, "13.0", made_up("80")).compile("usr/local/bin/python", Binary::default());
    root.pytorch("../venv/lib/python3.12/site-packages", "12.4", made_up("80")).pack();
    root.link("../venv/bin/python", "/usr/local/bin/python");
    scratch.write("venv/pyvenv.cfg", "include-system-site-packages = false\n");
    scratch.write("train.py", "import torch\n");
    node.run("gpurun image.sqfs python train.py --lr 1").exits(255).stderr_has("PyTorch uses CUDA 13.0");
    let in_venv = "gpurun --bind venv:/mnt image.sqfs /mnt/bin/python train.py";
    node.run(in_venv).prints("ran\n").stderr_is("");

    scratch.write("train.py", "import json\n");
    node.run("gpurun image.sqfs python train.py --lr 2").prints("ran\n").stderr_has("warning");
    scratch.write("train.py", "import torch\n");
    root.pytorch("../venv/lib/python3.12/site-packages", "12.4", made_up("90"));
    node.run(in_venv).prints("ran\n").stderr_has("warning").stderr_has("(209)");
}
