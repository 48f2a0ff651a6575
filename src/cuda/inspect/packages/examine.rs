//! The CUDA facts of one Python package, by itself.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::environment::{Environment, module_of};
use super::imports::{Imports, top};
use super::known::{Build, Known, expand};
use super::records::{Requirement, distribution_of, requirements};
use crate::cuda::inspect::closure::{Closure, Python};
use crate::cuda::inspect::effort::Limits;
use crate::cuda::inspect::files::{Found, folder_of, name_of};
use crate::cuda::inspect::programs::Binary;
use crate::cuda::inspect::{
    CompilerKind, Consumer, ConsumerKind, Depth, Inspector, MissingLibrary, Need, Output, Remark, Toolkit, libraries,
};
use crate::cuda::rules::Component;
use crate::format::fatbin::Version;

/// Of one package: the binaries that are opened, and those whose links are followed.
const BINARY_LIMITS: Limits = Limits { late: 2, first: 12, most: 2048 };
const FOLLOWED_LIMITS: Limits = Limits { late: 1, first: 2, most: 32 };

pub struct Package<'a> {
    pub inspector: &'a Inspector<'a>,
    pub environment: &'a Environment,
    /// The job's, if it has a script.
    pub imports: Option<&'a Imports>,
    pub folder: &'a Path,
    pub module: &'a str,
}

#[derive(Default)]
pub struct Finding {
    pub module: String,
    pub consumer: Option<Consumer>,
    /// It has no kernels of its own or no Python, and other packages install it.
    pub is_tool: bool,
    /// Its other binaries with kernels.
    pub sides: Vec<Consumer>,
    /// A framework that was built for no GPU.
    pub cpu_build: Option<Remark>,
    pub rocm_build: Option<Remark>,
    /// A binary without CUDA, with its processor.
    pub architecture: Option<(&'static str, PathBuf)>,
    /// The sonames of NVIDIA's libraries that it brings into the process.
    pub loaded: BTreeSet<String>,
    /// The packages whose libraries it links.
    pub links: BTreeSet<String>,
    pub requirements: Option<Vec<Requirement>>,
}

impl<'a> Package<'a> {
    /// With `is_named`, the script itself imports it, and it is worth searching for a mention of the driver.
    pub fn examine(&self, is_named: bool) -> Finding {
        let Inspector { files, skips_code, .. } = self.inspector;
        let recorded = |name: &str| requirements(files, self.folder, name);
        let finding = self.examine_with((!skips_code).then(|| recorded(self.module)).flatten(), is_named);
        // Its distribution may have another name, and ask for the wheels. The search for that is long, and seldom needed.
        let is_off_the_path = finding.consumer.iter().flat_map(|it| &it.missing).any(|it| it.found_at.is_some());
        let is_in_doubt = is_off_the_path && finding.requirements.is_none();
        match is_in_doubt.then(|| recorded(&distribution_of(files, self.folder, self.module)?)).flatten() {
            Some(requirements) => self.examine_with(Some(requirements), is_named),
            None => finding,
        }
    }

    fn examine_with(&self, requirements: Option<Vec<Requirement>>, is_named: bool) -> Finding {
        let mut finding = Finding { module: self.module.to_owned(), requirements, ..Finding::default() };
        match Known::owner(self.module) {
            Some(known) => self.examine_known(known, &mut finding),
            None => self.examine_files(is_named, &mut finding),
        }
        finding
    }

    fn closure(&self, file: &Path, finding: &Finding, known: Option<&Known>) -> Closure<'a> {
        // What depends on NVIDIA's wheels, or on the package that finds them, has a way to load them.
        let is_a_way =
            |it: &Requirement| !it.is_optional && (it.name.starts_with("nvidia_") || it.name.starts_with("cuda_"));
        let call = known.and_then(|known| known.finds_wheels_with.as_deref());
        let finds_wheels = known.is_some_and(|known| known.finds_wheels)
            || finding.requirements.iter().flatten().any(is_a_way)
            || call.zip(self.imports).is_some_and(|(call, imports)| imports.uses(&[call]));
        let may_load_by_path = match self.imports {
            Some(imports) => imports.uses(&["CDLL", "LoadLibrary", "load_nvidia_dynamic_lib", "execv", "execve"]),
            None => call.is_some(),
        };
        let consumer = Consumer {
            kind: ConsumerKind::Package,
            name: known.map_or(self.module, |known| &known.title).to_owned(),
            module: Some(self.module.to_owned()),
            file: file.to_owned(),
            is_from_conda: self.prefix().is_some_and(|it| self.inspector.files.folder(it.join("conda-meta")).is_some()),
            ..Consumer::default()
        };
        let mut closure = Closure::new(self.inspector, consumer, &self.environment.variables);
        closure.python = Some(Python {
            module: self.module.to_owned(),
            sites: self.environment.installed.clone(),
            folders: Vec::new(),
            finds_wheels,
            may_load_by_path,
            is_known: known.is_some(),
            is_recorded: finding.requirements.as_ref().is_some_and(|all| !all.is_empty()),
        });
        closure
    }

