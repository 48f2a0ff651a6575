//! Which variables reach the command. The recorded cases of `conformance` cover Singularity's own rules.

use super::with_script;
use crate::host::node::{Node, require_node};
use crate::support::*;

#[test]
fn gpurunenv_is_the_strongest_prefix_and_flags_beat_it() {
    require!(Fixtures);
    let script = "export SINGULARITYENV_A=s APPTAINERENV_A=a GPURUNENV_A=g
        gpurun $IMG/plain.sif show A GPURUNENV_A; gpurun --env A=flag $IMG/plain.sif show A";
    Scratch::new().bash(script).run().prints("A=<g>\nGPURUNENV_A unset\nA=<flag>\n");
}

#[test]
fn settings_and_registry_credentials_stay_outside() {
    require!(Fixtures);
    let script = "export DOCKER_USERNAME=secret DOCKER_PASSWORD=secret APPTAINER_DOCKER_PASSWORD=secret
        export SINGULARITY_DOCKER_USERNAME=secret GPURUN_DOCKER_PASSWORD=secret KEPT=yes
        gpurun $IMG/plain.sif env";
    Scratch::new().bash(script).run().succeeds().stdout_has("KEPT=yes").stdout_lacks("secret").stdout_lacks("GPURUN_");
}

#[test]
fn a_host_variable_that_a_script_empties_or_sets_without_export_is_unset() {
    require!(Fixtures);
    let scratch = Scratch::new();
    scratch.write("script", "export A=; B=local; unset C; : $HOSTNAME $OSTYPE");
    let line =
        "A=1 B=2 C=3 HOSTNAME=h gpurun -B script:/.singularity.d/env/92-test.sh $IMG/plain.sif show A B C HOSTNAME";
    scratch.bash(line).run().prints("A unset\nB unset\nC=<3>\nHOSTNAME=<h>\n");
}

#[test]
fn overrides_apply_whichever_standard_scripts_the_image_lacks_and_later_scripts_beat_them() {
    require!(Fixtures);
    let scratch = Scratch::new();
    scratch.busybox_root("root");
    scratch.write("root/environment", "export A=image OLD=yes");
    let line = "gpurun --env A=user --env Z=user --env PREPEND_PATH=/pre root sh -c 'show A Z OLD; echo ${PATH%%:*}'";
    scratch.bash(line).run().prints("A=<user>\nZ=<user>\nOLD=<yes>\n/pre\n");
    scratch.write("root/.singularity.d/env/50-a.sh", "export A=image");
    scratch.write("root/.singularity.d/env/99-z.sh", "export Z=late");
    scratch.bash(line).run().prints("A=<user>\nZ=<late>\nOLD unset\n/pre\n");
}

#[test]
fn an_override_that_is_not_shell_costs_no_other() {
    require!(Fixtures);
    let line = r#"gpurun --env 'A=`x' --env a.b=1 --env 'B=say "$DEF_VAR" \$X' $IMG/def.sif show A a.b B"#;
    let outcome = Scratch::new().bash(line).run();
    outcome.prints("A=<`x>\na.b=<1>\nB=<say \"from-def\" $X>\n").stderr_has("A is not valid shell");
}

#[test]
fn an_env_file_sees_the_host_and_yields_only_what_it_assigns() {
    require!(Fixtures);
    let scratch = Scratch::new();
    scratch.write("f", "\u{feff}A=$H\r\n\r\nexport PASSED\r\nB='$DEF_VAR'\r\nC=$(ls)\r\nD=$(echo d)");
    let outcome = scratch.bash("H=host PASSED=p gpurun -e --env-file f $IMG/def.sif show A H PASSED B C D").run();
    outcome.prints("A=<host>\nH unset\nPASSED=<p>\nB=<from-def>\nC=<>\nD=<d>\n").stderr_has("`ls` would be run");
    scratch.bash("gpurun --env-file <(echo A=piped) $IMG/plain.sif show A").run().prints("A=<piped>\n");
}

#[test]
fn a_wrong_env_file_gets_its_line_and_cause() {
    require!(Fixtures);
    let scratch = Scratch::new();
    let cases = [
        ("A=1\nB=two words\n", "f: line 2: `words` would be run"),
        ("A=1\n\nB='open\n", "f: line 3: syntax error"),
        ("A\0=\0x\0", "is not a text file"),
        ("A=1\rB=2\r", "line endings"),
    ];
    for (text, cause) in cases {
        scratch.write("f", text);
        scratch.bash("gpurun --env-file f $IMG/plain.sif echo ran").run().exits(255).stdout_is("").stderr_has(cause);
    }
}

#[test]
fn strict_mode_in_the_image_does_not_apply_to_overrides() {
    require!(Fixtures);
    let scratch = Scratch::new();
    with_script(&scratch, "set -eu", "true").succeeds();
    let line = "gpurun --env 'A=/x:$A' -B script:/.singularity.d/env/92-test.sh $IMG/plain.sif show A";
    scratch.bash(line).run().prints("A=</x:>\n");
}

#[test]
fn the_whole_environment_equals_apptainers() {
    require!(Fixtures, Apptainer);
    let scratch = Scratch::new();
    for words in [
        "exec $IMG/def.sif",
        "exec -e --app foo $IMG/def.sif",
        "exec --no-eval -B /opt:/mnt $IMG/rootfs",
        "run $IMG/docker-cmd.sif",
    ] {
        let variables =
            |runtime: &str| scratch.bash(format!("{runtime} {words} env | grep -Ev '^(_|GPURUN_.*)=' | sort")).run();
        variables("$RT").prints(&variables("$REAL_APPTAINER").stdout_has("PATH=").stdout);
    }
}

#[test]
fn a_dry_run_names_each_overrides_origin_and_hides_secrets() {
    require!(Fixtures);
    let line = "APPTAINERENV_HF_TOKEN=private gpurun --dry-run --env A=1 $IMG/plain.sif true";
    let outcome = Scratch::new().bash(line).run();
    outcome.stdout_has("A=1  (--env)").stdout_has("(APPTAINERENV_HF_TOKEN)").stdout_lacks("private");
}

#[test]
fn the_drivers_folder_leads_the_library_path_unless_the_user_empties_that() {
    require_node!();
    let script = "gpurun $IMG/def.sif show LD_LIBRARY_PATH; gpurun $IMG/rootfs show LD_LIBRARY_PATH
        for value in /mine ''; do gpurun --env LD_LIBRARY_PATH=$value $IMG/def.sif show LD_LIBRARY_PATH; done";
    let values = ["/.singularity.d/libs:/opt/def/lib", "/.singularity.d/libs", "/.singularity.d/libs:/mine", ""];
    Node::with_gpus(1).run(script).prints(values.map(|value| format!("LD_LIBRARY_PATH=<{value}>\n")).concat());
}
