//! glibc's loader cache, `/etc/ld.so.cache`.
//!
//! It is read in all three layouts (old, old followed by new, new) and written in the new one, which every glibc since
//! 2.2 loads. No crate writes it, and running the image's `ldconfig` would take longer than a whole launch.

use std::cmp::Ordering;
use std::ffi::{OsStr, c_char};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

pub const PATH: &str = "/etc/ld.so.cache";
/// The limit on the file, and on the strings that its entries name. Real caches stay under 1 MiB.
pub const MAX_BYTES: u64 = 16 << 20;

const OLD_MAGIC: &[u8] = b"ld.so-1.7.0";
const OLD_HEADER: usize = 16;
const OLD_ENTRY: usize = 12;
const NEW_MAGIC: &[u8] = b"glibc-ld.so.cache1.1";
const NEW_HEADER: usize = 48;
const NEW_ENTRY: usize = 24;
const BYTE_ORDER: u8 = if cfg!(target_endian = "little") { 2 } else { 3 };
const EXTENSION_MAGIC: u32 = 0xeaa4_2174;
const HWCAPS_SECTION: u32 = 1;
const MAX_SECTIONS: u32 = 64;

/// An ELF library for glibc, with this machine's ABI in the second byte.
const NATIVE_FLAGS: u32 = if cfg!(target_arch = "aarch64") {
    0x0a03
} else if cfg!(target_arch = "powerpc64") {
    0x0503
} else {
    0x0303
};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Cache<'a> {
    pub entries: Vec<Entry<'a>>,
    /// The names of the `glibc-hwcaps` folders, which entries refer to by position.
    hwcaps: Vec<&'a [u8]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry<'a> {
    pub name: &'a OsStr,
    pub path: &'a Path,
    flags: u32,
    os_version: u32,
    hwcap: u64,
}

impl<'a> Entry<'a> {
    pub fn native(name: &'a OsStr, path: &'a Path) -> Entry<'a> {
        Entry { name, path, flags: NATIVE_FLAGS, os_version: 0, hwcap: 0 }
    }

    pub fn is_native(&self) -> bool {
        self.flags == NATIVE_FLAGS
    }
}

impl<'a> Cache<'a> {
    pub fn parse(file: &'a [u8]) -> io::Result<Cache<'a>> {
        read_any_layout(file).ok_or_else(|| io::Error::new(io::ErrorKind::InvalidData, "not a valid loader cache"))
    }

    /// The paths of this machine's libraries called `name`, in the loader's order.
    pub fn find(&self, name: &OsStr) -> impl Iterator<Item = &'a Path> {
        self.entries.iter().filter(move |entry| entry.is_native() && entry.name == name).map(|entry| entry.path)
    }

    /// Adds entries, and drops those that the loader could have chosen in their place.
    pub fn override_with(&mut self, winners: &[Entry<'a>]) {
        self.entries.retain(|entry| !(entry.is_native() && winners.iter().any(|winner| winner.name == entry.name)));
        self.entries.splice(..0, winners.iter().copied());
        // The loader's binary search expects descending order. Entries of one name keep their ranking.
        self.entries.sort_by(|left, right| compare_names(right.name.as_bytes(), left.name.as_bytes()));
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let strings_start = NEW_HEADER + NEW_ENTRY * self.entries.len();
        let mut strings = Vec::new();
        let mut add_string = |text: &[u8]| {
            let offset = (strings_start + strings.len()) as u32;
            strings.extend_from_slice(text);
            strings.push(0);
            offset
        };
        let mut table = Vec::with_capacity(strings_start);
        for entry in &self.entries {
            let (name, path) = (add_string(entry.name.as_bytes()), add_string(entry.path.as_os_str().as_bytes()));
            push_words(&mut table, &[entry.flags, name, path, entry.os_version]);
            table.extend_from_slice(&entry.hwcap.to_ne_bytes());
        }
        let hwcaps: Vec<u32> = self.hwcaps.iter().map(|name| add_string(name)).collect();
        strings.resize(strings.len().next_multiple_of(4), 0);
        let extension = if hwcaps.is_empty() { 0 } else { (strings_start + strings.len()) as u32 };

        let mut file = NEW_MAGIC.to_vec();
        push_words(&mut file, &[self.entries.len() as u32, strings.len() as u32]);
        file.extend_from_slice(&[BYTE_ORDER, 0, 0, 0]);
        push_words(&mut file, &[extension, 0, 0, 0]);
        file.append(&mut table);
        file.append(&mut strings);
        if !hwcaps.is_empty() {
            push_words(&mut file, &[EXTENSION_MAGIC, 1, HWCAPS_SECTION, 0, extension + 24, 4 * hwcaps.len() as u32]);
            push_words(&mut file, &hwcaps);
        }
        file
    }
}

fn push_words(bytes: &mut Vec<u8>, words: &[u32]) {
    for word in words {
        bytes.extend_from_slice(&word.to_ne_bytes());
    }
}

fn word(bytes: &[u8], offset: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?))
}

