//! The report for a terminal: a table, the reasons, and how to ask Slurm for the nodes that work.

use std::collections::BTreeSet;

use super::{Outcome, Report, sbatch};
use crate::cuda::inspect::ConsumerKind;
use crate::cuda::rules::{Reason, Severity, Verdict};
use crate::report::printable;

/// The most lines of one target's reasons, so that they fit a screen with the table above them.
const REASON_LINES: usize = 16;
/// The most programs in the table of parts. Packages are never left out.
const PROGRAM_ROWS: usize = 8;

pub fn render(report: &Report) -> String {
    let mut lines = vec![printable(report.subject()), String::new()];
    lines.extend(table(&report.outcomes));
    let mut printed: Vec<(&Reason, String)> = Vec::new();
    for outcome in &report.outcomes {
        lines.extend([String::new(), printable(format!("{}: {}", outcome.title(), outcome.judgement.verdict.name()))]);
        lines.extend(parts(outcome));
        let (end, mut left_out, mut repeated) = (lines.len() + REASON_LINES, 0, BTreeSet::new());
        for reason in &outcome.judgement.reasons {
            let text = described(reason, printed.iter().any(|(it, _)| it.remedy == reason.remedy));
            match printed.iter().find(|(earlier, _)| *earlier == reason) {
                Some(_) if reason.severity == Severity::Note => {}
                Some((_, title)) => drop(repeated.insert(title.clone())),
                None if left_out > 0 || lines.len() + text.len() > end => left_out += 1,
                None => {
                    lines.extend(text);
                    printed.push((reason, outcome.title()));
                }
            }
        }
        lines.extend(repeated.iter().map(|title| printable(format!("  see also the reasons under {title}"))));
        lines.extend((left_out > 0).then(|| format!("  and {left_out} lesser reasons, which --format json lists")));
    }
    let selection = sbatch::selection(report);
    if !selection.is_empty() {
        lines.push(String::new());
        lines.extend(selection.iter().map(printable));
    }
    lines.join("\n") + "\n"
}

fn described(reason: &Reason, is_remedy_known: bool) -> Vec<String> {
    let label = match reason.severity {
        Severity::Failure => "problem",
        Severity::Unknown => "unsure",
        Severity::Limit => "limit",
        Severity::Note => "note",
    };
    // A problem keeps its remedy, since its reader may have skipped to it.
    let remedy = reason.remedy.clone().filter(|_| !is_remedy_known || reason.severity == Severity::Failure);
    let text = format!("  {label}: {}", Reason { remedy, ..reason.clone() }.to_string().replace('\n', "\n    "));
    text.lines().map(str::to_owned).collect()
}

/// A row for each package or program, where only some of them run.
fn parts(outcome: &Outcome) -> Vec<String> {
    let mut parts: Vec<_> = outcome.parts().collect();
    let class = |verdict: Verdict| verdict.max(Verdict::WorksWithLimits);
    if parts.iter().all(|(_, verdict)| class(*verdict) == class(parts[0].1)) {
        return Vec::new();
    }
    parts.sort_by_key(|(_, verdict)| std::cmp::Reverse(*verdict));
    let are_packages = parts.iter().all(|(consumer, _)| consumer.kind == ConsumerKind::Package);
    let shown = if are_packages { parts.len() } else { parts.len().min(PROGRAM_ROWS) };
    let rows = parts[..shown].iter().map(|(consumer, verdict)| (printable(&consumer.name), verdict.name()));
    let rows: Vec<_> =
        [(if are_packages { "PACKAGE" } else { "PROGRAM" }.to_owned(), "VERDICT")].into_iter().chain(rows).collect();
    let width = rows.iter().map(|(name, _)| name.chars().count()).max().unwrap_or(0);
    let more = (shown < parts.len()).then(|| format!("  and {} more", parts.len() - shown));
    rows.iter().map(|(name, verdict)| format!("  {name:width$}  {verdict}")).chain(more).collect()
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
