//! Parses a script one line of commands at a time, as bash does, so that a script may return before text that only
//! another shell understands.

mod compound;
mod parameter;
mod redirect;
mod word;

use std::rc::Rc;

use super::limits::{SYNTAX_ITEM_BYTES, SYNTAX_ITEMS, SYNTAX_NESTING};
use super::syntax::{self, Action, Assignment, Chain, Command, Descriptor, Function, Kind, List, Part, Pipeline};
use super::syntax::{Redirect, Word};
use super::{Bytes, shown};
use redirect::PendingDocument;
use word::Context;

pub struct SyntaxError {
    pub line: usize,
    pub cause: String,
}

type Parsed<T> = Result<T, SyntaxError>;

pub struct Parser<'a> {
    text: &'a [u8],
    position: usize,
    depth: usize,
    /// How many words and expansions the current line has.
    items: usize,
    /// A position and its line, so that lines are counted once.
    counted: (usize, usize),
    documents: Vec<PendingDocument>,
}

const CLOSING_WORDS: [&str; 8] = ["then", "else", "elif", "fi", "do", "done", "esac", "}"];

fn ends_word(byte: u8) -> bool {
    b" \t\n;&|<>()".contains(&byte)
}

impl<'a> Parser<'a> {
    pub fn new(text: &'a [u8], first_line: usize) -> Parser<'a> {
        Parser { text, position: 0, depth: 0, items: 0, counted: (0, first_line), documents: Vec::new() }
    }

    /// The commands up to the next line break that ends one, or `None` at the end of the text.
    pub fn next_line(&mut self) -> Parsed<Option<List>> {
        self.items = 0;
        self.skip_lines()?;
        let mut list = List::new();
        while !matches!(self.peek(), None | Some(b'\n')) {
            let (chain, is_ended) = self.chain()?;
            list.push(chain);
            self.skip_blanks();
            if !is_ended && !matches!(self.peek(), None | Some(b'\n')) {
                return Err(self.unexpected());
            }
        }
        self.eat("\n");
        self.read_documents()?;
        Ok((!list.is_empty()).then_some(list))
    }

    /// The number and the text of the line on which the next command starts.
    pub fn upcoming_line(&mut self) -> Parsed<(usize, &'a [u8])> {
        self.skip_lines()?;
        let rest = self.rest();
        Ok((self.line(), &rest[..memchr::memchr(b'\n', rest).unwrap_or(rest.len())]))
    }

    /// Passes over a part of that line.
    pub fn skip(&mut self, length: usize) {
        self.take(length);
    }

    /// What follows the first word of `text`, if that word is whole.
    pub fn after_first_word(text: &[u8]) -> Option<&[u8]> {
        let mut parser = Parser::new(text, 1);
        parser.word(Context::Assignment).ok().map(|_| parser.rest())
    }

    /// Roughly the bytes that the last line takes.
    pub fn size(&self) -> usize {
        self.items * SYNTAX_ITEM_BYTES
    }

    /// Parses text in which only `$`, backquotes and backslashes are special.
    pub fn document(text: &[u8]) -> Parsed<Word> {
        Parser::new(text, 1).parts(Context::Document)
    }

    /// Parses the `(a [key]=b)` of an array that arrives as text.
    pub fn array(text: &[u8]) -> Parsed<Vec<Word>> {
        Parser::new(text, 1).elements()
    }

    fn rest(&self) -> &'a [u8] {
        &self.text[self.position..]
    }

    fn peek(&self) -> Option<u8> {
        self.rest().first().copied()
    }

    fn advance(&mut self) -> Option<u8> {
        self.peek().inspect(|_| self.position += 1)
    }

