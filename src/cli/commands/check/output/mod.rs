//! The verdicts as people and programs read them.

mod ci;
mod sbatch;
mod text;

use std::ffi::OsStr;

use serde_json::{Value, json};

use super::targets::NodeType;
use crate::cuda::inspect::Facts;
use crate::cuda::rules::{Judgement, Reason, Verdict};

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
    pub program: Option<&'a OsStr>,
    pub facts: &'a Facts,
    pub is_strict: bool,
    pub outcomes: Vec<Outcome<'a>>,
}

pub struct Outcome<'a> {
    pub node: &'a NodeType,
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
        outcome.judgement.verdict >= if self.is_strict { Verdict::WorksWithLimits } else { Verdict::Fails }
    }

    /// The image, and the program if one was named.
    fn subject(&self) -> String {
        let words = [self.image].into_iter().chain(self.program).map(OsStr::to_string_lossy);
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
        let result = |outcome: &Outcome| {
            let Outcome { node, judgement } = outcome;
            json!({
                "name": node.name,
                "driver": outcome.driver(),
                "gpu": outcome.gpu(),
                "capability": outcome.capability(),
                "partition": node.partition,
                "constraint": node.constraint,
                "verdict": judgement.verdict.name(),
                "compat": judgement.compat.map(|index| self.facts.drivers[index].file.to_string_lossy()),
                "reasons": judgement.reasons.iter().map(reason).collect::<Value>(),
            })
        };
        let toolkits = self.facts.toolkits.iter();
        json!({
            "schema": JSON_SCHEMA,
            "image": self.image.to_string_lossy(),
            "program": self.program.map(OsStr::to_string_lossy),
            "toolkits": toolkits.map(|it| json!({"version": it.to_string(), "file": it.evidence.to_string_lossy()})).collect::<Value>(),
            "results": self.outcomes.iter().map(result).collect::<Value>(),
        })
    }
}
