//! Brings what every launch needs into a new mount's cache, while the launcher shares a CPU with the server.
//!
//! The job must start with all of its CPUs, and would then fetch its loader and C library one page fault at a time.
//! Nothing here can fail a launch: what is missed is read when the job asks for it.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};

use crate::environment::{Program, SCRIPT_FOLDER};
use crate::format::elf::{Contents, Elf};
use crate::format::ld_cache::{self, Cache};

/// The most that the kernel reads for one piece of advice.
const PART_SIZE: u64 = 128 << 10;
/// A job uses nearly all of a file up to this size, and of a loader or a C library up to the next.
const SMALL_FILE: u64 = 256 << 10;
const SYSTEM_LIBRARY: u64 = 3 << 20;
const MOST_SCRIPTS: usize = 64;
/// The kernel reads no more of a `#!` line.
const LONGEST_FIRST_LINE: u64 = 256;

const GLIBC: &str = "libc.so.6";
const PRELOAD_LIST: &str = "/etc/ld.so.preload";
/// What glibc's loader tries in a folder of `LD_LIBRARY_PATH`.
const PROBES: [&str; 4] = ["glibc-hwcaps", "tls", std::env::consts::ARCH, GLIBC];

/// The image's environment scripts.
pub fn scripts() {
    for entry in fs::read_dir(SCRIPT_FOLDER).into_iter().flatten().flatten().take(MOST_SCRIPTS) {
        fetch(&entry.path(), SMALL_FILE);
    }
}

/// What the kernel and the loader read before the program's own libraries.
pub fn program(program: &Program) -> Option<()> {
    let mut file = fetch(program.path(), SMALL_FILE)?;
    if let Some(interpreter) = script_interpreter(&file) {
        file = fetch(&interpreter, SMALL_FILE)?;
    }
    let loader = Elf::open(Contents::of_file(&file).ok()?).ok()??.interpreter().ok()??;
    fetch(loader.as_ref(), SYSTEM_LIBRARY)?;
    // musl's loader is its C library.
    if memchr::memmem::find(loader.as_bytes(), b"ld-musl").is_some() {
        return Some(());
    }
    let (_, search_path) = program.variables.iter().find(|(name, _)| name == "LD_LIBRARY_PATH").cloned().unzip();
    // The other folders may be on a network file system.
    let folder = std::env::split_paths(&search_path.unwrap_or_default()).find(|it| it.starts_with("/.singularity.d"));
    for name in folder.iter().flat_map(|folder| PROBES.map(|name| folder.join(name))).chain([PRELOAD_LIST.into()]) {
        let _ = name.symlink_metadata();
    }
    let cache = fetch(ld_cache::PATH.as_ref(), SMALL_FILE)?;
    let cache = Contents::of_file(&cache).ok()?.read_some(0, SMALL_FILE).ok()?;
    fetch(Cache::parse(&cache).ok()?.find(GLIBC.as_ref()).next()?, SYSTEM_LIBRARY).map(drop)
}

fn script_interpreter(file: &File) -> Option<PathBuf> {
    let start = Contents::of_file(file).ok()?.read_some(0, LONGEST_FIRST_LINE).ok()?;
    let name = start.strip_prefix(b"#!")?.trim_ascii_start().split(u8::is_ascii_whitespace).next()?;
    Some(OsStr::from_bytes(name).into())
}

/// Opens a regular file, and reads it whole if it has at most `limit` bytes.
fn fetch(path: &Path, limit: u64) -> Option<File> {
    // Opening a device or a FIFO can block or have effects.
    let size = path.metadata().ok().filter(|metadata| metadata.is_file() && metadata.len() > 0)?.len();
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).ok()?;
    if size <= limit {
        for offset in (0..size).step_by(PART_SIZE as usize) {
            let _ = posix_fadvise(&file, offset as i64, PART_SIZE as i64, PosixFadviseAdvice::POSIX_FADV_WILLNEED);
        }
        // The parts are answered in order, so this waits for them all.
        let _ = file.read_at(&mut [0], size - 1);
    }
    Some(file)
}
