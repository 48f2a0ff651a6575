//! Verdicts, and the reasons that add up to one.

use std::path::{Path, PathBuf};

use serde::Serialize;

use crate::report::{Message, printable};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    NoCuda,
    Works,
    WorksWithLimits,
    Unknown,
    Fails,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Severity {
    Note,
    Limit,
    Unknown,
    Failure,
}

/// The rule behind a reason. Its name is part of the JSON output.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cause {
    Fits,
    NoCuda,
    DriverTooOld,
    MinorVersionCompatibility,
    ForwardCompatibility,
    CompatUnusable,
    DriverInImage,
    GpuUnsupportedByDriver,
    GpuUnsupportedByToolkit,
    NoKernelCode,
    PartialKernelCode,
    Jit,
    PtxTooNew,
    CompressionTooNew,
    CompilerLacksGpu,
    CompilerNewerThanDriver,
    MissingLibrary,
    WrongArchitecture,
    OtherMaker,
    Unreadable,
    UnknownToolkit,
    UnknownGpu,
    Ambiguous,
    Remark,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reason {
    pub severity: Severity,
    pub cause: Cause,
    pub message: String,
    /// The evidence, in the image.
    pub file: Option<PathBuf>,
    /// What the user would have seen.
    pub error: Option<String>,
    pub remedy: Option<String>,
}

impl Verdict {
    pub fn of(reasons: &[Reason]) -> Verdict {
        match reasons.iter().map(|reason| reason.severity).max() {
            None | Some(Severity::Note) => Verdict::Works,
            Some(Severity::Limit) => Verdict::WorksWithLimits,
            Some(Severity::Unknown) => Verdict::Unknown,
            Some(Severity::Failure) => Verdict::Fails,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Verdict::NoCuda => "no-cuda",
            Verdict::Works => "works",
            Verdict::WorksWithLimits => "works-with-limits",
            Verdict::Unknown => "unknown",
            Verdict::Fails => "fails",
        }
    }

    pub fn runs(self) -> bool {
        matches!(self, Verdict::Works | Verdict::WorksWithLimits)
    }
}

impl Cause {
    /// Whether a newer user-mode driver may remove it.
    pub fn is_lifted_by_newer_driver(self) -> bool {
        use Cause::*;
        matches!(
            self,
            DriverTooOld | MinorVersionCompatibility | PtxTooNew | CompressionTooNew | CompilerNewerThanDriver
        )
    }
}

impl Reason {
    pub fn new(severity: Severity, cause: Cause, message: impl Into<String>) -> Reason {
        Reason { severity, cause, message: message.into(), file: None, error: None, remedy: None }
    }

    pub fn file(self, file: &Path) -> Reason {
        Reason { file: Some(file.to_owned()), ..self }
    }

    pub fn error(self, error: impl Into<String>) -> Reason {
        Reason { error: Some(error.into()), ..self }
    }

    pub fn remedy(self, remedy: impl Into<String>) -> Reason {
        Reason { remedy: Some(remedy.into()), ..self }
    }

    /// The message, then each detail with its label.
    pub fn lines(&self) -> Vec<String> {
        let file = self.file.as_ref().map(|file| format!("file: {}", file.display()));
        let error = self.error.as_ref().map(|error| format!("error: {error}"));
        let remedy = self.remedy.as_ref().map(|remedy| format!("hint: {remedy}"));
        [Some(self.message.clone()), file, error, remedy].into_iter().flatten().collect()
    }
}

/// Several lines, in which no name from the image starts a line of its own.
impl std::fmt::Display for Reason {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(&self.lines().iter().map(printable).collect::<Vec<_>>().join("\n"))
    }
}

impl From<&Reason> for Message {
    fn from(reason: &Reason) -> Message {
        let text = Reason { remedy: None, ..reason.clone() }.to_string();
        Message { text, hints: reason.remedy.iter().cloned().collect(), ..Message::default() }
    }
}
