//! `$(( ))`: C's integer expressions, evaluated as they are read.

use super::{Flow, Outcome, Shell, decimal, integer, name_length, shown};

/// Longer operators come before those that they start with. A higher level binds more tightly.
const BINARY: [(&str, u8); 19] = [
    ("||", 1),
    ("&&", 2),
    ("|", 3),
    ("^", 4),
    ("&", 5),
    ("==", 6),
    ("!=", 6),
    ("<<", 8),
    (">>", 8),
    ("<=", 7),
    (">=", 7),
    ("<", 7),
    (">", 7),
    ("+", 9),
    ("-", 9),
    ("**", 11),
    ("*", 10),
    ("/", 10),
    ("%", 10),
];
const ASSIGNING: [&str; 11] = ["=", "+=", "-=", "*=", "/=", "%=", "<<=", ">>=", "&=", "^=", "|="];

impl Shell {
    pub(super) fn calculate(&mut self, text: &[u8]) -> Outcome<i64> {
        if text.trim_ascii().is_empty() {
            return Ok(0);
        }
        let mut reader = Reader { text, rest: text, is_skipping: false };
        let value = reader.sequence(self)?;
        if reader.rest.trim_ascii().is_empty() { Ok(value) } else { Err(reader.error(self, "an operator is missing")) }
    }
}

struct Reader<'a> {
    text: &'a [u8],
    rest: &'a [u8],
    /// In the side of `&&`, `||` or `?:` that does not count.
    is_skipping: bool,
}

type Target<'a> = (&'a str, Option<&'a [u8]>);

impl<'a> Reader<'a> {
    fn error(&self, shell: &Shell, cause: &str) -> Flow {
        shell.abandon(format_args!("{:.80}: {cause}", shown(self.text.trim_ascii())))
    }

    fn is_at(&mut self, token: &str) -> bool {
        self.rest = self.rest.trim_ascii_start();
        self.rest.starts_with(token.as_bytes())
    }

    fn eat(&mut self, token: &str) -> bool {
        self.is_at(token) && self.rest.split_off(..token.len()).is_some()
    }

    fn expect(&mut self, shell: &Shell, token: &str) -> Outcome<()> {
        if self.eat(token) { Ok(()) } else { Err(self.error(shell, &format!("`{token}` is missing"))) }
    }

    fn skipping(&mut self, skips: bool, read: impl FnOnce(&mut Self) -> Outcome<i64>) -> Outcome<i64> {
        let before = self.is_skipping;
        self.is_skipping |= skips;
        let value = read(self);
        self.is_skipping = before;
        value
    }

    fn sequence(&mut self, shell: &mut Shell) -> Outcome<i64> {
        loop {
            let value = self.assignment(shell)?;
            if !self.eat(",") {
                return Ok(value);
            }
        }
    }

    fn assignment(&mut self, shell: &mut Shell) -> Outcome<i64> {
        shell.deeper(|shell| {
            let start = self.rest;
            if let Some(target) = self.target()
                && !self.is_at("==")
                && let Some(operator) = ASSIGNING.into_iter().find(|operator| self.eat(operator))
            {
                let mut value = self.assignment(shell)?;
                if let Some(operator) = operator.strip_suffix('=').filter(|operator| !operator.is_empty()) {
                    let before = self.load(shell, target)?;
                    value = self.apply(shell, operator, before, value)?;
                }
                return self.store(shell, target, value);
            }
            self.rest = start;
            let condition = self.binary(shell, 0)?;
            if !self.eat("?") {
                return Ok(condition);
            }
            let yes = self.skipping(condition == 0, |reader| reader.sequence(shell))?;
            self.expect(shell, ":")?;
            let no = self.skipping(condition != 0, |reader| reader.assignment(shell))?;
            Ok(if condition == 0 { no } else { yes })
        })
    }

    fn binary(&mut self, shell: &mut Shell, lowest: u8) -> Outcome<i64> {
        let mut left = shell.deeper(|shell| self.unary(shell))?;
        while let Some((operator, level)) = BINARY.into_iter().find(|(operator, _)| self.is_at(operator))
            && level >= lowest
        {
            self.eat(operator);
            let skips = (operator == "&&" && left == 0) || (operator == "||" && left != 0);
            let lowest = level + u8::from(operator != "**");
            let right = self.skipping(skips, |reader| shell.deeper(|shell| reader.binary(shell, lowest)))?;
            left = self.apply(shell, operator, left, right)?;
        }
        Ok(left)
    }

