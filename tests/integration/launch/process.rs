use crate::support::*;

#[test]
fn the_command_keeps_the_launchers_pid() {
    require!(Fixtures);
    let script = r#"gpurun $IMG/plain.sif sh -c 'echo $$' >inside & echo $! >outside; wait; cmp inside outside"#;
    Scratch::new().bash(script).run().succeeds();
}

#[test]
fn the_command_has_the_callers_signal_state_limits_and_affinity() {
    require!(Fixtures);
    let scratch = Scratch::new();
    for signals in ["--default-signal", "--ignore-signal=PIPE,CHLD,HUP --block-signal=USR1,TERM"] {
        for flags in ["", "--pid"] {
            let script = format!(
                "umask 077; ulimit -n 200; ulimit -s unlimited; set -- taskset -c 0 env {signals}
                 state='^(Sig(Blk|Ign)|Umask|Cpus_allowed_list|Max)'
                 \"$@\" $IMG/rootfs/bin/grep -hE $state /proc/self/status /proc/self/limits >bare
                 \"$@\" gpurun {flags} $IMG/plain.sif grep -hE $state /proc/self/status /proc/self/limits >inside
                 grep -q SigIgn bare; diff bare inside"
            );
            scratch.bash(script).run().prints("");
        }
    }
}

#[test]
fn the_command_gets_the_callers_descriptors_and_none_of_ours() {
    require!(Fixtures);
    let script =
        "$IMG/rootfs/bin/ls /proc/self/fd 8</dev/null >bare; gpurun $IMG/plain.sif ls /proc/self/fd 8</dev/null >inside
                  grep -x 8 inside; diff bare inside";
    Scratch::new().bash(script).run().prints("8\n");
}

#[test]
fn the_command_has_no_child_that_it_did_not_start() {
    require!(Fixtures);
    let script = r#"gpurun $IMG/plain.sif sh -c 'read -r children </proc/$$/task/$$/children; echo "[$children]"'"#;
    Scratch::new().bash(script).run().prints("[]\n");
}

const PRIVILEGES: &str =
    "grep -E '^(Cap(Inh|Prm|Eff|Bnd|Amb)|NoNewPrivs)' /proc/self/status | cut -f2 | uniq; cat /etc/marker";
const NO_PRIVILEGES: &str = "0000000000000000\n1\nfixture\n";

#[test]
fn a_user_has_no_capabilities_and_needs_nothing_on_path() {
    require!(Fixtures);
    let scratch = Scratch::new();
    let job = scratch.bash(r#"env -i "$(command -v gpurun)" $IMG/plain.sif sh -c "$1""#).arg(PRIVILEGES);
    job.run().prints(NO_PRIVILEGES).stderr_is("");
}

#[test]
fn root_can_launch_and_has_no_capabilities_either() {
    require!(Fixtures, Root);
    let scratch = Scratch::new();
    for image in ["plain.sif", "rootfs"] {
        let job = scratch.gpurun([fixture(image)]).args(["sh", "-c", PRIVILEGES]).as_caller();
        job.run().prints(NO_PRIVILEGES);
    }
}

#[test]
fn a_launch_works_inside_an_existing_user_namespace() {
    require!(Fixtures);
    let scratch = Scratch::new();
    for unshare in [
        "unshare --map-root-user",
        "unshare --map-current-user",
        "unshare --map-root-user --mount --pid --fork --mount-proc",
    ] {
        let job = scratch.bash(format!(r#"{unshare} gpurun $IMG/plain.sif sh -c "$1""#)).arg(PRIVILEGES);
        job.run().prints(NO_PRIVILEGES);
    }
}

#[test]
fn a_background_child_keeps_the_image_and_then_nothing_is_left() {
    require!(Fixtures);
    let scratch = Scratch::new();
    let script = "mkfifo go; gpurun $IMG/plain.sif sh -c '(read x <go; cat /opt/app/keep.txt >part; mv part late) >/dev/null 2>&1 &'
                  echo >go; until [ -e late ]; do sleep 0.05; done; cat late";
    scratch.bash(script).run().prints("keep\n");
    wait_until("the server to end", || scratch.gpurun_processes().is_empty());
}

#[test]
fn a_closed_standard_stream_does_not_stop_a_launch() {
    require!(Fixtures);
    Scratch::new().bash("gpurun $IMG/plain.sif cat /etc/marker <&- 2>&-").run().prints("fixture\n");
}

#[test]
fn the_command_and_its_children_have_just_the_capabilities_asked_for() {
    require!(Fixtures);
    let scratch = Scratch::new();
    let sets = |flags: &str| {
        let line = format!(
            "singularity exec {flags} $IMG/plain.sif sh -c 'grep -E \"^Cap(Prm|Eff|Bnd)\" /proc/self/status; :'"
        );
        let outcome = scratch.bash(line).run();
        let masks = outcome.succeeds().stdout.lines().map(|line| u64::from_str_radix(&line[8..], 16).unwrap());
        masks.collect::<Vec<u64>>()
    };
    let all = sets("--fakeroot")[0];
    for (flags, expected) in [
        ("--fakeroot --drop-caps CAP_DAC_OVERRIDE,chown", all & !0b11),
        ("--fakeroot --pid --drop-caps setpcap", all & !(1 << 8)),
        ("--fakeroot --no-privs", 0),
        ("--add-caps chown", 1),
        ("--add-caps all", all),
    ] {
        assert_eq!(sets(flags), [expected; 3], "{flags}");
    }
}
