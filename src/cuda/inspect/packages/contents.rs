//! Finds the files of one Python package that may use CUDA.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};

use super::environment::entries_of;
use super::examine::Package;
use super::imports::{SHARED_NAME, top};
use super::known::Known;
use crate::cuda::inspect::effort::Limits;
use crate::cuda::inspect::files::{Found, folder_of, name_of};
use crate::cuda::inspect::{Inspector, libraries};
use crate::format::tree::Kind;

/// They hold nothing that a job loads.
const UNUSED_FOLDERS: &[&str] = &["__pycache__", "include", "test", "tests", "examples", "share"];
/// The entries of one package that are looked at.
const ENTRY_LIMITS: Limits = Limits { late: 250, first: 1000, most: 200_000 };
/// Code that only counts or watches GPUs makes none of these calls but the first.
const DRIVER_CALLS: &[&str] = &["cuInit", "cuModuleLoad", "cuLaunchKernel"];

impl Package<'_> {
    /// The package's libraries, the largest first.
    pub(super) fn binaries(&self, known: Option<&Known>) -> Vec<Found> {
        let mut paths = self.paths(known, |name| name.contains(".so"));
        // Conda splits a package's library off, and the package loads it by name.
        let in_prefix = self
            .prefix()
            .into_iter()
            .flat_map(|prefix| ["lib", "lib_"].map(|start| prefix.join(format!("lib/{start}{}.so", self.module))));
        paths.extend(in_prefix.filter(|_| known.is_none()));
        let is_library = |name: &str| name.ends_with(".so") || libraries::stem(name).is_some();
        // The libraries of the toolkit's wheels are no package's own.
        let is_toolkits = |path: &Path| {
            libraries::is_vendor(name_of(path))
                || top(self.module) == SHARED_NAME && ["lib", "lib64"].contains(&name_of(folder_of(path)))
        };
        paths.retain(|path| is_library(name_of(path)) && !is_toolkits(path));
        let mut found: Vec<Found> = paths.iter().filter_map(|path| self.inspector.files.file(path)).collect();
        found.sort_by(|left, right| (right.attributes.size, &left.path).cmp(&(left.attributes.size, &right.path)));
        found.dedup_by(|left, right| left.path == right.path);
        found
    }

    /// Whether it is a folder in which a wheel left libraries for other packages.
    pub(super) fn is_only_libraries(&self, binaries: &[Found]) -> bool {
        let is_python = |name: &str| name.ends_with(".py") || name.ends_with(".pyc");
        binaries.iter().all(|file| libraries::stem(name_of(&file.path)).is_some())
            && !self.paths(None, is_python).iter().any(|path| is_python(name_of(path)))
    }

    /// A Python file that launches kernels through the driver itself. A glance has no use for it: nothing can be said of
    /// such kernels.
    pub(super) fn caller_of_driver(&self) -> Option<PathBuf> {
        let Inspector { files, effort, .. } = self.inspector;
        let is_likely = |name: &str| name.ends_with(".py") && ["cuda", "driver"].iter().any(|it| name.contains(it));
        let calls = |text: String| DRIVER_CALLS.iter().all(|call| text.contains(call));
        let paths = effort.is_full().then(|| self.paths(None, is_likely))?;
        paths.into_iter().find(|path| files.text(path).is_some_and(calls))
    }

    /// Its entries in the folder of packages, and the files below them that are wanted by their names.
    fn paths(&self, known: Option<&Known>, is_wanted: impl Fn(&str) -> bool) -> Vec<PathBuf> {
        let Inspector { files, effort, .. } = self.inspector;
        let mut paths: Vec<PathBuf> = match known {
            Some(known) => {
                let is_its = |entry: &&String| Known::owner(entry).is_some_and(|owner| owner.module == known.module);
                files.listing(self.folder).iter().filter(is_its).map(|it| self.folder.join(it)).collect()
            }
            None => entries_of(files, self.folder, self.module),
        };
        let mut pending: VecDeque<_> =
            paths.iter().filter_map(|it| files.folder(it)).map(|it| (it.path, it.node)).collect();
        let mut entries = 0;
        while let Some((folder, node)) = pending.pop_front().filter(|_| effort.may_search(entries, ENTRY_LIMITS)) {
            let children = files.children(&folder, node, ENTRY_LIMITS.most - entries);
            entries += children.len();
            for child in children {
                let name = child.name.to_str().unwrap_or_default();
                if child.kind == Kind::Directory && !UNUSED_FOLDERS.contains(&name) {
                    pending.push_back((folder.join(name), child.id));
                } else if is_wanted(name) {
                    paths.push(folder.join(name));
                }
            }
        }
        paths
    }
}
