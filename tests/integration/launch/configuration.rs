use crate::support::*;

fn with_folders() -> Scratch {
    let scratch = Scratch::new();
    for name in ["site", "user", "old"] {
        scratch.write(format!("{name}/f"), format!("{name}\n"));
    }
    scratch
}

#[test]
fn the_sites_and_the_users_binds_and_options_add_up_and_flags_beat_them() {
    require!(Fixtures);
    let scratch = with_folders();
    let work = scratch.dir().display().to_string();
    let site = format!(
        "\u{feff}version = 1\r\n\r\nbinds = [\"{work}/site:/site:ro\"]\r\noptions = [\"--cwd=/opt\", \"--cleanenv\"]"
    );
    scratch.write(scratch.site_config().join("config.toml"), site);
    scratch.write(
        scratch.user_config().join("config.toml"),
        format!("binds = ['{work}/user:/user']\noptions = ['--cwd=/srv']\n"),
    );
    let script = "export X=1; gpurun $IMG/plain.sif sh -c 'cat /site/f /user/f; touch /site/x || pwd; show X'
                  singularity exec --cleanenv=false --no-mount /site -B old:/user $IMG/plain.sif sh -c 'cat /user/f; test -e /site || show X'";
    scratch.bash(script).run().prints("site\nuser\n/srv\nX unset\nold\nX=<1>\n");
}

#[test]
fn an_installed_apptainer_conf_gives_its_bind_paths() {
    require!(Fixtures, Root);
    let scratch = with_folders();
    let work = scratch.dir().display().to_string();
    let lines = format!(
        "mount home = yes\n#bind path = /no\nbind path = /etc/hosts\nbind path = {work}/old:/scratch\r\nbind path=/absent"
    );
    scratch.write("etc/apptainer/apptainer.conf", lines);
    let script = "gpurun $IMG/plain.sif cat /scratch/f; gpurun --no-mount bind-paths $IMG/plain.sif test ! -e /scratch";
    let outcome = scratch.bash(script).prelude("mount --bind $W/etc /usr/local/etc").run();
    outcome.prints("old\n").stderr_has("/absent does not exist");
    scratch
        .bash("singularity -c etc/apptainer/apptainer.conf exec $IMG/plain.sif cat /scratch/f")
        .run()
        .prints("old\n");
}

#[test]
fn lists_add_up_across_the_files_the_variables_and_the_flags() {
    require!(Fixtures);
    let scratch = with_folders();
    for (name, folder, text) in [
        (
            "site",
            scratch.site_config(),
            "'--env=A=site,B=site,C=site', '--env-file=site.env']\nhooks.disable = ['tmpdir', 'pmi']",
        ),
        (
            "user",
            scratch.user_config(),
            "'--env=B=user', '--no-mount=/sys']\nhooks.enable = ['pmi']\nhooks.disable = ['efa']",
        ),
    ] {
        scratch.write(folder.join("config.toml"), format!("options = ['--overlay={name}:ro', {text}"));
        scratch.write(format!("{name}/in-{name}"), "");
    }
    scratch.write("site.env", "D=site\nE=site");
    scratch.write("variable.env", "E=variable\nF=variable");
    scratch.write("flag.env", "F=flag");
    let script = "export GPURUNENV_C=variable APPTAINER_ENV_FILE=variable.env APPTAINER_BIND=old:/a GPURUN_BIND=user:/b
        gpurun --env G=flag --env-file flag.env --overlay old:ro --no-mount tmp --cwd / $IMG/plain.sif \
            sh -c 'echo $A $B $C $D $E $F $G /in-* /sys/*; cat /f /a/f /b/f'";
    let expected = "site user variable site variable flag flag /in-site /in-user /sys/*\nold\nold\nuser\n";
    scratch.bash(script).run().prints(expected);
    scratch.bash("gpurun doctor | grep ^hooks").run().stdout_has("applied: pmi;").stdout_has("disabled: efa tmpdir");
}

#[test]
fn a_build_takes_none_of_the_configured_options() {
    require!(Fixtures);
    let scratch = Scratch::new();
    let text = "options = ['--env=A=site', '--writable-tmpfs', '--no-privs']\nbuild-dir = '${W}/builds/${USER}'";
    scratch.write(scratch.site_config().join("config.toml"), text);
    let script = r#"printf 'Bootstrap: localimage\nFrom: %s\n' $IMG/plain.sif >a.def
        printf '%%setup\necho $APPTAINER_ROOTFS >root\n%%post\nshow A B PYTHONUSERBASE >/seen\n' >>a.def
        GPURUNENV_B='pa$sword' gpurun build a.sif a.def; gpurun a.sif cat /seen; grep -c "^$W/builds/$USER/" root"#;
    scratch.bash(script).run().prints("A unset\nB=<pa$sword>\nPYTHONUSERBASE unset\n1\n");
}

