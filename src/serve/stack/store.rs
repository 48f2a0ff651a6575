//! The folder that holds the writable layer, on whatever file system, and that file system's quirks.
//!
//! Paths start at that folder and hold no link, since the job's tree is walked in memory.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, PipeWriter, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nix::dir::Dir;
use nix::errno::Errno;
use nix::fcntl::{AtFlags, FallocateFlags, OFlag, fallocate, openat, readlinkat, renameat};
use nix::sys::stat::{
    FchmodatFlags, FileStat, Mode, SFlag, UtimensatFlags, fchmod, fchmodat, fstat, fstatat, mkdirat, mknodat, utimensat,
};
use nix::sys::statvfs::{Statvfs, fstatvfs};
use nix::sys::time::TimeSpec;
use nix::sys::uio::pwrite;
use nix::unistd::{UnlinkatFlags, fchownat, fsync, ftruncate, linkat, symlinkat, unlinkat};
use xattr::FileExt as _;

use super::room::{self, Room};
use super::wire::New;
use super::{Medium, Upper};
use crate::format::tree::{Kind, Tree};
use crate::image::layer::{FUSE_OPAQUE, OPAQUE, marks_opaque};
use crate::report::{Message, message};

pub const UPPER: &str = "upper";
pub const WORK: &str = "work";
/// Of the names in `work/` that are ours, and of no use once their job has ended.
pub const TEMPORARY_PREFIX: &str = "gpurun-temporary-";
/// fuse2fs syncs only through a file that is open for writing, and then it syncs everything.
const SYNC_FILE: &str = "work/gpurun-sync";
/// What a new name is taken to cost.
const NAME_SIZE: u64 = 8 << 10;
/// Below the kernel's limit, with room for one more name.
const LONGEST_PATH: usize = 3800;
const ZEROS: &[u8] = &[0; 64 << 10];

enum Backing {
    /// Nothing outlasts the job, so deletions are only remembered. So are attributes: tmpfs has none before Linux 6.6.
    Memory {
        xattrs: HashMap<u64, BTreeMap<OsString, Vec<u8>>>,
        has_explained: bool,
    },
    Folder,
    Ext {
        tree: Arc<dyn Tree>,
        is_dirty: bool,
        is_broken: bool,
    },
}

pub struct Store {
    folder: OwnedFd,
    backing: Backing,
    room: Room,
    takes_whiteouts: Option<bool>,
    temporaries: u64,
    launcher: Option<UnixStream>,
    _lifeline: Option<PipeWriter>,
}

fn errno_of(error: io::Error) -> Errno {
    Errno::try_from(error).unwrap_or(Errno::EIO)
}

impl Store {
    pub fn new(folder: OwnedFd, Upper { medium, launcher, lifeline }: Upper) -> Store {
        let (backing, room) = match medium {
            Medium::Memory => (Backing::Memory { xattrs: HashMap::new(), has_explained: false }, Room::in_memory()),
            Medium::Folder => (Backing::Folder, Room::unbounded()),
            Medium::Ext { image, tree } => {
                (Backing::Ext { tree, is_dirty: false, is_broken: false }, Room::under(image))
            }
        };
        let launcher = Some(launcher);
        Store { folder, backing, room, takes_whiteouts: None, temporaries: 0, launcher, _lifeline: lifeline }
    }

    /// Whether the layer outlasts the job.
    pub fn is_kept(&self) -> bool {
        !matches!(self.backing, Backing::Memory { .. })
    }

    fn is_ext(&self) -> bool {
        matches!(self.backing, Backing::Ext { .. })
    }

    pub fn may_fail_late(&self) -> bool {
        matches!(self.backing, Backing::Folder)
    }

    /// Tells the job's parent that something which the job was told is stored is not.
    pub fn lose(&mut self, errno: Errno) -> Errno {
        // fuse2fs passes on a failure of the image's own disk with the wrong sign, and libfuse then sends this.
        let errno = if self.is_ext() && errno == Errno::ERANGE { Errno::ENOSPC } else { errno };
        self.report(Err(errno.into()));
        errno
    }

    /// Only the first report is sent.
    pub fn report(&mut self, outcome: Result<(), Message>) {
        if let Some((mut launcher, report)) = self.launcher.take().zip(serde_json::to_vec(&outcome).ok()) {
            let _ = launcher.write_all(&report);
        }
    }

    /// After this, fuse2fs's picture of the image is wrong, and more writing would damage what is there.
    fn break_off(&mut self) -> Errno {
        if let Backing::Ext { is_broken, .. } = &mut self.backing {
            *is_broken = true;
        }
        self.lose(Errno::ENOSPC)
    }

