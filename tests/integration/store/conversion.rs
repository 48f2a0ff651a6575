//! What the written images hold, as Apptainer, unsquashfs and the kernel see it.

use serde_json::json;

use super::layout::{Layout, busybox, files, native, tar};
use crate::support::*;

/// Defines `unpack SIF DIR`, and `describe DIR`, which prints all about a tree but Singularity's own files.
const FUNCTIONS: &str = r#"
root_offset() { siftool list "$1" | awk -F'|' '/Squashfs/ { split($4, range, "-"); print range[1] + 0 }'; }
unpack() { unsquashfs -q -n -user-xattrs -o "$(root_offset "$1")" -d "$2" "$1"; }
describe() (
    cd "$1"
    find . -path ./.singularity.d -prune -o -type f -printf '%p %m %n %s %Ts\n' -o -printf '%p %y %m %l\n' |
        sed -E 's,^(./etc/(hosts|resolv.conf) .*) [0-9]+$,\1,' | sort
    find . -path ./.singularity.d -prune -o -type f -readable -exec md5sum {} + | sort
    find .singularity.d -printf '%p %y %m\n' | sort
    find . -readable ! -type l -print0 | sort -z | xargs -0 getfattr -d -e hex
)
"#;

fn with_functions(s: &Scratch, script: &str) -> Outcome {
    s.bash(format!("set -o pipefail\n{FUNCTIONS}\n{script}")).run()
}

/// An image whose layers GNU tar wrote, in both of its formats.
fn awkward_image(s: &Scratch) -> Layout<'_> {
    s.bash(
        r#"
        long=$(printf 'n%.0s' {1..200})
        mkdir -p one/{gone/sub,opaque/sub,to-file,to-link,real,"$long/$long",many} two/{opaque/sub,from-file,from-link}
        cd one
        for name in gone/sub/a opaque/{a,sub/a} to-file/a to-link/a real/a from-file kept "$long/$long/$long" $'odd \xff\n'; do
            echo "$name" > "$name"
        done
        ln -s real from-link; ln -s "$long/$long/$long" long-link; ln kept kept-too; mkfifo fifo
        seq 300000 > large; cp large copy; : > empty; truncate -s 5M holes; echo end >> holes
        touch many/{1..3000}; setfattr -n user.note -v 0x0a00ff kept; setfattr -n user.dir -v 1 many
        chmod 4755 copy; chmod 1777 real; touch -d 2001-02-03 large
        cd ../two
        touch .wh.gone opaque/.wh..wh..opq .wh.kept; ln -s real to-link
        for name in opaque/sub/b to-file from-file/b from-link/b; do echo new > $name; done
        "#,
    )
    .run()
    .succeeds();
    let layers = [busybox(s), tar(s, "--format=pax --xattrs -C one ."), tar(s, "--format=gnu -C two .")];
    let layout = Layout::new(s, "layout");
    layout.tag(layout.image(native(), &layers, json!({"Env": ["A=1"], "Cmd": ["args", "x"]})));
    layout
}

#[test]
fn the_tree_equals_that_of_apptainers_own_conversion() {
    require!(Fixtures, Apptainer, Program("siftool"), Program("getfattr"));
    let s = Scratch::new();
    awkward_image(&s);
    let script = r#"
        gpurun build ours.sif oci:layout; "$REAL_APPTAINER" -s build theirs.sif oci:layout
        unpack ours.sif ours; unpack theirs.sif theirs
        diff <(describe ours) <(describe theirs)
        describe ours | grep -c '^./many/'
        "$REAL_APPTAINER" run ours.sif
        "$REAL_APPTAINER" exec ours.sif cat /kept-too /from-link/b /real/a"#;
    with_functions(&s, script).prints("3000\n[x]\nkept\nnew\nreal/a\n");
}

#[test]
fn the_kernel_unsquashfs_and_a_sandbox_agree_under_every_compression() {
    require!(Root, Fixtures, Program("siftool"), Program("getfattr"));
    let s = Scratch::new();
    awkward_image(&s);
    with_functions(&s, "gpurun build --sandbox sandbox layout").succeeds();
    for compression in ["gzip", "zstd", "lz4"] {
        let script = format!(
            r#"gpurun build --compression {compression} {compression}.sif layout; unpack {compression}.sif {compression}
            diff <(describe {compression}) <(describe sandbox)
            unsquashfs -s -o 32768 {compression}.sif | grep -x 'Compression {compression}'
            gpurun {compression}.sif cmp /large /copy"#
        );
        with_functions(&s, &script).succeeds();
    }
    // Only the kernel shows a set-id bit to an ordinary user.
    s.bash("chmod u+s sandbox/copy").run().succeeds();
    // Not every kernel has the other codecs.
    let mount = r#"mkdir "$W/mounted"; mount -o loop,ro,offset=32768 "$W/gzip.sif" "$W/mounted""#;
    let compare =
        format!("{FUNCTIONS} diff <(describe mounted) <(describe sandbox); cat mounted/many/2999 mounted/to-file");
    s.bash(compare).prelude(mount).run().prints("new\n");
}

