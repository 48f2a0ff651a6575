//! Everything that forks: subshells, pipelines, substitutions and programs.

use std::fs::File;
use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

use nix::fcntl::OFlag;
use nix::poll::PollFlags;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::{Pid, pipe2};

use super::descriptors::await_ready;
use super::program::{NotRunnable, execute, find_program};
use super::syntax::{Access, Action, Chain, Command, Kind, List, Redirect};
use super::{Bytes, Flow, Outcome, Powers, Shell, Stop, shown};
use crate::report;
use crate::report::Message;
use crate::sys::process;

/// How many processes a script may have at once. Each fork passes on a share, so a fork bomb runs dry.
const PROCESSES: usize = 4096;
/// What is divided out to a child that runs beside its parent.
const BACKGROUND_SHARE: usize = 16;
const BACKGROUND_JOBS: usize = 256;
/// The status of a subshell that went past its powers.
const REFUSED: u8 = 125;

pub struct Children {
    pub shell_pid: u32,
    pub last_background: Option<Pid>,
    pub background: Vec<Pid>,
    pub pipeline_statuses: Vec<u8>,
    /// What `trap ... EXIT` asked of this subshell.
    pub exit_trap: Option<Bytes>,
    /// How many forks lie between this process and the first.
    pub generation: u32,
    allowance: usize,
}

impl Default for Children {
    fn default() -> Children {
        Children {
            shell_pid: std::process::id(),
            last_background: None,
            background: Vec::new(),
            pipeline_statuses: Vec::new(),
            exit_trap: None,
            generation: 0,
            allowance: PROCESSES,
        }
    }
}

impl Drop for Children {
    /// The job would inherit the ones that have ended.
    fn drop(&mut self) {
        self.reap_ended();
    }
}

impl Children {
    fn reap_ended(&mut self) {
        self.background.retain(|&child| !has_ended(child) || process::wait(child).is_err());
    }
}

fn has_ended(child: Pid) -> bool {
    waitid(Id::Pid(child), WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT)
        != Ok(WaitStatus::StillAlive)
}

/// The one command of a list that has no other.
fn only_command(list: &List) -> Option<&Command> {
    let [Chain { pipelines, is_background: false }] = &list[..] else { return None };
    let [pipeline] = &pipelines[..] else { return None };
    let [command] = &pipeline.commands[..] else { return None };
    (!pipeline.is_negated).then_some(command)
}

impl Shell {
    fn system_failure(&self, error: impl Into<io::Error>) -> Flow {
        self.give_up(format_args!("cannot start a process: {}", Message::from(error.into())))
    }

    /// The ends for reading and for writing.
    fn pipe(&self) -> Outcome<(File, File)> {
        let (reader, writer) = pipe2(OFlag::O_CLOEXEC).map_err(|errno| self.system_failure(errno))?;
        Ok((reader.into(), writer.into()))
    }

    /// Runs `work` in a subshell that gets one of `shares` parts of this one's processes.
    fn fork(&mut self, shares: usize, work: impl FnOnce(&mut Shell) -> Outcome) -> Outcome<Pid> {
        let Some(allowance) = (self.children.allowance / shares).checked_sub(1) else {
            return Err(self.give_up("too many processes are running at once"));
        };
        if self.powers == Powers::All {
            // Scripts ask `ps` which shell they are in. The job's exec changes the name again.
            let _ = nix::sys::prctl::set_name(c"bash");
        }
        let child = process::spawn(|| {
            process::set_ignored(Signal::SIGPIPE, false);
            self.descriptors.forget_replaced();
            self.children.background.clear();
            self.children.generation += 1;
            (self.children.allowance, self.children.exit_trap, self.loops) = (allowance, None, 0);
            let outcome = work(self);
            self.status = self.final_status(outcome);
            match self.children.exit_trap.take().map(|trap| self.evaluate(&trap)) {
                Some(outcome @ Err(_)) => self.final_status(outcome),
                _ => self.status,
            }
        });
        child.map_err(|error| self.system_failure(error))
    }

