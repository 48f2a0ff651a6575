//! What the server does while a job ends.

use std::fs;

use super::sample::{Paused, pack_large, wait_for_no_server};
use crate::support::*;

/// Waits until the thread that watches the job has woken several times.
fn wait_for_looks(server: nix::unistd::Pid) {
    let wakings = || {
        let threads = fs::read_dir(format!("/proc/{server}/task")).unwrap();
        let mut statuses = threads.map(|thread| fs::read_to_string(thread.unwrap().path().join("status")).unwrap());
        let status = statuses.find(|status| status.contains("gpurun-house")).unwrap();
        let count = status.lines().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:")).unwrap();
        count.trim().parse::<u64>().unwrap()
    };
    let before = wakings();
    wait_until("the server has looked at the job", || wakings() > before + 8);
}

#[test]
fn the_kernels_cache_is_freed_once_the_last_process_of_the_job_has_gone() {
    require!(Fixtures, TwoCpus, Program("fincore"));
    let scratch = Scratch::new();
    pack_large(&scratch, 1, 80);
    let script = "mkfifo child; (read -r _ <child) >/dev/null 2>&1 & cat /large >/dev/null; pause";
    let Paused { job, server, .. } = Paused::start(&scratch, "exec gpurun", script);
    // A stranger to the job keeps the mount, so that the cache can be seen after the job.
    let mut stranger = scratch.bash(format!("exec 5</proc/{}/root/large; echo open; exec sleep 60", job.pid())).spawn();
    stranger.wait_for("open\n");
    let cached_mebibytes = || {
        let outcome = scratch.bash(format!("fincore -bno res /proc/{}/fd/5", stranger.pid())).run();
        outcome.succeeds().json().as_u64().unwrap() >> 20
    };

    wait_for_looks(server);
    fs::write(scratch.path("gate"), "\n").unwrap();
    job.wait().succeeds();
    wait_for_looks(server);
    assert!(cached_mebibytes() > 70);

    fs::write(scratch.path("child"), "\n").unwrap();
    wait_until("the cache is empty", || cached_mebibytes() == 0);
    scratch.bash(format!("cmp /proc/{}/fd/5 root/large", stranger.pid())).run().prints("");
    drop(stranger);
    wait_for_no_server(&scratch);
}
