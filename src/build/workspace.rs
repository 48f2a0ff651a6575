//! The temporary folder of a build, and the right to change whatever is in it.

use std::cell::RefCell;
use std::io::PipeWriter;
use std::os::fd::{AsFd, AsRawFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::stat::{Mode, umask};

use super::keeper::Keeper;
use crate::cache::builds::{self, Claim};
use crate::report::{self, message};
use crate::request::FetchRequest;
use crate::request::settings::Settings;
use crate::sys::detach::detach;
use crate::sys::{child, namespace, process};

pub struct Workspace {
    pub path: PathBuf,
    claim: Option<Claim>,
    is_kept: bool,
    keepers: RefCell<Vec<Keeper>>,
    /// When this closes, as it does once a killed build's keepers have done their work, a waiting process removes the folder.
    _lifeline: Option<PipeWriter>,
}

/// The configuration's folder is usually named after the user or the job, so nobody has made it yet.
pub fn parent(fetch: &FetchRequest, settings: &Settings) -> Result<PathBuf> {
    let Some(folder) = settings.build_folder(fetch) else { return Ok(fetch.temporary_folder()) };
    std::fs::create_dir_all(folder).with_context(|| format!("cannot create the build-dir {}", folder.display()))?;
    Ok(folder.into())
}

impl Workspace {
    pub fn create(parent: &Path, is_kept_on_failure: bool) -> Result<Workspace> {
        let hint = || format!("cannot build in {} (--tmpdir names another place)", parent.display());
        let claim = Claim::create(parent, builds::WORKSPACE).with_context(hint)?;
        let path = claim.folder.clone();
        let lifeline = if is_kept_on_failure {
            claim.give_up();
            None
        } else {
            let (reader, writer) = std::io::pipe()?;
            detach(&[reader.as_raw_fd()], || {
                let pause = PollTimeout::try_from(builds::HEARTBEAT).unwrap_or(PollTimeout::NONE);
                while matches!(
                    poll(&mut [PollFd::new(reader.as_fd(), PollFlags::POLLIN)], pause),
                    Ok(0) | Err(Errno::EINTR)
                ) {
                    builds::show_life(&path);
                }
                builds::remove(&path).is_err().into()
            })?;
            Some(writer)
        };
        Ok(Workspace {
            path,
            claim: Some(claim),
            is_kept: is_kept_on_failure,
            keepers: RefCell::default(),
            _lifeline: lifeline,
        })
    }

    /// What a script left running must end too if the build is killed later.
    pub fn hold(&self, keeper: Keeper) {
        self.keepers.borrow_mut().push(keeper);
    }

    /// A script that sees the folder, through a bind or on the host, may have emptied it.
    pub fn is_whole(&self) -> bool {
        self.claim.as_ref().is_some_and(Claim::is_whole)
    }

    pub fn finish(mut self) {
        self.is_kept = false;
    }
}

impl Drop for Workspace {
    fn drop(&mut self) {
        self.keepers.take();
        if self.is_kept {
            report::note(format_args!("the unfinished build is in {}", self.path.display()));
        } else if let Some(Err(error)) = self.claim.take().map(Claim::remove) {
            report::warning(message!("cannot remove {}", self.path.display()).because(error));
        }
    }
}

/// Runs `work` in a child that may pass the permissions of the user's own files: Red Hat's `/usr/bin` has mode 555.
/// Where there are no user namespaces it tries without.
pub fn as_owner(work: impl FnOnce() -> Result<()>) -> Result<()> {
    // A refusal can come halfway, and leave a process that may create no file at all.
    let is_possible = process::spawn(|| namespace::become_root().is_err().into()).and_then(process::wait)? == 0;
    child::run("prepare the image", || {
        umask(Mode::from_bits_truncate(0o022));
        if is_possible {
            namespace::become_root()?;
        }
        work()
    })
}
