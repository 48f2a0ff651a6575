//! Compiled programs, the libraries that they load, and which of them a verdict is about.

use super::root::*;
use crate::support::*;

const NEW: &str = "580.65.06";

#[test]
fn real_fatbins_run_where_their_code_does() {
    require!(Program("cc"), Program("mksquashfs"));
    let cases = [
        ("12.0-sm_80", NEW, "L40S", "works"),
        ("12.0-sm_80", NEW, "h100", "fails"),
        ("12.0-lz4", "525.60.13", "v100", "works"),
        ("12.0-lz4", NEW, "h100", "works-with-limits"),
        ("13.0-sm_90a", NEW, "h100", "works"),
        ("13.0-sm_90a", NEW, "b200", "fails"),
        ("13.0-sm_100f", NEW, "b300", "works"),
        ("13.0-sm_100f", NEW, "RTX 5090", "fails"),
        ("13.0-zstd", NEW, "h100", "works"),
        ("13.0-compute_80", NEW, "RTX 5090", "works-with-limits"),
        ("13.0-compute_80", NEW, "t4", "fails"),
    ];
    let scratch = Scratch::new();
    let root = Root::new(&scratch);
    for (name, ..) in cases {
        root.compile(&format!("bin/{name}"), Binary { source: STATIC_RUNTIME, ..with_kernels(real(name)) });
    }
    let image = root.pack();
    for (name, driver, gpu, verdict) in cases {
        check(&scratch, &image, driver, gpu, Some(name)).is(verdict);
    }
}

#[test]
fn a_static_runtime_is_dated_by_its_kernels_and_beats_the_images_toolkit() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let root = Root::new(&scratch);
    root.toolkit("11.2");
    for (name, release) in
        [("12.0-sm_80", "12.0"), ("12.0-lz4", "12.0"), ("13.0-zstd", "13.0"), ("13.0-compute_80", "13.0")]
    {
        root.compile("app", Binary { source: STATIC_RUNTIME, ..with_kernels(real(name)) });
        root.check_program("/app", "460.32.03", "a100")
            .is("fails")
            .has("failure", &[&format!("CUDA {release},"), "(35)"]);
    }
    root.compile("app", Binary { source: STATIC_RUNTIME, ..with_kernels(made_up("80")) });
    root.check_program("/app", "460.32.03", "a100").is("unknown");
}

#[test]
fn the_linkers_empty_cubin_is_no_kernel_code() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let root = Root::new(&scratch);
    root.compile("app", with_kernels([real("13.0-empty"), vec![0; 24], real("13.0-zstd")].concat()));
    root.check(NEW, "h100").is("works");
    root.check(NEW, "t4").is("fails");
}

#[test]
fn a_program_with_code_for_only_some_kernels_is_unknown_but_a_dispatching_library_works() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let root = Root::new(&scratch);
    let containers = || ["100", "100", "90a", "80", "80,90"].map(made_up).concat();
    root.toolkit("13.0")
        .compile("mixed", with_kernels(containers()))
        .compile("tuned", with_kernels(["80,90,100", "100a"].map(made_up).concat()))
        .compile("usr/lib/libcublasLt.so.13", with_kernels(containers()))
        .compile("usr/lib/libmine.so", with_kernels(containers()))
        .compile("user", needing(&["libcublasLt.so.13", "libmine.so"]));
    root.check_program("/mixed", NEW, "h100").is("unknown").has("unknown", &["3 of the 5"]);
    root.check_program("/tuned", NEW, "h100").is("works");
    root.check_program("/user", NEW, "h100").is("works");
    root.check_program("/user", NEW, "t4").is("fails").has("failure", &["libcublasLt.so.13", "(209)"]);
}

#[test]
fn a_programs_ptx_does_not_make_its_libraries_portable() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let root = Root::new(&scratch);
    root.toolkit("10.2")
        .compile("usr/lib/libcudnn.so.7", with_kernels(made_up("60,70")))
        .compile("usr/lib/libcublas.so.10", with_kernels(["70,70@6.5", "70"].map(made_up).concat()))
        .compile("train", Binary { needs: &["libcudnn.so.7"], ..with_kernels(made_up("70,70@6.5")) })
        .compile("solve", Binary { needs: &["libcublas.so.10"], ..with_kernels(made_up("70,70@6.5")) });
    root.check_program("/train", NEW, "a100").is("fails").has("failure", &["/usr/lib/libcudnn.so.7"]);
    root.check_program("/solve", NEW, "a100").is("unknown");
}

