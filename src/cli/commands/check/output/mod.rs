//! The verdicts as people and programs read them.

mod ci;
mod sbatch;
mod text;

use std::ffi::{OsStr, OsString};

use serde_json::{Value, json};

use super::targets::NodeType;
use crate::cuda::inspect::{Consumer, Facts};
use crate::cuda::rules::{Judgement, Reason, Verdict};
use crate::report::Message;

const JSON_SCHEMA: u32 = 1;

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
    Junit,
    Github,
}

pub struct Report<'a> {
    pub image: &'a OsStr,
    pub command: &'a [OsString],
    pub facts: &'a Facts,
    pub fail_on: Vec<Verdict>,
    pub outcomes: Vec<Outcome<'a>>,
}

pub struct Outcome<'a> {
    pub node: &'a NodeType,
    /// Those of the image for the node's processor.
    pub facts: &'a Facts,
    pub judgement: Judgement,
}

impl Outcome<'_> {
    fn driver(&self) -> Option<String> {
        self.node.target.driver.as_ref().map(ToString::to_string)
    }

    fn gpu(&self) -> Option<&str> {
        self.node.target.gpu.as_ref().map(|gpu| gpu.name.as_str())
    }

    fn capability(&self) -> Option<String> {
        Some(self.node.target.gpu.as_ref()?.capability?.to_string())
    }

    /// Each package or program that was judged, by itself.
    fn parts(&self) -> impl Iterator<Item = (&Consumer, Verdict)> {
        self.facts.consumers.iter().zip(self.judgement.verdicts.iter().copied())
    }

    /// `old-nodes (driver 460.32.03, V100)`.
    fn title(&self) -> String {
        let parts = [self.driver().map(|driver| format!("driver {driver}")), self.gpu().map(str::to_owned)];
        let target = parts.into_iter().flatten().collect::<Vec<_>>().join(", ");
        self.node.name.as_ref().map_or(target.clone(), |name| format!("{name} ({target})"))
    }

    /// Every reason, with its details indented below it.
    fn details(&self) -> String {
        let indented = |reason: &Reason| reason.to_string().replace('\n', "\n  ");
        self.judgement.reasons.iter().map(indented).collect::<Vec<_>>().join("\n")
    }
}

/// The report of a check that could not be made. People read the error itself.
pub fn of_failure(format: Format, error: &Message) -> String {
    match format {
        Format::Text => String::new(),
        Format::Json => {
            let error = json!({"message": error.text, "hints": error.hints});
            let report = json!({
                "schema": JSON_SCHEMA, "image": null, "program": null, "command": [], "error": error, "toolkits": [], "results": [],
            });
            format!("{report:#}\n")
        }
        Format::Junit => ci::junit_error(error),
        Format::Github => ci::github_error(error),
    }
}

impl Report<'_> {
    pub fn render(&self, format: Format) -> String {
        match format {
            Format::Text => text::render(self),
            Format::Json => format!("{:#}\n", self.json()),
            Format::Junit => ci::junit(self),
            Format::Github => ci::github(self),
        }
    }

    pub fn counts_as_failure(&self, outcome: &Outcome) -> bool {
        self.fail_on.contains(&outcome.judgement.verdict)
    }

    /// The image, and the command if there is one.
    fn subject(&self) -> String {
        let words =
            [self.image].into_iter().chain(self.command.iter().map(OsString::as_os_str)).map(OsStr::to_string_lossy);
        words.collect::<Vec<_>>().join(" ")
    }

    fn json(&self) -> Value {
        let reason = |reason: &Reason| {
            json!({
                "severity": reason.severity,
                "cause": reason.cause,
                "message": reason.message,
                "file": reason.file.as_ref().map(|file| file.to_string_lossy()),
                "error": reason.error,
                "remedy": reason.remedy,
            })
        };
        let part = |(consumer, verdict): (&Consumer, Verdict)| json!({"name": consumer.name, "file": consumer.file.to_string_lossy(), "verdict": verdict.name()});
        let result = |outcome: &Outcome| {
            let Outcome { node, facts, judgement } = outcome;
            json!({
                "name": node.name,
                "driver": outcome.driver(),
                "gpu": outcome.gpu(),
                "capability": outcome.capability(),
                "partition": node.partition,
                "constraint": node.constraint,
                "verdict": judgement.verdict.name(),
                "compat": judgement.compat.map(|index| facts.drivers[index].file.to_string_lossy()),
                "architecture": node.target.processor(),
                "parts": outcome.parts().map(part).collect::<Value>(),
                "reasons": judgement.reasons.iter().map(reason).collect::<Value>(),
            })
        };
        let toolkits = self.facts.toolkits.iter();
        json!({
            "schema": JSON_SCHEMA,
            "image": self.image.to_string_lossy(),
            "program": self.command.first().map(|word| word.to_string_lossy()),
            "command": self.command.iter().map(|word| word.to_string_lossy()).collect::<Value>(),
            "error": null,
            "toolkits": toolkits.map(|it| json!({"version": it.to_string(), "file": it.evidence.to_string_lossy()})).collect::<Value>(),
            "results": self.outcomes.iter().map(result).collect::<Value>(),
        })
    }
}
