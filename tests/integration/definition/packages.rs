//! Package managers in `%post`, with one mapped id. The host lends its `/usr`, and the packages are made here.

use super::{build, define};
use crate::support::*;

const HOST_SYSTEM: &str = r#"Bootstrap: scratch
%setup
    cd "$APPTAINER_ROOTFS"
    for name in bin sbin lib lib64; do ln -s "usr/$name" "$name"; done
    mkdir -p usr/bin etc/apt/apt.conf.d var/lib/dpkg var/log/apt var/cache/apt var/lib/apt/lists
    touch usr/bin/sh var/lib/dpkg/status
    printf '%s\n' root:x:0:0::/root:/bin/sh _apt:x:42:65534::/:/bin/false daemon:x:1:1::/:/bin/false > etc/passwd
    printf '%s\n' root:x:0: daemon:x:1: nogroup:x:65534: > etc/group
"#;

#[test]
fn changing_owners_and_users_and_making_devices_seem_to_succeed() {
    require!(Fixtures);
    let scratch = Scratch::new();
    define(
        &scratch,
        "%post\ntouch /f; chown 1234:1234 /f; mknod /device c 1 3; mkfifo /pipe; su imguser -c 'echo switched'; test -p /pipe",
    );
    build(&scratch, "").prints("switched\n");
}

#[test]
fn apt_installs_a_package_whose_files_belong_to_another_user() {
    require!(Program("apt-get"), Program("dpkg-deb"));
    let scratch = Scratch::new();
    let control = "Package: probe\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: a test\n";
    scratch.write("package/DEBIAN/control", control);
    scratch.write_executable(
        "package/DEBIAN/postinst",
        "#!/bin/sh -e\nchown daemon:daemon /opt/probe\ninstall -d -o daemon /opt/state\n",
    );
    scratch.write("package/opt/probe", "installed\n");
    scratch.write("repository/Packages", control);
    let pack = r#"dpkg-deb -b package repository/probe.deb >/dev/null; cd repository
        printf 'Filename: probe.deb\nSize: %s\nSHA256: %s\n' "$(stat -c %s probe.deb)" "$(sha256sum < probe.deb | cut -c-64)" >> Packages"#;
    scratch.bash(pack).run().succeeds();
    let post = "echo 'deb [trusted=yes] copy:/repository ./' > /etc/apt/sources.list\napt-get update\napt-get install -y probe";
    scratch.write("x.def", format!("{HOST_SYSTEM}%files\nrepository /\n%post\n{post}"));
    build(&scratch, "--sandbox -B /usr:/usr:ro").succeeds();
    scratch.bash("cd x.sif; cat opt/probe; ls opt; ls etc/apt/apt.conf.d").run().prints("installed\nprobe\nstate\n");
}

#[test]
fn pip_installs_a_wheel() {
    require!(Program("python3"));
    let scratch = Scratch::new();
    scratch.write("wheel/probe.py", "print('imported')\n");
    scratch.write("wheel/probe-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: probe\nVersion: 1\n");
    scratch.write("wheel/probe-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n");
    scratch.write("wheel/probe-1.dist-info/RECORD", "");
    scratch.bash("cd wheel; /usr/bin/python3 -m zipfile -c ../probe-1-py3-none-any.whl *").run().succeeds();
    let post = "python3 -m venv /opt/venv\n/opt/venv/bin/pip install --no-index --find-links /wheels probe >&2";
    scratch.write(
        "x.def",
        format!("{HOST_SYSTEM}%files\n*.whl /wheels/\n%post\n{post}\n%environment\n. /opt/venv/bin/activate"),
    );
    build(&scratch, "-B /usr:/usr:ro").succeeds();
    scratch.bash("gpurun -B /usr:/usr:ro x.sif python -m probe").run().prints("imported\n").stderr_is("");
}
