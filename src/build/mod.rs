//! Builds images from definition files, with no privilege and no subordinate ids.
//!
//! Each stage is a sandbox in a temporary folder. `pull` fills it and packs the last one; `%post` and `%test` run in
//! it through gpurun itself.

mod apps;
mod bootstrap;
mod build_arguments;
mod files;
mod keeper;
mod metadata;
pub mod overlay;
pub mod parse;
mod private;
mod request;
mod sandbox;
mod scripts;
mod sources;
mod workspace;

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::format::text;
use crate::image::content::Content;
use crate::pull::{self, Output};
use crate::request::FetchRequest;
use crate::request::settings::Settings;
use parse::{Definition, Stage};
use private::Temporary;
pub use request::{Arguments, Request};
use sandbox::Sandbox;
use workspace::{Workspace, as_owner};

use crate::report::{self, message};

const MAX_SIZE: u64 = text::MAX_MEBIBYTES << 20;

/// Whether `build` was given a text file, which no image or archive is.
pub fn is_definition(source: &Path) -> bool {
    if !source.is_file() {
        return source.metadata().is_ok_and(|file| std::os::unix::fs::FileTypeExt::is_fifo(&file.file_type()));
    }
    let mut start = Vec::new();
    let is_read = std::fs::File::open(source).and_then(|file| file.take(4096).read_to_end(&mut start)).is_ok();
    let is_foreign = start.starts_with(b"version https://git-lfs") || start.trim_ascii_start().starts_with(b"<");
    // A definition in another encoding is let through, to be told that it is not UTF-8.
    let is_text = !start.contains(&0) || source.extension() == Some("def".as_ref()) && Content::open(source).is_err();
    is_read && !start.is_empty() && is_text && !is_foreign
}

pub fn build(file: &Path, request: &Request, output: &Output, fetch: &FetchRequest, settings: &Settings) -> Result<()> {
    let (arguments, mut definition) = (&request.arguments, read(file, request)?);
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
        // An image holds a copy of its definition, and so will the next.
        let (recipe, replaced) = (file.canonicalize().unwrap_or_default(), output.path.canonicalize());
        ensure!(
            !replaced.is_ok_and(|it| recipe.starts_with(&it) && recipe != it.join(".singularity.d/Singularity")),
            message!("replacing {} would destroy the recipe {}", output.path.display(), file.display())
                .hint("choose another name")
        );
    }
    // Any script that runs before the first %post may still create a bind's source.
    if definition.stages.first().is_some_and(|first| first.has("post") && !first.has("pre") && !first.has("setup")) {
        for source in request.binds.iter().map(|bind| &bind.source) {
            source.metadata().with_context(|| format!("cannot bind {}", source.display()))?;
        }
    }
    let workspace = Workspace::create(&workspace::parent(fetch, settings)?, arguments.no_cleanup)?;
    let builder = Builder { file, definition: &definition, request, overwrites_labels: output.overwrite };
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

fn read(file: &Path, request: &Request) -> Result<Definition> {
    let (given, arguments) = (&request.values, &request.arguments);
    let definition = parse::parse(&text::read(file)?, given).with_context(|| file.display().to_string())?;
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
    request: &'a Request,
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
        let temporary = Temporary::note(sandbox);
        let outcome = self.finish(stage, sandbox, workspace);
        // A later stage may still copy from there.
        if earlier.len() + 1 < self.definition.stages.len() || outcome.is_err() && self.request.arguments.no_cleanup {
            return outcome;
        }
        outcome.and(as_owner(|| temporary.clear(sandbox)))
    }

    fn finish(&self, stage: &Stage, sandbox: &Sandbox, workspace: &Workspace) -> Result<()> {
        let request = self.request;
        scripts::post(stage, sandbox, request, workspace).map_err(|error| self.at(stage.line_of("post"), error))?;
        as_owner(|| metadata::write(stage, &self.definition.text, sandbox, self.overwrites_labels, request.date))?;
        scripts::test(stage, sandbox, request, workspace).map_err(|error| self.at(stage.line_of("test"), error))
    }
}
