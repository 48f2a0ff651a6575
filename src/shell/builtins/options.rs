//! Builtins that set the shell's options, its arguments and the process's limits.

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};
use nix::sys::stat::{Mode, umask};

use super::declare::array_text;
use crate::shell::variables::Value;
use crate::shell::{Bytes, Outcome, Powers, Shell, decimal, quote, shown};

pub const SHORT_OPTIONS: [(u8, &str); 15] = [
    (b'a', "allexport"),
    (b'b', "notify"),
    (b'e', "errexit"),
    (b'f', "noglob"),
    (b'h', "hashall"),
    (b'm', "monitor"),
    (b'u', "nounset"),
    (b'v', "verbose"),
    (b'x', "xtrace"),
    (b'B', "braceexpand"),
    (b'C', "noclobber"),
    (b'E', "errtrace"),
    (b'H', "histexpand"),
    (b'P', "physical"),
    (b'T', "functrace"),
];
const LONG_OPTIONS: &str = "pipefail posix emacs vi history ignoreeof";
/// Those after the first seven are remembered and change nothing: extended patterns are always on.
const SHELL_OPTIONS: &str = "dotglob expand_aliases failglob inherit_errexit nocaseglob nocasematch nullglob extglob \
    cdspell checkwinsize cmdhist histappend hostcomplete interactive_comments login_shell progcomp sourcepath";

fn set_options() -> impl Iterator<Item = &'static str> {
    SHORT_OPTIONS.into_iter().map(|(_, name)| name).chain(LONG_OPTIONS.split(' '))
}

fn print_option(shell: &Shell, name: &str, as_command: Option<[&str; 2]>) -> Outcome {
    let is_on = usize::from(shell.is_on(name));
    let line = match as_command {
        Some(commands) => format!("{} {name}", commands[is_on]),
        None => format!("{name:15}\t{}", ["off", "on"][is_on]),
    };
    shell.print_line(&[line.as_bytes()])
}

pub fn set(shell: &mut Shell, command: &[Bytes]) -> Outcome {
    let mut words = &command[1..];
    for (name, variable) in shell.variables.visible().into_iter().filter(|_| words.is_empty()) {
        let value = match &variable.value {
            Value::Unset => continue,
            Value::Text(text) if text.iter().all(|byte| byte.is_ascii_alphanumeric() || b"/:._-".contains(byte)) => {
                text.clone()
            }
            Value::Text(text) => quote(text),
            array => array_text(array),
        };
        shell.print_line(&[name.as_bytes(), b"=", &value])?;
    }
    let mut sets_arguments = false;
    while !sets_arguments && let Some([sign @ (b'-' | b'+'), letters @ ..]) = words.first().map(Vec::as_slice) {
        words = &words[1..];
        sets_arguments = letters == b"-" || (letters.is_empty() && !words.is_empty());
        for letter in letters.iter().filter(|_| !sets_arguments) {
            let option = match letter {
                b'o' if let Some(name) = words.split_off_first() => {
                    set_options().find(|known| known.as_bytes() == name)
                }
                b'o' => {
                    let as_command = (*sign == b'+').then_some(["set +o", "set -o"]);
                    return set_options().try_fold(0, |_, name| print_option(shell, name, as_command));
                }
                _ => SHORT_OPTIONS.iter().find(|(known, _)| known == letter).map(|(_, name)| *name),
            };
            let Some(option) = option else { return shell.fail("set: unknown option").map(|_| 2) };
            shell.set_option(option, *sign == b'-');
        }
    }
    if sets_arguments || !words.is_empty() {
        shell.arguments = words.to_vec();
    }
    Ok(0)
}

