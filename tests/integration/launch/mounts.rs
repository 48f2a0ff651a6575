use crate::support::*;

#[test]
fn a_bad_bind_gets_its_cause_and_remedy() {
    require!(Fixtures);
    let scratch = Scratch::new();
    scratch.write("d/file", "");
    for (bind, cause) in [
        ("nowhere:/x", "nowhere does not exist"),
        ("d:relative", "not an absolute path"),
        ("d:/x:bogus", "bogus is not ro"),
        ("d:/etc/marker", "the source is a directory, but the target is a file"),
        ("d/file:/opt", "the source is a file, but the target is a directory"),
    ] {
        let outcome = scratch.gpurun(["-B", bind]).arg(fixture("plain.sif")).args(["echo", "ran"]).run();
        outcome.exits(255).stdout_is("").stderr_has(cause).stderr_has("hint: ");
    }
}

#[test]
fn a_bind_on_the_root_or_a_missing_home_only_warns_as_in_apptainer() {
    require!(Fixtures);
    let script = "singularity exec -B / -H /no/home $IMG/plain.sif sh -c 'cat /etc/marker; touch ~/new; echo ~/*'";
    let outcome = Scratch::new().bash(script).run();
    outcome
        .prints("fixture\n/no/home/new\n")
        .stderr_has("would hide the image")
        .stderr_has("/no/home is not on this node");
}

#[test]
fn a_directory_image_on_a_noexec_mount_gets_its_cause_and_a_remedy_that_works() {
    require!(Fixtures, Root);
    let scratch = Scratch::new();
    scratch.busybox_root("root");
    let script = "gpurun root true || echo $?; gpurun -q build root.sif root; gpurun root.sif cat /etc/marker";
    let outcome = scratch.bash(script).prelude("mount --bind $W $W; mount -o remount,bind,noexec $W").run();
    outcome.prints("255\nfixture\n").stderr_has("mounted noexec");
}

#[test]
fn the_first_bind_of_a_target_wins_and_flags_come_before_variables() {
    require!(Fixtures);
    let script = "for d in a b c; do mkdir $d; echo $d >$d/f; done
                  APPTAINER_BIND=c:/x gpurun -B a:/x/ -B b:/x $IMG/plain.sif cat /x/f";
    Scratch::new().bash(script).run().prints("a\n").stderr_has("an earlier bind has the target /x");
}

#[test]
fn binds_are_made_shallowest_first_and_may_lie_in_a_read_only_one() {
    require!(Fixtures);
    let script = "mkdir outer inner; echo o >outer/f; echo i >inner/f
                  gpurun -B inner:/d/new/deep -B outer:/d:ro $IMG/plain.sif sh -c 'cat /d/f /d/new/deep/f; touch /d/x || echo ro'
                  ls outer";
    Scratch::new().bash(script).run().prints("o\ni\nro\nf\n");
}

