//! Copies a tree into a directory of the host.
//!
//! Everything is created anew, by name, in a directory that was itself just created, so no link of the image's is ever
//! followed. Modes and times of directories come last, because an image may hold directories that nobody can enter.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;
use nix::fcntl::{AtFlags, OFlag, openat};
use nix::sys::stat::{FchmodatFlags, Mode, SFlag, UtimensatFlags, fchmodat, mkdirat, mknodat, utimensat};
use nix::sys::time::TimeSpec;
use nix::unistd::{linkat, symlinkat};
use xattr::FileExt as _;

use super::{Child, children, layer};
use crate::format::tree::{Attributes, Kind, NodeId, Tree};
use crate::sys::file::open_directory;

/// Each level holds a descriptor open.
const MAX_DEPTH: usize = 256;
const CHUNK_SIZE: usize = 1 << 20;
/// Runs of zeros become holes in steps of this.
const HOLE_SIZE: usize = 64 << 10;

/// Fills the empty directory `into`. `progress` hears of each count of bytes read. Everything belongs to the caller, so
/// set-id bits are dropped, and so are devices other than an overlay's deletions.
pub fn extract(tree: &dyn Tree, into: &Path, progress: &mut dyn FnMut(u64)) -> Result<()> {
    extract_and_count(tree, into, progress).map(drop)
}

/// Also returns how many files, links and directories it made, but for those in directories that their owner cannot list.
pub(super) fn extract_and_count(tree: &dyn Tree, into: &Path, progress: &mut dyn FnMut(u64)) -> Result<u64> {
    let root = File::open(into).with_context(|| format!("cannot open {}", into.display()))?;
    let mut extraction = Extraction {
        tree,
        root: &root,
        progress,
        buffer: vec![0; CHUNK_SIZE],
        directories: Vec::new(),
        seen: HashSet::from([tree.root()]),
        linked: HashMap::new(),
    };
    let count = extraction.fill(&root, tree.root(), Path::new("."), 0)?;
    for (path, attributes) in &extraction.directories {
        set_attributes(&root, path.as_os_str(), attributes).with_context(|| failure(path))?;
    }
    Ok(count)
}

struct Extraction<'a> {
    tree: &'a dyn Tree,
    root: &'a File,
    progress: &'a mut dyn FnMut(u64),
    buffer: Vec<u8>,
    /// Children before their parents.
    directories: Vec<(PathBuf, Attributes)>,
    seen: HashSet<NodeId>,
    /// Where each file with several names was first written.
    linked: HashMap<NodeId, PathBuf>,
}

