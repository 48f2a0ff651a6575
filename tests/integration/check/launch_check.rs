//! What the gate decides, for each kind of command.

use std::ffi::OsString;

use gpurun::{CheckedBind, CheckedJob, CudaCheck, Decision, Image, Launch, decide_afresh};

use super::root::*;
use crate::support::*;

const OLD: &str = "460.32.03";
const NEW: &str = "580.65.06";
const A100: &str = "NVIDIA A100-SXM4-40GB";
const H100: &str = "NVIDIA H100 80GB HBM3";
const GEFORCE: &str = "NVIDIA GeForce RTX 3090";

fn decide(root: &Root, command: &str, driver: &str, gpus: &[&str], binds: &[CheckedBind]) -> Decision {
    let command: Vec<OsString> = command.split_whitespace().map(OsString::from).collect();
    let gpus: Vec<String> = gpus.iter().map(ToString::to_string).collect();
    let image = &Image::open(&root.path("")).unwrap();
    let job = &CheckedJob { command, binds: binds.to_vec(), ..CheckedJob::default() };
    decide_afresh(&Launch { image, job, driver, gpus: &gpus, check: CudaCheck::Enforce, has_host_libraries: false })
}

fn reaction(decision: Decision) -> &'static str {
    match (decision.refusal, decision.warning) {
        (Some(_), _) => "refuses",
        (_, Some(_)) => "warns",
        _ => "silent",
    }
}

fn reacts(root: &Root, command: &str, driver: &str, gpus: &[&str]) -> &'static str {
    reaction(decide(root, command, driver, gpus, &[]))
}

fn with_commands(scratch: &Scratch) -> Root<'_> {
    let root = Root::new(scratch);
    root.compile("bin/ls", Binary::default()).write("usr/local/bin/python", "");
    root
}

#[test]
fn an_image_whose_every_toolkit_needs_a_newer_driver_is_refused_unless_the_command_uses_no_cuda() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let root = with_commands(&scratch);
    root.toolkit("12.4");
    for command in ["", "python train.py", "./absent"] {
        assert_eq!(reacts(&root, command, OLD, &[A100]), "refuses", "{command}");
        assert_eq!(reacts(&root, command, OLD, &[]), "refuses", "{command}");
        assert_eq!(reacts(&root, command, "535.104.05", &[A100]), "silent", "{command}");
        assert_eq!(reacts(&root, command, "700.1", &["NVIDIA Z900"]), "silent", "{command}");
    }
    assert_eq!(reacts(&root, "ls", OLD, &[A100]), "warns");
    assert_eq!(reacts(&root, "python -c print()", OLD, &[A100]), "warns");
}

#[test]
fn nothing_is_refused_that_an_older_toolkit_or_a_bind_may_let_run() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let root = with_commands(&scratch);
    root.toolkit("12.4");
    scratch.write("older/lib64/libcudart.so.11.2.152", "");
    let on = |target: &str| [CheckedBind { source: scratch.path("older"), image: None, target: target.into() }];
    assert_eq!(reaction(decide(&root, "python", OLD, &[A100], &on("/usr/local/cuda"))), "silent");
    assert_eq!(reaction(decide(&root, "python", OLD, &[A100], &on("/data"))), "refuses");
    assert_eq!(reaction(decide(&root, "/data/absent", OLD, &[A100], &on("/data"))), "warns");
    root.compile("bin/old", Binary { source: STATIC_RUNTIME, ..with_kernels(made_up("80,80@7.2")) });
    assert_eq!(reacts(&root, "old", OLD, &[A100]), "silent");
    root.pytorch("srv/project/venv/lib/python3.9/site-packages", "11.2", made_up("80"));
    assert_eq!(reacts(&root, "python", OLD, &[A100]), "silent");
}

#[test]
fn missing_kernels_refuse_only_the_program_that_lacks_them() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let root = with_commands(&scratch);
    root.pytorch(PACKAGES, "12.4", real("12.0-sm_80"))
        .compile("bin/solver", with_kernels(real("12.0-sm_80")))
        .compile("usr/lib/libvision.so", with_kernels(real("12.0-sm_80")))
        .compile("bin/viewer", needing(&["libvision.so"]));
    let outside = scratch.copy(root.path("bin/solver"), "outside");
    let cases = [
        ("solver", "refuses"),
        (outside.to_str().unwrap(), "refuses"),
        ("viewer", "warns"),
        ("python", "warns"),
        ("ls", "silent"),
    ];
    for (command, expected) in cases {
        assert_eq!(reacts(&root, command, NEW, &[H100]), expected, "{command}");
        assert_eq!(reacts(&root, command, NEW, &[A100]), "silent", "{command}");
    }
    assert_eq!(reacts(&root, "solver", NEW, &[A100, H100]), "warns");
}

#[test]
fn compat_is_chosen_exactly_when_it_is_newer_supported_and_helps() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let root = with_commands(&scratch);
    root.toolkit("12.4")
        .write("usr/local/cuda/compat/libcuda.so.550.54.15", "driver")
        .write("usr/local/cuda/compat/libnvidia-ptxjitcompiler.so.550.54.15", "compiler")
        .compile("bin/machine-code", with_kernels(made_up("80")))
        .compile("bin/ptx", with_kernels(made_up("80@8.4")));
    let cases: [(&str, &str, &[&str], &str); 10] = [
        ("machine-code", "470.161.03", &[A100], "used"),
        ("ptx", "535.104.05", &[A100], "used"),
        ("python", "535.104.05", &[A100], "used"),
        ("machine-code", "535.104.05", &[A100], "left"),
        ("python", "535.104.05", &["NVIDIA Z900"], "left"),
        ("python", "535.104.05", &[GEFORCE], "covered"),
        ("python", "535.104.05", &[A100, GEFORCE], "covered"),
        ("python", "545.23.06", &[A100], "covered"),
        ("python", "550.54.15", &[A100], "covered"),
        ("python", "550.90.07", &[A100], "covered"),
    ];
    for (command, driver, gpus, expected) in cases {
        let decision = decide(&root, command, driver, gpus, &[]);
        let both = ["libcuda.so.1", "libnvidia-ptxjitcompiler.so.1"];
        let (compat, shadows): (Vec<_>, Vec<_>) = (
            decision.compat.iter().map(|it| &*it.soname).collect(),
            decision.shadows.iter().map(|it| &*it.soname).collect(),
        );
        let found = match (&compat[..], &shadows[..]) {
            ([], []) => "left",
            (used, []) if used == both => "used",
            ([], covered) if covered == both => "covered",
            _ => "mixed",
        };
        assert_eq!((found, reaction(decision)), (expected, "silent"), "{command} on {driver} {gpus:?}");
    }
}

#[test]
fn compat_brings_every_library_of_its_folder_but_those_of_another_driver() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let root = with_commands(&scratch);
    root.toolkit("12.4");
    for name in ["libcuda.so.550.54.15", "libnvidia-nvvm70.so.4", "libnvidia-new.so.550.54.15", "libold.so.535.54.03"] {
        root.write(&format!("usr/local/cuda/compat/{name}"), "driver");
    }
    root.link("usr/local/cuda/compat/libnvidia-new.so.2", "libnvidia-new.so.550.54.15");
    let decision = decide(&root, "python", "470.161.03", &[A100], &[]);
    let sonames: Vec<&str> = decision.compat.iter().map(|library| &*library.soname).collect();
    assert_eq!(sonames, ["libcuda.so.1", "libnvidia-new.so.2", "libnvidia-new.so.550.54.15", "libnvidia-nvvm70.so.4"]);
}
