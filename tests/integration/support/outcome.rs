//! What a job did, and assertions that show all of it when they fail.

use std::fmt;

pub struct Outcome {
    pub(super) command: String,
    /// As a shell reports it: 128 plus the number of a fatal signal.
    pub status: i32,
    pub signal: Option<i32>,
    pub stdout: String,
    pub stderr: String,
    pub stdout_bytes: Vec<u8>,
}

impl Outcome {
    #[track_caller]
    pub fn check(&self, holds: bool, expectation: impl fmt::Display) -> &Self {
        assert!(holds, "expected {expectation}\n{self}");
        self
    }

    #[track_caller]
    pub fn exits(&self, status: i32) -> &Self {
        self.check(self.status == status, format_args!("status {status}"))
    }

    #[track_caller]
    pub fn succeeds(&self) -> &Self {
        self.exits(0)
    }

    /// Succeeds, with exactly this on standard output.
    #[track_caller]
    pub fn prints(&self, text: impl AsRef<str>) -> &Self {
        self.succeeds().stdout_is(text)
    }

    #[track_caller]
    pub fn stdout_is(&self, text: impl AsRef<str>) -> &Self {
        self.check(self.stdout == text.as_ref(), format_args!("stdout to be\n{}", text.as_ref()))
    }

    #[track_caller]
    pub fn stdout_has(&self, text: impl AsRef<str>) -> &Self {
        self.check(self.stdout.contains(text.as_ref()), format_args!("{:?} in stdout", text.as_ref()))
    }

    #[track_caller]
    pub fn stdout_lacks(&self, text: impl AsRef<str>) -> &Self {
        self.check(!self.stdout.contains(text.as_ref()), format_args!("no {:?} in stdout", text.as_ref()))
    }

    #[track_caller]
    pub fn stderr_is(&self, text: impl AsRef<str>) -> &Self {
        self.check(self.stderr == text.as_ref(), format_args!("stderr to be\n{}", text.as_ref()))
    }

    #[track_caller]
    pub fn stderr_has(&self, text: impl AsRef<str>) -> &Self {
        self.check(self.stderr.contains(text.as_ref()), format_args!("{:?} in stderr", text.as_ref()))
    }

    #[track_caller]
    pub fn stderr_lacks(&self, text: impl AsRef<str>) -> &Self {
        self.check(!self.stderr.contains(text.as_ref()), format_args!("no {:?} in stderr", text.as_ref()))
    }

    /// Standard output, parsed.
    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("stdout is not JSON: {error}\n{self}"))
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let shortened = |text: &str| text.chars().take(8000).collect::<String>();
        let (stdout, stderr) = (shortened(&self.stdout), shortened(&self.stderr));
        write!(formatter, "--- {}\n--- status {}\n--- stdout\n{stdout}--- stderr\n{stderr}", self.command, self.status)
    }
}
