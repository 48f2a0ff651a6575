//! The source has the structure that docs/architecture.md gives it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use regex_lite::Regex;

use crate::support::repository;

/// By their paths below `src`, without comments and tests.
fn sources() -> Vec<(PathBuf, String)> {
    let top = repository("src");
    let files = glob::glob(&format!("{}/*/**/*.rs", glob::Pattern::escape(top.to_str().unwrap()))).unwrap().flatten();
    let files = files.filter(|file| !file.ends_with("tests.rs") && !file.parent().unwrap().ends_with("tests"));
    let read = |file: PathBuf| {
        let text = std::fs::read_to_string(&file).unwrap();
        let lines = text.split("#[cfg(test)]\nmod tests {").next().unwrap().lines();
        let code: Vec<&str> = lines.filter(|line| !line.trim_start().starts_with("//")).collect();
        (file.strip_prefix(&top).unwrap().to_owned(), code.join("\n"))
    };
    files.map(read).collect()
}

/// The manual's table.
fn levels() -> BTreeMap<String, u32> {
    let page = std::fs::read_to_string(repository("docs/architecture.md")).unwrap();
    let row = Regex::new(r"(?m)^\| (\d+) \| `(\w+)` \|").unwrap();
    row.captures_iter(&page).map(|row| (row[2].to_owned(), row[1].parse().unwrap())).collect()
}

/// The top-level modules that a file names, by `crate::` or by enough of `super::`.
fn imports(file: &Path, code: &str) -> Vec<String> {
    let depth = file.components().count() - usize::from(file.ends_with("mod.rs"));
    let start = Regex::new(&format!(r"(?:\bcrate::|(?:super::){{{depth}}})(\w+|\{{[^;]*)")).unwrap();
    let nested = Regex::new(r"::(\{[^{}]*\}|\w+|\*)").unwrap();
    let mut names = Vec::new();
    for found in start.captures_iter(code) {
        let mut list = found[1].to_owned();
        while nested.is_match(&list) {
            list = nested.replace_all(&list, "").into_owned();
        }
        names.extend(list.split(['{', '}', ',']).map(str::trim).filter(|name| !name.is_empty()).map(str::to_owned));
    }
    names
}

#[test]
fn every_way_to_name_a_module_is_seen() {
    let code =
        "use crate::a::{x, y};\nuse crate::{b::{z, w::v}, c};\ncrate::d::f(); super::own(); super::super::e::g();";
    assert_eq!(imports(Path::new("plan/binds.rs"), code), ["a", "b", "c", "d", "e"]);
}

#[test]
fn modules_import_only_from_lower_levels() {
    let (levels, sources) = (levels(), sources());
    let module_of = |file: &Path| file.iter().next().unwrap().to_str().unwrap().to_owned();
    let mut modules: Vec<String> = sources.iter().map(|(file, _)| module_of(file)).collect();
    modules.dedup();
    assert_eq!(modules, levels.keys().cloned().collect::<Vec<_>>(), "the table must list each folder of src");
    for (file, code) in &sources {
        let own = module_of(file);
        for other in imports(file, code).into_iter().filter(|other| *other != own) {
            assert!(levels[&other] < levels[&own], "{} imports {other}", file.display());
        }
    }
}

#[test]
fn the_plan_and_the_cuda_rules_touch_no_file_variable_or_terminal() {
    let effects = [
        // The standard library, and other crates that call the kernel.
        r"\b(fs|process|thread|net|time|libc|nix|tempfile|glob|caps|xattr)::|\bFile::|\benv::(var|args|current|set|temp)",
        r"\bstd(in|out|err)\(|\be?print(ln)?!|\bdbg!|\babsolute\(",
        r"\.(exists|try_exists|is_dir|is_file|is_symlink|metadata|symlink_metadata|canonicalize|read_dir)\(",
        // Our own ways to the same.
        r"\breport::(\{[^}]*\bself\b|error|warning|note|debug|say|output|is_shown|progress)|use crate::report;",
        r"\b(sys|cache|pull|variables|folders)::[a-z{]|\bHostLibraries\b|\bInspector\b",
        r"(Node|text)::read\(|(Image|Volume|Content|Library|Reader)::open|::(find|of_this_process|of_caller|survey|decide|gpus|nodes)\(|\.(tree|identity|parts)\(\)",
    ];
    let effects = Regex::new(&effects.join("|")).unwrap();
    let pure: Vec<_> =
        sources().into_iter().filter(|(file, _)| file.starts_with("plan") || file.starts_with("cuda/rules")).collect();
    assert!(pure.len() > 20);
    for (file, code) in pure {
        assert_eq!(effects.find(&code).map(|found| found.as_str()), None, "in {}", file.display());
    }
}
