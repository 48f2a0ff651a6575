//! Any package with CUDA code, the libraries that it opens, its processor, and what to install instead.

use super::root::*;
use crate::support::*;

const NEW: &str = "580.65.06";
const CUBLAS_WHEEL: &str = "nvidia/cublas/lib/libcublas.so.12";

fn importing(root: &Root, modules: &str, driver: &str, gpu: &str) -> Answer {
    root.check_job(&format!("root python -c 'import {modules}'"), driver, gpu)
}

#[test]
fn no_package_excuses_another_and_those_that_disagree_get_a_row_each() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let root = Root::new(&scratch);
    root.python().toolkit("12.4").compile("opt/conda/bin/__nvcc_device_query", with_kernels(made_up("90")));
    root.package("search", with_kernels(made_up("70,80"))).check(NEW, "h100").is("fails");
    root.package("boost", with_kernels(made_up("70,80,90")));
    let parts = root.check(NEW, "h100").is("unknown").0["parts"].to_string();
    assert!(parts.contains(r#""name":"search","verdict":"fails""#) && parts.contains(r#""boost","verdict":"works""#));
    let text = scratch.bash("gpurun check --gpu h100 root").run();
    text.succeeds().stdout_has("  PACKAGE  VERDICT\n  search   fails\n  boost    works\n");
    root.check(NEW, "a100").is("works");
    root.check(NEW, "b200").is("fails");
}

#[test]
fn an_extension_needs_its_own_runtime_and_the_framework_that_it_links() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let root = Root::new(&scratch);
    let framework = Binary { needs: &["libcudart.so.13"], ..with_kernels(made_up("80,90")) };
    root.python().pytorch(PACKAGES, "13.0", made_up("80")).compile(&package("torch/lib/libtorch_cuda.so"), framework);
    for (name, needs) in
        [("old", ["libtorch_cuda.so", "libcudart.so.12"]), ("new", ["libtorch_cuda.so", "libcudart.so.13"])]
    {
        root.package(name, Binary { needs: &needs, ..with_kernels(made_up("90,100")) });
    }
    root.record("nvidia_cuda_runtime-13.0.96", &[])
        .compile(&package("new/attention/_optional.so"), with_kernels(made_up("100").repeat(9)));
    importing(&root, "old", NEW, "h100").is("fails").has("failure", &["libcudart.so.12", "built for CUDA 12"]);
    importing(&root, "new", NEW, "h100").is("works").has("note", &["_optional.so"]);
    importing(&root, "new", NEW, "b200").is("fails").has("failure", &["libtorch_cuda.so"]);
}

#[test]
fn of_builds_for_several_releases_the_one_for_the_installed_runtime_counts() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let root = Root::new(&scratch);
    root.python().write("usr/lib/libcudart.so.12", "").write(&package("bits/__init__.py"), "");
    for (release, needs, copies) in [("118", ["libcudart.so.11.0"], 2), ("124", ["libcudart.so.12"], 1)] {
        let library = Binary { needs: &needs, ..with_kernels(made_up("90").repeat(copies)) };
        root.compile(&package(&format!("bits/libbits_cuda{release}.so")), library);
    }
    importing(&root, "bits", NEW, "h100").is("works").has("note", &["cuda124"]);
}

