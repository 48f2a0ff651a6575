//! The packages of `data/packages.toml`, and what their labels say of a build.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use glob::Pattern;
use regex_lite::Regex;
use serde::Deserialize;

use crate::cuda::inspect::files::{Files, name_of};
use crate::cuda::inspect::{CompilerKind, Toolkit};
use crate::format::fatbin::Version;

/// The head of the data file explains the fields.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Known {
    source: String,
    pub module: String,
    pub title: String,
    pub also: Vec<String>,
    pub needs_import: Option<String>,
    label_file: Option<String>,
    label_keys: Vec<String>,
    label_names: Vec<String>,
    cuda_names: Vec<String>,
    rocm_names: Vec<String>,
    pub libraries: Vec<String>,
    pub opens: Vec<String>,
    pub finds_wheels: bool,
    pub finds_wheels_with: Option<String>,
    pub compilers: Vec<CompilerKind>,
    pub relies_on: Option<CompilerKind>,
    pub ptxas: Vec<String>,
    pub ptx_fails_from: Option<String>,
    pub computes_for: Vec<String>,
    pub is_tool: bool,
    pub install: Option<String>,
}

pub static KNOWN: LazyLock<Vec<Known>> = LazyLock::new(|| {
    #[derive(Deserialize)]
    struct File {
        package: Vec<Known>,
    }
    toml::from_str::<File>(include_str!("../data/packages.toml")).expect("a test reads the file").package
});

/// What an installation was built for, with the file that says so.
pub enum Build {
    Cuda { evidence: PathBuf, label: Option<Toolkit>, cudnn: Option<String> },
    Rocm(PathBuf),
    Cpu(PathBuf),
}

impl Known {
    /// The package that an entry of a folder of packages belongs to.
    pub fn owner(entry: &str) -> Option<&'static Known> {
        KNOWN.iter().find(|known| known.module == entry || known.also.iter().any(|pattern| matches(pattern, entry)))
    }

    /// Whether it is what an image is made for, so that a build without CUDA shows that the image needs none.
    pub fn is_framework(&self) -> bool {
        self.label_file.is_some() || !self.label_names.is_empty()
    }

    /// `None` if the folder does not have the package.
    pub fn build(&self, files: &Files, folder: &Path) -> Option<Build> {
        let first = |patterns: &[String]| patterns.iter().find_map(|it| expand(files, folder, it).into_iter().next());
        let module = first(std::slice::from_ref(&self.module));
        let label_file = self.label_file.as_ref().filter(|_| module.is_some()).map(|file| folder.join(file));
        let text = label_file.as_ref().and_then(|file| files.text(file)).unwrap_or_default();
        let value = |index: usize| value_of(&text, self.label_keys.get(index)?);
        let in_file = value(0).and_then(Version::leading).zip(label_file.as_ref());
        let in_name = || first(&self.label_names).and_then(release_in_name);
        let label = in_file.map(|(version, file)| Toolkit::new(version, file)).or_else(in_name);
        let is_for_rocm = value(1).is_some_and(|value| !["None", "False"].contains(&value));
        if let Some(evidence) = label_file.clone().filter(|_| is_for_rocm).or_else(|| first(&self.rocm_names)) {
            return Some(Build::Rocm(evidence));
        }
        let flagged = label_file.clone().filter(|_| value(3) == Some("True"));
        let unlabelled = || flagged.or_else(|| first(&self.cuda_names).filter(|_| value(0).is_none()));
        match label.as_ref().map(|label| label.evidence.clone()).or_else(unlabelled) {
            Some(evidence) => Some(Build::Cuda { evidence, label, cudnn: value(2).map(str::to_owned) }),
            None => Some(Build::Cpu(label_file.filter(|_| !text.is_empty()).or(module)?)),
        }
    }
}

fn matches(pattern: &str, name: &str) -> bool {
    match pattern.split_once('*') {
        None => pattern == name,
        Some((start, _)) => name.starts_with(start) && Pattern::new(pattern).is_ok_and(|it| it.matches(name)),
    }
}

/// The paths under a folder of packages that match a pattern.
pub fn expand(files: &Files, folder: &Path, pattern: &str) -> Vec<PathBuf> {
    let mut paths = vec![folder.to_owned()];
    for part in pattern.split('/') {
        let below = |path: &PathBuf| -> Vec<PathBuf> {
            if part.contains('*') || path == folder {
                files.listing(path).iter().filter(|name| matches(part, name)).map(|name| path.join(name)).collect()
            } else {
                Vec::from_iter(files.locate(&path.join(part)).map(|_| path.join(part)))
            }
        };
        paths = paths.iter().flat_map(below).collect();
    }
    paths
}

/// From `key = 1`, `key: Type = '1'`, `('key', '1')` and `'key': '1'`.
fn value_of<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    let pattern = format!(r#"\b{key}['"]?\s*(?::[^=\n'"]*=|[=,:])\s*['"]?(None|True|False|\d[\d.]*)"#);
    Some(Regex::new(&pattern).ok()?.captures(text)?.get(1)?.as_str())
}

/// `cuda12`, `cu117`, `cuda12x`.
fn release_in_name(evidence: PathBuf) -> Option<Toolkit> {
    let after_cu = name_of(&evidence).split("cu").skip(1).map(|rest| rest.trim_start_matches("da"));
    let mut numbers =
        after_cu.filter_map(|rest| rest.split(|it: char| !it.is_ascii_digit()).next()?.parse::<u8>().ok());
    Some(match numbers.next()?.into() {
        major @ ..80 => Toolkit { major, minor: None, evidence },
        tenths => Toolkit::new(Version::from_tenths(tenths), evidence),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cuda::rules::Component;

    #[test]
    fn every_package_has_its_source_and_opens_only_libraries_of_the_table() {
        for known in KNOWN.iter() {
            assert!(!known.source.is_empty() && !known.title.is_empty(), "{}", known.module);
            assert!(known.opens.iter().all(|stem| Component::of(&format!("lib{stem}")).is_some()), "{}", known.module);
        }
    }

    #[test]
    fn a_label_is_read_in_each_spelling() {
        let cases = [
            ("__all__ = ['cuda', 'hip']\ncuda: Optional[str] = '13.2'\n", Some("13.2")),
            ("cuda = None", Some("None")),
            ("OrderedDict([('is_cuda', True), ('cuda', '12.5.1')])", Some("12.5.1")),
            ("{'cuda': '10.1'}", Some("10.1")),
            ("cuda_path = '11.0'", None),
        ];
        for (text, expected) in cases {
            assert_eq!(value_of(text, "cuda"), expected, "{text}");
        }
    }
}
