//! The user's and the configuration's binds, and their place among the other mounts.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::unistd::{AccessFlags, access};

use super::mount::{Access, Mount, Source};
use super::tidy;
use crate::format::tree::Kind;
use crate::image::{self, Storage, Volume};
use crate::report::{self, Message, message};
use crate::request::bind::Bind;

/// Resolving the path on the host also wakes an automounter.
pub fn existing_source(path: &Path) -> Result<PathBuf> {
    std::fs::canonicalize(path).map_err(|error| match error.kind() {
        ErrorKind::NotFound => {
            message!("{} does not exist on this node", path.display()).hint("create it, or correct the path").into()
        }
        ErrorKind::PermissionDenied => {
            message!("you may not enter a folder above {}", path.display()).hint("ask its owner for access").into()
        }
        _ => message!("{}", path.display()).because(error).into(),
    })
}

/// The user's binds in the order typed. The images that they take directories from are added to `data`.
pub fn of_user(binds: &[Bind], data: &mut Vec<(Volume, Access)>) -> Result<Vec<Mount>> {
    let mut mounts: Vec<Mount> = Vec::new();
    for bind in binds {
        let context = || format!("cannot bind {}", bind.source.display());
        let path = existing_source(&bind.source).with_context(context)?;
        let target = tidy(&bind.absolute_target()?);
        if target == Path::new("/") {
            let source = bind.source.display();
            report::warning(
                message!("the bind of {source} on / is skipped: it would hide the image")
                    .hint("give it a target such as /host"),
            );
            continue;
        }
        let source = match bind.is_image() {
            true => image_source(bind, &path, data).with_context(context)?,
            false => Source::Host { path, access: access_of(bind) },
        };
        match mounts.iter().find(|earlier| earlier.target == target) {
            Some(earlier) if earlier.source == source => {}
            Some(_) => report::warning(format_args!(
                "the bind of {} is skipped: an earlier bind has the target {}",
                bind.source.display(),
                target.display()
            )),
            None if is_renamed_device(bind, &target) => report::warning(format_args!(
                "the bind of {} is skipped: a device must keep its name under /dev",
                bind.source.display()
            )),
            None => mounts.push(Mount::new(source, target, "--bind")),
        }
    }
    Ok(mounts)
}

fn access_of(bind: &Bind) -> Access {
    if bind.is_read_only { Access::ReadOnly } else { Access::ReadWrite }
}

fn is_renamed_device(bind: &Bind, target: &Path) -> bool {
    bind.source.starts_with("/dev") && target.starts_with("/dev") && bind.source != target && !target.exists()
}

fn image_source(bind: &Bind, path: &Path, data: &mut Vec<(Volume, Access)>) -> Result<Source> {
    let volume = Volume::open_data(path, bind.object)?;
    let wanted = bind.image_directory.as_deref().unwrap_or(Path::new("/"));
    let tree = volume.tree()?;
    let found = image::resolve(&*tree, wanted)?;
    let kind = found.node.map(|node| tree.attributes(node)).transpose()?.map(|attributes| attributes.kind);
    ensure!(
        matches!(kind, Some(Kind::Directory | Kind::File)),
        message!("the image holds no {}", wanted.display()).hint("image-src takes a path within the image, such as /")
    );
    let is_writable = matches!(volume.storage, Storage::Ext(_)) && access(path, AccessFlags::W_OK).is_ok();
    let access = if is_writable { access_of(bind) } else { Access::ReadOnly };
    // An ext3 file system cannot be mounted twice, so binds of one image share a mount.
    let index = data.iter().position(|(other, _)| other.identity() == volume.identity()).unwrap_or_else(|| {
        data.push((volume, access));
        data.len() - 1
    });
    if access == Access::ReadWrite {
        data[index].1 = access;
    }
    Ok(Source::Data { index, directory: found.path, access })
}

/// A site's list serves all its nodes, so a source that this one lacks does not stop the job.
pub fn of_configuration(binds: &[(Bind, PathBuf)]) -> Vec<Mount> {
    let is_built_in =
        |bind: &Bind| bind.target.is_none() && ["/etc/localtime", "/etc/hosts"].map(Path::new).contains(&&*bind.source);
    let mut mounts = Vec::new();
    for (bind, file) in binds.iter().filter(|(bind, _)| !is_built_in(bind)) {
        match existing_source(&bind.source).and_then(|path| Ok((path, tidy(&bind.absolute_target()?)))) {
            Ok((path, target)) => {
                mounts.push(Mount::bind(path, target, access_of(bind), file.display().to_string()).optional())
            }
            Err(error) => {
                let cause = Message::from(error);
                report::warning(format_args!("a bind in {} is skipped: {cause}", file.display()));
            }
        }
    }
    mounts
}

/// Adds the user's binds, shallowest first. Each replaces a default mount with the same target, unless that is a
/// directory in memory which later default mounts rely on.
pub fn insert(mounts: &mut Vec<Mount>, mut binds: Vec<Mount>) {
    binds.sort_by_key(|bind| bind.target.components().count());
    for bind in binds {
        mounts.retain(|mount| mount.target != bind.target || matches!(mount.source, Source::Memory { .. }));
        mounts.push(bind);
    }
}

/// The last mount at or above `path`, going by names alone.
pub fn covering<'a>(mounts: &'a [Mount], path: &Path) -> Option<&'a Mount> {
    mounts.iter().rfind(|mount| path.starts_with(&mount.target))
}