    fn take(&mut self, length: usize) -> &'a [u8] {
        self.position += length;
        &self.text[self.position - length..self.position]
    }

    fn is_at(&self, token: &str) -> bool {
        self.rest().starts_with(token.as_bytes())
    }

    fn eat(&mut self, token: &str) -> bool {
        let is_there = self.is_at(token);
        self.position += if is_there { token.len() } else { 0 };
        is_there
    }

    fn expect(&mut self, token: &str) -> Parsed<()> {
        if self.eat(token) { Ok(()) } else { Err(self.missing(token)) }
    }

    fn is_at_keyword(&self, keyword: &str) -> bool {
        self.is_at(keyword) && self.rest().get(keyword.len()).is_none_or(|&next| ends_word(next) || next == b'\\')
    }

    fn eat_keyword(&mut self, keyword: &str) -> bool {
        self.skip_blanks();
        self.is_at_keyword(keyword) && self.eat(keyword)
    }

    fn expect_keyword(&mut self, keyword: &str) -> Parsed<()> {
        if self.eat_keyword(keyword) { Ok(()) } else { Err(self.missing(keyword)) }
    }

    /// Skips spaces, continued lines and a comment.
    fn skip_blanks(&mut self) {
        while self.eat(" ") || self.eat("\t") || self.eat("\\\n") {}
        if self.is_at("#") {
            self.position += memchr::memchr(b'\n', self.rest()).unwrap_or(self.rest().len());
        }
    }

    fn skip_lines(&mut self) -> Parsed<()> {
        self.skip_blanks();
        while self.eat("\n") {
            self.read_documents()?;
            self.skip_blanks();
        }
        Ok(())
    }

    fn line(&mut self) -> usize {
        let (counted, line) = self.counted;
        let position = self.position.max(counted);
        self.counted = (position, line + memchr::memchr_iter(b'\n', &self.text[counted..position]).count());
        self.counted.1
    }

    fn error(&mut self, cause: String) -> SyntaxError {
        SyntaxError { line: self.line(), cause }
    }

    fn next_token(&self) -> String {
        let length = self.rest().iter().take(40).take_while(|&&byte| !ends_word(byte)).count();
        match self.peek() {
            None => "end of file".into(),
            Some(b'\n') => "end of line".into(),
            Some(_) => format!("`{}`", shown(&self.rest()[..length.max(1)])),
        }
    }

    fn unexpected(&mut self) -> SyntaxError {
        self.error(format!("unexpected {}", self.next_token()))
    }

    fn missing(&mut self, wanted: &str) -> SyntaxError {
        self.error(format!("expected `{wanted}` before {}", self.next_token()))
    }

    fn count_item(&mut self) -> Parsed<()> {
        self.items += 1;
        if self.items > SYNTAX_ITEMS {
            return Err(self.error(format!("a command has more than {SYNTAX_ITEMS} words")));
        }
        Ok(())
    }

    fn nested<T>(&mut self, parse: impl FnOnce(&mut Self) -> Parsed<T>) -> Parsed<T> {
        if self.depth >= SYNTAX_NESTING {
            return Err(self.error(format!("nested more than {SYNTAX_NESTING} levels deep")));
        }
        self.count_item()?;
        self.depth += 1;
        let parsed = parse(self);
        self.depth -= 1;
        parsed
    }

    fn is_at_end_of_list(&self) -> bool {
        matches!(self.rest(), [] | [b')', ..] | [b';', b';' | b'&', ..])
            || CLOSING_WORDS.iter().any(|word| self.is_at_keyword(word))
    }

    /// The commands up to whatever closes the construct that holds them.
    fn list(&mut self) -> Parsed<List> {
        let mut list = List::new();
        self.skip_lines()?;
        while !self.is_at_end_of_list() {
            let (chain, is_ended) = self.chain()?;
            list.push(chain);
            if !is_ended && !self.is_at("\n") {
                break;
            }
            self.skip_lines()?;
        }
        Ok(list)
    }

    /// A chain, and whether a `;` or `&` ended it.
    fn chain(&mut self) -> Parsed<(Chain, bool)> {
        let mut pipelines = vec![self.pipeline(None)?];
        while self.is_at("&&") || self.is_at("||") {
            let after_success = self.take(2) == b"&&";
            self.skip_lines()?;
            pipelines.push(self.pipeline(Some(after_success))?);
        }
        let is_background = self.eat("&");
        let is_ended = is_background || (!self.is_at_end_of_list() && self.eat(";"));
        Ok((Chain { pipelines, is_background }, is_ended))
    }

    fn pipeline(&mut self, after_success: Option<bool>) -> Parsed<Pipeline> {
        let mut is_negated = false;
        self.eat_keyword("time");
        while self.eat_keyword("!") {
            is_negated = !is_negated;
        }
        let mut commands = Vec::new();
        loop {
            let mut command = self.nested(Self::command)?;
            let continues = !self.is_at("||") && self.eat("|");
            if continues && self.eat("&") {
                let action = Action::Duplicate(vec![Part::Literal(b"1".to_vec())]);
                command.redirects.push(Redirect { descriptor: Descriptor::Number(2), action });
            }
            commands.push(command);
            if !continues {
                return Ok(Pipeline { after_success, is_negated, commands });
            }
            self.skip_lines()?;
        }
    }

    fn command(&mut self) -> Parsed<Command> {
        self.skip_blanks();
        let line = self.line();
        let mut redirects = Vec::new();
        let kind = match self.compound()? {
            Some(kind) => kind,
            None if self.is_at_end_of_list() => return Err(self.unexpected()),
            None => self.simple(&mut redirects)?,
        };
        while let Some(redirect) = self.redirect()? {
            redirects.push(redirect);
        }
        Ok(Command { kind, redirects, line })
    }

    fn simple(&mut self, redirects: &mut Vec<Redirect>) -> Parsed<Kind> {
        let (mut assignments, mut words) = (Vec::new(), Vec::<Word>::new());
        loop {
            if let Some(redirect) = self.redirect()? {
                redirects.push(redirect);
                continue;
            }
            let Some(word) = self.word(if words.is_empty() { Context::Assignment } else { Context::Plain })? else {
                break;
            };
            match words.is_empty().then(|| Assignment::from_word(&word)).flatten() {
                Some(assignment) if !assignment.name.is_empty() => assignments.push(assignment),
                _ => words.push(word),
            }
        }
        match (assignments.as_slice(), words.as_slice()) {
            ([], []) if redirects.is_empty() => Err(self.unexpected()),
            ([], [name]) if self.is_at("(") => self.function(name),
            _ => Ok(Kind::Simple { assignments, words }),
        }
    }

    /// What follows a function's name.
    fn function(&mut self, name: &[Part]) -> Parsed<Kind> {
        let name: Bytes = syntax::literal(name).ok_or_else(|| self.unexpected())?.to_vec();
        self.skip_blanks();
        if self.rest().strip_prefix(b"(").is_some_and(|rest| rest.trim_ascii_start().starts_with(b")")) {
            self.eat("(");
            self.skip_blanks();
            self.expect(")")?;
        }
        self.skip_lines()?;
        let (start, size_before) = (self.position, self.size());
        let body = self.nested(Self::command)?;
        let text = self.text[start..self.position].to_vec();
        let size = text.len() + self.size() - size_before;
        Ok(Kind::Function(Rc::new(Function { name, body, text, size })))
    }
}
