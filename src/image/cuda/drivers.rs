//! Copies of the driver in an image: stubs, leftovers and forward-compatibility libraries.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::files::{Files, Found, folder_of, name_of};
use super::variables::Variables;
use super::{DriverCopy, DriverKind, Support, labels, libraries};
use crate::format::elf::Elf;

pub const SONAME: &str = "libcuda.so.1";
const NOTE_SECTION: &str = ".note.cuda.fwd_compatibility";
/// The parts of the driver that libcuda opens by a short soname. It names the others by their full version.
const COMPANIONS: &[&str] = &["libnvidia-ptxjitcompiler.so.1", "libnvidia-nvvm.so.4", "libcudadebugger.so.1"];
const COPY_LIMIT: usize = 32;

/// `paths` are names of `libcuda`. Those that lead to one file make one copy.
pub fn examine<'a>(files: &Files, variables: &Variables, paths: impl Iterator<Item = &'a PathBuf>) -> Vec<DriverCopy> {
    let mut by_file: BTreeMap<PathBuf, (Found, bool)> = BTreeMap::new();
    for (path, file) in paths.filter_map(|path| Some((path, files.file(path)?))) {
        by_file.entry(file.path.clone()).or_insert((file, false)).1 |= name_of(path) == SONAME;
    }
    let copies = by_file.into_values().take(COPY_LIMIT);
    copies.map(|(file, is_loadable)| examine_copy(files, variables, file, is_loadable)).collect()
}

fn examine_copy(files: &Files, variables: &Variables, file: Found, is_loadable: bool) -> DriverCopy {
    let folder = folder_of(&file.path);
    let version = Some(libraries::version(name_of(&file.path))).filter(|version| version.contains('.'));
    let is_compat = folder.ancestors().take(2).any(|folder| name_of(folder).contains("compat"));
    let kind = match version {
        Some(_) if is_compat => DriverKind::Compat(support(files, variables, &file)),
        Some(_) if file.attributes.size > 0 => DriverKind::Stale,
        // A real driver has tens of megabytes.
        None if file.attributes.size > 1 << 20 => DriverKind::Stale,
        _ => DriverKind::Stub,
    };
    let mut libraries = Vec::new();
    if is_loadable || is_compat {
        libraries.push((SONAME.to_owned(), file.path.clone()));
        libraries.extend(version.into_iter().flat_map(|version| companions(files, folder, version, is_compat)));
    }
    DriverCopy { kind, version: version.map(str::to_owned), file: file.path, libraries }
}

/// The other libraries of one driver version, by soname. Only a compat folder is small enough to list.
fn companions(files: &Files, folder: &Path, version: &str, is_compat: bool) -> Vec<(String, PathBuf)> {
    let full_name = |soname: &str| format!("lib{}.so.{version}", libraries::stem(soname).unwrap_or_default());
    let names = if is_compat { files.names(folder) } else { COMPANIONS.iter().map(|name| full_name(name)).collect() };
    let library = |name: String| {
        let file = files.file(folder.join(&name))?;
        let soname = COMPANIONS.iter().find(|soname| full_name(soname) == name);
        Some((soname.map_or(name, |soname| soname.to_string()), file.path))
    };
    let is_companion = |name: &String| libraries::version(name) == version && !libraries::is_libcuda(name);
    names.into_iter().filter(is_companion).take(COPY_LIMIT).filter_map(library).collect()
}

fn support(files: &Files, variables: &Variables, library: &Found) -> Support {
    let noted = || {
        let notes = Elf::open(files.contents(library)?).ok()??.notes(NOTE_SECTION).ok()?;
        serde_json::from_slice::<Support>(notes.first()?.descriptor.split(|&byte| byte == 0).next()?).ok()
    };
    let declared = variables.get(labels::REQUIREMENT).and_then(|(value, _)| labels::requirement(value));
    Support { declared, ..noted().unwrap_or_default() }
}