    fn final_status(&mut self, outcome: Outcome) -> u8 {
        match outcome {
            Ok(status) | Err(Flow::Return(status) | Flow::Stop(Stop::Exit(status))) => status,
            Err(Flow::Stop(Stop::Exec(command))) => {
                let outcome = self.run_program(&command, true);
                self.final_status(outcome)
            }
            // The first process reports that time is up.
            Err(Flow::Stop(Stop::Failed(text))) if self.check_time().is_ok() => {
                let _ = self.write(2, report::render(report::Level::Warning, text).as_bytes());
                if self.powers == Powers::VariablesOnly { REFUSED } else { 1 }
            }
            Err(_) => 1,
        }
    }

    /// Waits for a child, and kills it once time is up. Subshells give up before their parents, so that none is
    /// killed before it has killed its own child.
    pub(super) fn reap(&self, child: Pid) -> u8 {
        let deadline = self.budget.deadline + Duration::from_millis(400) / (self.children.generation + 1);
        if let Ok(pidfd) = process::open_pidfd(child) {
            let _ = await_ready(pidfd, PollFlags::POLLIN, deadline);
        }
        // Linux before 5.3 has no descriptor to wait on.
        let mut pause = Duration::from_micros(100);
        while !has_ended(child) && Instant::now() < deadline {
            std::thread::sleep(pause);
            pause = (pause * 5 / 4).min(Duration::from_millis(20));
        }
        let _ = kill(child, Signal::SIGKILL);
        process::wait(child).unwrap_or(127)
    }

    fn wait_for(&self, child: Pid) -> Outcome {
        let status = self.reap(child);
        self.check_time().map(|()| status)
    }

    /// Runs all that a subshell has to do.
    fn run_last(&mut self, list: &List) -> Outcome {
        match only_command(list) {
            Some(command) => self.run_command(command, true),
            None => self.run_list(list),
        }
    }

    pub(super) fn run_subshell(&mut self, body: &List) -> Outcome {
        let child = self.fork(1, |shell| shell.run_last(body))?;
        self.wait_for(child)
    }

    /// In an env file, these signs are nearly always part of a value, which would be lost with the subshell.
    fn require_no_assignment_is_lost(&mut self, sign: char, first: Option<&Command>) -> Outcome<()> {
        if self.powers == Powers::VariablesOnly && self.children.generation == 0 {
            self.line = first.map_or(self.line, |command| command.line);
            return Err(self.give_up(format_args!("what stands before `{sign}` would be lost; quote it")));
        }
        Ok(())
    }

    pub(super) fn run_piped(&mut self, commands: &[Command]) -> Outcome<Vec<u8>> {
        self.require_no_assignment_is_lost('|', commands.first())?;
        let (mut children, mut input) = (Vec::new(), None::<File>);
        let started = commands.iter().enumerate().try_for_each(|(index, command)| {
            let (mut reader, writer) = (index + 1 < commands.len()).then(|| self.pipe()).transpose()?.unzip();
            let ends = [(0, input.take()), (1, writer)];
            children.push(self.fork(commands.len(), |shell| {
                reader.take();
                for (number, end) in ends {
                    end.into_iter().for_each(|end| shell.descriptors.set(number, Some(Rc::new(end)), true));
                }
                shell.run_command(command, true)
            })?);
            input = reader;
            Ok(())
        });
        let statuses = children.into_iter().map(|child| self.reap(child)).collect();
        started.and(self.check_time()).map(|()| statuses)
    }

    fn fork_beside(&mut self, work: impl FnOnce(&mut Shell) -> Outcome) -> Outcome<Pid> {
        if self.children.background.len() >= BACKGROUND_JOBS {
            self.children.reap_ended();
        }
        let is_full = self.children.background.len() >= BACKGROUND_JOBS.min(self.children.allowance / 4);
        let child = self.fork(if is_full { usize::MAX } else { BACKGROUND_SHARE }, work)?;
        self.children.background.push(child);
        self.children.last_background = Some(child);
        Ok(child)
    }

