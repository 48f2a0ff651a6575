//! Copies of the driver in an image: stubs, leftovers and forward-compatibility libraries.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::files::{Files, Found, folder_of, name_of};
use super::loader::{Loader, Search};
use super::variables::Variables;
use super::{DriverCopy, DriverKind, Remark, Support, labels, libraries};
use crate::cuda::rules::DriverVersion;
use crate::format::elf::Elf;

pub const SONAME: &str = "libcuda.so.1";
const NOTE_SECTION: &str = ".note.cuda.fwd_compatibility";
/// The parts of the driver that libcuda opens by a short soname. It names the others by their full version.
const COMPANIONS: &[&str] = &["libnvidia-ptxjitcompiler.so.1", "libnvidia-nvvm.so.4", "libcudadebugger.so.1"];
const NEEDED_BY_DRIVER: &[&str] = &["libm.so.6", "libdl.so.2", "libpthread.so.0", "librt.so.1"];
const COPY_LIMIT: usize = 32;
const COMPANION_LIMIT: usize = 128;

/// `paths` are names of `libcuda`. Those that lead to one file make one copy.
pub fn examine<'a>(files: &Files, variables: &Variables, paths: impl Iterator<Item = &'a PathBuf>) -> Vec<DriverCopy> {
    let mut by_file: BTreeMap<PathBuf, (Found, bool)> = BTreeMap::new();
    for (path, file) in paths.filter_map(|path| Some((path, files.file(path)?))) {
        by_file.entry(file.path.clone()).or_insert((file, false)).1 |= name_of(path) == SONAME;
    }
    let copies = by_file.into_values().take(COPY_LIMIT);
    copies.map(|(file, is_loadable)| examine_copy(files, variables, file, is_loadable)).collect()
}

/// Images that were put together by hand often have only the parts of glibc that their own programs link.
pub fn unmet_needs(files: &Files, loader: &Loader) -> Option<Remark> {
    let find = |name: &str| loader.find(files, name.as_ref(), &Search::default());
    let (libc, _) = find("libc.so.6")?;
    let missing: Vec<&str> = NEEDED_BY_DRIVER.iter().copied().filter(|name| find(name).is_none()).collect();
    let text = format!("the driver needs {} beside libc, or it fails to load (35)", missing.join(", "));
    (!missing.is_empty()).then_some(Remark { file: libc, text })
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

/// The other libraries of one driver version, by soname. All in a compat folder belong to it, but for those whose
/// names have another driver's version: some, such as `libnvidia-nvvm70.so.4`, have none.
fn companions(files: &Files, folder: &Path, version: &str, is_compat: bool) -> BTreeSet<(String, PathBuf)> {
    let full_name = |soname: &str| format!("lib{}.so.{version}", libraries::stem(soname).unwrap_or_default());
    let names = if is_compat { files.names(folder) } else { COMPANIONS.iter().map(|name| full_name(name)).collect() };
    let library = |name: String| {
        let file = files.file(folder.join(&name))?;
        let own = libraries::version(name_of(&file.path));
        if own != version && own.parse::<DriverVersion>().is_ok() {
            return None;
        }
        let soname = COMPANIONS.iter().find(|soname| full_name(soname) == name);
        Some((soname.map_or(name, |soname| soname.to_string()), file.path))
    };
    let is_companion = |name: &String| libraries::stem(name).is_some() && !libraries::is_libcuda(name);
    names.into_iter().filter(is_companion).take(COMPANION_LIMIT).filter_map(library).collect()
}

fn support(files: &Files, variables: &Variables, library: &Found) -> Support {
    let noted = || {
        let notes = Elf::open(files.contents(library)?).ok()??.notes(NOTE_SECTION).ok()?;
        serde_json::from_slice::<Support>(notes.first()?.descriptor.split(|&byte| byte == 0).next()?).ok()
    };
    let declared = variables.get(labels::REQUIREMENT).and_then(|(value, _)| labels::requirement(value));
    Support { declared, ..noted().unwrap_or_default() }
}