    /// `PREFIX` for `PREFIX/lib/python3.12/site-packages`.
    pub(super) fn prefix(&self) -> Option<&Path> {
        self.folder.ancestors().nth(3).filter(|prefix| prefix.parent().is_some())
    }

    fn examine_known(&self, known: &Known, finding: &mut Finding) {
        let Inspector { files, skips_code, .. } = self.inspector;
        let remark = |file: PathBuf, what: &str| Some(Remark { file, text: format!("{} {what}", known.title) });
        let (evidence, label, cudnn) = match known.build(files, self.folder) {
            Some(Build::Cuda { evidence, label, cudnn }) => (evidence, label, cudnn),
            Some(Build::Rocm(file)) => return finding.rocm_build = remark(file, "is a ROCm build"),
            Some(Build::Cpu(file)) => return self.examine_without_cuda(known, file, finding),
            None => return,
        };
        let required = || required_release(finding.requirements.as_ref().filter(|_| known.is_framework())?, &evidence);
        let label = label.or_else(required);
        let mut closure = self.closure(&evidence, finding, Some(known));
        closure.consumer.has_runtime = !known.is_tool;
        closure.consumer.relies_on = known.relies_on;
        closure.consumer.uses_cuda = true;
        closure.consumer.nvrtc_output = Some(Output::Cubin);
        closure.consumer.ptx_fails_from = known.ptx_fails_from.as_deref().and_then(Version::leading);
        let paths = known.libraries.iter().filter(|_| !skips_code).flat_map(|it| expand(files, self.folder, it));
        let roots: Vec<Found> = paths.filter_map(|path| files.file(path)).filter(|it| it.attributes.size > 0).collect();
        let mut searches = Vec::new();
        for file in &roots {
            match files.contents(file).and_then(|contents| Binary::open(&file.path, contents)) {
                Some(binary) => {
                    closure.add(&file.path, &binary, &self.environment.search);
                    searches.push(self.environment.search.of_dependency(&file.path, &binary.linking));
                }
                None => {
                    closure.consumer.damage.push(Remark { file: file.path.clone(), text: "it is no ELF file".into() })
                }
            }
        }
        searches.push(self.environment.search.clone());
        let major = label.as_ref().map(|label| label.major);
        // A label alone is no installation, and needs nothing.
        let has_files = |entry: &String| !entry.contains('*') && files.folder(self.folder.join(entry)).is_some();
        let is_installed =
            !roots.is_empty() || !skips_code && known.opens == ["nvrtc"] && known.also.iter().any(has_files);
        for component in known.opens.iter().filter(|_| is_installed).filter_map(|it| Component::of(&format!("lib{it}")))
        {
            let given =
                cudnn.as_ref().filter(|_| component.stem == "cudnn").map(|it| vec![format!("libcudnn.so.{it}")]);
            let needed_by = roots.first().map_or(&evidence, |root| &root.path);
            let found =
                closure.open(&given.unwrap_or_else(|| component.sonames(major)), needed_by, &searches, Need::Always);
            closure.consumer.doubts.extend(found.and_then(|file| self.outdated(known, component, &file, finding)));
        }
        closure.follow();
        closure.consumer.toolkit = self.toolkit(&mut closure, known, label);
        let major = closure.consumer.toolkit.as_ref().map(|toolkit| toolkit.major.to_string());
        // Older releases have no such extra.
        let brings_libraries = |it: &Requirement| it.name.starts_with("nvidia_");
        let has_extra = finding.requirements.as_ref().is_none_or(|all| all.iter().any(brings_libraries));
        closure.consumer.install = known
            .install
            .as_ref()
            .filter(|_| has_extra)
            .map(|it| it.replace("{major}", major.as_deref().unwrap_or("12")));
        if known.compilers.contains(&CompilerKind::Ptxas) && !skips_code {
            self.add_ptxas(known, &mut closure.consumer, !roots.is_empty());
        }
        if self.inspector.depth == Depth::Full {
            self.add_sides(&self.binaries(Some(known)), &roots, &mut closure, finding);
        }
        finding.is_tool = known.is_tool;
        (finding.loaded, finding.consumer) = (closure.loaded, Some(closure.consumer));
    }