    /// Runs a call that changes the layer, and needs about `bytes` more.
    fn change<T>(&mut self, bytes: u64, call: impl FnOnce(&Store) -> nix::Result<T>) -> nix::Result<T> {
        match &mut self.backing {
            Backing::Ext { is_broken: true, .. } => return Err(Errno::ENOSPC),
            Backing::Ext { is_dirty, .. } => *is_dirty = true,
            _ => {}
        }
        self.room.take(bytes, self.folder.as_fd())?;
        match call(self) {
            Err(Errno::ERANGE) if self.is_ext() => Err(self.break_off()),
            outcome => outcome,
        }
    }

    /// The first time that a layer in memory is full.
    pub fn explain_lack_of_room(&mut self) -> Option<Message> {
        let Backing::Memory { has_explained: has_explained @ false, .. } = &mut self.backing else { return None };
        *has_explained = true;
        let mebibytes = room::used(self.folder.as_fd()) >> 20;
        let text = message!("--writable-tmpfs holds {mebibytes} MiB, and the job has no memory for more");
        Some(text.hint("write large files to a folder that is bound, or use --overlay, or ask for more memory"))
    }

    pub fn statistics(&self) -> nix::Result<Statvfs> {
        fstatvfs(&self.folder)
    }

    pub fn temporary_name(&mut self) -> OsString {
        self.temporaries += 1;
        format!("{TEMPORARY_PREFIX}{}", self.temporaries).into()
    }

    /// Gives `call` a directory and a path from there that the kernel does not find too long.
    fn reach<T>(&self, path: &Path, call: impl FnOnce(BorrowedFd, &Path) -> nix::Result<T>) -> nix::Result<T> {
        if path.as_os_str().len() <= LONGEST_PATH {
            return call(self.folder.as_fd(), path);
        }
        let (mut start, mut rest) = (None::<OwnedFd>, PathBuf::new());
        for name in path {
            if rest.as_os_str().len() > LONGEST_PATH {
                let flags = OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC;
                start = Some(openat(start.as_ref().unwrap_or(&self.folder), &rest, flags, Mode::empty())?);
                rest.clear();
            }
            rest.push(name);
        }
        call(start.as_ref().unwrap_or(&self.folder).as_fd(), &rest)
    }

    /// The kernel has judged the job's rights. The server needs more, as to copy a file into a read-only directory, and
    /// NFS ignores its capabilities. So after a refusal, all on the way to `paths` is opened up for a second attempt.
    fn insist<T>(&self, paths: &[&Path], attempt: impl Fn() -> nix::Result<T>) -> nix::Result<T> {
        match attempt() {
            Err(Errno::EACCES) => {}
            outcome => return outcome,
        }
        let mut opened = Vec::new();
        for path in paths {
            let steps: Vec<&Path> = path.ancestors().filter(|step| !step.as_os_str().is_empty()).collect();
            opened.extend(steps.into_iter().rev().filter_map(|step| self.reach(step, open_up).ok()?));
        }
        let outcome = attempt();
        for (file, mode) in opened {
            let _ = fchmod(file, mode);
        }
        outcome
    }

    /// For a call that needs rights only to the directories above `path`.
    fn at<T>(&self, path: &Path, call: impl Fn(BorrowedFd, &Path) -> nix::Result<T>) -> nix::Result<T> {
        self.insist(path.parent().as_slice(), || self.reach(path, &call))
    }

    fn open_with(&self, path: &Path, flags: OFlag) -> nix::Result<File> {
        let flags = flags | OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK | OFlag::O_CLOEXEC;
        self.reach(path, |start, path| openat(start, path, flags, Mode::empty())).map(File::from)
    }

    /// fuse2fs has a cache for each name of a file, and they would go out of step.
    fn caching(&self) -> OFlag {
        if self.is_ext() { OFlag::O_DIRECT } else { OFlag::empty() }
    }

    pub fn status(&self, path: &Path) -> nix::Result<FileStat> {
        self.at(path, |start, path| fstatat(start, path, AtFlags::AT_SYMLINK_NOFOLLOW))
    }

    pub fn read_link(&self, path: &Path) -> nix::Result<OsString> {
        self.at(path, |start, path| readlinkat(start, path))
    }

