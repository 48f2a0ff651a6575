//! The temporary folder of a build, and the right to change whatever is in it.

use std::io::{PipeWriter, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::sys::stat::{Mode, umask};

use crate::report::{self, message};
use crate::request::FetchRequest;
use crate::request::settings::Settings;
use crate::sys::detach::detach;
use crate::sys::file::remove_tree;
use crate::sys::{child, namespace, process};

pub struct Workspace {
    pub path: PathBuf,
    is_kept: bool,
    /// When this closes, as it does if the build is killed, a waiting process removes the folder.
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
        let parent = std::path::absolute(parent)?;
        let folder = tempfile::Builder::new()
            .prefix("gpurun-build-")
            .permissions(PermissionsExt::from_mode(0o700))
            .tempdir_in(&parent);
        let hint = || format!("cannot build in {} (--tmpdir names another place)", parent.display());
        let mut workspace =
            Workspace { path: folder.with_context(hint)?.keep(), is_kept: is_kept_on_failure, _lifeline: None };
        if !is_kept_on_failure {
            let ((mut reader, writer), path) = (std::io::pipe()?, &workspace.path);
            detach(&[reader.as_raw_fd()], move || {
                let _ = reader.read(&mut [0]);
                remove_tree(path).is_err().into()
            })?;
            workspace._lifeline = Some(writer);
        }
        Ok(workspace)
    }

    pub fn finish(mut self) {
        self.is_kept = false;
    }
}

impl Drop for Workspace {
    fn drop(&mut self) {
        if self.is_kept {
            report::note(format_args!("the unfinished build is in {}", self.path.display()));
        } else if let Err(error) = remove_tree(&self.path) {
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
