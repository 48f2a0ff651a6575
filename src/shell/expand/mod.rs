//! Turns words into text. A word first becomes pieces that remember how they were quoted; the pieces are then joined,
//! made into a pattern, or split into fields and matched against file names.

mod braces;
mod glob;
mod parameter;

use super::limits::ITEM_BYTES;
use super::pattern::Pattern;
use super::quoting::{backslashed, quote};
use super::syntax::{Assignment, Part, Word};
use super::variables::Elements;
use super::{Bytes, Outcome, Shell, decimal, shown};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Quoting {
    /// Written in the script without quotes: its wildcards count.
    Bare,
    /// The result of an expansion without quotes: it is split as well.
    Expanded,
    Quoted,
}

enum Piece {
    Text(Bytes, Quoting),
    /// Between the items of `$@` or an array.
    Gap,
}

#[derive(Default)]
struct Pieces {
    pieces: Vec<Piece>,
    size: usize,
}

/// One word of a command, before file names are matched.
#[derive(Default)]
struct Field {
    text: Bytes,
    /// The same with quoted wildcards escaped.
    pattern: Bytes,
    has_wildcard: bool,
}

impl Field {
    fn push(&mut self, byte: u8, quoting: Quoting) {
        self.text.push(byte);
        if quoting == Quoting::Quoted && is_special(byte) {
            self.pattern.push(b'\\');
        }
        self.pattern.push(byte);
        self.has_wildcard |= quoting != Quoting::Quoted && b"*?[(".contains(&byte);
    }
}

/// Whether a byte can mean something in a pattern or a regular expression.
fn is_special(byte: u8) -> bool {
    b"\\*?[]()|!@+-^$.{}&".contains(&byte)
}

impl Pieces {
    fn joined(self, escapes: impl Fn(u8) -> bool) -> Bytes {
        let texts = self.pieces.into_iter().map(|piece| match piece {
            Piece::Text(text, Quoting::Quoted) if text.iter().any(|&byte| escapes(byte)) => {
                backslashed(&text, &escapes)
            }
            Piece::Text(text, _) => text,
            Piece::Gap => b" ".to_vec(),
        });
        texts.collect::<Vec<_>>().concat()
    }
}

impl Shell {
    /// The words of a command, after every expansion.
    pub(super) fn expand_words(&mut self, words: &[Word]) -> Outcome<Vec<Bytes>> {
        let (mut expanded, mut size) = (Vec::new(), 0);
        for word in words {
            let alternatives = self.expand_braces(word)?;
            for word in alternatives.as_deref().unwrap_or(std::slice::from_ref(word)) {
                let pieces = self.pieces(word, false)?;
                for field in self.split(pieces)? {
                    let names = self.file_names(field)?;
                    size += names.iter().map(Vec::len).sum::<usize>();
                    expanded.extend(names);
                    self.check_size(size, expanded.len())?;
                }
            }
        }
        Ok(expanded)
    }

    /// A word that stays one word.
    pub(super) fn expand_text(&mut self, word: &[Part]) -> Outcome<Bytes> {
        Ok(self.pieces(word, false)?.joined(|_| false))
    }

    /// The right side of an assignment, where `~` also counts after a colon.
    pub(super) fn expand_value(&mut self, word: &[Part]) -> Outcome<Bytes> {
        Ok(self.pieces(word, true)?.joined(|_| false))
    }

    pub(super) fn expand_quoted(&mut self, word: &[Part]) -> Outcome<Bytes> {
        let mut pieces = Pieces::default();
        self.add_word(&mut pieces, word, Quoting::Quoted, false)?;
        Ok(pieces.joined(|_| false))
    }

    /// A word with a backslash before each quoted byte that a pattern or a regular expression would act on.
    pub(super) fn expand_escaped(&mut self, word: &[Part]) -> Outcome<Bytes> {
        Ok(self.pieces(word, false)?.joined(is_special))
    }

    pub(super) fn expand_pattern(&mut self, word: &[Part], ignores_case: bool) -> Outcome<Pattern> {
        let text = self.expand_escaped(word)?;
        self.pattern(&text, ignores_case)
    }

    pub(super) fn expand_number(&mut self, word: &[Part]) -> Outcome<i64> {
        let expression = self.expand_quoted(word)?;
        self.calculate(&expression)
    }

    pub(super) fn expand_elements(&mut self, words: &[Word]) -> Outcome<Elements> {
        let (mut elements, mut size) = (Elements::new(), 0);
        for word in words {
            let known = elements.len();
            match Assignment::from_word(word) {
                Some(Assignment { name, subscript: Some(key), value, .. }) if name.is_empty() => {
                    elements.push((Some(self.expand_quoted(&key)?), self.expand_value(&value)?));
                }
                _ => {
                    elements.extend(self.expand_words(std::slice::from_ref(word))?.into_iter().map(|item| (None, item)))
                }
            }
            size += elements[known..]
                .iter()
                .map(|(key, item)| key.as_ref().map_or(0, Vec::len) + item.len())
                .sum::<usize>();
            self.check_size(size, elements.len())?;
        }
        Ok(elements)
    }

