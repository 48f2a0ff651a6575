//! Follows a program or a package to the libraries that it links or opens, and gathers their CUDA facts.

mod plugins;
mod vendor;

use std::collections::{BTreeMap, BTreeSet, HashSet, VecDeque};
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use super::effort::Limits;
use super::files::{Found, folder_of, name_of, nearness};
use super::kernels::Scan;
use super::loader::Search;
use super::packages::{Known, required_file};
use super::programs::Binary;
use super::survey::is_from_distribution;
use super::variables::Variables;
use super::{CompilerKind, Consumer, ConsumerKind, Depth, Holder, Inspector, MissingLibrary, Need, Output, Remark};
use super::{Toolkit, libraries, versions};
use crate::cuda::rules::Component;
use crate::format::fatbin::Version;

/// The libraries that are followed from one program.
const LIBRARY_LIMITS: Limits = Limits { late: 4, first: 64, most: 1024 };
/// The distribution's lead to dozens more, which a glance opens only while it has time.
const PACKAGED_LIMITS: Limits = Limits { late: 0, first: 0, ..LIBRARY_LIMITS };
/// It survives stripping in whatever links the runtime statically, which nvcc does by default.
const RUNTIME_MARK: &str = "CUDA driver version is insufficient";
/// Code that names one of these with its version opens it for its work. It may do without others, such as NCCL.
const OPENED: &[&str] = &["cublas", "cublasLt", "cudnn", "nvrtc"];
/// Code that has the name of such a function looks it up in the library. With the mark, it has the library built in.
const LOOKED_UP: &[[&str; 3]] = &[
    ["libcublas.so", "cublasCreate_v2\0", "CUBLAS_LOGINFO_DBG"],
    ["libcudnn.so", "cudnnCreate\0", "CUDNN_LOGDEST_DBG"],
];
/// A larger file may have cuBLAS, cuDNN or cuFFT built in. Each brings NVRTC's name, and opens it only for a few calls.
const BUILT_IN_SIZE: u64 = 64 << 20;

/// How a Python package finds libraries, besides the loader's way.
pub struct Python {
    pub module: String,
    /// The folders of packages.
    pub sites: Vec<PathBuf>,
    /// Folders whose libraries it is taken to load by path: its own, and those of the packages that it links.
    pub folders: Vec<PathBuf>,
    pub finds_wheels: bool,
    /// The job may load any library that it has by path.
    pub may_load_by_path: bool,
    /// It is in the table of packages, which names the binaries that hold its kernels.
    pub is_known: bool,
    /// pip installed it.
    pub is_recorded: bool,
}

/// A library that is waiting to be looked at.
struct Dependency {
    file: Found,
    /// As the loader found it, which is what `$ORIGIN` stands for.
    path: PathBuf,
    /// The name that it was asked for by.
    name: String,
    needed_by: PathBuf,
    search: Search,
    need: Need,
    /// It must load, but the job may never launch its kernels.
    is_optional: bool,
}

/// One walk through the libraries of one consumer.
pub struct Closure<'a> {
    inspector: &'a Inspector<'a>,
    pub consumer: Consumer,
    pub python: Option<Python>,
    /// No script that could not be followed adds to the loader's path.
    is_path_known: bool,
    pub uses_driver: bool,
    /// The sonames of NVIDIA's libraries that are found.
    pub loaded: BTreeSet<String>,
    /// The packages whose libraries it links, and which are judged by themselves.
    pub links: BTreeSet<String>,
    /// A file that needs AMD's runtime.
    pub rocm: Option<PathBuf>,
    pending: VecDeque<Dependency>,
    seen: HashSet<OsString>,
    /// How many libraries were read, besides NVIDIA's.
    opened: usize,
    /// The libraries that are not NVIDIA's or the distribution's, each with its search.
    own_libraries: Vec<(PathBuf, Search)>,
    /// The GPUs for which libraries are still worth reading.
    gpus: Vec<Version>,
    /// The first of NVIDIA's libraries that it loads.
    vendor_library: Option<PathBuf>,
    static_runtime: Option<Toolkit>,
}

