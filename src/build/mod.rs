//! Builds images from definition files, with no privilege and no subordinate ids.
//!
//! Each stage is a sandbox in a temporary folder. `store` fills it and packs the last one; `%post` and `%test` run in
//! it through gpurun itself.

mod apps;
mod bootstrap;
mod build_arguments;
mod files;
mod metadata;
pub mod overlay;
pub mod parse;
mod sandbox;
mod scripts;
mod workspace;

use std::ffi::OsString;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::format;
use crate::pull::{self, Output};
use crate::request::FetchRequest;
use crate::request::settings::Settings;
use parse::{Definition, Stage};
use sandbox::Sandbox;
use workspace::{Workspace, as_owner};

use crate::report::{self, message};

const MAX_SIZE: u64 = 16 << 20;

#[derive(Debug, Default, clap::Args)]
#[group(id = "definition")]
#[command(about = None, long_about = None, next_help_heading = "Definition files")]
pub struct Arguments {
    /// Give {{ NAME }} this value
    #[arg(long, value_name = "NAME=VALUE")]
    build_arg: Vec<String>,
    /// Read such values from a file, one on each line
    #[arg(long, value_name = "FILE")]
    build_arg_file: Option<PathBuf>,
    /// Only warn about a value that the definition does not use
    #[arg(long)]
    warn_unused_build_args: bool,
    /// Do not run %test
    #[arg(short = 'T', long)]
    notest: bool,
    /// Bind a host path while %post and %test run
    #[arg(short = 'B', long, value_name = "SOURCE[:TARGET[:ro]]")]
    bind: Vec<OsString>,
    /// The same in Docker's syntax
    #[arg(long, value_name = "SPEC")]
    mount: Vec<OsString>,
    /// Let %post and %test use NVIDIA GPUs
    #[arg(long, alias = "nvccli")]
    nv: bool,
    /// Let %post and %test use AMD GPUs
    #[arg(long)]
    rocm: bool,
    /// Let %test write to the image, and discard what it writes
    #[arg(long)]
    writable_tmpfs: bool,
    /// Apply the definition to an existing sandbox, without its bootstrap
    #[arg(short, long)]
    update: bool,
    /// Apply only these sections
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', value_parser = ["all", "none", "pre", "setup", "files", "post", "environment", "runscript", "startscript", "test", "labels", "help"])]
    section: Vec<String>,
    /// Keep the unfinished tree if the build fails
    #[arg(long)]
    no_cleanup: bool,
    /// Accepted for Singularity's sake: a build always looks like root from inside
    #[arg(short, long, overrides_with = "fakeroot", aliases = ["userns", "ignore-subuid", "ignore-fakeroot-command", "ignore-userns"])]
    fakeroot: bool,
}

/// Whether `build` was given a text file, which no image or archive is.
pub fn is_definition(source: &Path) -> bool {
    if !source.is_file() {
        return source.metadata().is_ok_and(|file| std::os::unix::fs::FileTypeExt::is_fifo(&file.file_type()));
    }
    let mut start = Vec::new();
    let is_read = std::fs::File::open(source).and_then(|file| file.take(4096).read_to_end(&mut start)).is_ok();
    let is_foreign = start.starts_with(b"version https://git-lfs") || start.trim_ascii_start().starts_with(b"<");
    // UTF-16 is let through, to be told that it is not UTF-8.
    let is_text = !start.contains(&0) || matches!(start[..], [0xff, 0xfe, ..] | [0xfe, 0xff, ..]);
    is_read && !start.is_empty() && is_text && !is_foreign
}

