//! The variables that an image sets, read from its scripts without running them.
//!
//! Every assignment that starts a line counts, whatever condition it is under. That is right for what builders generate
//! from `ENV`, and a good hint otherwise. Nothing here decides a job's real environment.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use super::files::Files;
use crate::format::oci::Configuration;

const SCRIPTS: &str = "/.singularity.d/env";
/// Singularity's own, whose assignments apply only to an app or to a user's options.
const STOCK_SCRIPTS: &[&str] = &["94-appsbase.sh", "95-apps.sh", "99-base.sh", "99-runtimevars.sh"];
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const SCRIPT_LIMIT: usize = 64;
const VARIABLE_LIMIT: usize = 1024;
const VALUE_LIMIT: usize = 32 << 10;
const NESTING_LIMIT: usize = 8;
/// The most folders that are taken from one search path.
const FOLDER_LIMIT: usize = 64;

#[derive(Default)]
pub struct Variables {
    /// Each value with the file that set it.
    values: HashMap<String, (String, PathBuf)>,
}

impl Variables {
    pub fn read(files: &Files, oci_config: Option<&[u8]>) -> Variables {
        let mut variables = Variables::default();
        variables.set("PATH", DEFAULT_PATH.into(), Path::new("/"));
        let configuration = oci_config.and_then(|it| Configuration::parse(it).ok());
        for assignment in configuration.iter().flat_map(|it| it.runtime.env()).flatten() {
            if let Some((name, value)) = assignment.split_once('=') {
                variables.set(name, value.into(), Path::new("the image's configuration"));
            }
        }
        let is_the_images_own = |name: &&String| name.ends_with(".sh") && !STOCK_SCRIPTS.contains(&name.as_str());
        for name in files.names(SCRIPTS).iter().filter(is_the_images_own).take(SCRIPT_LIMIT) {
            let script = Path::new(SCRIPTS).join(name);
            variables.assign(&files.text(&script).unwrap_or_default(), &script);
        }
        variables
    }

    pub fn get(&self, name: &str) -> Option<(&str, &Path)> {
        self.values.get(name).map(|(value, file)| (value.as_str(), file.as_path()))
    }

    /// The absolute folders of a search path.
    pub fn folders(&self, name: &str) -> impl Iterator<Item = &Path> {
        let value = self.get(name).map_or("", |(value, _)| value);
        value.split(':').map(Path::new).filter(|folder| folder.is_absolute()).take(FOLDER_LIMIT)
    }

    fn set(&mut self, name: &str, value: String, file: &Path) {
        if self.values.len() < VARIABLE_LIMIT {
            self.values.insert(name.to_owned(), (value, file.to_owned()));
        }
    }

    fn assign(&mut self, script: &str, file: &Path) {
        for line in script.lines().map(str::trim_start) {
            let line = line.strip_prefix("export ").unwrap_or(line).trim_start();
            let (name, rest) = split_name(line);
            if let Some(mut word) = rest.strip_prefix('=').filter(|_| !name.is_empty()) {
                let value = self.expand(&mut word, 0);
                // An empty value mostly comes from a variable that only the job has.
                if !value.is_empty() {
                    self.set(name, value, file);
                }
            }
        }
    }

    /// Takes one word from the start of `text`. Inside `${...}`, where `depth` is above 0, the word ends at the brace.
    fn expand(&self, text: &mut &str, depth: usize) -> String {
        let mut value = String::new();
        let mut quote = None;
        while let Some(character) = take_character(text).filter(|_| value.len() < VALUE_LIMIT) {
            match (character, quote) {
                (_, Some(open)) if character == open => quote = None,
                (_, Some('\'')) => value.push(character),
                ('\'' | '"', None) => quote = Some(character),
                ('\\', _) => value.extend(take_character(text)),
                ('$', _) if depth < NESTING_LIMIT => value += &self.substitute(text, depth),
                ('}', None) if depth > 0 => break,
                (' ' | '\t' | ';', None) if depth == 0 => break,
                _ => value.push(character),
            }
        }
        value
    }

    fn substitute(&self, text: &mut &str, depth: usize) -> String {
        let braced = text.strip_prefix('{');
        let (name, rest) = split_name(braced.unwrap_or(text));
        let current = self.get(name).map_or("", |(value, _)| value);
        if braced.is_none() {
            *text = rest;
            return current.to_owned();
        }
        *text = rest.strip_prefix(':').unwrap_or(rest);
        let operator = take_character(text);
        let word = if operator == Some('}') { String::new() } else { self.expand(text, depth + 1) };
        match (operator, current.is_empty()) {
            (Some('-' | '='), true) | (Some('+'), false) => word,
            _ => current.to_owned(),
        }
    }
}

fn split_name(text: &str) -> (&str, &str) {
    text.split_at(
        text.find(|character: char| !character.is_ascii_alphanumeric() && character != '_').unwrap_or(text.len()),
    )
}

fn take_character(text: &mut &str) -> Option<char> {
    let mut characters = text.chars();
    let first = characters.next();
    *text = characters.as_str();
    first
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn generated_and_hand_written_assignments_give_their_values() {
        let cases = [
            (r#"export X="${X:-"cuda>=12.4 brand=tesla"}""#, "cuda>=12.4 brand=tesla"),
            ("X=/a; export X", "/a"),
            ("HOME_OF=/opt/cuda\n  export X=$HOME_OF/lib:${HOME_OF}/lib64 # why", "/opt/cuda/lib:/opt/cuda/lib64"),
            ("X=/a\nexport X=/b${X:+:$X}", "/b:/a"),
            ("export X=/b${X:+:$X}", "/b"),
            (r"export X='it'\''s $Y'", "it's $Y"),
            ("X=1\n# X=2", "1"),
            ("X=1\nif [ -n \"$Y\" ]; then\n  X=$Y\nfi", "1"),
        ];
        for (script, expected) in cases {
            let mut variables = Variables::default();
            variables.assign(script, Path::new("/env.sh"));
            assert_eq!(variables.get("X").unwrap().0, expected, "{script}");
        }
    }

    #[test]
    fn a_script_cannot_grow_a_value_without_bound() {
        let mut variables = Variables::default();
        variables.assign(&format!("X=a\n{}Y={}", "X=$X$X$X\n".repeat(100), "${Z:-".repeat(50_000)), Path::new("/"));
        assert!(variables.get("X").unwrap().0.len() <= 3 * VALUE_LIMIT);
    }
}
