//! Shell patterns, with bash's `@(a|b)` forms. Matching follows sets of positions, so it never backtracks.

use std::cell::Cell;

use super::limits::{PATTERN_BYTES, SYNTAX_NESTING};
use super::{Bytes, Outcome, Shell};

/// How many positions one pattern may visit in its life.
const STEPS: usize = 50_000_000;
/// How far ahead a closing bracket is looked for.
const REACH: usize = 1024;

enum Token {
    Byte(u8),
    AnyByte,
    AnyText,
    Set(Box<[bool; 256]>),
    /// The first field is one of `?*+@!`.
    Group(u8, Vec<Vec<Token>>),
}

pub struct Pattern {
    tokens: Vec<Token>,
    ignores_case: bool,
    steps: Cell<usize>,
}

impl Pattern {
    /// The pattern that matches the same texts written backwards.
    pub fn reversed(mut self) -> Pattern {
        reverse(&mut self.tokens);
        self
    }

    /// The only text that matches, if there are no wildcards.
    pub fn literal(&self) -> Option<Bytes> {
        self.tokens.iter().map(|token| if let Token::Byte(byte) = token { Some(*byte) } else { None }).collect()
    }

    pub fn starts_with_dot(&self) -> bool {
        matches!(self.tokens.first(), Some(Token::Byte(b'.')))
    }

    /// Where `tokens` can end if they begin at one of `starts`. Both lists ascend.
    fn ends(&self, tokens: &[Token], text: &[u8], mut starts: Vec<usize>) -> Option<Vec<usize>> {
        for token in tokens {
            let Some(&first) = starts.first() else { break };
            self.steps.set(self.steps.get() + starts.len());
            if self.steps.get() > STEPS {
                return None;
            }
            match token {
                Token::AnyText => starts = (first..=text.len()).collect(),
                Token::Group(kind, choices) => starts = self.group_ends(*kind, choices, text, starts)?,
                _ => starts.retain_mut(|position| {
                    *position += 1;
                    text.get(*position - 1).is_some_and(|&byte| self.accepts(token, byte))
                }),
            }
        }
        self.steps.set(self.steps.get() + starts.len());
        Some(starts)
    }

    fn accepts(&self, token: &Token, byte: u8) -> bool {
        let accepts = |byte: u8| match token {
            Token::Byte(wanted) => byte == *wanted,
            Token::Set(members) => members[usize::from(byte)],
            _ => true,
        };
        accepts(byte) || (self.ignores_case && byte.is_ascii_alphabetic() && accepts(byte ^ 0x20))
    }

    fn group_ends(&self, kind: u8, choices: &[Vec<Token>], text: &[u8], starts: Vec<usize>) -> Option<Vec<usize>> {
        let once = |starts: &[usize]| {
            let ends: Option<Vec<_>> = choices.iter().map(|choice| self.ends(choice, text, starts.to_vec())).collect();
            ends.map(|ends| ends.into_iter().flatten().collect::<std::collections::BTreeSet<usize>>())
        };
        let mut ends = std::collections::BTreeSet::new();
        if kind == b'!' {
            for &start in &starts {
                let matched = once(&[start])?;
                ends.extend(
                    self.ends(&[Token::AnyText], text, vec![start])?.iter().filter(|end| !matched.contains(end)),
                );
            }
            return Some(ends.into_iter().collect());
        }
        let mut reached = starts.clone();
        while !reached.is_empty() {
            reached = once(&reached)?.into_iter().filter(|&end| ends.insert(end) && b"*+".contains(&kind)).collect();
        }
        ends.extend(starts.into_iter().filter(|_| b"?*".contains(&kind)));
        Some(ends.into_iter().collect())
    }
}

impl Shell {
    /// A backslash in `text` makes the next byte literal.
    pub(super) fn pattern(&self, text: &[u8], ignores_case: bool) -> Outcome<Pattern> {
        self.check_pattern_size(text)?;
        Ok(Pattern { tokens: sequence(&mut &*text, 0), ignores_case, steps: Cell::new(0) })
    }

    pub(super) fn check_pattern_size(&self, text: &[u8]) -> Outcome<()> {
        if text.len() > PATTERN_BYTES {
            return Err(
                self.give_up(format_args!("a pattern or its subject is longer than {} MiB", PATTERN_BYTES >> 20))
            );
        }
        Ok(())
    }

