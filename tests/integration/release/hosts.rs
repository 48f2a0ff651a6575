//! Hosts differ. Each test makes one up inside its own mount namespace.

use crate::support::*;

const NO_FUSE: &str = "mount -t tmpfs -o mode=755 none /mnt
    cp -a /dev/{null,zero,random,urandom,tty,fd,stdin,stdout,stderr} /mnt; mkdir -m 1777 /mnt/shm; mount --move /mnt /dev";

#[test]
fn without_dev_fuse_the_image_is_extracted_once_and_gpurun_says_so() {
    require!(Root, Fixtures);
    let scratch = Scratch::new();
    let launch = || {
        scratch
            .bash("gpurun -B $W:/new/place $IMG/def.sif sh -c 'show DEF_VAR; ls -d /new/place; ! touch /x 2>/dev/null'")
            .prelude(NO_FUSE)
            .run()
    };
    let expected = "DEF_VAR=<from-def>\n/new/place\n";
    launch().prints(expected).stderr_has("without FUSE").stderr_has("extracting");
    launch().prints(expected).stderr_lacks("extracting");
}

#[test]
fn ranks_that_start_together_without_a_usable_dev_fuse_all_run() {
    require!(Root, Fixtures);
    let scratch = Scratch::new();
    let script = "seq 8 | xargs -P8 -I{} gpurun $IMG/plain.sif cat /etc/marker";
    // The node is the one that `as-user` made for this namespace.
    scratch.bash(script).prelude("chmod 600 /dev/fuse").run().prints("fixture\n".repeat(8));
}

#[test]
fn noexec_nosuid_and_nodev_mounts_hold_the_image_the_binds_and_the_temporary_files() {
    require!(Root, Fixtures);
    let scratch = Scratch::new();
    scratch.write("data/file", "data\n");
    scratch.copy(fixture("plain.sif"), "plain.sif");
    let prelude = "for folder in $W $HOME /var/tmp /dev/shm; do
            mount --bind $folder $folder; mount -o remount,bind,noexec,nosuid,nodev,noatime $folder
        done";
    let script = "export TMPDIR=$W
        gpurun -B data:/ro:ro,data:/rw plain.sif sh -c 'cat /ro/file; touch /ro/new || echo read-only; touch /rw/new'
        gpurun --writable-tmpfs --contain plain.sif sh -c 'cp /bin/busybox /true; /true && echo ran'";
    scratch.bash(script).prelude(prelude).run().prints("data\nread-only\nran\n");
}

#[test]
fn a_read_only_bind_covers_the_mounts_below_it() {
    require!(Root, Fixtures);
    let scratch = Scratch::new();
    scratch.mkdir("project/volume");
    let prelude = "mount -t tmpfs -o mode=777,nosuid,nodev,noexec none project/volume; echo below >project/volume/file";
    let script =
        "gpurun -B project:/p:ro $IMG/plain.sif sh -c 'cat /p/volume/file; touch /p/volume/new || echo read-only'";
    scratch.bash(script).prelude(prelude).run().prints("below\nread-only\n");
}

#[test]
fn what_the_host_mounts_during_the_job_appears_inside_as_autofs_needs() {
    require!(Root, Fixtures);
    let scratch = Scratch::new();
    scratch.mkdir("auto/project");
    let prelude = "mount --bind auto auto; mount --make-shared auto
        (until [ -e started ]; do sleep 0.05; done; mount -t tmpfs none auto/project; echo mounted >auto/project/file; touch done) &";
    let script = "gpurun -B auto:/auto $IMG/plain.sif sh -c 'touch started; until [ -e done ]; do sleep 0.05; done; cat /auto/project/file'";
    scratch.bash(script).prelude(prelude).run().prints("mounted\n");
}

#[test]
fn a_read_only_home_costs_nothing_but_the_cache() {
    require!(Root, Fixtures);
    let scratch = Scratch::new();
    scratch.write(scratch.home().join("note"), "note\n");
    let script = "unset XDG_CACHE_HOME XDG_CONFIG_HOME; gpurun $IMG/plain.sif sh -c 'cat ~/note'";
    scratch.bash(script).prelude("mount -o remount,bind,ro $HOME").run().prints("note\n").stderr_is("");
}

