//! The page for people who come from Singularity says what the program does.

use gpurun::{Support, flags};

use crate::support::*;

fn page() -> String {
    std::fs::read_to_string(repository("docs/singularity.md")).unwrap()
}

#[test]
fn the_table_of_flags_is_the_programs() {
    let mut expected: Vec<String> = flags::all()
        .map(|flag| {
            let short = flag.short.map(|short| format!("`-{short}`, ")).unwrap_or_default();
            let variables: Vec<String> = flag.variables.iter().map(|name| format!(" `{name}`")).collect();
            let support = match flag.support {
                Support::Works(_) => "works",
                Support::Ignored => "ignored",
                Support::Limit => "ignored with a warning",
                Support::Refused(..) => "refused",
            };
            format!("| {short}`--{}` |{} | {support} |", flag.name, variables.join(","))
        })
        .collect();
    let mut rows: Vec<String> =
        page().lines().filter(|line| line.starts_with("| `-")).map(|row| row.replace(", `--pwd`", "")).collect();
    expected.sort();
    rows.sort();
    assert_eq!(rows, expected);
}

#[test]
fn each_of_apptainers_subcommands_is_listed_as_there_or_missing_and_is_so() {
    require!(Apptainer);
    let (page, scratch) = (page(), Scratch::new());
    let listed = |verdict: &str, verb: &str| {
        page.lines()
            .any(|row| row.starts_with(&format!("| {verdict} | Subcommands |")) && row.contains(&format!("`{verb}`")))
    };
    let help = scratch.command(apptainer()).arg("--help").run().stdout;
    let section = help.lines().skip_while(|line| !line.starts_with("Available Commands")).skip(1);
    let verbs: Vec<&str> =
        section.map_while(|line| line.split_whitespace().next()).filter(|&verb| verb != "help").collect();
    assert!(verbs.contains(&"exec"), "{help}");
    for verb in verbs {
        let outcome = scratch.singularity([verb, "--help"]).run();
        match (listed("Same", verb), listed("Missing", verb)) {
            (true, false) => outcome.succeeds().stdout_has("Usage:"),
            (false, true) => outcome.exits(1).stderr_has("gpurun does not have"),
            _ => panic!("{verb} must be listed once"),
        };
    }
}