#[test]
fn a_library_that_is_opened_by_name_must_be_found_as_the_job_would_find_it() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let root = Root::new(&scratch);
    let source = r#"const char *name = "libcublas.so.12", *optional = "libnccl.so.2";"#;
    root.python().toolkit("12.4").package("translate", Binary { source, ..with_kernels(made_up("70,90")) });
    importing(&root, "translate", NEW, "h100").is("fails").has("failure", &["pip install nvidia-cublas-cu12"]);
    root.compile(&package(CUBLAS_WHEEL), with_kernels(made_up("90")));
    importing(&root, "translate", NEW, "h100").is("fails").has("failure", &["not on the loader's path"]);
    let on_path = format!("--env LD_LIBRARY_PATH=/{PACKAGES}/nvidia/cublas/lib root python -c 'import translate'");
    root.check_job(&on_path, NEW, "h100").is("works");
    root.check_job(&on_path, NEW, "v100").is("fails").has("failure", &[CUBLAS_WHEEL, "(209)"]);

    root.pytorch(PACKAGES, "12.4", made_up("90"));
    root.compile(
        &package("torch/lib/libtorch_cuda.so"),
        Binary { needs: &["libcublas.so.12"], ..with_kernels(made_up("90")) },
    );
    importing(&root, "torch, translate", NEW, "h100").is("works");
    root.record("translate-1.0", &["nvidia-cublas-cu12>=12.1"]);
    importing(&root, "translate", NEW, "h100").is("works");

    root.compile(&package(CUBLAS_WHEEL), Binary { flags: &["-Wl,-soname,libcublas.so.11"], ..Binary::default() });
    importing(&root, "translate", NEW, "h100").is("fails").has("failure", &["it is libcublas.so.11"]);
    root.write(&package(CUBLAS_WHEEL), "");
    importing(&root, "translate", NEW, "h100").is("fails").has("failure", &["no ELF file"]);
}

#[test]
fn a_library_whose_functions_are_looked_up_counts_though_its_name_is_computed() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let root = Root::new(&scratch);
    let (source, kernels) = (r#"const char *function = "cublasCreate_v2";"#, || with_kernels(made_up("70,90")));
    root.python().toolkit("12.4").package("deep", Binary { source, ..kernels() });
    importing(&root, "deep", NEW, "h100").is("unknown").has("unknown", &["libcublas.so", "the image lacks it"]);
    root.check_job("root python -c 'import deep; deep.matmul()'", NEW, "h100").is("fails");
    let source = &format!(r#"{source} const char *mark = "CUBLAS_LOGINFO_DBG";"#);
    root.package("built_in", Binary { source, ..kernels() });
    importing(&root, "built_in", NEW, "h100").is("works");
    root.compile("usr/lib/libcublas.so.12", with_kernels(made_up("90")));
    importing(&root, "deep", NEW, "h100").is("works");
}

#[test]
fn a_library_of_a_wheel_that_a_package_needs_is_found_wherever_that_wheel_puts_it() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let root = Root::new(&scratch);
    let library = "maker/codec/lib64/libcodec.so.5";
    root.python()
        .toolkit("12.4")
        .package("frames", Binary { needs: &["libcodec.so.5"], ..with_kernels(made_up("90")) });
    root.compile(&package(library), Binary::default()).record("maker_codec_cu12-5.0", &[]);
    root.write(&package("maker_codec_cu12-5.0.dist-info/RECORD"), format!("{library},sha256=,1\n"));
    root.record("frames_cu12-1.0", &["libframes-cu12"]).record("libframes_cu12-1.0", &["frames-cu12"]);
    importing(&root, "frames", NEW, "h100").is("fails").has("failure", &["libcodec.so.5"]);
    root.record("libframes_cu12-1.0", &["frames-cu12", "maker-codec-cu12==5.0"]);
    importing(&root, "frames", NEW, "h100").is("works");
}

#[test]
fn the_parts_of_cudnn_must_be_there_and_have_code_for_the_gpu() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let root = Root::new(&scratch);
    root.python()
        .toolkit("12.9")
        .package("net", Binary { needs: &["libcudnn.so.9"], ..with_kernels(made_up("70,90")) });
    root.compile(
        "usr/lib/libcudnn.so.9",
        Binary { source: r#"const char *a = "libcudnn_graph.so", *b = "libcudnn_ops.so";"#, ..Binary::default() },
    );
    importing(&root, "net", NEW, "h100").is("unknown").has("unknown", &["libcudnn_ops.so.9"]);
    importing(&root, "net; net.Conv2d()", NEW, "h100").is("fails").has("failure", &["libcudnn_graph.so.9"]);
    for part in ["graph", "engines_precompiled", "engines_runtime_compiled", "heuristic"] {
        root.write(&format!("usr/lib/libcudnn_{part}.so.9"), "");
    }
    importing(&root, "net; net.Conv2d()", NEW, "h100").is("unknown");
    root.compile("usr/lib/libcudnn_ops.so.9", with_kernels(made_up("75,90")));
    importing(&root, "net", NEW, "h100").is("works");
    importing(&root, "net", NEW, "v100").is("fails").has("failure", &["pip install 'nvidia-cudnn-cu12<9.11'"]);
}

