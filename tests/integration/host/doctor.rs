//! `gpurun doctor`.

use serde_json::json;

use super::node::*;
use crate::support::*;

#[test]
fn one_screen_shows_the_kernel_the_driver_the_gpus_and_the_allocation() {
    require_node!();
    let node = Node::with_gpus(2);
    let outcome = node.run("FAKE_GPUS=ie SLURM_JOB_ID=7 CUDA_VISIBLE_DEVICES=1 gpurun doctor");
    outcome.succeeds().stderr_is("").check(outcome.stdout.lines().count() <= 24, "one screen");
    let rows = [
        ("user namespaces", "work"),
        ("FUSE", "works"),
        ("AppArmor", "user namespaces"),
        ("overlay", "works"),
        ("ext3 overlays", "can be read"),
        ("driver", "550.54.15 in /usr/local/nvidia/lib64"),
        ("CUDA", "12.4"),
        ("GPU 0", "NVIDIA A100 80GB PCIe, compute capability 8.0, 80 GiB, default mode"),
        ("GPU 1", "exclusive mode"),
        ("allocation", "GPU 1, from CUDA_VISIBLE_DEVICES=1 in Slurm job 7"),
        ("hooks", "infiniband"),
        ("configuration", "config.toml"),
        ("cache", "cache/gpurun"),
    ];
    for (topic, text) in rows {
        let is_shown = outcome.stdout.lines().any(|line| line.starts_with(topic) && line.contains(text));
        outcome.check(is_shown, format_args!("a row {topic} with {text:?}"));
    }
}

#[test]
fn json_gives_each_problem_with_its_fix() {
    require_node!();
    let node = Node::with_gpus(1);
    node.remove("dev/nvidia-uvm");
    node.scratch.write(node.scratch.site_config().join("hooks/bad.toml"), "what");
    let script = "FAKE_GPUS=p CUDA_VISIBLE_DEVICES=0,4 GPURUN_CACHEDIR=/proc/none gpurun doctor --json";
    let report = node.bash_after("chmod 600 /dev/fuse", script).run().succeeds().json();
    assert_eq!((&report["schema"], &report["fuse"]["works"]), (&json!(1), &json!(false)));
    assert_eq!((&report["driver"]["version"], &report["driver"]["cuda"]), (&json!(VERSION), &json!("12.4")));
    assert_eq!((&report["gpus"][0]["mode"], &report["gpus"][0]["uuid"]), (&json!("prohibited"), &json!(uuid(0))));
    let fixes = [
        ("FUSE", "chmod 666 /dev/fuse"),
        ("driver", "nvidia-modprobe"),
        ("GPU", "--compute-mode"),
        ("allocation", "leave the variable"),
        ("hooks", "correct the file"),
        ("cache", "GPURUN_CACHEDIR"),
    ];
    for (topic, fix) in fixes {
        let is_it =
            |problem: &serde_json::Value| problem["topic"] == topic && problem["fix"].as_str().unwrap().contains(fix);
        assert!(report["problems"].as_array().unwrap().iter().any(is_it), "no {topic} problem in {report:#}");
    }
}

#[test]
fn disabled_user_namespaces_are_named_with_their_sysctl() {
    require!(Fixtures, Program("unshare"), Program("setpriv"));
    let scratch = Scratch::new();
    // The limit belongs to the enclosing user namespace, so the host's is not touched.
    let restricted = |command: &str| {
        let unprivileged = "setpriv --bounding-set=-all --inh-caps=-all";
        scratch
            .bash(format!(
                "unshare -r sh -c 'echo 0 >/proc/sys/user/max_user_namespaces; exec {unprivileged} {command}'"
            ))
            .run()
    };
    let fix = "sysctl -w user.max_user_namespaces=";
    restricted("gpurun doctor").exits(1).stdout_has("user namespaces are disabled").stdout_has(fix);
    restricted("gpurun $IMG/plain.sif true").exits(255).stderr_has("user namespaces are disabled").stderr_has(fix);
}

#[test]
fn target_entries_of_several_nodes_make_a_targets_file() {
    require_node!();
    let node = Node::with_gpus(2);
    let script =
        "SLURM_JOB_PARTITION=big gpurun doctor --target 'a \"100\"' >targets; gpurun doctor --target b >>targets
                  gpurun check --targets targets --fail-on fails --format json $GLIBC";
    let results = node.run(script).succeeds().json()["results"].clone();
    assert_eq!((results.as_array().unwrap().len(), &results[1]["driver"]), (2, &json!(VERSION)));
    let first = &node.scratch.read("targets").parse::<toml::Table>().unwrap()["target"][0];
    assert_eq!(["name", "gpu", "partition"].map(|key| first[key].as_str().unwrap()), ["a \"100\"", MODEL, "big"]);
}

#[test]
fn a_node_without_a_gpu_is_healthy_but_no_target() {
    require_node!();
    let node = Node::bare();
    let report = node.run("gpurun doctor --json").succeeds().json();
    assert_eq!((&report["gpus"], &report["driver"]["found"]), (&json!([]), &json!(false)));
    assert!(report["problems"].as_array().unwrap().iter().all(|problem| problem["topic"] != "driver"));
    node.run("gpurun doctor --target login").exits(255).stdout_is("").stderr_has("run it on a GPU node");
}

#[test]
fn a_broken_configuration_is_a_problem_with_its_line() {
    let scratch = Scratch::new();
    scratch.write(scratch.site_config().join("config.toml"), "[gpu]\nwithout-grant = 'some'");
    scratch.gpurun(["doctor"]).run().exits(1).stdout_has("config.toml: line 2").stdout_has("fix: correct the file");
}