impl<'a> Closure<'a> {
    pub fn new(inspector: &'a Inspector<'a>, consumer: Consumer, variables: &Variables) -> Self {
        Closure {
            inspector,
            consumer,
            python: None,
            is_path_known: variables.is_known("LD_LIBRARY_PATH") && variables.value("LD_PRELOAD").is_empty(),
            uses_driver: false,
            loaded: BTreeSet::new(),
            links: BTreeSet::new(),
            rocm: None,
            pending: VecDeque::new(),
            seen: HashSet::new(),
            opened: 0,
            own_libraries: Vec::new(),
            gpus: inspector.gpus.to_vec(),
            vendor_library: None,
            static_runtime: None,
        }
    }

    /// The walk from a program or a library, at its end.
    pub fn of_binary(inspector: &'a Inspector<'a>, path: &Path, binary: &Binary, variables: &Variables) -> Self {
        let (mut closure, search) =
            (Closure::new(inspector, binary.consumer(path), variables), Search::of_process(variables));
        closure.consumer.is_from_conda =
            path.ancestors().take(3).any(|it| inspector.files.folder(it.join("conda-meta")).is_some());
        // Which package loads it, and after what, is not known.
        closure.python =
            path.ancestors().find(|folder| inspector.survey.packages.contains(*folder)).map(|site| Python {
                module: String::new(),
                sites: vec![site.to_owned()],
                folders: Vec::new(),
                finds_wheels: true,
                may_load_by_path: false,
                is_known: false,
                is_recorded: false,
            });
        let is_worth_searching = binary.shows_cuda() || inspector.effort.has_time_to_search();
        closure.uses_driver = is_worth_searching && binary.mentions_driver(&inspector.effort);
        if closure.uses_driver {
            inspector.notice_driver(&search.of_dependency(path, &binary.linking));
        }
        closure.add(path, binary, &search);
        closure.follow();
        closure.add_plugins();
        closure.add_named_plugin(path, binary, &search);
        closure.add_driver_backend(path, binary, &search);
        closure
    }

    fn is_known_package(&self) -> bool {
        self.python.as_ref().is_some_and(|python| python.is_known)
    }

    /// Adds a file that is not NVIDIA's.
    pub fn add(&mut self, path: &Path, binary: &Binary, search: &Search) {
        let depth = self.inspector.depth;
        let is_framework = self.is_known_package() || name_of(path).starts_with("libtorch");
        let search = search.of_dependency(path, &binary.linking);
        self.notice(path, binary);
        if binary.shows_cuda() || self.uses_driver && path == self.consumer.file {
            let holder = if binary.is_program { Holder::Program } else { Holder::Library };
            let is_sampled = depth != Depth::Full && (is_framework || self.python.is_some());
            self.read_kernels(path, binary, holder, is_sampled);
            if !is_framework {
                self.add_opened(path, binary, &search);
            }
        }
        // A framework's large binaries load the runtime, and are not worth searching for one.
        let may_have_runtime =
            if is_framework { binary.contents.size < 16 << 20 } else { binary.shows_cuda() || self.uses_driver };
        if may_have_runtime && self.static_runtime.is_none() && !binary.needs(libraries::is_runtime) {
            self.find_static_runtime(path, binary);
        }
        if !binary.is_program && !is_from_distribution(path) || self.inspector.survey.is_in_packages(path) {
            self.own_libraries.push((path.to_owned(), search.clone()));
        }
        self.add_dependencies(path, binary, &search, Need::Always, is_framework);
    }

