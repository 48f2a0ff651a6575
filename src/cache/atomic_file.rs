//! A file that gets its name only when it is complete and on the disk.
//!
//! Where the file system allows, it has no name at all until then, so a kill leaves nothing. On NFS and Lustre it has
//! a hidden one, and a later run in the same folder removes what a kill left.

use std::fs::{File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Error, Result};
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, AtFlags};
use tempfile::TempPath;

use super::eviction::{DAY, Rule, evict};
use crate::format::region::Region;
use crate::report::{Message, message};
use crate::sys::file::remove_tree;

/// Starts the names of files and folders that are not complete.
pub const PARTIAL: &str = ".gpurun-partial-";
/// In a partial folder, the image that is being replaced. It may be the only copy.
pub const SET_ASIDE: &str = "old";
const ABANDONED: Rule = Rule {
    longest_unused: DAY,
    covers: |path| path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(PARTIAL.as_bytes())),
    remove: |path, status| {
        if status.uid() != nix::unistd::geteuid().as_raw() || path.join(SET_ASIDE).exists() {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        remove_tree(path)
    },
    ..Rule::KEEP_ALL
};

/// What to do about a file that has the name already.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Existing {
    Replace,
    /// It has the same content. Replacing it would break the jobs on other nodes that have it open.
    Keep,
    Refuse,
}

pub struct AtomicFile {
    pub file: Arc<File>,
    folder: PathBuf,
    name: Option<TempPath>,
}

impl AtomicFile {
    pub fn create(folder: &Path, mode: u32) -> Result<AtomicFile> {
        let unnamed = File::options().read(true).write(true).mode(mode).custom_flags(libc::O_TMPFILE).open(folder);
        match unnamed {
            Ok(file) if own_link(&file).exists() => {
                Ok(AtomicFile { file: Arc::new(file), folder: folder.to_owned(), name: None })
            }
            _ => AtomicFile::create_named(folder, mode),
        }
    }

    fn create_named(folder: &Path, mode: u32) -> Result<AtomicFile> {
        remove_abandoned(folder);
        let named = tempfile::Builder::new()
            .prefix(PARTIAL)
            .make_in(folder, |path| File::options().read(true).write(true).create_new(true).mode(mode).open(path));
        let (file, name) = named.map_err(|error| unwritable(folder, &error))?.into_parts();
        Ok(AtomicFile { file: Arc::new(file), folder: folder.to_owned(), name: Some(name) })
    }

    pub fn failure(&self, error: &io::Error) -> Error {
        unwritable(&self.folder, error)
    }

    /// Call it before reading the file back. A network file system tells of a full disk only when asked, and meanwhile
    /// shows the file cut short.
    pub fn settle(&self) -> Result<()> {
        if self.name.is_some() {
            self.file.sync_data().map_err(|error| self.failure(&error))?;
        }
        Ok(())
    }

    /// A path that opens the file in this process.
    pub fn path(&self) -> PathBuf {
        self.name.as_deref().map_or_else(|| own_link(&self.file), Path::to_owned)
    }

    pub fn region(&self) -> io::Result<Region> {
        Ok(Region { file: self.file.clone(), start: 0, length: self.file.metadata()?.len() })
    }

    /// `path` must be in the folder in which the file was created.
    pub fn publish(self, path: &Path, existing: Existing) -> Result<()> {
        let folder = self.folder.clone();
        match self.give_name(path, existing) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(unwritable(&folder, &error)),
            Err(_) if existing != Existing::Keep => Err(already_exists(path)),
            _ => Ok(()),
        }
    }

    fn give_name(self, path: &Path, existing: Existing) -> io::Result<()> {
        // Network file systems report a full disk only now.
        self.file.sync_all()?;
        let link = |to: &Path| {
            let flags = AtFlags::AT_SYMLINK_FOLLOW;
            nix::unistd::linkat(AT_FDCWD, &own_link(&self.file), AT_FDCWD, to, flags).map_err(io::Error::from)
        };
        let name = match self.name {
            Some(name) => name,
            None if existing != Existing::Replace => return link(path),
            None => tempfile::Builder::new().prefix(PARTIAL).make_in(&self.folder, link)?.into_temp_path(),
        };
        let renamed = if existing == Existing::Replace { name.persist(path) } else { name.persist_noclobber(path) };
        renamed.map_err(|failure| failure.error)
    }
}

