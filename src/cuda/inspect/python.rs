//! Reads Python's command line for what it is told to run.

use std::path::PathBuf;

use super::command::{Followed, Program};
use super::files::{folder_of, name_of};
use super::script::Reader;
use super::variables::UNKNOWN;

/// Python programs that need a script. To others a `.py` file that is absent may be an output.
const SCRIPT_RUNNERS: &[&str] =
    &["torchrun", "torch.distributed.run", "torch.distributed.launch", "accelerate", "deepspeed", "mpi4py"];
/// These run every file that they are given.
const TEST_RUNNERS: &[&str] = &["pytest", "py.test", "unittest"];

/// What Python is told to run.
pub enum Entry {
    Script(PathBuf),
    Module(String),
    Code(String),
}

impl Entry {
    /// Only running the shell script would tell what it imports.
    fn is_computed(&self) -> bool {
        match self {
            Entry::Script(_) => false,
            Entry::Module(module) => module.contains(UNKNOWN),
            Entry::Code(code) => code.match_indices(UNKNOWN).any(|(at, _)| {
                let statement = code[..at].rsplit(['\n', ';']).next().unwrap_or_default();
                matches!(statement.split_whitespace().next(), None | Some("import" | "from"))
            }),
        }
    }
}

impl Reader<'_> {
    pub fn follow_python(&mut self, interpreter: PathBuf, mut arguments: &[String]) -> Followed {
        let (before, mut entries, mut has_program) = (self.variables.clone(), Vec::new(), false);
        while let [word, rest @ ..] = arguments {
            arguments = rest;
            let Some(letters) = word.strip_prefix('-') else {
                entries.extend(self.python_script(word));
                has_program = true;
                if entries.is_empty() && !word.contains(UNKNOWN) {
                    self.add_absent(word);
                    if self.is_conditional {
                        self.variables = before;
                        return Followed::Script;
                    }
                }
                break;
            };
            if letters == "-check-hash-based-pycs" {
                arguments.split_off_first();
            }
            let at = letters.find(['m', 'c', 'W', 'X', '-']).unwrap_or(letters.len());
            if letters[..at].contains(['s', 'I']) {
                self.set("PYTHONNOUSERSITE", "1".into());
            }
            if letters[..at].contains(['E', 'I']) {
                self.variables.unset("PYTHONPATH");
            }
            let value = match letters.get(at + 1..) {
                None if letters.is_empty() => break,
                None => continue,
                Some("") => arguments.split_off_first().cloned().unwrap_or_default(),
                Some(attached) => attached.to_owned(),
            };
            match letters.as_bytes()[at] {
                b'm' => entries.push(Entry::Module(value)),
                b'c' => entries.push(Entry::Code(value)),
                _ => continue,
            }
            break;
        }
        if entries.is_empty() && !has_program {
            entries.extend(self.take_input().map(Entry::Code));
        }
        entries.retain(|entry| !entry.is_computed());
        // torchrun, accelerate, a profiler: an installed program runs the script that follows its own options.
        let runner = match entries.first() {
            Some(Entry::Script(path)) if name_of(folder_of(path)) == "bin" => Some(name_of(path).to_owned()),
            Some(Entry::Module(module)) => Some(module.clone()),
            _ => None,
        };
        let no_python = arguments.iter().position(|word| word == "--no-python" || word == "--no_python");
        let unread_words = match (runner, no_python) {
            (Some(_), Some(at)) if !arguments[..at].iter().any(|word| word.ends_with(".py")) => {
                self.variables = before;
                return self.follow_launcher("", &arguments[at + 1..]);
            }
            (Some(runner), _) => self.follow_runner(&runner, arguments, &mut entries),
            (None, _) if entries.is_empty() => 0,
            (None, _) => arguments.len(),
        };
        self.uses_directory |= entries.iter().any(|entry| !matches!(entry, Entry::Script(_)));
        let followed = self.add(Program::Python { interpreter, entries }, unread_words);
        self.variables = before;
        followed
    }

    /// Adds what an installed program is told to run. Returns how many of the last words play no part.
    fn follow_runner(&mut self, runner: &str, arguments: &[String], entries: &mut Vec<Entry>) -> usize {
        let (needs_script, runs_all) = (SCRIPT_RUNNERS.contains(&runner), TEST_RUNNERS.contains(&runner));
        let is_module_flag = |word: &String| word == "-m" || word == "--module";
        for (at, word) in arguments.iter().enumerate().filter(|(_, word)| !word.starts_with('-')) {
            let (before, file) = (&arguments[..at], word.split("::").next().unwrap_or(word));
            // To torchrun `-m` is a switch, and other options may follow it.
            let is_module = before.last().is_some_and(is_module_flag)
                || needs_script && before.iter().any(is_module_flag) && self.names_module(word);
            if let Some(script) = Some(file).filter(|it| it.ends_with(".py")).and_then(|it| self.python_script(it)) {
                entries.push(script);
            } else if word.contains(UNKNOWN) && (is_module || needs_script && word.ends_with(".py")) {
                entries.clear();
            } else if is_module && !runs_all {
                entries.push(Entry::Module(word.clone()));
            } else if needs_script && word.ends_with(".py") {
                self.add_absent(word);
            } else {
                continue;
            }
            if !runs_all {
                return arguments.len() - at - 1;
            }
        }
        0
    }

    /// Whether the user has such a module.
    fn names_module(&mut self, word: &str) -> bool {
        let path = word.replace('.', "/");
        self.python_script(&format!("{path}.py")).is_some()
            || self.python_script(&format!("{path}/__main__.py")).is_some()
    }

    fn python_script(&mut self, word: &str) -> Option<Entry> {
        let path = self.path(word);
        let file = self.files.file(&path).or_else(|| self.files.file(path.join("__main__.py")))?;
        Some(Entry::Script(file.path))
    }
}
