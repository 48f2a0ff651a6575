//! A cache or a home with no room left.

use super::registry::{FIXTURE_OUTPUT, Registry};
use crate::support::*;

/// With no room at all, with room for the folders but not a file, and with room for some of the image.
const SMALL_DISKS: [&str; 3] = ["nr_inodes=1", "size=4k", "size=1500k"];

fn on_small_disk<'a>(scratch: &'a Scratch, options: &str, script: &str) -> Job<'a> {
    scratch.mkdir("small");
    let job = scratch.bash(script).env("GPURUN_CACHEDIR", scratch.path("small")).env("GPURUN_NO_HTTPS", "1");
    job.prelude(format!("mount -t tmpfs -o {options} none $W/small"))
}

#[test]
fn a_full_cache_costs_a_launch_or_a_pull_only_a_warning() {
    require!(Root, Fixtures, Program("docker-registry"), Program("skopeo"));
    let scratch = Scratch::new();
    let registry = Registry::start(&scratch);
    let reference = registry.push_fixture();
    let script =
        r#"mkdir -p tmp; export TMPDIR=$W/tmp; gpurun "$1"; gpurun pull -F x.sif "$1"; gpurun x.sif; ls -A tmp"#;
    for options in SMALL_DISKS {
        let outcome = on_small_disk(&scratch, options, script).arg(&reference).run();
        outcome.prints(FIXTURE_OUTPUT.repeat(2)).stderr_has("warning: going without a cache").stderr_lacks("error");
    }
}

#[test]
fn ranks_that_share_a_full_cache_all_start() {
    require!(Root, Fixtures);
    let scratch = Scratch::new();
    let script = "seq 4 | xargs -P 4 -I RANK gpurun oci-archive:$IMG/oci.tar cat /etc/marker";
    let outcome = on_small_disk(&scratch, "size=64k", script).run();
    outcome.prints("fixture\n".repeat(4)).stderr_has("no space left on device").stderr_has("gpurun cache clean");
}

#[test]
fn an_instance_starts_though_the_home_is_full() {
    require!(Root, Fixtures);
    let scratch = Scratch::outside_tmp();
    let script = "export XDG_STATE_HOME=$W/small; mkdir -p small/gpurun; head -c 4k /dev/zero >small/fill
        gpurun instance start $IMG/plain.sif one; gpurun instance list | grep -c ^one
        gpurun instance://one cat /etc/marker; gpurun instance stop one; gpurun instance list | wc -l";
    scratch.mkdir("small");
    let job = scratch.bash(script).prelude("mount -t tmpfs -o size=4k none $W/small; mount -t tmpfs none /tmp");
    job.run().prints("1\nfixture\n1\n").stderr_has("warning: the instance's logs go to /tmp/");
}