    pub fn list(&self, path: &Path) -> nix::Result<Vec<OsString>> {
        self.insist(&[path], || {
            let mut names = Vec::new();
            for entry in Dir::from_fd(self.open_with(path, OFlag::O_DIRECTORY)?.into())? {
                names.push(OsStr::from_bytes(entry?.file_name().to_bytes()).to_owned());
            }
            names.retain(|name| name != "." && name != "..");
            Ok(names)
        })
    }

    pub fn open(&self, path: &Path, writes: bool) -> nix::Result<File> {
        let access = if writes { OFlag::O_RDWR } else { OFlag::O_RDONLY };
        self.insist(&[path], || self.open_with(path, access | self.caching()))
    }

    /// Also returns the file, if it is to be opened.
    pub fn make(&mut self, path: &Path, new: New) -> nix::Result<(FileStat, Option<File>)> {
        self.change(NAME_SIZE, |store| store.create(path, new))
    }

    /// For deletions, which must work when there is little room.
    pub fn make_mark(&mut self, path: &Path, new: New) -> nix::Result<()> {
        self.change(0, |store| store.create(path, new)).map(drop)
    }

    fn create(&self, path: &Path, new: New) -> nix::Result<(FileStat, Option<File>)> {
        let mode = Mode::from_bits_truncate;
        let (file, wanted) = self.at(path, |start, path| match new {
            New::File { permissions, is_opened } => {
                let flags = OFlag::O_RDWR | OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_CLOEXEC | self.caching();
                let file = File::from(openat(start, path, flags, mode(permissions))?);
                Ok((is_opened.then_some(file), Some(permissions)))
            }
            New::Directory { permissions } => {
                mkdirat(start, path, mode(permissions)).map(|()| (None, Some(permissions)))
            }
            New::Symlink { to } => symlinkat(to, start, path).map(|()| (None, None)),
            New::Special { kind: kind @ (Kind::Fifo | Kind::Socket), permissions } => {
                let kind = if kind == Kind::Fifo { SFlag::S_IFIFO } else { SFlag::S_IFSOCK };
                mknodat(start, path, kind, mode(permissions), 0).map(|()| (None, Some(permissions)))
            }
            New::Special { .. } => Err(Errno::EPERM),
        })?;
        let status = || file.as_ref().map_or_else(|| self.status(path), fstat);
        let found = status()?;
        // The job's umask has been applied already, and ours, fuse2fs's or a default access list must not count.
        let inherited = if matches!(new, New::Directory { .. }) { found.st_mode & libc::S_ISGID } else { 0 };
        match wanted.map(|wanted| wanted | inherited) {
            Some(wanted) if wanted != found.st_mode & 0o7777 && self.chmod(path, wanted).is_ok() => {
                Ok((status()?, file))
            }
            _ => Ok((found, file)),
        }
    }

    /// Whether a device 0:0 can be made. That needs Linux 5.8, and a file system that allows it.
    pub fn takes_whiteouts(&mut self) -> bool {
        if self.takes_whiteouts.is_none() && self.is_kept() {
            let probe = Path::new(WORK).join(self.temporary_name());
            let outcome = self.make_whiteout(&probe).and_then(|()| self.status(&probe));
            let _ = self.remove(&probe, false);
            self.takes_whiteouts = match outcome {
                Ok(found) => Some(found.st_mode & libc::S_IFMT == libc::S_IFCHR && found.st_rdev == 0),
                Err(Errno::ENOSPC | Errno::EDQUOT) => None,
                Err(_) => Some(false),
            };
        }
        self.takes_whiteouts.unwrap_or(false)
    }

    pub fn make_whiteout(&mut self, path: &Path) -> nix::Result<()> {
        self.change(0, |store| store.at(path, |start, path| mknodat(start, path, SFlag::S_IFCHR, Mode::empty(), 0)))
    }

    pub fn remove(&mut self, path: &Path, is_directory: bool) -> nix::Result<()> {
        let flags = if is_directory { UnlinkatFlags::RemoveDir } else { UnlinkatFlags::NoRemoveDir };
        self.change(0, |store| store.at(path, |start, path| unlinkat(start, path, flags)))
    }

    pub fn link(&mut self, from: &Path, to: &Path) -> nix::Result<()> {
        self.change(NAME_SIZE, |store| {
            let link =
                |old: BorrowedFd, from: &Path| store.reach(to, |new, to| linkat(old, from, new, to, AtFlags::empty()));
            store.insist(&[from.parent().unwrap_or(from), to.parent().unwrap_or(to)], || store.reach(from, link))
        })
    }

