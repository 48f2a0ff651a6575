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
