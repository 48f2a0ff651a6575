//! Finds and makes mount points in the container's growing root.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anyhow::{Context, Result};

use super::staging::{self, OWN, ROOT};
use crate::format::links::{self, Step};

/// A path of the container, as a path of the staging area that holds no link.
pub struct Target {
    /// The deepest part that exists.
    pub existing: PathBuf,
    missing: Vec<OsString>,
}

/// Finds one target after another. Most share a parent with the one before, which is then not walked again.
#[derive(Default)]
pub struct Finder {
    /// The directories above the last target, which a mount on that target leaves as they are.
    known: PathBuf,
}

impl Finder {
    /// Follows links by hand: the kernel would let the image's absolute links lead out of it.
    pub fn find(&mut self, path: &Path, follows_last_link: bool) -> io::Result<Target> {
        // A place is its path if it exists, and else its name.
        let trail = links::follow::<Result<PathBuf, OsString>>(path, |parent, name, is_last| {
            let next = match parent {
                None => Path::new(ROOT).join(name),
                Some(Ok(directory)) => directory.join(name),
                Some(Err(_)) => return Ok(Step::To(Err(name.into()))),
            };
            if self.known.starts_with(&next) {
                return Ok(Step::To(Ok(next)));
            }
            match fs::symlink_metadata(&next) {
                Ok(it) if it.is_symlink() && (follows_last_link || !is_last) => fs::read_link(next).map(Step::Link),
                Err(error) if error.kind() == ErrorKind::NotFound => Ok(Step::To(Err(name.into()))),
                status => status.map(|_| Step::To(Ok(next))),
            }
        })?;
        let mut target = Target { existing: ROOT.into(), missing: Vec::new() };
        for place in trail {
            match place {
                Ok(existing) => target.existing = existing,
                Err(name) => target.missing.push(name),
            }
        }
        self.known.clone_from(&target.existing);
        if target.exists() {
            self.known.pop();
        }
        Ok(target)
    }
}

impl Target {
    pub fn exists(&self) -> bool {
        self.missing.is_empty()
    }

    pub fn path(&self) -> PathBuf {
        self.missing.iter().fold(self.existing.clone(), |path, name| path.join(name))
    }

    /// Creates the missing directories, and has `make` create the last component. A parent that cannot be written is
    /// first covered with a copy in memory, so the image stays untouched.
    pub fn create(&self, make: impl Fn(&Path) -> io::Result<()>) -> Result<PathBuf> {
        let path = self.path();
        let attempt = || {
            let parent = path.parent().filter(|_| self.missing.len() > 1);
            parent.map_or(Ok(()), fs::create_dir_all).and_then(|()| make(&path))
        };
        match attempt() {
            // Another rank made it in a directory that both have bound.
            Err(error) if error.kind() == ErrorKind::AlreadyExists && !path.is_symlink() => {}
            Err(error)
                if matches!(error.raw_os_error(), Some(libc::EROFS | libc::EACCES | libc::EPERM | libc::ENOSYS)) =>
            {
                let mode = fs::metadata(&self.existing)?.mode() & 0o7777 | 0o700;
                let copy = new_own_path();
                fs::create_dir(&copy)?;
                fs::set_permissions(&copy, std::os::unix::fs::PermissionsExt::from_mode(mode))?;
                cover(&self.existing, &copy)?;
                attempt()?;
            }
            other => other?,
        }
        Ok(path)
    }
}

/// A name in this launch's own tmpfs that nothing has yet.
pub fn new_own_path() -> PathBuf {
    static TAKEN: AtomicUsize = AtomicUsize::new(0);
    Path::new(OWN).join(TAKEN.fetch_add(1, Relaxed).to_string())
}

pub fn make_file(path: &Path) -> io::Result<()> {
    File::create_new(path).map(drop)
}

/// Binds each entry of `directory` into the empty `copy`, then puts the copy in its place.
pub fn cover(directory: &Path, copy: &Path) -> Result<()> {
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        let (original, twin) = (entry.path(), copy.join(entry.file_name()));
        // A listing gives the kind of what lies beneath a mount, such as the link under `/etc/localtime`.
        let kind = fs::symlink_metadata(&original)?.file_type();
        if kind.is_symlink() {
            symlink(fs::read_link(&original)?, &twin)?;
            continue;
        }
        if kind.is_dir() { fs::create_dir(&twin) } else { make_file(&twin) }?;
        staging::bind(&original, &twin)
            .with_context(|| format!("cannot keep {} in view", entry.file_name().display()))?;
    }
    Ok(staging::bind(copy, directory)?)
}
