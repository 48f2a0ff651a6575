//! A layer that is read while it downloads, so that an image with one large layer does not wait for each in turn.
//!
//! Until the download has ended, nothing says that the bytes have their digest. So whatever was made of them counts
//! only if [`Arrival::settle`] agrees.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use crate::report::Message;
use crate::sys::lock;

#[derive(Default)]
pub struct Arrival {
    state: Mutex<State>,
    news: Condvar,
}

#[derive(Default)]
struct State {
    file: Option<Arc<File>>,
    length: u64,
    ending: Option<Result<(), Message>>,
    was_read: bool,
    /// The download started again after some of it was read.
    is_spoilt: bool,
}

impl Arrival {
    /// Says how much of the layer `file` holds now.
    pub fn advance(&self, file: &Arc<File>, length: u64) {
        let mut state = lock(&self.state);
        state.is_spoilt |= state.was_read && length < state.length;
        (state.file, state.length) = (Some(file.clone()), length);
        self.news.notify_all();
    }

    /// Success means that the file is whole, and has its digest.
    pub fn end(&self, ending: Result<(), Message>) {
        lock(&self.state).ending = Some(ending);
        self.news.notify_all();
    }

    pub fn has_ended(&self) -> bool {
        lock(&self.state).ending.is_some()
    }

    fn wait_until(&self, holds: impl Fn(&State) -> bool) -> Result<MutexGuard<'_, State>, Message> {
        let state = self.news.wait_while(lock(&self.state), |state| state.ending.is_none() && !holds(state));
        let state = state.unwrap_or_else(PoisonError::into_inner);
        state.ending.clone().unwrap_or(Ok(())).map(|()| state)
    }

    /// Waits for the first bytes.
    pub fn open(self: &Arc<Self>) -> Result<impl Read + Send + use<>, Message> {
        self.wait_until(|state| state.length > 0)?.was_read = true;
        Ok(Reader { arrival: self.clone(), position: 0 })
    }

    /// Waits for the end of a download that was read. Says whether what was read is what it ended with.
    pub fn settle(&self) -> Result<bool, Message> {
        let mut state = if lock(&self.state).was_read { self.wait_until(|_| false)? } else { return Ok(true) };
        Ok(!std::mem::take(&mut state.is_spoilt))
    }
}

struct Reader {
    arrival: Arc<Arrival>,
    position: u64,
}

impl Read for Reader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let state = self.arrival.wait_until(|state| state.is_spoilt || state.length > self.position);
        let state = state.map_err(io::Error::other)?;
        let file = state.file.clone().filter(|_| !state.is_spoilt).ok_or(io::ErrorKind::ConnectionReset)?;
        let count = state.length.saturating_sub(self.position).min(buffer.len() as u64);
        drop(state);
        file.read_exact_at(&mut buffer[..count as usize], self.position)?;
        self.position += count;
        Ok(count as usize)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_was_read_counts_only_if_the_download_went_on_to_a_good_end() {
        let (file, arrival) = (Arc::new(tempfile::tempfile().unwrap()), Arc::new(Arrival::default()));
        let write = |bytes: &[u8]| {
            file.write_all_at(bytes, 0).unwrap();
            arrival.advance(&file, bytes.len() as u64);
        };
        write(b"bad");
        let (mut early, mut buffer) = (arrival.open().unwrap(), [0; 8]);
        assert_eq!(early.read(&mut buffer).unwrap(), 3);
        write(b"");
        write(b"good");
        arrival.end(Ok(()));
        assert!(early.read(&mut buffer).is_err());
        assert!(!arrival.settle().unwrap());
        assert_eq!(io::read_to_string(arrival.open().unwrap()).unwrap(), "good");
        assert!(arrival.settle().unwrap());

        arrival.end(Err("its digest is wrong".into()));
        assert!(arrival.settle().is_err() && arrival.open().is_err());
    }
}
