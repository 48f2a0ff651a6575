//! `gpurun pull`.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::build::ImageFlags;
use crate::pull::{self, Source};
use crate::report::{self, message};
use crate::request::settings::Settings;
use crate::request::{FetchRequest, variables};

/// Fetch an image into a SIF file
///
/// SOURCE is docker://NAME, oras://NAME, an http(s):// address, docker-archive:FILE, oci-archive:FILE or oci:DIR.
/// Without FILE the image is saved as NAME_TAG.sif. It stays in the cache too, so that SOURCE runs without a network.
#[derive(Debug, clap::Args)]
#[command(override_usage = "gpurun pull [OPTIONS] [FILE] SOURCE")]
pub struct Arguments {
    /// The file to write, if given, and the image to fetch
    #[arg(value_name = "[FILE] SOURCE", required = true, num_args = 1..=2)]
    words: Vec<OsString>,
    /// The file to write
    #[arg(long, value_name = "FILE")]
    name: Option<PathBuf>,
    /// Write into this folder
    #[arg(long, value_name = "DIR")]
    dir: Option<PathBuf>,
    /// Write a directory instead of a SIF
    #[arg(long)]
    sandbox: bool,
    #[arg(long, hide = true)]
    no_cleanup: bool,
    #[arg(short = 'U', long, alias = "allow-unauthenticated", hide = true)]
    allow_unsigned: bool,
    #[command(flatten)]
    image: ImageFlags,
    #[command(flatten)]
    fetch: FetchRequest,
}

pub fn run(arguments: Arguments, settings: &Settings) -> Result<u8> {
    let (file, reference) = match &arguments.words[..] {
        [reference] => (None, reference),
        [file, reference] => (Some(PathBuf::from(file)), reference),
        _ => return Err(message!("pull takes one source, and at most one file before it").usage()),
    };
    let source = Source::parse(reference)?;
    anyhow::ensure!(
        !matches!(&source, Source::Plain(path) if !path.exists()),
        message!("{source} is no address and no file")
            .hint(format!("for an image in a registry, write docker://{source}"))
    );
    let chosen = arguments.name.or(file).or_else(|| variables::value("PULL_NAME").map(PathBuf::from));
    let mut path = chosen.map_or_else(|| source.default_name().map(PathBuf::from), Ok)?;
    let folder =
        arguments.dir.or_else(|| ["PULLDIR", "PULLFOLDER"].into_iter().find_map(variables::value).map(Into::into));
    if let Some(folder) = folder {
        std::fs::create_dir_all(&folder).with_context(|| format!("cannot create {}", folder.display()))?;
        path = folder.join(path);
    }
    let output = arguments.image.output(path, arguments.sandbox)?;
    pull::build(reference, &output, &arguments.image.with_variant(arguments.fetch), settings)?;
    report::note(format_args!("wrote {}", output.path.display()));
    Ok(0)
}