    fn notice(&mut self, path: &Path, binary: &Binary) {
        self.consumer.damage.extend(binary.damage.clone().map(|text| Remark { file: path.to_owned(), text }));
        let is_first = self.consumer.architecture.is_none();
        if is_first || self.inspector.survey.is_in_packages(path) && binary.architecture != self.inspector.architecture
        {
            self.consumer.architecture =
                binary.architecture.map(|name| (name, path.to_owned())).or(self.consumer.architecture.take());
        }
        if binary.shows_rocm() {
            self.rocm.get_or_insert_with(|| path.to_owned());
        }
    }

    fn read_kernels(&mut self, path: &Path, binary: &Binary, holder: Holder, stops_early: bool) {
        let scan = Scan { holder, depth: self.inspector.depth, gpus: &self.gpus, stops_early };
        let kernels = self.inspector.readings.get(scan, path, binary.contents, &binary.sections);
        if kernels.containers.is_empty() && kernels.damage.is_none() {
            return;
        }
        // A GPU that fails here fails whatever NVIDIA's libraries hold, and ruling them out means reading them whole.
        if holder != Holder::Vendor && !kernels.is_loose && self.consumer.kind == ConsumerKind::Package {
            self.gpus.retain(|&gpu| kernels.containers_for(gpu).flat_map(|it| it.0).any(|entry| entry.suits(gpu)));
        }
        self.consumer.kernels.push(kernels);
    }

    fn find_static_runtime(&mut self, path: &Path, binary: &Binary) {
        let effort = &self.inspector.effort;
        if versions::mentions(binary.contents, &binary.sections, RUNTIME_MARK, effort) {
            self.consumer.has_runtime = true;
            let version = versions::of_static_runtime(binary.contents, &binary.sections, effort);
            self.static_runtime = version.map(|version| Toolkit::new(version, path)).or_else(|| self.compiled_by());
        }
    }

    fn compiled_by(&self) -> Option<Toolkit> {
        self.consumer.kernels.iter().find_map(|kernels| Some(Toolkit::new(kernels.compiled_by?, &kernels.file)))
    }

    /// The libraries that a file opens by a literal name. Names that differ in their version are alternatives.
    fn add_opened(&mut self, path: &Path, binary: &Binary, search: &Search) {
        let effort = &self.inspector.effort;
        let mut by_stem: BTreeMap<&str, Vec<String>> = BTreeMap::new();
        for name in binary.literals("lib", effort).into_iter().rev().filter(|name| !libraries::version(name).is_empty())
        {
            let is_linked = |stem: &str| binary.needed().any(|needed| libraries::stem(needed) == Some(stem));
            if let Some(stem) = OPENED.iter().find(|stem| libraries::stem(&name) == Some(stem) && !is_linked(stem)) {
                by_stem.entry(stem).or_default().push(name);
            }
        }
        // Without kernels it is a binding, which opens what its user asks for.
        let need = if binary.kernel_bytes() > 0 || binary.is_program { Need::Always } else { Need::LikelyCalls };
        for (&stem, names) in &by_stem {
            let is_incidental = stem == "nvrtc" && binary.contents.size > BUILT_IN_SIZE;
            self.open(names, path, std::slice::from_ref(search), if is_incidental { Need::SomeCalls } else { need });
        }
        for [name, function, mark] in LOOKED_UP.iter().filter(|_| binary.kernel_bytes() > 0) {
            let stem = libraries::stem(name);
            let is_named =
                binary.needed().map(libraries::stem).chain(by_stem.keys().copied().map(Some)).any(|it| it == stem);
            let mentions = |text| versions::mentions(binary.contents, &binary.sections, text, effort);
            if !is_named && effort.has_time_to_search() && mentions(function) && !mentions(mark) {
                let major = self.compiled_by().map(|toolkit| toolkit.major);
                let names = Component::of(name).into_iter().flat_map(|it| it.sonames(major)).chain([name.to_string()]);
                self.open(&Vec::from_iter(names), path, std::slice::from_ref(search), Need::LikelyCalls);
            }
        }
        if by_stem.contains_key("nvrtc") || binary.needs(libraries::is_nvrtc) {
            self.consumer.nvrtc_output = self.consumer.nvrtc_output.max(binary.output_of_nvrtc(effort));
        }
    }

