//! The report for a terminal: a table, the reasons, and how to ask Slurm for the nodes that work.

use super::{Outcome, Report, sbatch};
use crate::cuda::rules::Severity;
use crate::report::printable;

pub fn render(report: &Report) -> String {
    let mut lines = vec![printable(report.subject()), String::new()];
    lines.extend(table(&report.outcomes));
    for outcome in &report.outcomes {
        lines.extend([String::new(), printable(format!("{}: {}", outcome.title(), outcome.judgement.verdict.name()))]);
        for reason in &outcome.judgement.reasons {
            let label = match reason.severity {
                Severity::Failure => "problem",
                Severity::Unknown => "unsure",
                Severity::Limit => "limit",
                Severity::Note => "note",
            };
            lines.push(format!("  {label}: {}", reason.to_string().replace('\n', "\n    ")));
        }
    }
    let selection = sbatch::selection(report);
    if !selection.is_empty() {
        lines.push(String::new());
        lines.extend(selection.iter().map(printable));
    }
    lines.join("\n") + "\n"
}

/// A column that no target fills is left out.
fn table(outcomes: &[Outcome]) -> Vec<String> {
    type Cell = fn(&Outcome) -> Option<String>;
    let columns: [(&str, Cell); 5] = [
        ("TARGET", |outcome| outcome.node.name.clone()),
        ("DRIVER", |outcome| outcome.driver()),
        ("GPU", |outcome| outcome.gpu().map(str::to_owned)),
        ("CC", |outcome| outcome.capability()),
        ("VERDICT", |outcome| Some(outcome.judgement.verdict.name().to_owned())),
    ];
    let mut lines = vec![String::new(); outcomes.len() + 1];
    for (heading, cell) in columns.into_iter().filter(|(_, cell)| outcomes.iter().any(|it| cell(it).is_some())) {
        let body = outcomes.iter().map(|outcome| cell(outcome).map_or("-".into(), printable));
        let cells: Vec<String> = [heading.to_owned()].into_iter().chain(body).collect();
        let width = cells.iter().map(|cell| cell.chars().count()).max().unwrap_or(0);
        for (line, cell) in lines.iter_mut().zip(cells) {
            *line += &cell;
            *line += &" ".repeat(width + 2 - cell.chars().count());
        }
    }
    lines.iter().map(|line| line.trim_end().to_owned()).collect()
}