impl Extraction<'_> {
    fn fill(&mut self, directory: &File, id: NodeId, path: &Path, depth: usize) -> Result<u64> {
        ensure!(depth <= MAX_DEPTH, "the image nests directories more than {MAX_DEPTH} deep");
        let mut count = 0;
        for child in children(self.tree, id).with_context(|| failure(path))? {
            let path = path.join(&child.name);
            if let Some(inner) = self.create(directory, &child, &path).with_context(|| failure(&path))? {
                ensure!(self.seen.insert(child.id), "the image is damaged: it holds {} twice", path.display());
                count += self.fill(&inner, child.id, &path, depth + 1)?;
            }
            count += u64::from(matches!(child.kind, Kind::Directory | Kind::File | Kind::Symlink));
        }
        self.copy_xattrs(id, directory).with_context(|| failure(path))?;
        let attributes = self.tree.attributes(id)?;
        let can_be_listed = attributes.permissions & 0o500 == 0o500;
        self.directories.push((path.to_owned(), attributes));
        Ok(if can_be_listed { count } else { 0 })
    }

    /// Returns the new directory, if that is what the child is.
    fn create(&mut self, parent: &File, child: &Child, path: &Path) -> io::Result<Option<File>> {
        let name = child.name.as_os_str();
        if name == "." || name == ".." || name.as_bytes().contains(&b'/') {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "the image is damaged: the name is impossible"));
        }
        if let Some(first) = self.linked.get(&child.id) {
            match linkat(self.root, first, parent, name, AtFlags::empty()) {
                // AFS and BeeGFS have no links between directories, so they get a copy.
                Err(Errno::EXDEV | Errno::EPERM | Errno::EMLINK) => {}
                outcome => return Ok(outcome.map(|()| None)?),
            }
        }
        let attributes = self.tree.attributes(child.id)?;
        match attributes.kind {
            Kind::Directory => {
                mkdirat(parent, name, Mode::S_IRWXU)?;
                return open_directory(parent, name).map(Some);
            }
            Kind::File => self.write_file(parent, child, attributes.size)?,
            Kind::Symlink => symlinkat(&self.tree.read_link(child.id)?, parent, name)?,
            Kind::Fifo => mknodat(parent, name, SFlag::S_IFIFO, Mode::S_IRUSR, 0)?,
            _ if layer::is_whiteout(&attributes) => return delete_below(parent, name).map(|()| None),
            _ => return Ok(None),
        }
        set_attributes(parent, name, &attributes)?;
        if attributes.links > 1 {
            self.linked.insert(child.id, path.to_owned());
        }
        Ok(None)
    }

    fn write_file(&mut self, parent: &File, child: &Child, size: u64) -> io::Result<()> {
        let file = create_file(parent, &child.name)?;
        // An impossible size fails here, and not after hours of reading zeros.
        file.set_len(size)?;
        for offset in (0..size).step_by(CHUNK_SIZE) {
            let length = self.tree.read_at(child.id, offset, &mut self.buffer)?;
            for (piece, position) in self.buffer[..length].chunks(HOLE_SIZE).zip((offset..).step_by(HOLE_SIZE)) {
                if piece != &[0; HOLE_SIZE][..piece.len()] {
                    file.write_all_at(piece, position)?;
                }
            }
            (self.progress)(length as u64);
        }
        self.copy_xattrs(child.id, &file)
    }

    fn copy_xattrs(&self, id: NodeId, file: &File) -> io::Result<()> {
        for (name, value) in self.tree.xattrs(id)? {
            let is_kept = name.as_bytes().starts_with(b"user.") && file.set_xattr(&name, &value).is_ok();
            // A file system without attributes loses them, but a deletion must hold. The server knows this spelling.
            if !is_kept && name == layer::OPAQUE && file.metadata()?.is_dir() {
                create_file(file, OsStr::new(layer::OPAQUE_ENTRY))?;
            }
        }
        Ok(())
    }
}

fn delete_below(parent: &File, name: &OsStr) -> io::Result<()> {
    match mknodat(parent, name, SFlag::S_IFCHR, Mode::empty(), 0) {
        // Before Linux 5.8 that needs privilege. There the server stacks layers, and knows this spelling.
        Err(Errno::EPERM) => create_file(parent, &layer::whiteout_name(name)).map(drop),
        outcome => Ok(outcome?),
    }
}

fn create_file(parent: &File, name: &OsStr) -> io::Result<File> {
    let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
    Ok(openat(parent, name, flags, Mode::S_IRUSR | Mode::S_IWUSR)?.into())
}

fn set_attributes(parent: &File, name: &OsStr, attributes: &Attributes) -> io::Result<()> {
    // An old time of access would draw the cleaners of temporary folders.
    utimensat(
        parent,
        name,
        &TimeSpec::UTIME_OMIT,
        &TimeSpec::new(attributes.modified, 0),
        UtimensatFlags::NoFollowSymlink,
    )?;
    if attributes.kind != Kind::Symlink {
        let mode = Mode::from_bits_truncate(attributes.permissions.into()) - Mode::S_ISUID - Mode::S_ISGID;
        fchmodat(parent, name, mode, FchmodatFlags::FollowSymlink)?;
    }
    Ok(())
}

fn failure(path: &Path) -> String {
    format!("cannot extract /{}", path.strip_prefix(".").unwrap_or(path).display())
}