    pub(super) fn start_in_background(&mut self, chain: &Chain) -> Outcome {
        self.require_no_assignment_is_lost('&', chain.pipelines.first().and_then(|it| it.commands.first()))?;
        self.fork_beside(|shell| {
            shell.descriptors.set(0, File::open("/dev/null").ok().map(Rc::new), true);
            match &chain.pipelines[..] {
                [pipeline] if let [command] = &pipeline.commands[..] => shell.run_command(command, true),
                _ => shell.run_chain(chain),
            }
        })?;
        Ok(0)
    }

    /// Starts the commands of `<(...)` or `>(...)`, and returns the path that leads to them.
    pub(super) fn substitute_process(&mut self, body: &List, is_read: bool) -> Outcome<Bytes> {
        let (reader, writer) = self.pipe()?;
        let (mut ours, theirs) = if is_read { (Some(reader), writer) } else { (Some(writer), reader) };
        self.fork_beside(|shell| {
            ours.take();
            shell.descriptors.set(is_read.into(), Some(Rc::new(theirs)), true);
            shell.run_last(body)
        })?;
        let number = self.descriptors.unused(63);
        self.descriptors.set(number, ours.map(Rc::new), false);
        Ok(format!("/dev/fd/{number}").into())
    }

    /// `$(...)`.
    pub(super) fn command_output(&mut self, body: &List) -> Outcome<Bytes> {
        self.capture(|shell| match only_command(body) {
            Some(Command { kind: Kind::Simple { assignments, words }, redirects, .. })
                if let ([], [], [Redirect { action: Action::Open(Access::Read, path), .. }]) =
                    (&assignments[..], &words[..], &redirects[..]) =>
            {
                let path = shell.expand_text(path)?;
                shell
                    .read_file(&path)
                    .and_then(|text| shell.write(1, &text))
                    .map_or_else(|error| shell.fail_on(&path, &error), |()| Ok(0))
            }
            _ => shell.run_last(body),
        })
    }

    pub(super) fn capture(&mut self, work: impl FnOnce(&mut Shell) -> Outcome) -> Outcome<Bytes> {
        let (reader, writer) = self.pipe()?;
        let mut reader = Some(reader);
        let child = self.fork(1, |shell| {
            reader.take();
            shell.descriptors.set(1, Some(Rc::new(writer)), true);
            shell.set_option("errexit", shell.is_on("errexit") && shell.is_on("inherit_errexit"));
            work(shell)
        })?;
        let output = reader.map_or(Ok(Bytes::new()), |reader| self.read_all(&reader));
        self.status = self.wait_for(child)?;
        self.substitution_status = self.status;
        if self.powers == Powers::VariablesOnly && self.status == REFUSED {
            self.refused_line.get_or_insert(self.line);
        }
        let mut output = output
            .map_err(|error| self.give_up(format_args!("cannot take a command's output: {}", Message::from(error))))?;
        output.retain(|&byte| byte != 0);
        while output.pop_if(|byte| *byte == b'\n').is_some() {}
        Ok(output)
    }

    pub(super) fn search_path(&self) -> Bytes {
        self.text("PATH").unwrap_or_else(|| b"/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin".into())
    }

    pub(super) fn run_program(&mut self, command: &[Bytes], is_last: bool) -> Outcome {
        let name = shown(&command[0]);
        if self.powers == Powers::VariablesOnly {
            return Err(self.give_up(format_args!("`{name}` would be run as a program, which is not done here")));
        }
        let path = match find_program(&command[0], &self.search_path()) {
            Ok(path) => path,
            Err(NotRunnable::Missing) => return self.fail(format_args!("{name}: command not found")).map(|_| 127),
            Err(_) => return self.fail(format_args!("{name}: not an executable file")).map(|_| 126),
        };
        let replace = |shell: &mut Shell| {
            let error =
                shell.descriptors.install().err().unwrap_or_else(|| execute(&path, command, &shell.exported()).into());
            report::warning(shell.placed(format_args!("{name}: {}", Message::from(&error))));
            process::exit_now(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 })
        };
        if is_last {
            return replace(self);
        }
        let child = self.fork(1, replace)?;
        self.wait_for(child)
    }
}