    fn examine_without_cuda(&self, known: &Known, file: PathBuf, finding: &mut Finding) {
        let is_imported =
            |module: &String| self.imports.is_some_and(|it| it.modules.keys().any(|it| it.starts_with(module)));
        match &known.needs_import {
            Some(module) if is_imported(module) => {
                finding.consumer = Some(self.closure(&file, finding, Some(known)).consumer)
            }
            None if known.is_framework() => {
                finding.cpu_build = Some(Remark { file, text: format!("{} was built without CUDA", known.title) })
            }
            _ => {}
        }
    }

    /// The runtime that it loads or has built in. A full label beats a runtime that it may never load.
    fn toolkit(&self, closure: &mut Closure, known: &Known, label: Option<Toolkit>) -> Option<Toolkit> {
        if known.is_tool {
            return None;
        }
        let near = self.inspector.nearest_toolkit(self.folder, label.as_ref().map(|label| label.major));
        let is_own = |runtime: &Toolkit| {
            runtime.evidence.starts_with(self.prefix().unwrap_or(self.folder)) && runtime.minor.is_some()
        };
        let compiler = closure.consumer.compilers.first().map(|compiler| compiler.toolkit.clone());
        (closure.runtime().filter(|linked| linked.minor.is_some()))
            .or_else(|| near.clone().filter(is_own))
            .or_else(|| label.clone().filter(|label| label.minor.is_some()))
            .or(near)
            .or(label)
            .or(compiler)
    }

    /// Frameworks refuse a library that is older than the one which they were built with.
    fn outdated(&self, known: &Known, component: &Component, file: &Path, finding: &Finding) -> Option<Remark> {
        let wheel = component.wheel.replace('-', "_");
        let is_it =
            |name: &str| name.strip_prefix(&wheel).is_some_and(|rest| rest.is_empty() || rest.starts_with("_cu1"));
        let oldest = finding.requirements.iter().flatten().filter(|it| is_it(&it.name)).map(|it| it.oldest).min()??;
        let site = self.environment.installed.iter().find(|site| file.starts_with(site))?;
        let version =
            |name: &String| name.split_once('-').filter(|(name, _)| is_it(name)).and_then(|it| Version::leading(it.1));
        let installed = self.inspector.files.listing(site).iter().filter_map(version).max()?;
        let text = format!("{} asks for {} {oldest} or newer, and has {installed}", known.title, component.wheel);
        (installed < oldest).then(|| Remark { file: file.to_owned(), text })
    }

    /// A package's own, else that of NVIDIA's wheel, else the toolkit's.
    fn add_ptxas(&self, known: &Known, consumer: &mut Consumer, is_installed: bool) {
        let Inspector { files, depth, .. } = self.inspector;
        let is_relied_on = known.relies_on == Some(CompilerKind::Ptxas);
        if *depth != Depth::Full && (!is_relied_on || known.is_tool) {
            return;
        }
        let sites = &self.environment.installed;
        let in_sites = |pattern: &str| sites.iter().flat_map(|site| expand(files, site, pattern)).collect::<Vec<_>>();
        let mut found: Vec<Found> =
            known.ptxas.iter().flat_map(|it| in_sites(it)).filter_map(|it| files.file(it)).collect();
        if found.is_empty() && (known.ptxas.is_empty() || is_relied_on) {
            let variables = &self.environment.variables;
            let homes = ["CUDA_ROOT", "CUDA_HOME", "CUDA_PATH"].iter().flat_map(|name| variables.folders(name));
            let homes = homes.chain(self.prefix()).chain([Path::new("/usr/local/cuda")]).map(|home| home.join("bin"));
            let folders = variables.folders("PATH").map(Path::to_owned).chain(homes);
            let mut paths = in_sites("nvidia/cu*/bin/ptxas").into_iter().chain(folders.map(|it| it.join("ptxas")));
            found.extend(paths.find_map(|path| files.file(path)));
        }
        let labels = self.inspector.labels();
        consumer.compilers.extend(found.iter().filter_map(|file| labels.compiler(CompilerKind::Ptxas, file, *depth)));
        if found.is_empty() && is_relied_on && is_installed {
            let text = format!("{} compiles kernels at run time, and no ptxas was found for it", known.title);
            consumer.doubts.push(Remark { file: consumer.file.clone(), text });
        }
    }

