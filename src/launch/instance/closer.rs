//! The process that sees an instance's writable layers closed, as a job's parent does. It stands outside the instance,
//! so that it outlasts even `instance stop --force`.

use std::fs::File;
use std::io::{self, PipeWriter, Read, Write};
use std::os::fd::AsRawFd;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::unistd::{Pid, dup2_stdin};

use crate::host::process::Identity;
use crate::launch::overlay::Writers;
use crate::report::{self, Level, Message};
use crate::sys::detach::detach;

/// Returns the closer, and a pipe that the instance must keep open. What is lost goes to `log`.
pub(super) fn start(writers: Writers, mut log: File) -> Result<(Pid, PipeWriter)> {
    let ((mut instance, lifeline), (outcome, verdict)) = (io::pipe()?, io::pipe()?);
    let mut kept = writers.descriptors();
    kept.extend([instance.as_raw_fd(), outcome.as_raw_fd(), verdict.as_raw_fd(), log.as_raw_fd()]);
    let close = move || {
        // There `Closing` finds it.
        let _ = dup2_stdin(&outcome);
        let _ = instance.read(&mut [0]);
        let losses = writers.finish();
        for loss in &losses {
            let _ = log.write_all(report::render(Level::Error, loss.clone()).as_bytes());
        }
        serde_json::to_writer(verdict, &losses).is_err().into()
    };
    Ok((detach(&kept, close).context("cannot start the instance")?, lifeline))
}

/// Listens to a closer, from before its instance is stopped.
pub struct Closing {
    closer: Identity,
    outcome: Option<File>,
}

impl Closing {
    pub fn watch(closer: Identity) -> Closing {
        let outcome = File::open(format!("/proc/{}/fd/0", closer.pid)).ok().filter(|_| closer.is_running());
        Closing { closer, outcome }
    }

    /// Returns what was lost, once the layers are closed.
    pub fn wait(self) -> Vec<Message> {
        let losses = self.outcome.and_then(|outcome| serde_json::from_reader(io::BufReader::new(outcome)).ok());
        while self.closer.is_running() {
            std::thread::sleep(Duration::from_millis(5));
        }
        losses.unwrap_or_default()
    }
}
