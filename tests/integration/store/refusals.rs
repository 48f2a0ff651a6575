//! One value gets one treatment in every verb, before any work, and a refused command changes nothing.

use super::registry::FIXTURE_OUTPUT;
use crate::support::*;

/// Each has room for flags at `@`. The archive would be converted, and the definition's `%pre` leaves a file.
const WITH_FLAGS: [&str; 6] = [
    "exec @ $IMG/plain.sif touch ran",
    "exec @ $IMG/oci.tar touch ran",
    "pull --dir new/folder @ $IMG/oci.tar",
    "build @ x.sif $IMG/oci.tar",
    "build @ x.sif x.def",
    "check --driver 550.54.15 @ $IMG/oci.tar",
];
const WITHOUT_FLAGS: [&str; 2] = ["inspect $IMG/plain.sif", "run-help $IMG/oci.tar"];

fn with_definition() -> Scratch {
    let s = Scratch::new();
    s.write("x.def", format!("Bootstrap: localimage\nFrom: {}\n%pre\ntouch ran\n", fixture("plain.sif").display()));
    s.write("broken.json", "{");
    s
}

#[track_caller]
fn assert_refused(s: &Scratch, variable: &str, words: &str, cause: &str) {
    let files = || s.bash(r#"find . "$HOME" "$1" 2>&1 || true"#).arg(s.cache()).run().succeeds().stdout.clone();
    let before = files();
    let status = if words.starts_with("check") { 2 } else { 255 };
    s.bash(format!("{variable} gpurun {words}")).run().exits(status).stderr_has(cause).stderr_lacks("converting");
    assert_eq!(files(), before, "{variable} gpurun {words}");
}

#[test]
fn a_wrong_variable_is_refused_by_every_verb_that_names_an_image() {
    require!(Fixtures);
    let s = with_definition();
    for (variable, cause) in [
        ("GPURUN_DISABLE_CACHE=bogus", "GPURUN_DISABLE_CACHE=bogus is neither true nor false"),
        ("APPTAINER_NO_HTTPS=bogus", "APPTAINER_NO_HTTPS=bogus is neither"),
        ("GPURUN_NO_HTTPS=1 SINGULARITY_NOHTTPS=bogus", "SINGULARITY_NOHTTPS=bogus is neither"),
        ("GPURUN_DOCKER_LOGIN=bogus", "GPURUN_DOCKER_LOGIN=bogus is neither"),
        ("GPURUN_PULL_ARCH=amd46", "GPURUN_PULL_ARCH: amd46 is no architecture"),
        ("GPURUN_AUTH_FILE=broken.json", "broken.json, line 1"),
        ("GPURUN_LEARN=bogus", "GPURUN_LEARN=bogus is neither"),
        ("GPURUN_PREFETCH=bogus", "GPURUN_PREFETCH=bogus is neither"),
        ("GPURUN_NODE_CACHE_MIB=8G", "GPURUN_NODE_CACHE_MIB=8G is not a number"),
    ] {
        for words in WITH_FLAGS.into_iter().chain(WITHOUT_FLAGS) {
            assert_refused(&s, variable, &words.replace('@', ""), cause);
        }
    }
    assert_refused(&s, "GPURUN_NO_HTTPS=bogus", "registry login docker://registry.invalid", "neither true nor false");
}

#[test]
fn a_wrong_flag_is_refused_by_every_verb_that_has_it() {
    require!(Fixtures);
    let s = with_definition();
    for (flag, cause) in [
        ("--arch amd46", "--arch: amd46 is no architecture"),
        ("--arch windows/amd64", "is no architecture"),
        ("--authfile absent.json", "cannot read absent.json"),
        ("--authfile broken.json", "broken.json, line 1"),
        ("--tmpdir absent", "--tmpdir absent is no folder"),
    ] {
        for words in WITH_FLAGS {
            assert_refused(&s, "", &words.replace('@', flag), cause);
        }
    }
}

#[test]
fn what_is_written_is_refused_before_a_script_runs_or_a_folder_is_made() {
    require!(Fixtures);
    let s = with_definition();
    s.write("late.def", s.read("x.def") + "Bootstrap: docker\nFrom: Ubuntu\n");
    s.write("values", "# comment\rA=1\r");
    s.write("return.def", s.read("x.def").replace('\n', "\r"));
    s.write("post.def", s.read("x.def").replace("%pre", "%post"));
    for (variable, words, cause) in [
        ("", "build --bind /a:b x.sif x.def", "bad bind /a:b"),
        ("", "build --mount src=/a x.sif x.def", "no destination"),
        ("", "build --bind absent:/a x.sif post.def", "cannot bind absent"),
        ("", "build --build-arg-file values x.sif x.def", "values: line 1: a carriage return"),
        ("", "build x.sif return.def", "return.def: line 1: a carriage return"),
        ("", "build x.sif late.def", "late.def: line 5"),
        ("APPTAINER_BINDPATH=/a:b", "build x.sif x.def", "bad bind /a:b"),
        ("GPURUN_NV=bogus", "build --nv x.sif x.def", "GPURUN_NV=bogus"),
        ("GPURUN_NOTEST=bogus", "build x.sif x.def", "GPURUN_NOTEST=bogus"),
        ("SOURCE_DATE_EPOCH=today", "build x.sif x.def", "SOURCE_DATE_EPOCH is not a number"),
        ("GPURUN_FORCE=bogus", "pull --dir new $IMG/oci.tar", "GPURUN_FORCE=bogus"),
        ("", "pull --dir new/folder --name absent/x.sif $IMG/oci.tar", "create that folder"),
        ("GPURUN_PULL_ARCH=arm", "pull --arch-variant v/7 $IMG/oci.tar", "arm/v/7 is no architecture"),
        ("", "overlay create --create-dir /a/../b x.img", "holds `..`"),
    ] {
        assert_refused(&s, variable, words, cause);
    }
}

#[test]
fn a_variable_that_names_what_this_node_lacks_is_passed_over_by_every_verb() {
    require!(Fixtures);
    let s = with_definition();
    let script = r#"gpurun --disable-cache "$IMG/oci.tar"; gpurun build -F x.sif x.def; gpurun overlay create -S x.img; rm x.img"#;
    s.bash(script)
        .env("TMPDIR", "/gone")
        .env("GPURUN_AUTH_FILE", "/gone.json")
        .run()
        .prints(FIXTURE_OUTPUT)
        .stderr_lacks("gone");
    s.bash(script)
        .env("APPTAINER_TMPDIR", "/gone")
        .run()
        .prints(FIXTURE_OUTPUT)
        .stderr_has("APPTAINER_TMPDIR=/gone is no folder");
}
