//! Commands that hold other commands, and `[[ ]]`.

use super::{Context, Parsed, Parser};
use crate::shell::condition::{BINARY_OPERATORS, unary_operator};
use crate::shell::syntax::{self, Arm, Condition, Ending, Kind, List};
use crate::shell::{name_length, shown};

impl Parser<'_> {
    pub(super) fn compound(&mut self) -> Parsed<Option<Kind>> {
        let kind = if self.is_at_arithmetic() {
            Kind::Arithmetic(self.arithmetic()?)
        } else if self.eat("(") {
            let body = self.list()?;
            self.expect(")")?;
            Kind::Subshell(body)
        } else if self.eat_keyword("{") {
            Kind::Group(self.list_until("}")?)
        } else if self.eat_keyword("if") {
            self.branches()?
        } else if self.is_at_keyword("while") || self.is_at_keyword("until") {
            let is_until = self.take(5) == b"until";
            Kind::While { is_until, condition: self.list_until("do")?, body: self.list_until("done")? }
        } else if self.eat_keyword("for") {
            self.for_loop()?
        } else if self.eat_keyword("case") {
            self.case()?
        } else if self.eat_keyword("function") {
            let name = self.required_word(Context::Plain)?;
            self.function(&name)?
        } else if self.eat_keyword("[[") {
            let condition = self.alternatives()?;
            self.expect_keyword("]]")?;
            Kind::Condition(condition)
        } else {
            return Ok(None);
        };
        Ok(Some(kind))
    }

    fn list_until(&mut self, keyword: &str) -> Parsed<List> {
        let list = self.list()?;
        self.expect_keyword(keyword)?;
        Ok(list)
    }

    fn branches(&mut self) -> Parsed<Kind> {
        let mut branches = vec![(self.list_until("then")?, self.list()?)];
        while self.eat_keyword("elif") {
            branches.push((self.list_until("then")?, self.list()?));
        }
        let otherwise = if self.eat_keyword("else") { self.list()? } else { List::new() };
        self.expect_keyword("fi")?;
        Ok(Kind::If { branches, otherwise })
    }

    fn for_loop(&mut self) -> Parsed<Kind> {
        self.skip_blanks();
        if self.eat("((") {
            let start = self.parts_until(Context::Arithmetic, ";")?;
            let (condition, step) =
                (self.parts_until(Context::Arithmetic, ";")?, self.parts_until(Context::Arithmetic, "))")?);
            return Ok(Kind::Count { start, condition, step, body: self.loop_body()? });
        }
        let name = shown(self.take(name_length(self.rest()))).into_owned();
        if name.is_empty() {
            return Err(self.unexpected());
        }
        self.skip_lines()?;
        let mut words = self.eat_keyword("in").then(Vec::new);
        while let Some(words) = &mut words
            && let Some(word) = self.word(Context::Plain)?
        {
            words.push(word);
        }
        Ok(Kind::For { name, words, body: self.loop_body()? })
    }

    fn loop_body(&mut self) -> Parsed<List> {
        self.skip_blanks();
        self.eat(";");
        self.skip_lines()?;
        if self.eat_keyword("{") {
            return self.list_until("}");
        }
        self.expect_keyword("do")?;
        self.list_until("done")
    }

    fn case(&mut self) -> Parsed<Kind> {
        let subject = self.required_word(Context::Plain)?;
        self.skip_lines()?;
        self.expect_keyword("in")?;
        let mut arms = Vec::new();
        self.skip_lines()?;
        while !self.eat_keyword("esac") {
            self.eat("(");
            let mut patterns = vec![self.required_word(Context::Plain)?];
            self.skip_blanks();
            while self.eat("|") {
                patterns.push(self.required_word(Context::Plain)?);
                self.skip_blanks();
            }
            self.expect(")")?;
            let body = self.list()?;
            let endings = [(";;&", Ending::TestNext), (";;", Ending::Stop), (";&", Ending::FallThrough)];
            let ending = match endings.into_iter().find(|(token, _)| self.eat(token)) {
                Some((_, ending)) => ending,
                None if self.is_at_keyword("esac") => Ending::Stop,
                None => return Err(self.missing(";;")),
            };
            arms.push(Arm { patterns, body, ending });
            self.skip_lines()?;
        }
        Ok(Kind::Case { subject, arms })
    }

    fn alternatives(&mut self) -> Parsed<Condition> {
        let mut any = Vec::new();
        while any.is_empty() || self.eat("||") {
            let mut all = Vec::new();
            while all.is_empty() || self.eat("&&") {
                all.push(self.nested(Self::test)?);
                self.skip_lines()?;
            }
            any.push(Condition::All(all));
        }
        Ok(Condition::Any(any))
    }

    fn test(&mut self) -> Parsed<Condition> {
        self.skip_lines()?;
        if self.eat_keyword("!") {
            return Ok(Condition::Not(Box::new(self.nested(Self::test)?)));
        }
        if self.eat("(") {
            let inner = self.alternatives()?;
            self.expect(")")?;
            return Ok(inner);
        }
        let first = self.required_word(Context::Plain)?;
        self.skip_blanks();
        let is_at =
            |operator: &&str| self.is_at_keyword(operator) || (matches!(*operator, "<" | ">") && self.is_at(operator));
        if let Some(operator) = BINARY_OPERATORS.into_iter().chain(["=~"]).find(is_at) {
            self.eat(operator);
            let context = if operator == "=~" { Context::Regex } else { Context::Plain };
            return Ok(Condition::Binary(first, operator, self.required_word(context)?));
        }
        if let Some(operator) = syntax::literal(&first).and_then(unary_operator)
            && !self.is_at_keyword("]]")
        {
            return Ok(Condition::Unary(operator, self.required_word(Context::Plain)?));
        }
        Ok(Condition::Unary(b'n', first))
    }
}
