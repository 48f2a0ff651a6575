//! Env files, which people write both as shell and in Docker's way, where all that follows the `=` is the value.
//!
//! A line is shell unless a shell would lose part of its value. Then it is text, or an error if it could be either.

use std::collections::BTreeMap;
use std::path::Path;

use super::parse::Parser;
use super::{Bytes, Flow, Outcome, Shell, Stop, name_length, settle, shown};
use crate::format::text;

/// The characters that `printf %q` puts a backslash before.
const SPECIAL: &[u8] = b" \t$`\"'\\;&|<>()#~*?[]{}!,^";

enum Reading<'a> {
    Shell,
    Text { name: &'a [u8], value: &'a [u8] },
    Unclear { name: &'a [u8], cause: String },
}

impl Shell {
    /// Every assignment exports. Those that were taken as text are also noted in `as_text`.
    pub fn source_env_file(
        &mut self,
        file: &Path,
        bytes: &[u8],
        as_text: &mut BTreeMap<Bytes, Bytes>,
    ) -> Result<(), Stop> {
        let lines: Bytes = text::normalise(bytes).into_iter().map(|it| if it == b'\r' { b'\n' } else { it }).collect();
        self.set_option("allexport", true);
        let file = file.as_os_str().as_encoded_bytes().into();
        settle(self.in_frame(b"source", file, |shell| shell.read_lines(&lines, as_text)), 1).map(drop)
    }

    fn read_lines(&mut self, text: &[u8], as_text: &mut BTreeMap<Bytes, Bytes>) -> Outcome {
        if let Some(position) = memchr::memchr(0, text) {
            self.line = text::line_at(text, position);
            return Err(self.give_up("no variable can hold a NUL byte"));
        }
        let mut parser = Parser::new(text, 1);
        loop {
            self.check_time()?;
            let (number, line) = parser.upcoming_line().map_err(|error| self.syntax_failure(error))?;
            self.line = number;
            match self.reading(line, text) {
                Reading::Text { name, value } => {
                    self.assign(&shown(name), value.to_vec())?;
                    as_text.insert(name.into(), value.into());
                    parser.skip(line.len());
                }
                Reading::Unclear { name, cause } => {
                    return Err(self.give_up(format_args!("the value of {} needs quotes: {cause}", shown(name))));
                }
                Reading::Shell => {
                    let Some(list) = parser.next_line().map_err(|error| self.syntax_failure(error))? else {
                        return Ok(0);
                    };
                    match self.holding(parser.size(), |shell| shell.run_list(&list)) {
                        Err(Flow::Abandon) => return Err(self.give_up("it cannot be evaluated")),
                        outcome => outcome?,
                    };
                }
            }
        }
    }

    fn reading<'a>(&self, line: &'a [u8], file: &[u8]) -> Reading<'a> {
        let (name @ [_, ..], [b'=', value @ ..]) = line.split_at(name_length(line)) else { return Reading::Shell };
        let value = value.trim_ascii_end();
        let text_unless = |cause: Option<String>| match cause {
            Some(cause) => Reading::Unclear { name, cause },
            None => Reading::Text { name, value },
        };
        match value {
            // `IFS=: read a b` is an idiom.
            _ if name == b"IFS" => return Reading::Shell,
            [b'"' | b'\'', ..] | [b'$', b'"' | b'\'', ..] => return Reading::Shell,
            [b'(', ..] if memchr::memmem::find(file, &[b"${", name].concat()).is_some() => return Reading::Shell,
            [b'(', ..] => return text_unless(Some("a shell takes `(` for an array".into())),
            _ if is_json(value) => return text_unless(None),
            _ => {}
        }
        let Some(rest) = Parser::after_first_word(line) else {
            // A quote or a substitution is still open at the end of the line.
            return if value.contains(&b'$') { Reading::Shell } else { text_unless(shell_syntax(value)) };
        };
        let (word, rest) = (&line[name.len() + 1..line.len() - rest.len()], rest.trim_ascii());
        let is_exported = rest.strip_prefix(b";").is_some_and(|it| it.trim_ascii().starts_with(b"export "));
        if !(rest.is_empty() || rest.starts_with(b"#") || is_exported) {
            return text_unless(shell_syntax(value));
        }
        if word.iter().any(|byte| b"\"'".contains(byte)) {
            return Reading::Shell;
        }
        match self.stray_dollar(word) {
            Some(cause) => text_unless(Some(cause)),
            None if has_stray_backslash(word) => text_unless(shell_syntax(value)),
            None => Reading::Shell,
        }
    }

    /// A `$` that is more likely part of a password than meant as a variable.
    fn stray_dollar(&self, word: &[u8]) -> Option<String> {
        let is_stray = |&position: &usize| {
            let after = &word[position + 1..];
            let name = &after[..name_length(after)];
            match after {
                _ if word[..position].ends_with(b"\\") => false,
                [b'0'..=b'9' | b'!' | b'@' | b'*' | b'#' | b'?' | b'-', ..] => !word[..position].ends_with(b"$"),
                [b'$', next, ..] => next.is_ascii_alphanumeric(),
                _ => {
                    let is_within_a_word = word[..position].last().is_some_and(u8::is_ascii_alphanumeric);
                    is_within_a_word && name.iter().any(u8::is_ascii_lowercase) && self.text(&shown(name)).is_none()
                }
            }
        };
        memchr::memchr_iter(b'$', word).find(is_stray).map(|_| "a shell would take its `$` for a variable".into())
    }
}

