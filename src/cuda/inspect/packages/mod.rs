//! Chooses the Python packages that a verdict is about: those that the job imports, or else all that have CUDA code.

mod contents;
mod environment;
mod examine;
mod imports;
mod known;
mod records;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

pub use self::environment::Environment;
use self::environment::packages_in;
use self::examine::{Finding, Package, weigh_calls};
use self::imports::{Imports, RUNS_OTHER_CODE, SHARED_NAME, package_of, top};
use self::known::KNOWN;
pub use self::known::Known;
pub use self::records::required_file;
use super::effort::Limits;
use super::files::{folder_of, name_of};
use super::python::Entry;
use super::{Consumer, ConsumerKind, Depth, Facts, Inspector, MissingLibrary, Need, Remark};

/// The files of the user's that are read, of one package, and of all packages.
const OWN_FILE_LIMITS: Limits = Limits { late: 48, first: 48, most: 2000 };
const PACKAGE_FILE_LIMITS: Limits = Limits { late: 3, first: 10, most: 200 };
const FILE_LIMITS: Limits = Limits { late: 60, first: 60, most: 3000 };
/// The packages that are examined.
const PACKAGE_LIMITS: Limits = Limits { late: 24, first: 24, most: 4096 };

/// How sure it is that the job imports a package, the surest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Certainty {
    Sure,
    /// The user's code imports it under a condition.
    Conditional,
    /// Another package may import it.
    Indirect,
    /// Another package can use it, and need not.
    Extra,
}

