//! Images extracted to the node's own disk, for nodes without FUSE.
//!
//! A tree gets its final name only when it is whole. One launch extracts it, under a lock that dies with that launch.

use std::fs::{self, File};
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use nix::sys::statvfs::{FsFlags, statvfs};

use super::layer::Layer;
use super::{Storage, Volume, extract, remove_tree};
use crate::format::tree::Tree;
use crate::report::{self, Level, message};
use crate::request::settings::folders;

/// Longer than any job. A job execs in place, so nothing of ours stays to say that a tree is still in use.
const KEPT_FOR: Duration = Duration::from_secs(45 * 24 * 3600);
const REPORT_INTERVAL: Duration = Duration::from_secs(10);

impl Volume {
    /// A directory with this volume's content, for a node without FUSE. It is extracted once, under `node_cache`.
    pub fn extracted(&self, node_cache: &Path) -> Result<PathBuf> {
        if matches!(self.storage, Storage::Directory) {
            return Ok(self.path.clone());
        }
        let identity = self.identity().with_context(|| format!("cannot read {}", self.path.display()))?;
        let folder = extraction_folder(node_cache);
        folders::make_private(folder.parent().unwrap_or(node_cache))?;
        folders::make_private(&folder)?;
        let [tree, partial, lock, canary] =
            ["", ".partial", ".lock", ".canary"].map(|end| folder.join(format!("{identity}{end}")));

        let lock = File::create(&lock).with_context(|| format!("cannot create {}", lock.display()))?;
        if lock.try_lock().is_err() && !tree.exists() {
            report::note(format_args!("waiting for another launch to extract {}", self.path.display()));
        }
        lock.lock().with_context(|| format!("cannot lock a file in {}", folder.display()))?;
        // The lock's time is when the tree was last used.
        let _ = lock.set_modified(SystemTime::now());
        // Sites delete old files from temporary folders one by one. The canary is older than any in the tree.
        if tree.exists() && canary.exists() {
            report::debug(format_args!("using {}, extracted earlier", tree.display()));
            return Ok(tree);
        }

        report::note(format_args!("running without FUSE: extracting {} to {}", self.path.display(), folder.display()));
        sweep(&folder);
        self.extract_as(&partial, &tree, &canary).map_err(|error| {
            let _ = remove_tree(&partial);
            let kind = error.root_cause().downcast_ref::<io::Error>().map(io::Error::kind);
            let failure = message!("cannot extract {} to {}", self.path.display(), folder.display()).because(error);
            match kind {
                Some(io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded) => {
                    failure.hint("free space with `gpurun cache clean`, or move the node cache to a larger disk")
                }
                _ => failure,
            }
        })?;
        Ok(tree)
    }

    fn extract_as(&self, partial: &Path, finished: &Path, canary: &Path) -> Result<()> {
        remove_tree(finished).and(remove_tree(partial))?;
        File::create(canary)?;
        fs::create_dir(partial)?;
        let tree: Arc<dyn Tree> = Arc::new(Layer(self.tree()?));
        let mut progress = Progress::new();
        extract(&*tree, partial, &mut |bytes| progress.advance(bytes))?;
        // After a crash of the node, a tree with its final name must not hold empty files.
        nix::unistd::syncfs(File::open(partial)?)?;
        Ok(fs::rename(partial, finished)?)
    }
}

/// Where images are extracted. It need not exist.
pub fn extraction_folder(node_cache: &Path) -> PathBuf {
    where_programs_run(node_cache).join("extracted-1")
}

/// Many sites mount `/var/tmp` with `noexec`. The user's folder then goes into another temporary one.
fn where_programs_run(node_cache: &Path) -> PathBuf {
    let (Some(parent), Some(name)) = (node_cache.parent(), node_cache.file_name()) else { return node_cache.into() };
    let forbids = FsFlags::ST_NOEXEC | FsFlags::ST_RDONLY;
    if !statvfs(parent).is_ok_and(|status| status.flags().intersects(forbids)) {
        return node_cache.into();
    }
    let mut others = folders::absolute_variable("TMPDIR").into_iter().chain(["/tmp".into(), "/dev/shm".into()]);
    let other = others.find(|other| statvfs(other).is_ok_and(|status| !status.flags().intersects(forbids)));
    other.map_or(node_cache.into(), |other| other.join(name))
}

/// Removes what killed launches left, and trees that have long been unused.
fn sweep(folder: &Path) {
    let paths = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    for path in paths.filter(|path| path.extension().is_some_and(|extension| extension == "lock")) {
        let Some(lock) = File::options().write(true).open(&path).ok().filter(|lock| lock.try_lock().is_ok()) else {
            continue;
        };
        let idle = lock.metadata().and_then(|status| status.modified()).ok().and_then(|used| used.elapsed().ok());
        let partial = path.with_extension("partial");
        let _ = remove_tree(&partial);
        if idle.is_some_and(|idle| idle > KEPT_FOR) && fs::rename(path.with_extension(""), &partial).is_ok() {
            let _ = remove_tree(&partial);
        }
    }
}

/// A counter on a terminal, and a line now and then in a log.
struct Progress {
    bar: ProgressBar,
    reported: Instant,
}

impl Progress {
    fn new() -> Progress {
        let is_shown = io::stderr().is_terminal() && report::is_shown(Level::Note);
        let bar = if is_shown { ProgressBar::no_length() } else { ProgressBar::hidden() };
        if let Ok(style) = ProgressStyle::with_template("{bytes} extracted ({bytes_per_sec})") {
            bar.set_style(style);
        }
        Progress { bar: bar.with_finish(indicatif::ProgressFinish::AndClear), reported: Instant::now() }
    }

    fn advance(&mut self, bytes: u64) {
        self.bar.inc(bytes);
        if self.bar.is_hidden() && self.reported.elapsed() >= REPORT_INTERVAL {
            self.reported = Instant::now();
            report::note(format_args!("{} extracted so far", HumanBytes(self.bar.position())));
        }
    }
}
