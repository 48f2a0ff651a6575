//! Finding the driver, and what comes with it.

use super::node::*;
use crate::support::*;

const LOAD_DRIVER: &str = "gpurun $GLIBC ./load libcuda.so.1";

fn node_without_driver() -> Node {
    let node = Node::bare();
    node.add_module(VERSION, 1);
    node.add_device_nodes(1);
    node
}

#[test]
fn the_driver_is_found_wherever_sites_put_it() {
    require_node!();
    let node = node_without_driver();
    node.add_driver("my driver/usr/lib64", VERSION);
    let folder = node.scratch.path("my driver/usr/lib64").display().to_string();
    let finds = |prelude: &str, setting: &str, origin: &str| {
        let script = format!("{setting}\n{LOAD_DRIVER}; gpurun --dry-run $GLIBC true");
        node.bash_after(prelude, &script).run().succeeds().stderr_is("").stdout_has("host\n").stdout_has(origin);
    };
    node.run(LOAD_DRIVER).prints("missing\n");

    finds("", &format!("export LD_LIBRARY_PATH='/nowhere:{folder}'"), "from LD_LIBRARY_PATH");
    finds("", "export GPURUN_DRIVER_ROOT=\"$W/my driver\"", "from the configured driver root");
    let into_cache = format!(
        "mount -t tmpfs none /var/cache; /sbin/ldconfig -X -C /run/cache '{folder}'; mount --bind /run/cache /etc/ld.so.cache"
    );
    finds(&into_cache, "", "from the loader cache");
    finds("mkdir /run/nvidia; ln -s \"$W/my driver\" /run/nvidia/driver", "", "one of the usual places");
    node.remove("run/nvidia");

    // The spec is stale: it still names the version before the last update.
    node.scratch
        .write("run/cdi/nvidia.yaml", format!("containerEdits:\n  mounts:\n  - hostPath: {folder}/libcuda.so.535.1\n"));
    finds("", "", "from the CDI spec");
    let root = node.scratch.path("my driver");
    node.scratch.write(node.scratch.site_config().join("config.toml"), format!("[gpu]\ndriver-root = {root:?}"));
    finds("", "", "from the configured driver root");
}

#[test]
fn stubs_compat_and_other_versions_on_the_host_are_passed_over() {
    require_node!();
    let node = Node::with_gpus(1);
    for (folder, file) in [("stubs", "libcuda.so"), ("old", "libcuda.so.535.54.03"), ("compat", "libcuda.so.550.54.15")]
    {
        node.add_library(&format!("{folder}/{file}"), "libcuda.so.1", "wrong", &[]);
        node.link(&format!("{folder}/libcuda.so.1"), file);
    }
    node.run(&format!("LD_LIBRARY_PATH=$W/stubs:$W/old:$W/compat {LOAD_DRIVER}")).prints("host\n").stderr_is("");
}

#[test]
fn only_nvidias_libraries_come_each_under_all_its_names() {
    require_node!();
    let node = Node::with_gpus(1);
    let files = [
        ("libnvidia-newpart.so.550.54.15", "libnvidia-newpart.so.4"),
        ("vdpau/libvdpau_nvidia.so.550.54.15", "libvdpau_nvidia.so.1"),
        ("libnvidia-egl-gbm.so.1.1.1", "libnvidia-egl-gbm.so.1"),
        ("libnvidia-ngx.so.535.54.03", "unwanted"),
        ("libnvidia-gtk3.so.550.54.15", "unwanted"),
        ("libnvidia-container.so.1.17.0", "unwanted"),
        ("libGL.so.1.7.0", "unwanted"),
        ("libOpenCL.so.1.0.0", "unwanted"),
        ("libcudart.so.12.4.127", "unwanted"),
    ];
    for (file, soname) in files {
        node.add_library(&format!("local/nvidia/lib64/{file}"), soname, "host", &[]);
    }
    node.link("local/nvidia/lib64/libnvidia-ml.so", "libnvidia-ml.so.1");
    node.run("gpurun $GLIBC ls /.singularity.d/libs | sed s/550.54.15/V/ | LC_ALL=C sort | xargs").prints(
        "libcuda.so libcuda.so.1 libcuda.so.V libnvidia-egl-gbm.so.1 libnvidia-egl-gbm.so.1.1.1 libnvidia-ml.so \
         libnvidia-ml.so.1 libnvidia-ml.so.V libnvidia-newpart.so.4 libnvidia-newpart.so.V \
         libnvidia-ptxjitcompiler.so.1 libnvidia-ptxjitcompiler.so.V libvdpau_nvidia.so.1 libvdpau_nvidia.so.V\n",
    );
    node.run("gpurun $GLIBC sh -c 'echo >>/.singularity.d/libs/libcuda.so'").stderr_has("Read-only file system");
}