/// A string table. Entries may share strings, so what they add up to is limited apart from the file's size.
struct Strings<'a> {
    bytes: &'a [u8],
    budget: usize,
}

impl<'a> Strings<'a> {
    fn new(bytes: &'a [u8]) -> Strings<'a> {
        Strings { bytes, budget: MAX_BYTES as usize }
    }

    fn at(&mut self, offset: u32) -> Option<&'a [u8]> {
        let rest = self.bytes.get(offset as usize..)?;
        let length = memchr::memchr(0, rest)?;
        self.budget = self.budget.checked_sub(length + 1)?;
        Some(&rest[..length])
    }

    /// An old entry is the first half of a new one.
    fn entry(&mut self, record: &[u8]) -> Option<Entry<'a>> {
        Some(Entry {
            flags: word(record, 0)?,
            name: OsStr::from_bytes(self.at(word(record, 4)?)?),
            path: Path::new(OsStr::from_bytes(self.at(word(record, 8)?)?)),
            os_version: word(record, 12).unwrap_or(0),
            hwcap: record.get(16..).and_then(<[u8]>::first_chunk).map_or(0, |bytes| u64::from_ne_bytes(*bytes)),
        })
    }
}

fn read_any_layout(file: &[u8]) -> Option<Cache<'_>> {
    if file.len() as u64 > MAX_BYTES {
        return None;
    }
    if !file.starts_with(OLD_MAGIC) {
        return read_new(file, 0);
    }
    let table = file.get(OLD_HEADER..)?.get(..OLD_ENTRY.checked_mul(word(file, 12)? as usize)?)?;
    let end = OLD_HEADER + table.len();
    if file.get(end.next_multiple_of(8)..).is_some_and(|rest| rest.starts_with(NEW_MAGIC)) {
        return read_new(file, end.next_multiple_of(8));
    }
    let mut strings = Strings::new(&file[end..]);
    let entries = table.chunks(OLD_ENTRY).map(|record| strings.entry(record)).collect::<Option<_>>()?;
    Some(Cache { entries, hwcaps: Vec::new() })
}

fn read_new(file: &[u8], start: usize) -> Option<Cache<'_>> {
    let part = file.get(start..).filter(|part| part.starts_with(NEW_MAGIC))?;
    let table = part.get(NEW_HEADER..)?.get(..NEW_ENTRY.checked_mul(word(part, 20)? as usize)?)?;
    let mut strings = Strings::new(part);
    let entries = table.chunks(NEW_ENTRY).map(|record| strings.entry(record)).collect::<Option<_>>()?;
    // Without the names, the loader passes over the entries that refer to them and takes the plain library.
    let hwcaps = read_hwcaps(file, word(part, 32)? as usize, &mut strings).unwrap_or_default();
    Some(Cache { entries, hwcaps })
}

fn read_hwcaps<'a>(file: &[u8], extension: usize, strings: &mut Strings<'a>) -> Option<Vec<&'a [u8]>> {
    if word(file, extension)? != EXTENSION_MAGIC {
        return None;
    }
    let mut sections =
        (0..word(file, extension + 4)?.min(MAX_SECTIONS) as usize).map(|index| extension + 8 + 16 * index);
    let section = sections.find(|&section| word(file, section) == Some(HWCAPS_SECTION))?;
    let offsets = file.get(word(file, section + 8)? as usize..)?.get(..word(file, section + 12)? as usize)?;
    offsets.chunks_exact(4).map(|offset| strings.at(word(offset, 0)?)).collect()
}

