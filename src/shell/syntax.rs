//! The parsed form of a script.

use std::cell::OnceCell;
use std::os::fd::RawFd;
use std::rc::Rc;

use super::{Bytes, name_length};

pub type Word = Vec<Part>;
pub type List = Vec<Chain>;

#[derive(Clone)]
pub enum Part {
    Literal(Bytes),
    Quoted(Bytes),
    DoubleQuoted(Word),
    Parameter(Rc<Parameter>),
    Command(Rc<List>),
    /// Bash parses what is between backquotes only when it runs.
    Backquoted(Bytes),
    Arithmetic(Word),
    Process {
        body: Rc<List>,
        is_read: bool,
    },
    /// The `(a b)` of an array assignment.
    Elements(Vec<Word>),
    /// Scripts for several shells hold zsh's `${(%):-%N}`, which is wrong only if it is reached.
    Foreign(Bytes),
}

pub struct Parameter {
    pub name: String,
    pub subscript: Option<Word>,
    pub is_indirect: bool,
    pub operation: Operation,
}

pub enum Operation {
    Value,
    Length,
    /// `${!prefix@}` and `${!prefix*}`.
    Names {
        is_joined: bool,
    },
    /// `kind` is one of `-=?+`.
    Fallback {
        kind: u8,
        includes_empty: bool,
        word: Word,
    },
    Trim {
        is_suffix: bool,
        is_longest: bool,
        pattern: Word,
    },
    /// `mode` is one of `/#%`.
    Replace {
        mode: Option<u8>,
        pattern: Word,
        replacement: Word,
    },
    Slice {
        offset: Word,
        length: Option<Word>,
    },
    Case {
        is_upper: bool,
        is_all: bool,
        pattern: Word,
    },
    Transform(u8),
}

/// Pipelines joined by `&&` and `||`.
pub struct Chain {
    pub pipelines: Vec<Pipeline>,
    pub is_background: bool,
}

pub struct Pipeline {
    /// Whether the one before must have succeeded (`&&`) or failed (`||`).
    pub after_success: Option<bool>,
    pub is_negated: bool,
    pub commands: Vec<Command>,
}

pub struct Command {
    pub kind: Kind,
    pub redirects: Vec<Redirect>,
    pub line: usize,
}

pub enum Kind {
    Simple { assignments: Vec<Assignment>, words: Vec<Word> },
    Group(List),
    Subshell(List),
    If { branches: Vec<(List, List)>, otherwise: List },
    While { is_until: bool, condition: List, body: List },
    For { name: String, words: Option<Vec<Word>>, body: List },
    Count { start: Word, condition: Word, step: Word, body: List },
    Case { subject: Word, arms: Vec<Arm> },
    Function(Rc<Function>),
    Arithmetic(Word),
    Condition(Condition),
}

pub struct Function {
    pub name: Bytes,
    pub body: Command,
    /// The body as it was written, for `declare -f` and `export -f`.
    pub text: Bytes,
    /// Roughly the bytes that it takes.
    pub size: usize,
}

pub struct Arm {
    pub patterns: Vec<Word>,
    pub body: List,
    pub ending: Ending,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    Stop,
    FallThrough,
    TestNext,
}

/// The inside of `[[ ]]`.
pub enum Condition {
    Not(Box<Condition>),
    All(Vec<Condition>),
    Any(Vec<Condition>),
    Unary(u8, Word),
    Binary(Word, &'static str, Word),
}

pub struct Redirect {
    pub descriptor: Descriptor,
    pub action: Action,
}

pub enum Descriptor {
    Number(RawFd),
    /// `&>`.
    BothOutputs,
    /// `{name}>file`.
    Variable(String),
}

pub enum Action {
    Open(Access, Word),
    Duplicate(Word),
    /// The parser fills this in when it reaches the next line.
    Document(Rc<OnceCell<Word>>),
    Text(Word),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
    Append,
    ReadWrite,
}

pub struct Assignment {
    pub name: String,
    pub subscript: Option<Word>,
    pub is_append: bool,
    pub value: Word,
}

impl Assignment {
    /// Reads `name=value`, `name+=value` or `name[subscript]=value`. The name is empty in an array's `[key]=value`.
    pub fn from_word(word: &[Part]) -> Option<Assignment> {
        let (Part::Literal(first), others) = word.split_first()? else { return None };
        let (name, after) = first.split_at(name_length(first));
        let name = String::from_utf8_lossy(name).into_owned();
        let (subscript, after, others) = match after.strip_prefix(b"[") {
            Some(after) => split_subscript(after, others).map(|(key, after, others)| (Some(key), after, others))?,
            None if name.is_empty() => return None,
            None => (None, after, others),
        };
        let is_append = after.starts_with(b"+");
        let start = after[usize::from(is_append)..].strip_prefix(b"=")?;
        let start = (!start.is_empty()).then(|| Part::Literal(start.to_vec()));
        Some(Assignment {
            name,
            subscript,
            is_append,
            value: start.into_iter().chain(others.iter().cloned()).collect(),
        })
    }
}

/// Splits at the `]` that closes a subscript.
fn split_subscript<'a>(mut text: &'a [u8], mut others: &'a [Part]) -> Option<(Word, &'a [u8], &'a [Part])> {
    let (mut subscript, mut depth) = (Word::new(), 0_usize);
    loop {
        for (index, &byte) in text.iter().enumerate() {
            match byte {
                b'[' => depth += 1,
                b']' if depth > 0 => depth -= 1,
                b']' => {
                    subscript.push(Part::Literal(text[..index].to_vec()));
                    return Some((subscript, &text[index + 1..], others));
                }
                _ => {}
            }
        }
        subscript.push(Part::Literal(text.to_vec()));
        text = loop {
            match others.split_off_first()? {
                Part::Literal(next) => break next,
                other => subscript.push(other.clone()),
            }
        };
    }
}

pub fn push_literal(word: &mut Word, byte: u8) {
    match word.last_mut() {
        Some(Part::Literal(text)) => text.push(byte),
        _ => word.push(Part::Literal(vec![byte])),
    }
}

/// The text of a word that has no quotes and no expansions.
pub fn literal(word: &[Part]) -> Option<&[u8]> {
    match word {
        [Part::Literal(text)] => Some(text),
        _ => None,
    }
}