#[test]
fn libraries_are_found_in_the_loaders_order() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let root = Root::new(&scratch);
    let program = |flags| Binary { flags, ..needing(&["libouter.so"]) };
    root.variables(&[("LD_LIBRARY_PATH", "/old")])
        .compile("old/libkernels.so", with_kernels(real("12.0-sm_60")))
        .compile("app/lib/libkernels.so", with_kernels(real("12.0-sm_80")))
        .compile("app/lib/libouter.so", needing(&["libkernels.so"]))
        .compile("app/bin/rpath", program(&["-Wl,--disable-new-dtags,-rpath,$ORIGIN/../lib"]))
        .compile("app/bin/runpath", program(&["-Wl,--enable-new-dtags,-rpath,$ORIGIN/../lib"]))
        .link("usr/bin/linked", "/app/bin/rpath");
    root.check_program("linked", NEW, "a100").is("works").has("note", &["/app/lib/libkernels.so"]);
    root.check_program("/app/bin/runpath", NEW, "a100").is("fails").has("failure", &["/old/libkernels.so"]);
}

#[test]
fn a_cuda_library_that_the_image_lacks_is_a_failure_but_the_drivers_are_not() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let root = Root::new(&scratch);
    let needs = &["libcuda.so.1", "libnvidia-ml.so.1", "libcudart.so.12", "libcublas.so.12"];
    root.write("usr/lib/libcudart.so.12", "").write("usr/lib/libcublas.so.11", "");
    root.compile("app", Binary { needs, ..with_kernels(real("12.0-sm_80")) });
    root.check(NEW, "a100").is("fails").has("failure", &["libcublas.so.12: cannot open shared object file"]);
    root.write("opt/blas/libcublas.so.12", "").write("etc/ld.so.cache", "glibc-ld.so.cache1.1");
    root.check(NEW, "a100").is("fails").has("failure", &["LD_LIBRARY_PATH has /opt/blas"]);
    root.variables(&[("LD_LIBRARY_PATH", "/opt/blas")]).check(NEW, "a100").is("works");
    root.write("lib/libc.so.6", "").write("lib/libm.so.6", "").check(NEW, "a100").has("note", &["needs libdl.so.2"]);
}

#[test]
fn a_programs_run_time_compiler_must_suit_the_gpu_and_the_driver() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let root = Root::new(&scratch);
    root.write("usr/lib/libnvrtc.so.11.2", "").write("usr/lib/libnvrtc-builtins.so.11.7", "");
    root.compile("app", needing(&["libnvrtc.so.11.2", "libcuda.so.1"]));
    root.check(NEW, "a100").is("works");
    root.check(NEW, "h100").is("unknown").has("unknown", &["NVRTC 11.7, which is older than h100"]);
    root.check("470.57.02", "a100").is("works-with-limits").has("limit", &["NVRTC 11.7", "(222)"]);
}

#[test]
fn samples_and_optional_libraries_with_old_kernels_are_notes() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let root = Root::new(&scratch);
    let old = || with_kernels(real("12.0-sm_60"));
    root.toolkit("12.0")
        .compile("usr/local/cuda/bin/nbody", old())
        .compile("usr/local/cuda/lib64/libnppc.so.12", old());
    root.check(NEW, "a100").is("works").has("note", &["nbody", "(209)"]).has("note", &["libnppc", "(209)"]);
    root.compile("opt/app/solver", with_kernels(real("12.0-sm_80")))
        .compile("opt/app/examples/hello", old())
        .compile("opt/app/libextra.so", old());
    root.check(NEW, "a100").is("works").has("note", &["hello", "(209)"]).has("note", &["libextra.so", "(209)"]);
    root.check(NEW, "p100").is("fails").has("failure", &["solver"]);
    root.check_program("/opt/app/examples/hello", NEW, "a100").is("fails");
}

#[test]
fn one_sample_beside_a_toolkit_is_a_note_but_an_image_of_samples_is_judged_by_them() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let root = Root::new(&scratch);
    root.toolkit("12.0").compile("opt/samples/first", with_kernels(real("12.0-sm_60")));
    root.check(NEW, "a100").is("works").has("note", &["first", "(209)"]);
    root.compile("opt/samples/second", with_kernels(real("12.0-sm_60"))).check(NEW, "a100").is("fails");
}

#[test]
fn programs_that_disagree_are_unknown_unless_the_runscript_names_one() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let root = Root::new(&scratch);
    root.compile("opt/first", with_kernels(real("12.0-sm_60"))).compile("opt/second", with_kernels(real("12.0-sm_80")));
    root.check(NEW, "a100").is("unknown").has("unknown", &["name the program"]);
    root.check(NEW, "h100").is("fails");
    root.write(".singularity.d/runscript", "#!/bin/sh\nexec /opt/first \"$@\"\n").check(NEW, "a100").is("fails");
}

#[test]
fn a_program_without_cuda_is_no_cuda_and_a_script_stands_for_the_image() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let root = Root::new(&scratch);
    root.toolkit("12.4").compile("bin/plain", Binary::default()).write("run.sh", "#!/bin/sh\n");
    root.check_program("plain", "460.32.03", "a100").is("no-cuda");
    root.check_program("/run.sh", "460.32.03", "a100").is("fails");
    scratch.gpurun(["check", "--gpu=a100", "root", "/bin/absent"]).run().exits(2).stderr_has("has no file /bin/absent");
}

