//! Read-only layers, directories and memory.

use super::*;

#[test]
fn a_directory_records_changes_and_they_hold_when_it_is_read_only() {
    require!(Fixtures);
    let scratch = Scratch::new();
    let text = r#"d='a, b é'; mkdir "$d"; ln -s "$d" ov
        plain -o ov "$CHANGE"; plain -o ov "$OBSERVE"; plain -o ov:ro "$OBSERVE; ! touch /x""#;
    script(&scratch, text).run().prints(CHANGED.repeat(2));
    assert_eq!(scratch.read("a, b é/upper/opt/app/file.txt"), "changed\n");
}

#[test]
fn later_layers_of_any_kind_lie_above_earlier_ones() {
    require!(Fixtures, Program("mkfs.ext3"));
    let scratch = Scratch::new();
    scratch.write("bare/opt/app/file.txt", "from-directory\n");
    scratch.write("tree/upper/opt/app/file.txt", "from-ext3\n");
    let text = r#"mkfs.ext3 -q -d tree e.img 4M > /dev/null; s=$IMG/overlay.sqfs; see='cat /opt/app/file.txt /opt/app/keep.txt'
        plain -o $s -o bare:ro -o e.img:ro "$see"; plain -o e.img:ro -o $s -o bare:ro "$see"; plain -o bare:ro,e.img:ro,$s "$see""#;
    script(&scratch, text).run().prints("from-ext3\nkeep\nfrom-directory\nkeep\nfrom-overlay\nkeep\n");
}

#[test]
fn deletions_hold_in_every_spelling() {
    require!(Fixtures, Program("debugfs"), Program("mksquashfs"), Program("fuse2fs"));
    let scratch = Scratch::new();
    scratch.write("tree/upper/opt/app/.wh.keep.txt", "");
    scratch.write("tree/upper/opt/tools/new", "");
    scratch.write("tree/upper/opt/tools/.wh.hides-nothing", "");
    let expected = "/opt/app:\nbadinterp\nfile.txt\nnoexec.sh\n\n/opt/tools:\nnew\n";
    for opaque in [
        "ea_set upper/opt/tools trusted.overlay.opaque y",
        "ea_set upper/opt/tools user.overlay.opaque y",
        "ea_set upper/opt/tools user.fuseoverlayfs.opaque y",
        "cd upper/opt/tools\nwrite /dev/null .wh..wh..opq",
    ] {
        let text = r#"rm -f e.img; mkfs.ext3 -q -d tree e.img 4M >&2; debugfs -w -f - e.img <<< "$1" >&2
            for how in '-o e.img:ro' '--unsquash -o e.img:ro' '-o e.img'; do
                plain $how 'ls -A /opt/app /opt/tools; test ! -e /opt/app/keep.txt'; done"#;
        script(&scratch, text).arg(opaque).run().prints(expected.repeat(3)).stderr_lacks("ls: ");
    }
    let text = "touch tree/upper/opt/tools/.wh..wh..opq; mksquashfs tree/upper s.sqfs >&2; plain -o s.sqfs 'ls -A /opt/app /opt/tools'";
    script(&scratch, text).run().prints(expected);
}

#[test]
fn reading_ext3_needs_no_outside_program() {
    require!(Fixtures);
    let scratch = with_overlay();
    let job = scratch.command(scratch.bin("gpurun")).env("PATH", "/nowhere").args(["-o", "o.img:ro", "-B"]);
    let bind = format!("{}:/data:image-src=/sub,ro", fixture("data.img").display());
    job.arg(bind).arg(fixture("plain.sif")).args(["cat", "/data/inner.txt"]).run().prints("inner\n");
}

#[test]
fn memory_takes_more_than_64_mib_and_keeps_nothing() {
    require!(Fixtures);
    let text = r#"plain --writable-tmpfs "$CHANGE; $OBSERVE; dd if=/dev/zero of=/big bs=1M count=100 && stat -c %s /big"
        plain 'cat /opt/app/file.txt'"#;
    script(&Scratch::new(), text).run().prints(format!("{CHANGED}104857600\noriginal\n"));
}

/// The kernel takes no overlayfs as an upper layer, just as it takes no NFS or Lustre.
const REFUSED_PLACE: &str = r#"mkdir -p /mnt; mount -t tmpfs none /mnt; cd /mnt; mkdir l u w ov; chmod 777 u
    mount -t overlay -o lowerdir=l,upperdir=u,workdir=w none ov"#;

#[test]
fn a_folder_that_the_kernel_refuses_is_written_all_the_same() {
    require!(Fixtures, Root);
    let scratch = Scratch::new();
    let text = r#"plain -o /mnt/ov "$CHANGE"; plain -o /mnt/ov "$OBSERVE; grep -c ' / fuse.gpurun' /proc/mounts""#;
    script(&scratch, text).prelude(format!("({REFUSED_PLACE})")).run().prints(format!("{CHANGED}1\n"));
    wait_until_nothing_is_left(&scratch);
}

#[test]
fn without_fuse_a_refusal_names_the_remedy() {
    require!(Fixtures, Root);
    let scratch = Scratch::new();
    let job = script(&scratch, "no_fuse gpurun -o /mnt/ov $IMG/plain.sif true").prelude(format!("({REFUSED_PLACE})"));
    job.run().exits(255).stderr_has("this node's kernel").stderr_has("hint: with /dev/fuse");
}

#[test]
fn a_folder_opens_whole_with_and_without_fuse_whichever_wrote_it() {
    require!(Fixtures);
    let text = r#"run() { $1 gpurun -q -o $2 $IMG/plain.sif sh -c "$3"; }
        for pair in 'env no_fuse' 'no_fuse env'; do set -- $pair; mkdir $1
            run $1 $1 "$CHANGE"; run $2 $1:ro "$OBSERVE"; run $2 $1 "$OBSERVE"; run $1 $1 "$OBSERVE"; done
        mkdir -p spelled/upper/opt/{app,tools}; cd spelled/upper/opt; touch app/.wh.keep.txt tools/{new,.wh..wh..opq}; cd $W
        for overlay in spelled:ro spelled; do run no_fuse $overlay 'ls -A /opt/app /opt/tools'; done"#;
    let spelled = "/opt/app:\nbadinterp\nfile.txt\nnoexec.sh\n\n/opt/tools:\nnew\n";
    script(&Scratch::new(), text).run().prints(CHANGED.repeat(6) + &spelled.repeat(2));
}

#[test]
fn an_upper_that_is_a_link_is_not_followed() {
    require_writing!();
    let scratch = Scratch::new();
    scratch.mkdir("elsewhere");
    let prepare = "mkdir tree; ln -s /host$W/elsewhere tree/upper; mkfs.ext3 -q -d tree e.img 4M";
    script(&scratch, prepare).run().succeeds();
    for overlay in ["tree", "e.img"] {
        script(&scratch, "plain -o $1 'touch /x'").arg(overlay).run().exits(255).stderr_has("is not a directory");
    }
    assert_eq!(fs::read_dir(scratch.path("elsewhere")).unwrap().count(), 0);
    wait_until_nothing_is_left(&scratch);
}
