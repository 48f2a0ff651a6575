//! Redirections and here-documents.

use std::cell::OnceCell;
use std::rc::Rc;

use super::{Context, Parsed, Parser};
use crate::shell::syntax::{Access, Action, Descriptor, Part, Redirect, Word};
use crate::shell::{Bytes, name_length, shown};

/// A here-document whose body starts on the next line.
pub struct PendingDocument {
    delimiter: Bytes,
    is_quoted: bool,
    strips_tabs: bool,
    body: Rc<OnceCell<Word>>,
}

const OPERATORS: [&str; 12] = ["&>>", "&>", "<<<", "<<-", "<<", "<&", "<>", "<", ">>", ">&", ">|", ">"];

impl Parser<'_> {
    pub(super) fn redirect(&mut self) -> Parsed<Option<Redirect>> {
        self.skip_blanks();
        let rest = self.rest();
        let length = match rest {
            [b'{', name @ ..] if name_length(name) > 0 && name.get(name_length(name)) == Some(&b'}') => {
                name_length(name) + 2
            }
            _ => rest.iter().take(4).take_while(|byte| byte.is_ascii_digit()).count(),
        };
        let (prefix, after) = rest.split_at(length);
        let Some(operator) = OPERATORS.into_iter().find(|operator| after.starts_with(operator.as_bytes())) else {
            return Ok(None);
        };
        if matches!(after, [b'<' | b'>', b'(', ..]) || (length > 0 && operator.starts_with('&')) {
            return Ok(None);
        }
        self.position += length + operator.len();
        let descriptor = match prefix {
            [b'{', name @ .., b'}'] => Descriptor::Variable(shown(name).into_owned()),
            [] if operator.starts_with('&') => Descriptor::BothOutputs,
            _ => Descriptor::Number(shown(prefix).parse().unwrap_or(operator.starts_with('>').into())),
        };
        self.skip_blanks();
        let start = self.position;
        let word = self.required_word(Context::Plain)?;
        let action = match operator {
            "<<<" => Action::Text(word),
            "<<" | "<<-" => {
                let written = &self.text[start..self.position];
                let delimiter: Bytes = written.iter().copied().filter(|byte| !b"'\"\\".contains(byte)).collect();
                let (is_quoted, body) = (delimiter != written, Rc::new(OnceCell::new()));
                let strips_tabs = operator == "<<-";
                self.documents.push(PendingDocument { delimiter, is_quoted, strips_tabs, body: body.clone() });
                Action::Document(body)
            }
            "<&" | ">&" => Action::Duplicate(word),
            "<" => Action::Open(Access::Read, word),
            "<>" => Action::Open(Access::ReadWrite, word),
            ">>" | "&>>" => Action::Open(Access::Append, word),
            _ => Action::Open(Access::Write, word),
        };
        Ok(Some(Redirect { descriptor, action }))
    }

    /// Reads the bodies that the line just ended has asked for.
    pub(super) fn read_documents(&mut self) -> Parsed<()> {
        for document in std::mem::take(&mut self.documents) {
            let (first_line, mut text) = (self.line(), Bytes::new());
            while !self.rest().is_empty() {
                let mut line = self.take(memchr::memchr(b'\n', self.rest()).unwrap_or(self.rest().len()));
                self.eat("\n");
                while document.strips_tabs && line.starts_with(b"\t") {
                    line = &line[1..];
                }
                if line == document.delimiter {
                    break;
                }
                text.extend_from_slice(line);
                text.push(b'\n');
            }
            let body = if document.is_quoted {
                vec![Part::Quoted(text)]
            } else {
                let mut inner = Parser { depth: self.depth, items: self.items, ..Parser::new(&text, first_line) };
                let body = inner.parts(Context::Document)?;
                self.items = inner.items;
                body
            };
            document.body.get_or_init(|| body);
        }
        Ok(())
    }
}
