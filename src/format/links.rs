//! Follows a path inside a root as the container will: absolute links restart at that root, and `..` stops there.

use std::ffi::OsStr;
use std::io;
use std::path::{Component, Path, PathBuf};

use nix::errno::Errno;

/// The kernel's own limit.
const MAX_LINKS: usize = 40;

/// What a name stands for.
pub enum Step<Place> {
    Link(PathBuf),
    To(Place),
}

/// Returns the places from below the root down to where `path` leads. A loop of links gives `ELOOP`.
///
/// `look` gets the place so far (`None` at the root), a name in it, and whether that name ends the path.
pub fn follow<Place>(
    path: &Path,
    look: impl FnMut(Option<&Place>, &OsStr, bool) -> io::Result<Step<Place>>,
) -> io::Result<Vec<Place>> {
    let mut walk = Walk { look, trail: Vec::new(), links: 0 };
    walk.along(path, true).map(|()| walk.trail)
}

struct Walk<Place, Look> {
    look: Look,
    trail: Vec<Place>,
    links: usize,
}

impl<Place, Look: FnMut(Option<&Place>, &OsStr, bool) -> io::Result<Step<Place>>> Walk<Place, Look> {
    fn along(&mut self, path: &Path, ends_path: bool) -> io::Result<()> {
        let mut components = path.components().peekable();
        while let Some(component) = components.next() {
            let is_last = ends_path && components.peek().is_none();
            match component {
                Component::RootDir => self.trail.clear(),
                Component::ParentDir => drop(self.trail.pop()),
                Component::Normal(name) => match (self.look)(self.trail.last(), name, is_last)? {
                    Step::To(place) => self.trail.push(place),
                    Step::Link(_) if self.links == MAX_LINKS => return Err(Errno::ELOOP.into()),
                    Step::Link(target) => {
                        self.links += 1;
                        self.along(&target, is_last)?;
                    }
                },
                Component::CurDir | Component::Prefix(_) => {}
            }
        }
        Ok(())
    }
}
