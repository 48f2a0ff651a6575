//! Decides whom a verdict is about: one program, an interpreter's frameworks, or the image's main consumers of CUDA.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use super::files::{Files, Found, folder_of, name_of, nearness};
use super::frameworks::{self, Installation};
use super::kernels::Readings;
use super::labels::Labels;
use super::loader::{Loader, Search};
use super::programs::{Binary, Closure};
use super::survey::Survey;
use super::variables::Variables;
use super::{CompilerKind, Consumer, ConsumerKind, Depth, Facts, Remark, Toolkit, drivers, libraries, others};
use crate::format::elf::Contents;
use crate::format::fatbin::Version;
use crate::format::shebang::{self, Shebang};
use crate::image::Image;

const DEFAULT_TOOLKIT: &str = "/usr/local/cuda";
/// The most runtimes, and the most frameworks, that are examined.
const INSTALLATION_LIMIT: usize = 64;
/// Programs whose job is to start others.
const LAUNCHERS: &[&str] = &[
    "sh",
    "bash",
    "dash",
    "zsh",
    "env",
    "time",
    "timeout",
    "nice",
    "numactl",
    "taskset",
    "mpirun",
    "mpiexec",
    "srun",
    "nsys",
    "ncu",
    "conda",
    "micromamba",
];

/// What a command's first word stands for.
pub enum Command {
    /// Python, or a script for it, with the environment that it belongs to.
    Python {
        prefix: PathBuf,
    },
    /// A script or a launcher, which may start anything.
    Launcher(PathBuf),
    Binary(PathBuf),
    Absent,
}

pub struct Inspector<'a> {
    pub(super) files: Files<'a>,
    pub(super) variables: Variables,
    pub(super) loader: Loader,
    pub(super) survey: Survey,
    pub(super) depth: Depth,
    /// The capabilities that are asked about. A large library is read only until it has code for them.
    pub(super) gpus: &'a [Version],
    pub(super) readings: Readings,
    toolkits: Vec<Toolkit>,
    /// Names of `libcuda` that programs' own search paths lead to.
    linked_drivers: Mutex<Vec<PathBuf>>,
}

