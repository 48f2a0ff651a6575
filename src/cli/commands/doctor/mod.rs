//! `gpurun doctor`: what this node offers, and how to fix what it lacks.

mod configuration;
mod gpus;
mod node;

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Serialize;
use serde_json::Value;

use self::gpus::Gpus;
use crate::report::{self, Message, printable};
use crate::request::settings::Settings;

const SCHEMA: u32 = 1;
const NO_CONTAINER_CAN_START: u8 = 1;

/// Show what this node offers, and how to fix what it lacks
///
/// Tries user namespaces, FUSE and overlays, and shows the driver, the GPUs, the job's allocation, the hooks, the
/// configuration and the cache. The status is 1 if no container can start here, and otherwise 0.
#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// Print JSON, for scripts
    #[arg(long)]
    json: bool,
    /// Print this node as an entry called NAME for `check --targets`
    #[arg(long, value_name = "NAME", conflicts_with = "json")]
    target: Option<String>,
}

pub fn run(arguments: Arguments, settings: &Settings) -> Result<u8> {
    let gpus = Gpus::examine(settings);
    if let Some(name) = arguments.target {
        report::output(gpus.as_target(name)?)?;
        return Ok(0);
    }
    let mut report = Report { schema: SCHEMA, ..Report::default() };
    let can_start = node::kernel(&mut report)?;
    gpus.report(&mut report);
    node::hooks(&mut report, settings)?;
    let is_configured_well = configuration::examine(&mut report, settings);
    node::storage(&mut report, settings);
    report::output(if arguments.json { serde_json::to_string_pretty(&report)? + "\n" } else { report.to_text() })?;
    Ok(if can_start && is_configured_well { 0 } else { NO_CONTAINER_CAN_START })
}

#[derive(Default, Serialize)]
struct Report {
    schema: u32,
    #[serde(flatten)]
    facts: BTreeMap<&'static str, Value>,
    problems: Vec<Problem>,
    #[serde(skip)]
    rows: Vec<Row>,
}

#[derive(Serialize)]
struct Problem {
    topic: String,
    cause: String,
    fix: String,
}

struct Row {
    topic: String,
    text: String,
    fix: Option<String>,
}

impl Report {
    fn fact(&mut self, key: &'static str, value: Value) {
        self.facts.insert(key, value);
    }

    fn row(&mut self, topic: impl Into<String>, text: impl Into<String>) {
        self.rows.push(Row { topic: topic.into(), text: text.into(), fix: None });
    }

    fn problem(&mut self, topic: impl Into<String>, cause: impl Into<String>, fix: impl Into<String>) {
        let Problem { topic, cause, fix } = Problem { topic: topic.into(), cause: cause.into(), fix: fix.into() };
        self.rows.push(Row { topic: topic.clone(), text: cause.clone(), fix: Some(fix.clone()) });
        self.problems.push(Problem { topic, cause, fix });
    }

    /// The message's own hint beats `usual_fix`.
    fn problem_from(&mut self, topic: &str, message: impl Into<Message>, usual_fix: &str) {
        let Message { text, hints, .. } = message.into();
        self.problem(topic, text, hints.first().map_or(usual_fix, String::as_str));
    }

    fn to_text(&self) -> String {
        let width = self.rows.iter().map(|row| row.topic.len()).max().unwrap_or(0);
        let line = |topic: &str, label: &str, text: &str| format!("{topic:width$}  {label}{}\n", printable(text));
        let rows = self.rows.iter().map(|row| match &row.fix {
            Some(fix) => line(&row.topic, "PROBLEM: ", &row.text) + &line("", "fix: ", fix),
            None => line(&row.topic, "", &row.text),
        });
        let total = match self.problems.len() {
            0 => "\nNo problems found.\n".into(),
            1 => "\n1 problem found.\n".into(),
            count => format!("\n{count} problems found.\n"),
        };
        rows.chain([total]).collect()
    }
}
