//! What each section, bootstrap and option does.

use super::{build, define};
use crate::host::node::{Node, require_node};
use crate::store::registry::Registry;
use crate::support::*;

const EVERY_SECTION: &str = r#"%setup
    echo "setup as $(id -u)" > "$APPTAINER_ROOTFS/log"
%files
    data.txt /opt/
%post
    echo "post as $(id -u) in $PWD with $(cat /opt/data.txt) ${LEAK:-} ${PASSED:-}" >> /log
    echo 'export FROM_POST=1' >> "$APPTAINER_ENVIRONMENT"
    echo 'Made in post' >> "$APPTAINER_LABELS"
%environment
    export FROM_ENVIRONMENT=2
%runscript
    cat /log; show FROM_POST FROM_ENVIRONMENT; args "$@"
%startscript
    sleep 1
%test
    echo "tested $FROM_ENVIRONMENT"
%labels
    # A comment
    Author a "quoted"  name
%help
    Some help.
%appfiles my-app
    data.txt
%appinstall my-app
    echo "echo tool of $SCIF_APPNAME" > bin/tool; chmod +x bin/tool
%appenv my-app
    export IN_APP=3
%apprun my-app
    tool; cat "$SCIF_APPROOT/data.txt"; show IN_APP SCIF_APPBIN_my_app
%apptest my-app
    echo app tested
%applabels my-app
    Kind app
%apphelp my-app
    App help."#;

#[test]
fn every_section_shows_under_gpurun_and_under_apptainer() {
    require!(Fixtures, Apptainer);
    let scratch = Scratch::new();
    scratch.write("data.txt", "data\n");
    define(&scratch, EVERY_SECTION);
    scratch.bash("LEAK=1 APPTAINERENV_PASSED=passed gpurun build x.sif x.def").run().prints("tested 2\n");
    let script = r#"$1 run x.sif a; $1 run --app my-app x.sif; $1 test --app my-app x.sif
        $1 inspect x.sif | grep -E '^(Author|Made)'; $1 inspect --list-apps x.sif; $1 inspect --app my-app x.sif | grep Kind
        $1 run-help x.sif | grep .; $1 inspect -d x.sif | grep -c '^%'; $1 inspect -s x.sif | grep sleep
        $1 exec x.sif sh -c 'ls -A / | grep -E "post|build" || true'"#;
    let expected = "setup as 0\npost as 0 in / with data  passed\nFROM_POST=<1>\nFROM_ENVIRONMENT=<2>\n[a]\n\
        tool of my-app\ndata\nIN_APP=<3>\nSCIF_APPBIN_my_app=</scif/apps/my-app/bin>\napp tested\n\
        Author: a \"quoted\"  name\nMade: in post\nmy-app\nKind: app\n    Some help.\n16\n    sleep 1\n";
    for runtime in [scratch.bin("gpurun"), apptainer()] {
        scratch.bash(script).arg(runtime).run().prints(expected);
    }
}

#[test]
fn archives_and_layouts_bootstrap_and_keep_their_settings() {
    require!(Fixtures);
    let scratch = Scratch::new();
    for (agent, source) in [("docker-archive", "docker.tar"), ("oci-archive", "oci.tar"), ("oci", "oci-single")] {
        let header = format!("Bootstrap: {agent}\nFrom: {}", fixture(source).display());
        scratch.write("x.def", format!("{header}\n%post\necho $DOCKER_VAR > /seen\n"));
        build(&scratch, "--force").succeeds();
        let script = "gpurun x.sif cat /seen; gpurun run x.sif; gpurun inspect x.sif | grep example";
        scratch.bash(script).run().prints("from-docker\n[ep][cmd one][cmd2]\norg.example.label: docker-label\n");
    }
}

#[test]
fn registries_bootstrap_and_their_credentials_stay_out_of_post() {
    require!(Fixtures, Apptainer, Program("docker-registry"), Program("skopeo"));
    let scratch = Scratch::new();
    let registry = Registry::start(&scratch);
    registry.push_fixture();
    let address = registry.address();
    scratch
        .bash(format!("$REAL_APPTAINER -s push --no-https -U $IMG/docker.sif oras://{address}/sif:1"))
        .run()
        .succeeds();
    for header in [format!("docker\nRegistry: {address}\nFrom: app:1"), format!("oras\nFrom: {address}/sif:1")] {
        scratch.write("x.def", format!("Bootstrap: {header}\n%post\nenv\n%test\nenv"));
        let line = "DOCKER_USERNAME=me APPTAINER_DOCKER_PASSWORD=secret gpurun build -F --no-https x.sif x.def";
        scratch.bash(line).run().succeeds().stdout_has("DOCKER_VAR=from-docker").stdout_lacks("secret");
    }
}

