//! The folders from which one Python imports, and the packages in them.

use std::path::{Path, PathBuf};

use super::imports::SHARED_NAME;
use super::known::Known;
use crate::cuda::inspect::files::{Files, folder_of, name_of};
use crate::cuda::inspect::loader::Search;
use crate::cuda::inspect::programs::Binary;
use crate::cuda::inspect::variables::Variables;
use crate::format::python::Source;

const FOLDER_LIMIT: usize = 64;

#[derive(Clone)]
pub struct Environment {
    /// Folders of the user's own modules, free of links.
    pub own: Vec<PathBuf>,
    /// Folders of installed packages, free of links, in the order of the search.
    pub installed: Vec<PathBuf>,
    pub variables: Variables,
    /// The interpreter's, which every module inherits.
    pub search: Search,
    /// Something may provide modules from elsewhere.
    pub is_open: bool,
}

impl Environment {
    pub fn of_interpreter(files: &Files, interpreter: &Path, variables: &Variables, directory: &Path) -> Environment {
        let file = files.file(interpreter);
        let real = file.as_ref().map_or(interpreter, |file| &file.path);
        let prefix = folder_of(folder_of(interpreter));
        let configuration = files.text(prefix.join("pyvenv.cfg")).map(|text| text.replace(' ', ""));
        let version = Some(name_of(real)).filter(|name| name.contains('.'));
        let of_prefix = |prefix: &Path| match prefix.to_str() {
            Some("/" | "/usr") => {
                ["/usr/local", "/usr"].iter().flat_map(|it| sites(files, it.as_ref(), version)).collect()
            }
            _ => sites(files, prefix, version),
        };
        let mut installed: Vec<PathBuf> = of_prefix(prefix);
        let is_isolated = configuration.as_ref().is_some_and(|it| !it.contains("include-system-site-packages=true"));
        if !is_isolated {
            let before = if configuration.is_some() { installed.len() } else { 0 };
            if configuration.is_some() || installed.is_empty() {
                installed.extend(of_prefix(folder_of(folder_of(real))));
            }
            if let (Some(version), "") = (version, variables.value("PYTHONNOUSERSITE")) {
                let home = || Some(variables.folders("HOME").next()?.join(".local"));
                let base = variables.folders("PYTHONUSERBASE").next().map(Path::to_owned).or_else(home);
                let user = base.and_then(|base| files.folder(base.join("lib").join(version).join("site-packages")));
                installed.splice(before..before, user.map(|folder| folder.path));
            }
        }
        let mut environment = Environment::of_folders(files, installed, variables, directory);
        let binary = file.and_then(|file| Some((Binary::links_of(files.contents(&file)?)?, file.path)));
        if let Some((binary, path)) = binary {
            environment.search = environment.search.of_dependency(&path, &binary.linking);
        }
        environment
    }

    pub fn of_folders(files: &Files, sites: Vec<PathBuf>, variables: &Variables, directory: &Path) -> Environment {
        let (mut added, mut is_open) = (Vec::new(), !variables.is_known("PYTHONPATH"));
        for site in &sites {
            for name in files.listing(site).iter() {
                let text = || files.text(site.join(name)).unwrap_or_default();
                if name.ends_with(".pth") {
                    let text = text();
                    let is_path =
                        |line: &&str| !line.is_empty() && !line.starts_with('#') && !line.starts_with("import");
                    added.extend(text.lines().filter(is_path).take(FOLDER_LIMIT).map(|line| site.join(line.trim())));
                    let is_code = |line: &&str| line.starts_with("import") && line.contains("sys.path");
                    for line in text.lines().filter(is_code).take(FOLDER_LIMIT) {
                        let folders = added_by_code(files, site, line);
                        is_open |= folders.is_empty();
                        added.extend(folders);
                    }
                } else if name.starts_with("__editable__") && name.ends_with(".py") {
                    let text = text();
                    let mapping = text.lines().find(|line| line.starts_with("MAPPING")).unwrap_or_default();
                    let paths = mapping.split('\'').filter(|word| word.starts_with('/')).take(FOLDER_LIMIT);
                    added.extend(paths.map(|path| folder_of(path.as_ref()).to_owned()));
                }
                is_open |= name.ends_with(".egg") || name.starts_with("_editable") || name.starts_with("__editable__");
            }
        }
        let (mut own, mut installed) = (Vec::new(), Vec::new());
        let first = variables.entries("PYTHONPATH").map(|entry| directory.join(entry));
        for folder in first.chain(sites.clone()).chain(added).filter_map(|it| files.folder(it)).take(FOLDER_LIMIT) {
            let is_recorded = |name: &String| name.ends_with(".dist-info") || Known::owner(name).is_some();
            let is_site = name_of(&folder.path).ends_with("-packages")
                || sites.iter().any(|site| folder.path.starts_with(site))
                || files.listing(&folder.path).iter().any(is_recorded);
            let list = if is_site { &mut installed } else { &mut own };
            if !list.contains(&folder.path) {
                list.push(folder.path);
            }
        }
        Environment { own, installed, variables: variables.clone(), search: Search::of_process(variables), is_open }
    }

