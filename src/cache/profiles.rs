//! For each image, a file of what jobs have needed from it. The server gives the records their meaning.
//!
//! The file is only ever appended to, so a kill or a second writer can spoil a record at most.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use super::eviction::{Rule, evict};
use super::folders;

const VERSION: u32 = 1;
const LARGEST_FILE: u64 = 8 << 20;
const OTHERS: Rule = Rule::per_image((64 << 20) - LARGEST_FILE);

pub struct ProfileFile {
    path: PathBuf,
    /// If the file has another length, another job is recording much the same steps.
    length: u64,
}

impl ProfileFile {
    /// Returns the records so far too. A profile that is missing or cannot be read has none.
    pub fn open(identity: &str) -> Option<(ProfileFile, Vec<u8>)> {
        let path = folders::learnt()?.join("profiles").join(format!("{identity}.v{VERSION}"));
        let mut bytes = Vec::new();
        let _ =
            open(File::options().read(true), &path).and_then(|file| file.take(LARGEST_FILE).read_to_end(&mut bytes));
        Some((ProfileFile { path, length: bytes.len() as u64 }, bytes))
    }

    pub fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        if let Some(folder) = self.path.parent().filter(|_| self.length == 0) {
            folders::make_private(folder).map_err(io::Error::other)?;
            evict(folder, &OTHERS, Some(&self.path));
        }
        if self.length >= LARGEST_FILE {
            // No writer makes it that long, so it is damaged.
            return fs::remove_file(&self.path).and(Err(io::ErrorKind::FileTooLarge.into()));
        }
        let mut file = open(File::options().append(true).create(self.length == 0), &self.path)?;
        if file.metadata()?.len() != self.length || self.length + bytes.len() as u64 >= LARGEST_FILE {
            return Err(io::ErrorKind::ResourceBusy.into());
        }
        self.length += bytes.len() as u64;
        file.write_all(bytes)
    }
}

fn open(options: &mut fs::OpenOptions, path: &Path) -> io::Result<File> {
    options.mode(0o600).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path)
}
