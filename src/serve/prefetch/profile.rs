//! The steps that jobs have needed from one image, in the order in which each was first needed.
//!
//! The file is only ever appended to, so a kill or a second writer can spoil a record at most, and a wrong record costs
//! only time. In version 1 a record is `ACTION PATH`, ended by NUL; an empty path repeats the one before.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Component, Path, PathBuf};

use super::step::{Action, Place, Step};
use crate::cache::eviction;
use crate::request::settings::folders;

const VERSION: u32 = 1;
pub const MOST_STEPS: usize = 50_000;
const LARGEST_FILE: u64 = 8 << 20;
const LARGEST_FOLDER: u64 = 64 << 20;

pub struct ProfileFile {
    path: PathBuf,
    /// If the file has another length, another job is recording much the same steps.
    length: u64,
}

impl ProfileFile {
    /// Returns the steps so far too. A profile that is missing or cannot be read has none.
    pub fn open(identity: &str) -> Option<(ProfileFile, Vec<Step>)> {
        let path = folders::learnt("profiles")?.join(format!("{identity}.v{VERSION}"));
        let mut bytes = Vec::new();
        let _ =
            open(File::options().read(true), &path).and_then(|file| file.take(LARGEST_FILE).read_to_end(&mut bytes));
        Some((ProfileFile { path, length: bytes.len() as u64 }, decode(&bytes)))
    }

    pub fn append(&mut self, steps: &[Step]) -> io::Result<()> {
        let bytes = encode(steps);
        if let Some(folder) = self.path.parent().filter(|_| self.length == 0) {
            folders::make_private(folder).map_err(io::Error::other)?;
            eviction::trim(folder, &self.path, LARGEST_FOLDER - LARGEST_FILE)?;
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
        file.write_all(&bytes)
    }
}

fn open(options: &mut fs::OpenOptions, path: &Path) -> io::Result<File> {
    options.mode(0o600).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path)
}

fn encode(steps: &[Step]) -> Vec<u8> {
    // This ends a record that a kill left unfinished.
    let mut bytes = vec![0];
    let mut previous = None;
    for Step { place, action } in steps {
        match action {
            Action::Lookup => bytes.extend(b"stat "),
            Action::List => bytes.extend(b"list "),
            Action::ReadLink => bytes.extend(b"link "),
            Action::Read { part } => bytes.extend(format!("{part} ").bytes()),
            Action::ReadSmallFiles | Action::Walk => continue,
        }
        if previous.replace(place) != Some(place) {
            bytes.push(b'/');
            bytes.extend(place.path.as_os_str().as_bytes());
        }
        bytes.push(0);
    }
    bytes
}

fn decode(bytes: &[u8]) -> Vec<Step> {
    let mut place = None;
    let decode_record = |record: &[u8]| {
        let (action, path) = record.split_at(memchr::memchr(b' ', record)?);
        if let Some(path) = path.strip_prefix(b" /").map(|path| Path::new(OsStr::from_bytes(path))) {
            place = path.components().all(|part| matches!(part, Component::Normal(_))).then(|| Place::new(path));
        }
        Some(place.as_ref()?.step(match action {
            b"stat" => Action::Lookup,
            b"list" => Action::List,
            b"link" => Action::ReadLink,
            number => Action::Read { part: str::from_utf8(number).ok()?.parse().ok()? },
        }))
    };
    bytes.split(|&byte| byte == 0).filter_map(decode_record).take(MOST_STEPS).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn step(path: &[u8], action: Action) -> Step {
        Place::new(OsStr::from_bytes(path).as_ref()).step(action)
    }

    #[test]
    fn steps_read_back_whatever_their_names_hold() {
        let steps = [
            step(b"", Action::List),
            step(b"a b/line\nbreak \xff", Action::Lookup),
            step(b"a b/line\nbreak \xff", Action::Read { part: 7 }),
            step(b"lib", Action::ReadLink),
        ];
        assert_eq!(decode(&encode(&steps)), steps);
    }

    #[test]
    fn records_that_are_damaged_or_lead_out_of_the_image_are_skipped() {
        let mut bytes = b"stat /../secret\x001 \0stat //etc\0what /x\0\xff\xfe\0sta".to_vec();
        bytes.extend(encode(&[step(b"usr", Action::Lookup)]));
        assert_eq!(decode(&bytes), [step(b"usr", Action::Lookup)]);
    }
}
