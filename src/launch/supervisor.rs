//! The parent that stays, for a pid namespace or a writable ext3 image. To its caller it is the command: it passes
//! signals on, and ends as the command ended.

use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use anyhow::{Context, Result};
use nix::sys::signal::{SigSet, SigmaskHow, Signal, raise};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;

use super::capabilities;
use super::init::Init;
use crate::launch::overlay::Writers;
use crate::report::LAUNCH_FAILED;
use crate::sys::process;

/// Returns only in the child, which is to be the init if there is one.
pub fn fork(has_init: bool, writers: Writers) -> Result<Option<Init>> {
    writers.adopt_orphans();
    let (outer, inner) = UnixStream::pair()?;
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let Some(child) = process::fork().context("cannot start the job")? else {
        drop(outer);
        // SIGKILL cannot be passed on, so the kernel has to do it.
        nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
        if has_init {
            return Ok(Some(Init::Supervised { supervisor: inner, mask }));
        }
        mask.thread_set_mask()?;
        return Ok(None);
    };
    drop(inner);
    if writers.is_empty() {
        let _ = capabilities::drop_privileges(0);
    }
    // When the command closes a pipe, its reader must see the end.
    process::release_descriptors(&[writers.descriptors(), vec![outer.as_raw_fd()]].concat());
    let outcome = supervise(child, has_init.then_some(outer));
    writers.finish();
    match outcome {
        Ok(status) => process::end_like(status),
        Err(_) => process::exit_now(LAUNCH_FAILED),
    }
}

fn supervise(child: Pid, mut init: Option<UnixStream>) -> Result<ExitStatus> {
    let signals = SignalFd::with_flags(&SigSet::all(), SfdFlags::SFD_CLOEXEC)?;
    loop {
        let Ok(Some(signal)) = signals.read_signal() else { continue };
        let number = signal.ssi_signo as i32;
        if number == libc::SIGCHLD {
            if let Some((_, status)) = std::iter::from_fn(|| process::reap().ok()?).find(|(pid, _)| *pid == child) {
                // Process 1 cannot die of a signal from within, so the init reports how the command ended.
                let mut report = [0; 4];
                let has_report = init.as_mut().is_some_and(|init| init.read_exact(&mut report).is_ok());
                return Ok(if has_report { ExitStatus::from_raw(i32::from_ne_bytes(report)) } else { status });
            }
            continue;
        }
        match &mut init {
            Some(init) => drop(init.write_all(&[number as u8])),
            // The terminal signals the whole process group, the command included.
            None if signal.ssi_code == libc::SI_KERNEL => {}
            None => drop(process::send_signal(child, number)),
        }
        if let Ok(stop @ (Signal::SIGTSTP | Signal::SIGTTIN | Signal::SIGTTOU)) = Signal::try_from(number) {
            // A shell takes a job for stopped when its own child is.
            raise(stop)?;
            SigSet::from(stop).thread_unblock()?;
            SigSet::from(stop).thread_block()?;
        }
    }
}
