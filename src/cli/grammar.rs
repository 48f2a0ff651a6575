//! The verbs and their arguments, for both of gpurun's personas.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use clap::{Arg, ArgAction, Args, Command, ValueHint, value_parser};

use super::launch_flags::{self, Switches};
use crate::commands::{build, cache, check, doctor, generate, inspect, instance, overlay, pull, registry, run_help};
use crate::request::Persona;

/// The argument that holds the image and all that follows it.
pub const WORDS: &str = "words";

const USE_APPTAINER: &str = "use Apptainer for it; the two read the same images";

/// Singularity's subcommands that gpurun lacks, each with what to do instead.
pub const MISSING_VERBS: [(&str, &str); 15] = [
    ("capability", "gpurun grants no capabilities; --fakeroot makes you root inside"),
    ("checkpoint", USE_APPTAINER),
    ("completion", "make install puts the completions in place"),
    ("config", "edit /etc/gpurun/config.toml or ~/.config/gpurun/config.toml"),
    ("delete", USE_APPTAINER),
    ("key", USE_APPTAINER),
    ("keyserver", USE_APPTAINER),
    ("oci", "run, exec and shell take OCI images directly"),
    ("plugin", "hooks add devices, binds, libraries and variables"),
    ("push", "push the file with oras or Apptainer"),
    ("remote", "use gpurun registry login for a registry"),
    ("search", USE_APPTAINER),
    ("sif", "use siftool, or gpurun inspect"),
    ("sign", USE_APPTAINER),
    ("verify", USE_APPTAINER),
];

/// A verb's arguments are built only when it is the one typed, which keeps them off the launch path.
macro_rules! launch_verb {
    ($name:literal, $words:literal, $about:literal, $switches:expr) => {
        Command::new($name).about($about).defer(match $switches {
            Switches::Plain => |verb| launch_arguments(verb, $words, Switches::Plain),
            Switches::WithValues => |verb| launch_arguments(verb, $words, Switches::WithValues),
        })
    };
}

pub fn root(persona: Persona, switches: Switches) -> Command {
    let config = Arg::new("config")
        .long("config")
        .value_name("FILE")
        .value_parser(value_parser!(PathBuf))
        .help("Read this .toml file in place of the site's, or take bind paths from this apptainer.conf");
    let root = Command::new("gpurun")
        .about("Run a GPU container inside a scheduler's job step, without privilege")
        .version(env!("CARGO_PKG_VERSION"))
        .disable_version_flag(true)
        .arg(Arg::new("version").long("version").short('V').action(ArgAction::SetTrue).help("Print the version"))
        .arg_required_else_help(true)
        .args_override_self(true)
        .max_term_width(120)
        .subcommand_value_name("SUBCOMMAND")
        .subcommand_help_heading("Subcommands")
        .subcommands(verbs(switches));
    match persona {
        Persona::Singularity => root.args(verbosity(true)).arg(config.short('c')),
        Persona::Gpurun => launch_flags::add(root.args(verbosity(true)).arg(config), switches)
            .override_usage("gpurun [OPTIONS] IMAGE [COMMAND...]\n       gpurun SUBCOMMAND ...")
            .arg(words("IMAGE [COMMAND]").help("The image, then the command; with none, the image's runscript")),
    }
}

fn verbs(switches: Switches) -> impl Iterator<Item = Command> {
    let instance = Command::new("instance").about("Keep a container running in the background").subcommands([
        launch_verb!("start", "IMAGE NAME [ARGUMENT]", "Start an instance with the image's start script", switches),
        launch_verb!("run", "IMAGE NAME [ARGUMENT]", "Start an instance with the image's runscript", switches),
        verb::<instance::List>("list", "List your instances on this node"),
        verb::<instance::Stop>("stop", "Stop instances"),
    ]);
    let pid_file = Arg::new("pid-file").long("pid-file").value_name("FILE").value_parser(value_parser!(PathBuf));
    let with_pid_file = |verb: Command| verb.arg(pid_file.clone().help("Write the instance's process id to this file"));
    let missing = MISSING_VERBS.iter().map(|(name, _)| {
        Command::new(name)
            .hide(true)
            .disable_help_flag(true)
            .defer(|verb| verb.arg(words("WORD").allow_hyphen_values(true)))
    });
    [
        launch_verb!("exec", "IMAGE COMMAND", "Run a command in an image", switches),
        launch_verb!("run", "IMAGE [ARGUMENT]", "Run an image's runscript", switches),
        launch_verb!("shell", "IMAGE [ARGUMENT]", "Start a shell in an image", switches),
        launch_verb!("test", "IMAGE [ARGUMENT]", "Run an image's test script", switches),
        verb::<check::Arguments>("check", "Say whether an image's CUDA code runs on a driver and GPU"),
        verb::<doctor::Arguments>("doctor", "Report what this node offers, and how to fix what it lacks"),
        verb::<pull::Arguments>("pull", "Fetch an image into a SIF file"),
        verb::<build::Arguments>("build", "Build a SIF file or a directory from an image or a definition file"),
        verb::<inspect::Arguments>("inspect", "Show an image's labels and scripts"),
        verb::<run_help::Arguments>("run-help", "Show an image's help text"),
        instance.mut_subcommand("start", with_pid_file).mut_subcommand("run", with_pid_file).subcommand_required(true),
        verb::<overlay::Arguments>("overlay", "Create ext3 overlay images"),
        verb::<cache::Arguments>("cache", "List or clean the cache"),
        verb::<registry::Arguments>("registry", "Log in to a registry, or out"),
        Command::new("version").about("Print the version"),
        verb::<generate::Arguments>("generate", "Write the man pages or completions").hide(true),
    ]
    .into_iter()
    .chain(missing)
}

/// The verb that a word which names no file may be a slip for.
pub fn similar_verb(word: &OsStr) -> Option<String> {
    let word = word.to_str().filter(|word| !word.contains(['/', '.', ':']) && !Path::new(word).exists())?;
    let mut names = verbs(Switches::Plain).filter(|verb| !verb.is_hide_set()).map(|verb| verb.get_name().to_owned());
    names.find(|name| strsim::damerau_levenshtein(name, word) == 1)
}

fn verb<Arguments: Args>(name: &'static str, about: &'static str) -> Command {
    Command::new(name).about(about).defer(Arguments::augment_args)
}

fn launch_arguments(verb: Command, names: &'static str, switches: Switches) -> Command {
    let verb = verb.args(verbosity(false).map(|flag| flag.hide(true)));
    launch_flags::add(verb, switches).arg(words(names).required(true).help("Flags end at the image"))
}

fn words(names: &'static str) -> Arg {
    Arg::new(WORDS)
        .value_name(names)
        .num_args(1..)
        .trailing_var_arg(true)
        .value_parser(value_parser!(OsString))
        .value_hint(ValueHint::AnyPath)
        .help_heading(None)
}

/// After a verb, `-s` means something else.
fn verbosity(is_before_verb: bool) -> [Arg; 5] {
    let switch = |name: &'static str| Arg::new(name).long(name).action(ArgAction::SetTrue);
    [
        switch("quiet").short('q').help("Print only warnings and errors"),
        switch("silent").short(is_before_verb.then_some('s')).help("Print only errors"),
        switch("verbose").short('v').help("Print each step"),
        switch("debug").short('d').hide(true),
        switch("nocolor").hide(true),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_grammar_is_consistent() {
        for persona in [Persona::Gpurun, Persona::Singularity] {
            for switches in [Switches::Plain, Switches::WithValues] {
                root(persona, switches).debug_assert();
            }
        }
    }
}
