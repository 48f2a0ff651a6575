//! `test`, `[ ]` and `[[ ]]`.

use std::os::unix::fs::{FileTypeExt, MetadataExt};

use nix::unistd::{AccessFlags, access, getegid, geteuid, isatty};
use regex_lite::RegexBuilder;

use super::syntax::Condition;
use super::variables::split_target;
use super::{Bytes, Flow, Outcome, Shell, as_path, integer, shown};

pub const BINARY_OPERATORS: [&str; 14] =
    ["==", "=", "!=", "<", ">", "-eq", "-ne", "-lt", "-le", "-gt", "-ge", "-nt", "-ot", "-ef"];

pub fn unary_operator(word: &[u8]) -> Option<u8> {
    match *word {
        [b'-', letter] if b"abcdefghknoprstuvwxzGLOS".contains(&letter) => Some(letter),
        _ => None,
    }
}

fn binary_operator(word: &[u8]) -> Option<&'static str> {
    BINARY_OPERATORS.into_iter().find(|operator| operator.as_bytes() == word)
}

impl Shell {
    pub(super) fn holds(&mut self, condition: &Condition) -> Outcome<bool> {
        match condition {
            Condition::Not(inner) => Ok(!self.holds(inner)?),
            Condition::All(all) => all.iter().try_fold(true, |holds, inner| Ok(holds && self.holds(inner)?)),
            Condition::Any(any) => any.iter().try_fold(false, |holds, inner| Ok(holds || self.holds(inner)?)),
            Condition::Unary(operator, word) => {
                let operand = self.expand_text(word)?;
                self.unary(*operator, &operand)
            }
            Condition::Binary(left, operator, right) => {
                let left = self.expand_text(left)?;
                match *operator {
                    "==" | "=" | "!=" => Ok(self.word_matches(right, &left)? != (*operator == "!=")),
                    "=~" => {
                        let expression = self.expand_escaped(right)?;
                        self.search(&expression, &left)
                    }
                    _ => {
                        let right = self.expand_text(right)?;
                        self.binary(&left, operator, &right, Shell::calculate)
                    }
                }
            }
        }
    }

    fn search(&mut self, expression: &[u8], text: &[u8]) -> Outcome<bool> {
        self.check_pattern_size(expression).and(self.check_pattern_size(text))?;
        // Each byte goes through as one character, so that any text comes back as it was.
        let widened = |bytes: &[u8]| bytes.iter().copied().map(char::from).collect::<String>();
        let regex = RegexBuilder::new(&widened(&from_posix(expression)))
            .case_insensitive(self.is_on("nocasematch"))
            .dot_matches_new_line(true)
            .size_limit(1 << 16)
            .build()
            .map_err(|_| self.abandon(format_args!("{:.80} is not a regular expression", shown(expression))))?;
        let text = widened(text);
        let groups = regex.captures(&text);
        self.check_size(groups.iter().flat_map(|groups| groups.iter().flatten()).map(|group| group.len()).sum(), 0)?;
        let narrowed = |text: &str| text.chars().map(|character| character as u8).collect::<Bytes>();
        let texts = groups
            .iter()
            .flat_map(|groups| groups.iter())
            .map(|group| narrowed(group.map_or("", |group| group.as_str())));
        self.assign_list("BASH_REMATCH", texts.collect())?;
        Ok(groups.is_some())
    }

    fn unary(&mut self, operator: u8, operand: &[u8]) -> Outcome<bool> {
        let path = as_path(operand);
        Ok(match operator {
            b'n' => !operand.is_empty(),
            b'z' => operand.is_empty(),
            b'o' => self.is_on(&shown(operand)),
            b'v' => match (split_target(operand), integer(operand)) {
                (Some((name, Some(b"@" | b"*"))), _) => !self.value(name).items().is_empty(),
                (Some((name, subscript)), _) => self.element(name, subscript)?.is_some(),
                (None, position) => {
                    position.is_some_and(|position| (0..=self.arguments.len() as i64).contains(&position))
                }
            },
            b't' => {
                let file = integer(operand).and_then(|number| self.descriptor(number.try_into().ok()?).ok());
                file.is_some_and(|file| isatty(&*file) == Ok(true))
            }
            // Spack and Lmod learn their shell's name from this link if it is there, and else from `$BASH` or `ps`.
            _ if operand == format!("/proc/{}/exe", self.children.shell_pid).as_bytes() => false,
            b'h' | b'L' => path.is_symlink(),
            b'r' => access(path, AccessFlags::R_OK).is_ok(),
            b'w' => access(path, AccessFlags::W_OK).is_ok(),
            b'x' => access(path, AccessFlags::X_OK).is_ok(),
            _ => path.metadata().is_ok_and(|file| match operator {
                b'b' => file.file_type().is_block_device(),
                b'c' => file.file_type().is_char_device(),
                b'd' => file.is_dir(),
                b'f' => file.is_file(),
                b'p' => file.file_type().is_fifo(),
                b'S' => file.file_type().is_socket(),
                b's' => file.len() > 0,
                b'u' => file.mode() & 0o4000 != 0,
                b'g' => file.mode() & 0o2000 != 0,
                b'k' => file.mode() & 0o1000 != 0,
                b'O' => file.uid() == geteuid().as_raw(),
                b'G' => file.gid() == getegid().as_raw(),
                _ => true,
            }),
        })
    }