#[test]
fn a_program_is_found_on_the_path_of_an_image_that_apptainer_built() {
    require!(Fixtures);
    check(&Scratch::new(), &fixture("def.sif"), NEW, "a100", Some("ls")).is("no-cuda");
}

#[test]
fn an_images_links_never_lead_to_the_hosts_files() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let root = Root::new(&scratch);
    let on_host = scratch.write("host/lib64/libcudart.so.12.4.127", "");
    root.link("usr/local/cuda", on_host.ancestors().nth(2).unwrap().to_str().unwrap()).link("opt/up", "../../host");
    root.link("usr/lib/libcudart.so.12", "libcudart.so.12").check("460.32.03", "a100").is("no-cuda");
}

#[test]
fn relocatable_code_is_linked_again_by_the_driver_if_every_object_suits_the_gpu() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let root = Root::new(&scratch);
    root.toolkit("12.0");
    let cases: [(&[&str], &[&str], &str); 9] = [
        (&["75"], &["75,75@8.0", "75,75@8.0"], "works-with-limits"),
        (&["75"], &["75,75@8.0", "75,80,90"], "works-with-limits"),
        (&["-"], &["75@8.0"], "works-with-limits"),
        (&["75"], &["75,90"], "works"),
        (&["75"], &["75,75@8.0", "75"], "fails"),
        (&["75"], &["75,75@8.0", "75,75@9.9"], "fails"),
        (&["100"], &["100,100@8.0"], "fails"),
        // The other source file was compiled whole, and has no PTX.
        (&["75", "75"], &["75,75@8.0"], "unknown"),
        (&["60", "75"], &["75,75@8.0"], "unknown"),
    ];
    for (linked, objects, verdict) in cases {
        println!("{linked:?} of {objects:?}");
        let [kernels, relocatable] = [linked, objects].map(|all| all.iter().flat_map(|it| made_up(it)).collect());
        root.compile("opt/solver", Binary { relocatable, ..with_kernels(kernels) });
        root.check_program("/opt/solver", "570.86.15", "h100").is(verdict);
    }
    let relocatable = [made_up("75,75@8.0"), made_up("75,80")].concat();
    root.compile("opt/solver", Binary { relocatable, ..with_kernels(made_up("75")) });
    let check = scratch.bash("gpurun check --format json --gpu a100 --gpu h100 root /opt/solver").run().json();
    assert_eq!([0, 1].map(|index| check["results"][index]["verdict"].clone()), ["works-with-limits", "fails"]);
}

#[test]
fn a_program_as_large_as_one_with_cublas_built_in_needs_nvrtc_only_for_some_calls() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let root = Root::new(&scratch);
    root.toolkit("12.8");
    let source = r#"const char *name = "libnvrtc.so.12";"#;
    root.compile("opt/solver", Binary { source, ..with_kernels(made_up("90")) });
    root.check_program("/opt/solver", NEW, "h100").is("fails");
    std::fs::File::options().write(true).open(root.path("opt/solver")).unwrap().set_len(100 << 20).unwrap();
    root.check_program("/opt/solver", NEW, "h100").is("works-with-limits").has("limit", &["libnvrtc.so.12"]);
}

#[test]
fn a_program_without_cuda_is_judged_by_the_plugin_that_it_names() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let root = Root::new(&scratch);
    let source = r#"const char *absent = "libabsent.so", *plain = "libcpu.so", *plugin = "libgpu.so";"#;
    root.toolkit("12.4").compile("opt/solver", Binary { source, ..Binary::default() });
    root.compile("usr/lib/libcpu.so", Binary::default()).compile("usr/lib/libother.so", with_kernels(made_up("80")));
    root.check_program("/opt/solver", NEW, "a100").is("no-cuda");
    root.compile("usr/lib/libgpu.so", with_kernels(made_up("80")));
    root.check_program("/opt/solver", NEW, "a100").is("works");
    root.check_program("/opt/solver", NEW, "h100").is("fails").has("failure", &["libgpu.so"]);
}

#[test]
fn a_program_whose_library_launches_kernels_through_the_driver_is_not_said_to_use_no_cuda() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let root = Root::new(&scratch);
    for (library, call) in [("video", "cuLaunchKernel"), ("mpi", "cuMemcpy")] {
        let source = format!(r#"const char *driver = "libcuda.so.1", *call = "{call}";"#);
        root.compile(&format!("usr/lib/lib{library}.so.1"), Binary { source: &source, ..Binary::default() });
    }
    root.compile("usr/lib/libvision.so.1", needing(&["libvideo.so.1"]));
    for (library, verdict) in [("libvideo.so.1", "unknown"), ("libmpi.so.1", "no-cuda"), ("libvision.so.1", "no-cuda")]
    {
        root.compile("opt/program", needing(&[library])).check_program("/opt/program", NEW, "h100").is(verdict);
    }
}
