//! Mount calls that nix lacks.

use std::path::Path;

use nix::NixPath;
use nix::errno::Errno;

/// Makes a mount and all below it read-only. Linux before 5.12 gives `ENOSYS`.
pub fn set_read_only_recursively(path: &Path) -> nix::Result<()> {
    let attributes = libc::mount_attr { attr_set: libc::MOUNT_ATTR_RDONLY, attr_clr: 0, propagation: 0, userns_fd: 0 };
    let size = size_of_val(&attributes);
    // SAFETY: the path and the attributes outlive the call, and the size is that of the attributes.
    let result = path.with_nix_path(|path| unsafe {
        libc::syscall(libc::SYS_mount_setattr, libc::AT_FDCWD, path.as_ptr(), libc::AT_RECURSIVE, &attributes, size)
    })?;
    Errno::result(result).map(drop)
}
