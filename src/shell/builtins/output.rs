//! `echo` and `printf`.

use crate::shell::arithmetic::number;
use crate::shell::quoting::{Escapes, backslashed, quote, unescape};
use crate::shell::{Bytes, Outcome, Shell, integer, shown};

pub fn echo(shell: &mut Shell, command: &[Bytes]) -> Outcome {
    let is_option = |word: &&Bytes| matches!(&word[..], [b'-', letters @ ..] if !letters.is_empty() && letters.iter().all(|letter| b"neE".contains(letter)));
    let (options, words) = command[1..].split_at(command[1..].iter().take_while(is_option).count());
    let (options, text) = (options.concat(), words.join(&b' '));
    let has_escapes = options.iter().rfind(|letter| b"eE".contains(letter)) == Some(&b'e');
    let (mut text, was_cut) = if has_escapes { unescape(&text, Escapes::Echo) } else { (text, false) };
    text.extend((!was_cut && !options.contains(&b'n')).then_some(b'\n'));
    shell.print(&text)
}

pub fn printf(shell: &mut Shell, command: &[Bytes]) -> Outcome {
    let parsed = shell.parse_options(command, "v:")?;
    let Some((format, arguments)) = parsed.operands.split_first() else {
        return shell.fail("printf: the format is missing").map(|_| 2);
    };
    let mut printer = Printer { shell, arguments, text: Bytes::new(), status: 0 };
    loop {
        let left = printer.arguments.len();
        if !printer.print(format)? || printer.arguments.is_empty() || printer.arguments.len() == left {
            break;
        }
    }
    let Printer { mut text, status, .. } = printer;
    let Some(target) = parsed.value(b'v') else { return Ok(shell.print(&text)? | status) };
    text.retain(|&byte| byte != 0);
    shell.assign_target(target, text).map(|()| status)
}

struct Printer<'a> {
    shell: &'a Shell,
    arguments: &'a [Bytes],
    text: Bytes,
    status: u8,
}

impl<'a> Printer<'a> {
    /// Goes through the format once, and says whether it may do so again.
    fn print(&mut self, mut format: &[u8]) -> Outcome<bool> {
        loop {
            let plain = format.split_off(..memchr::memchr(b'%', format).unwrap_or(format.len())).unwrap_or_default();
            self.text.extend(unescape(plain, Escapes::Format).0);
            self.shell.check_size(self.text.len(), 0)?;
            if format.split_off_first().is_none() {
                return Ok(true);
            }
            if !self.convert(&mut format)? {
                return Ok(false);
            }
        }
    }

    fn argument(&mut self) -> &'a [u8] {
        self.arguments.split_off_first().map_or(&[], |argument| argument)
    }

    fn refuse<T: Default>(&mut self, text: &[u8]) -> T {
        self.shell.complain(format_args!("printf: `{}` is not a number", shown(text)));
        self.status = 1;
        T::default()
    }

    fn integer(&mut self) -> i64 {
        let text = self.argument().trim_ascii_start();
        let value = match text {
            [] => Some(0),
            [b'\'' | b'"', rest @ ..] => Some(rest.first().map_or(0, |&byte| byte.into())),
            [b'-', digits @ ..] => number(digits).map(i64::wrapping_neg),
            [b'+', digits @ ..] | digits => number(digits),
        };
        value.unwrap_or_else(|| self.refuse(text))
    }

    fn float(&mut self) -> f64 {
        let text = self.argument();
        if text.is_empty() { 0.0 } else { shown(text).trim().parse().unwrap_or_else(|_| self.refuse(text)) }
    }

    /// A width or a precision.
    fn count(&mut self, format: &mut &[u8]) -> Outcome<i64> {
        let count = if format.starts_with(b"*") {
            *format = &format[1..];
            self.integer()
        } else {
            integer(take_all(format, b"0123456789")).unwrap_or(0)
        };
        self.shell.check_size(count.unsigned_abs() as usize, 0).map(|()| count)
    }

    /// Prints what follows one `%`, and says whether to go on.
    fn convert(&mut self, format: &mut &[u8]) -> Outcome<bool> {
        let flags = take_all(format, b"-+ #0");
        let width = self.count(format)?;
        let precision =
            if take_all(format, b".").is_empty() { None } else { usize::try_from(self.count(format)?).ok() };
        take_all(format, b"hlLjzt");
        let sign = |is_negative| match is_negative {
            true => "-",
            false => ["+", " "].into_iter().find(|sign| flags.contains(&sign.as_bytes()[0])).unwrap_or(""),
        };
        let (mut goes_on, conversion) = (true, format.split_off_first().copied().unwrap_or(0));
        let (prefix, mut body): (&str, Bytes) = match conversion {
            b'%' => ("", b"%".into()),
            b's' => ("", self.argument().into()),
            b'c' => ("", self.argument().iter().copied().take(1).collect()),
            b'q' => ("", reusable(self.argument())),
            b'b' => {
                let (text, was_cut) = unescape(self.argument(), Escapes::Echo);
                goes_on = !was_cut;
                ("", text)
            }
            b'd' | b'i' => {
                let value = self.integer();
                (sign(value < 0), value.unsigned_abs().to_string().into())
            }
            b'u' => ("", self.integer().cast_unsigned().to_string().into()),
            b'o' => (if flags.contains(&b'#') { "0" } else { "" }, format!("{:o}", self.integer()).into()),
            b'x' => (if flags.contains(&b'#') { "0x" } else { "" }, format!("{:x}", self.integer()).into()),
            b'X' => (if flags.contains(&b'#') { "0X" } else { "" }, format!("{:X}", self.integer()).into()),
            b'f' | b'F' | b'g' => {
                let value = self.float();
                let digits = if conversion == b'g' {
                    value.abs().to_string()
                } else {
                    format!("{:.*}", precision.unwrap_or(6).min(1000), value.abs())
                };
                (sign(value < 0.0), digits.into())
            }
            _ => {
                self.status = self.shell.fail("printf: a conversion is unknown")?;
                return Ok(false);
            }
        };
        let (is_text, is_integer) = (b"%scqb".contains(&conversion), b"diuoxX".contains(&conversion));
        if is_text {
            body.truncate(precision.unwrap_or(usize::MAX));
        } else if is_integer {
            body.splice(..0, vec![b'0'; precision.unwrap_or(0).saturating_sub(body.len())]);
        }
        let padding = (width.unsigned_abs() as usize).saturating_sub(prefix.len() + body.len());
        self.text.extend(if width < 0 || flags.contains(&b'-') {
            [prefix.as_bytes(), &body, &vec![b' '; padding]].concat()
        } else if flags.contains(&b'0') && !is_text {
            [prefix.as_bytes(), &vec![b'0'; padding], &body].concat()
        } else {
            [&vec![b' '; padding], prefix.as_bytes(), &body].concat()
        });
        Ok(goes_on)
    }
}

fn take_all<'a>(text: &mut &'a [u8], wanted: &[u8]) -> &'a [u8] {
    text.split_off(..text.iter().take_while(|byte| wanted.contains(byte)).count()).unwrap_or_default()
}

/// `%q`.
fn reusable(text: &[u8]) -> Bytes {
    if text.is_empty() || text.iter().any(u8::is_ascii_control) {
        return quote(text);
    }
    backslashed(text, |byte| b" !\"#$&'()*,;<>?[\\]^`{|}~".contains(&byte))
}
