//! The command line.

use clap::{CommandFactory, Parser};

use crate::commands::*;
use crate::request::settings::Settings;

#[derive(Parser)]
#[command(name = "gpurun", version)]
enum Verb {
    Build(build::Arguments),
    Cache(cache::Arguments),
    Check(check::Arguments),
    Doctor(doctor::Arguments),
    #[command(hide = true)]
    Generate(generate::Arguments),
    Inspect(inspect::Arguments),
    Overlay(overlay::Arguments),
    Pull(pull::Arguments),
    Registry(registry::Arguments),
    RunHelp(run_help::Arguments),
}

/// The whole grammar, for help, man pages and completions.
pub fn definition() -> clap::Command {
    Verb::command()
}

pub fn run() -> anyhow::Result<u8> {
    let settings = &Settings::default();
    match Verb::parse() {
        Verb::Build(arguments) => build::run(arguments, settings),
        Verb::Cache(arguments) => cache::run(arguments, settings),
        Verb::Check(arguments) => check::run(arguments, settings),
        Verb::Doctor(arguments) => doctor::run(arguments, settings),
        Verb::Generate(arguments) => generate::run(arguments, settings),
        Verb::Inspect(arguments) => inspect::run(arguments, settings),
        Verb::Overlay(arguments) => overlay::run(arguments, settings),
        Verb::Pull(arguments) => pull::run(arguments, settings),
        Verb::Registry(arguments) => registry::run(arguments, settings),
        Verb::RunHelp(arguments) => run_help::run(arguments, settings),
    }
}
