//! Follows a program or a library to the libraries that it loads, and gathers their CUDA facts.

use std::collections::{HashSet, VecDeque};
use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};

use super::files::{Found, name_of, nearness};
use super::kernels::{self, Scan};
use super::loader::Search;
use super::survey::is_from_distribution;
use super::{CompilerKind, Consumer, ConsumerKind, Depth, Holder, Inspector, MissingLibrary, Remark, Toolkit};
use super::{libraries, versions};
use crate::format::elf::{Contents, Elf, Linking, Section};
use crate::format::fatbin::{Code, SIGNATURE, Version};

/// The most libraries that are followed from one program at a glance, and in full.
const QUICK_LIMIT: usize = 24;
const FULL_LIMIT: usize = 1024;
/// It survives stripping in whatever links the runtime statically, which nvcc does by default.
const RUNTIME_MARK: &str = "CUDA driver version is insufficient";
const DRIVER_MARK: &str = "libcuda.so";

/// The tables of one file that say whether it uses CUDA.
pub struct Binary<'a> {
    pub contents: Contents<'a>,
    pub is_program: bool,
    sections: Vec<Section>,
    linking: Linking,
    damage: Option<String>,
}

impl<'a> Binary<'a> {
    /// `None` is neither an ELF file nor a fatbin.
    pub fn open(path: &Path, contents: Contents<'a>) -> Option<Binary<'a>> {
        let is_program = !name_of(path).contains(".so");
        let mut binary =
            Binary { contents, is_program, sections: Vec::new(), linking: Linking::default(), damage: None };
        match Elf::open(contents) {
            Ok(Some(elf)) => binary.damage = binary.read_tables(elf).err().map(|error| error.to_string()),
            Ok(None) if contents.read_some(0, 8).is_ok_and(|start| start == SIGNATURE) => binary.is_program = false,
            Ok(None) => return None,
            Err(error) => binary.damage = Some(error.to_string()),
        }
        Some(binary)
    }

    fn read_tables(&mut self, elf: Elf) -> io::Result<()> {
        let linking = elf.linking().map(|linking| self.linking = linking);
        self.sections = elf.sections()?;
        linking
    }

    fn needs(&self, is_wanted: fn(&str) -> bool) -> bool {
        self.linking.needed.iter().filter_map(|name| name.to_str()).any(is_wanted)
    }

    /// Whether the tables alone show CUDA, or fail to rule it out.
    pub fn shows_cuda(&self) -> bool {
        let is_opaque = self.sections.is_empty();
        kernels::has_section(&self.sections)
            || is_opaque
            || self.needs(libraries::is_vendor)
            || self.needs(libraries::is_libcuda)
    }

    pub fn needed(&self) -> impl Iterator<Item = &str> {
        self.linking.needed.iter().filter_map(|name| name.to_str())
    }

    /// The file's first kernels alone, which is enough for a note.
    pub fn glimpse(&self, path: &Path, gpus: &[Version]) -> Option<Consumer> {
        let holder = match self.is_program {
            true => Holder::Program,
            false if libraries::is_vendor(name_of(path)) => Holder::Vendor,
            false => Holder::Library,
        };
        let scan = Scan { holder, depth: Depth::Quick, gpus, stops_early: true };
        let kernels = kernels::has_section(&self.sections).then(|| scan.read(path, self.contents, &self.sections));
        let kernels = Vec::from_iter(kernels.filter(|it| !it.containers.is_empty() || it.damage.is_some()));
        let damage = Vec::from_iter(self.damage.clone().map(|text| Remark { file: path.to_owned(), text }));
        (!kernels.is_empty() || !damage.is_empty()).then(|| Consumer { kernels, damage, ..self.consumer(path) })
    }

    fn consumer(&self, path: &Path) -> Consumer {
        let kind = if self.is_program { ConsumerKind::Program } else { ConsumerKind::Library };
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        Consumer { kind, name, file: path.to_owned(), ..Consumer::default() }
    }

    pub fn mentions_driver(&self, depth: Depth) -> bool {
        versions::mentions(self.contents, &self.sections, DRIVER_MARK, depth)
    }
}

/// A library that is waiting to be looked at.
struct Dependency {
    file: Found,
    /// The name that it was asked for by.
    name: String,
    search: Search,
    /// A framework loads it, and can do without what it offers.
    is_optional: bool,
}

/// One walk through the libraries of one consumer.
pub struct Closure<'a> {
    inspector: &'a Inspector<'a>,
    pub consumer: Consumer,
    pending: VecDeque<Dependency>,
    seen: HashSet<std::ffi::OsString>,
    /// The GPUs for which libraries are still worth reading.
    gpus: Vec<Version>,
    uses_driver: bool,
    /// The first of NVIDIA's libraries that it loads.
    vendor_library: Option<PathBuf>,
    static_runtime: Option<Toolkit>,
}