    fn unary(&mut self, shell: &mut Shell) -> Outcome<i64> {
        let start = self.rest;
        if let Some(step) = self.step()
            && let Some(target) = self.target()
        {
            let value = self.load(shell, target)?.wrapping_add(step);
            return self.store(shell, target, value);
        }
        self.rest = start;
        if let Some(sign) = ["-", "+", "!", "~"].into_iter().find(|sign| self.eat(sign)) {
            let value = shell.deeper(|shell| self.unary(shell))?;
            return Ok(match sign {
                "-" => value.wrapping_neg(),
                "!" => (value == 0).into(),
                "~" => !value,
                _ => value,
            });
        }
        if self.eat("(") {
            let value = self.sequence(shell)?;
            return self.expect(shell, ")").map(|()| value);
        }
        if let Some(target) = self.target() {
            let value = self.load(shell, target)?;
            if let Some(step) = self.step() {
                self.store(shell, target, value.wrapping_add(step))?;
            }
            return Ok(value);
        }
        let length = self.rest.iter().take_while(|byte| byte.is_ascii_alphanumeric() || b"#@_".contains(byte)).count();
        self.rest.split_off(..length).and_then(number).ok_or_else(|| self.error(shell, "a number is missing or wrong"))
    }

    fn step(&mut self) -> Option<i64> {
        [("++", 1), ("--", -1)].into_iter().find_map(|(token, step)| self.eat(token).then_some(step))
    }

    fn target(&mut self) -> Option<Target<'a>> {
        self.rest = self.rest.trim_ascii_start();
        let name = std::str::from_utf8(self.rest.split_off(..name_length(self.rest))?).ok()?;
        if name.is_empty() || !self.rest.starts_with(b"[") {
            return (!name.is_empty()).then_some((name, None));
        }
        let mut depth = 0;
        let close = self.rest.iter().position(|&byte| {
            depth += i32::from(byte == b'[') - i32::from(byte == b']');
            depth == 0
        })?;
        Some((name, Some(&self.rest.split_off(..=close)?[1..close])))
    }

    fn load(&self, shell: &mut Shell, (name, subscript): Target) -> Outcome<i64> {
        let text = if self.is_skipping { None } else { shell.element(name, subscript)? };
        shell.calculate(&text.unwrap_or_default())
    }

    fn store(&self, shell: &mut Shell, (name, subscript): Target, value: i64) -> Outcome<i64> {
        if !self.is_skipping {
            shell.assign_element(name, subscript, decimal(value), false)?;
        }
        Ok(value)
    }

    fn apply(&self, shell: &Shell, operator: &str, left: i64, right: i64) -> Outcome<i64> {
        Ok(match operator {
            _ if self.is_skipping => 0,
            "/" | "%" if right == 0 => return Err(self.error(shell, "division by zero")),
            "**" => left.wrapping_pow(right.try_into().map_err(|_| self.error(shell, "the exponent is out of range"))?),
            "/" => left.wrapping_div(right),
            "%" => left.wrapping_rem(right),
            "*" => left.wrapping_mul(right),
            "+" => left.wrapping_add(right),
            "-" => left.wrapping_sub(right),
            "<<" => left.wrapping_shl(right as u32),
            ">>" => left.wrapping_shr(right as u32),
            "&" => left & right,
            "^" => left ^ right,
            "|" => left | right,
            "&&" => (left != 0 && right != 0).into(),
            "||" => (left != 0 || right != 0).into(),
            "<" => (left < right).into(),
            "<=" => (left <= right).into(),
            ">" => (left > right).into(),
            ">=" => (left >= right).into(),
            "==" => (left == right).into(),
            _ => (left != right).into(),
        })
    }
}

/// Reads `10`, `010`, `0x10` or `2#10`.
pub fn number(text: &[u8]) -> Option<i64> {
    let (radix, digits) = match text {
        [] => return None,
        _ if let Some(mark) = memchr::memchr(b'#', text) => (integer(&text[..mark])?, &text[mark + 1..]),
        [b'0', b'x' | b'X', digits @ ..] => (16, digits),
        [b'0', digits @ ..] => (8, digits),
        _ => (10, text),
    };
    digits.iter().try_fold(0_i64, |value, &byte| {
        let byte = if radix <= 36 { byte.to_ascii_lowercase() } else { byte };
        let all = b"0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ@_";
        let digit = memchr::memchr(byte, all).map(|digit| digit as i64).filter(|&digit| digit < radix)?;
        Some(value.wrapping_mul(radix).wrapping_add(digit))
    })
}
