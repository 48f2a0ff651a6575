//! Runs a simple command: assignments, then a function, a builtin or a program.

use super::builtins::{self, ARRAY_MARK};
use super::limits::ITEM_BYTES;
use super::quoting::quote;
use super::syntax::{self, Assignment, Part, Redirect, Word};
use super::{Bytes, Flow, Outcome, Shell};

pub fn size(words: &[Bytes]) -> usize {
    words.iter().map(|word| word.len() + ITEM_BYTES).sum()
}

/// Whether the command takes assignments as arguments. Conda writes `\local` to get past aliases.
fn is_declaration(words: &[Word]) -> bool {
    let mut names = words.iter().map(|word| {
        let texts =
            word.iter().map(|part| if let Part::Literal(text) | Part::Quoted(text) = part { &text[..] } else { b"$" });
        texts.flatten().copied().take(9).collect::<Bytes>()
    });
    let name = names.find(|name| !matches!(&name[..], b"builtin" | b"command")).unwrap_or_default();
    matches!(&name[..], b"export" | b"local" | b"declare" | b"typeset" | b"readonly" | b"alias")
}

impl Shell {
    pub(super) fn run_simple(
        &mut self,
        assignments: &[Assignment],
        words: &[Word],
        redirects: &[Redirect],
        is_last: bool,
    ) -> Outcome {
        self.substitution_status = 0;
        let command = if is_declaration(words) { self.expand_declaration(words)? } else { self.expand_words(words)? };
        if command.is_empty() {
            assignments.iter().try_for_each(|assignment| self.perform(assignment, false))?;
            return Ok(if self.redirect(redirects, false)? { self.substitution_status } else { 1 });
        }
        self.trace(|| command.iter().map(|word| word.escape_ascii().to_string()).collect::<Vec<_>>().join(" "));
        if !self.redirect(redirects, command == [b"exec"])? {
            return Ok(1);
        }
        let may_be_alias = words.first().and_then(|word| syntax::literal(word)) == Some(&command[0]);
        self.variables.enter(false);
        let outcome = self.holding(size(&command), |shell| {
            assignments.iter().try_for_each(|assignment| shell.perform(assignment, true))?;
            if may_be_alias
                && shell.is_on("expand_aliases")
                && let Some(text) = shell.aliases.remove(&command[0])
            {
                return shell.run_alias(text, &command);
            }
            shell.run_function(&command).unwrap_or_else(|| shell.run_builtin_or_program(&command, is_last))
        });
        self.variables.leave();
        outcome
    }

    fn trace(&self, line: impl FnOnce() -> String) {
        if self.is_on("xtrace") {
            let _ = self.write(2, format!("+ {}\n", line()).as_bytes());
        }
    }

    /// Assignments among the arguments are not split, and reach the builtin as one word each.
    fn expand_declaration(&mut self, words: &[Word]) -> Outcome<Vec<Bytes>> {
        let (mut command, mut total) = (Vec::new(), 0);
        for word in words {
            self.check_size(total, command.len())?;
            let Some(assignment) = Assignment::from_word(word) else {
                let expanded = self.expand_words(std::slice::from_ref(word))?;
                total += size(&expanded);
                command.extend(expanded);
                continue;
            };
            let mut text = Bytes::from(assignment.name.as_str());
            if let Some(subscript) = &assignment.subscript {
                text.extend([b"[", &self.expand_quoted(subscript)?[..], b"]"].concat());
            }
            text.extend_from_slice(if assignment.is_append { b"+=" } else { b"=" });
            text.extend(matches!(assignment.value[..], [Part::Elements(_)]).then_some(ARRAY_MARK));
            text.extend(self.expand_assigned(&assignment.name, &assignment.value)?);
            total += text.len();
            command.push(text);
        }
        Ok(command)
    }

    fn expand_assigned(&mut self, name: &str, value: &Word) -> Outcome<Bytes> {
        let outer = self.assigned.replace(name.into());
        let expanded = self.expand_value(value);
        self.assigned = outer;
        expanded
    }

    /// `is_temporary` is for an assignment in front of a command, which only that command sees.
    fn perform(&mut self, assignment: &Assignment, is_temporary: bool) -> Outcome<()> {
        let Assignment { name, subscript, is_append, value } = assignment;
        if let ([Part::Elements(words)], false) = (&value[..], is_temporary) {
            let elements = self.expand_elements(words)?;
            return self.assign_array(name, elements, *is_append);
        }
        let subscript = subscript.as_ref().map(|word| self.expand_quoted(word)).transpose()?;
        let value = self.expand_assigned(name, value)?;
        self.trace(|| format!("{name}={}", value.escape_ascii()));
        if is_temporary {
            let outer = self.variables.get(name).cloned().unwrap_or_default();
            *self.variables.shadow(name, false) = super::variables::Variable { is_exported: true, ..outer };
        }
        self.assign_element(name, subscript.as_deref(), value, *is_append)
    }

    /// The alias is out of the table while it runs, so that it can name the command that it hides.
    fn run_alias(&mut self, text: Bytes, command: &[Bytes]) -> Outcome {
        let words: Vec<Bytes> = [text.clone()].into_iter().chain(command[1..].iter().map(|word| quote(word))).collect();
        let outcome = self.evaluate(&words.join(&b' '));
        self.aliases.entry(command[0].clone()).or_insert(text);
        outcome
    }

    fn run_function(&mut self, command: &[Bytes]) -> Option<Outcome> {
        let defined = self.functions.get(&command[0])?;
        let (function, file) = (defined.function.clone(), defined.file.clone());
        let outer_arguments = std::mem::replace(&mut self.arguments, command[1..].to_vec());
        self.variables.enter(true);
        let outcome = self.holding(size(&outer_arguments), |shell| {
            shell.in_frame(&function.name, file, |shell| shell.run_command(&function.body, false))
        });
        self.variables.leave();
        self.arguments = outer_arguments;
        Some(outcome)
    }

    pub(super) fn run_builtin_or_program(&mut self, command: &[Bytes], is_last: bool) -> Outcome {
        match builtins::find(&command[0]).map(|builtin| builtin(self, command)) {
            Some(Err(Flow::Abandon)) => Ok(1),
            Some(outcome) => outcome,
            None => self.run_program(command, is_last),
        }
    }
}