    /// Opens the first of `names` that one of the searches finds, and returns its path.
    pub fn open(&mut self, names: &[String], needed_by: &Path, searches: &[Search], need: Need) -> Option<PathBuf> {
        let Inspector { files, loader, .. } = self.inspector;
        let first = (names.first()?, searches.first()?);
        let pairs = || names.iter().flat_map(|name| searches.iter().map(move |search| (name, search)));
        let is_found = |(name, search): &(&String, &Search)| {
            self.loaded.contains(*name) || loader.find(files, name.as_ref(), search).is_some()
        };
        let has_copy = |(name, _): &(&String, &Search)| self.copy_of(name, needed_by).is_some();
        let (name, search) = pairs().find(is_found).or_else(|| pairs().find(has_copy)).unwrap_or(first);
        let is_optional = need == Need::SomeCalls || !libraries::is_core(name);
        self.seen.insert(name.into()).then(|| self.load(name, needed_by, search, need, is_optional))?
    }

    fn add_dependencies(&mut self, path: &Path, binary: &Binary, search: &Search, need: Need, are_optional: bool) {
        let Inspector { has_libc, files, loader, .. } = self.inspector;
        for needed in &binary.linking.needed {
            let name = name_of(Path::new(needed));
            if libraries::is_in_libc(name)
                || self.seen.len() >= LIBRARY_LIMITS.most
                || !self.seen.insert(needed.clone())
            {
                continue;
            }
            if libraries::is_driver(name) {
                self.uses_driver |= libraries::is_libcuda(name);
                self.inspector.notice_driver(search);
            } else if !libraries::is_system(name) || *has_libc && loader.find(files, needed, search).is_none() {
                // PyTorch's C++ programs reach its kernels through libraries that hold none.
                let is_main = name.starts_with("libtorch_cuda") && !self.is_known_package();
                let is_vendors = self.consumer.kind == ConsumerKind::Package && libraries::is_vendor(name);
                let is_optional = (are_optional || is_vendors) && !is_main && !libraries::is_core(name);
                self.load(&needed.to_string_lossy(), path, search, need, is_optional || need == Need::SomeCalls);
            }
        }
    }

    fn load(
        &mut self,
        name: &str,
        needed_by: &Path,
        search: &Search,
        need: Need,
        is_optional: bool,
    ) -> Option<PathBuf> {
        let Inspector { files, loader, .. } = self.inspector;
        let without_dots = |(path, file): (PathBuf, Found)| {
            (files.folder(folder_of(&path)).map_or(path.clone(), |folder| folder.path.join(name_of(&path))), file)
        };
        let mut found = loader.find(files, name.as_ref(), search).map(without_dots);
        // A wheel's library that is loaded by path is in the process before the loader looks for the system's.
        if let Some(python) = self.python.as_ref().filter(|it| !it.module.is_empty() && libraries::is_vendor(name)) {
            let is_wheel = |(path, _): &(PathBuf, Found)| python.sites.iter().any(|site| path.starts_with(site));
            if (python.finds_wheels || !self.links.is_empty()) && found.as_ref().is_some_and(|it| !is_wheel(it)) {
                found = self.copy_of(name, needed_by).filter(is_wheel).or(found);
            }
        }
        if found.is_some() && libraries::is_vendor(name) {
            self.loaded.insert(name.to_owned());
        }
        let (path, file) = found.or_else(|| self.off_the_path(name, needed_by, need))?;
        if let Some(python) =
            self.python.as_ref().filter(|python| !python.module.is_empty() && !libraries::is_vendor(name))
        {
            let within =
                python.sites.iter().find_map(|site| file.path.strip_prefix(site).ok()?.iter().next()?.to_str());
            // Conda has PyTorch's libraries outside the package.
            let by_name = || Some("torch").filter(|_| name.starts_with("libtorch") || name.starts_with("libc10"));
            let owner = within.or_else(by_name).and_then(Known::owner).filter(|known| known.module != python.module);
            if let Some(known) = owner {
                self.links.insert(known.module.clone());
                return None;
            }
        }
        let (name, needed_by, found) = (name_of(name.as_ref()).to_owned(), needed_by.to_owned(), file.path.clone());
        self.pending.push_back(Dependency { file, path, name, needed_by, search: search.clone(), need, is_optional });
        Some(found)
    }

