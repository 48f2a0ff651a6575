//! Turns the hooks that apply into mounts, libraries and variables.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::Draft;
use crate::host::allocation::Variables;
use crate::host::hooks::{self, Bind, Circumstances, Hook, Pattern, State};
use crate::host::libraries::Library;
use crate::plan::mount::{Access, Mount};
use crate::report::{self, Message};

/// A variable such as `TMPDIR` often names one of these, and binding it would undo `--contain`.
const NEVER_BOUND: [&str; 3] = ["/", "/tmp", "/var/tmp"];
/// These work only with the loader that they were built with, so they are always the image's.
const GLIBC_PARTS: [&str; 11] = [
    "ld-linux",
    "ld64.",
    "libc.",
    "libm.",
    "libmvec.",
    "libdl.",
    "libpthread.",
    "librt.",
    "libresolv.",
    "libutil.",
    "libanl.",
];
const MAX_DEPENDENCIES: usize = 256;

impl Draft<'_> {
    pub(super) fn add_hooks(&mut self) -> Result<()> {
        let variables = &hooks::variables();
        let (request, command) = (self.request, self.command);
        let (enabled, disabled) = (&request.hooks, &request.disabled_hooks);
        let now = Circumstances { nvidia: request.nvidia, rocm: request.rocm, variables, command, enabled, disabled };
        for entry in hooks::survey(self.settings, &now)? {
            match entry.state {
                State::Applies(hook, reason) => {
                    let origin = entry.file.map_or_else(|| "built in".into(), |file| file.display().to_string());
                    self.explain(format!("hook {} ({origin}): applied because {reason}", entry.name));
                    self.apply(&hook, &format!("hook {}", entry.name), variables);
                }
                State::Broken(error) if enabled.contains(&entry.name) => return Err(error),
                State::Broken(error) => {
                    let name = entry.name;
                    report::warning(
                        Message::from(error).hint(format!("the job runs without the hook {name}; correct the file")),
                    );
                }
                State::Idle(_) | State::Disabled => {}
            }
        }
        Ok(())
    }

    fn apply(&mut self, hook: &Hook, reason: &str, variables: &Variables) {
        let all =
            |patterns: &[Pattern]| patterns.iter().flat_map(|pattern| pattern.matches(variables)).collect::<Vec<_>>();
        self.additions.devices.extend(all(&hook.devices));
        for bind in &hook.binds {
            let (source, target, access) = match bind {
                Bind::InPlace(source) => (source, None, Access::ReadWrite),
                Bind::Table { source, target, read_only } => {
                    (source, target.as_ref(), if *read_only { Access::ReadOnly } else { Access::ReadWrite })
                }
            };
            for source in source.matches(variables) {
                let target =
                    target.map_or_else(|| Some(source.clone()), |target| target.expand(variables).map(PathBuf::from));
                if let Some(target) = target {
                    self.bind(&source, target, access, reason);
                }
            }
        }
        if self.add_libraries(hook, reason, variables) {
            for file in all(&hook.library_files) {
                self.bind(&file, file.clone(), Access::ReadOnly, reason);
            }
        }
        let host = &mut self.additions.variables;
        host.path.extend(hook.path.iter().flat_map(|pattern| newest_first(pattern, variables)));
        host.kept.extend(hook.keep.iter().cloned());
        for name in &hook.pin {
            if let Some(value) =
                variables.get(name).filter(|_| host.pinned.iter().all(|(pinned, _)| pinned != name.as_str()))
            {
                host.pinned.push((name.into(), Some(value.into())));
            }
        }
        let defaults = hook.variables.iter().filter_map(|(name, value)| Some((name.into(), value.expand(variables)?)));
        host.defaults.extend(defaults);
    }

    fn bind(&mut self, source: &Path, target: PathBuf, access: Access, reason: &str) {
        let is_new = self.additions.mounts.iter().all(|mount| mount.target != target);
        let is_whole = source == target && NEVER_BOUND.iter().any(|never| target == Path::new(never));
        if !target.is_absolute() {
            report::warning(format!("{reason}: the target {} is not an absolute path", target.display()));
        } else if is_new && !is_whole {
            self.additions.mounts.push(Mount::bind(source, target, access, reason).optional());
        }
    }

    /// Says whether any came.
    fn add_libraries(&mut self, hook: &Hook, reason: &str, variables: &Variables) -> bool {
        let first = hook.libraries.first().and_then(|pattern| pattern.expand(variables)).map(PathBuf::from);
        if let Some(name) = first.as_deref().and_then(Path::file_name)
            && hook.prefer_image
            && self.loader.find(name).is_some()
        {
            self.explain(format!(
                "{reason}: the image has its own {}, so no library comes from the host",
                name.display()
            ));
            return false;
        }
        let mut any_came = false;
        let mut left_out = Vec::new();
        for library in hook.libraries.iter().flat_map(|pattern| self.find(pattern, variables)).collect::<Vec<_>>() {
            match self.with_dependencies(&library) {
                Ok(all) => {
                    all.iter().for_each(|library| self.libraries.add(library, reason));
                    any_came = true;
                }
                Err(cause) => left_out.push((library, cause)),
            }
        }
        if let Some((library, cause)) = left_out.first() {
            let others = if left_out.len() > 1 { format!(" and {} more", left_out.len() - 1) } else { String::new() };
            self.note(format!("{reason}: left out the host's {}{others}: {cause}", library.names[0].display()));
        }
        any_came
    }

    fn find(&self, pattern: &Pattern, variables: &Variables) -> Vec<Library> {
        match pattern.expand(variables) {
            Some(name) if !Path::new(&name).is_absolute() => self.host.find(&name, &[]).into_iter().collect(),
            _ => newest_first(pattern, variables).into_iter().filter_map(Library::open).collect(),
        }
    }

    /// The library and what it needs that the container lacks, or why the container could not load it.
    fn with_dependencies(&self, library: &Library) -> Result<Vec<Library>, String> {
        if is_part_of_glibc(&library.names[0]) {
            return Err("glibc never comes from the host".into());
        }
        let mut found = vec![library.clone()];
        let mut seen: BTreeSet<OsString> = library.names.iter().cloned().collect();
        let mut next = 0;
        while let Some(current) = found.get(next).cloned() {
            let subject =
                if next == 0 { "it".into() } else { format!("its dependency {}", current.names[0].display()) };
            self.require_glibc(&current).map_err(|cause| format!("{subject} needs {cause}"))?;
            for name in current.linking.needed.iter().filter(|&name| seen.insert(name.clone())) {
                if !is_part_of_glibc(name) && !self.libraries.has(name) && self.loader.find(name).is_none() {
                    let dependency = self.host.find(name, &current.search_path());
                    found.push(
                        dependency.ok_or_else(|| format!("{subject} needs {}, which is missing", name.display()))?,
                    );
                }
            }
            if found.len() > MAX_DEPENDENCIES {
                return Err(format!("it needs more than {MAX_DEPENDENCIES} other libraries"));
            }
            next += 1;
        }
        Ok(found)
    }

    fn require_glibc(&self, library: &Library) -> Result<(), String> {
        let mut needed = library.needed_versions();
        needed.retain(|version| version.starts_with("GLIBC_"));
        if needed.is_empty() {
            return Ok(());
        }
        let defined = self.loader.glibc_versions();
        let Some(newest) = defined
            .iter()
            .filter(|version| version.starts_with("GLIBC_2"))
            .max_by_key(|version| numbers_in(version.as_ref()))
        else {
            return Err("glibc, which the image does not have".into());
        };
        // libm and the others define numbers that libc skips. A marker such as GLIBC_ABI_DT_RELR has no number.
        let is_met = |version: &String| match numbers_in(version.as_ref()) {
            numbers if numbers.is_empty() || version.starts_with("GLIBC_ABI") => defined.contains(version),
            numbers => numbers <= numbers_in(newest.as_ref()),
        };
        match needed.iter().filter(|version| !is_met(version)).max_by_key(|version| numbers_in(version.as_ref())) {
            Some(version) => Err(format!("{version}, and the image's glibc ends at {newest}")),
            None => Ok(()),
        }
    }
}

fn is_part_of_glibc(name: &OsStr) -> bool {
    GLIBC_PARTS.iter().any(|part| name.as_encoded_bytes().starts_with(part.as_bytes()))
}

fn newest_first(pattern: &Pattern, variables: &Variables) -> Vec<PathBuf> {
    let mut paths = pattern.matches(variables);
    paths.sort_by_cached_key(|path| std::cmp::Reverse(numbers_in(path.as_os_str())));
    paths
}

/// What versions are ordered by: 1.9 comes before 1.15.
fn numbers_in(text: &OsStr) -> Vec<u64> {
    text.to_string_lossy().split(|character: char| !character.is_ascii_digit()).flat_map(str::parse).collect()
}
