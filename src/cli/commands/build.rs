//! `gpurun build`.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::build;
use crate::format::squashfs::write::Compression;
use crate::image::{self, directory::Directory};
use crate::pull::{self, Conversion, Output, Source};
use crate::report::{self, message};
use crate::request::Persona;
use crate::request::fetch::FetchFlags;
use crate::request::settings::Settings;
use crate::request::variables::{self, is_on};

/// Build a SIF or a sandbox directory
///
/// SOURCE is a definition file, a directory, another image, or anything that `pull` takes.
#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// The image to write
    #[arg(value_name = "IMAGE")]
    output: PathBuf,
    /// What to build it from
    source: OsString,
    /// Write a directory instead of a SIF
    #[arg(short, long)]
    sandbox: bool,
    /// Pack a folder as it is, to bind with image-src=/ and not to run
    #[arg(long, conflicts_with = "sandbox")]
    data: bool,
    /// Let the owner read and write every file of the image
    #[arg(long)]
    fix_perms: bool,
    /// Choose the packing in mksquashfs's words: -comp, -Xcompression-level, -b, -processors
    #[arg(long, value_name = "WORDS", allow_hyphen_values = true)]
    mksquashfs_args: Option<String>,
    #[arg(short, long, alias = "passphrase", hide = true)]
    encrypt: bool,
    #[arg(long, hide = true)]
    pem_path: Option<PathBuf>,
    #[command(flatten)]
    image: ImageFlags,
    #[command(flatten)]
    fetch: FetchFlags,
    #[command(flatten)]
    definition: build::Arguments,
}

/// The flags that `pull` has too.
#[derive(Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub struct ImageFlags {
    /// Replace an existing image
    #[arg(short = 'F', long)]
    force: bool,
    /// How to compress the SIF [default: gzip]
    #[arg(long, value_name = "NAME")]
    compression: Option<Compression>,
    /// Take this variant of the architecture, such as v7
    #[arg(long, value_name = "VARIANT")]
    pub arch_variant: Option<String>,
    #[arg(long, hide = true)]
    docker_host: Option<String>,
    #[arg(long, hide = true)]
    library: Option<String>,
}

impl ImageFlags {
    pub fn output(&self, path: PathBuf, is_sandbox: bool) -> Result<Output> {
        Ok(Output {
            path,
            is_sandbox: is_on(is_sandbox, "SANDBOX")?,
            overwrite: is_on(self.force, "FORCE")?,
            conversion: Conversion::new(self.compression),
        })
    }
}

pub fn run(arguments: Arguments, settings: &Settings) -> Result<u8> {
    let has_key = ["ENCRYPTION_PASSPHRASE", "ENCRYPTION_PEM_PATH"].into_iter().any(|it| variables::value(it).is_some());
    ensure!(
        !(arguments.encrypt || arguments.pem_path.is_some() || has_key),
        message!("gpurun does not write encrypted images")
            .hint("use `apptainer build --encrypt`, or protect the file with `chmod 600`")
    );
    let mut output = arguments.image.output(arguments.output, arguments.sandbox)?;
    output.conversion.fixes_permissions = is_on(arguments.fix_perms, "FIXPERMS")?;
    if let Some(words) = &arguments.mksquashfs_args {
        output.conversion.apply_mksquashfs_options(words)?;
    }
    let fetch = arguments.fetch.resolve_with_variant(arguments.image.arch_variant.as_deref())?;
    let definition = arguments.definition.resolve()?;
    if arguments.data {
        ensure!(
            Path::new(&arguments.source).is_dir(),
            "--data takes a folder, and {} is none",
            arguments.source.display()
        );
        (output.conversion.is_data, output.is_sandbox) = (true, false);
    } else {
        require_root(&arguments.source)?;
    }
    if build::is_definition(arguments.source.as_ref()) {
        build::build(arguments.source.as_ref(), &definition, &output, &fetch, settings)?;
    } else {
        pull::build(&arguments.source, &output, &fetch, settings)?;
    }
    report::note(format_args!("wrote {}", output.path.display()));
    Ok(0)
}

/// `gpurun build app.sif .` is what a Docker user types, and would pack the project with its secrets.
pub fn require_root(source: &OsStr) -> Result<()> {
    const SIGNS: [&str; 6] =
        ["/.singularity.d", "/bin/sh", "/usr/bin/sh", "/etc/passwd", "/etc/os-release", "/usr/lib/os-release"];
    let folder = match Source::parse(source)? {
        Source::Plain(path) if Persona::current() == Persona::Gpurun && path.is_dir() => path,
        _ => return Ok(()),
    };
    let tree = Directory::open(&folder).with_context(|| format!("cannot read {}", folder.display()))?;
    ensure!(
        SIGNS.iter().any(|sign| image::resolve(&tree, sign.as_ref()).is_ok_and(|found| found.node.is_some())),
        message!("{} is no root file system", folder.display())
            .hint("name a definition file, or pack all that is in the folder with `gpurun build --data`")
            .hint("if it is a root, make the folder .singularity.d in it")
    );
    Ok(())
}