#[test]
fn nv_lends_the_driver_to_post_and_leaves_none_of_it_in_the_image() {
    require_node!();
    let node = Node::with_gpus(1);
    define(&node.scratch, "%post\nls /.singularity.d/libs | grep -x libcuda.so.1 || echo none");
    let script = "gpurun build -s without x.def; gpurun build -s --nv with x.def
        diff <(cd without; find . | sort) <(cd with; find . | sort)";
    node.run(script).prints("none\nlibcuda.so.1\n");
}

#[test]
fn a_derived_image_adds_to_the_environment_and_keeps_the_bases_labels_unless_forced() {
    require!(Fixtures);
    let scratch = Scratch::new();
    let header = format!("Bootstrap: localimage\nFrom: {}", fixture("def.sif").display());
    scratch.write("x.def", format!("{header}\n%environment\nexport MORE=$DEF_VAR\n%labels\nAuthor new\n"));
    let script = "gpurun x.sif show MORE; gpurun inspect x.sif | grep Author
        gpurun x.sif sh -c 'cat /.singularity.d/bootstrap_history/*' | grep -c '^%apprun foo'";
    build(&scratch, "").succeeds().stderr_has("the label Author keeps");
    scratch.bash(script).run().prints("MORE=<from-def>\nAuthor: fixture\n1\n");
    build(&scratch, "--force").succeeds();
    scratch.bash(script).run().prints("MORE=<from-def>\nAuthor: new\n1\n");
}

#[test]
fn build_arguments_come_from_flags_then_a_file_then_defaults() {
    require!(Fixtures);
    let scratch = Scratch::new();
    scratch.write("values", "\u{feff}# comment\r\nA=file\r\n\r\nB=file");
    define(
        &scratch,
        "%arguments\nA=default\nB=default\nC=after {{B}}\n%post\n# {{ UNSET }}\necho {{ A }} {{B}} {{ C }} '{{.Go}}'",
    );
    build(&scratch, "--build-arg A=flag --build-arg-file values").prints("flag file after file {{.Go}}\n");
    build(&scratch, "-F --build-arg D=1").exits(255).stderr_has("does not use the build argument D");
    build(&scratch, "-F --build-arg D=1 --warn-unused-build-args").succeeds().stderr_has("argument D");
}

#[test]
fn a_failing_script_names_its_section_and_leaves_the_old_image() {
    require!(Fixtures);
    let scratch = Scratch::new();
    scratch.write("x.sif", "old");
    for section in ["pre", "setup", "post", "test"] {
        define(&scratch, &format!("%{section}\n  exit 7"));
        build(&scratch, "--force").exits(255).stderr_has(format!("x.def: line 3: %{section} failed with status 7"));
        assert_eq!(scratch.read("x.sif"), "old");
    }
    build(&scratch, "--force --notest").succeeds();
    define(&scratch, "%post\n  false\n  echo went on");
    build(&scratch, "--force").exits(255).stdout_is("");
    define(&scratch, "%post -c /bin/ash\n  false\n  echo went on");
    build(&scratch, "--force").prints("went on\n");
}

#[test]
fn binds_serve_the_build_and_leave_no_trace_and_job_settings_do_not_apply() {
    require!(Fixtures);
    let scratch = Scratch::new();
    scratch.write("cache/file", "bound\n");
    define(&scratch, "%post\ncat '/new place/cache/file' /mnt/file; touch /kept\n%test\ncat /mnt/file; ! touch /kept");
    let script = "APPTAINER_OVERLAY=missing APPTAINER_WRITABLE_TMPFS=1 APPTAINER_BIND=cache/file:/mnt/file \
            gpurun build -B 'cache:/new place/cache' --sandbox box x.def
        ls -A box/mnt; ls box | grep -E 'new|kept'";
    scratch.bash(script).run().prints("bound\nbound\nbound\nkept\n");
}

#[test]
fn update_applies_the_chosen_sections_to_a_sandbox() {
    require!(Fixtures);
    let scratch = Scratch::new();
    define(&scratch, "%post\necho again >> /log");
    let script = "gpurun build -s box x.def; gpurun build -s -u box x.def; gpurun build -su --section labels box x.def; cat box/log";
    scratch.bash(script).run().prints("again\nagain\n");
}

#[test]
fn the_demo_needs_no_shell_and_runs_under_apptainer_too() {
    require!(Apptainer, Program("cc"));
    let scratch = Scratch::new();
    scratch.copy(repository("images/demo"), "recipe");
    let script = "recipe/run gpurun 'out put' | head -n 1; $REAL_APPTAINER run 'out put/demo.sif' | head -n 1";
    scratch.bash(script).run().prints("Hello from demo.sif\nHello from demo.sif\n");
}