#[test]
fn a_compiler_newer_than_the_driver_fails_only_the_plugin_that_fetches_ptx() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let root = Root::new(&scratch);
    root.python().write("usr/lib/libnvrtc.so.12", "").write("usr/lib/libnvrtc-builtins.so.12.9", "");
    root.compile("opt/md/libDynamics.so", Binary::default());
    root.package("md", Binary { flags: &["-Wl,-rpath,/opt/md"], ..needing(&["libDynamics.so"]) });
    for (function, verdict) in [("nvrtcGetPTX", "fails"), ("nvrtcGetCUBIN", "works")] {
        let source = &format!("int {function}(void); int get(void) {{ return {function}(); }}");
        root.compile(
            "opt/md/plugins/libDynamicsCUDA.so",
            Binary { source, ..needing(&["libnvrtc.so.12", "libcuda.so.1"]) },
        );
        assert!(importing(&root, "md", "535.183.01", "a100").0["verdict"].as_str().unwrap().starts_with(verdict));
        importing(&root, "md", NEW, "a100").is("works");
    }
}

#[test]
fn what_only_opens_the_driver_is_unknown_and_a_cpu_framework_on_a_cuda_base_is_no_cuda() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let root = Root::new(&scratch);
    root.python().package("jit", Binary { source: r#"const char *driver = "libcuda.so";"#, ..Binary::default() });
    root.check(NEW, "h100").is("unknown");
    root.toolkit("12.4").write(&package("torch/version.py"), "cuda = None\nhip = None\n");
    root.check(NEW, "h100").is("no-cuda").has("note", &["PyTorch was built without CUDA"]);
    importing(&root, "torch", NEW, "h100").is("no-cuda");
}

#[test]
fn a_package_opens_the_driver_through_one_that_it_links_and_not_through_what_it_bundles() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let root = Root::new(&scratch);
    root.python().write(&package("jit/__init__.py"), "");
    for (name, folder, verdict) in [("renderer", "jit", "unknown"), ("video", "video.libs", "no-cuda")] {
        let opener = Binary { source: r#"const char *driver = "libcuda.so";"#, ..Binary::default() };
        root.compile(&package(&format!("{folder}/libcore.so")), opener);
        let flags = [&*format!("-Wl,-rpath,$ORIGIN/../{folder}")];
        root.package(name, Binary { flags: &flags, ..needing(&["libcore.so"]) });
        importing(&root, name, NEW, "h100").is(verdict);
    }
}

#[test]
fn a_library_that_is_not_cudas_fails_the_program_that_needs_it() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let root = Root::new(&scratch);
    root.python().toolkit("12.4");
    root.compile("app", Binary { needs: &["libfftw3.so.3", "libgomp.so.1"], ..with_kernels(made_up("90")) });
    root.check_program("/app", NEW, "h100").is("fails").has("failure", &["libfftw3.so.3, libgomp.so.1"]);
    root.write("usr/lib/libfftw3.so.3", "").write("usr/lib/libgomp.so.1", "").check(NEW, "h100").is("works");
}

#[test]
#[cfg(target_arch = "x86_64")]
fn the_image_must_be_for_the_nodes_processor_and_a_wheel_for_the_images() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let root = Root::new(&scratch);
    root.python().toolkit("12.8").compile("bin/sh", Binary::default()).package("net", with_kernels(made_up("90,100")));
    root.check(NEW, "h200").is("works");
    for gpu in ["GH200", "NVIDIA GB200"] {
        root.check(NEW, gpu).is("fails").has("failure", &["amd64", "arm64"]);
    }
    scratch.write("cluster.toml", "[[target]]\ndriver = 580\ngpu = 'H100'\narchitecture = 'aarch64'\n");
    scratch.bash("gpurun check --targets cluster.toml root").run().exits(1).stdout_has("Exec format error");
    let module = package("net/_C.abi3.so");
    let mut for_arm = std::fs::read(root.path(&module)).unwrap();
    for_arm[18] = 183;
    root.write(&module, for_arm).check(NEW, "h200").is("fails").has("failure", &["_C.abi3.so is for arm64"]);
}