impl<'a> Inspector<'a> {
    pub fn new(image: &'a Image, depth: Depth, gpus: &'a [Version]) -> Inspector<'a> {
        let files = Files::new(&*image.tree);
        let variables = Variables::read(&files, image.oci_config.as_deref());
        let loader = Loader::read(&files, &variables);
        let survey = Survey::take(&files, &variables, &loader, depth);
        let (readings, toolkits, linked_drivers) = Default::default();
        let mut inspector =
            Inspector { files, variables, loader, survey, depth, gpus, readings, toolkits, linked_drivers };
        inspector.toolkits = inspector.find_toolkits();
        inspector
    }

    /// Short of a full inspection, frameworks are then known by their toolkits alone.
    pub fn skip_kernels(&mut self) {
        self.gpus = &[];
    }

    pub(super) fn labels(&self) -> Labels<'_> {
        Labels { files: &self.files, variables: &self.variables, survey: &self.survey }
    }

    /// Remembers the `libcuda` that a file's own search path leads to, if it leads to one.
    pub(super) fn notice_driver(&self, search: &Search) {
        let path = self.loader.find(&self.files, drivers::SONAME.as_ref(), search).map(|(path, _)| path);
        self.linked_drivers.lock().unwrap_or_else(PoisonError::into_inner).extend(path);
    }

    /// The runtimes in the image. Labels count only where there is none.
    fn find_toolkits(&self) -> Vec<Toolkit> {
        let mut seen = HashSet::new();
        let runtimes = self.survey.named(libraries::is_runtime).filter_map(|path| self.files.file(path));
        let runtimes = runtimes.filter(|file| seen.insert(file.node)).take(INSTALLATION_LIMIT);
        let mut toolkits: Vec<Toolkit> = runtimes.filter_map(|file| self.labels().runtime(&file)).collect();
        // A soname that was copied beside its library, and not linked, is no second toolkit.
        let exact: Vec<Toolkit> = toolkits.iter().filter(|toolkit| toolkit.minor.is_some()).cloned().collect();
        let is_beside =
            |a: &Toolkit, b: &Toolkit| a.major == b.major && folder_of(&a.evidence) == folder_of(&b.evidence);
        toolkits.retain(|toolkit| toolkit.minor.is_some() || !exact.iter().any(|other| is_beside(toolkit, other)));
        if toolkits.is_empty() {
            toolkits = self.labels().all();
        }
        let compiler = || self.survey.named(libraries::is_nvrtc).find_map(|path| self.files.file(path));
        let compiler = || self.labels().compiler(CompilerKind::Nvrtc, &compiler()?, self.depth);
        if toolkits.is_empty() { Vec::from_iter(compiler().map(|compiler| compiler.toolkit)) } else { toolkits }
    }

    /// The toolkit that lies closest to `file`. Among equals it is the one that the image makes its default.
    pub(super) fn nearest_toolkit(&self, file: &Path, major: Option<u32>) -> Option<Toolkit> {
        let candidates = self.toolkits.iter().filter(|toolkit| major.is_none_or(|major| toolkit.major == major));
        // Sharing only `/usr/local` or `/opt` says nothing.
        candidates.max_by_key(|toolkit| (nearness(&toolkit.evidence, file).max(3), self.is_default(toolkit))).cloned()
    }

    fn is_default(&self, toolkit: &Toolkit) -> bool {
        self.files.folder(DEFAULT_TOOLKIT).is_some_and(|default| toolkit.evidence.starts_with(default.path))
    }

    fn find_program(&self, name: &OsStr) -> Option<(PathBuf, Found)> {
        let open = |path: PathBuf| self.files.file(&path).map(|file| (path, file));
        if name.as_bytes().contains(&b'/') {
            return open(Path::new("/").join(name));
        }
        self.variables.folders("PATH").find_map(|folder| open(folder.join(name)))
    }

    /// Looks a name without a slash up on the image's `PATH`.
    pub fn command(&self, name: &OsStr) -> Command {
        let Some((path, file)) = self.find_program(name) else { return Command::Absent };
        // A virtual environment's Python is a link to the system's, so its own path is what counts.
        let python = |path: &Path| Command::Python { prefix: folder_of(folder_of(path)).to_owned() };
        if is_python(&path) {
            return python(&path);
        }
        if LAUNCHERS.contains(&name_of(&path)) {
            return Command::Launcher(path);
        }
        let start = self.files.contents(&file).and_then(|contents| contents.read_some(0, shebang::LONGEST).ok());
        let line = start.as_deref().and_then(Shebang::parse);
        if line.is_none() && name_of(&path).ends_with(".py") {
            return self.default_python().map_or(Command::Launcher(path), |prefix| Command::Python { prefix });
        }
        let Some(line) = line else { return Command::Binary(file.path) };
        let interpreter = line.words().find(|word| is_python(Path::new(word))).and_then(|word| self.find_program(word));
        interpreter.map_or(Command::Launcher(path), |(path, _)| python(&path))
    }

    /// The prefix of the Python on the image's `PATH`.
    fn default_python(&self) -> Option<PathBuf> {
        let (path, _) = ["python", "python3"].iter().find_map(|name| self.find_program(name.as_ref()))?;
        Some(folder_of(folder_of(&path)).to_owned())
    }

    /// The facts of a compiled program in the image, or `None` if it is no ELF file.
    pub fn program(&self, path: &Path) -> Option<Facts> {
        self.binary(path, self.files.contents(&self.files.file(path)?)?)
    }

    /// The same for a program on the host, which loads the image's libraries.
    pub fn host_program(&self, path: &Path, file: &File) -> Option<Facts> {
        self.binary(path, Contents::of_file(file).ok()?)
    }

    fn binary(&self, path: &Path, contents: Contents) -> Option<Facts> {
        let consumers = Closure::of_binary(self, path, &Binary::open(path, contents)?).into_iter().collect();
        Some(self.complete(Facts { consumers, is_about_program: true, ..Facts::default() }))
    }

    /// The facts of the image's main consumers, or of those in the Python environment at `prefix`.
    pub fn image(&self, prefix: Option<&Path>) -> Facts {
        let mut facts = Facts::default();
        let found =
            self.survey.packages.iter().flat_map(|folder| frameworks::find(&self.files, folder, &mut facts.remarks));
        let installations: Vec<Installation> = found.take(INSTALLATION_LIMIT).collect();
        let environment = prefix.map(Path::to_owned).or_else(|| self.default_python()).map(|it| self.environment(&it));
        let is_seen = |path: &Path| environment.iter().flatten().any(|folder| path.starts_with(folder));
        let (seen, unseen): (Vec<_>, Vec<_>) = installations.iter().partition(|it| is_seen(&it.packages));
        let is_confined = prefix.is_some() && self.survey.packages.iter().any(|folder| is_seen(folder));
        let (main, rest) = if seen.is_empty() && !is_confined { (unseen, seen) } else { (seen, unseen) };
        facts.are_alternatives = main.iter().any(|it| it.packages != main[0].packages && !is_seen(&it.packages));
        facts.consumers = main.iter().map(|installation| installation.examine(self)).collect();
        facts.minor_consumers = rest.iter().map(|installation| installation.examine(self)).collect();
        let is_full = self.depth == Depth::Full;
        if facts.consumers.is_empty() && is_full {
            others::add_consumers(self, &mut facts, |path| !is_confined || is_seen(path));
        }
        // An environment with a framework for the CPU has no use for CUDA. Any other may use the system's.
        let is_for_cpu = is_confined && facts.remarks.iter().any(|remark| is_seen(&remark.file));
        if facts.consumers.is_empty() && !(is_for_cpu && is_full) {
            let is_within_reach =
                |path: &Path| !(is_confined && is_full) || is_seen(path) || !self.is_in_environment(path);
            self.add_toolkits(&mut facts, is_within_reach);
        }
        if is_full && !is_confined {
            others::add_minor_consumers(self, &mut facts);
        }
        self.complete(facts)
    }

    /// The folders from which the Python of `prefix` imports.
    fn environment(&self, prefix: &Path) -> Vec<PathBuf> {
        let mut folders: Vec<PathBuf> = self.variables.folders("PYTHONPATH").map(Path::to_owned).collect();
        let configuration = self.files.text(prefix.join("pyvenv.cfg")).unwrap_or_default().replace(' ', "");
        let mut prefixes = vec![prefix];
        if configuration.contains("include-system-site-packages=true") || prefix == "/" || prefix == "/usr" {
            prefixes.extend(["/usr", "/usr/local"].map(Path::new));
            let home = configuration.lines().find_map(|line| line.strip_prefix("home="));
            prefixes.extend(home.map(|home| folder_of(Path::new(home))));
        }
        folders.extend(prefixes.iter().flat_map(|prefix| [prefix.join("lib"), prefix.join("lib64")]));
        folders.iter().filter_map(|folder| Some(self.files.folder(folder)?.path)).collect()
    }

    fn is_in_environment(&self, path: &Path) -> bool {
        let is_conda = |folder: &Path| self.files.folder(folder.join("conda-meta")).is_some();
        self.survey.is_in_packages(path) || path.ancestors().any(is_conda)
    }

    /// An image with no program of its own is judged by its toolkits.
    fn add_toolkits(&self, facts: &mut Facts, is_within_reach: impl Fn(&Path) -> bool) {
        let has_default = self.toolkits.iter().any(|toolkit| self.is_default(toolkit));
        facts.are_alternatives = true;
        for toolkit in self.toolkits.iter().filter(|toolkit| is_within_reach(&toolkit.evidence)) {
            let consumer = Consumer {
                kind: ConsumerKind::Toolkit,
                name: "the toolkit".into(),
                file: toolkit.evidence.clone(),
                toolkit: Some(toolkit.clone()),
                has_runtime: true,
                ..Consumer::default()
            };
            if has_default && !self.is_default(toolkit) {
                facts.minor_consumers.push(consumer);
                continue;
            }
            let mut closure = Closure::new(self, consumer);
            let beside =
                self.survey.named(libraries::is_core).filter(|it| folder_of(it) == folder_of(&toolkit.evidence));
            let mut seen = HashSet::new();
            for file in beside.filter_map(|path| self.files.file(path)).filter(|file| seen.insert(file.node)) {
                closure.add_vendor_file(file);
            }
            facts.consumers.push(closure.consumer);
        }
        // NVIDIA's other libraries have a runtime built in, but their names do not give its release.
        let library = self.survey.named(libraries::is_core).find(|path| is_within_reach(path));
        if let Some(file) = library.filter(|_| self.toolkits.is_empty()) {
            let name = name_of(file).to_owned();
            facts.consumers.push(Consumer {
                kind: ConsumerKind::Toolkit,
                name,
                file: file.clone(),
                ..Consumer::default()
            });
        }
    }

    fn complete(&self, mut facts: Facts) -> Facts {
        let linked = self.linked_drivers.lock().unwrap_or_else(PoisonError::into_inner);
        let names = self.survey.named(libraries::is_libcuda).chain(linked.iter());
        facts.drivers = drivers::examine(&self.files, &self.variables, names);
        facts.toolkits = self.toolkits.clone();
        let used =
            facts.consumers.iter().chain(&facts.minor_consumers).filter_map(|consumer| consumer.toolkit.as_ref());
        for toolkit in used {
            if !facts.toolkits.contains(toolkit) {
                facts.toolkits.push(toolkit.clone());
            }
        }
        if self.depth == Depth::Full && !facts.consumers.is_empty() {
            facts.remarks.extend(drivers::unmet_needs(&self.files, &self.loader));
        }
        facts.damage = self.files.damage();
        if self.survey.is_cut_short {
            facts.damage.push(Remark { file: "/".into(), text: "the image has too many files to look at all".into() });
        }
        facts
    }
}

fn is_python(path: &Path) -> bool {
    let version = name_of(path).strip_prefix("python");
    version
        .is_some_and(|version| version.chars().all(|character| character.is_ascii_digit() || ".t".contains(character)))
}