pub fn shell_option(shell: &mut Shell, command: &[Bytes]) -> Outcome {
    let parsed = shell.parse_options(command, "supqo")?;
    let known: Vec<&str> = if parsed.has(b'o') { set_options().collect() } else { SHELL_OPTIONS.split(' ').collect() };
    let as_command =
        parsed.has(b'p').then(|| if parsed.has(b'o') { ["set +o", "set -o"] } else { ["shopt -u", "shopt -s"] });
    if parsed.operands.is_empty() {
        return known.iter().try_fold(0, |_, name| print_option(shell, name, as_command));
    }
    let mut status = 0;
    for name in parsed.operands {
        match known.iter().find(|known| known.as_bytes() == name) {
            None => status = shell.fail(format_args!("shopt: {} is not supported", shown(name)))?,
            Some(name) if parsed.has(b's') || parsed.has(b'u') => shell.set_option(name, parsed.has(b's')),
            Some(name) if parsed.has(b'q') => status |= u8::from(!shell.is_on(name)),
            Some(name) => status |= print_option(shell, name, as_command)? | u8::from(!shell.is_on(name)),
        }
    }
    Ok(status)
}

pub fn shift(shell: &mut Shell, command: &[Bytes]) -> Outcome {
    let count = command.get(1).map_or(Ok(1), |count| shell.number(count))?;
    let count = usize::try_from(count).ok().filter(|&count| count <= shell.arguments.len());
    shell.arguments.drain(..count.unwrap_or(0));
    Ok(count.is_none().into())
}

/// The mask and the limits are the process's own, so the job inherits them.
pub fn mask(shell: &mut Shell, command: &[Bytes]) -> Outcome {
    let Some(text) = shell.parse_options(command, "")?.operands.first() else {
        let current = umask(Mode::empty());
        umask(current);
        return shell.print_line(&[format!("{:04o}", current.bits()).as_bytes()]);
    };
    match u32::from_str_radix(&shown(text), 8) {
        _ if shell.powers == Powers::VariablesOnly => shell.fail("umask has no effect here"),
        Ok(bits) => {
            umask(Mode::from_bits_truncate(bits));
            Ok(0)
        }
        Err(_) => shell.fail(format_args!("umask: {} is not an octal number", shown(text))),
    }
}

pub fn limit(shell: &mut Shell, command: &[Bytes]) -> Outcome {
    let parsed = shell.parse_options(command, "SHcdflmnstuv")?;
    let (resource, unit) = match parsed.options.iter().map(|(letter, _)| *letter).find(u8::is_ascii_lowercase) {
        Some(b'c') => (Resource::RLIMIT_CORE, 1024),
        Some(b'd') => (Resource::RLIMIT_DATA, 1024),
        Some(b'l') => (Resource::RLIMIT_MEMLOCK, 1024),
        Some(b'm') => (Resource::RLIMIT_RSS, 1024),
        Some(b'n') => (Resource::RLIMIT_NOFILE, 1),
        Some(b's') => (Resource::RLIMIT_STACK, 1024),
        Some(b't') => (Resource::RLIMIT_CPU, 1),
        Some(b'u') => (Resource::RLIMIT_NPROC, 1),
        Some(b'v') => (Resource::RLIMIT_AS, 1024),
        _ => (Resource::RLIMIT_FSIZE, 1024),
    };
    let (soft, hard) = getrlimit(resource).map_err(|errno| shell.abandon(errno))?;
    let wanted = match parsed.operands.first().map(Vec::as_slice) {
        None => {
            let current = if parsed.has(b'H') { hard } else { soft };
            let text = if current == RLIM_INFINITY { b"unlimited".into() } else { decimal(current / unit) };
            return shell.print_line(&[&text]);
        }
        Some(_) if shell.powers == Powers::VariablesOnly => return shell.fail("ulimit has no effect here"),
        Some(b"unlimited") => RLIM_INFINITY,
        Some(b"hard") => hard,
        Some(b"soft") => soft,
        Some(count) => shell.number(count)?.unsigned_abs().saturating_mul(unit),
    };
    let changed = match (parsed.has(b'S'), parsed.has(b'H')) {
        (true, false) => setrlimit(resource, wanted, hard),
        (false, true) => setrlimit(resource, soft, wanted),
        _ => setrlimit(resource, wanted, wanted),
    };
    changed.map_or_else(|errno| shell.fail_on(b"ulimit", &errno.into()), |()| Ok(0))
}
