//! Everything that gpurun says. Standard output belongs to the job, so it all goes to standard error, in one `write`
//! per message so that the lines of many ranks do not mix.

pub mod progress;

use std::fmt::{self, Display};
use std::io::Write;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};

/// The status of a launch that failed before the command ran, as in Singularity.
pub const LAUNCH_FAILED: u8 = 255;
/// The status of a wrong command line.
pub const USAGE: u8 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    Error,
    Warning,
    Note,
    Debug,
}

static LEVEL: AtomicU8 = AtomicU8::new(Level::Note as u8);
static SINGULARITY_PREFIXES: AtomicBool = AtomicBool::new(false);

pub fn set_level(level: Level) {
    LEVEL.store(level as u8, Ordering::Relaxed);
}

/// Scripts written for Singularity look for its `FATAL:` and `WARNING:` prefixes.
pub fn use_singularity_prefixes() {
    SINGULARITY_PREFIXES.store(true, Ordering::Relaxed);
}

pub fn is_shown(level: Level) -> bool {
    level as u8 <= LEVEL.load(Ordering::Relaxed)
}

pub fn error(text: impl Display) {
    say(Level::Error, text);
}

pub fn warning(text: impl Display) {
    say(Level::Warning, text);
}

pub fn note(text: impl Display) {
    say(Level::Note, text);
}

pub fn debug(text: impl Display) {
    say(Level::Debug, text);
}

fn say(level: Level, text: impl Display) {
    if is_shown(level) {
        // A closed or full standard error must not stop the job.
        let _ = std::io::stderr().write_all(render(level, text).as_bytes());
    }
}

/// A finished message. Later lines are indented, so that text from an image cannot pose as a message of its own.
pub fn render(level: Level, text: impl Display) -> String {
    let prefix = match (SINGULARITY_PREFIXES.load(Ordering::Relaxed), level) {
        (false, Level::Error) => "gpurun: error: ",
        (false, Level::Warning) => "gpurun: warning: ",
        (false, Level::Note) => "gpurun: ",
        (false, Level::Debug) => "gpurun: debug: ",
        (true, Level::Error) => "FATAL:   ",
        (true, Level::Warning) => "WARNING: ",
        (true, Level::Note) => "INFO:    ",
        (true, Level::Debug) => "DEBUG:   ",
    };
    let lines: Vec<String> = plain_causes(text.to_string()).trim_end_matches('\n').split('\n').map(printable).collect();
    format!("{prefix}{}\n", lines.join("\n  "))
}

/// Takes the error numbers and their names out of the system's causes.
fn plain_causes(mut text: String) -> String {
    if text.contains(" (os error ") || text.contains(": E") {
        for number in 1..=libc::EHWPOISON {
            let (long, errno) =
                (std::io::Error::from_raw_os_error(number).to_string(), nix::errno::Errno::from_raw(number));
            let plain = long.split(" (os error ").next().unwrap_or_default();
            text = text.replace(&long, plain).replace(&errno.to_string(), plain);
        }
    }
    text
}

/// One line of text with its control characters spelled out, so that a terminal shows them and does not obey them.
pub fn printable(text: impl AsRef<str>) -> String {
    let mut shown = String::new();
    for character in text.as_ref().chars() {
        let reorders_text = matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if character.is_control() || reorders_text {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown
}

/// Writes a verb's result to standard output. A reader that has gone away is a quiet success.
pub fn output(bytes: impl AsRef<[u8]>) -> anyhow::Result<()> {
    let mut stdout = std::io::stdout().lock();
    match stdout.write_all(bytes.as_ref()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => {
            Err(anyhow::Error::new(error).context("cannot write to standard output"))
        }
        _ => Ok(()),
    }
}

/// An error that ends gpurun with a status other than [`LAUNCH_FAILED`]. An empty text prints nothing.
#[derive(Debug)]
pub struct Exit {
    pub status: u8,
    pub text: String,
}

impl Exit {
    pub fn usage(text: impl Display) -> anyhow::Error {
        Exit { status: USAGE, text: text.to_string() }.into()
    }
}

impl Display for Exit {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.text)
    }
}

impl std::error::Error for Exit {}

/// Prints an error with its causes and returns the status that it calls for.
pub fn failure(failure: &anyhow::Error) -> u8 {
    let text = format!("{failure:#}");
    if !text.is_empty() {
        error(text);
    }
    failure.downcast_ref::<Exit>().map_or(LAUNCH_FAILED, |exit| exit.status)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_systems_causes_lose_their_numbers() {
        let (first, second) = (std::io::Error::from_raw_os_error(libc::ENOSPC), nix::errno::Errno::EACCES);
        let shown = render(Level::Note, format_args!("a: {first}; b: {second}"));
        assert_eq!(shown, "gpurun: a: No space left on device; b: Permission denied\n");
    }

    #[test]
    fn control_characters_are_spelled_out_and_later_lines_indented() {
        let shown = render(Level::Error, "bad \u{1b}[2J name\r\nhint: é");
        assert_eq!(shown, "gpurun: error: bad \\u{1b}[2J name\\r\n  hint: é\n");
    }
}