/// The loader's order: runs of digits compare as numbers, and above every other character.
fn compare_names(left: &[u8], right: &[u8]) -> Ordering {
    #[derive(PartialEq, Eq, PartialOrd, Ord)]
    enum Token {
        Character(c_char),
        Number(u64),
    }
    fn tokens(name: &[u8]) -> impl Iterator<Item = Token> {
        let append = |sum: u64, digit: &u8| sum.wrapping_mul(10).wrapping_add((digit - b'0').into());
        let runs = name.chunk_by(|one, next| one.is_ascii_digit() && next.is_ascii_digit());
        // The final NUL takes part, and lies above some characters where `char` is signed.
        runs.chain([&b"\0"[..]]).map(move |run| match run[0] {
            b'0'..=b'9' => Token::Number(run.iter().fold(0, append)),
            other => Token::Character(other as c_char),
        })
    }
    tokens(left).cmp(tokens(right))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn entry<'a>(name: &'a str, path: &'a str) -> Entry<'a> {
        Entry::native(name.as_ref(), path.as_ref())
    }

    #[test]
    fn names_compare_as_in_the_loader() {
        let ascending = ["lib", "libGL.so", "libc.so.6", "libcuda.so", "libcuda.so.2", "libcuda.so.10", "lib3ds.so"];
        for pair in ascending.windows(2) {
            assert_eq!(compare_names(pair[0].as_bytes(), pair[1].as_bytes()), Ordering::Less, "{pair:?}");
        }
        assert_eq!(compare_names(b"lib.so.01", b"lib.so.1"), Ordering::Equal);
    }

    #[test]
    fn winners_replace_native_entries_only_and_keep_the_order() {
        let i386 = Entry { flags: 3, ..entry("libcuda.so.1", "/lib32/libcuda.so.1") };
        let tuned = Entry { hwcap: 1 << 62, ..entry("libcuda.so.1", "/lib/v3/libcuda.so.1") };
        let (libz, libc) = (entry("libz.so.1", "/lib/libz.so.1"), entry("libc.so.6", "/lib/libc.so.6"));
        let entries = vec![libz, tuned, entry("libcuda.so.1", "/stubs/libcuda.so.1"), i386, libc];
        let mut cache = Cache { entries, hwcaps: Vec::new() };
        let driver = entry("libcuda.so.1", "/libs/libcuda.so.1");
        cache.override_with(&[driver]);
        assert_eq!(cache.entries, [libz, driver, i386, libc]);
    }

    #[test]
    fn entries_that_share_one_long_string_are_refused() {
        let long = "x".repeat(1 << 20);
        let mut entries = vec![entry("a", "b"); 100];
        entries[0] = entry(&long, "b");
        let mut file = Cache { entries, hwcaps: Vec::new() }.to_bytes();
        assert!(Cache::parse(&file).is_ok());
        for index in 1..100 {
            file.copy_within(NEW_HEADER..NEW_HEADER + NEW_ENTRY, NEW_HEADER + NEW_ENTRY * index);
        }
        assert!(Cache::parse(&file).is_err());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_cache_reads_back_as_written_and_again_after_damage(
            names in prop::collection::vec("lib[a-c0-9.é]{0,6}", 0..20),
            hwcaps in prop::collection::vec("x86-64-v[2-4]", 0..3),
            damage in any::<(prop::sample::Index, u8)>(),
        ) {
            let mut cache = Cache { entries: Vec::new(), hwcaps: hwcaps.iter().map(String::as_bytes).collect() };
            cache.override_with(&names.iter().map(|name| entry(name, name)).collect::<Vec<_>>());
            let mut file = cache.to_bytes();
            prop_assert_eq!(Cache::parse(&file).unwrap(), cache);
            *damage.0.get_mut(&mut file) = damage.1;
            if let Ok(damaged) = Cache::parse(&file) {
                let rewritten = damaged.to_bytes();
                prop_assert_eq!(Cache::parse(&rewritten).unwrap(), damaged);
            }
        }
    }
}
