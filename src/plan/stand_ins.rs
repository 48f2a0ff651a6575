//! Keeps the driver's mount points out of a root that keeps changes and has no server to add them.
//!
//! A mount needs a file to lie on. Such a file would stay behind, empty, and end up in the image that is built from the
//! sandbox. It cannot be removed afterwards either, since that would undo the mounts of other jobs.

use std::path::{Path, PathBuf};

use super::Notices;
use super::gpu::Additions;
use super::mount::{Access, Mount, Source};
use crate::format::ld_cache;
use crate::format::tree::{Kind, Tree};
use crate::host::Files;
use crate::image;
use crate::report::{Level, message};

const PROGRAMS: &str = "/.singularity.d/host-programs";
const USUAL_PLACES: [&str; 4] = ["/usr/bin", "/bin", "/usr/sbin", "/sbin"];

/// Programs move to a folder in memory that is on `PATH`. Other files that the image has no place for are left out.
pub fn avoid(additions: &mut Additions, tree: &dyn Tree, files: &dyn Files, earlier: &[Mount], notices: &mut Notices) {
    let mut covered: Vec<PathBuf> = earlier.iter().map(|mount| mount.target.clone()).collect();
    let (mut kept, mut programs, mut left_out) = (Vec::new(), Vec::new(), Vec::new());
    for mount in std::mem::take(&mut additions.mounts) {
        let is_file = match &mount.source {
            Source::Host { path, access: Access::ReadOnly } => files.kind(path) == Some(Kind::File),
            source => matches!(source, Source::Content { .. }),
        };
        let needs_stand_in = is_file
            && mount.is_optional
            && !covered.iter().any(|above| mount.target.starts_with(above))
            && image::resolve(tree, &mount.target).is_ok_and(|found| found.node.is_none());
        let is_program = USUAL_PLACES.iter().any(|place| mount.target.parent() == Some(place.as_ref()));
        match mount.target.file_name().filter(|_| needs_stand_in) {
            Some(name) if is_program => programs.push(Mount { target: Path::new(PROGRAMS).join(name), ..mount }),
            // Without a cache the loader goes by LD_LIBRARY_PATH.
            Some(_) if mount.target == Path::new(ld_cache::PATH) => {}
            Some(_) => left_out.push(mount.target.display().to_string()),
            None => {
                covered.push(mount.target.clone());
                kept.push(mount);
            }
        }
    }
    if !programs.is_empty() {
        kept.push(Mount::new(Source::Memory { mode: 0o755 }, PROGRAMS, "host programs"));
        additions.variables.path.push(PROGRAMS.into());
    }
    if !left_out.is_empty() {
        let note =
            message!("the image is writable, so files of the host that it lacks are left out: {}", left_out.join(" "));
        notices.push((Level::Note, note.hint("create an empty file of that name in the image to get one")));
    }
    additions.mounts = [kept, programs].concat();
}
