//! The packages in the host's `~/.local`, with a real Python.

use crate::support::*;

/// `where` prints which `solver` an image's Python imports. The image has one, and so has the host.
const PRELUDE: &str = r#"
    host=~/.local/lib/python3.11/site-packages
    mkdir -p $host layer/usr/lib/python3/dist-packages
    echo 'print("host")' >$host/solver.py; echo 'print("image")' >layer/usr/lib/python3/dist-packages/solver.py
    where() { "$@" --overlay layer:ro $TOOLS/debian.sif python3 -c 'import solver'; }
"#;

#[test]
fn the_images_package_wins_and_one_line_says_how_to_get_the_hosts_back() {
    require!(Fixtures, Part("debian"));
    let scratch = Scratch::new();
    let outcome = scratch.bash(format!("{PRELUDE} where gpurun")).run();
    outcome.prints("image\n").stderr_has(".local/lib/python3.11/site-packages are hidden");
    assert_eq!(outcome.stderr.lines().count(), 1, "{outcome}");
    let remedy = outcome.stderr.split("; ").nth(1).unwrap().trim_end_matches(" brings them back\n");
    let script = format!(
        "{PRELUDE} where gpurun {remedy}; where singularity exec
        PYTHONNOUSERSITE=1 where gpurun; where gpurun --contain -B $W; PYTHONPATH=$host where gpurun -q
        gpurun $IMG/plain.sif true; rm $host/solver.py; where gpurun"
    );
    scratch.bash(script).run().prints("host\nhost\nimage\nimage\nimage\nimage\n").stderr_is("");
}

#[test]
fn a_venv_loses_nothing_unless_it_takes_the_systems_packages() {
    require!(Fixtures, Part("debian"));
    let scratch = Scratch::new();
    for (flag, is_said) in [("", false), ("--system-site-packages", true)] {
        let script = format!(
            "{PRELUDE} gpurun -q $TOOLS/debian.sif python3 -m venv --clear --without-pip {flag} venv
            gpurun --env PREPEND_PATH=$W/venv/bin $TOOLS/debian.sif python -c 'import solver' || true"
        );
        let outcome = scratch.bash(script).run();
        outcome.prints("").check(outcome.stderr.contains("are hidden") == is_said, flag);
    }
}

#[test]
fn a_home_that_cannot_be_written_is_left_alone() {
    require!(Fixtures, Part("debian"));
    let script = format!("{PRELUDE} chmod -R a-w ~; where gpurun -q; chmod -R u+w ~; ls ~/.local");
    Scratch::new().bash(script).run().prints("image\nlib\n").stderr_is("");
}

#[test]
fn what_pip_installs_for_the_user_lasts_for_that_image() {
    require!(Fixtures, Part("debian"), Program("python3"));
    let script = r#"
        mkdir -p wheel/mine-1.dist-info; cd wheel; echo 'def main(): print("mine")' >mine.py; cd mine-1.dist-info
        printf 'Metadata-Version: 2.1\nName: mine\nVersion: 1\n' >METADATA; printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\n' >WHEEL
        printf '[console_scripts]\nmine = mine:main\n' >entry_points.txt; : >RECORD
        cd ..; python3 -m zipfile -c ../mine-1-py3-none-any.whl *; cd ..
        cp /usr/share/python-wheels/pip-*.whl pip.whl
        gpurun $TOOLS/debian.sif python3 pip.whl/pip -q install --user --break-system-packages --no-index mine-1-*.whl
        gpurun $TOOLS/debian.sif mine
        ln -s $TOOLS/debian.sif latest.sif; gpurun -e latest.sif python3 -c 'import mine; mine.main()'
        gpurun -q instance start $TOOLS/debian.sif one; gpurun instance://one mine || true; gpurun -q instance stop -F one
        gpurun $TOOLS/debian python3 -c 'import mine' || echo not in another; ls ~/.local"#;
    Scratch::new().bash(script).run().prints("mine\nmine\nmine\nnot in another\nshare\nstate\n");
}

#[test]
fn a_copy_or_a_fresh_conversion_is_the_same_image_and_a_rebuild_is_not() {
    require!(Fixtures);
    let script = r#"base() { gpurun -q "$@" show PYTHONUSERBASE; }
        mkdir node; cp $IMG/plain.sif node; first=$(base $IMG/plain.sif); [ "$(base node/plain.sif)" = "$first" ]
        cp $IMG/def.sif node/plain.sif; [ "$(base node/plain.sif)" != "$first" ]
        [ "$(base oci-archive:$IMG/oci.tar)" = "$(base --disable-cache oci-archive:$IMG/oci.tar)" ]; echo "$first""#;
    Scratch::new().bash(script).run().succeeds().stdout_has("/.local/share/gpurun/python/plain-");
}