    pub fn rename(&mut self, from: &Path, to: &Path) -> nix::Result<()> {
        self.change(0, |store| {
            let rename = |old: BorrowedFd, from: &Path| store.reach(to, |new, to| renameat(old, from, new, to));
            store.insist(&[from, to.parent().unwrap_or(to)], || store.reach(from, rename))
        })
    }

    /// For anything but a directory. fuse2fs would sync the whole image after a rename.
    pub fn move_to_free_name(&mut self, from: &Path, to: &Path) -> nix::Result<()> {
        if !self.is_ext() {
            return self.rename(from, to);
        }
        self.link(from, to).map(|()| _ = self.remove(from, false))
    }

    fn chmod(&self, path: &Path, permissions: u32) -> nix::Result<()> {
        let mode = Mode::from_bits_truncate(permissions);
        self.at(path, |start, path| fchmodat(start, path, mode, FchmodatFlags::FollowSymlink))
    }

    pub fn set_permissions(&mut self, path: &Path, permissions: u32) -> nix::Result<()> {
        self.change(0, |store| store.chmod(path, permissions))
    }

    pub fn set_times(&mut self, path: &Path, accessed: TimeSpec, modified: TimeSpec) -> nix::Result<()> {
        let flags = UtimensatFlags::NoFollowSymlink;
        self.change(0, |store| store.at(path, |start, path| utimensat(start, path, &accessed, &modified, flags)))
    }

    /// Moves a node's time of change.
    pub fn mark_changed(&mut self, path: &Path) {
        let chown = |start: BorrowedFd, path: &Path| fchownat(start, path, None, None, AtFlags::AT_SYMLINK_NOFOLLOW);
        let _ = self.change(0, |store| store.at(path, chown));
    }

    /// For a directory in which a name of the image was deleted, which in memory leaves no trace.
    pub fn touch_if_unchanged(&mut self, directory: &Path) {
        if !self.is_kept() {
            let _ = self.set_times(directory, TimeSpec::UTIME_OMIT, TimeSpec::UTIME_NOW);
        }
    }

    /// A short write is followed by the error, when the job goes on.
    pub fn write(&mut self, file: &File, offset: u64, bytes: &[u8]) -> nix::Result<usize> {
        let length = self.change(bytes.len() as u64, |_| pwrite(file, bytes, offset as i64))?;
        // When its own write fails, fuse2fs answers with the error's number as the count.
        let is_errno = [libc::ENOSPC, libc::EDQUOT, libc::EFBIG, libc::EIO].contains(&(length as i32 % 1024));
        if self.is_ext() && length < bytes.len() && is_errno {
            return Err(self.break_off());
        }
        Ok(length)
    }

    pub fn write_all(&mut self, file: &File, mut offset: u64, mut bytes: &[u8]) -> nix::Result<()> {
        while !bytes.is_empty() {
            match self.write(file, offset, bytes)? {
                0 => return Err(Errno::ENOSPC),
                length => (offset, bytes) = (offset + length as u64, &bytes[length..]),
            }
        }
        Ok(())
    }

    pub fn truncate(&mut self, file: &File, size: u64) -> nix::Result<()> {
        self.change(0, |_| ftruncate(file, size as i64))?;
        // fuse2fs reports no failure here.
        if self.is_ext() && fstat(file)?.st_size as u64 != size { Err(Errno::EFBIG) } else { Ok(()) }
    }

    pub fn allocate(&mut self, file: &File, offset: u64, length: u64, mode: i32) -> nix::Result<()> {
        let flags = FallocateFlags::from_bits_retain(mode);
        let is_punch = flags.contains(FallocateFlags::FALLOC_FL_PUNCH_HOLE);
        if !self.is_ext() {
            let bytes = if is_punch { 0 } else { length };
            return self.change(bytes, |_| fallocate(file, flags, offset as i64, length as i64));
        }
        // fuse2fs punches the wrong blocks, and ext3 cannot mark blocks as unwritten.
        let (size, end) = (fstat(file)?.st_size as u64, offset.saturating_add(length));
        let zeros = match mode {
            0 => offset.max(size)..end,
            _ if is_punch => offset..end.min(size),
            _ => return Err(Errno::EOPNOTSUPP),
        };
        let outcome = zeros.clone().step_by(ZEROS.len()).try_for_each(|start| {
            self.write_all(file, start, &ZEROS[..(zeros.end - start).min(ZEROS.len() as u64) as usize])
        });
        outcome.inspect_err(|_| _ = self.truncate(file, size))
    }

