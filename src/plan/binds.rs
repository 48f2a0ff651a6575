//! The user's and the configuration's binds, and their place among the other mounts.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::Notices;
use super::layers::Data;
use super::mount::{Access, Mount, Source};
use crate::format::tree::{Kind, tidy};
use crate::host::{Files, Node};
use crate::image::{self, Storage, Volume};
use crate::report::{Level, message};
use crate::request::bind::Bind;

/// The data images to mount.
type Mounted = Vec<(Volume, Access)>;

/// The user's binds in the order typed, and the images that they take directories from.
pub fn of_user(
    binds: &[Bind],
    images: &[Data],
    files: &dyn Files,
    notices: &mut Notices,
) -> Result<(Vec<Mount>, Mounted)> {
    let (mut mounts, mut data, mut images) = (Vec::<Mount>::new(), Vec::new(), images.iter());
    for bind in binds {
        let (shown, target) = (bind.source.display(), tidy(bind.target()));
        let image = if bind.is_image() { images.next() } else { None };
        let mut skip = |warning| notices.push((Level::Warning, warning));
        if target == Path::new("/") {
            skip(
                message!("the bind of {shown} on / is skipped: it would hide the image")
                    .hint("give it a target such as /host"),
            );
            continue;
        }
        let source = match image {
            Some(image) => image_source(bind, image, &mut data),
            None => Ok(Source::Host { path: files.resolve(&bind.source)?, access: Access::of(bind.is_read_only) }),
        };
        let source = source.with_context(|| format!("cannot bind {shown}"))?;
        let is_device = bind.source.starts_with("/dev") && target.starts_with("/dev");
        match mounts.iter().find(|earlier| earlier.target == target) {
            Some(earlier) if earlier.source == source => {}
            Some(_) => {
                skip(message!("the bind of {shown} is skipped: an earlier bind has the target {}", target.display()))
            }
            None if is_device && bind.source != target && files.kind(&target).is_none() => {
                skip(message!("the bind of {shown} is skipped: a device must keep its name under /dev"));
            }
            None => mounts.push(Mount::new(source, target, "--bind")),
        }
    }
    Ok((mounts, data.into_iter().map(|(image, access)| (image.volume.clone(), access)).collect()))
}

fn image_source<'a>(bind: &Bind, image: &'a Data, data: &mut Vec<(&'a Data, Access)>) -> Result<Source> {
    let wanted = bind.image_directory.as_deref().unwrap_or(Path::new("/"));
    let found = image::resolve(&*image.tree, wanted)?;
    let kind = found.node.map(|node| image.tree.attributes(node)).transpose()?.map(|attributes| attributes.kind);
    ensure!(
        matches!(kind, Some(Kind::Directory | Kind::File)),
        message!("the image holds no {}", wanted.display()).hint("image-src takes a path within the image, such as /")
    );
    let is_writable = matches!(image.volume.storage, Storage::Ext(_)) && image.may_write;
    let access = Access::of(bind.is_read_only || !is_writable);
    // An ext3 file system cannot be mounted twice, so binds of one image share a mount. A directory has no identity.
    let is_same = |other: &Data| {
        other.identity == image.identity && (image.identity.is_some() || other.volume.path == image.volume.path)
    };
    let index = data.iter().position(|(other, _)| is_same(other)).unwrap_or_else(|| {
        data.push((image, access));
        data.len() - 1
    });
    if access == Access::ReadWrite {
        data[index].1 = access;
    }
    Ok(Source::Data { index, directory: found.path, access })
}

/// A site's list serves all its nodes, so a source that this one lacks does not stop the job.
pub fn of_configuration(node: &Node, notices: &mut Notices) -> Vec<Mount> {
    let is_built_in =
        |bind: &Bind| bind.target.is_none() && ["/etc/localtime", "/etc/hosts"].map(Path::new).contains(&&*bind.source);
    let mut mounts = Vec::new();
    for (bind, file) in node.binds.iter().filter(|(bind, _)| !is_built_in(bind)) {
        let target = tidy(&node.current.last().cloned().unwrap_or_default().join(bind.target()));
        match node.files.resolve(&bind.source) {
            Ok(path) => mounts
                .push(Mount::bind(path, target, Access::of(bind.is_read_only), file.display().to_string()).optional()),
            Err(cause) => notices.push((Level::Warning, message!("a bind in {} is skipped: {cause}", file.display()))),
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

/// Adds a configured bind after the mounts that would hide it, and before those that lie in it.
pub fn insert_visibly(mounts: &mut Vec<Mount>, bind: Mount) {
    mounts.retain(|mount| mount.target != bind.target);
    let after = mounts.iter().rposition(|mount| bind.target.starts_with(&mount.target)).map_or(0, |index| index + 1);
    let within = mounts[after..].iter().position(|mount| mount.target.starts_with(&bind.target));
    mounts.insert(within.map_or(mounts.len(), |offset| after + offset), bind);
}

/// The last mount at or above `path`, going by names alone.
pub fn covering<'a>(mounts: &'a [Mount], path: &Path) -> Option<&'a Mount> {
    mounts.iter().rfind(|mount| path.starts_with(&mount.target))
}
