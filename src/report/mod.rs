//! Everything that gpurun says. Standard output belongs to the job, so it all goes to standard error, in one `write`
//! per message so that the lines of many ranks do not mix.

mod message;
pub mod progress;

use std::io::Write;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};

pub(crate) use self::message::message;
pub use self::message::{Hint, Message, exit};

/// The status of a launch that failed before the command ran, as in Singularity.
pub const LAUNCH_FAILED: u8 = 255;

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

pub fn has_singularity_prefixes() -> bool {
    SINGULARITY_PREFIXES.load(Ordering::Relaxed)
}

pub fn is_shown(level: Level) -> bool {
    level as u8 <= LEVEL.load(Ordering::Relaxed)
}

pub fn error(message: impl Into<Message>) {
    say(Level::Error, message);
}

pub fn warning(message: impl Into<Message>) {
    say(Level::Warning, message);
}

pub fn note(message: impl Into<Message>) {
    say(Level::Note, message);
}

pub fn debug(message: impl Into<Message>) {
    say(Level::Debug, message);
}

pub fn say(level: Level, message: impl Into<Message>) {
    if is_shown(level) {
        // A closed or full standard error must not stop the job.
        let _ = std::io::stderr().write_all(render(level, message).as_bytes());
    }
}

/// A finished message. Later lines are indented, so that text from an image cannot pose as a message of its own.
pub fn render(level: Level, message: impl Into<Message>) -> String {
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
    let Message { text, hints, .. } = message.into();
    let hints = hints.iter().map(|hint| printable(format!("hint: {hint}")));
    let lines: Vec<String> = text.trim_end_matches('\n').split('\n').map(printable).chain(hints).collect();
    format!("{prefix}{}\n", lines.join("\n  "))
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

/// Prints an error with its causes and returns the status that it calls for.
pub fn failure(failure: &anyhow::Error) -> u8 {
    let message = Message::from(failure);
    let status = message.status.unwrap_or(LAUNCH_FAILED);
    if !message.text.is_empty() {
        error(message);
    }
    status
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_systems_causes_lose_their_numbers() {
        let (first, second) = (std::io::Error::from_raw_os_error(libc::ENOSPC), nix::errno::Errno::EACCES);
        let shown =
            render(Level::Note, message!("{}; {}", message!("a").because(first), message!("b").because(second)));
        assert_eq!(shown, "gpurun: a: No space left on device; b: Permission denied\n");
    }

    #[test]
    fn control_characters_are_spelled_out_and_later_lines_indented() {
        let shown = render(Level::Error, message!("bad \x1b[2J name\r").hint("é"));
        assert_eq!(shown, "gpurun: error: bad \\u{1b}[2J name\\r\n  hint: é\n");
    }
}
