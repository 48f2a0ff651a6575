//! Follows a job's imports through the user's own modules, and those of an installed package through its files.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::path::{Path, PathBuf};

use super::environment::Environment;
use crate::cuda::inspect::files::{Files, folder_of, name_of};
use crate::cuda::inspect::python::Entry;
use crate::format::python::{Place, Source};

/// With these, a script changes `sys.path`.
const CHANGES_THE_PATH: &[&str] = &["insert", "append", "addsitedir"];
/// With these a script runs code that its imports do not show.
pub const RUNS_OTHER_CODE: &[&str] =
    &["subprocess", "Popen", "system", "CDLL", "LoadLibrary", "runpy", "exec", "execv"];
const ADDED_PATH_LIMIT: usize = 8;
/// NVIDIA's wheels all install below this name, so it is no package, and each of its folders is one.
pub const SHARED_NAME: &str = "nvidia";

/// What the user's own code asks for.
#[derive(Default)]
pub struct Imports {
    /// Dotted names that are not the user's or Python's own, each with whether it is sure to be imported and by whom.
    pub modules: BTreeMap<String, (bool, PathBuf)>,
    /// Compiled modules of the user's own, likewise.
    pub extensions: BTreeMap<PathBuf, bool>,
    /// Every name that the code uses.
    pub names: BTreeSet<String>,
    /// It imports by computed names, or has more files than are read.
    pub is_incomplete: bool,
}

struct Module {
    file: PathBuf,
    source: Source,
    /// For each import: the user's files that it runs, or nothing if it is not theirs.
    targets: Vec<Vec<PathBuf>>,
    is_sure: bool,
}

impl Imports {
    pub fn of(
        files: &Files,
        environment: &Environment,
        entries: &[Entry],
        directory: &Path,
        may_read: impl Fn(usize) -> bool,
    ) -> Imports {
        let (mut folders, mut pending) = (environment.own.clone(), VecDeque::new());
        for entry in entries {
            let (file, text) = match entry {
                Entry::Script(file) => (file.clone(), files.text(file).unwrap_or_default()),
                Entry::Module(module) => (directory.join("-m"), format!("import {module}.__main__")),
                Entry::Code(code) => (directory.join("-c"), code.clone()),
            };
            folders.insert(0, folder_of(&file).to_owned());
            pending.push_back((file, Some(text)));
        }
        let (mut imports, mut modules) = (Imports::default(), Vec::<Module>::new());
        let mut seen: BTreeSet<PathBuf> = pending.iter().map(|(file, _)| file.clone()).collect();
        let mut mains = seen.clone();
        while let Some((file, text)) = pending.pop_front() {
            if !may_read(modules.len()) {
                imports.is_incomplete = true;
                break;
            }
            let is_sure = text.is_some();
            let text = text.or_else(|| files.text(&file)).unwrap_or_default();
            let source = if mains.contains(&file) { Source::parse(&text) } else { Source::parse_imported(&text) };
            for path in source.added_paths.iter().take(ADDED_PATH_LIMIT) {
                let places = [directory, folder_of(&file)].map(|base| files.folder(base.join(path)));
                let new: Vec<_> = places.into_iter().flatten().map(|it| it.path).collect();
                folders.extend(new.into_iter().filter(|it| !environment.installed.contains(it)));
            }
            imports.is_incomplete |= source.has_computed_import;
            imports.names.extend(source.names.iter().map(|(name, _)| name.clone()));
            if is_sure && imports.changes_the_path() {
                // The usual change adds the project's top, or its `src`.
                let near = folder_of(&file).ancestors().take(3).flat_map(|it| [it.to_owned(), it.join("src")]);
                folders.extend(near);
            }
            let find = |module: &str| match module.trim_start_matches('.') {
                _ if module.starts_with('.') => relative(files, &file, module),
                // The script's folder comes before Python's own.
                _ if is_standard(top(module)) => on_the_way(files, &folders[0], module),
                _ => {
                    let mut found = folders.iter().map(|folder| on_the_way(files, folder, module));
                    found.find(|files| !files.is_empty()).unwrap_or_default()
                }
            };
            let targets: Vec<_> = source.imports.iter().map(|import| find(&import.module)).collect();
            if name_of(&file) == "-m" {
                mains.extend(targets.iter().flatten().cloned());
            }
            let new = targets.iter().flatten().filter(|file| seen.insert(file.to_path_buf()));
            pending.extend(new.map(|file| (file.clone(), None)));
            if source.names.iter().any(|(name, _)| RUNS_OTHER_CODE.contains(&name.as_str())) {
                let find =
                    |script| [directory, folder_of(&file)].into_iter().find_map(|it| files.file(it.join(script)));
                for script in source.named_scripts.iter().filter_map(find).filter(|it| seen.insert(it.path.clone())) {
                    folders.push(folder_of(&script.path).to_owned());
                    mains.insert(script.path.clone());
                    pending.push_back((script.path, None));
                }
            }
            modules.push(Module { file, source, targets, is_sure });
        }
        let called = settle(&mut modules);
        for Module { file, source, targets, is_sure } in &modules {
            for (import, _) in source.imports.iter().zip(targets).filter(|(_, own)| own.is_empty()) {
                let is_sure = *is_sure && runs(&import.place, &called);
                let is_installed = environment.folder_with(files, top(&import.module)).is_some();
                if import.module.starts_with('.') || is_standard(top(&import.module)) {
                    continue;
                }
                let mut compiled = folders.iter().take(1).filter(|_| !is_installed);
                match compiled.find_map(|folder| extension(files, folder, top(&import.module))) {
                    Some(extension) => *imports.extensions.entry(extension).or_default() |= is_sure,
                    None => imports.modules.entry(import.module.clone()).or_insert((false, file.clone())).0 |= is_sure,
                }
            }
        }
        imports
    }

