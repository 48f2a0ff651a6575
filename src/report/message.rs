//! What gpurun has to say, as a value: it can be planned, kept, or sent from a child before anybody prints it.

use std::error::Error;
use std::fmt::{self, Display};
use std::io;

use nix::errno::Errno;
use serde::{Deserialize, Serialize};

/// The status of a wrong command line.
const USAGE: u8 = 1;

/// A cause and its remedies. `Display` gives the cause alone, so pass one on with [`Message::because`], `?` or
/// `context`, and not inside a format string.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Message {
    pub text: String,
    pub hints: Vec<String>,
    /// What gpurun ends with, if this is an error and the usual status will not do.
    pub status: Option<u8>,
    /// The system's error at the bottom of it, if there is one.
    pub errno: Option<i32>,
}

/// A [`Message`] from a format string.
macro_rules! message {
    ($($format:tt)*) => { $crate::report::Message::from(format!($($format)*)) };
}
pub(crate) use message;

impl Message {
    pub fn hint(mut self, hint: impl Display) -> Message {
        self.hints.push(hint.to_string());
        self
    }

    /// Adds what lies behind it, with that cause's hints.
    pub fn because(self, cause: impl Into<Message>) -> Message {
        let Message { text, hints, status, errno } = cause.into();
        let separator = if self.text.is_empty() || text.is_empty() { "" } else { ": " };
        Message {
            text: format!("{}{separator}{text}", self.text),
            hints: [hints, self.hints].concat(),
            status: self.status.or(status),
            errno: errno.or(self.errno),
        }
    }

    /// For use inside a message whose remedy is another, or that needs none.
    pub fn without_hints(self) -> Message {
        Message { hints: Vec::new(), ..self }
    }

    /// Whether a disk or a quota was full.
    pub fn is_lack_of_room(&self) -> bool {
        matches!(self.errno, Some(libc::ENOSPC | libc::EDQUOT))
    }

    /// The error for a wrong command line.
    pub fn usage(self) -> anyhow::Error {
        Message { status: Some(USAGE), ..self }.into()
    }

    /// One link of an error's chain. The system's causes come without their numbers.
    fn of_link(link: &(dyn Error + 'static)) -> Message {
        let system = link.downcast_ref::<io::Error>();
        let errno = link.downcast_ref::<Errno>().copied().or_else(|| system?.raw_os_error().map(Errno::from_raw));
        match (errno, system.and_then(io::Error::get_ref)) {
            (Some(errno), _) => Message { errno: Some(errno as i32), ..errno.desc().into() },
            (None, Some(inner)) => Message::of_link(inner),
            (None, None) => link.downcast_ref().cloned().unwrap_or_else(|| link.to_string().into()),
        }
    }
}

/// Ends gpurun with this status and no message.
pub fn exit(status: u8) -> anyhow::Error {
    Message { status: Some(status), ..Message::default() }.into()
}

/// Adds a remedy to a failure.
pub trait Hint<T> {
    fn hint(self, hint: impl Display) -> anyhow::Result<T>;
}

impl<T> Hint<T> for anyhow::Result<T> {
    fn hint(self, hint: impl Display) -> anyhow::Result<T> {
        Ok(self.map_err(|error| Message::from(error).hint(hint))?)
    }
}

macro_rules! message_from {
    ($($value:ident: $source:ty => $message:expr,)*) => {
        $(impl From<$source> for Message {
            fn from($value: $source) -> Message {
                $message
            }
        })*
    };
}

message_from! {
    text: String => Message { text, ..Message::default() },
    text: &str => text.to_owned().into(),
    text: fmt::Arguments<'_> => text.to_string().into(),
    errno: Errno => Message::of_link(&errno),
    error: io::Error => Message::of_link(&error),
    error: &io::Error => Message::of_link(error),
    error: anyhow::Error => (&error).into(),
    error: &anyhow::Error => error.chain().map(Message::of_link).fold(Message::default(), Message::because),
}

impl Display for Message {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.text)
    }
}

impl Error for Message {}

#[cfg(test)]
mod tests {
    use anyhow::Context;

    use super::*;

    #[test]
    fn hints_and_the_status_outlast_contexts_and_other_errors() {
        let inner = io::Error::other(Message { status: Some(3), ..message!("c").hint("first") });
        let error = Err::<(), _>(inner).context("b").hint("second").context("a").unwrap_err();
        assert_eq!(
            Message::from(error),
            Message { status: Some(3), ..message!("a: b: c").hint("first").hint("second") }
        );
    }
}