#[test]
fn read_only_covers_the_mounts_beneath_a_bind() {
    require!(Fixtures, Root);
    let scratch = Scratch::new();
    scratch.mkdir("d/sub dir");
    let script = r#"gpurun -B d:/d:ro $IMG/plain.sif sh -c 'touch "/d/sub dir/x" || echo ro'; touch 'd/sub dir/x'"#;
    scratch.bash(script).prelude(r#"mount -t tmpfs -o noexec,nosuid,nodev none "$W/d/sub dir""#).run().prints("ro\n");
}

#[test]
fn links_in_the_image_never_lead_to_the_host() {
    require!(Fixtures);
    let scratch = Scratch::outside_tmp();
    scratch.busybox_root("root");
    let script = r#"mkdir victim d; echo secret >victim/passwd; echo x >d/f
        ln -s "$W/victim" root/out; ln -s "../../../../../../../host$W/victim" root/up
        ln -sf "$W/victim/passwd" root/etc/passwd; ln -sf "$W/victim/new" root/etc/hosts; ln -s loop root/loop
        mksquashfs root root.sqfs -quiet -no-progress
        for image in root root.sqfs; do
            gpurun -c -B d:/out/a -B d:/up/b $image sh -c 'cat /out/a/f /up/b/f; grep -c secret /etc/passwd; true'
            gpurun -B d:/loop/x $image true || echo $?
        done; ls victim; cat victim/passwd"#;
    scratch.bash(script).run().prints("x\nx\n0\n255\nx\nx\n0\n255\npasswd\nsecret\n");
}

#[test]
fn the_hosts_time_zone_does_not_replace_the_images_utc() {
    require!(Fixtures, Root);
    let scratch = Scratch::new();
    scratch.busybox_root("root");
    scratch.write("zone", "host zone\n");
    let script = "echo utc >root/opt/UTC; ln -s /opt/UTC root/etc/localtime; gpurun root cat /etc/localtime /opt/UTC";
    scratch.bash(script).prelude("mount --bind $W/zone /etc/localtime").run().prints("host zone\nutc\n");
}

#[test]
fn a_mount_point_can_be_added_beside_a_link_that_is_covered() {
    require!(Fixtures, Root);
    let scratch = Scratch::new();
    scratch.busybox_root("root");
    scratch.write("zone", "host zone\n");
    let script = "ln -s /opt/UTC root/etc/localtime; rm -f root/etc/hosts; echo new >file
        gpurun -B file:/etc/new root cat /etc/localtime /etc/new";
    let job = scratch.bash(script).prelude("mount --bind $W/zone /etc/localtime");
    job.run().prints("host zone\nnew\n").stderr_is("");
}

#[test]
fn a_target_is_found_in_what_the_bind_before_it_brought() {
    require!(Fixtures);
    let scratch = Scratch::new();
    let script =
        "mkdir -p outer/real one two; ln -s real outer/lib; echo 1 >one/f; echo 2 >two/f; mkdir outer/real/{a,b}
        gpurun -B outer:/mnt,one:/mnt/lib/a,two:/mnt/lib/b $IMG/plain.sif cat /mnt/real/a/f /mnt/real/b/f";
    scratch.bash(script).run().prints("1\n2\n");
}

#[test]
fn no_home_leaves_a_writable_throwaway_that_shows_the_images_own() {
    require!(Fixtures);
    let scratch = Scratch::new();
    scratch.write(scratch.home().join("mine"), "");
    scratch.busybox_root("root");
    let script = r#"gpurun --no-home $IMG/plain.sif sh -c 'mkdir ~/.cache; ls -A ~'; test ! -e ~/.cache
                    echo kept >root/root/tool; gpurun --no-home --fakeroot root sh -c 'touch ~/new; cat ~/tool'; ls root/root"#;
    scratch.bash(script).run().prints(".cache\nkept\ntool\n");
}

#[test]
fn the_current_directory_is_kept_under_no_home_and_through_a_link() {
    require!(Fixtures);
    let scratch = Scratch::outside_tmp();
    let script = r#"mkdir ~/work real; echo in-home >~/work/f; echo linked >real/f; ln -s "$W/real" ~/link
                    (cd ~/work; gpurun --no-home $IMG/plain.sif cat f)
                    cd ~/link; gpurun $IMG/plain.sif sh -c 'cat f ~/link/f'"#;
    scratch.bash(script).run().prints("in-home\nlinked\nlinked\n").stderr_is("");
}

#[test]
fn a_bind_into_the_current_directory_stays_visible() {
    require!(Fixtures);
    let script = r#"mkdir data elsewhere; echo x >elsewhere/f; gpurun -B "elsewhere:$W/data" $IMG/plain.sif sh -c 'cat data/f; ls'"#;
    Scratch::outside_tmp().bash(script).run().prints("x\ndata\nelsewhere\n");
}

#[test]
fn scratch_and_contained_directories_have_no_small_cap() {
    require!(Fixtures);
    let script = r#"gpurun -c -S /work $IMG/plain.sif sh -c 'for d in /work /tmp ~; do head -c 70000000 /dev/zero >$d/f && rm $d/f && echo ok; done'
                    mkdir wd; gpurun -W wd -S /work/a $IMG/plain.sif touch /work/a/kept; find wd -type f"#;
    Scratch::new().bash(script).run().prints("ok\nok\nok\nwd/scratch/work/a/kept\n");
}

#[test]
fn contain_gives_a_small_dev_that_works() {
    require!(Fixtures);
    let script = "gpurun -c $IMG/plain.sif sh -c 'ls /dev | xargs; echo in | cat /dev/stdin; exec 3<>/dev/ptmx; ls /dev/pts | xargs'";
    let expected = "fd null ptmx pts random shm stderr stdin stdout tty urandom zero\nin\n0 ptmx\n";
    Scratch::new().bash(script).run().prints(expected);
}

#[test]
fn dns_and_an_empty_network_work() {
    require!(Fixtures);
    let script = "gpurun --dns 192.0.2.1,192.0.2.2 --network none $IMG/plain.sif sh -c 'cat /etc/resolv.conf; ip -o link | grep -c LOOPBACK,UP'";
    Scratch::new().bash(script).run().prints("nameserver 192.0.2.1\nnameserver 192.0.2.2\n1\n");
}

#[test]
fn the_caller_is_named_although_an_overlay_replaces_passwd() {
    require!(Fixtures);
    let scratch = Scratch::new();
    scratch.write("layer/etc/passwd", "added:x:77:77::/:/bin/sh\n");
    let script = r#"[ "$(gpurun -o layer:ro $IMG/plain.sif sh -c 'id -un; id -u added')" = "$(id -un; echo 77)" ]"#;
    scratch.bash(script).run().succeeds();
}

#[test]
fn the_hosts_tmp_is_at_tmp_however_the_image_links_its_temporary_folders() {
    require!(Fixtures);
    let scratch = Scratch::new();
    for links in ["mkdir tmp; ln -s ../tmp var/tmp", "mkdir var/tmp; ln -s /var/tmp tmp"] {
        scratch.busybox_root("root");
        let script = format!(
            "(cd root; mkdir -p var; rm -rf tmp var/tmp; {links}); echo here >f; gpurun root cat $W/f /var$W/f; rm -r root"
        );
        scratch.bash(script).run().prints("here\nhere\n").stderr_is("");
    }
}
