//! What a Python file imports, read from its text.
//!
//! Only statements and their indentation matter, so a file for any version of Python is read, and so is a broken one.
//! A parser crate would refuse those, and adds a megabyte to a binary whose size is paid for at every launch.

use std::collections::BTreeSet;

const IMPORT_LIMIT: usize = 4096;
const SCRIPT_LIMIT: usize = 16;
const IF_MAIN: &[Token] =
    &[Token::Name("if"), Token::Name("__name__"), Token::Mark(b'='), Token::Mark(b'='), Token::Text("__main__")];
/// As argparse's manual has it.
const AS_SUBCOMMAND: &[Token] = &[Token::Name("func"), Token::Mark(b'=')];

#[derive(Debug, Default)]
pub struct Source {
    pub imports: Vec<Import>,
    /// Every name that is used, with the place of its use. The operator `@` counts as `matmul`.
    pub names: BTreeSet<(String, Place)>,
    /// It imports a module by a computed name.
    pub has_computed_import: bool,
    /// For each addition to `sys.path`, its strings as the parts of a path.
    pub added_paths: Vec<String>,
    /// The words in its strings that may name a Python file.
    pub named_scripts: BTreeSet<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Import {
    /// With the dots of a relative import. `from a import b` gives `a.b`, whether or not `b` is a module.
    pub module: String,
    pub place: Place,
}

/// When a statement runs.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    /// The function that it is in, or the class for the methods that Python calls by itself.
    pub function: Option<String>,
    /// It stands under `if`, `try` or `match`, or after a `return`, in that function.
    pub is_conditional: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Token<'a> {
    Name(&'a str),
    Text(&'a str),
    Mark(u8),
}

struct Block<'a> {
    indentation: usize,
    /// `None` never runs.
    place: Option<Place>,
    class: Option<&'a str>,
}

impl Source {
    pub fn parse(text: &str) -> Source {
        Source::parse_as(text, true)
    }

    /// What stands under `if __name__ == "__main__"` does not run.
    pub fn parse_imported(text: &str) -> Source {
        Source::parse_as(text, false)
    }

    fn parse_as(text: &str, is_main: bool) -> Source {
        let (mut source, mut blocks) = (Source::default(), Vec::<Block>::new());
        // To Python a carriage return by itself ends a line too.
        let text = &text.replace("\r\n", "\n").replace('\r', "\n");
        let mut lexer = Lexer { text, position: 0 };
        while let Some((indentation, line)) = lexer.logical_line() {
            while blocks.last().is_some_and(|block| block.indentation >= indentation) {
                blocks.pop();
            }
            let outer = blocks.last().map_or(Some(Place::default()), |block| block.place.clone());
            let (header, body) = split_header(&line);
            let mut place = outer.clone();
            if !header.is_empty() {
                let around = outer.clone().filter(|_| is_main || header != IF_MAIN);
                let block = Block::of(header, indentation, around, blocks.last().and_then(|block| block.class));
                place = block.place.clone();
                blocks.push(block);
            }
            // A function's own name is no use of it.
            let defined = header.iter().take(2).position(|it| matches!(it, Token::Name("def" | "class")));
            outer.inspect(|outer| source.add_names(&header[defined.map_or(0, |at| at + 2).min(header.len())..], outer));
            if let Some(place) = &place {
                body.split(|token| *token == Token::Mark(b';')).for_each(|tokens| source.add_statement(tokens, place));
                if body.first() == Some(&Token::Name("return")) {
                    // The rest of the function may not be reached.
                    let around = blocks.iter_mut().rev().map_while(|block| block.place.as_mut());
                    around.take_while(|it| it.function == place.function).for_each(|it| it.is_conditional = true);
                }
            }
        }
        source
    }

    fn add_statement(&mut self, tokens: &[Token], place: &Place) {
        let (from, list) = match tokens {
            [Token::Name("import"), list @ ..] => (String::new(), list),
            [Token::Name("from"), rest @ ..] => {
                let at = rest.iter().position(|token| *token == Token::Name("import")).unwrap_or(rest.len());
                let module = dotted(&rest[..at]);
                (if module.ends_with('.') { module } else { module + "." }, rest.get(at + 1..).unwrap_or_default())
            }
            [
                Token::Name("sys"),
                _,
                Token::Name("path"),
                _,
                Token::Name("insert" | "append" | "extend") | Token::Mark(b'='),
                rest @ ..,
            ] => {
                let parts = rest.iter().filter_map(|it| if let Token::Text(text) = it { Some(*text) } else { None });
                self.added_paths.push(parts.collect::<Vec<_>>().join("/"));
                return self.add_names(tokens, place);
            }
            _ => return self.add_names(tokens, place),
        };
        for item in list.split(|token| *token == Token::Mark(b',')) {
            let name = dotted(item.strip_prefix(&[Token::Mark(b'(')]).unwrap_or(item));
            if !name.is_empty() || item == [Token::Mark(b'*')] {
                self.add_import(format!("{from}{}", if name.is_empty() { "*" } else { &name }), place);
            }
        }
    }

