//! Which GPUs a job sees.

use super::node::*;
use crate::support::*;

const SHOW: &str = "$GLIBC sh -c 'echo ${CUDA_VISIBLE_DEVICES-unset}'";

#[test]
fn the_schedulers_value_beats_the_image_and_cleanenv_but_not_the_user() {
    require_node!();
    let node = Node::with_gpus(4);
    node.add_root();
    node.scratch.write(
        "root/.singularity.d/env/90-environment.sh",
        "export CUDA_VISIBLE_DEVICES=3 CUDA_DEVICE_ORDER=FASTEST_FIRST",
    );
    let show = "root sh -c 'echo \"[$CUDA_VISIBLE_DEVICES] $CUDA_DEVICE_ORDER\"'";
    for value in ["2, 1", "", "NoDevFiles", &uuid(1), "MIG-5c89852c-d268-5d2a"] {
        let script = format!(
            "gpurun {show}; gpurun -e {show}; singularity exec --nv -ce {show}; gpurun --env CUDA_VISIBLE_DEVICES=0 {show}"
        );
        let job = node.bash(&script).env("SLURM_JOB_ID", "7").env("CUDA_DEVICE_ORDER", "PCI_BUS_ID");
        let expected = format!("[{value}] PCI_BUS_ID\n").repeat(3) + "[0] PCI_BUS_ID\n";
        job.env("CUDA_VISIBLE_DEVICES", value).run().prints(expected).stderr_is("");
    }
    node.run(&format!("gpurun -e {SHOW}")).prints("unset\n");
}

#[test]
fn a_gpu_that_does_not_exist_gets_a_warning_and_the_value_stays() {
    require_node!();
    let node = Node::with_gpus(2);
    for (value, missing) in [("0,7", "7"), ("GPU-dead", "GPU-dead")] {
        let outcome = node.run(&format!("CUDA_VISIBLE_DEVICES={value} gpurun {SHOW}"));
        outcome.prints(format!("{value}\n")).stderr_has(format!("names GPU {missing}, which does not exist"));
    }
    node.bash_after("chmod 0 /dev/nvidia0", &format!("CUDA_VISIBLE_DEVICES=1 gpurun {SHOW}"))
        .run()
        .stderr_has("can open one GPU");
}

#[test]
fn a_slurm_job_without_a_gpu_sees_none_unless_that_is_overridden() {
    require_node!();
    let node = Node::with_gpus(2);
    let in_job = |runtime: &str| node.run(&format!("SLURM_JOB_ID=7 SLURMD_NODENAME=n {runtime} {SHOW}"));
    in_job("gpurun")
        .prints("\n")
        .stderr_is("gpurun: Slurm job 7 was granted no GPU, so it sees none; ask for one with --gres=gpu:1\n");
    in_job("gpurun --gpus all").prints("unset\n").stderr_is("");
    in_job("singularity exec --nv").prints("unset\n").stderr_is("");
    for flags in ["--gpus 0", "--gpus auto", "--gpu-per-rank"] {
        in_job(&format!("gpurun {flags}")).exits(255).stderr_has("no GPU was granted").stderr_has("--gres=gpu:1");
    }
    node.scratch.write(node.scratch.site_config().join("config.toml"), "[gpu]\nwithout-grant = 'all'");
    in_job("gpurun").prints("unset\n").stderr_is("");
}

#[test]
fn a_schedulers_own_list_becomes_cudas_variable() {
    require_node!();
    let node = Node::with_gpus(4);
    let cases = [
        ("JOB_ID=5 SGE_HGR_gpu='gpu3 gpu1'", "3,1 PCI_BUS_ID"),
        ("PBS_JOBID=5 PBS_GPUFILE=$W/gpus", "2 PCI_BUS_ID"),
        ("_CONDOR_AssignedGPUs='CUDA0, CUDA2'", "0,2 PCI_BUS_ID"),
        ("LSB_JOBID=5", "unset"),
    ];
    for (variables, expected) in cases {
        let show = "sh -c 'echo ${CUDA_VISIBLE_DEVICES-unset} $CUDA_DEVICE_ORDER'";
        let script = format!("printf '%s\\n' other-gpu0 $HOSTNAME-gpu2 >gpus; {variables} gpurun -e $GLIBC {show}");
        node.run(&script).prints(format!("{expected}\n")).stderr_is("");
    }
}

#[test]
fn amd_gpus_are_not_hidden_by_a_variable_meant_for_nvidias() {
    require_node!();
    let node = Node::bare();
    node.scratch.write("dev/kfd", "");
    let step = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_GPUS=3 SLURM_GPUS_ON_NODE=1";
    node.run(&format!("{step} gpurun --rocm {SHOW}; {step} CUDA_VISIBLE_DEVICES=0 gpurun --rocm {SHOW}"))
        .prints("unset\n0\n")
        .stderr_is("");
}

#[test]
fn with_an_empty_environment_the_allocation_is_the_parents() {
    require_node!();
    let node = Node::with_gpus(4);
    let script =
        format!("env - PATH=$PATH singularity exec --nv {SHOW}; env - PATH=$PATH singularity exec {SHOW}; true");
    node.run(&script).prints("unset\nunset\n").stderr_is("");
    let outcome = node.bash(&script).env("SLURM_JOB_ID", "7").env("CUDA_VISIBLE_DEVICES", "2").run();
    outcome.prints("2\nunset\n").stderr_has("Slurm job 7").stderr_has("parent process");
    outcome.check(outcome.stderr.lines().count() == 1, "one line");
}