impl Inspector<'_> {
    /// Adds the packages that a job imports. Returns false if its imports do not settle which they are.
    pub(super) fn add_imported(
        &self,
        environment: &Environment,
        entries: &[Entry],
        directory: &Path,
        facts: &mut Facts,
    ) -> bool {
        let may_read = |done| self.effort.may_follow(done, OWN_FILE_LIMITS);
        let imports = Imports::of(&self.files, environment, entries, directory, may_read);
        let mut found = self.follow_imports(environment, &imports);
        let is_named = |module: &str| imports.modules.keys().any(|name| owner(name) == module);
        let is_loaded = |(certainty, _): &&(Certainty, Finding)| *certainty != Certainty::Extra;
        let loaded: BTreeSet<String> = found.iter().filter(is_loaded).flat_map(|(_, it)| it.loaded.clone()).collect();
        let decides = |finding: &Finding| finding.consumer.is_some() && (!finding.is_tool || is_named(&finding.module));
        let surest = found.iter().filter(|(_, finding)| decides(finding)).map(|(certainty, _)| *certainty).min();
        let is_for_cpu = found.iter().any(|(_, it)| it.cpu_build.is_some() && is_named(&it.module));
        let last = surest.filter(|_| !is_for_cpu).unwrap_or(Certainty::Sure).max(Certainty::Conditional);
        for (certainty, finding) in &mut found {
            let counts = decides(finding) && *certainty <= last;
            if let Some(consumer) = &mut finding.consumer {
                consumer.is_optional = *certainty != Certainty::Sure;
                settle_missing(consumer, &loaded, Some(&imports));
            }
            let foreign = finding.architecture.take().filter(|_| *certainty == Certainty::Sure && !counts);
            facts.binaries_without_cuda.extend(foreign);
            if *certainty <= last || finding.consumer.is_some() && !finding.is_tool {
                record(std::mem::take(finding), counts, facts);
            }
        }
        for (file, is_sure) in &imports.extensions {
            let module = top(name_of(file));
            let package =
                Package { inspector: self, environment, imports: Some(&imports), folder: folder_of(file), module };
            let mut finding = package.examine(true);
            if let Some(consumer) = &mut finding.consumer {
                consumer.is_optional = !is_sure;
                settle_missing(consumer, &loaded, Some(&imports));
            }
            record(finding, true, facts);
        }
        self.add_absent(environment, &imports, facts);
        if imports.is_incomplete && !facts.consumers.is_empty() && self.depth == Depth::Full {
            // What it imports by a computed name may be any of the others.
            let mut all = Facts::default();
            self.add_installed(environment, &mut all);
            all.consumers.retain(|other| facts.consumers.iter().all(|known| known.module != other.module));
            facts.minor_consumers.retain(|minor| all.consumers.iter().all(|other| other.file != minor.file));
            facts.consumers.append(&mut all.consumers);
        }
        if !facts.consumers.is_empty() || is_for_cpu || !facts.rocm_builds.is_empty() {
            return true;
        }
        if let (Some(Entry::Script(file)), true) = (entries.last(), imports.uses(RUNS_OTHER_CODE)) {
            let text = "the script imports nothing that uses CUDA, but it runs other code".into();
            facts.doubts.push(Remark { file: file.clone(), text });
        }
        // Jupyter and its like run code that is not on the command line.
        let is_installed_program = match entries.last() {
            Some(Entry::Script(file)) => name_of(folder_of(file)) == "bin",
            Some(Entry::Module(module)) => environment.folder_with(&self.files, top(module)).is_some(),
            _ => false,
        };
        !imports.is_incomplete && !is_installed_program
    }

    /// Every installed package that the imports lead to.
    fn follow_imports(&self, environment: &Environment, imports: &Imports) -> Vec<(Certainty, Finding)> {
        let certainty = |is_sure: bool| if is_sure { Certainty::Sure } else { Certainty::Conditional };
        // The user's own imports come before others of the same certainty, and frameworks before other packages.
        let entry = |certainty, is_named: bool, module: &str| {
            (certainty, !is_named, Known::owner(top(module)).is_none(), module.to_owned())
        };
        let mut pending: BTreeSet<_> =
            imports.modules.iter().map(|(module, (is_sure, _))| entry(certainty(*is_sure), true, module)).collect();
        let (mut found, mut seen, mut files_read) = (Vec::new(), BTreeSet::new(), 0);
        while let Some((certainty, is_indirect, _, name)) = pending.pop_first() {
            let module = owner(&name);
            let has_consumer = || found.iter().any(|(_, it): &(_, Finding)| it.consumer.is_some() && !it.is_tool);
            if !self.effort.may_follow(found.len(), PACKAGE_LIMITS) || certainty == Certainty::Extra && has_consumer() {
                break;
            }
            let is_remote = certainty == Certainty::Extra || is_indirect && self.effort.is_late() && has_consumer();
            if is_remote && Known::owner(module).is_none() || module == SHARED_NAME || !seen.insert(module.to_owned()) {
                continue;
            }
            let Some(folder) =
                environment.folder_with(&self.files, module).or_else(|| self.own_build(environment, module))
            else {
                continue;
            };
            let finding =
                Package { inspector: self, environment, imports: Some(imports), folder, module }.examine(!is_indirect);
            let indirect = certainty.max(Certainty::Indirect);
            pending.extend(finding.links.iter().map(|module| entry(certainty, false, module)));
            let is_leaf = finding.requirements.as_ref().is_some_and(|all| all.iter().all(|it| it.is_optional));
            if Known::owner(module).is_none() {
                let required = finding.requirements.iter().flatten();
                let weight = |is_optional| if is_optional { Certainty::Extra } else { indirect };
                let is_worthwhile = |is_optional: bool| !is_optional || !is_indirect;
                pending.extend(
                    required
                        .filter(|it| is_worthwhile(it.is_optional))
                        .map(|it| entry(weight(it.is_optional), false, &it.name)),
                );
                let backend = default_backend(&finding, imports);
                pending.extend(backend.map(|it| entry(certainty.max(Certainty::Conditional), false, &it.module)));
            }
            // Many packages leave their framework out of their metadata, so that users can choose its build.
            let is_read = !is_leaf || finding.consumer.is_some() || self.effort.is_full() && !is_indirect;
            if Known::owner(module).is_none() && is_read {
                let others = pending.iter().map(|(.., name)| name).filter(|other| package_of(other) == module);
                let modules: Vec<String> = [&name].into_iter().chain(others).cloned().collect();
                let may_read = |done| {
                    self.effort.may_follow(done, PACKAGE_FILE_LIMITS)
                        && self.effort.may_follow(files_read + done, FILE_LIMITS)
                };
                let (imported, count) = imports::of_package(&self.files, folder, &modules, may_read);
                // What a glance read in its spare time must not cost later packages their first files.
                files_read += if self.effort.is_full() { count } else { count.min(PACKAGE_FILE_LIMITS.first) };
                pending.extend(
                    imported
                        .iter()
                        .map(|(name, &is_sure)| entry(if is_sure { certainty } else { indirect }, false, name)),
                );
            }
            found.push((certainty, finding));
        }
        found
    }

    /// A framework of which only the record is in the image.
    fn own_build<'a>(&self, environment: &'a Environment, module: &str) -> Option<&'a Path> {
        let known = Known::owner(module)?;
        environment.installed.iter().map(|it| it.as_path()).find(|folder| known.build(&self.files, folder).is_some())
    }

    fn add_absent(&self, environment: &Environment, imports: &Imports, facts: &mut Facts) {
        let is_absent = |module: &str| {
            environment.folder_with(&self.files, module).is_none() && self.own_build(environment, module).is_none()
        };
        let sure = imports.modules.iter().filter(|(_, (is_sure, _))| *is_sure);
        let absent: BTreeMap<_, _> =
            sure.map(|(name, (_, file))| (package_of(name), file)).filter(|(it, _)| is_absent(it)).collect();
        let is_certain = !environment.is_open && !imports.changes_the_path();
        let has_no_cuda = || self.depth == Depth::Full && self.image(None).consumers.is_empty();
        let is_in_doubt = match (facts.consumers.is_empty(), facts.cpu_builds.is_empty()) {
            (false, _) => is_certain && self.depth == Depth::Full,
            (true, true) => !(absent.is_empty() || is_certain && has_no_cuda()),
            (true, false) => false,
        };
        for (module, file) in absent {
            let remark = Remark { file: file.clone(), text: format!("the job imports {module}, which was not found") };
            match Known::owner(module) {
                Some(known) => {
                    let need = if is_certain { Need::Always } else { Need::Unsure };
                    let missing = MissingLibrary { is_module: true, ..MissingLibrary::new(module, file, need) };
                    let (name, file, missing) = (known.title.clone(), file.clone(), vec![missing]);
                    facts.consumers.push(Consumer {
                        kind: ConsumerKind::Package,
                        name,
                        file,
                        missing,
                        ..Consumer::default()
                    });
                }
                None if is_in_doubt => facts.absent_imports.push(remark),
                None => facts.remarks.push(remark),
            }
        }
    }

    /// Adds every package with CUDA code in an environment. A glance goes beyond the frameworks only if there is none.
    pub(super) fn add_installed(&self, environment: &Environment, facts: &mut Facts) {
        let examine = |modules: &[(&Path, String)], is_named: bool| -> Vec<Finding> {
            let one = |(folder, module): &(&Path, String)| {
                Some(Package { inspector: self, environment, imports: None, folder, module }.examine(is_named))
            };
            self.effort.each(modules, PACKAGE_LIMITS, one)
        };
        let folder_of_known = |known: &Known| Some((self.own_build(environment, &known.module)?, known.module.clone()));
        let mut found = examine(&KNOWN.iter().filter_map(folder_of_known).collect::<Vec<_>>(), false);
        let is_main = |finding: &Finding| finding.consumer.is_some() && !finding.is_tool;
        let mut others: Vec<(&Path, String)> = Vec::new();
        if self.depth == Depth::Full || !self.skips_code && !found.iter().any(is_main) {
            let mut seen = BTreeSet::new();
            for folder in &environment.installed {
                let modules = packages_in(&self.files, folder).into_iter().filter(|it| Known::owner(it).is_none());
                others.extend(modules.filter(|it| seen.insert(it.clone())).map(|it| (&**folder, it)));
            }
            others.truncate(PACKAGE_LIMITS.most);
            found.extend(examine(&others, false));
        }
        let is_for_cpu = found.iter().any(|finding| finding.cpu_build.is_some() || finding.rocm_build.is_some());
        if !found.iter().any(is_main) && !is_for_cpu && !others.is_empty() && self.effort.has_time_to_search() {
            // What only opens the driver may still compile kernels for it.
            others.retain(|(_, module)| !["cuda", SHARED_NAME].contains(&top(module)));
            found = examine(&others, true);
            found.iter_mut().for_each(|finding| finding.is_tool = false);
        }
        let needs = |user: &Finding, other: &Finding| {
            let mut required = user.requirements.iter().flatten().filter(|it| !it.is_optional);
            is_main(other) && (user.links.contains(&other.module) || required.any(|it| it.name == other.module))
        };
        let needed: Vec<Vec<(String, BTreeSet<String>)>> = (found.iter())
            .map(|user| {
                found.iter().filter(|it| needs(user, it)).map(|it| (it.module.clone(), it.loaded.clone())).collect()
            })
            .collect();
        for (mut finding, needed) in found.into_iter().zip(needed) {
            if let Some(consumer) = &mut finding.consumer {
                settle_missing(consumer, &needed.iter().flat_map(|(_, loaded)| loaded.clone()).collect(), None);
                consumer.requires = needed.into_iter().map(|(module, _)| module).collect();
                consumer.is_optional = true;
            }
            if !finding.is_tool || finding.rocm_build.is_some() {
                let counts = is_main(&finding);
                record(finding, counts, facts);
            }
        }
    }
}