    /// The lengths of the beginnings of `text` that match, shortest first.
    pub(super) fn matching_lengths(&self, pattern: &Pattern, text: &[u8]) -> Outcome<Vec<usize>> {
        pattern.ends(&pattern.tokens, text, vec![0]).ok_or_else(|| self.give_up("a pattern takes too long to match"))
    }

    pub(super) fn matches(&self, pattern: &Pattern, text: &[u8]) -> Outcome<bool> {
        Ok(self.matching_lengths(pattern, text)?.last() == Some(&text.len()))
    }
}

fn reverse(tokens: &mut [Token]) {
    tokens.reverse();
    for token in tokens {
        if let Token::Group(_, choices) = token {
            choices.iter_mut().for_each(|choice| reverse(choice));
        }
    }
}

fn closes(text: &[u8], bracket: u8) -> bool {
    text[..text.len().min(REACH)].contains(&bracket)
}

/// Inside a group, this stops before `|` or `)`.
fn sequence(text: &mut &[u8], depth: usize) -> Vec<Token> {
    let mut tokens = Vec::new();

    while !(depth > 0 && matches!(text, [b'|' | b')', ..]))
        && let Some(&byte) = text.split_off_first()
    {
        tokens.push(match byte {
            b'?' | b'*' | b'+' | b'@' | b'!'
                if text.starts_with(b"(") && depth < SYNTAX_NESTING && closes(text, b')') =>
            {
                let mut choices = Vec::new();
                while matches!(text.split_off_first(), Some(b'(' | b'|')) {
                    choices.push(sequence(text, depth + 1));
                }
                Token::Group(byte, choices)
            }
            b'?' => Token::AnyByte,
            b'*' => Token::AnyText,
            b'[' if closes(text, b']') => set(text).unwrap_or(Token::Byte(byte)),
            b'\\' => Token::Byte(text.split_off_first().copied().unwrap_or(byte)),
            _ => Token::Byte(byte),
        });
    }
    tokens
}

/// What follows a `[`, if a `]` closes it.
fn set(text: &mut &[u8]) -> Option<Token> {
    let is_negated = matches!(text, [b'!' | b'^', ..]);
    let reach = text.len().min(REACH);
    let mut rest = &text[usize::from(is_negated)..reach];
    let mut members = Box::new([false; 256]);
    let member = |rest: &mut &[u8]| match *rest.split_off_first()? {
        b'\\' => rest.split_off_first().copied(),
        byte => Some(byte),
    };
    loop {
        if let Some(name) = rest.strip_prefix(b"[:")
            && let Some(length) = name.windows(2).take(8).position(|pair| pair == b":]")
        {
            (0..=u8::MAX)
                .filter(|&byte| is_in_class(&name[..length], byte))
                .for_each(|byte| members[usize::from(byte)] = true);
            rest = &name[length + 2..];
        } else {
            let low = member(&mut rest)?;
            let is_range = matches!(rest, [b'-', next, ..] if *next != b']') && rest.split_off_first().is_some();
            let high = if is_range { member(&mut rest)? } else { low };
            (low..=high).for_each(|byte| members[usize::from(byte)] = true);
        }
        if let Some(after) = rest.strip_prefix(b"]") {
            members.iter_mut().for_each(|is_member| *is_member ^= is_negated);
            *text = &text[reach - after.len()..];
            return Some(Token::Set(members));
        }
    }
}

fn is_in_class(class: &[u8], byte: u8) -> bool {
    match class {
        b"alnum" => byte.is_ascii_alphanumeric(),
        b"alpha" => byte.is_ascii_alphabetic(),
        b"blank" => b" \t".contains(&byte),
        b"cntrl" => byte.is_ascii_control(),
        b"digit" => byte.is_ascii_digit(),
        b"graph" => byte.is_ascii_graphic(),
        b"lower" => byte.is_ascii_lowercase(),
        b"print" => byte.is_ascii_graphic() || byte == b' ',
        b"punct" => byte.is_ascii_punctuation(),
        b"space" => byte.is_ascii_whitespace() || byte == 0x0b,
        b"upper" => byte.is_ascii_uppercase(),
        b"word" => byte.is_ascii_alphanumeric() || byte == b'_',
        b"xdigit" => byte.is_ascii_hexdigit(),
        _ => false,
    }
}
