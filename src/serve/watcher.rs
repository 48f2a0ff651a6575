//! Tells the job when its server, or one of the server's threads, has died. The job would only see SIGBUS.
//!
//! The watcher is a small process that a server starts once the launch is over. It holds the mount's device too, so when
//! the server dies the job only pauses, and still has its standard error to be borrowed.

use std::any::Any;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, PipeWriter, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::sync::OnceLock;

use nix::poll::{PollFd, PollFlags, poll};
use nix::unistd::Pid;

use super::job_stderr;
use super::protocol::Request;
use super::stack::REQUEST_SIZE;
use crate::host::memory::Limit;
use crate::report::{self, Message, message};

/// The name under which gpurun is the watcher.
const NAME: &str = "gpurun-watch";
/// How long to wait for a process to show itself, if the launcher has gone.
const ASKER_MILLISECONDS: u16 = 1000;

/// Any thread may die, so this belongs to the process.
static LAUNCHER: OnceLock<Pid> = OnceLock::new();
static WATCHER: OnceLock<PipeWriter> = OnceLock::new();

pub(super) fn remember_launcher(launcher: Pid) {
    let _ = LAUNCHER.set(launcher);
}

/// Without a watcher the job runs all the same.
pub(super) fn start(device: &File, image: &Path, has_memory_layer: bool) -> io::Result<()> {
    let (reader, writer) = io::pipe()?;
    let launcher = LAUNCHER.get().ok_or(io::ErrorKind::NotFound)?;
    let words = [launcher.to_string(), has_memory_layer.to_string(), report::has_singularity_prefixes().to_string()];
    // A fork would keep a copy of the server's memory, and Slurm waits for a process that is slow to end.
    let mut command = Command::new("/proc/self/exe");
    command.arg0(NAME).args(words).arg(image).env_clear().stdin(reader).stdout(device.try_clone()?);
    // It outlives this process, so there is nobody to wait for it.
    command.spawn().map(|_| drop(WATCHER.set(writer)))
}

/// Call it before the server ends as it should.
pub(super) fn dismiss() {
    if let Some(mut watcher) = WATCHER.get() {
        let _ = watcher.write_all(&[0]);
    }
}

/// If these are the watcher's arguments, it does the watcher's work and returns its status.
pub fn run_if_asked(arguments: &[OsString]) -> Option<u8> {
    let [name, launcher, has_memory_layer, has_prefixes, image] = arguments else { return None };
    if name != NAME {
        return None;
    }
    let launcher = Pid::from_raw(launcher.to_str()?.parse().ok()?);
    let _ = nix::sys::prctl::set_name(c"gpurun-watch");
    if has_prefixes == "true" {
        report::use_singularity_prefixes();
    }
    let kills = || Limit::of_job().map_or(0, |limit| limit.kills());
    let kills_before = kills();
    if io::stdin().read(&mut [0]).ok() != Some(0) {
        return Some(0);
    }
    let error = explain(image.as_ref(), kills() > kills_before, has_memory_layer == "true");
    let told = job_stderr::tell_job(launcher, error.clone()).or_else(|_| job_stderr::tell(next_asker()?, error));
    Some(told.is_err().into())
}

fn explain(image: &Path, is_out_of_memory: bool, has_memory_layer: bool) -> Message {
    let death = message!("the image server of {} has died, and the job's files with it", image.display());
    let death = match is_out_of_memory {
        true => death.because("the job ran out of memory").hint("ask for more memory"),
        false => {
            death.hint("it is the job's gpurun process: see that nothing kills it, and that memory does not run out")
        }
    };
    if has_memory_layer { death.hint("what the job writes under --writable-tmpfs counts as its memory") } else { death }
}

fn next_asker() -> io::Result<u32> {
    let mut device = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    if poll(&mut [PollFd::new(device.as_fd(), PollFlags::POLLIN)], ASKER_MILLISECONDS)? == 0 {
        return Err(io::ErrorKind::TimedOut.into());
    }
    let mut request = vec![0; REQUEST_SIZE];
    let length = device.read(&mut request)?;
    Ok(Request::parse(&request[..length]).ok_or(io::ErrorKind::InvalidData)?.asker)
}

pub(super) fn tell_job(error: Message) {
    if let Some(&launcher) = LAUNCHER.get() {
        let _ = job_stderr::tell_job(launcher, error);
    }
}

/// For a thread that has panicked.
pub(super) fn explain_thread(name: &str, panic: &(dyn Any + Send)) -> Message {
    let cause = panic.downcast_ref::<&str>().copied().or(panic.downcast_ref::<String>().map(String::as_str));
    let death = message!("the image server's thread {name} has died").because(cause.unwrap_or_default());
    death.hint("this is a fault in gpurun; please report it")
}
