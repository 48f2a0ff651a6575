//! Gives Python the image's own folder for user packages, and says so if that hides any.
//!
//! The plan cannot know the second: it depends on the variables and the `PATH` that the image's scripts leave.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::format::text;
use crate::plan::environment::python::{USER_BASE, UserPackages};
use crate::plan::environment::{Variables, append_missing};
use crate::report;
use crate::shell::find_program;

/// These start Pythons that are not on `PATH`.
const MANAGERS: [&str; 3] = ["conda", "mamba", "micromamba"];

pub fn separate(packages: &UserPackages, command: &[u8], variables: &mut Variables) {
    let hidden = packages.redirect(variables);
    let programs = packages.own.join("bin");
    if variables.get(USER_BASE.as_bytes()).is_some_and(|base| base == packages.own.as_os_str().as_bytes())
        && programs.is_dir()
    {
        append_missing(variables.entry(b"PATH".into()).or_default(), programs.as_os_str().as_bytes());
    }
    if !packages.is_announced {
        return;
    }
    let is_used = variables.get(&b"PYTHONNOUSERSITE"[..]).is_none_or(Vec::is_empty);
    let in_base = hidden.user_base.iter().filter(|_| is_used).flat_map(|base| versions(base));
    let mut in_base =
        in_base.filter(|version| has_python(version, command, variables)).map(|it| it.join("site-packages"));
    let found =
        in_base.find(|folder| has_entries(folder)).or(hidden.search_path.iter().find(|it| has_entries(it)).cloned());
    if let Some(folder) = found {
        report::note(format_args!(
            "the Python packages in {} are hidden from this image; {} brings them back",
            folder.display(),
            packages.remedy(&hidden)
        ));
    }
}

/// The folders such as `lib/python3.12`.
fn versions(base: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = std::fs::read_dir(base.join("lib")).into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_name().as_bytes().starts_with(b"python")).map(|entry| entry.path())
}

fn has_entries(folder: &Path) -> bool {
    std::fs::read_dir(folder).is_ok_and(|entries| entries.flatten().any(|entry| entry.file_name() != "__pycache__"))
}

/// Whether the image may have the Python that reads this folder. Each version has a program of the folder's name.
fn has_python(version: &Path, command: &[u8], variables: &Variables) -> bool {
    let beside_command = &command[..memchr::memrchr(b'/', command).unwrap_or(0)];
    let mut search_path = variables.get(&b"PATH"[..]).cloned().unwrap_or_default();
    if !beside_command.is_empty() {
        append_missing(&mut search_path, beside_command);
    }
    match find_program(version.file_name().unwrap_or_default().as_bytes(), &search_path) {
        Ok(program) => reads_user_packages(Path::new(OsStr::from_bytes(&program))),
        Err(_) => MANAGERS.iter().any(|manager| find_program(manager.as_bytes(), &search_path).is_ok()),
    }
}

/// A venv's Python does not, unless the venv also takes the system's packages.
fn reads_user_packages(program: &Path) -> bool {
    let venv = program.ancestors().nth(2).and_then(|top| text::read(&top.join("pyvenv.cfg")).ok());
    venv.is_none_or(|settings| !settings.contains("include-system-site-packages = false"))
}