#[test]
fn a_build_for_the_other_makers_gpus_is_said_to_be_that() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let root = Root::new(&scratch);
    root.python().pytorch(PACKAGES, "12.4", made_up("90"));
    for gpu in ["mi250x", "AMD Instinct MI300A", "gfx942"] {
        root.check("6.8.5", gpu).is("fails").has("failure", &["is a CUDA build"]);
    }
    root.write(&package("torch/version.py"), "cuda = None\nhip: Optional[str] = '6.2.41133'\n");
    root.check(NEW, "h100").is("no-cuda").has("note", &["PyTorch is a ROCm build"]);
    root.check(NEW, "mi250x").is("unknown").has("unknown", &["ROCm build"]);
    root.compile("app", needing(&["libamdhip64.so.6"])).check_program("/app", NEW, "h100").has("note", &["ROCm"]);
}

#[test]
fn the_remedy_names_the_build_that_suits_every_target_or_says_that_none_does() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let root = Root::new(&scratch);
    root.python().pytorch(PACKAGES, "12.8", made_up("70,80,90,100"));
    let cases = [
        ("--driver 570 --gpu p100", "'torch>=2.8,<2.15' --index-url https://download.pytorch.org/whl/cu126"),
        ("--driver 570 --gpu p100 --gpu gb200", "whl/cu126"),
        ("--driver 470 --driver 570 --gpu p100", "whl/cu118"),
        ("--driver 570 --gpu p100 --gpu b200", "no published build of PyTorch"),
        ("--gpu k80 --gpu b200", "no build suits every target"),
    ];
    for (targets, remedy) in cases {
        scratch.bash(format!("gpurun check {targets} root")).run().exits(1).stdout_has(remedy);
    }
    // No build helps the P100, whose driver has dropped it.
    let mixed = "gpurun check --driver 590 --gpu p100 --gpu h100 root | grep -c whl/";
    scratch.bash(mixed).run().stdout_has("0\n");
}

#[test]
fn a_remedy_brings_the_release_of_a_library_that_the_package_and_the_drivers_need() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let root = Root::new(&scratch);
    root.python()
        .package("net", Binary { needs: &["libcurand.so.10", "libcublas.so.13"], ..with_kernels(made_up("90")) });
    importing(&root, "net", NEW, "h100").has("failure", &["pip install nvidia-cublas nvidia-curand\""]);

    root.write("usr/lib/libnvrtc.so.12", "").write("usr/lib/libnvrtc-builtins.so.12.9", "");
    let source = "int nvrtcGetPTX(void); int get(void) { return nvrtcGetPTX(); }";
    root.package("openmm", Binary { source, ..needing(&["libnvrtc.so.12"]) });
    importing(&root, "openmm", "535.183.01", "a100")
        .has("failure", &["'openmm[cuda12]' 'nvidia-cuda-nvrtc-cu12<12.3'"]);
}

#[test]
fn a_framework_whose_label_gives_no_release_has_that_of_the_wheels_that_it_asks_for() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let root = Root::new(&scratch);
    let label = package("tensorflow/python/platform/build_info.py");
    root.python().compile(&package("tensorflow/libtensorflow_cc.so.2"), with_kernels(made_up("90")));
    root.record("tensorflow-2.22.1", &["nvidia-cublas-cu12<13.0,>=12.5.3.2; extra == \"and-cuda\""]);
    root.write(&label, "build_info = OrderedDict([('is_cuda_build', True), ('is_rocm_build', False)])");
    root.check(NEW, "h100").is("fails").has("failure", &["libcublas.so.12", "tensorflow[and-cuda]"]);
    root.write(&label, "build_info = OrderedDict([('is_cuda_build', False), ('is_rocm_build', False)])");
    root.check(NEW, "h100").is("no-cuda");
}

