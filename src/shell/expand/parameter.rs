//! `${name...}` in all its forms.

use super::{Piece, Pieces, Quoting};
use crate::shell::builtins::SHORT_OPTIONS;
use crate::shell::pattern::Pattern;
use crate::shell::quoting::{Escapes, quote, unescape};
use crate::shell::syntax::{Operation, Parameter, Word};
use crate::shell::variables::split_target;
use crate::shell::{Bytes, Flow, Outcome, Shell, Stop, decimal, shown};

/// What a parameter holds. An unset one has no items.
struct Found {
    items: Vec<Bytes>,
    shape: Shape,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Shape {
    Single,
    /// `@`.
    Separate,
    /// `*`.
    Joined,
}

impl Found {
    fn single(text: Option<Bytes>) -> Found {
        Found { items: text.into_iter().collect(), shape: Shape::Single }
    }
}

fn shape_of(subscript: &[u8]) -> Option<Shape> {
    match subscript {
        b"@" => Some(Shape::Separate),
        b"*" => Some(Shape::Joined),
        _ => None,
    }
}

impl Shell {
    pub(super) fn add_parameter(
        &mut self,
        pieces: &mut Pieces,
        parameter: &Parameter,
        quoting: Quoting,
    ) -> Outcome<()> {
        let mut name = parameter.name.clone();
        let mut subscript = parameter.subscript.as_ref().map(|word| self.expand_quoted(word)).transpose()?;
        let mut found = self.look_up(&name, subscript.as_deref())?;
        if let Operation::Names { is_joined } = parameter.operation {
            let names = self.variables.visible().into_iter().filter(|(known, _)| known.starts_with(&name));
            let items = names.filter(|(_, variable)| !variable.value.items().is_empty()).map(|(name, _)| name.into());
            found = Found { items: items.collect(), shape: if is_joined { Shape::Joined } else { Shape::Separate } };
        } else if parameter.is_indirect && subscript.is_some() && found.shape != Shape::Single {
            found.items = self.value(&name).keys();
        } else if parameter.is_indirect && self.resolve(&name) != name {
            found = Found::single(Some(self.resolve(&name).as_bytes().to_vec()));
        } else if parameter.is_indirect
            && let Some(target) = found.items.pop()
        {
            (name, subscript) = match split_target(&target) {
                Some((name, subscript)) => (name.into(), subscript.map(<[u8]>::to_vec)),
                None => (shown(&target).into_owned(), None),
            };
            found = self.look_up(&name, subscript.as_deref())?;
        }
        if let Operation::Fallback { kind, includes_empty, word } = &parameter.operation {
            // `HOSTNAME=${HOSTNAME:-a}` asks whether anybody has set it, and bash's own value is no answer.
            let sets_default = *kind == b'=' || (*kind == b'-' && self.assigned.as_ref() == Some(&name));
            if sets_default && self.has_only_built_in(&name) {
                found.items.clear();
            }
            let is_missing =
                found.items.is_empty() || (*includes_empty && matches!(&found.items[..], [only] if only.is_empty()));
            match (kind, is_missing) {
                (b'-', true) | (b'+', false) => {
                    let known = pieces.pieces.len();
                    self.add_word(pieces, word, quoting, false)?;
                    let stays_a_word = word.is_empty() && pieces.pieces.len() == known;
                    return if stays_a_word { self.add(pieces, Bytes::new(), quoting) } else { Ok(()) };
                }
                (b'+', true) => found.items.clear(),
                (b'=', true) => {
                    let value = self.expand_text(word)?;
                    let target = split_target(name.as_bytes()).ok_or_else(|| self.bad_name(name.as_bytes()))?.0;
                    self.assign_element(target, subscript.as_deref(), value.clone(), false)?;
                    found = Found::single(Some(value));
                }
                (b'?', true) => {
                    let reason = self.expand_text(word)?;
                    return Err(self.not_set(&name, &reason));
                }
                _ => {}
            }
        } else if found.items.is_empty() && found.shape == Shape::Single && self.is_on("nounset") {
            return Err(self.not_set(&name, b""));
        }
        let found = self.operate(&name, found, &parameter.operation)?;
        self.add_items(pieces, found, quoting)
    }

    fn not_set(&self, name: &str, reason: &[u8]) -> Flow {
        self.complain(format_args!(
            "{name}: {}",
            if reason.is_empty() { "unbound variable".into() } else { shown(reason) }
        ));
        Flow::Stop(Stop::Exit(1))
    }

    fn add_items(&self, pieces: &mut Pieces, found: Found, quoting: Quoting) -> Outcome<()> {
        let separator: Bytes =
            if found.items.len() > 1 { self.separators().into_iter().take(1).collect() } else { Bytes::new() };
        if found.shape == Shape::Single
            || (found.shape == Shape::Joined && (quoting == Quoting::Quoted || !separator.is_empty()))
        {
            return self.add(pieces, found.items.join(&separator[..]), quoting);
        }
        for (index, item) in found.items.into_iter().enumerate() {
            pieces.pieces.extend((index > 0).then_some(Piece::Gap));
            self.add(pieces, item, quoting)?;
        }
        Ok(())
    }