    fn open<'b>(&self, files: &'b [Found]) -> Vec<(&'b Path, Binary<'a>)> {
        let open = |file: &Found| Binary::open(&file.path, self.inspector.files.contents(file)?);
        let allowed =
            files.iter().zip(0..).take_while(|(_, done)| self.inspector.effort.may_search(*done, BINARY_LIMITS));
        allowed.filter_map(|(file, _)| Some((&*file.path, open(file)?))).collect()
    }

    /// Such as the compiler that a renderer runs on. What a wheel bundles, such as FFmpeg, is in no package.
    fn linked_from_other_packages(&self, path: &Path, binary: &Binary) -> Vec<Found> {
        let Inspector { files, loader, .. } = self.inspector;
        let search = self.environment.search.of_dependency(path, &binary.linking);
        let is_anothers = |file: &Found| {
            let entry = file.path.strip_prefix(self.folder).ok().and_then(|rest| rest.iter().next()?.to_str());
            entry.and_then(module_of).is_some_and(|module| module != top(self.module))
        };
        let needed = binary.needed().filter(|name| !libraries::is_system(name));
        needed.filter_map(|name| Some(loader.find(files, name.as_ref(), &search)?.1)).filter(is_anothers).collect()
    }

    fn examine_files(&self, is_named: bool, finding: &mut Finding) {
        let effort = &self.inspector.effort;
        let files = self.binaries(None);
        let binaries = self.open(&files);
        finding.architecture = binaries.first().and_then(|(path, it)| Some((it.architecture?, path.to_path_buf())));
        let rocm = |file: &Path| Remark { file: file.to_owned(), text: format!("{} is a ROCm build", self.module) };
        finding.rocm_build = binaries.iter().find(|(_, binary)| binary.shows_rocm()).map(|(path, _)| rocm(path));
        let mut needs_seen: BTreeSet<String> = BTreeSet::new();
        let mut has_new_needs = |binary: &Binary| {
            let new = binary.needed().filter(|name| !libraries::is_system(name) && needs_seen.insert(name.to_string()));
            new.count() > 0
        };
        let roots: Vec<&(&Path, Binary)> = match self.main_holder(&binaries) {
            Some(holder) => vec![holder],
            None => binaries.iter().filter(|(_, binary)| has_new_needs(binary)).collect(),
        };
        let roots = roots.into_iter().zip(0..).take_while(|(_, done)| effort.may_follow(*done, FOLLOWED_LIMITS));
        let opens_driver = |(path, binary): &&(&Path, Binary)| {
            let linked = || self.linked_from_other_packages(path, binary);
            binary.mentions_driver(effort) || self.open(&linked()).iter().any(|(_, it)| it.mentions_driver(effort))
        };
        let is_searched = |_: &_| is_named && effort.has_time_to_search();
        let last_resort = std::iter::once_with(|| binaries.iter().take_while(is_searched).take(4).find(opens_driver));
        let mut weak = None;
        for ((path, binary), mentions_driver) in
            roots.map(|(it, _)| (it, false)).chain(last_resort.flatten().map(|it| (it, true)))
        {
            let mut closure = self.closure(path, finding, None);
            closure.uses_driver = mentions_driver;
            if let Some(python) = &mut closure.python {
                python.folders = files.iter().map(|file| folder_of(&file.path).to_owned()).collect();
                python.folders.sort();
                python.folders.dedup();
            }
            // A library takes the search path of the module that links it.
            let linker = binaries.iter().find(|(_, other)| other.needed().any(|name| name == name_of(path)));
            let search = linker.map(|(path, other)| self.environment.search.of_dependency(path, &other.linking));
            closure.add(path, binary, search.as_ref().unwrap_or(&self.environment.search));
            closure.follow();
            closure.add_plugins();
            closure.consumer.requires.extend(closure.links.iter().cloned());
            finding.links.append(&mut closure.links);
            finding.rocm_build = finding.rocm_build.take().or(closure.rocm.as_deref().map(rocm));
            if self.inspector.depth == Depth::Full && !closure.consumer.kernels.is_empty() {
                let main = files.iter().filter(|file| is_variant(&file.path, path)).cloned();
                self.add_sides(&files, &main.collect::<Vec<_>>(), &mut closure, finding);
            }
            finding.loaded.append(&mut closure.loaded);
            match closure.finish().filter(|consumer| consumer.uses_cuda) {
                Some(consumer) if consumer.has_own_kernels() || consumer.relies_on.is_some() => {
                    finding.is_tool = self.is_only_libraries(&files);
                    return finding.consumer = Some(consumer);
                }
                other => weak = weak.or(other),
            }
        }
        if let Some(file) = (is_named && files.is_empty()).then(|| self.caller_of_driver()).flatten() {
            let mut closure = self.closure(&file, finding, None);
            closure.uses_driver = true;
            weak = closure.finish();
        }
        finding.is_tool = true;
        finding.consumer = weak;
    }

    /// Optional kernels lie in subpackages, or in smaller files. Of several builds of one file, a package loads that
    /// for the installed runtime and Python, and then one whose other libraries are there, such as those of FFmpeg.
    fn main_holder<'b>(&self, binaries: &'b [(&'b Path, Binary<'a>)]) -> Option<&'b (&'b Path, Binary<'a>)> {
        let holders = || binaries.iter().filter(|(_, binary)| binary.kernel_bytes() > 0);
        let rank = |(path, it): &&(&Path, Binary)| (Reverse(path.components().count()), it.kernel_bytes());
        let (main, _) = holders().max_by_key(rank)?;
        let builds = Vec::from_iter(holders().filter(|(path, _)| is_variant(path, main)));
        if let [only] = builds[..] {
            return Some(only);
        }
        let installed = self.inspector.nearest_toolkit(self.folder, None);
        let python = name_of(folder_of(self.folder)).replace("python", ".cpython-").replace("3.", "3") + "-";
        let Inspector { files, loader, .. } = self.inspector;
        let fit = |(path, binary): &&(&Path, Binary)| {
            let search = self.environment.search.of_dependency(path, &binary.linking);
            let others = binary.needed().filter(|name| !libraries::is_system(name) && !libraries::is_vendor(name));
            let lacking = others.filter(|name| loader.find(files, name.as_ref(), &search).is_none()).count();
            let digits: String = name_of(path).chars().filter(char::is_ascii_digit).collect();
            let release = installed.iter().flat_map(|it| [it.major.to_string(), it.to_string().replace('.', "")]);
            let is_for_runtime = release.filter(|release| digits.starts_with(release)).count();
            (is_for_runtime, name_of(path).contains(&python), Reverse(lacking), path == main)
        };
        builds.into_iter().max_by_key(fit)
    }

    /// The binaries that only some calls load: their kernels are notes, and the toolkit's libraries that they lack
    /// are limits.
    fn add_sides(&self, all: &[Found], main: &[Found], closure: &mut Closure, finding: &mut Finding) {
        let others: Vec<Found> =
            all.iter().filter(|it| main.iter().all(|main| main.path != it.path)).cloned().collect();
        for (path, binary) in self.open(&others) {
            if closure.consumer.kernels.iter().all(|kernels| kernels.file != path) {
                finding.sides.extend(binary.glimpse(path, self.inspector.gpus));
            }
            let search = self.environment.search.of_dependency(path, &binary.linking);
            let is_toolkits =
                |name: &&str| Component::of(name).is_some_and(|it| it.serves_some_calls() && it.stem != "cudnn");
            for name in binary.needed().filter(is_toolkits) {
                closure.open(&[name.to_owned()], path, std::slice::from_ref(&search), Need::SomeCalls);
            }
        }
        closure.follow();
    }
}