#[test]
fn another_package_with_cuda_code_does_not_excuse_the_framework_that_a_model_library_computes_with() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let root = Root::new(&scratch);
    root.python().pytorch(PACKAGES, "12.4", made_up("80")).package("boost", with_kernels(made_up("80,90")));
    root.compile(&package("tensorflow/libtensorflow_cc.so.2"), with_kernels(made_up("90")));
    root.write(&package("tensorflow/python/platform/build_info.py"), "build_info = {'is_cuda_build': True}");
    for name in ["transformers", "hub"] {
        root.write(&package(&format!("{name}/__init__.py")), "");
        root.record(&format!("{name}-4.46.2"), &["torch; extra == 'torch'", "tensorflow; extra == 'tf'"]);
    }
    importing(&root, "boost, transformers", NEW, "a100").is("works");
    importing(&root, "boost, transformers", NEW, "h100").is("unknown").has("unknown", &["libtorch_cuda.so"]);
    importing(&root, "transformers", NEW, "h100").is("fails");
    let parts = importing(&root, "tensorflow, transformers", NEW, "h100").0["parts"].to_string();
    assert!(parts.contains("TensorFlow") && !parts.contains("PyTorch"), "{parts}");
    importing(&root, "boost, hub", NEW, "h100").is("works");
}

#[test]
fn the_packages_below_nvidia_are_judged_each_by_itself() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let root = Root::new(&scratch);
    root.python().toolkit("12.4").write(&package("nvidia/__init__.py"), "");
    root.package("nvidia/loader", Binary::default()).write(&package("nvidia/loader/__init__.py"), "pass");
    root.compile(&package("nvidia/loader/liboperators.so"), with_kernels(made_up("70,80")));
    root.package("nvidia/codec", with_kernels(made_up("80,90"))).write(&package("nvidia/codec/__init__.py"), "pass");
    root.compile(&package("nvidia/packer/lib/libpacker.so.5"), with_kernels(made_up("60")));
    importing(&root, "nvidia.loader.fn", NEW, "h100").is("fails").has("failure", &["liboperators.so"]);
    importing(&root, "nvidia.loader", NEW, "v100").is("works");
    root.check_job("root python -c 'from nvidia import codec'", NEW, "h100").is("works");
    importing(&root, "nvidia.codec", NEW, "v100").is("fails");
    // Scripts import these to learn where the libraries lie.
    importing(&root, "nvidia, nvidia.packer.lib, nvidia.loader", NEW, "v100").is("works");
    importing(&root, "nvidia.codec, nvidia.absent", NEW, "h100").is("unknown").has("unknown", &["nvidia.absent"]);
    let parts = root.check(NEW, "h100").is("unknown").0["parts"].to_string();
    assert!(parts.contains(r#""nvidia.loader","verdict":"fails""#) && !parts.contains("packer"), "{parts}");
    root.check(NEW, "a100").is("works");
}

#[test]
fn of_modules_for_several_pythons_the_one_for_the_jobs_counts() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let root = Root::new(&scratch);
    root.python().toolkit("12.4").write(&package("codec/__init__.py"), "");
    for (python, kernels) in [("39", "70,80"), ("312", "90"), ("313", "70,80")] {
        let name = format!("codec/impl.cpython-{python}-x86_64-linux-gnu.so");
        root.compile(&package(&name), with_kernels(made_up(kernels)));
    }
    importing(&root, "codec", NEW, "h100").is("works");
    importing(&root, "codec", NEW, "a100").is("fails").has("failure", &["cpython-312"]);
}

#[test]
fn python_that_launches_kernels_through_the_driver_is_not_said_to_use_no_cuda() {
    let scratch = Scratch::new();
    let root = Root::new(&scratch);
    root.python().write(&package("counter/cuda.py"), "driver.cuInit(0)\ndriver.cuDeviceGetCount(count)\n");
    importing(&root, "counter", NEW, "h100").is("no-cuda");
    root.check(NEW, "h100").is("no-cuda");
    let calls = "cuda.cuInit(0)\ncuda.cuModuleLoadData(module, code)\ncuda.cuLaunchKernel(kernel)\n";
    root.write(&package("tiny/runtime/ops_cuda.py"), calls);
    importing(&root, "tiny", NEW, "h100").is("unknown").has("unknown", &["ops_cuda.py"]);
    root.check(NEW, "h100").is("unknown");
    importing(&root, "counter", NEW, "h100").is("no-cuda");
    root.pytorch(PACKAGES, "12.4", made_up("90")).check(NEW, "h100").is("works");
    importing(&root, "torch, counter", NEW, "h100").is("works");
    importing(&root, "torch, tiny", NEW, "b200").is("fails");
}