    fn pieces(&mut self, word: &[Part], is_assignment: bool) -> Outcome<Pieces> {
        let mut pieces = Pieces::default();
        self.add_word(&mut pieces, word, Quoting::Bare, is_assignment)?;
        Ok(pieces)
    }

    fn add(&self, pieces: &mut Pieces, text: Bytes, quoting: Quoting) -> Outcome<()> {
        pieces.size += text.len() + ITEM_BYTES / 2;
        pieces.pieces.push(Piece::Text(text, quoting));
        self.check_size(pieces.size, 0)
    }

    /// `quoting` is what the word's unquoted text counts as.
    fn add_word(&mut self, pieces: &mut Pieces, word: &[Part], quoting: Quoting, is_assignment: bool) -> Outcome<()> {
        let result = if quoting == Quoting::Quoted { quoting } else { Quoting::Expanded };
        for (index, part) in word.iter().enumerate() {
            let (text, quoting) = match part {
                Part::Literal(text) if quoting != Quoting::Quoted && text.contains(&b'~') => {
                    let segments: Vec<_> = text.split_inclusive(|&byte| is_assignment && byte == b':').collect();
                    for (count, segment) in segments.iter().enumerate() {
                        let home = self
                            .home_directory(segment, index + 1 == word.len())
                            .filter(|_| index + count == 0 || count > 0);
                        let rest = &segment[home.as_ref().map_or(0, |(_, length)| *length)..];
                        home.map_or(Ok(()), |(home, _)| self.add(pieces, home, Quoting::Quoted))?;
                        self.add(pieces, rest.to_vec(), quoting)?;
                    }
                    continue;
                }
                Part::Literal(text) => (text.clone(), quoting),
                Part::Quoted(text) => (text.clone(), Quoting::Quoted),
                Part::DoubleQuoted(inner) => {
                    self.add_word(pieces, inner, Quoting::Quoted, false)?;
                    continue;
                }
                Part::Parameter(parameter) => {
                    self.deeper(|shell| shell.add_parameter(pieces, parameter, result))?;
                    continue;
                }
                Part::Command(body) => (self.command_output(body)?, result),
                Part::Backquoted(text) => (self.capture(|shell| shell.evaluate(text))?, result),
                Part::Arithmetic(expression) => (decimal(self.expand_number(expression)?), result),
                Part::Process { body, is_read } => (self.substitute_process(body, *is_read)?, Quoting::Quoted),
                Part::Elements(words) => (self.array_text(words)?, Quoting::Quoted),
                Part::Foreign(text) => return Err(self.abandon(format_args!("${{{}: bad substitution", shown(text)))),
            };
            self.add(pieces, text, quoting)?;
        }
        Ok(())
    }

    /// An array's elements, expanded and quoted again, for `eval` and `declare`.
    fn array_text(&mut self, words: &[Word]) -> Outcome<Bytes> {
        let elements = self.expand_elements(words)?.into_iter().map(|(key, item)| match key {
            Some(key) => [b"[", &quote(&key)[..], b"]=", &quote(&item)].concat(),
            None => quote(&item),
        });
        Ok([b"(", &elements.collect::<Vec<_>>().join(&b' ')[..], b")"].concat())
    }

    /// What the `~` or `~user` at the start of `text` stands for, and its length.
    fn home_directory(&self, text: &[u8], ends_word: bool) -> Option<(Bytes, usize)> {
        let length = text.iter().position(|byte| b"/:".contains(byte)).or(ends_word.then_some(text.len()))?;
        let home = match text[..length].strip_prefix(b"~")? {
            b"" => self.text("HOME")?,
            b"+" => self.text("PWD")?,
            b"-" => self.text("OLDPWD")?,
            // The C library would load the image's NSS modules into this process.
            user => {
                let accounts = self.read_file(b"/etc/passwd").ok()?;
                let mut entries = accounts.split(|&byte| byte == b'\n').map(|line| line.split(|&byte| byte == b':'));
                entries.find_map(|mut fields| (fields.next()? == user).then(|| fields.nth(4))?)?.to_vec()
            }
        };
        Some((home, length))
    }

    pub(super) fn separators(&self) -> Bytes {
        self.text("IFS").unwrap_or_else(|| b" \t\n".to_vec())
    }

    fn split(&self, pieces: Pieces) -> Outcome<Vec<Field>> {
        let separators = self.separators();
        let (mut fields, mut current) = (Vec::new(), None::<Field>);
        // Blanks next to a separator such as `:` belong to it.
        let mut was_ended_by_blank = false;
        for piece in pieces.pieces {
            let Piece::Text(text, quoting) = piece else {
                fields.extend(current.take());
                continue;
            };
            if quoting == Quoting::Quoted {
                current.get_or_insert_default();
            }
            for byte in text {
                if quoting != Quoting::Expanded || !separators.contains(&byte) {
                    current.get_or_insert_default().push(byte, quoting);
                    continue;
                }
                let is_blank = b" \t\n".contains(&byte);
                match current.take() {
                    Some(field) => fields.push(field),
                    None if is_blank => continue,
                    None if was_ended_by_blank => {}
                    None => fields.push(Field::default()),
                }
                was_ended_by_blank = is_blank;
                self.check_size(0, fields.len())?;
            }
        }
        fields.extend(current);
        Ok(fields)
    }
}