/// The major release in the names of the wheels that a package asks for, such as `nvidia-cublas-cu12`, if they agree.
fn required_release(requirements: &[Requirement], evidence: &Path) -> Option<Toolkit> {
    let major = |it: &Requirement| it.name.strip_prefix("nvidia_")?.rsplit_once("_cu")?.1.parse().ok();
    let majors = Vec::from_iter(requirements.iter().filter_map(major).collect::<BTreeSet<u32>>());
    let [major] = majors[..] else { return None };
    Some(Toolkit { major, minor: None, evidence: evidence.to_owned() })
}

/// Whether two files differ only in the digits of their names.
fn is_variant(left: &Path, right: &Path) -> bool {
    let letters = |path| name_of(path).chars().filter(|character| !character.is_ascii_digit());
    folder_of(left) == folder_of(right) && letters(left).eq(letters(right))
}

/// Settles what a package needs for some calls only, by the names in the script.
pub fn weigh_calls(missing: &mut [MissingLibrary], imports: Option<&Imports>) {
    for library in missing.iter_mut().filter(|library| matches!(library.need, Need::SomeCalls | Need::LikelyCalls)) {
        let names = || imports.iter().flat_map(|imports| &imports.names);
        if Component::of(&library.soname).is_some_and(|it| names().any(|name| it.is_suggested_by(name))) {
            library.need = if library.need == Need::SomeCalls { Need::LikelyCalls } else { Need::Always };
        }
    }
}
