//! Decides whom a verdict is about: one program, an interpreter's frameworks, or the image's main users of CUDA.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use super::files::{Files, Found, folder_of, name_of, nearness};
use super::frameworks::{self, Installation};
use super::labels::Labels;
use super::loader::Loader;
use super::programs::{Binary, Closure};
use super::survey::Survey;
use super::variables::Variables;
use super::{Depth, Facts, Remark, Toolkit, User, UserKind, drivers, libraries, others};
use crate::format::elf::Contents;
use crate::format::fatbin::Version;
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
        let (toolkits, linked_drivers) = Default::default();
        let mut inspector = Inspector { files, variables, loader, survey, depth, gpus, toolkits, linked_drivers };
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

    pub(super) fn notice_driver(&self, path: Option<PathBuf>) {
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
        if toolkits.is_empty() { self.labels().all() } else { toolkits }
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
        let start = self.files.contents(&file).and_then(|contents| contents.read_some(0, 256).ok()).unwrap_or_default();
        let Some(line) = start.strip_prefix(b"#!").and_then(|rest| rest.split(|&byte| byte == b'\n').next()) else {
            return Command::Binary(file.path);
        };
        let mut words = line.split(u8::is_ascii_whitespace).map(OsStr::from_bytes);
        let interpreter = words.find(|word| is_python(Path::new(word))).and_then(|word| self.find_program(word));
        interpreter.map_or(Command::Launcher(path), |(path, _)| python(&path))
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
        let users = Closure::of_binary(self, path, &Binary::open(path, contents)?).into_iter().collect();
        Some(self.complete(Facts { users, is_about_program: true, ..Facts::default() }))
    }

    /// The facts of the image's main users, or of those in the Python environment at `prefix`.
    pub fn image(&self, prefix: Option<&Path>) -> Facts {
        let mut facts = Facts::default();
        let found =
            self.survey.packages.iter().flat_map(|folder| frameworks::find(&self.files, folder, &mut facts.remarks));
        let installations: Vec<Installation> = found.take(INSTALLATION_LIMIT).collect();
        let default_prefix = || match ["python", "python3"].map(|name| self.command(name.as_ref())) {
            [Command::Python { prefix }, _] | [_, Command::Python { prefix }] => Some(prefix),
            _ => None,
        };
        let environment = prefix.map(Path::to_owned).or_else(default_prefix).map(|prefix| self.environment(&prefix));
        let is_seen = |path: &Path| environment.iter().flatten().any(|folder| path.starts_with(folder));
        let (seen, unseen): (Vec<_>, Vec<_>) = installations.iter().partition(|it| is_seen(&it.packages));
        let is_confined = prefix.is_some() && self.survey.packages.iter().any(|folder| is_seen(folder));
        let (main, rest) = if seen.is_empty() && !is_confined { (unseen, seen) } else { (seen, unseen) };
        facts.are_alternatives = main.iter().any(|it| it.packages != main[0].packages && !is_seen(&it.packages));
        facts.users = main.iter().map(|installation| installation.examine(self)).collect();
        facts.bystanders = rest.iter().map(|installation| installation.examine(self)).collect();
        if self.depth == Depth::Full {
            let is_eligible = |user: &User| !is_confined || is_seen(&user.file);
            others::add(self, &installations, &mut facts, is_eligible);
        }
        if facts.users.is_empty() && !(is_confined && self.depth == Depth::Full) {
            self.add_toolkits(&mut facts);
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

    /// An image with no program of its own is judged by its toolkits.
    fn add_toolkits(&self, facts: &mut Facts) {
        let has_default = self.toolkits.iter().any(|toolkit| self.is_default(toolkit));
        facts.are_alternatives = true;
        for toolkit in &self.toolkits {
            let user = User {
                kind: UserKind::Toolkit,
                name: "the toolkit".into(),
                file: toolkit.evidence.clone(),
                toolkit: Some(toolkit.clone()),
                has_runtime: true,
                ..User::default()
            };
            if has_default && !self.is_default(toolkit) {
                facts.bystanders.push(user);
                continue;
            }
            let mut closure = Closure::new(self, user);
            let beside =
                self.survey.named(libraries::is_core).filter(|it| folder_of(it) == folder_of(&toolkit.evidence));
            let mut seen = HashSet::new();
            for file in beside.filter_map(|path| self.files.file(path)).filter(|file| seen.insert(file.node)) {
                closure.add_vendor_file(file);
            }
            facts.users.push(closure.user);
        }
    }

    fn complete(&self, mut facts: Facts) -> Facts {
        let linked = self.linked_drivers.lock().unwrap_or_else(PoisonError::into_inner);
        let names = self.survey.named(libraries::is_libcuda).chain(linked.iter());
        facts.drivers = drivers::examine(&self.files, &self.variables, names);
        facts.toolkits = self.toolkits.clone();
        let used = facts.users.iter().chain(&facts.bystanders).filter_map(|user| user.toolkit.as_ref());
        for toolkit in used {
            if !facts.toolkits.contains(toolkit) {
                facts.toolkits.push(toolkit.clone());
            }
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