#[test]
fn variables_and_commands_keep_every_value_under_gpurun_apptainer_and_a_real_shell() {
    require!(Fixtures, Apptainer);
    let s = Scratch::new();
    let values =
        [r#"a b "q" $NOPE"#, "it's `id` $(id) \\ \\\\ \\n", "two\nlines\r\nend\n", "", " *?[a] ~ ", "é=\t}#;&", "-n"];
    let variables = (0..).zip(values).map(|(number, value)| format!("V{number}={value}"));
    let variables =
        Vec::from_iter(["V0=replaced".into(), "not.a.name=1".into(), "HOME=/root".into()].into_iter().chain(variables));
    let config = json!({"Env": variables, "Entrypoint": ["args", values[1]], "Cmd": values, "Labels": {"odd \"key\"": values[2]}});
    let layout = Layout::new(&s, "layout");
    layout.tag(layout.image(native(), &[busybox(&s)], config));
    s.gpurun(["build", "app.sif", "layout"]).run().succeeds();
    s.bash("env not.a.name=host gpurun app.sif show not.a.name").run().prints("not.a.name=<1>\n");
    s.bash("gpurun --env not.a.name=2 app.sif show not.a.name").run().prints("not.a.name=<2>\n");

    let shown: String = (0..).zip(values).map(|(number, value)| format!("V{number}=<{value}>\n")).collect();
    let show = "show V0 V1 V2 V3 V4 V5 V6";
    let run = format!("[{}][{}]\n", values[1], values.join("]["));
    s.bash("gpurun run app.sif '$V6'").run().prints(format!("[{}][$V6]\n", values[1]));
    for runtime in ["GPURUN_EVAL=1 gpurun", "$REAL_APPTAINER"] {
        s.bash(format!("V0=host {runtime} exec app.sif {show}")).run().prints(&shown);
        s.bash(format!("{runtime} run app.sif; {runtime} run --no-eval app.sif")).run().prints(run.repeat(2));
        let arguments = format!(r#"{runtime} run app.sif '$V6' 'a b'; {runtime} run --no-eval app.sif '$V6'"#);
        s.bash(arguments).run().prints(format!("[{0}][-n][a b]\n[{0}][$V6]\n", values[1]));
        s.bash(format!(r#"[ "$({runtime} exec app.sif sh -c 'echo $HOME')" = "$HOME" ]"#)).run().succeeds();
        let labels = s.bash(format!("{runtime} inspect --json app.sif")).run().succeeds().json();
        assert_eq!(labels["data"]["attributes"]["labels"]["odd \"key\""], values[2]);
    }
    // Singularity 2 starts these scripts with the image's own shell.
    let old_way = format!("gpurun app.sif env -i PATH=/bin:/usr/local/bin sh -c '/.exec {show}; /.run'");
    s.bash(old_way).run().prints(shown + &run);
}

#[test]
fn a_sif_has_apptainers_objects_and_takes_more() {
    require!(Fixtures, Apptainer, Program("siftool"));
    let s = Scratch::new();
    let script = r#"
        gpurun build first.sif "docker-archive:$IMG/docker.tar"; gpurun build second.sif first.sif
        for file in first.sif second.sif; do
            diff <(siftool list $file | cut -d'|' -f1-3,5) <(siftool list "$IMG/docker.sif" | cut -d'|' -f1-3,5)
            cmp <(siftool dump 3 $file) <(siftool dump 3 "$IMG/docker.sif" | tr -d '\n')
        done
        siftool dump 1 first.sif | head -1
        "$REAL_APPTAINER" inspect --environment first.sif | grep -c DOCKER_VAR
        echo more > note; siftool add --datatype 7 first.sif note; siftool dump 5 first.sif
        "$REAL_APPTAINER" inspect first.sif | grep example; "$REAL_APPTAINER" run first.sif"#;
    s.bash(script)
        .run()
        .prints("bootstrap: docker-archive\n1\nmore\norg.example.label: docker-label\n[ep][cmd one][cmd2]\n");
}

#[test]
fn the_same_input_gives_the_same_bytes_anywhere_and_on_any_number_of_threads() {
    require!(Fixtures);
    let script = r#"
        cp "$IMG/oci.tar" elsewhere.tar; cp -a "$IMG/rootfs" tree; cp -a tree other-tree
        gpurun build a.sif "oci-archive:$IMG/oci.tar"; gpurun build c.sif tree
        sleep 1
        TZ=Asia/Tokyo gpurun build --mksquashfs-args '-processors 7' b.sif elsewhere.tar
        (umask 077; gpurun build --mksquashfs-args '-processors 1' d.sif other-tree)
        cmp a.sif b.sif; cmp c.sif d.sif"#;
    Scratch::new().bash(script).run().succeeds();
}

#[test]
fn what_a_later_layer_deletes_is_not_in_the_file() {
    let s = Scratch::new();
    // Noise is stored as it is, so a search finds it.
    let noise = |name| s.bash(format!("head -c 300000 /dev/urandom | tee {name}")).run().stdout_bytes;
    let (deleted, replaced, kept) = (noise("a"), noise("b"), noise("c"));
    let lower = files(&[("d/secret", &deleted), ("replaced", &replaced), ("kept", &kept)]);
    let layout = Layout::new(&s, "layout");
    layout.tag(layout.image(native(), &[lower, files(&[(".wh.d", b""), ("replaced", b"new")])], json!({})));
    s.gpurun(["build", "out.sif", "layout"]).run().succeeds();
    let image = std::fs::read(s.path("out.sif")).unwrap();
    let found = [deleted, replaced, kept].map(|content| memchr::memmem::find(&image, &content[..64]).is_some());
    assert_eq!(found, [false, false, true]);
}

#[test]
fn entries_of_mode_000_are_converted_read_and_built_again() {
    require!(Fixtures);
    let s = Scratch::new();
    s.write("locked/shadow", "hash\n");
    let layout = Layout::new(&s, "layout");
    layout.tag(layout.image(native(), &[busybox(&s), tar(&s, "--mode=000 locked")], json!({})));
    let script = r#"
        look() { gpurun "$1" sh -c 'stat -c %a /locked /locked/shadow; cat /locked/shadow'; }
        gpurun build a.sif layout; look a.sif
        gpurun build --sandbox box layout; gpurun build b.sif box; look b.sif
        gpurun build --force --sandbox --fix-perms box layout; look box"#;
    s.bash(script).run().prints("0\n0\nhash\n0\n0\nhash\n700\n600\nhash\n");
}

#[test]
fn links_in_layers_and_trees_never_lead_onto_the_host() {
    require!(Fixtures);
    let s = Scratch::new();
    let script = r#"
        mkdir -p host one/usr/lib two/out; touch one/usr/lib/os-release; echo host > host/precious; echo layer > two/out/precious; touch two/out/.wh.kept
        touch host/kept; for name in out etc .singularity.d var; do ln -s "$W/host" one/$name; done"#;
    s.bash(script).run().succeeds();
    let layout = Layout::new(&s, "layout");
    layout.tag(layout.image(native(), &[tar(&s, "-C one ."), tar(&s, "-C two out/precious out/.wh.kept")], json!({})));
    let script = r#"
        gpurun build --sandbox box layout; gpurun build --sandbox again one
        ls host; cat host/precious "box/$W/host/precious"; [ ! -e "again/$W/host/precious" ]"#;
    s.bash(script).run().prints("kept\nprecious\nhost\nlayer\n");
}

#[test]
fn sparse_files_beyond_4_gib_keep_their_content_in_every_form_of_tar() {
    require!(Fixtures);
    let s = Scratch::new();
    let script = r#"
        for n in {1..40}; do echo "piece $n" | dd of=holes bs=64K seek=$((3 * n)) conv=notrunc status=none; done
        truncate -s 9M holes; for name in gnu 0.0 0.1 1.0; do cp --sparse=always holes $name; done
        truncate -s 4100M huge; echo end >> huge"#;
    s.bash(script).run().succeeds();
    let mut layers = vec![busybox(&s), tar(&s, "--sparse --format=gnu gnu"), tar(&s, "--sparse --format=pax huge")];
    layers.extend(
        ["0.0", "0.1", "1.0"].map(|version| tar(&s, &format!("--format=pax --sparse-version={version} {version}"))),
    );
    let layout = Layout::new(&s, "layout");
    layout.tag(layout.image(native(), &layers, json!({})));
    let script = r#"
        (ulimit -v 2000000; gpurun build out.sif layout); [ "$(stat -c %s out.sif)" -lt 2000000 ]
        gpurun out.sif sh -c 'for name in gnu 0.0 0.1 1.0; do cmp /$name holes; done; tail -c 4 /huge; stat -c %s /huge'"#;
    s.bash(script).run().prints("end\n4299161604\n");
}
