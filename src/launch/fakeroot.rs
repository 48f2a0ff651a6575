//! Makes `--fakeroot` good enough for package managers, `tar` and `su`, though only one user id is mapped.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use caps::Capability::{CAP_CHOWN, CAP_MKNOD, CAP_SETGID, CAP_SETUID};
use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};

use crate::report::{self, message};
use crate::request::capabilities::Mask;
use crate::sys;

/// apt checks that it really became its download user, and stops if it did not.
const APT_SETTINGS: &str = "APT::Sandbox::User \"root\";\n";
/// Above those that scripts redirect, and below the 255 that bash takes.
const APT_DESCRIPTOR: i32 = 200;

/// For this process and all that it starts. A call for which the user has dropped the capability must fail.
pub fn imitate(kept: Mask) {
    if [CAP_CHOWN, CAP_SETUID, CAP_SETGID, CAP_MKNOD].iter().any(|needed| kept & needed.bitmask() == 0) {
        return;
    }
    if let Err(error) = sys::root::pretend() {
        report::warning(message!("changing owners and users will fail, since seccomp is refused").because(error));
    }
}

/// Call it in the container, in the process that becomes the command.
pub fn variables() -> Option<(OsString, OsString)> {
    if !Path::new("/etc/apt").is_dir() {
        return None;
    }
    let path = file_in_memory(APT_SETTINGS)
        .map_err(|error| report::warning(message!("apt will fail to download as its own user").because(error)));
    Some(("APT_CONFIG".into(), path.ok()?.into()))
}

/// A file in the image would stay behind in a sandbox or an overlay, and so would a mount point. This one is held by
/// the command, and named through the command's process, so that children which close their descriptors find it too.
fn file_in_memory(text: &str) -> io::Result<String> {
    let mut file = File::from(memfd_create("gpurun-apt.conf", MFdFlags::MFD_CLOEXEC)?);
    file.write_all(text.as_bytes())?;
    // `/proc` may be that of another pid namespace.
    let process = fs::read_link("/proc/self")?;
    let descriptor = fcntl(&file, FcntlArg::F_DUPFD(APT_DESCRIPTOR))?;
    Ok(format!("/proc/{}/fd/{descriptor}", process.display()))
}