    fn binary(
        &mut self,
        left: &[u8],
        operator: &str,
        right: &[u8],
        number: fn(&mut Shell, &[u8]) -> Outcome<i64>,
    ) -> Outcome<bool> {
        let modified = |path| as_path(path).metadata().and_then(|file| file.modified()).ok();
        let identity = |path| as_path(path).metadata().map(|file| (file.dev(), file.ino())).ok();
        let order = match operator {
            "-ef" => return Ok(identity(left).is_some() && identity(left) == identity(right)),
            "-nt" | "-ot" => modified(left).cmp(&modified(right)),
            _ if operator.starts_with('-') => number(self, left)?.cmp(&number(self, right)?),
            _ => left.cmp(right),
        };
        Ok(match operator {
            "==" | "=" | "-eq" => order.is_eq(),
            "!=" | "-ne" => order.is_ne(),
            "<" | "-lt" | "-ot" => order.is_lt(),
            ">" | "-gt" | "-nt" => order.is_gt(),
            "-le" => order.is_le(),
            _ => order.is_ge(),
        })
    }

    pub(super) fn test(&mut self, command: &[Bytes]) -> Outcome {
        let mut words: Vec<&[u8]> = command[1..].iter().map(Vec::as_slice).collect();
        if command[0] == b"[" && words.pop() != Some(b"]") {
            return self.fail("[: `]` is missing").map(|_| 2);
        }
        match self.test_all(&words) {
            Err(Flow::Abandon) => Ok(2),
            holds => Ok((!holds?).into()),
        }
    }

    /// Up to four words are told apart by their number, as POSIX lays down.
    fn test_all(&mut self, mut words: &[&[u8]]) -> Outcome<bool> {
        match *words {
            [] => return Ok(false),
            [text] => return Ok(!text.is_empty()),
            [_, operator, _] if binary_operator(operator).is_some() => {}
            [left, b"-a", right] => return Ok(!left.is_empty() && !right.is_empty()),
            [left, b"-o", right] => return Ok(!left.is_empty() || !right.is_empty()),
            [b"!", ref rest @ ..] if rest.len() < 4 => return Ok(!self.test_all(rest)?),
            _ => {}
        }
        let holds = self.test_alternatives(&mut words)?;
        words.first().map_or(Ok(holds), |extra| Err(self.abandon(format_args!("test: unexpected `{}`", shown(extra)))))
    }

    fn test_alternatives(&mut self, words: &mut &[&[u8]]) -> Outcome<bool> {
        let (mut any, mut all) = (false, true);
        loop {
            all &= self.deeper(|shell| shell.test_one(words))?;
            match words.first().copied() {
                Some(b"-a") => {}
                Some(b"-o") => (any, all) = (any || all, true),
                _ => return Ok(any || all),
            }
            *words = &words[1..];
        }
    }

    fn test_one(&mut self, words: &mut &[&[u8]]) -> Outcome<bool> {
        let whole_number = |shell: &mut Shell, text: &[u8]| {
            integer(text).ok_or_else(|| shell.abandon(format_args!("test: `{}` is not a whole number", shown(text))))
        };
        let (holds, length) = match **words {
            [left, operator, right, ..] if let Some(operator) = binary_operator(operator) => {
                (self.binary(left, operator, right, whole_number)?, 3)
            }
            [b"!", _, ..] => {
                *words = &words[1..];
                (!self.deeper(|shell| shell.test_one(words))?, 0)
            }
            [b"(", _, ..] => {
                *words = &words[1..];
                let holds = self.test_alternatives(words)?;
                if !matches!(words, [b")", ..]) {
                    return Err(self.abandon("test: `)` is missing"));
                }
                (holds, 1)
            }
            [operator, operand, ..] if let Some(operator) = unary_operator(operator) => {
                (self.unary(operator, operand)?, 2)
            }
            [text, ..] => (!text.is_empty(), 1),
            [] => return Err(self.abandon("test: an argument is missing")),
        };
        *words = &words[length..];
        Ok(holds)
    }
}

/// In a POSIX bracket expression a backslash and `[` are ordinary, and `&&`, `~~` and `--` mean nothing.
fn from_posix(mut expression: &[u8]) -> Bytes {
    let mut translated = Bytes::new();
    let mut set_start = None;
    while let Some(&byte) = expression.split_off_first() {
        match (byte, set_start) {
            (b'\\', None) => {
                translated.push(byte);
                translated.extend(expression.split_off_first());
                continue;
            }
            (b'[', None) => set_start = Some(translated.len() + 1 + usize::from(expression.starts_with(b"^"))),
            (b'[', Some(_))
                if expression.starts_with(b":")
                    && let Some(end) = memchr::memchr(b']', expression) =>
            {
                translated.push(byte);
                translated.extend(expression.split_off(..=end).unwrap_or_default());
                continue;
            }
            (b']', Some(start)) if translated.len() > start => set_start = None,
            (b'\\' | b'[' | b']' | b'&' | b'~', Some(_)) => translated.push(b'\\'),
            _ => {}
        }
        translated.push(byte);
    }
    translated
}