#[test]
fn a_missing_or_forbidden_home_does_not_stop_the_job() {
    require!(Root, Fixtures);
    let scratch = Scratch::new();
    let script =
        "unset XDG_CACHE_HOME XDG_CONFIG_HOME; gpurun $IMG/plain.sif pwd; singularity exec -C $IMG/plain.sif true";
    for prelude in ["mount -t tmpfs -o mode=755 none /home", "mount -t tmpfs -o mode=700 none /home"] {
        scratch.bash(script).prelude(prelude).run().prints(format!("{}\n", scratch.dir().display()));
    }
}

#[test]
fn a_user_who_is_in_no_database_runs_jobs() {
    require!(Root, Fixtures);
    let scratch = Scratch::new();
    let script = "unshare --map-user=4711 --map-group=4711 gpurun $IMG/plain.sif sh -c 'id -u; whoami; echo $HOME'";
    let Account { name, dir, .. } = account();
    scratch.bash(script).run().prints(format!("4711\n{name}\n{}\n", dir.display()));
}

#[test]
fn a_user_from_a_directory_service_has_a_name_inside() {
    require!(Root, Fixtures, Program("cc"));
    let scratch = Scratch::new();
    scratch.write("directory.c", include_str!("directory.c"));
    scratch.bash("cc -shared -fPIC -o libnss_directory.so.2 directory.c").run().succeeds();
    scratch.write("nsswitch.conf", "passwd: directory files\ngroup: files\n");
    let script = "LD_LIBRARY_PATH=$W env -u USER -u LOGNAME unshare --map-user=4711 --map-group=4711 gpurun $IMG/plain.sif sh -c 'whoami; grep -c :4711: /etc/passwd'";
    scratch.bash(script).prelude("mount --bind nsswitch.conf /etc/nsswitch.conf").run().prints("remote.user\n1\n");
}

#[test]
fn where_user_namespaces_are_off_the_message_names_the_sysctl() {
    require!(Fixtures);
    let scratch = Scratch::new();
    // The limit belongs to the namespace in which it is set.
    let script = "exec unshare -r sh -c 'echo 1 >/proc/sys/user/max_user_namespaces
        exec unshare --map-user=1000 --map-group=1000 gpurun $IMG/plain.sif true'";
    scratch.bash(script).run().exits(255).stderr_has("user.max_user_namespaces").stderr_has("hint:");
}

#[test]
fn it_runs_as_root_and_inside_a_user_namespace_and_with_nothing_on_path() {
    require!(Root, Fixtures);
    let scratch = Scratch::new();
    let job = "$IMG/plain.sif sh -c 'id -u; grep CapEff /proc/self/status'";
    let as_root = "0\nCapEff:\t0000000000000000\n";
    scratch.bash(format!("gpurun {job}")).as_caller().env_remove("XDG_CACHE_HOME").run().prints(as_root);
    scratch.bash(format!("unshare -r gpurun {job}")).run().prints(as_root);
    scratch.bash("env -i $(command -v gpurun) $IMG/plain.sif cat /etc/marker").run().prints("fixture\n");
}

#[test]
fn paths_may_hold_spaces_commas_and_any_bytes() {
    require!(Fixtures);
    let scratch = Scratch::outside_tmp();
    for name in [r"'a b, c'", "données-画像", r"$'not-utf8-\xff'", r#"$'"quo\'te" $HOME \\ *'"#, r"$'new\nline'"] {
        let script = format!(
            r#"mkdir {name}; cd {name}; echo here >file; cp $IMG/def.sif {name}.sif
            export XDG_CACHE_HOME=$PWD TMPDIR=$PWD
            gpurun "$PWD"/{name}.sif sh -c 'cat file; [ "$PWD" = "$1" ] && [ "$APPTAINER_CONTAINER" = "$2" ]' sh "$PWD" "$PWD"/{name}.sif
            gpurun --writable-tmpfs -B .:/data {name}.sif cat /data/file
            gpurun build copy.sif {name}.sif; gpurun copy.sif cat file"#
        );
        scratch.bash(script).run().prints("here\nhere\nhere\n");
    }
}
