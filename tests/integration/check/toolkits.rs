//! Where an image reveals its toolkit, and the drivers that it carries.

use super::root::*;
use crate::support::*;

const OLD: &str = "460.32.03";

#[test]
fn each_kind_of_evidence_gives_the_toolkit() {
    let script = ".singularity.d/env/10-docker.sh";
    let cases = [
        ("usr/local/cuda-12.4/targets/x86_64-linux/lib/libcudart.so.12.4.127", ""),
        ("srv/far/away/libcudart.so.12.4.127", ""),
        ("usr/local/cuda/version.json", r#"{"cuda": {"name": "CUDA SDK", "version": "12.4.1"}}"#),
        ("usr/local/cuda/version.txt", "\u{feff}CUDA Version 12.4.1\r\n"),
        ("opt/conda/envs/ml/conda-meta/cuda-cudart-12.4.127-hecca717_0.json", "{}"),
        ("app/.venv/lib/python3.12/site-packages/nvidia_cuda_runtime_cu12-12.4.127.dist-info/METADATA", ""),
        ("usr/lib/python3/dist-packages/torch/version.py", "cuda = '12.4'\n"),
        ("opt/env/lib/python3.9/site-packages/torch-2.4.0+cu124.dist-info/METADATA", ""),
        (script, r#"export CUDA_VERSION="${CUDA_VERSION:-"12.4.1"}""#),
        (script, "export NVIDIA_REQUIRE_CUDA='cuda>=12.4 brand=tesla,driver>=470,driver<471'"),
    ];
    for (path, text) in cases {
        let scratch = Scratch::new();
        let root = Root::new(&scratch);
        root.write(path, text);
        root.check(OLD, "a100")
            .is("fails")
            .has("failure", &["CUDA 12.4", OLD, "525.60.13", path.trim_end_matches("/METADATA")]);
        root.check("535.104.05", "a100").is("works-with-limits");
        root.check("550.54.15", "a100").is("works");
    }
}

#[test]
fn libraries_come_before_labels_and_unused_packages_do_not_count() {
    let scratch = Scratch::new();
    let root = Root::new(&scratch);
    root.variables(&[("CUDA_VERSION", "12.4.1")])
        .write("opt/conda/lib/libcudart.so.11.0", "")
        .write("opt/conda/conda-meta/cudatoolkit-11.2.2-hbe64b41_10.json", "{}")
        .write("opt/conda/pkgs/cuda-cudart-13.0.88-0/lib/libcudart.so.13.0.88", "");
    root.check(OLD, "a100").is("works").has("note", &["CUDA 11.2", "/opt/conda/lib/libcudart.so.11.0"]);
}

#[test]
fn of_several_toolkits_the_default_one_decides() {
    let scratch = Scratch::new();
    let root = Root::new(&scratch);
    root.write("usr/local/cuda-11.2/lib64/libcudart.so.11.2.152", "")
        .write("usr/local/cuda-12.4/lib64/libcudart.so.12", "");
    root.check(OLD, "a100").is("unknown");
    root.link("usr/local/cuda", "/etc/alternatives/cuda").link("etc/alternatives/cuda", "/usr/local/cuda-11.2");
    root.check(OLD, "a100").is("works").has("note", &["not counted", "CUDA 12.4"]);
}

#[test]
fn a_toolkit_alone_bounds_the_gpus() {
    let scratch = Scratch::new();
    let root = Root::new(&scratch);
    root.toolkit("11.7");
    root.check("470.256.02", "Tesla K10").is("fails").has("failure", &["CUDA 10.2 or older"]);
    root.check("535.104.05", "L40S").is("works");
    root.check("535.104.05", "h100").is("unknown");
    root.check("470.256.02", "h100").is("fails").has("failure", &["needs driver 520"]);
}

#[test]
fn what_is_newer_than_the_tables_is_reasoned_about_by_rule() {
    require!(Program("cc"));
    let cases = [
        ("13.0", "90", "700.10.01", "h100", "works"),
        ("13.9", "90", "580.65.06", "h100", "works-with-limits"),
        ("13.9", "90", "700.10.01", "h100", "works-with-limits"),
        ("13.9", "80@9.9", "700.10.01", "h100", "unknown"),
        ("13.9", "80@9.9", "580.65.06", "h100", "fails"),
        ("14.0", "90", "700.10.01", "h100", "unknown"),
        ("14.0", "90", "580.65.06", "h100", "fails"),
        ("13.0", "80@9.0", "700.10.01", "sm_140", "works-with-limits"),
        ("13.0", "120", "700.10.01", "14.0", "fails"),
    ];
    for (toolkit, kernels, driver, gpu, verdict) in cases {
        let scratch = Scratch::new();
        Root::new(&scratch)
            .toolkit(toolkit)
            .compile("app", with_kernels(made_up(kernels)))
            .check(driver, gpu)
            .is(verdict);
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_real_runtime_gives_its_release_whatever_its_name() {
    require!(Part("cuda"));
    let scratch = Scratch::new();
    let root = Root::new(&scratch);
    root.write("usr/lib/libcudart-0a1b2c3d.so.13", std::fs::read(tool("cuda/lib/libcudart.so.13")).unwrap());
    root.check("580.65.06", "h100").is("works-with-limits").has("limit", &["CUDA 13.2"]);
}

#[test]
fn a_real_compat_driver_is_used_only_where_its_note_allows() {
    require!(Part("cuda"));
    let scratch = Scratch::new();
    let ask = |driver, gpu| check(&scratch, &tool("cuda"), driver, gpu, None);
    ask("535.104.05", "t4").is("works-with-limits").has("limit", &["forward compatibility", "libcuda.so.595.45.04"]);
    ask("535.104.05", "RTX A6000").is("works-with-limits");
    ask("535.104.05", "RTX 3090").is("fails").has("note", &["(804)"]);
    ask("535.104.05", "8.6").is("unknown").has("unknown", &["brand"]);
    ask("550.54.15", "t4").is("fails").has("note", &["535, 570, 580, 590, 595", "(803)"]);
    assert!(ask("610.43.02", "t4").is("works").has("note", &["no newer"]).0["compat"].is_null());
}

#[test]
fn without_a_note_the_requirement_says_where_compat_works() {
    let scratch = Scratch::new();
    let root = Root::new(&scratch);
    root.toolkit("12.2").write("usr/local/cuda/compat/libcuda.so.535.104.05", "driver");
    root.check("470.57.02", "a100").is("unknown");
    root.variables(&[("NVIDIA_REQUIRE_CUDA", "cuda>=12.2 brand=tesla,driver>=470,driver<471")]);
    root.check("470.57.02", "a100").is("works-with-limits");
    root.check(OLD, "a100").is("fails");
}

#[test]
fn stubs_and_stale_drivers_are_notes_and_no_toolkit() {
    let scratch = Scratch::new();
    let root = Root::new(&scratch);
    root.write("usr/lib/libcuda.so.470.57.02", "driver").link("usr/lib/libcuda.so.1", "libcuda.so.470.57.02");
    root.check("550.54.15", "a100").is("no-cuda");
    root.toolkit("12.4").write("usr/local/cuda/lib64/stubs/libcuda.so", "stub");
    root.link("usr/local/cuda/lib64/stubs/libcuda.so.1", "libcuda.so");
    root.check("550.54.15", "a100")
        .is("works")
        .has("note", &["stale", "470.57.02", "(803)"])
        .has("note", &["stub", "(34)"]);
}
