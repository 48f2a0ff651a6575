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
    decide_afresh(&Launch { image, job, driver, gpus: &gpus, check: CudaCheck::Enforce, find_libraries: &Vec::new })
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
fn a_failure_that_lies_only_in_a_library_gets_a_warning_however_large_that_is() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let root = with_commands(&scratch);
    root.toolkit("12.4");
    let by_generation = [made_up("80").repeat(50), made_up("70")].concat();
    let stray = [made_up("52@8.0"), made_up("80,90").repeat(30), vec![0; 17 << 20]].concat();
    let cases = [
        ("libcublas.so.12", made_up("80,90").repeat(50), "fails", "warns"),
        ("libcudnn.so.8", made_up("80,80@8.0,90"), "fails", "warns"),
        ("libcusparse.so.12", by_generation, "works", "silent"),
        ("libvision.so.1", made_up("80,90"), "fails", "warns"),
        ("libstray.so.1", stray, "fails", "warns"),
    ];
    for (soname, kernels, verdict, expected) in cases {
        root.compile(&format!("usr/lib64/{soname}"), Binary { data: vec![1; 9 << 20], ..with_kernels(kernels) });
        root.compile("bin/app", Binary { needs: &[soname], ..with_kernels(made_up("70,80")) });
        root.check_program("app", NEW, "v100").is(verdict);
        assert_eq!(reacts(&root, "app", NEW, &["Tesla V100-SXM2-32GB"]), expected, "{soname}");
        assert_eq!(reacts(&root, "app", NEW, &[A100]), "silent", "{soname}");
    }
}

#[test]
fn a_failure_gets_a_warning_however_many_libraries_lead_to_it() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let root = Root::new(&scratch);
    root.python().toolkit("12.4").compile("link.so", needing(&["libl999.so"]));
    let link = std::fs::read(root.path("link.so")).unwrap();
    let name = link.windows(7).position(|bytes| bytes == b"libl999").unwrap();
    for folder in ["usr/lib/x86_64-linux-gnu", "usr/lib"] {
        for number in 0..100 {
            let next = format!("libl{:03}", number + 1);
            root.write(
                &format!("{folder}/libl{number:03}.so"),
                [&link[..name], next.as_bytes(), &link[name + 7..]].concat(),
            );
        }
        for last in [with_kernels(made_up("80")), needing(&["libabsent.so.1"]), needing(&["libcublas.so.12"])] {
            root.compile(&format!("{folder}/libl100.so"), last)
                .compile("bin/app", Binary { needs: &["libl000.so"], ..with_kernels(made_up("90")) });
            root.check_program("app", NEW, "h100").is("fails");
            assert_eq!(reacts(&root, "app", NEW, &[H100]), "warns", "{folder}");
        }
        root.compile(&format!("{folder}/libl100.so"), with_kernels(made_up("90")));
        assert_eq!(reacts(&root, "app", NEW, &[H100]), "silent", "{folder}");
        std::fs::remove_dir_all(root.path(folder)).unwrap();
    }
}

#[test]
fn a_failure_gets_a_warning_however_many_modules_and_binaries_hide_it() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let root = Root::new(&scratch);
    root.python().toolkit("12.4").package("solver", with_kernels(made_up("80")));
    root.compile("large.so", Binary { data: vec![1; 64 << 10], ..Binary::default() });
    for number in 0..70 {
        let next =
            |name: &str| if number < 69 { format!("import {name}{}\n", number + 1) } else { "import solver\n".into() };
        root.write(&format!("app/own{number}.py"), next("own"))
            .write(&package(&format!("deep/m{number}.py")), next("deep.m"))
            .write(&package(&format!("p{number}/__init__.py")), next("p"));
    }
    for number in 0..20 {
        scratch.copy(root.path("large.so"), root.path(&package(&format!("solver/large{number}.so"))));
    }
    root.write("app/deep_user.py", "import deep.m0\n").write("app/chain_user.py", "import p0\n");
    for command in ["python /app/own0.py", "python /app/deep_user.py", "python /app/chain_user.py", "python"] {
        root.check_job(&format!("root {command}"), NEW, "h100").is("fails");
        assert_eq!(reacts(&root, command, NEW, &[H100]), "warns", "{command}");
        assert_eq!(reacts(&root, command, NEW, &[A100]), "silent", "{command}");
    }
}

#[test]
fn a_shell_gets_a_warning_where_the_images_own_programs_fail() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let root = Root::new(&scratch);
    root.toolkit("12.4").compile("bin/bash", Binary::default()).compile("usr/local/bin/tool", Binary::default());
    root.compile("usr/local/lib/libsolver.so.0", with_kernels(made_up("80")));
    root.write(".singularity.d/env/90-environment.sh", "export LD_LIBRARY_PATH=/usr/local/lib\n");
    root.compile("opt/solver/bin/solve", needing(&["libsolver.so.0"]));
    for command in ["", "bash"] {
        root.check_job(&format!("root {command}"), NEW, "h100").is("fails");
        assert_eq!(reacts(&root, command, NEW, &[H100]), "warns", "{command}");
        assert_eq!(reacts(&root, command, NEW, &[A100]), "silent", "{command}");
    }
    assert_eq!(reacts(&root, "tool", NEW, &[H100]), "silent");
    root.compile("opt/solver/bin/newer", with_kernels(made_up("80,90")));
    root.check_job("root", NEW, "h100").is("unknown");
    assert_eq!(reacts(&root, "", NEW, &[H100]), "silent");
}

#[test]
fn a_package_that_only_opens_the_driver_gets_a_warning_if_it_lacks_a_library() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let root = Root::new(&scratch);
    let source = r#"const char *driver = "libcuda.so";"#;
    root.python().package("kernels", Binary { source, ..needing(&["libX11.so.6"]) });
    root.check_job("root python", NEW, "h100").is("fails");
    assert_eq!(reacts(&root, "python", NEW, &[H100]), "warns");
    root.write("usr/lib/libX11.so.6", "");
    assert_eq!(reacts(&root, "python", NEW, &[H100]), "silent");
}

#[test]
fn a_library_that_is_opened_by_a_name_far_from_both_ends_of_a_file_counts_at_launch_too() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let root = with_commands(&scratch);
    let source =
        r#"asm(".pushsection .rodata; .fill 1 << 20; .asciz \"libcublas.so.12\"; .fill 3 << 20; .popsection");"#;
    root.toolkit("12.4").compile("bin/app", Binary { source, ..with_kernels(made_up("90")) });
    root.check_program("app", NEW, "h100").is("fails");
    assert_eq!(reacts(&root, "app", NEW, &[H100]), "warns");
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

#[test]
fn a_program_is_not_refused_for_a_plugin_that_it_may_do_without() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let root = Root::new(&scratch);
    let plugin = Binary { needs: &["libcudart.so.13"], ..with_kernels(made_up("80")) };
    root.write("usr/lib/libcudart.so.13", "").compile("usr/lib/libgpu.so", plugin);
    root.compile("opt/solver", Binary { source: r#"const char *plugin = "libgpu.so";"#, ..Binary::default() });
    assert_eq!(reacts(&root, "/opt/solver", NEW, &[A100]), "silent");
    assert_eq!(reacts(&root, "/opt/solver", NEW, &[H100]), "warns");
    assert_eq!(reacts(&root, "/opt/solver", OLD, &[A100]), "warns");
}
