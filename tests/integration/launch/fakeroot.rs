//! `--fakeroot` on real Debian: what people do to develop an image by hand.

use crate::support::*;

/// Makes a tar file and a repository with one package, whose files belong to others.
const PREPARE: &str = r#"mkdir -p p/DEBIAN p/opt repository; echo installed >p/opt/probe
    printf 'Package: probe\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: a test\n' >p/DEBIAN/control
    printf '#!/bin/sh -e\nuseradd --system probe\nchown probe: /opt/probe\n' >p/DEBIAN/postinst; chmod +x p/DEBIAN/postinst
    tar --owner=1234 --group=5678 -cf repository/p.tar -C p opt; cd repository; dpkg-deb -b ../p probe.deb >/dev/null
    { cat ../p/DEBIAN/control; echo "Filename: probe.deb"; echo "Size: $(stat -c %s probe.deb)"
      echo "SHA256: $(sha256sum <probe.deb | cut -c-64)"; } >Packages"#;

/// Python closes the descriptors that it does not know.
const DEVELOP: &str = r#"echo 'deb [trusted=yes] copy:/mnt ./' >/etc/apt/sources.list
    python3 -c 'import subprocess; subprocess.run(["apt-get", "update"], check=True)' >&2; apt-get install -y probe >&2
    tar -xf /mnt/p.tar -C /srv; chown -R nobody:nogroup /srv; su nobody -s /bin/sh -c 'cat /opt/probe /srv/opt/probe'"#;
const DEVELOPED: &str = "installed\ninstalled\n";

fn prepared() -> Scratch {
    let scratch = Scratch::new();
    scratch.bash(PREPARE).run().succeeds();
    scratch
}

#[test]
fn apt_tar_chown_and_su_work_in_every_kind_of_layer() {
    require!(Part("debian"), Program("fuse2fs"));
    let scratch = prepared();
    scratch.bash("mkdir folder; gpurun overlay create -S -s 64 e.img").run().succeeds();
    for layer in ["--writable-tmpfs", "--containall -o folder", "-o e.img"] {
        let script = format!(r#"gpurun --fakeroot {layer} -B repository:/mnt $TOOLS/debian.sif sh -ec "$1""#);
        scratch.bash(script).arg(DEVELOP).run().prints(DEVELOPED);
    }
    scratch.bash("gpurun -o e.img:ro $TOOLS/debian.sif id -un probe").run().prints("probe\n");
    scratch.bash("! grep -r APT::Sandbox folder/upper/etc").run().prints("");
}

#[test]
fn they_work_in_a_sandbox_through_an_instance_and_leave_no_setting_in_it() {
    require!(Part("debian"));
    let script = r#"gpurun build --sandbox box $TOOLS/debian.sif; find box/etc/apt box/.singularity.d >before
        gpurun instance start --fakeroot --writable -B repository:/mnt box one
        gpurun instance://one sh -ec "$1"; gpurun instance stop one
        find box/etc/apt box/.singularity.d | diff before -"#;
    prepared().bash(script).arg(DEVELOP).run().prints(DEVELOPED);
}

#[test]
fn without_fakeroot_or_its_capabilities_nothing_is_imitated() {
    require!(Part("debian"));
    let script = r#"touch f; gpurun $TOOLS/debian.sif sh -c 'chown 1234 f || echo refused; echo "${APT_CONFIG-unset}"'
        gpurun --fakeroot --drop-caps CAP_CHOWN $TOOLS/debian.sif chown 1234 f || echo dropped
        gpurun --fakeroot --env APT_CONFIG=/mine $TOOLS/debian.sif printenv APT_CONFIG"#;
    Scratch::new().bash(script).run().prints("refused\nunset\ndropped\n/mine\n");
}