#[test]
fn named_gpus_count_within_the_allocation_and_never_leave_it() {
    require_node!();
    let node = Node::with_gpus(4);
    let choose = |granted: &str, gpus: &str| node.run(&format!("{granted} gpurun --gpus {gpus} {SHOW}"));
    let job = "SLURM_JOB_ID=7 CUDA_VISIBLE_DEVICES=1,3";
    for (granted, gpus, expected) in
        [("", "2,0", "2,0"), ("", "none", ""), (job, "1", "3"), (job, "all", "1,3"), (job, "GPU-3f", "GPU-3f")]
    {
        choose(granted, gpus).prints(format!("{expected}\n"));
    }
    choose("", "4").exits(255).stderr_has("GPU 4, which does not exist");
    choose("", "0,0").exits(255).stderr_has("twice");
    choose("", "fastest").exits(255).stderr_has("auto:N");
    for outside in ["2", &uuid(0)] {
        choose(job, outside).exits(255).stderr_has("outside the allocation");
    }
    choose("SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_GPUS_ON_NODE=2", "0").exits(255).stderr_has("nothing says which");
}

#[test]
fn auto_picks_idle_gpus_within_the_allocation() {
    require_node!();
    let node = Node::with_gpus(5);
    let auto =
        |variables: &str, gpus: &str| node.run(&format!("FAKE_GPUS=bpfei {variables} gpurun --gpus {gpus} {SHOW}"));
    node.add_device_nodes(6);
    auto("", "auto").prints("3\n");
    auto("", "auto:2").prints("3,4\n");
    auto("CUDA_VISIBLE_DEVICES=0,4", "auto").prints("4\n");
    let refused = auto("", "auto:3");
    refused
        .exits(255)
        .stderr_has("GPU 0 runs a process")
        .stderr_has("GPU 1 is in prohibited")
        .stderr_has("GPU 2 has 71680 MiB");
}

#[test]
fn launches_that_start_together_never_pick_the_same_gpu_whoever_starts_them() {
    require_node!();
    let node = Node::with_gpus(4);
    let hold = "$GLIBC sh -c 'echo $CUDA_VISIBLE_DEVICES >>picks; echo picked; exec sleep 600'";
    let mut launches =
        ["auto", "auto:2", "auto"].map(|gpus| node.bash(&format!("exec gpurun --gpus {gpus} {hold}")).spawn());
    launches.iter_mut().for_each(|launch| launch.wait_for("picked"));
    node.run("tr , '\\n' <picks | sort | xargs").prints("0 1 2 3\n");

    // The prelude is root's, and so another user's.
    let as_root = format!("! {} --gpus auto $TOOLS/bash.sif true", node.scratch.bin("gpurun").display());
    node.bash_after(&as_root, "true").run().succeeds().stderr_has("GPU 3 is claimed by another launch");

    let [first, ..] = launches;
    first.signal(nix::sys::signal::Signal::SIGKILL);
    first.wait();
    node.run("gpurun --gpus auto $GLIBC true").succeeds();
}

#[test]
fn gpu_per_rank_deals_out_the_allocation_and_hides_no_node() {
    require_node!();
    let node = Node::with_gpus(4);
    let ranks = "export SLURM_JOB_ID=7 SLURM_LOCALID=0 CUDA_VISIBLE_DEVICES=3,1; for rank in 0 1 2; do OMPI_COMM_WORLD_LOCAL_RANK=$rank";
    let show = "-c $GLIBC sh -c 'echo $CUDA_VISIBLE_DEVICES /dev/nvidia?'";
    let nodes = "/dev/nvidia0 /dev/nvidia1 /dev/nvidia2 /dev/nvidia3";
    node.run(&format!("{ranks} FAKE_GPUS=iiii gpurun --gpu-per-rank {show}; done"))
        .prints(format!("3 {nodes}\n1 {nodes}\n3 {nodes}\n"))
        .stderr_is("");
}

#[test]
fn ranks_that_would_share_an_exclusive_gpu_are_warned() {
    require_node!();
    let node = Node::with_gpus(2);
    let rank = |rank: u32, variables: &str, flags: &str| {
        node.run(&format!("SLURM_JOB_ID=7 SLURM_LOCALID={rank} FAKE_GPUS=ee {variables} gpurun {flags} $GLIBC true"))
    };
    let warning = "would share GPU 0, which is in exclusive compute mode";
    rank(1, "CUDA_VISIBLE_DEVICES=0,1", "--gpu-per-rank").succeeds().stderr_is("");
    rank(1, "CUDA_VISIBLE_DEVICES=0 SLURM_GPUS_ON_NODE=2", "").succeeds().stderr_is("");
    rank(2, "CUDA_VISIBLE_DEVICES=0,1", "--gpu-per-rank").succeeds().stderr_has(warning);
    rank(1, "CUDA_VISIBLE_DEVICES=0 SLURM_GPUS_ON_NODE=1", "").succeeds().stderr_has(warning);
    node.scratch.write("mps/control", "");
    rank(1, "CUDA_VISIBLE_DEVICES=0 CUDA_MPS_PIPE_DIRECTORY=$W/mps", "").succeeds().stderr_is("");
}
