//! Paths in hooks: globs, with `${NAME}` and `${NAME:-default}` in them.

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;

use serde::Deserialize;

use crate::host::allocation::Variables;
use crate::host::entries;
use crate::request::template::Template;

const WILDCARDS: [char; 3] = ['*', '?', '['];

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Pattern(Template);

impl TryFrom<String> for Pattern {
    type Error = &'static str;

    fn try_from(source: String) -> Result<Pattern, &'static str> {
        Template::parse(&source).map(Pattern)
    }
}

impl Pattern {
    /// `None` if a variable without a default is unset or empty.
    pub fn expand(&self, variables: &Variables) -> Option<OsString> {
        self.fill(variables, |value| Some(value.to_owned()))
    }

    /// The absolute host paths that exist and match. A variable's value is never a glob.
    pub fn matches(&self, variables: &Variables) -> Vec<PathBuf> {
        let found: Vec<PathBuf> = if self.0.has_any(&WILDCARDS) {
            let pattern = self.fill(variables, |value| Some(glob::Pattern::escape(value.to_str()?).into()));
            pattern.and_then(|pattern| glob(pattern.to_str().filter(|text| text.starts_with('/'))?)).unwrap_or_default()
        } else {
            self.expand(variables).into_iter().map(PathBuf::from).collect()
        };
        found.into_iter().filter(|path| path.is_absolute() && path.exists()).collect()
    }

    fn fill(&self, variables: &Variables, quote: impl Fn(&OsStr) -> Option<OsString>) -> Option<OsString> {
        self.0.fill(|name| variables.get(name).map(OsString::from), quote)
    }
}

/// Every launch tests the conditions of all hooks. Most have wildcards in the last name only, and need just one listing
/// where the crate would examine each folder on the way and each link in the last.
fn glob(pattern: &str) -> Option<Vec<PathBuf>> {
    let (folder, name) = pattern.split_at(pattern.rfind('/')? + 1);
    if folder.contains(WILDCARDS) || name.contains("**") {
        return Some(glob::glob(pattern).ok()?.flatten().collect());
    }
    let wanted = glob::Pattern::new(name).ok()?;
    let is_wanted = |path: &PathBuf| path.file_name().and_then(OsStr::to_str).is_some_and(|name| wanted.matches(name));
    let mut paths: Vec<PathBuf> = entries(folder).filter(is_wanted).collect();
    paths.sort();
    Some(paths)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pattern(source: &str) -> Pattern {
        source.to_owned().try_into().unwrap()
    }

    #[test]
    fn an_unset_variable_without_a_default_gives_nothing() {
        let variables = Variables::from_words("A=/a EMPTY=");
        let cases =
            [("${A}/x", Some("/a/x")), ("${B}/x", None), ("${EMPTY}/x", None), ("${EMPTY:-/d}$A", Some("/d$A"))];
        for (source, expected) in cases {
            assert_eq!(pattern(source).expand(&variables), expected.map(OsString::from), "{source}");
        }
        assert!(Pattern::try_from("${A".to_owned()).is_err());
    }

    #[test]
    fn one_listing_finds_what_the_crate_does() {
        let top = tempfile::tempdir().unwrap();
        for folder in ["cxi1", "cxi0/a", "cxi_other", ".hidden"] {
            std::fs::create_dir_all(top.path().join(folder)).unwrap();
        }
        for (name, count) in [("*", 4), ("cxi[0-9]*", 2), ("cxi?", 2), ("cxi0/*", 1), ("absent/*", 0), ("*/a", 1)] {
            let pattern = format!("{}/{name}", top.path().display());
            let expected: Vec<PathBuf> = glob::glob(&pattern).unwrap().flatten().collect();
            assert_eq!((expected.len(), glob(&pattern).unwrap_or_default()), (count, expected), "{name}");
        }
    }

    #[test]
    fn a_variables_value_is_no_glob() {
        let top = tempfile::tempdir().unwrap();
        for folder in ["job[1]/a", "job1/a"] {
            std::fs::create_dir_all(top.path().join(folder)).unwrap();
        }
        let variables: Variables = [("JOB", top.path().join("job[1]"))].into_iter().collect();
        for source in ["${JOB}/*", "${JOB}/a"] {
            assert_eq!(pattern(source).matches(&variables), [top.path().join("job[1]/a")], "{source}");
        }
    }
}