    /// The nearest file of one of NVIDIA's libraries, wherever it lies.
    fn copy_of(&self, soname: &str, needed_by: &Path) -> Option<(PathBuf, Found)> {
        let is_same =
            |name: &str| name.strip_prefix(soname).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'));
        let copies = self.inspector.survey.named(is_same).filter(|path| !path.iter().any(|name| name == "stubs"));
        let is_wheel = |path: &Path| self.python.iter().flat_map(|it| &it.sites).any(|site| path.starts_with(site));
        let copies = copies.filter_map(|path| Some((path.clone(), self.inspector.files.file(path)?)));
        copies.max_by_key(|(path, _)| (is_wheel(path), nearness(path, needed_by)))
    }

    /// What stands in for a library that the loader does not find. It is missing unless the job loads it by path.
    fn off_the_path(&mut self, soname: &str, needed_by: &Path, need: Need) -> Option<(PathBuf, Found)> {
        if !libraries::is_vendor(soname) {
            let found = self.in_packages(soname);
            // A library's user may have the rest on its own search path, and the node brings graphics.
            if found.is_none() && self.consumer.kind != ConsumerKind::Library && !libraries::is_graphics(soname) {
                let need = if self.is_path_known { need } else { need.min(Need::Unsure) };
                self.consumer.missing.push(MissingLibrary::new(soname, needed_by, need));
            }
            return found.map(|file| (file.path.clone(), file));
        }
        let copy = self.copy_of(soname, needed_by);
        let is_loaded_by_path = |(copy, _): &(PathBuf, Found)| match &self.python {
            _ if libraries::is_vendor(name_of(needed_by)) && folder_of(copy) == folder_of(needed_by) => true,
            Some(python) if python.finds_wheels && python.sites.iter().any(|site| copy.starts_with(site)) => true,
            Some(python) if python.folders.iter().any(|folder| folder == folder_of(copy)) => true,
            // A tree without a loader's cache or a C library is no whole system, and its search path says little.
            _ => !self.inspector.loader.has_cache() && !self.inspector.has_libc,
        };
        if copy.as_ref().is_some_and(is_loaded_by_path) {
            self.loaded.insert(soname.to_owned());
        } else {
            let may_be_found = self.consumer.kind == ConsumerKind::Library
                || self.python.as_ref().is_some_and(|it| it.may_load_by_path);
            let is_sure = self.is_path_known && (copy.is_none() || !may_be_found);
            let need = if is_sure { need } else { need.min(Need::Unsure) };
            let found_at = copy.as_ref().map(|(path, _)| path.clone());
            self.consumer.missing.push(MissingLibrary { found_at, ..MissingLibrary::new(soname, needed_by, need) });
        }
        copy
    }

    /// A library of this package or of another, which Python has loaded by the time that it is needed.
    fn in_packages(&mut self, soname: &str) -> Option<Found> {
        let (files, python) = (&self.inspector.files, self.python.as_mut()?);
        let mut folders: Vec<PathBuf> = Vec::new();
        for site in &python.sites {
            let mut names: Vec<String> = files.listing(site).iter().filter(|it| !it.contains('-')).cloned().collect();
            names.sort_by_key(|name| (!soname.contains(name.as_str()), Known::owner(name).is_none()));
            folders
                .extend(names.iter().flat_map(|name| ["lib", "lib64", "."].map(|below| site.join(name).join(below))));
        }
        let found = python.folders.iter().chain(&folders).find_map(|folder| files.file(folder.join(soname)));
        let found = found.or_else(|| required_file(files, &python.sites, &python.module, soname))?;
        python.folders.push(folder_of(&found.path).to_owned());
        Some(found)
    }

