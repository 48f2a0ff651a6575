//! Words: quotes, and the start of every expansion.

use std::rc::Rc;

use super::{Parsed, Parser, SyntaxError, ends_word};
use crate::shell::quoting::{Escapes, unescape};
use crate::shell::syntax::{Assignment, List, Part, Word, push_literal};
use crate::shell::{Bytes, name_length};

/// Where a word stands, which decides what ends it and which quotes count.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Context {
    Plain,
    /// As `Plain`, but `name[a b]=` may hold spaces.
    Assignment,
    /// After `=~`.
    Regex,
    DoubleQuoted,
    Document,
    Arithmetic,
    Subscript,
    /// Inside `${ }`, up to the brace or `separator`.
    Operand {
        is_quoted: bool,
        separator: u8,
    },
}

impl Context {
    fn is_quoted(self) -> bool {
        matches!(self, Context::DoubleQuoted | Context::Document | Context::Operand { is_quoted: true, .. })
    }

    fn is_ended_by(self, byte: u8, open_brackets: usize) -> bool {
        match self {
            Context::Plain | Context::Assignment => open_brackets == 0 && ends_word(byte),
            Context::Regex => open_brackets == 0 && b" \t\n;&)".contains(&byte),
            Context::DoubleQuoted => byte == b'"',
            Context::Document => false,
            Context::Arithmetic => open_brackets == 0 && b");".contains(&byte),
            Context::Subscript => open_brackets == 0 && byte == b']',
            Context::Operand { separator, .. } => byte == b'}' || byte == separator,
        }
    }

    fn escapes(self, byte: u8) -> bool {
        match self {
            Context::DoubleQuoted => b"$`\\\"".contains(&byte),
            Context::Document => b"$`\\".contains(&byte),
            Context::Operand { is_quoted: true, .. } => b"$`\\\"}".contains(&byte),
            _ => true,
        }
    }
}

fn ends_with_any(word: &Word, bytes: &[u8]) -> bool {
    matches!(word.last(), Some(Part::Literal(text)) if text.last().is_some_and(|last| bytes.contains(last)))
}