impl<'a> Closure<'a> {
    pub fn new(inspector: &'a Inspector<'a>, consumer: Consumer) -> Self {
        let gpus = inspector.gpus.to_vec();
        Closure {
            inspector,
            consumer,
            pending: VecDeque::new(),
            seen: HashSet::new(),
            gpus,
            uses_driver: false,
            vendor_library: None,
            static_runtime: None,
        }
    }

    /// The facts of a program or a library, if it uses CUDA.
    pub fn of_binary(inspector: &'a Inspector<'a>, path: &Path, binary: &Binary) -> Option<Consumer> {
        let mut closure = Closure::new(inspector, binary.consumer(path));
        let is_worth_searching = binary.shows_cuda() || inspector.depth == Depth::Full;
        closure.uses_driver = is_worth_searching && binary.mentions_driver(inspector.depth);
        if closure.uses_driver {
            inspector.notice_driver(&Search::default().of_dependency(path, &binary.linking));
        }
        closure.add(path, binary, &Search::default());
        closure.follow();
        closure.finish()
    }

    /// Adds a file that is not NVIDIA's.
    pub fn add(&mut self, path: &Path, binary: &Binary, search: &Search) {
        let depth = self.inspector.depth;
        let is_framework = self.consumer.kind == ConsumerKind::Framework || name_of(path).starts_with("libtorch");
        self.consumer.damage.extend(binary.damage.clone().map(|text| Remark { file: path.to_owned(), text }));
        if binary.shows_cuda() || self.uses_driver && path == self.consumer.file {
            let holder = if binary.is_program { Holder::Program } else { Holder::Library };
            self.read_kernels(path, binary, holder, is_framework && depth != Depth::Full);
            if !is_framework && self.static_runtime.is_none() && !binary.needs(libraries::is_runtime) {
                self.find_static_runtime(path, binary);
            }
        }
        if !is_framework || depth == Depth::Full {
            self.add_dependencies(path, binary, search, is_framework);
        }
    }

    fn read_kernels(&mut self, path: &Path, binary: &Binary, holder: Holder, stops_early: bool) {
        let scan = Scan { holder, depth: self.inspector.depth, gpus: &self.gpus, stops_early };
        let kernels = self.inspector.readings.get(scan, path, binary.contents, &binary.sections);
        if kernels.containers.is_empty() && kernels.damage.is_none() {
            return;
        }
        // A GPU that fails here fails whatever NVIDIA's libraries hold, and ruling them out means reading them whole.
        if holder != Holder::Vendor && !kernels.is_loose && self.consumer.kind == ConsumerKind::Framework {
            self.gpus.retain(|&gpu| kernels.containers.keys().flatten().any(|entry| entry.suits(gpu)));
        }
        self.consumer.kernels.push(kernels);
    }

    fn find_static_runtime(&mut self, path: &Path, binary: &Binary) {
        let depth = self.inspector.depth;
        if versions::mentions(binary.contents, &binary.sections, RUNTIME_MARK, depth) {
            self.consumer.has_runtime = true;
            let version = versions::of_static_runtime(binary.contents, &binary.sections, depth);
            self.static_runtime = version.map(|version| Toolkit::new(version, path)).or_else(|| self.compiled_by());
        }
    }

    fn compiled_by(&self) -> Option<Toolkit> {
        self.consumer.kernels.iter().find_map(|kernels| Some(Toolkit::new(kernels.compiled_by?, &kernels.file)))
    }

    fn add_dependencies(&mut self, path: &Path, binary: &Binary, search: &Search, are_optional: bool) {
        let search = search.of_dependency(path, &binary.linking);
        for needed in &binary.linking.needed {
            let name = name_of(Path::new(needed));
            let limit = if self.inspector.depth == Depth::Full { FULL_LIMIT } else { QUICK_LIMIT };
            if libraries::is_system(name) || self.seen.len() >= limit || !self.seen.insert(needed.clone()) {
                continue;
            }
            if libraries::is_driver(name) {
                self.uses_driver |= libraries::is_libcuda(name);
                self.inspector.notice_driver(&search);
            } else if let Some(file) = self.locate(needed, path, &search) {
                // PyTorch's C++ programs reach its kernels through libraries that hold none.
                let is_main = name.starts_with("libtorch_cuda") && self.consumer.kind != ConsumerKind::Framework;
                let is_optional = are_optional && !is_main && !libraries::is_core(name);
                self.pending.push_back(Dependency { file, name: name.to_owned(), search: search.clone(), is_optional });
            }
        }
    }

    fn locate(&mut self, needed: &OsStr, needed_by: &Path, search: &Search) -> Option<Found> {
        let Inspector { files, loader, survey, .. } = self.inspector;
        if let Some((_, file)) = loader.find(files, needed, search) {
            return Some(file);
        }
        let soname = needed.to_str().filter(|name| libraries::is_vendor(name))?;
        let is_same =
            |name: &str| name.strip_prefix(soname).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'));
        let copies = survey.named(is_same).filter(|path| !path.iter().any(|name| name == "stubs"));
        let copy = copies.filter_map(|path| files.file(path)).max_by_key(|copy| nearness(&copy.path, needed_by));
        // Python packages load their CUDA wheels by path, before the loader has to look for them.
        let is_preloaded = survey.is_in_packages(needed_by);
        if copy.is_none() || loader.has_cache() && !is_preloaded {
            let found_at = copy.as_ref().map(|copy| copy.path.clone());
            self.consumer.missing.push(MissingLibrary {
                soname: soname.to_owned(),
                needed_by: needed_by.to_owned(),
                found_at,
            });
        }
        copy
    }

