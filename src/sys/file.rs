//! Opens and removes paths that may name anything.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use nix::dir::{Dir, Type};
use nix::fcntl::{AT_FDCWD, AtFlags, OFlag, openat};
use nix::sys::stat::{FchmodatFlags, Mode, fchmodat, fstatat};
use nix::unistd::{UnlinkatFlags, unlinkat};

/// Opens a regular file for reading, and gives its size. Anything else is `InvalidInput`.
pub fn open_regular(path: &Path) -> io::Result<(File, u64)> {
    let size = |status: std::fs::Metadata| match status.is_file() {
        true => Ok(status.len()),
        false => Err(io::Error::new(io::ErrorKind::InvalidInput, "it is not a regular file")),
    };
    // Opening a device can have effects, so look first. A FIFO that takes the name meanwhile must not block.
    size(path.metadata()?)?;
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    size(file.metadata()?).map(|size| (file, size))
}

/// A link is not followed.
pub fn open_directory(parent: impl AsFd, name: &OsStr) -> io::Result<File> {
    Ok(openat(parent, name, OFlag::O_DIRECTORY | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC, Mode::empty())?.into())
}

/// Removes a file, or a directory of the caller's and all in it, whatever their modes. It follows no link. A
/// missing one is no error.
pub fn remove_tree(path: &Path) -> io::Result<()> {
    match remove(AT_FDCWD, path.as_os_str()) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}

fn remove(parent: BorrowedFd, name: &OsStr) -> io::Result<()> {
    let mode = fstatat(parent, name, AtFlags::AT_SYMLINK_NOFOLLOW)?.st_mode;
    if mode & libc::S_IFMT != libc::S_IFDIR {
        return Ok(unlinkat(parent, name, UnlinkatFlags::NoRemoveDir)?);
    } else if mode & libc::S_IRWXU != libc::S_IRWXU {
        fchmodat(parent, name, Mode::S_IRWXU, FchmodatFlags::FollowSymlink)?;
    }
    let mut directory = Dir::from_fd(open_directory(parent, name)?.into())?;
    let mut entries: Vec<(OsString, Option<Type>)> = Vec::new();
    for entry in directory.iter() {
        let entry = entry?;
        entries.push((OsStr::from_bytes(entry.file_name().to_bytes()).into(), entry.file_type()));
    }
    for (name, kind) in entries.iter().filter(|(name, _)| name != "." && name != "..") {
        match kind {
            None | Some(Type::Directory) => remove(directory.as_fd(), name)?,
            Some(_) => unlinkat(&directory, name.as_os_str(), UnlinkatFlags::NoRemoveDir)?,
        }
    }
    Ok(unlinkat(parent, name, UnlinkatFlags::RemoveDir)?)
}
