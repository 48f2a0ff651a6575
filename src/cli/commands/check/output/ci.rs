//! The report for CI systems: JUnit XML, and GitHub's workflow commands.

use super::{Outcome, Report};
use crate::cuda::rules::Verdict;
use crate::report::{Message, printable};

/// One test case for each target. An `unknown` that does not count as a failure is a skipped test.
pub fn junit(report: &Report) -> String {
    let (mut cases, mut failures, mut skipped) = (String::new(), 0, 0);
    for outcome in &report.outcomes {
        let (verdict, summary, details) =
            (outcome.judgement.verdict, xml(&summary(outcome)), xml_lines(&outcome.details()));
        let status = if report.counts_as_failure(outcome) {
            failures += 1;
            format!("      <failure type=\"{}\" message=\"{summary}\">{details}</failure>\n", verdict.name())
        } else if verdict == Verdict::Unknown {
            skipped += 1;
            format!("      <skipped message=\"{summary}\"/>\n")
        } else {
            String::new()
        };
        cases += &format!(
            "    <testcase classname=\"{}\" name=\"{}\">\n{status}      <system-out>{}\n{details}</system-out>\n    </testcase>\n",
            xml(&report.subject()),
            xml(&outcome.title()),
            verdict.name(),
        );
    }
    suite(&cases, [report.outcomes.len(), failures, 0, skipped])
}

pub fn junit_error(error: &Message) -> String {
    let (text, hints) = (xml(&error.text), xml_lines(&error.hints.join("\n")));
    let case = format!(
        "    <testcase classname=\"gpurun check\" name=\"the check is made\">\n      \
         <error message=\"{text}\">{hints}</error>\n    </testcase>\n"
    );
    suite(&case, [1, 0, 1, 0])
}

fn suite(cases: &str, [tests, failures, errors, skipped]: [usize; 4]) -> String {
    let counts = format!("tests=\"{tests}\" failures=\"{failures}\" errors=\"{errors}\"");
    format!(
        "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites {counts}>\n  \
         <testsuite name=\"gpurun check\" {counts} skipped=\"{skipped}\">\n{cases}  </testsuite>\n</testsuites>\n"
    )
}

/// One annotation for each target.
pub fn github(report: &Report) -> String {
    let annotation = |outcome: &Outcome| {
        let level = match outcome.judgement.verdict {
            _ if report.counts_as_failure(outcome) => "error",
            Verdict::Works | Verdict::NoCuda => "notice",
            _ => "warning",
        };
        let heading =
            printable(format!("{} on {}: {}", report.subject(), outcome.title(), outcome.judgement.verdict.name()));
        let title = workflow_text(&heading).replace(':', "%3A").replace(',', "%2C");
        format!("::{level} title={title}::{}\n", workflow_text(&format!("{heading}\n{}", outcome.details())))
    };
    report.outcomes.iter().map(annotation).collect()
}

pub fn github_error(error: &Message) -> String {
    format!("::error title=gpurun check could not be made::{}\n", workflow_text(&printable(&error.text)))
}

fn summary(outcome: &Outcome) -> String {
    let gravest = outcome.judgement.reasons.first().map_or("", |reason| &reason.message);
    format!("{}: {gravest}", outcome.judgement.verdict.name())
}

fn workflow_text(text: &str) -> String {
    text.replace('%', "%25").replace('\n', "%0A")
}

/// One line. XML has no way to hold control characters or non-characters, even as references.
fn xml(text: &str) -> String {
    let text = printable(text).replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}");
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

fn xml_lines(text: &str) -> String {
    text.lines().map(xml).collect::<Vec<_>>().join("\n")
}
