//! Decides which of a mount's workers listens for the next request.
//!
//! A job waits for most requests one at a time, and waking a thread on another CPU costs more than most answers do. So
//! one worker listens while the others sleep, and it calls another only before slow work.

use std::sync::{Condvar, Mutex, PoisonError};

use crate::sys::lock;

#[derive(Default)]
pub struct Pool {
    state: Mutex<State>,
    vacancy: Condvar,
}

#[derive(Default)]
struct State {
    has_listener: bool,
    sleeping: usize,
    working: usize,
    added: usize,
}

impl Pool {
    /// Returns when the caller is the listener, with the number of workers that are at slow work.
    pub fn listen(&self, was_working: bool) -> usize {
        let mut state = lock(&self.state);
        state.working -= usize::from(was_working);
        state.sleeping += 1;
        state = self.vacancy.wait_while(state, |state| state.has_listener).unwrap_or_else(PoisonError::into_inner);
        state.sleeping -= 1;
        state.has_listener = true;
        state.working
    }

    /// The listener turns to slow work. Whoever finishes first takes its place, unless `relief` calls for one now, from
    /// a pool of at most that many. Returns whether the caller should start a thread for it.
    pub fn leave(&self, relief: Option<usize>) -> bool {
        let mut state = lock(&self.state);
        state.has_listener = false;
        state.working += 1;
        let Some(most) = relief else { return false };
        let grows = state.sleeping == 0 && state.added + 1 < most;
        state.added += usize::from(grows);
        let wakes = state.sleeping > 0;
        drop(state);
        if wakes {
            self.vacancy.notify_one();
        }
        grows
    }
}
