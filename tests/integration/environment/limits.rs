//! Scripts that misbehave, and what no script can change.

use std::path::Path;
use std::time::Duration;

use gpurun::{Powers, Shell, Stop};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::with_script;
use crate::support::*;

#[test]
fn a_script_past_a_limit_ends_the_launch_with_its_place_and_cause() {
    require!(Fixtures);
    let scratch = Scratch::new();
    let cases = [
        ("f() { f; }; f", "nested more than"),
        (". /.singularity.d/env/92-test.sh", "nested more than"),
        ("x=x; echo $((x))", "nested more than"),
        ("x=ab; while :; do x=$x$x; done", "longer than 16 MiB"),
        ("printf -v x %9000000s; while :; do a[i++]=$x; done", "more than 64 MiB"),
        ("echo {1..999999999999}", "more than 200000 words"),
        ("printf %99999999999s", "longer than 16 MiB"),
        ("printf -v x %2000000s; [[ a == $x ]]", "a pattern or its subject is longer"),
        ("x=$(cat /dev/zero)", "longer than 16 MiB"),
    ];
    for (script, cause) in cases {
        with_script(&scratch, script, "echo ran")
            .exits(255)
            .stdout_is("")
            .stderr_has("92-test.sh: line 1")
            .stderr_has(cause);
    }
}

#[test]
fn deep_syntax_and_endless_forking_cost_the_script_and_not_the_job() {
    require!(Fixtures);
    let scratch = Scratch::new();
    for opening in ["( ", "$(", "${x:-", "if ", "\"$(", "[[ ! ", "a=("] {
        with_script(&scratch, opening.repeat(50_000), "echo ran").prints("ran\n").stderr_has("syntax error");
    }
    with_script(&scratch, ":;".repeat(200_000), "echo ran").prints("ran\n").stderr_has("more than 200000 words");
    let pipeline = vec!["f"; 70].join("|");
    with_script(&scratch, format!("f() {{ {pipeline}; }}; f"), "echo ran")
        .prints("ran\n")
        .stderr_has("too many processes");
}

#[test]
fn a_script_that_never_ends_is_stopped() {
    let scratch = Scratch::new();
    let pipe = scratch.path("pipe");
    nix::unistd::mkfifo(&pipe, nix::sys::stat::Mode::S_IRWXU).unwrap();
    for script in
        ["while :; do :; done".to_owned(), format!("read x < {}", pipe.display()), format!(". {}", pipe.display())]
    {
        let mut shell = Shell::new("test", Vec::new(), Powers::VariablesOnly, Duration::from_millis(50));
        let stop = shell.source(Path::new("loop.sh"), script.as_bytes());
        assert_eq!(stop, Err(Stop::Failed("loop.sh: line 1: still running after 50ms".into())), "{script}");
    }
}

#[test]
fn scripts_leave_the_jobs_descriptors_directory_input_and_signals_alone() {
    require!(Fixtures);
    let scratch = Scratch::new();
    scratch.write("quiet", "");
    scratch
        .write("busy", "exec >/dev/null 2>&1 7>&- 8</etc/marker; x=$(ls | cat) <<< y; trap '' TERM; cd /opt; exec <&-");
    let report = "cat; echo seven >&7; ls /proc/self/fd; grep ^Sig[BI] /proc/self/status; pwd; echo $PWD";
    let run = |script: &str| {
        let line = format!("gpurun -B {script}:/.singularity.d/env/92-test.sh $IMG/plain.sif sh -c '{report}' 7>&1");
        scratch.bash(format!("trap '' PIPE; echo input | {line}")).run()
    };
    run("busy").prints(&run("quiet").stdout_has("input\nseven\n").stdout);
}

#[test]
fn the_standard_scripts_start_no_process() {
    require!(Fixtures);
    // The first process of a new PID namespace is 1, and each fork takes the next number.
    let line = "gpurun --pid --no-init --env 'A=$PATH' $IMG/docker.sif sh -c 'readlink /proc/self; :'";
    Scratch::new().bash(line).run().prints("2\n");
}

#[test]
fn exit_ends_the_launch_and_exec_replaces_the_command_but_a_failure_is_ignored() {
    require!(Fixtures);
    let scratch = Scratch::new();
    with_script(&scratch, "echo said; exit 3", "echo ran").exits(3).stdout_is("said\n").stderr_has("92-test.sh");
    with_script(&scratch, "set -e; false", "echo ran").exits(1).stdout_is("");
    with_script(&scratch, "A=1 exec show A", "echo ran").prints("A=<1>\n");
    with_script(&scratch, "missing; false", "echo ran").prints("ran\n").stderr_has("missing: command not found");
    with_script(&scratch, "missing 2>/dev/null", "echo ran").prints("ran\n").stderr_is("");
}

/// Nothing that forks: this runs in the tests' own process.
const TOKENS: &str = "x y a[ ] = += =(1) ${ ${# ${! } : :- # % / // ^ @ * ? [[ ]] =~ $[ + [ ! ' \" \\ $' {1..3} {a, -1 0 \
    9223372036854775807 ; ;; if then fi for in do done case esac declare -A -n unset eval test printf -v %s %* shift \
    set getopts let << <<< é";

fn shell() -> Shell {
    Shell::new("test", vec![b"one".into()], Powers::VariablesOnly, Duration::from_secs(60))
}

proptest! {
    #![proptest_config(Config { cases: 3000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_run_of_tokens_ends_and_leaves_the_shell_usable(
        tokens in prop::collection::vec((prop::sample::select(TOKENS.split(' ').collect::<Vec<_>>()), any::<bool>()), 1..12)
    ) {
        let script: String = tokens.iter().flat_map(|&(token, is_spaced)| [token, if is_spaced { " " } else { "" }]).collect();
        let mut shell = shell();
        shell.source(Path::new("quiet"), b"exec >/dev/null 2>&1; x=text; a=(1 2)").unwrap();
        let _ = shell.source(Path::new("random"), script.as_bytes());
        prop_assert_eq!(shell.expand("after", b"$((6 * 7))"), Ok(Some(b"42".into())));
    }

    #[test]
    fn quoted_text_reads_back_unchanged(text in prop::collection::vec(prop_oneof![1..=255_u8, 10..14_u8], 0..40)) {
        let mut shell = shell();
        shell.source(Path::new("quoted"), &[b"x=", &gpurun::quote(&text)[..]].concat()).unwrap();
        prop_assert_eq!(shell.get("x"), Some(&text[..]));
    }
}