    /// Looks at all the libraries that the files added so far load.
    pub fn follow(&mut self) {
        let Inspector { files, depth, .. } = self.inspector;
        while let Some(dependency) = self.pending.pop_front() {
            let Dependency { file, name, search, is_optional } = &dependency;
            if libraries::is_vendor(name) {
                self.add_vendor_library(&dependency);
                continue;
            }
            let is_skipped = *is_optional || *depth != Depth::Full && is_packaged(&file.path);
            let binary = files.contents(file).filter(|_| !is_skipped).and_then(|it| Binary::open(&file.path, it));
            if let Some(binary) = binary {
                self.add(&file.path, &Binary { is_program: false, ..binary }, search);
            }
        }
    }

    pub fn add_vendor_file(&mut self, file: Found) {
        let name = name_of(&file.path).to_owned();
        self.add_vendor_library(&Dependency { file, name, search: Search::default(), is_optional: false });
    }

    fn add_vendor_library(&mut self, Dependency { file, name, search, is_optional }: &Dependency) {
        let inspector = self.inspector;
        self.uses_driver = true;
        self.vendor_library.get_or_insert_with(|| file.path.clone());
        if libraries::is_runtime(name) {
            self.consumer.has_runtime = true;
            self.use_toolkit(inspector.labels().runtime(file));
        } else if libraries::is_nvrtc(name) {
            self.consumer.compilers.extend(inspector.labels().compiler(CompilerKind::Nvrtc, file, inspector.depth));
        } else if !is_optional && inspector.depth == Depth::Full {
            let Some(binary) = inspector.files.contents(file).and_then(|it| Binary::open(&file.path, it)) else {
                return;
            };
            self.consumer.damage.extend(binary.damage.clone().map(|text| Remark { file: file.path.clone(), text }));
            if !self.gpus.is_empty() {
                self.read_kernels(&file.path, &binary, Holder::Vendor, true);
            }
            self.add_dependencies(&file.path, &binary, search, true);
        }
    }

    /// Of several runtimes in one process, the newest asks the most of the driver.
    fn use_toolkit(&mut self, toolkit: Option<Toolkit>) {
        let all = self.consumer.toolkit.take().into_iter().chain(toolkit);
        self.consumer.toolkit = all.max_by_key(Toolkit::earliest);
    }

    fn finish(mut self) -> Option<Consumer> {
        let static_runtime = self.static_runtime.take();
        self.use_toolkit(static_runtime);
        let Consumer { kernels, missing, damage, has_runtime, .. } = &self.consumer;
        let has_code = !kernels.is_empty();
        if !(has_code || *has_runtime || self.uses_driver || !missing.is_empty() || !damage.is_empty()) {
            return None;
        }
        let lacks_runtime = missing.iter().any(|library| libraries::is_runtime(&library.soname));
        // A runtime of its own that gave no release owes nothing to the image's toolkit.
        if self.consumer.toolkit.is_none() && !lacks_runtime && !has_runtime {
            let from_compiler = self.consumer.compilers.first().map(|compiler| compiler.toolkit.clone());
            // NVIDIA's other libraries have the runtime built in, and come from the toolkit that they lie in.
            let has_registered_code = kernels.iter().any(|kernels| !kernels.is_loose);
            let beside = self.vendor_library.as_ref().or(Some(&self.consumer.file).filter(|_| has_registered_code));
            let from_image = || self.inspector.nearest_toolkit(beside?, None);
            self.consumer.toolkit = from_compiler.or_else(from_image).or_else(|| self.compiled_by());
        }
        Some(self.consumer)
    }
}

/// Whether a library lies where only the distribution's packages put theirs.
fn is_packaged(library: &Path) -> bool {
    let is_theirs = |folder: &Path| name_of(folder).ends_with("-linux-gnu") || name_of(folder) == "lib64";
    is_from_distribution(library) && library.ancestors().any(is_theirs)
}

impl Consumer {
    /// The newest PTX in the consumer's own files. Nothing older than the toolkit that brought it can have written it.
    pub fn newest_ptx(&self) -> Option<(Version, &Path)> {
        let own = self.kernels.iter().filter(|kernels| kernels.holder != Holder::Vendor);
        let isas = own.flat_map(|kernels| {
            kernels.containers.keys().flatten().filter_map(|entry| match entry.code {
                Code::Ptx { isa } => Some((isa, kernels.file.as_path())),
                Code::Sass => None,
            })
        });
        isas.max()
    }
}
