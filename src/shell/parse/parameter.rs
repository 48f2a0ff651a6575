//! `$name` and `${name...}`.

use std::rc::Rc;

use super::{Context, Parsed, Parser};
use crate::shell::syntax::{Operation, Parameter, Part, Word};
use crate::shell::{name_length, shown};

/// The length of the variable, position or special parameter that `text` starts with.
fn parameter_length(text: &[u8]) -> usize {
    match text.first() {
        Some(b'0'..=b'9') => text.iter().take_while(|byte| byte.is_ascii_digit()).count(),
        Some(b'@' | b'*' | b'#' | b'?' | b'-' | b'$' | b'!') => 1,
        _ => name_length(text),
    }
}

impl Parser<'_> {
    pub(super) fn bare_parameter(&mut self) -> Option<Part> {
        let length = if self.peek()?.is_ascii_digit() { 1 } else { parameter_length(self.rest()) };
        let name = shown(self.take(length)).into_owned();
        let parameter = Parameter { name, subscript: None, is_indirect: false, operation: Operation::Value };
        (length > 0).then(|| Part::Parameter(Rc::new(parameter)))
    }

    /// What follows `${`.
    pub(super) fn braced_parameter(&mut self, is_quoted: bool) -> Parsed<Part> {
        let start = self.position;
        let parameter = self.parameter(is_quoted)?.filter(|_| self.is_at("}"));
        if parameter.is_none() {
            self.operand(is_quoted, b'}')?;
        }
        self.expect("}")?;
        Ok(match parameter {
            Some(parameter) => Part::Parameter(Rc::new(parameter)),
            None => Part::Foreign(self.text[start..self.position].iter().take(80).copied().collect()),
        })
    }

    fn parameter(&mut self, is_quoted: bool) -> Parsed<Option<Parameter>> {
        let after = self.rest().get(1..).unwrap_or_default();
        let length = parameter_length(after);
        let is_length = length > 0 && matches!(after.get(length), Some(b'}' | b'[')) && self.eat("#");
        let is_indirect = length > 0 && !is_length && !after.starts_with(b"-") && self.eat("!");
        let name = shown(self.take(parameter_length(self.rest()))).into_owned();
        if name.is_empty() {
            return Ok(None);
        }
        let subscript = if self.eat("[") { Some(self.parts_until(Context::Subscript, "]")?) } else { None };
        let operation = if is_length {
            Some(Operation::Length)
        } else if is_indirect && (self.is_at("*}") || self.is_at("@}")) {
            Some(Operation::Names { is_joined: self.advance() == Some(b'*') })
        } else {
            self.operation(is_quoted)?
        };
        Ok(operation.map(|operation| Parameter { name, subscript, is_indirect, operation }))
    }

    fn operand(&mut self, is_quoted: bool, separator: u8) -> Parsed<Word> {
        self.parts(Context::Operand { is_quoted, separator })
    }

    fn operation(&mut self, is_quoted: bool) -> Parsed<Option<Operation>> {
        Ok(Some(match *self.rest() {
            [b'}', ..] => Operation::Value,
            [b':', kind @ (b'-' | b'=' | b'?' | b'+'), ..] | [kind @ (b'-' | b'=' | b'?' | b'+'), ..] => {
                let includes_empty = self.eat(":");
                self.position += 1;
                Operation::Fallback { kind, includes_empty, word: self.operand(is_quoted, b'}')? }
            }
            [b':', ..] => {
                self.position += 1;
                let offset = self.operand(false, b':')?;
                Operation::Slice { offset, length: if self.eat(":") { Some(self.operand(false, b'}')?) } else { None } }
            }
            [sign @ (b'#' | b'%' | b'^' | b','), next, ..] => {
                let is_doubled = next == sign;
                self.position += 1 + usize::from(is_doubled);
                let pattern = self.operand(false, b'}')?;
                match sign {
                    b'#' | b'%' => Operation::Trim { is_suffix: sign == b'%', is_longest: is_doubled, pattern },
                    _ => Operation::Case { is_upper: sign == b'^', is_all: is_doubled, pattern },
                }
            }
            [b'/', next, ..] => {
                let mode = b"/#%".contains(&next).then_some(next);
                self.position += 1 + usize::from(mode.is_some());
                // In `${name///}` the third slash is the pattern.
                let slash = (mode == Some(b'/') && self.eat("/")).then(|| Part::Literal(b"/".to_vec()));
                let pattern = slash.into_iter().chain(self.operand(false, b'/')?).collect();
                self.eat("/");
                Operation::Replace { mode, pattern, replacement: self.operand(false, b'}')? }
            }
            [b'@', letter @ (b'Q' | b'E' | b'U' | b'u' | b'L' | b'a'), ..] => {
                self.position += 2;
                Operation::Transform(letter)
            }
            _ => return Ok(None),
        }))
    }
}
