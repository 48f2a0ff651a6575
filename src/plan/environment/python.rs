//! Keeps the packages in the host's `~/.local` from taking the place of an image's.
//!
//! Python looks there before it looks in the image. Each image gets a folder of its own in that role, in which
//! `pip install --user` works as usual. Nothing is created before pip does so, so a full home stops no launch.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::{Variables, directories};
use crate::format::tree::tidy;
use crate::plan::binds;
use crate::plan::mount::{Mount, Source};
use crate::request::overrides::Overrides;

pub const USER_BASE: &str = "PYTHONUSERBASE";
const SEARCH_PATH: &[u8] = b"PYTHONPATH";

/// The image's own folder, if the container shows a `.local` of the host's that the user did not put there by name.
pub fn user_base(image: &str, home: &Path, mounts: &[Mount], user_binds: &[PathBuf]) -> Option<PathBuf> {
    let local = home.join(".local");
    let is_hosts = matches!(binds::covering(mounts, &local), Some(Mount { source: Source::Host { .. }, .. }));
    let is_chosen = user_binds.iter().any(|target| *target == local || target.starts_with(local.join("lib")));
    (is_hosts && !is_chosen).then(|| own_base(image, home))
}

pub fn own_base(image: &str, home: &Path) -> PathBuf {
    home.join(".local/share/gpurun/python").join(image)
}

pub struct UserPackages {
    local: PathBuf,
    pub own: PathBuf,
    is_search_path_chosen: bool,
    /// The first rank on a node speaks for the others.
    pub is_announced: bool,
}

/// What Python would have used.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Hidden {
    pub user_base: Option<PathBuf>,
    pub search_path: Vec<PathBuf>,
}

impl UserPackages {
    /// `None` if the user has chosen the folder.
    pub(super) fn new(home: &Path, own: &Path, overrides: &Overrides, is_announced: bool) -> Option<UserPackages> {
        (!overrides.contains_key(USER_BASE.as_bytes())).then(|| UserPackages {
            local: home.join(".local"),
            own: own.into(),
            is_search_path_chosen: overrides.contains_key(SEARCH_PATH),
            is_announced,
        })
    }

    /// A folder outside `~/.local` that the host or the image names stays, since somebody chose it.
    pub fn redirect(&self, variables: &mut Variables) -> Hidden {
        let as_path = |bytes: &[u8]| tidy(Path::new(OsStr::from_bytes(bytes)));
        let mut hidden = Hidden::default();
        let named = variables.get(USER_BASE.as_bytes()).filter(|base| !base.is_empty());
        let base = named.map_or(self.local.clone(), |base| as_path(base));
        if base.starts_with(&self.local) {
            variables.insert(USER_BASE.into(), self.own.as_os_str().as_bytes().into());
            hidden.user_base = Some(base).filter(|base| *base != self.own);
        }
        if !self.is_search_path_chosen
            && let Some(search_path) = variables.get_mut(SEARCH_PATH)
        {
            let is_local =
                |entry: &&[u8]| ["lib", "lib64"].iter().any(|it| as_path(entry).starts_with(self.local.join(it)));
            let (local, others): (Vec<&[u8]>, Vec<&[u8]>) = directories(search_path).partition(is_local);
            hidden.search_path = local.into_iter().map(as_path).collect();
            *search_path = others.join(&b':');
        }
        hidden
    }

    /// The flag that undoes [`UserPackages::redirect`].
    pub fn remedy(&self, hidden: &Hidden) -> String {
        format!("--env {USER_BASE}={}", hidden.user_base.as_ref().unwrap_or(&self.local).display())
    }
}