    /// After a crash, an empty copy must not stand in for the image's file. NFS also tells of a full disk only now.
    pub fn sync_copy(&self, file: &File) -> nix::Result<()> {
        if self.may_fail_late() { fsync(file) } else { Ok(()) }
    }

    pub fn file_that_syncs_all(&self) -> Option<File> {
        let (flags, mode) = (OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC, Mode::S_IWUSR);
        self.is_ext().then(|| openat(&self.folder, SYNC_FILE, flags, mode).ok())?.map(File::from)
    }

    /// Has fuse2fs pass on what it holds, which it does when such a file is closed. It may be killed at any time.
    pub fn rest(&mut self) {
        if let Backing::Ext { is_dirty: is_dirty @ true, is_broken: false, .. } = &mut self.backing {
            *is_dirty = false;
            drop(self.file_that_syncs_all());
        }
    }

    fn with_xattrs<T>(&self, path: &Path, call: impl Fn(&File) -> io::Result<T>) -> nix::Result<T> {
        self.insist(&[path], || call(&self.open_with(path, OFlag::O_RDONLY)?).map_err(errno_of))
    }

    pub fn xattrs(&self, number: u64, path: &Path) -> nix::Result<Vec<(OsString, Vec<u8>)>> {
        match &self.backing {
            Backing::Memory { xattrs, .. } => Ok(xattrs.get(&number).cloned().into_iter().flatten().collect()),
            _ => self.stored_xattrs(path),
        }
    }

    fn stored_xattrs(&self, path: &Path) -> nix::Result<Vec<(OsString, Vec<u8>)>> {
        let outcome = self.with_xattrs(path, |file| {
            let names = file.list_xattr()?.filter(|name| name.as_bytes().starts_with(b"user."));
            names.filter_map(|name| Some(file.get_xattr(&name).transpose()?.map(|value| (name, value)))).collect()
        });
        if outcome == Err(Errno::EOPNOTSUPP) { Ok(Vec::new()) } else { outcome }
    }

    pub fn set_xattr(&mut self, number: u64, path: &Path, name: &OsStr, value: Option<&[u8]>) -> nix::Result<()> {
        let Backing::Memory { xattrs, .. } = &mut self.backing else {
            let set = |file: &File| value.map_or_else(|| file.remove_xattr(name), |value| file.set_xattr(name, value));
            return self.change(NAME_SIZE, |store| store.with_xattrs(path, set));
        };
        match value {
            Some(value) => xattrs.entry(number).or_default().insert(name.to_owned(), value.to_vec()),
            None => xattrs.entry(number).or_default().remove(name),
        };
        self.mark_changed(path);
        Ok(())
    }

    /// For a directory that the job has not written to.
    pub fn is_marked_opaque(&self, path: &Path) -> nix::Result<bool> {
        let xattrs = match &self.backing {
            // A setuid Apptainer writes an attribute of the `trusted` class.
            Backing::Ext { tree, .. } => tree.xattrs(self.status(path)?.st_ino).map_err(errno_of)?,
            _ => self.stored_xattrs(path)?,
        };
        Ok(xattrs.iter().any(marks_opaque))
    }

    /// Says whether the marks are enough. A folder may be copied without its attributes, or mounted without them.
    pub fn mark_opaque(&mut self, path: &Path) -> bool {
        let mark = |file: &File| [OPAQUE, FUSE_OPAQUE].iter().try_for_each(|name| file.set_xattr(name, b"y"));
        self.change(0, |store| store.with_xattrs(path, mark)).is_ok() && self.is_ext()
    }
}

/// Gives the owner every right to a directory or file. Returns it with the mode to put back, if that was needed.
fn open_up(start: BorrowedFd, path: &Path) -> nix::Result<Option<(OwnedFd, Mode)>> {
    let mode = fstatat(start, path, AtFlags::AT_SYMLINK_NOFOLLOW)?.st_mode;
    let needed = match Kind::of_mode(mode) {
        Some(Kind::Directory) => Mode::S_IRWXU,
        Some(Kind::File) => Mode::S_IRUSR | Mode::S_IWUSR,
        _ => return Ok(None),
    };
    let mode = Mode::from_bits_truncate(mode);
    if mode.contains(needed) {
        return Ok(None);
    }
    let chmod = |mode| fchmodat(start, path, mode, FchmodatFlags::FollowSymlink);
    chmod(mode | needed)?;
    // By descriptor, since it may be renamed.
    let opened = openat(start, path, OFlag::O_RDONLY | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC, Mode::empty());
    opened.map(|file| Some((file, mode))).inspect_err(|_| _ = chmod(mode))
}
