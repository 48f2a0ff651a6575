//! `inspect` and `run-help`.

use super::*;

#[test]
fn output_equals_apptainers() {
    require!(Fixtures, Apptainer);
    let scratch = Scratch::new();
    for (arguments, image) in [
        ("inspect", "docker.sif"),
        ("inspect -l -r -s -t -e -d -H --list-apps", "def.sif"),
        ("inspect -e -r", "docker.sif"),
        ("inspect --app foo", "def.sif"),
        ("inspect --app foo -l -r -t -e -H", "def.sif"),
        ("inspect --app none", "def.sif"),
        ("inspect --all", "def.sif"),
        ("inspect --all", "sandbox"),
        ("inspect --json --list-apps", "def.sif"),
        ("inspect --json --app foo -r", "def.sif"),
        ("inspect --json", "rootfs"),
        ("run-help", "plain.sif"),
        ("run-help --app foo", "def.sif"),
    ] {
        let path = format!("{}:/usr/bin:/bin", apptainer().parent().unwrap().display());
        let theirs =
            scratch.command(apptainer()).env("PATH", path).args(arguments.split(' ')).arg(fixture(image)).run();
        let ours = scratch.singularity(arguments.split(' ')).arg(fixture(image)).run();
        if theirs.succeeds().stdout.starts_with('{') {
            assert_eq!(ours.json(), theirs.json(), "{arguments} {image}");
        } else {
            ours.prints(&theirs.stdout);
        }
    }
}

#[test]
fn an_images_links_and_damaged_labels_do_no_harm() {
    let scratch = Scratch::new();
    scratch.write("secret", "host");
    scratch.write("root/.singularity.d/labels.json", "\u{feff}{\"a\": \"b\", \"n\": 1}\r\n");
    scratch
        .bash("ln -s $W/secret root/.singularity.d/runscript; gpurun inspect -l -r root")
        .run()
        .prints("a: b\nn: 1\n");
    scratch.write("root/.singularity.d/labels.json", "{");
    scratch.gpurun(["inspect", "root"]).run().prints("").stderr_has("labels.json is damaged");
}

#[test]
fn a_terminal_gets_control_characters_spelled_out() {
    require!(Program("script"));
    let scratch = Scratch::new();
    scratch.write("root/.singularity.d/runscript.help", "a\x1b[2Jb\n");
    scratch.gpurun(["run-help", "root"]).run().prints("a\x1b[2Jb\n");
    scratch.command("script").args(["-qec", "gpurun run-help root", "/dev/null"]).run().prints("a\\u{1b}[2Jb\r\n");
}
