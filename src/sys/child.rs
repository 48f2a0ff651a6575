//! Gets a value from a child process. Work that starts threads runs in one, because a process with a second thread
//! cannot enter a user namespace.

use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd};

use anyhow::{Context, Result, bail};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{Signal, kill};
use nix::unistd::{getpid, getppid};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::process;
use crate::report::{Message, message};

/// Returns what `work` returns, or its error with the hints. `task` completes "a process to".
pub fn run<T: Serialize + DeserializeOwned>(task: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
    start(task, None, work)
}

/// For foreign code, which may hang, and may print on what is the job's standard output.
pub fn run_foreign<T: Serialize + DeserializeOwned>(
    task: &str,
    seconds: u16,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    start(task, Some(seconds), work)
}

fn start<T: Serialize + DeserializeOwned>(
    task: &str,
    seconds: Option<u16>,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let (mut reader, writer) = io::pipe()?;
    let parent = getpid();
    let child = process::spawn(move || {
        // A download must not outlive a launch that was killed.
        let _ = nix::sys::prctl::set_pdeathsig(Signal::SIGKILL);
        if getppid() != parent {
            return 1;
        }
        // `ulimit -f` then gives an error with a message.
        process::set_ignored(Signal::SIGXFSZ, true);
        if seconds.is_some() {
            process::release_descriptors(&[writer.as_raw_fd()]);
        }
        serde_json::to_writer(io::BufWriter::new(writer), &work().map_err(Message::from)).is_err().into()
    })
    .with_context(|| format!("cannot start a process to {task}"))?;
    if let Some(seconds) = seconds
        && poll(
            &mut [PollFd::new(reader.as_fd(), PollFlags::POLLIN)],
            PollTimeout::try_from(1000 * u32::from(seconds))?,
        ) == Ok(0)
    {
        // A process that is stuck in a driver cannot be reaped either.
        let _ = kill(child, Signal::SIGKILL);
        bail!("the process to {task} gave no answer for {seconds} s");
    }
    let mut answer = Vec::new();
    reader.read_to_end(&mut answer)?;
    let status = process::wait(child)?;
    match (serde_json::from_slice::<Result<T, Message>>(&answer), Signal::try_from(i32::from(status) - 128)) {
        (Ok(outcome), _) => Ok(outcome?),
        (_, Ok(Signal::SIGKILL)) => {
            bail!(message!("the process to {task} was killed").hint("it may have run out of memory"))
        }
        (_, Ok(signal)) => bail!("the process to {task} died of {signal}"),
        (_, Err(_)) => bail!("the process to {task} ended with status {status}"),
    }
}