    fn add_import(&mut self, module: String, place: &Place) {
        if self.imports.len() < IMPORT_LIMIT {
            self.imports.push(Import { module, place: place.clone() });
        }
    }

    fn add_names(&mut self, tokens: &[Token], place: &Place) {
        let mut brackets = Vec::new();
        for (at, token) in tokens.iter().enumerate() {
            match (token, &tokens[at + 1..]) {
                (Token::Mark(bracket @ (b'(' | b'[' | b'{')), _) => brackets.push(*bracket),
                (Token::Mark(b')' | b']' | b'}'), _) => drop(brackets.pop()),
                // A function in a table, or that of a subcommand, is one of several to choose from.
                (Token::Name(name), [Token::Mark(b',' | b')' | b']' | b'}'), ..])
                    if brackets.last().is_some_and(|it| *it != b'(') || tokens[..at].ends_with(AS_SUBCOMMAND) =>
                {
                    self.names.insert((name.to_string(), Place { is_conditional: true, ..place.clone() }));
                }
                (Token::Name("import_module" | "__import__"), [Token::Mark(b'('), arguments @ ..]) => match arguments {
                    [Token::Text(module), Token::Mark(b')' | b','), ..] if !module.contains('{') => {
                        self.add_import(module.to_string(), place)
                    }
                    _ => self.has_computed_import = true,
                },
                (Token::Name(name), _) => drop(self.names.insert((name.to_string(), place.clone()))),
                // A long string is prose.
                (Token::Text(text), _) if !text.contains('\n') && self.named_scripts.len() < SCRIPT_LIMIT => {
                    self.named_scripts.extend(text.split(' ').filter(|word| word.ends_with(".py")).map(String::from))
                }
                (Token::Mark(b'@'), _) if at > 0 => drop(self.names.insert(("matmul".into(), place.clone()))),
                _ => {}
            }
        }
    }
}

impl<'a> Block<'a> {
    fn of(header: &[Token<'a>], indentation: usize, outer: Option<Place>, outer_class: Option<&'a str>) -> Block<'a> {
        use Token::{Mark, Name};
        let function = |name: &str| Place { function: Some(name.to_owned()), is_conditional: false };
        let mut class = None;
        let place = outer.and_then(|outer| match header.strip_prefix(&[Name("async")]).unwrap_or(header) {
            [Name("def"), Name(name), ..] if name.starts_with("__") || *name == "forward" => {
                Some(function(outer_class.unwrap_or(name)))
            }
            [Name("def"), Name(name), ..] => Some(function(name)),
            [Name("class"), Name(name), ..] => {
                class = Some(*name);
                Some(outer)
            }
            _ if header == IF_MAIN => Some(outer),
            [Name("with"), ..] if header.contains(&Name("suppress")) => Some(Place { is_conditional: true, ..outer }),
            [Name("if"), Name("False" | "TYPE_CHECKING")] | [Name("if"), _, Mark(b'.'), Name("TYPE_CHECKING")] => None,
            [Name("with" | "for" | "while" | "finally"), ..] => Some(outer),
            _ => Some(Place { is_conditional: true, ..outer }),
        });
        Block { indentation, place, class }
    }
}

/// A compound statement's header without its colon, and what follows on the same line.
fn split_header<'a, 'b>(line: &'b [Token<'a>]) -> (&'b [Token<'a>], &'b [Token<'a>]) {
    const KEYWORDS: [&str; 14] = [
        "if", "elif", "else", "try", "except", "finally", "for", "while", "with", "def", "class", "async", "match",
        "case",
    ];
    let mut depth = 0_usize;
    let is_its_colon = |token: &Token| {
        match token {
            Token::Mark(b'(' | b'[' | b'{') => depth += 1,
            Token::Mark(b')' | b']' | b'}') => depth = depth.saturating_sub(1),
            _ => {}
        }
        depth == 0 && *token == Token::Mark(b':')
    };
    match (line.first(), line.iter().position(is_its_colon)) {
        (Some(Token::Name(first)), Some(colon)) if KEYWORDS.contains(first) => (&line[..colon], &line[colon + 1..]),
        _ => (&[], line),
    }
}