pub fn build(
    file: &Path,
    arguments: &Arguments,
    output: &Output,
    fetch: &FetchRequest,
    settings: &Settings,
) -> Result<()> {
    let mut definition = read(file, arguments)?;
    if !arguments.section.is_empty() && !arguments.section.iter().any(|name| name == "all") {
        for stage in &mut definition.stages {
            stage.sections.retain(|section| arguments.section.iter().any(|name| name == section.name));
        }
    }
    let is_updating = arguments.update && output.path.exists();
    if is_updating {
        ensure!(
            output.path.is_dir(),
            message!("--update needs a sandbox, and {} is a file", output.path.display())
                .hint("rebuild it with --force")
        );
    } else {
        output.check()?;
    }
    let workspace = Workspace::create(fetch, arguments.no_cleanup)?;
    let builder = Builder { file, definition: &definition, arguments, overwrites_labels: output.overwrite };
    let mut sandboxes = Vec::new();
    for (index, stage) in definition.stages.iter().enumerate() {
        let is_in_place = is_updating && index + 1 == definition.stages.len();
        let root = if is_in_place {
            std::path::absolute(&output.path)?
        } else {
            workspace.path.join(format!("stage-{index}"))
        };
        let sandbox = Sandbox { root };
        scripts::on_host(stage, "pre", &sandbox, &workspace)
            .map_err(|error| builder.at(stage.line_of("pre"), error))?;
        if !is_in_place {
            bootstrap::fill(stage, &sandbox, &workspace, output, fetch, settings)
                .map_err(|error| builder.at(stage.line, error))?;
        }
        builder.apply(stage, &sandbox, &sandboxes, &workspace)?;
        sandboxes.push(sandbox);
    }
    if !is_updating {
        let last = sandboxes.last().context("the definition has no stage")?;
        pull::build(last.root.as_os_str(), output, fetch, settings)?;
    }
    workspace.finish();
    Ok(())
}

fn read_text(file: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    let outcome = std::fs::File::open(file).and_then(|opened| opened.take(MAX_SIZE + 1).read_to_end(&mut bytes));
    outcome.with_context(|| format!("cannot read {}", file.display()))?;
    ensure!(bytes.len() as u64 <= MAX_SIZE, "{} is longer than {} MiB", file.display(), MAX_SIZE >> 20);
    String::from_utf8(format::text::normalise(&bytes)).map_err(|error| {
        let line = 1 + memchr::memchr_iter(b'\n', &error.as_bytes()[..error.utf8_error().valid_up_to()]).count();
        message!("{}: line {line}: not UTF-8 text", file.display()).hint("save the file again as UTF-8").into()
    })
}

fn read(file: &Path, arguments: &Arguments) -> Result<Definition> {
    let given = build_arguments::given(arguments)?;
    let definition = parse::parse(&read_text(file)?, &given).with_context(|| file.display().to_string())?;
    for name in given.keys().filter(|name| !definition.used_arguments.contains(*name)) {
        let cause = format!("{} does not use the build argument {name}", file.display());
        ensure!(
            arguments.warn_unused_build_args,
            message!("{cause}").hint("check its spelling, or add --warn-unused-build-args")
        );
        report::warning(cause);
    }
    Ok(definition)
}

struct Builder<'a> {
    file: &'a Path,
    definition: &'a Definition,
    arguments: &'a Arguments,
    overwrites_labels: bool,
}

impl Builder<'_> {
    fn at(&self, line: usize, error: anyhow::Error) -> anyhow::Error {
        error.context(format!("{}: line {line}", self.file.display()))
    }

    /// Everything after the bootstrap, in Singularity's order.
    fn apply(&self, stage: &Stage, sandbox: &Sandbox, earlier: &[Sandbox], workspace: &Workspace) -> Result<()> {
        let copy = |is_from_stage: bool| {
            for copy in
                stage.copies.iter().filter(|copy| stage.has(copy.section) && copy.stage.is_some() == is_from_stage)
            {
                let origin = copy.stage.and_then(|index| earlier.get(index));
                files::copy(copy, origin, sandbox, &workspace.path).map_err(|error| self.at(copy.line, error))?;
            }
            Ok(())
        };
        as_owner(|| apps::create(stage, sandbox).and_then(|()| copy(true)))?;
        scripts::on_host(stage, "setup", sandbox, workspace).map_err(|error| self.at(stage.line_of("setup"), error))?;
        as_owner(|| copy(false))?;
        scripts::post(stage, sandbox, self.arguments).map_err(|error| self.at(stage.line_of("post"), error))?;
        as_owner(|| metadata::write(stage, &self.definition.text, sandbox, self.overwrites_labels))?;
        scripts::test(stage, sandbox, self.arguments).map_err(|error| self.at(stage.line_of("test"), error))
    }
}
