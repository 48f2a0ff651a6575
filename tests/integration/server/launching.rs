//! What makes a launch short: a CPU that the launcher shares with its server, and the files that it reads ahead.

use std::fs;

use super::sample::{Paused, pack, wait_for_no_server};
use crate::support::*;

const ALLOWED: &str = "grep Cpus_allowed_list /proc/self/status";

fn own_cpus() -> String {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    status.lines().find(|line| line.starts_with("Cpus_allowed_list")).unwrap().to_owned()
}

#[test]
fn the_job_and_the_images_scripts_have_all_of_the_callers_cpus() {
    require!(Fixtures);
    let scratch = Scratch::new();
    pack(&scratch, &[(".singularity.d/env/90-cpus.sh", format!("export SEEN=\"$({ALLOWED})\"").as_bytes())], &[]);
    for flags in ["", "--pid", "--writable-tmpfs", "--fakeroot"] {
        let job = scratch.bash(format!("gpurun {flags} image.sqfs sh -c 'echo \"$SEEN\"; {ALLOWED}'"));
        job.run().prints(format!("{0}\n{0}\n", own_cpus()));
    }
}

#[test]
fn a_binding_that_a_script_of_the_image_makes_is_kept() {
    require!(Fixtures);
    let scratch = Scratch::new();
    let last = own_cpus().rsplit(['\t', ',', '-']).next().unwrap().to_owned();
    let script = format!("taskset -pc {last} $$ >/dev/null");
    pack(&scratch, &[(".singularity.d/env/90-bind.sh", script.as_bytes())], &[]);
    scratch.bash(format!("gpurun image.sqfs {ALLOWED}")).run().prints(format!("Cpus_allowed_list:\t{last}\n"));
}

#[test]
fn every_thread_of_the_server_gets_the_jobs_cpus_after_the_launch() {
    require!(Fixtures);
    let scratch = Scratch::new();
    // The server does not wait for the end of a slow launch.
    for script in ["", "sleep 0.2"] {
        pack(&scratch, &[(".singularity.d/env/90-slow.sh", script.as_bytes())], &[]);
        let paused = Paused::start(&scratch, "gpurun", "pause");
        wait_until("the server has spread", || {
            let mut threads = fs::read_dir(format!("/proc/{}/task", paused.server)).unwrap();
            let status = |thread: fs::DirEntry| fs::read_to_string(thread.path().join("status")).unwrap();
            threads.all(|thread| status(thread.unwrap()).contains(&(own_cpus() + "\n")))
        });
        paused.resume().succeeds();
    }
}

#[test]
fn odd_files_among_those_that_are_read_ahead_do_not_hold_up_a_launch() {
    require!(Fixtures);
    let scratch = Scratch::new();
    scratch.busybox_root("root");
    let prepare = r"mkdir -p root/.singularity.d/env/folder.sh root/lib64; mkfifo root/.singularity.d/env/pipe.sh root/pipe
        ln -s /dev/zero root/.singularity.d/env/zero.sh; printf '#!/pipe\n' >root/piped; printf '#!' >root/bare
        head -c 100 /bin/true >root/cut; chmod +x root/piped root/bare root/cut";
    scratch.bash(prepare).run().succeeds();
    pack(&scratch, &[], &[]);
    scratch.gpurun(["image.sqfs", "echo", "ran"]).run().prints("ran\n").stderr_is("");
    for program in ["/piped", "/bare", "/cut"] {
        scratch.gpurun(["image.sqfs", program]).run().exits(255).stderr_has(format!("cannot run {program}"));
    }
}

#[test]
fn a_dynamic_program_finds_all_of_its_c_library_in_the_cache() {
    require!(Part("bash"), Program("fincore"), TwoCpus);
    let scratch = Scratch::new();
    // The root of a job that has not ended is the only way to its mount.
    let script = r#"mkfifo gate up; gpurun "$1" bash -c 'echo >up; read -r _ <gate' & read -r _ <up
        fincore -bno RES,SIZE "$(find /proc/$!/root/ -xdev -name libc.so.6)"; echo >gate; wait"#;
    let outcome = scratch.bash(script).arg(tool("bash.sif")).run();
    let sizes: Vec<u64> = outcome.succeeds().stdout.split_whitespace().map(|size| size.parse().unwrap()).collect();
    assert!(sizes[0] >= sizes[1], "{sizes:?}");
}

#[test]
fn a_later_launch_takes_the_images_tables_and_files_from_the_node_cache() {
    require!(Fixtures, Program("strace"));
    let scratch = Scratch::new();
    pack(&scratch, &[], &[]);
    let bytes_read = || {
        let script = r"strace -fqq -o log -e trace=pread64 -P image.sqfs gpurun image.sqfs sleep 0.1
            sed -n 's/.* = //p' log";
        let outcome = scratch.bash(script).run();
        wait_for_no_server(&scratch);
        outcome.succeeds().stdout.lines().map(|count| count.parse::<u64>().unwrap()).sum::<u64>()
    };
    let (first, later) = (bytes_read(), bytes_read());
    assert!(first > 200 << 10 && later < 40 << 10, "{first} then {later}");
}
