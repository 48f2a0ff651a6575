//! What a stage starts from.

use std::ffi::OsString;

use anyhow::{Context, Result, bail};

use super::parse::Stage;
use super::sandbox::Sandbox;
use super::workspace::Workspace;
use crate::pull::{self, Output};
use crate::report::{self, Hint, message};
use crate::request::FetchRequest;
use crate::request::settings::Settings;

/// The header as a reference that `pull` takes, or `None` for an empty start.
pub fn reference(stage: &Stage) -> Result<Option<OsString>> {
    let value = |keyword: &str| stage.header.get(keyword).map(String::as_str).filter(|value| !value.is_empty());
    let agent = value("bootstrap")
        .context("the header has no Bootstrap line")
        .hint("start with `Bootstrap: docker` and `From: IMAGE`")?;
    let from = || value("from").with_context(|| format!("Bootstrap: {agent} needs a From line"));
    Ok(Some(match agent.to_lowercase().as_str() {
        "scratch" => return Ok(None),
        "localimage" => std::path::absolute(from()?)?.into(),
        scheme @ ("docker" | "oras" | "library" | "shub") => {
            let name = from()?.trim_start_matches(&format!("{scheme}:")).trim_start_matches("//");
            let pieces: Vec<&str> = [value("registry"), value("namespace"), Some(name)].into_iter().flatten().collect();
            let address = OsString::from(format!("{scheme}://{}", pieces.join("/")));
            pull::Source::parse(&address).map(|_| address)?
        }
        scheme @ ("docker-archive" | "oci-archive" | "oci" | "docker-daemon") => format!("{scheme}:{}", from()?).into(),
        "debootstrap" | "yum" | "dnf" | "zypper" | "arch" | "busybox" | "buildkit" => bail!(
            message!("Bootstrap: {agent} is not supported")
                .hint("start from the distribution's image, as in `Bootstrap: docker` and `From: debian:12`")
        ),
        _ => bail!(
            message!("there is no bootstrap {agent:.80}")
                .hint("use docker, localimage, scratch, oras, docker-archive, oci-archive or oci")
        ),
    }))
}

pub fn fill(
    stage: &Stage,
    sandbox: &Sandbox,
    workspace: &Workspace,
    last: &Output,
    fetch: &FetchRequest,
    settings: &Settings,
) -> Result<()> {
    let source = match reference(stage)? {
        Some(source) => {
            report::note(format_args!("starting from {}", source.display()));
            source
        }
        None => {
            let empty = workspace.path.join("empty");
            std::fs::create_dir_all(&empty)?;
            std::fs::set_permissions(&empty, std::os::unix::fs::PermissionsExt::from_mode(0o755))?;
            empty.into()
        }
    };
    let mut output = Output::sandbox(&sandbox.root);
    output.conversion.fixes_permissions = last.conversion.fixes_permissions;
    pull::build(&source, &output, fetch, settings)
}
