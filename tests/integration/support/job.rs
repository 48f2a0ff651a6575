//! One command, run by the test account with a clean environment and a time limit.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{Seek, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;
use tempfile::NamedTempFile;

use super::account::{account, is_root};
use super::{Outcome, Scratch, repository};

/// Generous, because it only turns a hang into a failure.
const TIME_LIMIT: Duration = Duration::from_secs(180);

#[must_use = "a job does nothing until `run` or `spawn`"]
pub struct Job<'a> {
    scratch: &'a Scratch,
    words: Vec<OsString>,
    variables: BTreeMap<OsString, OsString>,
    folder: PathBuf,
    input: Vec<u8>,
    runner: Runner,
    time_limit: Duration,
}

enum Runner {
    Account { prelude: String },
    Caller,
}

impl<'a> Job<'a> {
    pub(super) fn new(scratch: &'a Scratch, program: &OsStr) -> Self {
        Job {
            scratch,
            words: vec![program.into()],
            variables: scratch.variables(),
            folder: scratch.dir(),
            input: Vec::new(),
            runner: Runner::Account { prelude: String::new() },
            time_limit: TIME_LIMIT,
        }
    }

    pub fn arg(self, word: impl AsRef<OsStr>) -> Self {
        self.args([word])
    }

    pub fn args(mut self, words: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        self.words.extend(words.into_iter().map(|word| word.as_ref().into()));
        self
    }

    pub fn env(mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        self.variables.insert(name.as_ref().into(), value.as_ref().into());
        self
    }

    pub fn env_remove(mut self, name: impl AsRef<OsStr>) -> Self {
        self.variables.remove(name.as_ref());
        self
    }

    pub fn cwd(mut self, folder: impl AsRef<Path>) -> Self {
        self.folder = self.scratch.path(folder);
        let folder = self.folder.clone();
        self.env("PWD", folder)
    }

    pub fn stdin(mut self, bytes: impl AsRef<[u8]>) -> Self {
        self.input = bytes.as_ref().into();
        self
    }

    pub fn time_limit(mut self, seconds: u64) -> Self {
        self.time_limit = Duration::from_secs(seconds);
        self
    }

    /// A bash script that root runs first, in the job's private mount namespace. It knows `$W`, `$IMG` and `$TOOLS`.
    /// Its mounts are private, but what it writes to the host's file systems is not.
    pub fn prelude(mut self, script: impl Into<String>) -> Self {
        assert!(is_root(), "a prelude needs require!(Root)");
        self.runner = Runner::Account { prelude: script.into() };
        self
    }

    /// Runs as whoever runs the tests: root, after `require!(Root)`.
    pub fn as_caller(mut self) -> Self {
        self.runner = Runner::Caller;
        self
    }

    #[track_caller]
    pub fn run(self) -> Outcome {
        self.spawn().wait()
    }

    /// Starts the job in a process group of its own.
    pub fn spawn(self) -> Running {
        // Files, not pipes: a background process that keeps one open must not hold up the test.
        let (stdout, stderr) = (self.scratch.capture_file(), self.scratch.capture_file());
        let mut input = tempfile::tempfile().unwrap();
        input.write_all(&self.input).unwrap();
        input.rewind().unwrap();
        let input = if self.input.is_empty() { File::open("/dev/null").unwrap() } else { input };
        let appending = |file: &NamedTempFile| File::options().append(true).open(file).unwrap();
        let child = (self.command().current_dir(&self.folder).process_group(0))
            .stdin(input)
            .stdout(appending(&stdout))
            .stderr(appending(&stderr))
            .spawn()
            .unwrap();
        let command = self.words.join(" ".as_ref()).to_string_lossy().into_owned();
        Running { child, command, stdout, stderr, deadline: Instant::now() + self.time_limit }
    }

    /// Every program in the chain execs the next, so the child's pid is the job's.
    fn command(&self) -> Command {
        let mut command = Command::new("/usr/bin/env");
        command.env_clear().envs(self.scratch.variables());
        // `nohup` and a shell's `&` leave these ignored, and a job would inherit that.
        command.arg("--default-signal=HUP,INT,QUIT");
        if let Runner::Account { prelude } = &self.runner
            && is_root()
        {
            command.arg(repository("tests/tools/as-user")).args(["--user", &account().name, "--prelude", prelude]);
            if self.scratch.covers_home() {
                command.arg("--home").arg(self.scratch.home());
            }
            command.arg("/usr/bin/env");
        }
        let assignments = self.variables.iter().map(|(name, value)| [name.as_os_str(), value].join("=".as_ref()));
        command.arg("-i").args(assignments).args(&self.words);
        command
    }
}

/// A job in the background. Dropping it kills its process group.
pub struct Running {
    child: Child,
    command: String,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
    deadline: Instant,
}

impl Running {
    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id() as i32)
    }

    pub fn signal(&self, signal: Signal) {
        kill(self.pid(), signal).unwrap();
    }

    /// Waits until the job has written `text` to either stream.
    #[track_caller]
    pub fn wait_for(&mut self, text: &str) {
        loop {
            let ended = self.poll();
            let outcome = self.outcome(ended.unwrap_or_default());
            if outcome.stdout.contains(text) || outcome.stderr.contains(text) {
                return;
            }
            outcome.check(ended.is_none(), format_args!("{text:?} before the end"));
        }
    }

    #[track_caller]
    pub fn wait(mut self) -> Outcome {
        loop {
            if let Some(status) = self.poll() {
                return self.outcome(status);
            }
        }
    }

    #[track_caller]
    fn poll(&mut self) -> Option<ExitStatus> {
        std::thread::sleep(Duration::from_millis(5));
        let ended = self.child.try_wait().unwrap();
        let in_time = ended.is_some() || Instant::now() < self.deadline;
        assert!(in_time, "the job ran past its time limit\n{}", self.outcome(ExitStatus::from_raw(libc::SIGKILL)));
        ended
    }

    fn outcome(&self, status: ExitStatus) -> Outcome {
        let stdout_bytes = std::fs::read(&self.stdout).unwrap();
        Outcome {
            command: self.command.clone(),
            status: status.code().unwrap_or_else(|| 128 + status.signal().unwrap()),
            signal: status.signal(),
            stdout: String::from_utf8_lossy(&stdout_bytes).into_owned(),
            stderr: String::from_utf8_lossy(&std::fs::read(&self.stderr).unwrap()).into_owned(),
            stdout_bytes,
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // Once the child is reaped its pid may be somebody else's.
        if let Ok(None) = self.child.try_wait() {
            let _ = killpg(self.pid(), Signal::SIGKILL);
            let _ = self.child.wait();
        }
    }
}

/// Polls until `holds`, and fails the test if that takes a minute.
#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}