/// The dotted name that the tokens start with.
fn dotted(tokens: &[Token]) -> String {
    let parts = tokens.iter().map_while(|token| match token {
        Token::Name("as") => None,
        Token::Name(name) => Some(*name),
        Token::Mark(b'.') => Some("."),
        _ => None,
    });
    parts.collect()
}

struct Lexer<'a> {
    text: &'a str,
    position: usize,
}

impl<'a> Lexer<'a> {
    /// The next statement's indentation and tokens. Brackets and backslashes join lines.
    fn logical_line(&mut self) -> Option<(usize, Vec<Token<'a>>)> {
        let bytes = self.text.as_bytes();
        let is_in_name = |byte: &u8| byte.is_ascii_alphanumeric() || *byte == b'_' || !byte.is_ascii();
        let (mut tokens, mut depth, mut line_start, mut indentation) = (Vec::new(), 0_usize, self.position, 0);
        while let Some(&byte) = bytes.get(self.position) {
            let start = self.position;
            self.position += 1;
            if tokens.is_empty() {
                indentation = start - line_start;
            }
            match byte {
                b'\n' if tokens.is_empty() => line_start = self.position,
                b'\n' if depth == 0 => break,
                b'\\' if bytes.get(self.position) == Some(&b'\n') => self.position += 1,
                b'#' => self.position = memchr::memchr(b'\n', &bytes[start..]).map_or(bytes.len(), |at| start + at),
                b'"' | b'\'' => tokens.push(Token::Text(self.string(start))),
                _ if byte.is_ascii_whitespace() => {}
                _ if is_in_name(&byte) => {
                    self.position = start + bytes[start..].iter().take_while(|byte| is_in_name(byte)).count();
                    tokens.push(Token::Name(&self.text[start..self.position]));
                }
                _ => {
                    match byte {
                        b'(' | b'[' | b'{' => depth += 1,
                        b')' | b']' | b'}' => depth = depth.saturating_sub(1),
                        _ => {}
                    }
                    tokens.push(Token::Mark(byte));
                }
            }
        }
        (!tokens.is_empty()).then_some((indentation, tokens))
    }

    /// One that is not closed ends with its line, or with the file if its quotes are triple.
    fn string(&mut self, start: usize) -> &'a str {
        let bytes = self.text.as_bytes();
        let triple = [bytes[start]; 3];
        let quote = &triple[..if bytes[start..].starts_with(&triple) { 3 } else { 1 }];
        let mut end = start + quote.len();
        while end < bytes.len() && !bytes[end..].starts_with(quote) && (quote.len() == 3 || bytes[end] != b'\n') {
            end += if bytes[end] == b'\\' { 2 } else { 1 };
        }
        let end = end.min(bytes.len());
        self.position = if bytes[end..].starts_with(quote) { end + quote.len() } else { end };
        self.text.get(start + quote.len()..end).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each import, with `?` if it is conditional and its function in brackets.
    fn imports(text: &str) -> String {
        let describe = |Import { module, place }: &Import| {
            let function = place.function.as_ref().map_or(String::new(), |name| format!("({name})"));
            format!("{module}{function}{}", if place.is_conditional { "?" } else { "" })
        };
        Source::parse(text).imports.iter().map(describe).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn imports_are_found_with_their_places() {
        let cases = [
            ("import a.b as c, d; import e", "a.b d e"),
            ("from a import (b as x,\n  c,\n)\nfrom . import d\nfrom ..e import *", "a.b a.c .d ..e.*"),
            ("from a \\\n  import b", "a.b"),
            ("# import a\n'''\nimport b\n'''\nx = \"import c\\\"\" # it's\nimport d", "d"),
            ("try: import a\nexcept ImportError:\n\timport b\nimport c", "a? b? c"),
            ("if TYPE_CHECKING:\n  import a\nif __name__ == '__main__':\n  import b", "b"),
            ("def f(x: int = 1):\n  import a\n\n  if x:\n    import b\nimport c", "a(f) b(f)? c"),
            ("class M:\n  def __init__(self):\n    import a\n  def fit(self): import b", "a(M) b(fit)"),
            ("x = importlib.import_module('a.b'); __import__(\"c\")", "a.b c"),
            ("print 'open\nimport a\n\"\"\"never closed \\", "a"),
        ];
        for (text, expected) in cases {
            assert_eq!(imports(text), expected, "{text}");
        }
        assert!(Source::parse("import_module(name)").has_computed_import);
    }
}