#[test]
fn tools_and_vendor_files_come_without_the_hosts_paths() {
    require_node!();
    let node = Node::with_gpus(1);
    for tool in ["nvidia-smi", "nvidia-cuda-mps-control"] {
        node.scratch.write_executable(format!("local/nvidia/bin/{tool}"), format!("#!/bin/sh\necho I am {tool}"));
    }
    node.add_library("local/nvidia/lib64/libnvidia-opencl.so.550.54.15", "libnvidia-opencl.so.1", "host", &[]);
    node.add_library("local/nvidia/lib64/libGLX_nvidia.so.550.54.15", "libGLX_nvidia.so.0", "host", &[]);
    let share = |path: &str, text: &str| node.scratch.write(format!("local/nvidia/share/{path}"), text);
    share("vulkan/icd.d/nvidia_icd.json", "{\"library_path\": \"/usr/lib64/libGLX_nvidia.so.0\"}\n");
    share("vulkan/icd.d/intel_icd.json", "{}");
    share("glvnd/egl_vendor.d/10_nvidia.json", "egl\n");
    share("nvidia/nvoptix.bin", "weights\n");
    node.run(
        "gpurun $GLIBC sh -c 'nvidia-smi; nvidia-cuda-mps-control; cd /usr/share
         cat vulkan/icd.d/* glvnd/egl_vendor.d/* nvidia/nvoptix.bin /etc/OpenCL/vendors/nvidia.icd'",
    )
    .prints(
        "I am nvidia-smi\nI am nvidia-cuda-mps-control\n{\"library_path\": \"libGLX_nvidia.so.0\"}\negl\nweights\n\
         libnvidia-opencl.so.1\n",
    );
}

#[test]
fn a_sandbox_and_an_overlay_keep_no_stand_ins_for_the_driver() {
    require_node!();
    let node = Node::with_gpus(1);
    node.scratch.write_executable("local/nvidia/bin/nvidia-smi", "#!/bin/sh\necho I am nvidia-smi");
    node.scratch.write("local/nvidia/share/glvnd/egl_vendor.d/10_nvidia.json", "egl\n");
    node.add_root();
    node.run(
        "rm -f root/etc/ld.so.cache; mkdir layer
         for options in '--overlay layer' --writable; do gpurun $options -B .:/mnt root sh -c 'nvidia-smi; /mnt/load libcuda.so.1'; done
         find root layer/upper -name '*nvidia*' -o -name ld.so.cache",
    )
    .prints("I am nvidia-smi\nhost\n".repeat(2))
    .stderr_has("left out: /usr/share/glvnd/egl_vendor.d/10_nvidia.json");
}

#[test]
fn gpus_are_on_under_gpurun_and_need_nv_under_singularity() {
    require_node!();
    let node = Node::with_gpus(1);
    node.run(
        "for runtime in gpurun 'gpurun --no-nv' 'singularity exec' 'singularity exec --nv' 'env SINGULARITY_NV=1 apptainer exec'
         do $runtime $GLIBC ./load libcuda.so.1; done",
    )
    .prints("host\nmissing\nmissing\nhost\nhost\n");
    assert!(!node.scratch.path("nvml-was-used").exists(), "a plain launch must not pay for NVML");
}

#[test]
fn the_driver_and_its_nodes_are_there_under_every_kind_of_isolation() {
    require_node!();
    let node = Node::with_gpus(1);
    node.scratch.write("dev/nvidia-caps/nvidia-cap1", "");
    node.add_root();
    let inside = "sh -c 'test -e /dev/nvidia0 -a -e /dev/nvidia-uvm -a -e /dev/nvidia-caps/nvidia-cap1 && /mnt/load libcuda.so.1'";
    let on_a_sif =
        ["-c", "-C", "--compat", "--fakeroot", "--writable-tmpfs", "-f --writable-tmpfs", "--pid", "-n --network none"];
    let launches = on_a_sif
        .map(|flags| format!("{flags} $GLIBC"))
        .into_iter()
        .chain(["root", "-w root", "-f -w root"].map(String::from));
    for launch in launches {
        node.run(&format!("singularity exec --nv -B .:/mnt {launch} {inside}")).prints("host\n");
    }
}

#[test]
fn a_node_without_a_gpu_is_no_error_and_gets_no_word() {
    require_node!();
    Node::bare().run("SLURM_JOB_ID=1 gpurun $GLIBC echo ran").prints("ran\n").stderr_is("");
}

#[test]
fn device_nodes_without_a_driver_give_a_warning_and_the_job_runs() {
    require_node!();
    let node = Node::bare();
    node.add_device_nodes(2);
    node.run("gpurun $GLIBC echo ran").prints("ran\n").stderr_has("warning: ").stderr_has("no NVIDIA driver was found");
}

#[test]
fn libraries_of_another_version_than_the_module_are_named_and_left_out() {
    require_node!();
    let node = node_without_driver();
    node.add_driver("local/nvidia/lib64", "560.28.03");
    let outcome = node.run(LOAD_DRIVER);
    outcome
        .prints("missing\n")
        .stderr_has("module is version 550.54.15")
        .stderr_has("libcuda.so.560.28.03")
        .stderr_has("reboot");
}

#[test]
fn without_procfs_the_version_comes_from_the_file_name() {
    require_node!();
    let node = Node::with_gpus(1);
    node.remove("proc/nvidia");
    node.run(&format!("{LOAD_DRIVER}; gpurun --dry-run $GLIBC true"))
        .stdout_has("host\n")
        .stdout_has("driver: 550.54.15 in");
}

#[test]
fn a_driver_that_singularity_bound_without_versions_is_used() {
    require_node!();
    let node = node_without_driver();
    for name in ["libcuda.so.1", "libnvidia-nvvm.so.4"] {
        node.add_library(&format!("libs/{name}"), name, "host", &[]);
    }
    node.run("LD_LIBRARY_PATH=$W/libs gpurun $GLIBC ./load libcuda.so libnvidia-nvvm.so.4").prints("host\nhost\n");
}

#[test]
fn a_missing_uvm_node_is_made_by_nvidia_modprobe_or_else_named() {
    require_node!();
    let node = Node::with_gpus(1);
    node.remove("dev/nvidia-uvm");
    node.run("gpurun $GLIBC echo ran")
        .prints("ran\n")
        .stderr_has("/dev/nvidia-uvm is missing")
        .stderr_has("nvidia-modprobe");

    node.scratch
        .write_executable("local/nvidia/bin/nvidia-modprobe", "#!/bin/sh\necho noise; echo $* >/dev/nvidia-uvm");
    let script =
        "gpurun --dry-run $GLIBC true >plan; test ! -e /dev/nvidia-uvm; gpurun --contain $GLIBC cat /dev/nvidia-uvm";
    node.bash_after("chmod 777 /dev", script).run().prints("-u -c=0\n").stderr_is("");
}

#[test]
fn containlibs_adds_files_with_or_without_a_gpu() {
    require_node!();
    let node = Node::bare();
    node.add_library("libmine.so.2.1", "libmine.so.2", "mine", &[]);
    node.run("singularity exec --containlibs libmine.so.2.1 $GLIBC ./load libmine.so.2.1 libmine.so.2")
        .prints("mine\nmine\n");
    node.run("gpurun --containlibs /no/libsuch.so $GLIBC true").exits(255).stderr_has("/no/libsuch.so: no such file");
}