    /// The folder of packages that has one.
    pub fn folder_with(&self, files: &Files, package: &str) -> Option<&Path> {
        self.installed.iter().find(|folder| !entries_of(files, folder, package).is_empty()).map(PathBuf::as_path)
    }
}

/// The folders that a line of code in a `.pth` file puts on the path: they lie beside it, or in a package that it imports.
fn added_by_code(files: &Files, site: &Path, line: &str) -> Vec<PathBuf> {
    let source = Source::parse(line);
    let imported = source.imports.iter().take(FOLDER_LIMIT).map(|import| site.join(&import.module));
    let bases = Vec::from_iter(imported.chain([site.to_owned()]));
    let find = |path: &String| bases.iter().find_map(|base| Some(files.folder(base.join(path))?.path));
    source.added_paths.iter().filter(|path| !path.is_empty()).take(FOLDER_LIMIT).filter_map(find).collect()
}

/// The folder or the files that are a package.
pub fn entries_of(files: &Files, folder: &Path, package: &str) -> Vec<PathBuf> {
    let (folder, module) = match package.split_once('.') {
        Some((shared, module)) => (folder.join(shared), module),
        None => (folder.to_owned(), package),
    };
    files.listing(&folder).iter().filter(|name| module_of(name) == Some(module)).map(|it| folder.join(it)).collect()
}

/// An installation's folders of packages: those of one version of Python, if it has any.
fn sites(files: &Files, prefix: &Path, version: Option<&str>) -> Vec<PathBuf> {
    let of_version = |python: &str| -> Vec<PathBuf> {
        let folders = ["lib", "lib64"].map(|lib| prefix.join(lib).join(python));
        let paths = folders.iter().flat_map(|it| [it.join("site-packages"), it.join("dist-packages")]);
        paths.filter_map(|path| Some(files.folder(path)?.path)).collect()
    };
    let mut folders = version.map(of_version).unwrap_or_default();
    if folders.is_empty() && (version.is_none() || !prefix.starts_with("/usr")) {
        folders.extend((6..20).rev().flat_map(|minor| of_version(&format!("python3.{minor}"))));
    }
    folders.extend(of_version("python3"));
    folders
}

/// The module that an entry of a folder of packages is: `a` for `a`, `a.py` and `a.abi3.so`.
pub fn module_of(entry: &str) -> Option<&str> {
    let (module, rest) = entry.split_once('.').unwrap_or((entry, ""));
    let is_module = rest.is_empty() || rest == "py" || rest == "so" || rest.ends_with(".so");
    (is_module && !module.contains('-') && !["bin", "share", "include", "__pycache__"].contains(&module))
        .then_some(module)
}

/// The packages in a folder of them. The wheels of the toolkit have no Python, and are none.
pub fn packages_in(files: &Files, folder: &Path) -> Vec<String> {
    let (names, shared) = (files.listing(folder), folder.join(SHARED_NAME));
    let own = names.iter().filter_map(|name| module_of(name)).filter(|module| *module != SHARED_NAME);
    let has_python =
        |name: &String| files.file(shared.join(name).join("__init__.py")).is_some_and(|it| it.attributes.size > 0);
    let members = files.names(&shared).into_iter().filter(has_python).map(|name| format!("{SHARED_NAME}.{name}"));
    own.map(str::to_owned).chain(members).collect()
}