/// Writes a small file that only the user can read, in one step.
pub fn write_private(path: &Path, bytes: &[u8]) -> Result<()> {
    let pending = AtomicFile::create(folder_of(path), 0o600)?;
    // A default ACL can widen the mode that a file is created with.
    let _ = pending.file.set_permissions(Permissions::from_mode(0o600));
    io::Write::write_all(&mut &*pending.file, bytes).map_err(|error| pending.failure(&error))?;
    pending.publish(path, Existing::Replace)
}

pub fn require_writable(folder: &Path) -> Result<()> {
    nix::unistd::access(folder, nix::unistd::AccessFlags::W_OK).map_err(|errno| unwritable(folder, &errno.into()))
}

pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

pub fn already_exists(path: &Path) -> Error {
    message!("{} already exists", path.display()).hint("pass --force to replace it").into()
}

pub fn unwritable(folder: &Path, error: &io::Error) -> Error {
    let Some(errno) = error.raw_os_error().map(Errno::from_raw) else {
        return message!("cannot write in {}", folder.display()).because(error).into();
    };
    let remedy = match errno {
        Errno::ENOSPC | Errno::EDQUOT => {
            Some("make room there, or use another disk; GPURUN_CACHEDIR moves the cache, and --tmpdir temporary files")
        }
        Errno::EFBIG => Some("raise the limit that `ulimit -f` shows"),
        Errno::ENOENT => Some("create that folder first"),
        Errno::EACCES | Errno::EROFS => Some("choose a folder that you can write to"),
        _ => None,
    };
    let failure = message!("cannot write in {}: {}", folder.display(), errno.desc().to_lowercase());
    remedy.into_iter().fold(Message { errno: Some(errno as i32), ..failure }, Message::hint).into()
}

/// A path that opens what `file` has open, whatever its name is now.
pub(super) fn own_link(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// Removes what kills left in a folder more than a day ago.
pub fn remove_abandoned(folder: &Path) {
    evict(folder, &ABANDONED, None);
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::time::SystemTime;

    use super::*;

    #[test]
    fn both_kinds_of_pending_file_replace_keep_or_refuse_and_leave_nothing_behind() {
        for create in [AtomicFile::create, AtomicFile::create_named] {
            let folder = tempfile::tempdir().unwrap();
            let path = folder.path().join("file");
            let publish = |text: &str, existing| {
                let pending = create(folder.path(), 0o644).unwrap();
                (&*pending.file).write_all(text.as_bytes()).unwrap();
                let outcome = pending.publish(&path, existing);
                (outcome.is_ok(), std::fs::read_to_string(&path).unwrap())
            };
            assert_eq!(publish("first", Existing::Refuse), (true, "first".into()));
            assert_eq!(publish("second", Existing::Refuse), (false, "first".into()));
            assert_eq!(publish("third", Existing::Keep), (true, "first".into()));
            assert_eq!(publish("fourth", Existing::Replace), (true, "fourth".into()));
            drop(create(folder.path(), 0o644).unwrap());
            assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 1);
        }
    }

    #[test]
    fn partial_files_are_removed_once_they_are_a_day_old() {
        let folder = tempfile::tempdir().unwrap();
        let paths = [format!("{PARTIAL}old"), format!("{PARTIAL}new"), "old".into()].map(|it| folder.path().join(it));
        for (path, days) in paths.iter().zip([2, 0, 2]) {
            File::create(path).unwrap().set_modified(SystemTime::now() - days * DAY).unwrap();
        }
        let folders = ["new", SET_ASIDE].map(|inside| {
            let path = folder.path().join(format!("{PARTIAL}with-{inside}"));
            std::fs::create_dir_all(path.join(inside)).unwrap();
            File::open(&path).unwrap().set_modified(SystemTime::now() - 2 * DAY).unwrap();
            path
        });
        AtomicFile::create_named(folder.path(), 0o644).unwrap();
        assert_eq!(folders.map(|path| path.exists()), [false, true]);
        assert_eq!(paths.map(|path| path.exists()), [false, true, true]);
    }
}