    /// Looks at all the libraries that the files added so far load.
    pub fn follow(&mut self) {
        let Inspector { files, effort, .. } = self.inspector;
        while let Some(dependency) = self.pending.pop_front() {
            let Dependency { file, path, name, needed_by, search, need, is_optional } = &dependency;
            let limits =
                if is_packaged(&file.path) && is_packaged(needed_by) { PACKAGED_LIMITS } else { LIBRARY_LIMITS };
            let is_skipped = libraries::is_system(name) || !effort.may_follow(self.opened, limits);
            if libraries::is_vendor(name) {
                self.add_vendor_library(&dependency);
            } else if let Some(contents) = files.contents(file).filter(|_| !is_skipped) {
                self.opened += 1;
                // A link from another folder keeps that folder as its `$ORIGIN`.
                let is_beside = files.folder(folder_of(path)).is_some_and(|it| it.path == folder_of(&file.path));
                let shown = if is_beside { &file.path } else { path };
                if !is_optional && let Some(binary) = Binary::open(&file.path, contents) {
                    self.add(shown, &Binary { is_program: false, ..binary }, search);
                } else if let Some(binary) = Binary::links_of(contents) {
                    self.add_dependencies(shown, &binary, &search.of_dependency(path, &binary.linking), *need, true);
                }
            }
        }
    }

    /// Of several runtimes in one process, the newest asks the most of the driver.
    fn use_toolkit(&mut self, toolkit: Option<Toolkit>) {
        let all = self.consumer.toolkit.take().into_iter().chain(toolkit);
        self.consumer.toolkit = all.max_by_key(Toolkit::earliest);
    }

    /// The runtime that is loaded or linked in.
    pub fn runtime(&mut self) -> Option<Toolkit> {
        let static_runtime = self.static_runtime.take();
        self.use_toolkit(static_runtime);
        self.consumer.toolkit.clone()
    }

    /// `None` if there is nothing to say.
    pub fn finish(mut self) -> Option<Consumer> {
        self.runtime();
        let Consumer { kernels, missing, damage, has_runtime, .. } = &self.consumer;
        let lacks = |is_it: fn(&str) -> bool| missing.iter().any(|library| is_it(&library.soname));
        let uses_cuda = !kernels.is_empty() || *has_runtime || self.uses_driver || lacks(libraries::is_vendor);
        if !uses_cuda && (self.rocm.is_some() || missing.is_empty() && damage.is_empty()) {
            return None;
        }
        // A runtime of its own that gave no release owes nothing to the image's toolkit.
        if self.consumer.toolkit.is_none() && !lacks(libraries::is_runtime) && !has_runtime {
            let from_compiler = self.consumer.compilers.first().map(|compiler| compiler.toolkit.clone());
            // NVIDIA's other libraries have the runtime built in, and come from the toolkit that they lie in.
            let has_registered_code = kernels.iter().any(|kernels| !kernels.is_loose);
            let beside = self.vendor_library.as_ref().or(Some(&self.consumer.file).filter(|_| has_registered_code));
            let from_image = || self.inspector.nearest_toolkit(beside?, None);
            self.consumer.toolkit = from_compiler.or_else(from_image).or_else(|| self.compiled_by());
        }
        if self.consumer.nvrtc_output == Some(Output::Ptx) && !self.consumer.has_own_kernels() {
            self.consumer.relies_on = Some(CompilerKind::Nvrtc);
        }
        Some(Consumer { uses_cuda, ..self.consumer })
    }
}

/// Whether a library lies where only the distribution's packages put theirs.
fn is_packaged(library: &Path) -> bool {
    let is_theirs = |folder: &Path| name_of(folder).ends_with("-linux-gnu") || name_of(folder) == "lib64";
    is_from_distribution(library) && library.ancestors().any(is_theirs)
}
