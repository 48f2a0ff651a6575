//! When the server rests, and when it ends.
//!
//! Slurm sleeps a second if it finds a process left in a step, and the time that a process takes to exit grows with
//! its memory. So the server does nothing at its end, and gives memory back whenever requests pause.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread::{self, Thread};
use std::time::Duration;

use crate::sys::process::exit_now;

const TICK: Duration = Duration::from_millis(20);

static HOLDS: AtomicUsize = AtomicUsize::new(0);
static IS_ACTIVE: AtomicBool = AtomicBool::new(false);
static WATCHER: OnceLock<Thread> = OnceLock::new();

/// A reason for the server to stay. It exits when the last one is released.
pub struct Hold(AtomicBool);

impl Hold {
    pub fn new() -> Hold {
        HOLDS.fetch_add(1, SeqCst);
        Hold(true.into())
    }

    pub fn release(&self) {
        if self.0.swap(false, SeqCst) && HOLDS.fetch_sub(1, SeqCst) == 1 {
            exit_now(0);
        }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.release();
    }
}

pub fn note_activity() {
    if !IS_ACTIVE.load(SeqCst) && !IS_ACTIVE.swap(true, SeqCst) {
        WATCHER.get().inspect(|watcher| watcher.unpark());
    }
}

/// Calls `tick` at short intervals with the time since the last request. Once it returns `false`, the thread sleeps
/// until the next request, so an idle server takes no CPU from the job.
pub fn watch(mut tick: impl FnMut(Duration) -> bool) -> ! {
    WATCHER.get_or_init(thread::current);
    let mut quiet = Duration::ZERO;
    loop {
        thread::sleep(TICK);
        quiet = if IS_ACTIVE.swap(false, SeqCst) { Duration::ZERO } else { quiet + TICK };
        if !tick(quiet) {
            while !IS_ACTIVE.load(SeqCst) {
                thread::park();
            }
        }
    }
}
