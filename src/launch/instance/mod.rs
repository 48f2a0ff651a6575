//! Instances: containers that stay, and that later launches join.

pub mod closer;
pub mod records;

use std::convert::Infallible;
use std::fs::File;
use std::io::{PipeWriter, Read, Write};
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, setns};
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{Pid, dup2_stderr, dup2_stdin, dup2_stdout, setsid};

use self::records::Record;
use super::init::Init;
use super::{Held, capabilities, environment, supervisor};
use crate::host::process::Identity;
use crate::launch::overlay::Writers;
use crate::plan::environment::Environment;
use crate::plan::{Plan, StartDirectory};
use crate::report::{self, LAUNCH_FAILED};
use crate::request::capabilities::Mask;
use crate::request::settings::Settings;
use crate::sys::process;

const READY: &str = "ready";
const CLOSER: &str = "closer ";

/// What a launch needs to go on in the background.
pub struct Background {
    /// For standard input, output and error.
    streams: [File; 3],
    /// Takes a line with the init's pid, one with the closer's, and one that says that the container is ready.
    report: PipeWriter,
    /// Tells the closer that the init lives.
    lifeline: Option<PipeWriter>,
}

/// Returns the instance's init and its closer once the container stands. Until then, its messages reach the caller.
pub fn start(
    plan: &Plan,
    held: Held,
    settings: &Settings,
    [output, errors]: [File; 2],
) -> Result<(Identity, Option<Identity>)> {
    let (mut reports, report) = std::io::pipe()?;
    let background = Background { streams: [File::open("/dev/null")?, output, errors], report, lifeline: None };
    let launcher = process::spawn(|| {
        let _ = setsid();
        let Err(error) = super::run(plan, held, settings, Some(background));
        report::failure(&error)
    })?;
    process::wait(launcher)?;
    let mut lines = String::new();
    reports.read_to_string(&mut lines)?;
    let init = lines.lines().find_map(|line| line.parse().ok()).filter(|_| lines.lines().any(|line| line == READY));
    // The launch has printed its own error.
    let init = init.map(Pid::from_raw).and_then(Identity::of).ok_or_else(|| report::exit(LAUNCH_FAILED))?;
    let closer = lines.lines().find_map(|line| line.strip_prefix(CLOSER)?.parse().ok());
    Ok((init, closer.map(Pid::from_raw).and_then(Identity::of)))
}

impl Background {
    /// Call it outside the instance's pid namespace.
    pub(super) fn start_closer(&mut self, writers: Writers) -> Result<()> {
        if !writers.is_empty() {
            let (closer, lifeline) = closer::start(writers, self.streams[2].try_clone()?)?;
            self.report.write_all(format!("{CLOSER}{closer}\n").as_bytes())?;
            self.lifeline = Some(lifeline);
        }
        Ok(())
    }

    pub(super) fn into_lifeline(self) -> Option<PipeWriter> {
        self.lifeline
    }

    /// Returns only in the child, the instance's process 1.
    pub(super) fn fork(mut self) -> Result<Init> {
        SigSet::all().thread_set_mask()?;
        let Some(init) = process::fork().context("cannot start the instance")? else {
            return Ok(Init::Instance(self));
        };
        let _ = self.report.write_all(format!("{init}\n").as_bytes());
        process::exit_now(0)
    }

    pub(super) fn become_command(mut self) -> Result<()> {
        let [input, output, errors] = &self.streams;
        dup2_stdin(input).and_then(|()| dup2_stdout(output)).and_then(|()| dup2_stderr(errors))?;
        // A shell starts a background command with these ignored, and `instance stop` relies on them.
        process::set_ignored(Signal::SIGINT, false);
        process::set_ignored(Signal::SIGQUIT, false);
        SigSet::empty().thread_set_mask()?;
        Ok(self.report.write_all(format!("{READY}\n").as_bytes())?)
    }
}

/// Runs a command in an instance's namespaces.
pub fn join(record: &Record, environment: &Environment, start: &StartDirectory, kept: Mask) -> Result<Infallible> {
    let context = || format!("cannot join the instance {}", record.name);
    let kinds = [
        ("user", CloneFlags::CLONE_NEWUSER),
        ("ipc", CloneFlags::CLONE_NEWIPC),
        ("uts", CloneFlags::CLONE_NEWUTS),
        ("net", CloneFlags::CLONE_NEWNET),
        ("pid", CloneFlags::CLONE_NEWPID),
        ("mnt", CloneFlags::CLONE_NEWNS),
    ];
    let mut foreign = Vec::new();
    for (kind, flag) in kinds {
        let theirs = File::open(format!("/proc/{}/ns/{kind}", record.init.pid)).with_context(context)?;
        if theirs.metadata()?.ino() != std::fs::metadata(format!("/proc/self/ns/{kind}"))?.ino() {
            foreign.push((theirs, flag));
        }
    }
    anyhow::ensure!(record.init.is_running(), "the instance {} has just ended", record.name);
    for (theirs, flag) in foreign {
        setns(theirs, flag).with_context(context)?;
    }
    let init = supervisor::fork(true, Writers::default())?;
    capabilities::drop_privileges(kept)?;
    if record.is_fakeroot {
        super::fakeroot::imitate(kept);
    }
    super::enter_start_directory(start)?;
    init.map_or(Ok(()), Init::fork_command)?;
    let mut command = environment::evaluate(environment)?;
    if record.is_fakeroot {
        command.set_defaults(super::fakeroot::variables());
    }
    Err(command.find()?.exec())
}