#[test]
fn a_package_finds_the_wheels_that_its_distribution_asks_for_whatever_that_is_called() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let root = Root::new(&scratch);
    root.python().toolkit("12.4").compile(&package(CUBLAS_WHEEL), with_kernels(made_up("90")));
    root.package("qubits", Binary { needs: &["libcublas.so.12"], ..with_kernels(made_up("90")) });
    root.record("another-1.0", &["nvidia-cublas-cu12"])
        .write(&package("another-1.0.dist-info/RECORD"), "qubits2/a.py,,\n");
    importing(&root, "qubits", NEW, "h100").is("fails").has("failure", &["not on the loader's path"]);
    root.record("quantum_cu12-1.0", &["nvidia-cublas-cu12"]);
    root.write(&package("quantum_cu12-1.0.dist-info/RECORD"), "bin/qubits,,\nqubits/__init__.py,,\n");
    importing(&root, "qubits", NEW, "h100").is("works");
    root.check(NEW, "h100").is("works");
}

#[test]
fn a_folder_of_libraries_is_no_package_beside_one_that_is() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let root = Root::new(&scratch);
    root.python().toolkit("12.4").compile(&package("lib/libsolver.so"), with_kernels(made_up("70")));
    root.check(NEW, "h100").is("fails");
    root.package("qubits", with_kernels(made_up("90"))).check(NEW, "h100").is("works");
    root.write(&package("lib/__init__.py"), "").check(NEW, "h100").is("unknown");
}

#[test]
fn a_path_file_adds_folders_of_packages_by_name_and_by_code() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let root = Root::new(&scratch);
    root.python().toolkit("12.4").package("dsl/inner/tiles", with_kernels(made_up("90")));
    let code = "import sys, os, dsl; sys.path.insert(0, os.path.join(dsl.__path__[0], 'inner'))";
    for line in ["dsl/inner\n", code] {
        root.write(&package("dsl.pth"), line);
        importing(&root, "tiles", NEW, "h100").is("works");
        importing(&root, "tiles", NEW, "a100").is("fails");
        importing(&root, "torch", NEW, "h100").is("fails");
    }
    root.write(&package("dsl.pth"), "import sys, os; sys.path.append(os.environ['MORE'])");
    importing(&root, "torch", NEW, "h100").is("unknown");
}

#[test]
fn of_builds_for_several_releases_of_another_library_the_one_that_loads_counts() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let root = Root::new(&scratch);
    root.python().toolkit("12.4").write(&package("video/__init__.py"), "");
    for (build, needs) in [(4, ["libavutil.so.56"]), (5, ["libavutil.so.57"]), (6, ["libavutil.so.58"])] {
        let library = Binary { needs: &needs, ..with_kernels(made_up("90")) };
        root.compile(&package(&format!("video/libvideo_core{build}.so")), library);
    }
    importing(&root, "video", NEW, "h100").is("fails").has("failure", &["libavutil.so.5"]);
    root.compile("usr/lib/libavutil.so.57", Binary::default());
    importing(&root, "video", NEW, "h100").is("works").has("note", &["libvideo_core5.so"]);
}

#[test]
fn where_some_kernels_are_ptx_that_is_too_new_the_remedy_names_the_driver() {
    require!(Program("cc"));
    let scratch = Scratch::new();
    let root = Root::new(&scratch);
    root.python().toolkit("12.8").package("vllm", with_kernels([made_up("80,90"), made_up("80,80@8.7")].concat()));
    let answer = importing(&root, "vllm", "550.54.14", "h100");
    answer.is("unknown").has("unknown", &["(222)", "use a node with driver 570"]);
    assert!(!answer.0.to_string().contains("pip install"), "{}", answer.0);
}
