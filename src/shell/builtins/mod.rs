//! The commands that the shell carries out itself.

mod control;
mod declare;
mod directory;
mod input;
mod lookup;
mod options;
mod output;

pub use declare::ARRAY_MARK;
pub use options::SHORT_OPTIONS;

use super::{Bytes, Outcome, Shell, integer, shown};

/// It is given the whole command, name included.
type Builtin = fn(&mut Shell, &[Bytes]) -> Outcome;

pub fn find(name: &[u8]) -> Option<Builtin> {
    Some(match name {
        // Completion, key bindings and the table of known commands mean nothing without a prompt.
        b":" | b"true" | b"hash" | b"complete" | b"compopt" | b"bind" | b"history" | b"jobs" | b"disown" => {
            |_, _| Ok(0)
        }
        b"false" => |_, _| Ok(1),
        b"test" | b"[" => Shell::test,
        b"break" | b"continue" => control::leave_loop,
        b"return" | b"exit" => control::leave,
        b"." | b"source" => control::source,
        b"eval" => control::eval,
        b"exec" => control::exec,
        b"let" => control::calculate,
        b"trap" => control::trap,
        b"wait" => control::wait,
        b"kill" => control::signal,
        b"declare" | b"typeset" | b"local" | b"export" | b"readonly" => declare::declare,
        b"unset" => declare::unset,
        b"cd" => directory::change,
        b"pwd" => directory::print,
        b"pushd" => directory::push,
        b"popd" => directory::pop,
        b"read" => input::read,
        b"mapfile" | b"readarray" => input::read_array,
        b"getopts" => input::next_option,
        b"alias" => lookup::alias,
        b"unalias" => lookup::unalias,
        b"builtin" | b"command" => lookup::command,
        b"type" => lookup::describe,
        b"compgen" => lookup::list_names,
        b"set" => options::set,
        b"shopt" => options::shell_option,
        b"shift" => options::shift,
        b"umask" => options::mask,
        b"ulimit" => options::limit,
        b"echo" => output::echo,
        b"printf" => output::printf,
        _ => return None,
    })
}

/// A builtin's arguments, with the options told from the operands.
struct Parsed<'a> {
    options: Vec<(u8, &'a [u8])>,
    operands: &'a [Bytes],
}

impl<'a> Parsed<'a> {
    fn value(&self, letter: u8) -> Option<&'a [u8]> {
        self.options.iter().rfind(|(given, _)| *given == letter).map(|(_, value)| *value)
    }

    fn has(&self, letter: u8) -> bool {
        self.value(letter).is_some()
    }
}

impl Shell {
    /// `known` lists the options as for `getopts`: a colon follows each that takes a value.
    fn parse_options<'a>(&self, command: &'a [Bytes], known: &str) -> Outcome<Parsed<'a>> {
        let mut parsed = Parsed { options: Vec::new(), operands: &command[1..] };
        let refuse =
            |letter: u8, cause| self.abandon(format_args!("{}: -{} {cause}", shown(&command[0]), char::from(letter)));
        while let Some(mut letters) =
            parsed.operands.first().and_then(|word| word.strip_prefix(b"-")).filter(|rest| !rest.is_empty())
        {
            parsed.operands = &parsed.operands[1..];
            if letters == b"-" {
                break;
            }
            while let Some(&letter) = letters.split_off_first() {
                let place = known.find(char::from(letter)).ok_or_else(|| refuse(letter, "is not an option"))?;
                let value = match known[place + 1..].starts_with(':') {
                    false => &[],
                    true if letters.is_empty() => {
                        &parsed.operands.split_off_first().ok_or_else(|| refuse(letter, "needs a value"))?[..]
                    }
                    true => std::mem::take(&mut letters),
                };
                parsed.options.push((letter, value));
            }
        }
        Ok(parsed)
    }

    fn number(&self, text: &[u8]) -> Outcome<i64> {
        integer(text).ok_or_else(|| self.abandon(format_args!("`{}` is not a whole number", shown(text))))
    }

    fn print(&self, text: &[u8]) -> Outcome {
        self.write(1, text).map_or_else(|error| self.fail_on(b"standard output", &error), |()| Ok(0))
    }

    fn print_line(&self, pieces: &[&[u8]]) -> Outcome {
        self.print(&[&pieces.concat()[..], b"\n"].concat())
    }
}
