//! `gpurun check`: says whether an image will run on given drivers and GPUs.

mod output;
mod targets;
mod targets_file;

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use self::output::{Format, Outcome, Report};
use crate::cuda::inspect::{Command, Consumer, Depth, Facts, Inspector, Remark};
use crate::cuda::rules::judge;
use crate::report::{self, message};
use crate::request::fetch::FetchFlags;
use crate::request::settings::Settings;

const A_TARGET_FAILS: u8 = 1;

/// Say whether an image will run on a driver and a GPU
///
/// Reads the toolkits and the kernel code in the image. It runs nothing, and needs no GPU, FUSE or user namespace. With
/// no target it checks against this node. The status is 0 unless a target fails (1) or the check could not be made (2).
#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// The driver's version, such as 550.54.15
    #[arg(long, value_name = "VERSION")]
    driver: Vec<String>,
    /// A GPU's name or compute capability, such as a100 or 8.6; may be repeated
    #[arg(long, value_name = "NAME|CC")]
    gpu: Vec<String>,
    /// A TOML file of a cluster's node types
    #[arg(long, value_name = "FILE")]
    targets: Option<PathBuf>,
    /// How to print the verdicts
    #[arg(long, value_enum, default_value = "text", ignore_case = true)]
    format: Format,
    /// Count works-with-limits and unknown as failures
    #[arg(long)]
    strict: bool,
    /// An image file, a directory or a reference such as docker://ubuntu
    image: OsString,
    /// Judge this program in the image and the libraries that it loads
    program: Option<OsString>,
    #[command(flatten)]
    fetch: FetchFlags,
}

pub fn run(arguments: Arguments, settings: &Settings) -> Result<u8> {
    let fetch = arguments.fetch.resolve()?;
    let nodes = targets::collect(&arguments.driver, &arguments.gpu, arguments.targets.as_deref(), settings)?;
    let image = crate::pull::open(&arguments.image, &fetch, settings)?;
    let capabilities: Vec<_> = nodes.iter().filter_map(|node| node.target.gpu.as_ref()?.capability).collect();
    let inspector = Inspector::new(&image, Depth::Full, &capabilities);
    let facts = match &arguments.program {
        Some(program) => facts_of_program(&inspector, program, &arguments.image)?,
        None => inspector.image(None),
    };
    let report = Report {
        image: &arguments.image,
        program: arguments.program.as_deref(),
        facts: &facts,
        is_strict: arguments.strict,
        outcomes: nodes.iter().map(|node| Outcome { node, judgement: judge(&facts, &node.target) }).collect(),
    };
    report::output(report.render(arguments.format))?;
    Ok(if report.outcomes.iter().any(|outcome| report.counts_as_failure(outcome)) { A_TARGET_FAILS } else { 0 })
}

fn facts_of_program(inspector: &Inspector, program: &OsStr, image: &OsStr) -> Result<Facts> {
    Ok(match inspector.command(program) {
        Command::Python { prefix } => inspector.image(Some(&prefix)),
        Command::Launcher(file) => {
            let mut facts = inspector.image(None);
            facts
                .remarks
                .push(Remark { file, text: "a script may start anything, so the whole image was judged".into() });
            facts
        }
        Command::Binary(file) => inspector.program(&file).unwrap_or_else(|| {
            let damage = vec![Remark { file: file.clone(), text: "it is neither an ELF file nor a script".into() }];
            Facts { consumers: vec![Consumer { file, damage, ..Consumer::default() }], ..Facts::default() }
        }),
        Command::Absent if Path::new(program).components().count() > 1 => {
            bail!(
                message!("{} has no file {}", image.display(), program.display())
                    .hint("PROGRAM is a path in the image")
            )
        }
        Command::Absent => {
            bail!(
                message!("{} has no {} on its PATH", image.display(), program.display())
                    .hint("give its path in the image")
            )
        }
    })
}
