//! The home of a container that does not get the host's. Kernel and model caches need one that is writable.

use std::path::Path;

use super::binds;
use super::layers::Writes;
use super::mount::{Mount, Source};
use crate::format::tree::{Kind, Tree};
use crate::host::Files;
use crate::image;

pub enum Substitute {
    /// A writable root, or a bind above the home, has it.
    Present,
    /// It is made in the layer that keeps the job's changes.
    Created,
    Throwaway(Mount),
}

pub fn substitute(home: &Path, files: &dyn Files, tree: &dyn Tree, writes: &Writes, earlier: &[Mount]) -> Substitute {
    let is_in_image = || image::resolve(tree, home).is_ok_and(|found| found.node.is_some());
    let is_present = match (binds::covering(earlier, home), writes) {
        (Some(Mount { source: Source::Host { path, .. }, target, .. }), _) => {
            home.strip_prefix(target).is_ok_and(|rest| files.kind(&path.join(rest)) == Some(Kind::Directory))
        }
        (Some(_), _) | (None, Writes::Nowhere) => false,
        (None, Writes::Memory) => is_in_image(),
        (None, Writes::Root | Writes::Overlay(_)) if is_in_image() => true,
        (None, Writes::Root | Writes::Overlay(_)) => return Substitute::Created,
    };
    match is_present {
        true => Substitute::Present,
        false => Substitute::Throwaway(Mount::new(Source::Throwaway, home, "throwaway home").optional()),
    }
}