    pub fn changes_the_path(&self) -> bool {
        self.uses(&["sys", "site"]) && self.uses(&["path", "addsitedir"]) && self.uses(CHANGES_THE_PATH)
    }

    pub fn uses(&self, names: &[&str]) -> bool {
        names.iter().any(|name| self.names.contains(*name))
    }
}

fn runs(place: &Place, called: &BTreeSet<String>) -> bool {
    !place.is_conditional && place.function.as_ref().is_none_or(|function| called.contains(function))
}

/// Marks the modules that are sure to be imported, and returns the names that are sure to be used. A function is taken
/// to run if code that runs names it.
fn settle(modules: &mut [Module]) -> BTreeSet<String> {
    let indices: HashMap<PathBuf, usize> = modules.iter().map(|module| module.file.clone()).zip(0..).collect();
    let mut called = BTreeSet::new();
    // Each round goes one call deeper.
    for _ in 0..32 {
        let before = (called.len(), modules.iter().filter(|module| module.is_sure).count());
        let mut reached = Vec::new();
        for Module { source, targets, .. } in modules.iter().filter(|module| module.is_sure) {
            let used = source.names.iter().filter(|(name, place)| runs(place, &called) && !called.contains(name));
            called.extend(used.map(|(name, _)| name.clone()).collect::<Vec<_>>());
            let run = source.imports.iter().zip(targets).filter(|(import, _)| runs(&import.place, &called));
            reached.extend(run.flat_map(|(_, files)| files).filter_map(|file| indices.get(file)));
        }
        reached.into_iter().for_each(|&index: &usize| modules[index].is_sure = true);
        if before == (called.len(), modules.iter().filter(|module| module.is_sure).count()) {
            break;
        }
    }
    called
}

/// The other packages that importing these modules of an installed one imports, each with whether that is sure; and
/// how many files were read.
pub fn of_package(
    files: &Files,
    folder: &Path,
    modules: &[String],
    may_read: impl Fn(usize) -> bool,
) -> (BTreeMap<String, bool>, usize) {
    let first = modules.iter().flat_map(|module| on_the_way(files, folder, module));
    let mut pending: VecDeque<(PathBuf, bool)> = first.map(|file| (file, true)).collect();
    let (mut seen, mut others) = (BTreeSet::new(), BTreeMap::new());
    while let Some((file, is_sure)) = pending.pop_front().filter(|_| may_read(seen.len())) {
        if !seen.insert(file.clone()) {
            continue;
        }
        let source = Source::parse(&files.text(&file).unwrap_or_default());
        for import in source.imports.iter().filter(|import| import.place.function.is_none()) {
            let (module, is_sure) = (&import.module, is_sure && !import.place.is_conditional);
            if module.starts_with('.') {
                pending.extend(relative(files, &file, module).into_iter().map(|file| (file, is_sure)));
            } else if modules.iter().any(|own| package_of(own) == package_of(module)) {
                pending.extend(on_the_way(files, folder, module).into_iter().map(|file| (file, is_sure)));
            } else if !is_standard(top(module)) {
                *others.entry(module.clone()).or_default() |= is_sure;
            }
        }
    }
    (others, seen.len())
}

pub fn top(module: &str) -> &str {
    module.split('.').next().unwrap_or_default()
}

/// `a` for `a.b.c`, and `nvidia.dali` for `nvidia.dali.fn`.
pub fn package_of(module: &str) -> &str {
    let dots = usize::from(top(module) == SHARED_NAME);
    module.match_indices('.').nth(dots).map_or(module, |(end, _)| &module[..end])
}

fn is_standard(module: &str) -> bool {
    static NAMES: std::sync::LazyLock<BTreeSet<&str>> = std::sync::LazyLock::new(|| {
        include_str!("../data/standard-modules.txt").lines().skip(1).flat_map(str::split_whitespace).collect()
    });
    module.starts_with("__") || NAMES.contains(module)
}

/// The files that importing a dotted name from a folder runs: each package's `__init__.py`, then the module.
fn on_the_way(files: &Files, folder: &Path, module: &str) -> Vec<PathBuf> {
    let (mut folder, mut found) = (folder.to_owned(), Vec::new());
    for part in module.split('.').filter(|part| !part.is_empty()) {
        let package = files.folder(folder.join(part));
        let start = package.as_ref().and_then(|package| files.file(package.path.join("__init__.py")));
        let is_package = start.is_some();
        let file = start.or_else(|| files.file(folder.join(format!("{part}.py"))));
        let is_last = file.is_some() && !is_package;
        found.extend(file.map(|file| file.path));
        match package {
            Some(package) if !is_last => folder = package.path,
            _ => break,
        }
    }
    found
}

fn relative(files: &Files, importer: &Path, module: &str) -> Vec<PathBuf> {
    let name = module.trim_start_matches('.');
    importer.ancestors().nth(module.len() - name.len()).map(|it| on_the_way(files, it, name)).unwrap_or_default()
}

/// A compiled module beside the user's script.
fn extension(files: &Files, folder: &Path, module: &str) -> Option<PathBuf> {
    let paths = files.listing(folder).iter().map(|name| folder.join(name)).collect::<Vec<_>>();
    paths.into_iter().find(|path| name_of(path).ends_with(".so") && top(name_of(path)) == module)
}
