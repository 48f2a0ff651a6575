use nix::sys::signal::{Signal, killpg};

use crate::support::*;

/// Counts SIGUSR1 until SIGUSR2 comes. Signals are passed on in order, so a duplicate would be counted.
const COUNTER: &str = "n=0; trap 'n=$((n+1)); echo got-$n' USR1; trap 'echo total $n; exit 7' USR2; echo ready; while :; do sleep 0.02; done";

#[test]
fn a_signal_arrives_once_whether_it_goes_to_the_launcher_or_to_its_group() {
    require!(Fixtures);
    let scratch = Scratch::new();
    let mut job = scratch.gpurun(["--pid"]).arg(fixture("plain.sif")).args(["sh", "-c", COUNTER]).spawn();
    job.wait_for("ready");
    job.signal(Signal::SIGUSR1);
    job.wait_for("got-1");
    killpg(job.pid(), Signal::SIGUSR1).unwrap();
    job.wait_for("got-2");
    job.signal(Signal::SIGUSR2);
    job.wait().exits(7).stdout_has("total 2");
}

#[test]
fn without_an_init_a_signal_reaches_process_one() {
    require!(Fixtures);
    let scratch = Scratch::new();
    let mut job = scratch.gpurun(["--pid", "--no-init"]).arg(fixture("plain.sif")).args(["sh", "-c", COUNTER]).spawn();
    job.wait_for("ready");
    job.signal(Signal::SIGUSR2);
    job.wait().exits(7);
}

#[test]
fn the_launcher_dies_of_the_commands_signal() {
    require!(Fixtures);
    let scratch = Scratch::new();
    for signal in [libc::SIGTERM, libc::SIGKILL, libc::SIGPIPE, 40] {
        let outcome =
            scratch.gpurun(["--pid"]).arg(fixture("plain.sif")).args(["sh", "-c", &format!("kill -{signal} $$")]).run();
        outcome.check(outcome.signal == Some(signal), format!("death by signal {signal}"));
    }
}

#[test]
fn the_init_reaps_orphans() {
    require!(Fixtures);
    let script = "(true & echo $! >orphan); while [ -e /proc/$(cat orphan) ]; do sleep 0.02; done; echo reaped";
    Scratch::new().gpurun(["--pid"]).arg(fixture("plain.sif")).args(["sh", "-c", script]).run().prints("reaped\n");
}

#[test]
fn killing_the_launcher_leaves_nothing() {
    require!(Fixtures);
    let scratch = Scratch::new();
    for flags in ["--pid", "--pid --no-init"] {
        // The reader ends only when every process that holds the pipe has.
        let script = format!(
            "mkfifo pipe; gpurun {flags} $IMG/plain.sif sh -c 'sleep 999 & echo up; sleep 999' >pipe & job=$!
             {{ read -r _; kill -KILL $job; cat; }} <pipe; rm pipe"
        );
        scratch.bash(script).run().succeeds();
        wait_until("the init and the server to end", || scratch.gpurun_processes().is_empty());
    }
}
