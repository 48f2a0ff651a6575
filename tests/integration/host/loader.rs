//! The image's own loader finds the host's driver, and nothing hides it.

use super::node::*;
use crate::support::*;

#[test]
fn the_driver_loads_without_ld_library_path_and_ldconfig_lists_it() {
    require_node!();
    let node = Node::with_gpus(1);
    node.run(
        "gpurun $GLIBC env -u LD_LIBRARY_PATH ./load libcuda.so.1 libcuda.so libcuda.so.550.54.15 libnvidia-ml.so.1",
    )
    .prints("host\n".repeat(4));
    let listing = node.run("gpurun $GLIBC ldconfig -p");
    listing.stdout_has(") => /.singularity.d/libs/libcuda.so.1\n").stdout_has(") => /.singularity.d/libs/libcuda.so\n");
}

/// glibc's own `ldconfig` writes each layout, and its loader searches what gpurun made of it.
#[test]
fn every_entry_of_the_images_cache_is_still_found_in_every_layout() {
    require_node!();
    let node = Node::with_gpus(1);
    node.add_root();
    let names = [
        "libA.so.1",
        "libcuda.so.10",
        "libcuda2.so.1",
        "libcudart.so.9.2",
        "libcudart.so.12",
        "libnvidia.so",
        "libz3.so.4",
        "libé.so.1",
    ];
    for name in names {
        node.add_library(&format!("root/opt/lib/{name}"), name, "image", &[]);
    }
    node.add_library("root/opt/lib/libcuda.so.1", "libcuda.so.1", "stale", &[]);
    node.scratch.write("root/etc/ld.so.conf", "/opt/lib\n");
    for layout in ["new", "compat", "old"] {
        let load = format!("gpurun root env -u LD_LIBRARY_PATH ./load libcuda.so.1 {}", names.join(" "));
        let outcome = node.bash_after(&format!("/sbin/ldconfig -X -r root -c {layout}"), &load).run();
        outcome.prints(format!("host\n{}", "image\n".repeat(names.len())));
    }
    node.scratch.write("root/etc/ld.so.cache", "glibc-ld.so.cache1.1 and then damage");
    node.run("gpurun root env -u LD_LIBRARY_PATH ./load libcuda.so.1").prints("host\n");
}

#[test]
#[cfg(target_arch = "x86_64")]
fn the_images_tuned_libraries_keep_their_place() {
    require_node!();
    let node = Node::with_gpus(1);
    node.add_root();
    node.add_library("root/opt/lib/libfast.so.1", "libfast.so.1", "plain", &[]);
    node.add_library("root/opt/lib/glibc-hwcaps/x86-64-v2/libfast.so.1", "libfast.so.1", "tuned", &[]);
    let script = "gpurun --no-nv root ./load libfast.so.1; gpurun root ./load libfast.so.1";
    node.bash_after("/sbin/ldconfig -X -r root /opt/lib", script).run().prints("tuned\ntuned\n");
}

#[test]
fn a_stub_or_stale_driver_in_the_image_does_not_hide_the_hosts() {
    require_node!();
    let node = Node::with_gpus(1);
    node.add_root();
    let folders = [
        ("/usr/local/cuda/lib64/stubs", "libcuda.so"),
        ("/usr/local/cuda/compat", "libcuda.so.520.61.05"),
        ("/usr/lib64", "libcuda.so.470.42.01"),
    ];
    for (folder, file) in folders {
        node.add_library(&format!("root{folder}/{file}"), "libcuda.so.1", "image", &[]);
        node.link(&format!("root{folder}/libcuda.so.1"), file);
    }
    for (folder, _) in folders {
        node.scratch.write("root/.singularity.d/env/90-environment.sh", format!("export LD_LIBRARY_PATH={folder}"));
        node.compile("rpath", "load.c", &[format!("-Wl,--disable-new-dtags,-rpath,{folder}")]);
        let inside =
            format!("sh -c './load libcuda.so.1; LD_LIBRARY_PATH={folder} ./load libcuda.so.1; ./rpath libcuda.so.1'");
        node.run(&format!("gpurun --no-nv root {inside}; gpurun root {inside}; gpurun --cuda-check=off root {inside}"))
            .prints("image\n".repeat(3) + &"host\n".repeat(6));
    }
}

#[test]
fn a_musl_image_gets_the_driver_first_in_its_search_path() {
    require_node!();
    let node = Node::with_gpus(1);
    node.add_root();
    let loader = format!("ld-musl-{}", std::env::consts::ARCH);
    node.scratch.write(format!("root/lib/{loader}.so.1"), "");
    let show = format!("gpurun root cat /etc/{loader}.path");
    node.run(&format!("gpurun --writable root true; test ! -e root/etc/{loader}.path")).succeeds();
    node.run(&show).prints("/.singularity.d/libs\n/lib:/usr/local/lib:/usr/lib");
    node.scratch.write(format!("root/etc/{loader}.path"), "/opt/lib\n");
    node.run(&show).prints("/.singularity.d/libs\n/opt/lib\n");
}

fn node_with_cuda_image(driver: &str, runtime: &str) -> Node {
    let node = Node::bare();
    node.add_module(driver, 1);
    node.add_device_nodes(1);
    node.add_driver("local/nvidia/lib64", driver);
    node.add_root();
    node.add_library(&format!("root/usr/local/cuda/lib64/libcudart.so.{runtime}"), "libcudart.so.12", "image", &[]);
    node
}

#[test]
fn a_driver_that_is_too_old_stops_only_a_job_that_has_a_gpu() {
    require_node!();
    let node = node_with_cuda_image("460.32.03", "12.4.127");
    node.link("root/usr/local/cuda/lib64/libcudart.so.12", "libcudart.so.12.4.127");
    let linking = ["-Wl,--no-as-needed,-rpath,/usr/local/cuda/lib64", "root/usr/local/cuda/lib64/libcudart.so.12"];
    node.compile("root/usr/bin/uses-cuda", "load.c", &linking.map(String::from));
    node.run("gpurun root ./load libcuda.so.1").prints("host\n").stderr_has("460.32.03");
    let launch = |runtime: &str| node.run(&format!("{runtime} root /usr/bin/uses-cuda libcuda.so.1"));
    launch("gpurun").exits(255).stdout_is("").stderr_has("460.32.03").stderr_has("12.4");
    for warned in ["gpurun --cuda-check=warn", "singularity exec --nv"] {
        launch(warned).prints("host\n").stderr_has("460.32.03");
    }
    for unchecked in ["gpurun --cuda-check=off", "gpurun --gpus none", "CUDA_VISIBLE_DEVICES=-1 gpurun"] {
        launch(unchecked).prints("host\n").stderr_is("");
    }
}

#[test]
fn the_images_forward_compatibility_driver_replaces_cuda_but_not_nvml() {
    require_node!();
    let node = node_with_cuda_image("470.82.01", "12.4.127");
    for name in ["libcuda", "libnvidia-ptxjitcompiler"] {
        node.add_library(
            &format!("root/usr/local/cuda/compat/{name}.so.550.54.15"),
            &format!("{name}.so.1"),
            "compat",
            &[],
        );
    }
    let load = "./load libcuda.so.1 libcuda.so libnvidia-ptxjitcompiler.so.1 libnvidia-ml.so.1";
    node.run(&format!("gpurun root {load}; gpurun root env -u LD_LIBRARY_PATH {load}"))
        .prints("compat\ncompat\ncompat\nhost\n".repeat(2));
}