impl Parser<'_> {
    pub(super) fn word(&mut self, context: Context) -> Parsed<Option<Word>> {
        self.skip_blanks();
        let word = self.parts(context)?;
        Ok((!word.is_empty()).then_some(word))
    }

    pub(super) fn required_word(&mut self, context: Context) -> Parsed<Word> {
        self.word(context)?.ok_or_else(|| self.unexpected())
    }

    pub(super) fn parts(&mut self, context: Context) -> Parsed<Word> {
        self.nested(|parser| parser.parts_at_this_depth(context))
    }

    fn parts_at_this_depth(&mut self, context: Context) -> Parsed<Word> {
        let is_plain = matches!(context, Context::Plain | Context::Assignment);
        let has_subscript = context == Context::Subscript || (context == Context::Assignment && self.is_at_element());
        let (mut word, mut open_brackets) = (Word::new(), 0_usize);
        while let Some(byte) = self.peek() {
            if is_plain && matches!(self.rest(), [b'<' | b'>', b'(', ..]) {
                self.position += 1;
                word.push(Part::Process { body: self.substitution()?, is_read: byte == b'<' });
                continue;
            }
            if is_plain && byte == b'(' && ends_with_any(&word, b"=") && open_brackets == 0 {
                if Assignment::from_word(&word).is_some_and(|assignment| assignment.value.is_empty()) {
                    word.push(Part::Elements(self.elements()?));
                }
                break;
            }
            let opens_pattern = is_plain && byte == b'(' && ends_with_any(&word, b"?*+@!");
            if !opens_pattern && context.is_ended_by(byte, open_brackets) {
                break;
            }
            if b"\\'`$".contains(&byte) {
                self.count_item()?;
            }
            self.position += 1;
            match byte {
                b'\\' if self.eat("\n") => {}
                b'\\' if self.peek().is_some_and(|next| context.escapes(next)) => {
                    word.push(Part::Quoted(self.take(1).to_vec()));
                }
                b'\'' if !context.is_quoted() => word.push(Part::Quoted(self.single_quoted()?)),
                b'"' if context != Context::Document => word.push(self.double_quoted()?),
                b'`' => word.push(self.backquoted(context)?),
                b'$' => match self.expansion(context)? {
                    Some(part) => word.push(part),
                    None => push_literal(&mut word, byte),
                },
                _ => {
                    match byte {
                        b'(' => open_brackets += 1,
                        b'[' if has_subscript => open_brackets += 1,
                        b')' => open_brackets = open_brackets.saturating_sub(1),
                        b']' if has_subscript => open_brackets = open_brackets.saturating_sub(1),
                        _ => {}
                    }
                    push_literal(&mut word, byte);
                }
            }
        }
        Ok(word)
    }

    /// Whether `name[...]=` or `[...]=` starts here with a space in its subscript.
    fn is_at_element(&self) -> bool {
        let Some(after) = self.rest()[name_length(self.rest())..].strip_prefix(b"[") else { return false };
        let length = after.iter().take(256).take_while(|byte| !b"]\n".contains(byte)).count();
        after[..length].contains(&b' ') && matches!(after[length..], [b']', b'=', ..] | [b']', b'+', b'=', ..])
    }

    pub(super) fn elements(&mut self) -> Parsed<Vec<Word>> {
        self.expect("(")?;
        let mut elements = Vec::new();
        self.skip_lines()?;
        while !self.eat(")") {
            elements.push(self.required_word(Context::Assignment)?);
            self.skip_lines()?;
        }
        Ok(elements)
    }

    /// Reports the line on which the quote opened, which is where the mistake is.
    fn unclosed(line: usize, quote: char) -> SyntaxError {
        SyntaxError { line, cause: format!("the quote {quote} is never closed") }
    }

    fn single_quoted(&mut self) -> Parsed<Bytes> {
        let length = memchr::memchr(b'\'', self.rest()).ok_or_else(|| Self::unclosed(self.line(), '\''))?;
        Ok(self.take(length + 1)[..length].to_vec())
    }

    fn double_quoted(&mut self) -> Parsed<Part> {
        let line = self.line();
        let inner = self.parts(Context::DoubleQuoted)?;
        match self.advance() {
            None => Err(Self::unclosed(line, '"')),
            Some(_) if inner.is_empty() => Ok(Part::Quoted(Bytes::new())),
            Some(_) => Ok(Part::DoubleQuoted(inner)),
        }
    }

    /// The text up to a `quote` that no backslash protects. Backslashes before the bytes in `unprotected` go.
    fn escaped_until(&mut self, quote: u8, unprotected: &[u8]) -> Parsed<Bytes> {
        let (line, mut text) = (self.line(), Bytes::new());
        loop {
            match self.advance().ok_or_else(|| Self::unclosed(line, quote.into()))? {
                byte if byte == quote => return Ok(text),
                b'\\' => {
                    let next = self.advance();
                    text.extend(next.filter(|next| !unprotected.contains(next)).map(|_| b'\\'));
                    text.extend(next);
                }
                byte => text.push(byte),
            }
        }
    }

    fn backquoted(&mut self, context: Context) -> Parsed<Part> {
        let unprotected: &[u8] = if context == Context::DoubleQuoted { b"$`\\\"" } else { b"$`\\" };
        self.escaped_until(b'`', unprotected).map(Part::Backquoted)
    }

    /// What follows a `$`, unless it stands for itself.
    fn expansion(&mut self, context: Context) -> Parsed<Option<Part>> {
        let allows_quotes = !matches!(context, Context::DoubleQuoted | Context::Document);
        Ok(Some(if self.is_at_arithmetic() {
            Part::Arithmetic(self.arithmetic()?)
        } else if self.is_at("(") {
            Part::Command(self.substitution()?)
        } else if self.eat("[") {
            Part::Arithmetic(self.parts_until(Context::Subscript, "]")?)
        } else if self.eat("{") {
            self.braced_parameter(context.is_quoted())?
        } else if allows_quotes && self.eat("'") {
            let (text, _) = unescape(&self.escaped_until(b'\'', b"")?, Escapes::DollarQuote);
            Part::Quoted(text.into_iter().take_while(|&byte| byte != 0).collect())
        } else if allows_quotes && self.eat("\"") {
            self.double_quoted()?
        } else {
            return Ok(self.bare_parameter());
        }))
    }

    pub(super) fn parts_until(&mut self, context: Context, end: &str) -> Parsed<Word> {
        let word = self.parts(context)?;
        self.expect(end)?;
        Ok(word)
    }

    fn substitution(&mut self) -> Parsed<Rc<List>> {
        self.expect("(")?;
        let outer_documents = std::mem::take(&mut self.documents);
        let body = self.list()?;
        self.documents = outer_documents;
        self.expect(")")?;
        Ok(Rc::new(body))
    }

    /// Tells `((a + b))` from `((a) | b)` by where the inner parenthesis closes.
    pub(super) fn is_at_arithmetic(&self) -> bool {
        let Some(inside) = self.rest().strip_prefix(b"((") else { return false };
        let mut depth = 1;
        let close = inside.iter().take(1 << 14).position(|byte| {
            depth += i32::from(*byte == b'(') - i32::from(*byte == b')');
            depth == 0
        });
        close.is_some_and(|close| inside.get(close + 1) == Some(&b')'))
    }

    pub(super) fn arithmetic(&mut self) -> Parsed<Word> {
        self.expect("((")?;
        self.parts_until(Context::Arithmetic, "))")
    }
}