#[test]
fn paths_hold_variables_and_one_with_an_unset_variable_is_skipped() {
    require!(Fixtures);
    let scratch = with_folders();
    scratch.write("job,7/f", "job\n");
    let text = format!(
        "binds = ['{0}/site:/a/${{USER}},{0}/job${{SLURM_JOB_ID}}:/job']\ncache-dir = '{0}/${{USER}}'
        options = ['--cwd=/a/${{USER}}']",
        scratch.dir().display()
    );
    scratch.write(scratch.site_config().join("config.toml"), text);
    let script = "SLURM_JOB_ID=,7 gpurun --no-nv $IMG/plain.sif cat f /job/f
        env -u USER gpurun -q oci-archive:$IMG/oci.tar sh -c 'cat f; test ! -e /job'; ls $USER/gpurun/v1
        GPURUN_CACHEDIR=$W/mine gpurun cache list | grep -c $W/mine/gpurun";
    scratch.bash(script).run().succeeds().stdout_has("site\njob\nsite\n").stdout_has("images\n1\n").stderr_is("");
}

#[test]
fn the_switches_of_apptainer_conf_hold_and_doctor_lists_the_other_lines() {
    require!(Fixtures);
    let scratch = with_folders();
    let text = "mount home = no\nuser bind control = no\nsessiondir max size = 16\nlimit container paths = /sw\n";
    scratch.write("a.conf", text);
    let script = "touch ~/private; singularity -c a.conf exec -B old:/mnt $IMG/plain.sif sh -c 'ls -A ~ /mnt | wc -w'";
    scratch.bash(script).run().prints("2\n").stderr_has("a.conf has `user bind control = no`");
    let outcome = scratch.gpurun(["--config", "a.conf", "doctor"]).run();
    outcome.succeeds().stdout_has("not followed: sessiondir max size\n").stdout_has("line 4: `limit container paths");
}

#[test]
fn mount_hostfs_brings_the_hosts_file_systems() {
    require!(Fixtures, Root);
    let scratch = Scratch::new();
    scratch.write("a.conf", "mount hostfs = yes");
    let script = "for flag in '' --no-mount=hostfs; do singularity -c a.conf exec $flag $IMG/plain.sif ls /mnt; done";
    scratch.bash(script).prelude("mount -t tmpfs none /mnt; touch /mnt/there").run().prints("there\n");
}

#[test]
fn doctor_fails_exactly_where_the_options_stop_a_launch() {
    require!(Fixtures);
    let scratch = with_folders();
    for (options, cause) in [
        ("'--cleanev'", "--cleanev"),
        ("'--security=seccomp:a'", "--security in "),
        ("'--cuda-check=sometimes'", "sometimes"),
        ("'--bind=/absent'", "/absent does not exist"),
        ("'--env-file=absent.env'", "absent.env"),
        ("'--overlay=absent.img'", "absent.img"),
        ("'--overlay=old', '--writable-tmpfs'", "both writable"),
        ("'--hook=absent'", "no hook called absent"),
        ("'--net'", "bridge"),
    ] {
        scratch.write(scratch.site_config().join("config.toml"), format!("options = [{options}]"));
        scratch.bash("gpurun $IMG/plain.sif echo ran").run().stdout_is("").stderr_has(cause);
        scratch.gpurun(["doctor"]).run().exits(1).stdout_has(cause);
    }
    scratch.write(scratch.site_config().join("config.toml"), "binds = ['/absent']\noptions = ['-e', '-B', 'old:/a']");
    scratch.bash("gpurun $IMG/plain.sif true; gpurun doctor").run().succeeds();
}

#[test]
fn registry_flags_count_on_both_sides_of_the_verb() {
    require!(Fixtures);
    let scratch = Scratch::new();
    scratch.bash("gpurun --disable-cache exec --tmpdir . oci-archive:$IMG/oci.tar true").run().succeeds();
    assert!(!scratch.cache().join("v1").exists());
}

#[test]
fn config_names_a_toml_file_in_any_letter_case() {
    require!(Fixtures);
    let scratch = Scratch::new();
    scratch.write("site.TOML", "options = ['--cwd=/opt']");
    scratch.bash("gpurun --config site.TOML $IMG/plain.sif pwd").run().prints("/opt\n");
}

#[test]
fn a_wrong_configuration_gets_its_file_and_cause() {
    require!(Fixtures);
    let scratch = Scratch::new();
    for (text, cause) in [
        ("\nbind = []\n", "line 2: unknown field `bind`"),
        ("binds = []\n\noptions = 3\n", "line 3: "),
        ("binds = [\n", "line "),
        ("version = 2\nnew = 1\n", "reads version 1, not 2"),
        ("binds = ['/a:b']\n", "not an absolute path"),
        ("options = ['--nonsense']\n", "--nonsense"),
    ] {
        scratch.write(scratch.user_config().join("config.toml"), text);
        scratch.bash("gpurun $IMG/plain.sif true").run().exits(255).stderr_has("config.toml").stderr_has(cause);
    }
}
