//! Which failures are worth another attempt, and how long to wait before it.

use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use anyhow::{Error, Result};

use crate::report::progress;
use crate::report::{self, Message, message};

const FIRST_DELAY: Duration = Duration::from_millis(250);
/// A server that asks for a longer wait, as when a daily quota is spent, is not waited for.
const LONGEST_DELAY: Duration = Duration::from_secs(60);
const ATTEMPTS: u32 = 7;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A server that has never answered. The node is most likely offline.
    Unreachable,
    /// A busy server, or a dropped connection.
    Passing { retry_after: Option<Duration> },
    /// Bytes that do not have their digest.
    Corrupt,
    /// The server answered a TLS greeting in plain HTTP.
    NotTls,
}

/// A failure of the network or the server. Any other error is final.
#[derive(Debug, thiserror::Error)]
#[error("")]
pub struct Failure {
    pub kind: Kind,
    #[source]
    pub message: Message,
}

impl Failure {
    pub fn passing(cause: String) -> Error {
        Failure { kind: Kind::Passing { retry_after: None }, message: cause.into() }.into()
    }

    pub fn corrupt(what: &str, cause: impl std::fmt::Display) -> Error {
        let hint = "the server, or a proxy on the way, holds a damaged copy";
        Failure { kind: Kind::Corrupt, message: message!("{what} is damaged: {cause}").hint(hint) }.into()
    }

    /// Whether the server is out of reach or out of order, as opposed to refusing.
    pub fn is_outage(error: &Error) -> bool {
        matches!(Failure::kind_of(error), Some(Kind::Unreachable | Kind::Passing { .. }))
    }

    pub fn kind_of(error: &Error) -> Option<Kind> {
        error.downcast_ref::<Failure>().map(|failure| failure.kind)
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Patience {
    Full,
    /// For all requests and their repeats, since that time.
    Within(Duration, Instant),
    /// For each request. A server that answers each in time is there, however many it takes to log in.
    OneAttempt(Duration),
}

impl Patience {
    pub fn within(limit: Duration) -> Patience {
        Patience::Within(limit, Instant::now())
    }

    /// A mirror that is down must not use up the registry's time.
    pub fn renewed(self) -> Patience {
        if let Patience::Within(limit, _) = self { Patience::within(limit) } else { self }
    }

    pub fn remaining(self) -> Option<Duration> {
        match self {
            Patience::Full => None,
            Patience::Within(limit, start) => Some(limit.saturating_sub(start.elapsed())),
            Patience::OneAttempt(limit) => Some(limit),
        }
    }

    /// `attempt` sets its argument when it got further than any before, which starts the count of failures again.
    pub fn retry<T>(self, mut attempt: impl FnMut(&mut bool) -> Result<T>) -> Result<T> {
        let mut failures = 0;
        loop {
            let mut has_advanced = false;
            let error = match attempt(&mut has_advanced) {
                Ok(value) => return Ok(value),
                Err(error) => error,
            };
            failures = if has_advanced { 1 } else { failures + 1 };
            let Some(failure) = error.downcast_ref::<Failure>() else { return Err(error) };
            let Some(delay) = self.delay(failure.kind, failures) else { return Err(error) };
            if failure.kind != Kind::Unreachable {
                let seconds = delay.as_secs_f32();
                progress::suspend(|| report::note(format_args!("{}; trying again in {seconds:.1} s", failure.message)));
            }
            std::thread::sleep(delay);
        }
    }

    fn delay(self, kind: Kind, failures: u32) -> Option<Duration> {
        let (attempts, asked) = match kind {
            Kind::Passing { retry_after } => (ATTEMPTS, retry_after),
            Kind::Corrupt => (3, None),
            Kind::Unreachable => (2, None),
            Kind::NotTls => (1, None),
        };
        if matches!(self, Patience::OneAttempt(_)) || failures >= attempts {
            return None;
        }
        // The random part keeps many jobs from coming back at the same moment.
        let spread = 0.75 + (RandomState::new().hash_one(()) % 500) as f64 / 1000.0;
        let delay = (FIRST_DELAY * (1 << (failures - 1))).mul_f64(spread).max(asked.unwrap_or_default());
        (delay <= self.remaining().unwrap_or(LONGEST_DELAY)).then_some(delay)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_double_obey_the_server_and_end() {
        let busy = |seconds: Option<u64>| Kind::Passing { retry_after: seconds.map(Duration::from_secs) };
        let delays: Vec<_> = (1..).map_while(|failures| Patience::Full.delay(busy(None), failures)).collect();
        assert_eq!(delays.len(), 6);
        assert!(delays.is_sorted() && delays[5] > delays[0] * 16, "{delays:?}");
        assert_eq!(Patience::Full.delay(busy(Some(20)), 1), Some(Duration::from_secs(20)));
        assert_eq!(Patience::Full.delay(busy(Some(3600)), 1), None);
        assert_eq!(Patience::within(Duration::from_secs(10)).delay(busy(Some(20)), 1), None);
        assert_eq!(Patience::OneAttempt(Duration::from_secs(10)).delay(busy(None), 1), None);
    }
}
