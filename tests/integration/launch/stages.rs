//! A launch parses all before it works, and does what its plan says.

use crate::support::*;

#[test]
fn a_wrong_flag_is_refused_before_the_image_is_converted_or_a_folder_made() {
    require!(Fixtures);
    let scratch = Scratch::new();
    scratch.mkdir("work");
    scratch.write("command.env", "A = b\n");
    for (flags, cause) in [
        ("--gpus=bogus", "not a choice of GPUs"),
        ("--gpus=bogus --no-nv", "not a choice of GPUs"),
        ("--env-file=missing.env", "cannot read --env-file"),
        ("--env-file=command.env", "command.env"),
        ("--env=A-B", "is not NAME=VALUE"),
        ("--bind=missing", "cannot bind missing"),
        ("--bind=command.env:/d:image-src=/", "cannot bind command.env"),
        ("--overlay=missing.img", "bad overlay"),
        ("--workdir=missing", "bad --workdir"),
        ("--containlibs=libmissing.so", "no such file"),
        ("--hook=missing", "no hook called missing"),
        ("--no-hook=missing", "no hook called missing"),
    ] {
        for verb in ["exec", "instance start"] {
            let script = format!(
                "gpurun {verb} --contain --workdir work {flags} docker-archive:$IMG/docker.tar true && echo started
                 find work {} -mindepth 1 2>/dev/null || true",
                scratch.cache().display()
            );
            scratch.bash(script).run().prints("").stderr_has(cause);
        }
    }
    let outcome = scratch.bash("gpurun instance start docker-archive:$IMG/docker.tar a/b").run();
    outcome.exits(255).stderr_has("cannot be an instance's name").stderr_lacks("converting");
}

#[test]
fn a_plan_that_is_refused_or_only_shown_makes_no_folder() {
    require!(Fixtures);
    let scratch = Scratch::new();
    scratch.mkdir("work");
    let launch = |flags| {
        scratch
            .bash(format!("gpurun --contain --workdir work {flags} $IMG/plain.sif true || true; find work -mindepth 1"))
            .run()
    };
    launch("--gpus=7").prints("").stderr_has("GPU");
    launch("--writable").prints("").stderr_has("cannot write");
    launch("--dry-run").stdout_has("/work/var_tmp  (made with mode 1777)").stdout_lacks("\nwork/");
    launch("").stdout_has("work/var_tmp\n");
}

#[test]
fn a_dry_run_shows_every_variable_that_gpurun_gives_a_rank() {
    require!(Fixtures);
    let scratch = Scratch::new();
    let step = "export SLURM_JOB_ID=1 SLURM_STEP_ID=0 SLURM_LOCALID=0 SLURM_STEP_TASKS_PER_NODE=2";
    for (flags, count) in [("--no-sharens", 4), ("--pid", 4), ("", 0)] {
        let lines = |dry_run: &str| {
            let script =
                format!("{step}; gpurun {flags} {dry_run} $IMG/plain.sif env | grep -oE '(UCX|OMPI)_[^ ]*' | sort");
            scratch.bash(script).run().stdout
        };
        assert_eq!((lines("").lines().count(), lines("--dry-run")), (count, lines("")), "{flags}");
    }
}

#[test]
fn a_check_that_cannot_be_made_ends_with_2_whatever_stands_before_the_verb() {
    let scratch = Scratch::new();
    scratch.write("site.toml", "");
    for before in ["--config=site.toml", "--config site.toml", "-q --config missing.toml", "--bogus", "-eB /tmp"] {
        for after in ["--driver 550.54.15 missing.sif", "--no-such-flag a.sif"] {
            scratch.bash(format!("gpurun {before} check {after}")).run().exits(2);
        }
    }
    scratch.bash("singularity -c site.toml check --driver 550.54.15 missing.sif").run().exits(2);
    scratch.bash("gpurun --cwd check missing.sif").run().exits(255);
}
