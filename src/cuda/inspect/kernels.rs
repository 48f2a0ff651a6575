//! Lists the kernel code in one file.

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};

use memchr::memmem;

use super::files::name_of;
use super::{Depth, Holder, Kernels, libraries};
use crate::format::elf::{Contents, Section};
use crate::format::fatbin::{Code, Container, Entry, SIGNATURE, Version, is_for_one_generation};
use crate::sys::lock;

const REGISTERED: &str = ".nv_fatbin";
/// What the device linker took in (`-rdc`). The driver links it again for a GPU that the result does not suit.
const RELOCATABLE: &str = "__nv_relfatbin";
const CHUNK: u64 = 128 << 10;
/// How much of one file is covered at a glance, and in full.
const QUICK_LIMIT: u64 = 16 << 20;
const FULL_LIMIT: u64 = 16 << 30;
const CONTAINER_LIMIT: usize = 1_000_000;
/// A glance at one of NVIDIA's libraries that is larger than this reads only so many containers. cuBLAS and cuDNN start
/// with those that are built for every GPU which they support.
const SAMPLED_SIZE: u64 = 8 << 20;
const SAMPLED_CONTAINERS: usize = 8;
/// The most different sets of entries in one file.
const SHAPE_LIMIT: usize = 1024;
/// No cubin without code is larger.
const EMPTY_CUBIN_LIMIT: u64 = 4096;

pub fn has_section(sections: &[Section]) -> bool {
    sections.iter().any(|section| section.name == REGISTERED || section.name == RELOCATABLE)
}

/// What to read a file's kernels for.
#[derive(Clone, Copy)]
pub struct Scan<'a> {
    pub holder: Holder,
    pub depth: Depth,
    /// The capabilities that are asked about.
    pub gpus: &'a [Version],
    /// Stop once each of them has machine code.
    pub stops_early: bool,
}

/// What was read so far, since many programs load the same large library.
#[derive(Default)]
pub struct Readings(Mutex<HashMap<Question, Arc<OnceLock<Kernels>>>>);

type Question = (PathBuf, Holder, Vec<Version>);

impl Readings {
    pub fn get(&self, scan: Scan, file: &Path, contents: Contents, sections: &[Section]) -> Kernels {
        let question = (file.to_owned(), scan.holder, scan.gpus.to_vec());
        let answer = lock(&self.0).entry(question).or_default().clone();
        answer.get_or_init(|| scan.read(file, contents, sections)).clone()
    }
}

struct Reader<'a> {
    scan: Scan<'a>,
    contents: Contents<'a>,
    kernels: Kernels,
    /// The GPUs for which no machine code was seen yet.
    unserved: Vec<Version>,
    bytes_left: u64,
    containers_left: usize,
}

impl Scan<'_> {
    /// Without `sections`, the whole file is searched.
    pub fn read(self, file: &Path, contents: Contents, sections: &[Section]) -> Kernels {
        let named = |name| sections.iter().filter(move |section| section.name == name).map(range);
        let (mut registered, mut relocatable): (Vec<_>, Vec<_>) =
            (named(REGISTERED).collect(), named(RELOCATABLE).collect());
        if registered.is_empty() {
            registered.append(&mut relocatable);
        }
        let is_loose = registered.is_empty() && !sections.is_empty() && self.holder != Holder::Vendor;
        let limit = if self.depth == Depth::Full { FULL_LIMIT } else { QUICK_LIMIT };
        let is_sampled = self.depth != Depth::Full && self.holder == Holder::Vendor && contents.size > SAMPLED_SIZE;
        let mut reader = Reader {
            scan: self,
            contents,
            kernels: Kernels { file: file.to_owned(), holder: self.holder, is_loose, ..Kernels::default() },
            unserved: self.gpus.to_vec(),
            // Sections that overlap must not multiply the work.
            bytes_left: limit.min(contents.size.saturating_mul(2)),
            containers_left: if is_sampled { SAMPLED_CONTAINERS } else { CONTAINER_LIMIT },
        };
        if let Err(error) = reader.read_all(registered, relocatable, sections) {
            reader.kernels.damage = Some(error.to_string());
        }
        // Other libraries have containers for one generation each, and a few of those say nothing of the rest.
        if is_sampled && reader.kernels.is_partial {
            reader.kernels.containers.retain(|entries, _| !is_for_one_generation(entries));
        }
        reader.kernels
    }
}

impl Kernels {
    /// Each set of entries that the driver chooses from for this GPU, with the number of its containers.
    pub fn containers_for(&self, gpu: Version) -> impl Iterator<Item = (&[Entry], usize)> {
        let again = self.linked_again.as_ref().and_then(|(linked, made)| Some((linked, made.get(&gpu)?)));
        let is_replaced = move |entries| again.is_some_and(|(linked, _)| linked == entries);
        let stored = self.containers.iter().map(move |(it, count)| (&it[..], count - usize::from(is_replaced(it))));
        stored.filter(|&(_, count)| count > 0).chain(again.map(|(_, made)| (std::slice::from_ref(made), 1)))
    }
}

fn range(section: &Section) -> Range<u64> {
    section.offset..section.offset.saturating_add(section.size)
}