/// An object or a list with quotes in it, which a shell would remove.
fn is_json(value: &[u8]) -> bool {
    let quote = value.iter().position(|byte| b"\"'".contains(byte));
    matches!(value, [b'{' | b'[', ..]) && quote.is_some_and(|position| value[position - 1] != b'\\')
}

fn has_stray_backslash(mut word: &[u8]) -> bool {
    while let Some(position) = memchr::memchr(b'\\', word) {
        match word.get(position + 1) {
            Some(next) if SPECIAL.contains(next) => word = &word[position + 2..],
            next => return next.is_some(),
        }
    }
    false
}

/// What suggests that a value was meant as shell after all.
fn shell_syntax(value: &[u8]) -> Option<String> {
    let signs = ["$", "`", ";", " #", "\t#", "&&", "||"];
    let is_assignment = |word: &[u8]| matches!(word.split_at(name_length(word)), ([_, ..], [b'=', ..]));
    if let Some(sign) = signs.iter().find(|sign| memchr::memmem::find(value, sign.as_bytes()).is_some()) {
        Some(format!("its `{}` may be text or shell", sign.trim()))
    } else if value.split(u8::is_ascii_whitespace).skip(1).any(is_assignment) {
        Some("the line may set one variable or several".into())
    } else {
        value.ends_with(b"\\").then(|| "it may go on in the next line".into())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::shell::Powers;

    /// The value of `A`, in a file whose second line is `line`, and whose third must be read too.
    fn read(line: &str) -> Result<String, Stop> {
        let mut shell = Shell::new("test", Vec::new(), Powers::VariablesOnly, Duration::from_secs(60));
        shell.source_env_file("f".as_ref(), format!("H=h\n{line}\nZ=don't\n").as_bytes(), &mut BTreeMap::new())?;
        assert_eq!(shell.get("Z"), Some(&b"don't"[..]), "{line}");
        Ok(shown(shell.get("A").unwrap()).into())
    }

    #[test]
    fn a_value_that_a_shell_would_damage_is_text() {
        for value in [
            "postgres://db/x?a=1&b=2",
            r#"{"a": 1, "b": "$H; \"q\""}"#,
            r#"{"a":1}"#,
            "['a','b']",
            "two words",
            "hello true",
            "-Xmx1g -Da=b",
            "say \"hi\"",
            " b",
            "a|b",
            "<none>",
            "a>b",
            "f(x)",
            "it's",
            r"C:\dir\file",
            r"^a\.b",
        ] {
            assert_eq!(read(&format!("A={value}")).as_deref(), Ok(value));
        }
    }

    #[test]
    fn shell_stays_shell() {
        let cases = [
            ("A=$H/x # note", "h/x"),
            ("A=", ""),
            ("A='pa$sword'", "pa$sword"),
            (r"A=/x:\$A", "/x:$A"),
            (r"A=a\ b", "a b"),
            ("A=/x:\"$H\"/y", "/x:h/y"),
            ("A=/x:$unset_one:$UNSET", "/x::"),
            ("A=${UNSET:-a b}", "a b"),
            ("A=$((1 + 2))", "3"),
            ("A=\"a\nB=b c\"", "a\nB=b c"),
            ("A=1; export A", "1"),
            ("export B=2 A=1", "1"),
            ("if true; then\nB=2; A=1\nfi", "1"),
            ("L=(x y)\nA=${L[1]}", "y"),
            ("B=1\rA=2", "2"),
            (r#"A={\"a\":1}"#, r#"{"a":1}"#),
        ];
        for (line, expected) in cases {
            assert_eq!(read(line).as_deref(), Ok(expected), "{line}");
        }
    }

    #[test]
    fn what_could_be_either_is_an_error_with_its_line() {
        for line in [
            "A=a;b",
            "A=Server=x;Database=y",
            "A=1;",
            "A=one B=two",
            "A=two words # note",
            "A=http://$H/?a=1&b=2",
            "A=pa$sword",
            "A=pa$$word",
            "A=$2b$10$hash",
            "A=(none)",
            "A=${a b}",
            "export A=x?a=1&b=2",
            "export A=a|true",
            "A = 1",
            "a.b=1",
            "A=\0",
        ] {
            assert!(matches!(read(line), Err(Stop::Failed(text)) if text.starts_with("f: line 2: ")), "{line}");
        }
    }
}