/// The package that a dotted name belongs to.
fn owner(name: &str) -> &str {
    Known::owner(top(name)).map_or(package_of(name), |known| &known.module)
}

/// The framework that a package computes with, unless the job imports another of those that the package can use.
fn default_backend(finding: &Finding, imports: &Imports) -> Option<&'static Known> {
    let backend = KNOWN.iter().find(|known| known.computes_for.contains(&finding.module))?;
    let is_chosen = |name: &str| {
        Known::owner(name).is_some_and(Known::is_framework) && imports.modules.keys().any(|it| top(it) == name)
    };
    (!finding.requirements.iter().flatten().any(|required| is_chosen(&required.name))).then_some(backend)
}

/// The loader takes a library that is in the process already, wherever it came from.
fn settle_missing(consumer: &mut Consumer, loaded: &BTreeSet<String>, imports: Option<&Imports>) {
    consumer.missing.retain(|library| library.flaw.is_some() || !loaded.contains(&library.soname));
    weigh_calls(&mut consumer.missing, imports);
}

fn record(finding: Finding, counts: bool, facts: &mut Facts) {
    facts.cpu_builds.extend(finding.cpu_build);
    facts.rocm_builds.extend(finding.rocm_build);
    if counts {
        facts.consumers.extend(finding.consumer);
        facts.minor_consumers.extend(finding.sides);
    } else {
        facts.minor_consumers.extend(finding.consumer);
    }
}