impl Reader<'_> {
    fn read_all(
        &mut self,
        registered: Vec<Range<u64>>,
        relocatable: Vec<Range<u64>>,
        sections: &[Section],
    ) -> io::Result<()> {
        // cuFFT's named section holds a placeholder for one architecture. Its real code lies among its data.
        let is_fft = libraries::stem(name_of(&self.kernels.file)).is_some_and(|stem| stem.starts_with("cufft"));
        registered.into_iter().try_for_each(|range| self.read_range(range, true))?;
        if is_fft && self.kernels.containers.iter().map(|(entries, count)| entries.len() * count).sum::<usize>() == 1 {
            self.kernels.containers.clear();
            self.kernels.read_for = None;
            self.unserved = self.scan.gpus.to_vec();
        }
        if !relocatable.is_empty() && !self.unserved.is_empty() && self.scan.holder != Holder::Vendor {
            self.link_again(relocatable)?;
        }
        if sections.is_empty() {
            return self.read_range(0..self.contents.size, false);
        }
        // TensorFlow has most of its kernels among its constants too.
        if !self.unserved.is_empty() || self.scan.depth == Depth::Full && !self.scan.stops_early {
            let is_other = |section: &&Section| section.is_data && !has_section(std::slice::from_ref(section));
            let mut others: Vec<_> = sections.iter().filter(is_other).collect();
            others.sort_by_key(|section| std::cmp::Reverse(section.size));
            others.into_iter().try_for_each(|section| self.read_range(range(section), false))?;
        }
        Ok(())
    }

    /// Finds what the driver can make of the linked container for each GPU that lacks machine code.
    fn link_again(&mut self, relocatable: Vec<Range<u64>>) -> io::Result<()> {
        let scan = Scan { stops_early: false, ..self.scan };
        let mut objects = Reader { scan, kernels: Kernels::default(), unserved: Vec::new(), ..*self };
        relocatable.into_iter().try_for_each(|range| objects.read_range(range, true))?;
        let Kernels { containers: objects, is_partial, .. } = objects.kernels;
        self.kernels.is_partial |= is_partial;
        // Every object must have code for the GPU, and the one that asks most of the driver decides.
        let link = |gpu: Version| {
            let best = |entries: &Vec<Entry>| entries.iter().filter(|it| it.suits(gpu)).min().copied();
            objects.keys().map(best).collect::<Option<Vec<_>>>()?.into_iter().max()
        };
        // The linker writes one container, of machine code alone.
        let is_linked =
            |entries: &&Vec<Entry>| entries.iter().all(|it| it.code == Code::Sass && link(it.capability).is_some());
        if let Some(linked) = self.kernels.containers.keys().find(is_linked).cloned() {
            let made = self.unserved.iter().filter_map(|&gpu| Some((gpu, link(gpu)?))).collect();
            self.kernels.linked_again = Some((linked, made));
        } else if self.kernels.containers.is_empty() {
            self.kernels.containers = objects;
        }
        Ok(())
    }

    /// A section of kernels has only padding between its containers. Among other data, a signature may be chance.
    fn read_range(&mut self, range: Range<u64>, is_dedicated: bool) -> io::Result<()> {
        let mut position = range.start;
        while position < range.end {
            let has_enough = self.scan.stops_early && self.unserved.is_empty() && !self.kernels.containers.is_empty();
            let is_full = self.containers_left == 0 || self.kernels.containers.len() >= SHAPE_LIMIT;
            if has_enough || is_full || self.bytes_left == 0 {
                self.kernels.is_partial = !has_enough;
                self.kernels.read_for = has_enough.then(|| self.scan.gpus.to_vec());
                break;
            }
            let next = match Container::read(self.contents, position, range.end) {
                Ok(container) => self.add(container),
                Err(error) if is_dedicated => self.skip_padding(position..range.end)?.ok_or(error)?,
                Err(_) => self.find_signature(position + 1)?,
            };
            self.containers_left -= 1;
            self.bytes_left = self.bytes_left.saturating_sub(next.min(range.end) - position);
            position = next;
        }
        Ok(())
    }

    fn skip_padding(&self, range: Range<u64>) -> io::Result<Option<u64>> {
        let bytes = self.contents.read_some(range.start, (range.end - range.start).min(4096))?;
        let zeros = bytes.iter().take_while(|&&byte| byte == 0).count() as u64;
        Ok((zeros > 0).then_some(range.start + zeros))
    }

    /// The next signature, or the place to search on from.
    fn find_signature(&self, start: u64) -> io::Result<u64> {
        // The next container is often close, and a short read finds it for less.
        for length in [512, CHUNK] {
            let bytes = self.contents.read_some(start, length + SIGNATURE.len() as u64)?;
            match memmem::find(&bytes, SIGNATURE) {
                Some(distance) => return Ok(start + distance as u64),
                None if (bytes.len() as u64) < length => return Ok(u64::MAX),
                None => {}
            }
        }
        Ok(start + CHUNK)
    }

    /// Returns the container's end.
    fn add(&mut self, mut container: Container) -> u64 {
        let Some(sample) = container.sample else { return container.end };
        let is_first = self.kernels.containers.is_empty() && self.scan.holder != Holder::Vendor;
        if sample.size() <= EMPTY_CUBIN_LIMIT || is_first && !self.scan.stops_early {
            let origin = sample.origin(self.contents);
            self.kernels.compiled_by = self.kernels.compiled_by.max(origin.toolkit);
            if origin.is_empty {
                return container.end;
            }
        }
        let entries = &mut container.entries;
        self.unserved.retain(|&gpu| !entries.iter().any(|entry| entry.code == Code::Sass && entry.suits(gpu)));
        entries.sort_unstable();
        entries.dedup();
        *self.kernels.containers.entry(container.entries).or_default() += 1;
        container.end
    }
}