    fn look_up(&mut self, name: &str, subscript: Option<&[u8]>) -> Outcome<Found> {
        if let Some(shape) = shape_of(name.as_bytes()) {
            return Ok(Found { items: self.arguments.clone(), shape });
        }
        if let Some(shape) = subscript.and_then(shape_of) {
            return Ok(Found { items: self.value(name).items().into_iter().map(<[u8]>::to_vec).collect(), shape });
        }
        Ok(Found::single(match (name, name.parse::<usize>()) {
            (_, Ok(0)) => Some(self.name.clone()),
            (_, Ok(position)) => self.arguments.get(position - 1).cloned(),
            ("#", _) => Some(decimal(self.arguments.len())),
            ("?", _) => Some(decimal(self.status)),
            ("$", _) => Some(decimal(self.children.shell_pid)),
            ("!", _) => self.children.last_background.map(decimal),
            ("-", _) => {
                Some(SHORT_OPTIONS.iter().filter(|(_, name)| self.is_on(name)).map(|(letter, _)| *letter).collect())
            }
            _ => self.element(name, subscript)?,
        }))
    }

    fn operate(&mut self, name: &str, mut found: Found, operation: &Operation) -> Outcome<Found> {
        match operation {
            Operation::Value | Operation::Names { .. } | Operation::Fallback { .. } => {}
            Operation::Length if found.shape == Shape::Single => {
                found = Found::single(Some(decimal(found.items.first().map_or(0, Vec::len))));
            }
            Operation::Length => found = Found::single(Some(decimal(found.items.len()))),
            Operation::Slice { offset, length } if found.shape == Shape::Single => {
                for item in &mut found.items {
                    self.slice(item, offset, length.as_ref())?;
                }
            }
            Operation::Slice { offset, length } => {
                if shape_of(name.as_bytes()).is_some() {
                    found.items.insert(0, self.name.clone());
                }
                self.slice(&mut found.items, offset, length.as_ref())?;
            }
            Operation::Trim { is_suffix, is_longest, pattern } => {
                let pattern = self.expand_pattern(pattern, false)?;
                let pattern = if *is_suffix { pattern.reversed() } else { pattern };
                for item in &mut found.items {
                    self.trim(item, &pattern, *is_suffix, *is_longest)?;
                }
            }
            Operation::Replace { mode, pattern, replacement } => {
                let pattern = self.expand_pattern(pattern, self.is_on("nocasematch"))?;
                let pattern = if *mode == Some(b'%') { pattern.reversed() } else { pattern };
                let (replacement, mut size) = (self.expand_text(replacement)?, 0);
                for item in &mut found.items {
                    self.replace(item, &pattern, *mode, &replacement)?;
                    size += item.len();
                    self.check_size(size, 0)?;
                }
            }
            Operation::Case { is_upper, is_all, pattern } => {
                let pattern =
                    if pattern.is_empty() { self.pattern(b"?", false)? } else { self.expand_pattern(pattern, false)? };
                for byte in
                    found.items.iter_mut().flat_map(|item| item.iter_mut().take(if *is_all { usize::MAX } else { 1 }))
                {
                    if self.matches(&pattern, &[*byte])? {
                        *byte = if *is_upper { byte.to_ascii_uppercase() } else { byte.to_ascii_lowercase() };
                    }
                }
            }
            Operation::Transform(letter) => {
                for item in &mut found.items {
                    match letter {
                        b'Q' => *item = quote(item),
                        b'E' => *item = unescape(item, Escapes::DollarQuote).0,
                        b'U' => item.make_ascii_uppercase(),
                        b'L' => item.make_ascii_lowercase(),
                        b'u' => item.iter_mut().take(1).for_each(u8::make_ascii_uppercase),
                        _ => {
                            *item = self.variables.get(name).map(|found| found.attributes()).unwrap_or_default().into()
                        }
                    }
                }
            }
        }
        Ok(found)
    }

    fn slice<T>(&mut self, items: &mut Vec<T>, offset: &Word, length: Option<&Word>) -> Outcome<()> {
        let count = items.len() as i64;
        let start = match self.expand_number(offset)? {
            offset if offset < -count => count,
            offset if offset < 0 => count + offset,
            offset => offset.min(count),
        };
        let end = match length.map(|length| self.expand_number(length)).transpose()? {
            None => count,
            Some(length) if length < 0 => count + length,
            Some(length) => start.saturating_add(length).min(count),
        };
        items.truncate(end.max(start) as usize);
        items.drain(..start as usize);
        Ok(())
    }

    /// Removes a match from one end, and says whether there was one. A suffix takes a reversed pattern.
    fn trim(&self, text: &mut Bytes, pattern: &Pattern, is_suffix: bool, is_longest: bool) -> Outcome<bool> {
        if is_suffix {
            text.reverse();
        }
        let lengths = self.matching_lengths(pattern, text)?;
        text.drain(..if is_longest { lengths.last() } else { lengths.first() }.copied().unwrap_or(0));
        if is_suffix {
            text.reverse();
        }
        Ok(!lengths.is_empty())
    }

    fn replace(&self, text: &mut Bytes, pattern: &Pattern, mode: Option<u8>, replacement: &[u8]) -> Outcome<()> {
        if let Some(anchor @ (b'#' | b'%')) = mode {
            if self.trim(text, pattern, anchor == b'%', true)? {
                let place = if anchor == b'%' { text.len() } else { 0 };
                text.splice(place..place, replacement.iter().copied());
            }
            return Ok(());
        }
        let (mut result, mut rest) = (Bytes::new(), &text[..]);
        while let Some(&first) = rest.first() {
            let length = self.matching_lengths(pattern, rest)?.last().copied().unwrap_or(0);
            result.extend_from_slice(if length > 0 { replacement } else { std::slice::from_ref(&first) });
            self.check_size(result.len(), 0)?;
            rest = &rest[length.max(1)..];
            if length > 0 && mode.is_none() {
                break;
            }
        }
        *text = [&result, rest].concat();
        Ok(())
    }
}
