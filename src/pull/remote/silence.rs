//! How long a server may say nothing.
//!
//! A caching proxy sends no byte of a layer until it holds all of it, which takes minutes. Once bytes flow, a long
//! silence is a dead connection. ureq has one limit for both, so this transport shortens it.

use std::time::Duration;

use ureq::unversioned::transport::{Buffers, ConnectionDetails, Connector, NextTimeout, Transport};

use crate::report::{self, progress};

pub const USUAL: Duration = Duration::from_secs(30);
pub const BEFORE_DOWNLOAD: Duration = Duration::from_secs(15 * 60);
const END_OF_HEAD: &[u8] = b"\r\n\r\n";

#[derive(Debug)]
pub struct SilenceConnector;

impl<In: Transport> Connector<In> for SilenceConnector {
    type Out = Watched<In>;

    fn connect(&self, details: &ConnectionDetails, chained: Option<In>) -> Result<Option<Watched<In>>, ureq::Error> {
        let host = super::url::authority(details.uri).to_owned();
        Ok(chained.map(|inner| Watched { inner, host, received: Received::Nothing }))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Received {
    Nothing,
    Head,
    Content,
}

#[derive(Debug)]
pub struct Watched<In> {
    inner: In,
    host: String,
    received: Received,
}

impl<In: Transport> Transport for Watched<In> {
    fn buffers(&mut self) -> &mut dyn Buffers {
        self.inner.buffers()
    }

    fn transmit_output(&mut self, amount: usize, timeout: NextTimeout) -> Result<(), ureq::Error> {
        self.received = Received::Nothing;
        self.inner.transmit_output(amount, timeout)
    }

    fn await_input(&mut self, timeout: NextTimeout) -> Result<bool, ureq::Error> {
        let may_wait = self.received != Received::Content && timeout.per_read.is_some_and(|limit| *limit > USUAL);
        let has_input = match self.inner.await_input(NextTimeout { per_read: Some(USUAL.into()), ..timeout }) {
            Err(ureq::Error::Timeout(ureq::Timeout::PerRead)) if may_wait => {
                let (host, minutes) = (&self.host, BEFORE_DOWNLOAD.as_secs() / 60);
                progress::suspend(|| report::note(format_args!("{host} is silent; waiting up to {minutes} minutes")));
                self.inner.await_input(timeout)?
            }
            outcome => outcome?,
        };
        // A head stays in the buffer until it is whole.
        let input = self.inner.buffers().input();
        self.received = match (self.received, memchr::memmem::find(input, END_OF_HEAD)) {
            (Received::Nothing, None) => Received::Nothing,
            (Received::Nothing, Some(end)) if end + END_OF_HEAD.len() == input.len() => Received::Head,
            _ => Received::Content,
        };
        Ok(has_input)
    }

    fn is_open(&mut self) -> bool {
        self.inner.is_open()
    }

    fn is_tls(&self) -> bool {
        self.inner.is_tls()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use ureq::unversioned::transport::LazyBuffers;

    use super::*;

    /// Sends each piece after so many seconds, without taking them.
    #[derive(Debug)]
    struct Script(LazyBuffers, VecDeque<(u64, &'static str)>);

    impl Transport for Script {
        fn buffers(&mut self) -> &mut dyn Buffers {
            &mut self.0
        }

        fn transmit_output(&mut self, _: usize, _: NextTimeout) -> Result<(), ureq::Error> {
            Ok(())
        }

        fn await_input(&mut self, timeout: NextTimeout) -> Result<bool, ureq::Error> {
            let ((seconds, piece), limit) = (self.1.pop_front().unwrap(), timeout.per_read.unwrap().as_secs());
            if seconds > limit {
                self.1.push_front((seconds - limit, piece));
                return Err(ureq::Error::Timeout(ureq::Timeout::PerRead));
            }
            self.0.input_append_buf()[..piece.len()].copy_from_slice(piece.as_bytes());
            self.0.input_appended(piece.len());
            Ok(true)
        }

        fn is_open(&mut self) -> bool {
            true
        }
    }

    #[test]
    fn a_download_may_be_minutes_in_starting_but_not_in_going_on() {
        let (head, whole) = ("HTTP/1.1 200 OK\r\n\r\n", "HTTP/1.1 200 OK\r\n\r\ncontent");
        let cases: [(_, &[_], _); _] = [
            (BEFORE_DOWNLOAD, &[(600, whole), (20, "more")], true),
            (BEFORE_DOWNLOAD, &[(0, head), (600, "content")], true),
            (BEFORE_DOWNLOAD, &[(0, head), (0, "content"), (40, "more")], false),
            (BEFORE_DOWNLOAD, &[(0, whole), (40, "more")], false),
            (BEFORE_DOWNLOAD, &[(1000, whole)], false),
            (USUAL, &[(40, whole)], false),
        ];
        for (limit, pieces, expected) in cases {
            let inner = Script(LazyBuffers::new(1024, 1024), pieces.iter().copied().collect());
            let mut watched = Watched { inner, host: "host".into(), received: Received::Nothing };
            let timeout = NextTimeout { per_read: Some(limit.into()), ..NextTimeout::default() };
            assert_eq!(pieces.iter().all(|_| watched.await_input(timeout).is_ok()), expected, "{pieces:?}");
        }
    }
}
