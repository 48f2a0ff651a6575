//! When the server rests, and when it ends.
//!
//! Slurm sleeps a second if it finds a process left in a step, and the time that a process takes to exit grows with
//! its memory. So the server does nothing at its end, and gives memory back whenever requests pause.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::{self, Thread};
use std::time::Duration;

use crate::sys::process::exit_now;

const TICK: Duration = Duration::from_millis(20);

/// Ends the process when it is dropped. Each reason for the server to stay has a share of it.
pub struct Hold;

impl Drop for Hold {
    fn drop(&mut self) {
        super::watcher::dismiss();
        exit_now(0);
    }
}

/// Whether requests are coming.
#[derive(Default)]
pub struct Activity {
    is_active: AtomicBool,
    watcher: OnceLock<Thread>,
}

impl Activity {
    pub fn note(&self) {
        if !self.is_active.load(SeqCst) && !self.is_active.swap(true, SeqCst) {
            self.watcher.get().inspect(|watcher| watcher.unpark());
        }
    }

    /// Calls `tick` at short intervals with the time since the last request. Once it returns `false`, the thread sleeps
    /// until the next request, so an idle server takes no CPU from the job.
    pub fn watch(&self, mut tick: impl FnMut(Duration) -> bool) -> ! {
        self.watcher.get_or_init(thread::current);
        let mut quiet = Duration::ZERO;
        loop {
            thread::sleep(TICK);
            quiet = if self.is_active.swap(false, SeqCst) { Duration::ZERO } else { quiet + TICK };
            if !tick(quiet) {
                while !self.is_active.load(SeqCst) {
                    thread::park();
                }
            }
        }
    }
}
