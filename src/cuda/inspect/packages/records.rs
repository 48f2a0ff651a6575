//! What pip recorded of the packages that it installed.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::known::Known;
use crate::cuda::inspect::files::{Files, Found, name_of};
use crate::cuda::inspect::libraries;
use crate::format::fatbin::Version;

/// The most distributions whose lists of files are searched for one file.
const RECORD_LIMIT: usize = 128;

/// A line of a package's metadata.
pub struct Requirement {
    /// In lower case, with `_` for `-`.
    pub name: String,
    pub oldest: Option<Version>,
    /// Only an extra asks for it.
    pub is_optional: bool,
}

/// A file of this name that pip installed for a module, with one of the distributions that it needs.
pub fn required_file(files: &Files, sites: &[PathBuf], module: &str, name: &str) -> Option<Found> {
    let (mut pending, mut seen) = (vec![module.to_owned()], BTreeSet::new());
    // Those that are named after the library come first, and then those that are named like the module.
    let stem = libraries::stem(name).unwrap_or(name).to_ascii_lowercase();
    while let Some(next) = pending.pop().filter(|_| seen.len() < RECORD_LIMIT) {
        for site in sites {
            for folder in records(files, site, &next) {
                let list = files.text(folder.join("RECORD")).unwrap_or_default();
                let mut paths = list.lines().filter_map(|line| line.split(',').next()).map(Path::new);
                if let Some(found) = paths.find(|path| name_of(path) == name).and_then(|it| files.file(site.join(it))) {
                    return Some(found);
                }
            }
            let needed = requirements(files, site, &next).into_iter().flatten().filter(|it| !it.is_optional);
            pending.extend(needed.map(|it| it.name).filter(|name| seen.insert(name.clone())));
        }
        pending.sort_by_key(|it| (it.contains(&stem), it.contains(module)));
    }
    None
}

/// The `.dist-info` folders among these names, each after its distribution's name in lower case.
fn distributions(names: &[String]) -> impl Iterator<Item = (String, &String)> {
    let records = names.iter().filter(|name| name.ends_with(".dist-info"));
    records.filter_map(|record| Some((record.split('-').next()?.to_ascii_lowercase(), record)))
}

/// The `.dist-info` folders of a module's distributions.
fn records(files: &Files, folder: &Path, module: &str) -> Vec<PathBuf> {
    let (names, module) = (files.listing(folder), module.to_ascii_lowercase().replace('.', "_"));
    let records: Vec<_> = distributions(&names).filter(|(name, _)| name.starts_with(&module)).collect();
    let has_exact = records.iter().any(|(name, _)| *name == module);
    let is_its = |name: &str| {
        let is_variant = name[module.len()..].starts_with('_') && !has_exact;
        name == module || is_variant || Known::owner(name).is_some_and(|known| known.module == module)
    };
    records.iter().filter(|(name, _)| is_its(name)).map(|(_, name)| folder.join(name)).collect()
}

/// What the distributions of a module require. `None` if none is found: their names need not be the module's.
pub fn requirements(files: &Files, folder: &Path, module: &str) -> Option<Vec<Requirement>> {
    let texts = Vec::from_iter(records(files, folder, module).iter().filter_map(|it| files.text(it.join("METADATA"))));
    let lines = texts.iter().flat_map(|text| text.lines().take_while(|line| !line.is_empty()));
    let requirement = |line: &str| {
        let (specification, marker) = line.split_once(';').unwrap_or((line, ""));
        let name = specification.trim().split(|it: char| !it.is_ascii_alphanumeric() && !"-_".contains(it)).next();
        Requirement {
            name: name.unwrap_or_default().to_ascii_lowercase().replace('-', "_"),
            oldest: specification.split_once(">=").and_then(|(_, version)| Version::leading(version.trim())),
            is_optional: marker.contains("extra"),
        }
    };
    (!texts.is_empty()).then(|| lines.filter_map(|line| line.strip_prefix("Requires-Dist:")).map(requirement).collect())
}

/// The distribution that installed a package under another name than its own, as `cuda-quantum` does `cudaq`.
pub fn distribution_of(files: &Files, folder: &Path, package: &str) -> Option<String> {
    let (names, start) = (files.listing(folder), package.replace('.', "/") + "/");
    let lists_it = |record: &String| {
        files.text(folder.join(record).join("RECORD")).is_some_and(|it| it.lines().any(|line| line.starts_with(&start)))
    };
    let mut others = distributions(&names).filter(|(name, _)| !names.contains(name)).take(RECORD_LIMIT);
    others.find(|(_, record)| lists_it(record)).map(|(name, _)| name)
}
