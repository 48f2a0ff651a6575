//! One test's own world: a working folder, a home, a cache, configuration, and gpurun under all its names.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::NamedTempFile;

use super::account::{account, is_root};
use super::tools::{self, SYSTEM_PATH};
use super::{Job, apptainer, fixture, tool};

/// Dropping it kills the gpurun processes that the test left and removes the folder, unless `GPURUN_TEST_KEEP` is set.
pub struct Scratch {
    top: PathBuf,
}

impl Default for Scratch {
    fn default() -> Self {
        Self::new()
    }
}

impl Scratch {
    /// Under `/tmp`.
    pub fn new() -> Self {
        Self::under(Path::new("/tmp"))
    }

    /// Where no container sees it unless it is bound. Needs `Fixtures`.
    pub fn outside_tmp() -> Self {
        Self::under(&tool("scratch"))
    }

    fn under(parent: &Path) -> Self {
        let top = tempfile::Builder::new().prefix("gpurun-test.").tempdir_in(parent).unwrap().keep();
        fs::set_permissions(&top, Permissions::from_mode(0o755)).unwrap();
        let scratch = Scratch { top };
        for folder in ["work", "home", "cache", "config", "site", "node", "bin"] {
            scratch.mkdir(scratch.top.join(folder));
        }
        scratch.install_binary();
        scratch
    }

    /// The account may be unable to reach the build folder. A path of its own also tells this test's processes apart.
    fn install_binary(&self) {
        let (built, installed) = (Path::new(env!("CARGO_BIN_EXE_gpurun")), self.bin("gpurun"));
        let usable_by_all = fs::metadata(built).unwrap().mode() & 0o005 == 0o005;
        if !usable_by_all || fs::hard_link(built, &installed).is_err() {
            run(Command::new("install").arg(built).arg(&installed));
        }
        for name in ["singularity", "apptainer", "run-singularity"] {
            symlink("gpurun", self.bin(name)).unwrap();
        }
    }

    /// The working folder of every job, `$W`.
    pub fn dir(&self) -> PathBuf {
        self.top.join("work")
    }

    /// Resolves a path against the working folder. The other methods do the same with theirs.
    pub fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        self.dir().join(path)
    }

    /// The folder that jobs see as `$HOME`. Under root they see it at the account's own home.
    pub fn home(&self) -> PathBuf {
        self.top.join("home")
    }

    pub(super) fn covers_home(&self) -> bool {
        is_root() && account().dir.starts_with("/home")
    }

    /// gpurun's cache, unless a job moves it.
    pub fn cache(&self) -> PathBuf {
        self.top.join("cache/gpurun")
    }

    /// What stands for the node's own disk. gpurun makes `gpurun-UID` in it.
    pub fn node_cache(&self) -> PathBuf {
        self.top.join("node")
    }

    /// What stands for `~/.config/gpurun`.
    pub fn user_config(&self) -> PathBuf {
        self.top.join("config/gpurun")
    }

    /// What stands for `/etc/gpurun`.
    pub fn site_config(&self) -> PathBuf {
        self.top.join("site")
    }

    /// A program in the first folder of the jobs' `PATH`: `gpurun`, one of its links, or one that the test writes.
    pub fn bin(&self, name: &str) -> PathBuf {
        self.top.join("bin").join(name)
    }

    /// Creates a folder and its parents, for the account.
    pub fn mkdir(&self, path: impl AsRef<Path>) -> PathBuf {
        let path = self.path(path);
        if !path.exists() {
            self.mkdir(path.parent().unwrap());
            fs::create_dir(&path).unwrap();
            hand_over(&path, 0o755);
        }
        path
    }

    /// Creates a file and its parents, for the account.
    pub fn write(&self, path: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(path);
        self.mkdir(path.parent().unwrap());
        fs::write(&path, contents).unwrap();
        hand_over(&path, 0o644);
        path
    }

    pub fn write_executable(&self, path: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> PathBuf {
        // Another program writes it: a file that this process has open leaks into other tests' forks, and is "busy".
        let draft = self.capture_file();
        fs::write(&draft, contents).unwrap();
        let path = self.copy(draft.path(), path);
        hand_over(&path, 0o755);
        path
    }

    #[track_caller]
    pub fn read(&self, path: impl AsRef<Path>) -> String {
        let path = self.path(path);
        fs::read_to_string(&path).unwrap_or_else(|error| panic!("cannot read {}: {error}", path.display()))
    }

    /// Copies a file or a tree, for the account.
    pub fn copy(&self, source: impl AsRef<Path>, target: impl AsRef<Path>) -> PathBuf {
        let target = self.path(target);
        self.mkdir(target.parent().unwrap());
        run(Command::new("cp").args(["-aT", "--remove-destination"]).arg(self.path(source)).arg(&target));
        self.give(&target);
        target
    }

    /// Gives the account a tree that the test made by other means.
    pub fn give(&self, path: impl AsRef<Path>) {
        run(Command::new("chown").arg("-hR").arg(format!("{}:{}", account().uid, account().gid)).arg(self.path(path)));
    }

    /// A writable copy of `$IMG/rootfs`: static busybox, `args`, `show` and `/etc/marker`. Needs `Fixtures`.
    pub fn busybox_root(&self, path: impl AsRef<Path>) -> PathBuf {
        self.copy(fixture("rootfs"), path)
    }

    pub fn command(&self, program: impl AsRef<OsStr>) -> Job<'_> {
        Job::new(self, program.as_ref())
    }

    pub fn gpurun(&self, arguments: impl IntoIterator<Item: AsRef<OsStr>>) -> Job<'_> {
        self.command("gpurun").args(arguments)
    }

    pub fn singularity(&self, arguments: impl IntoIterator<Item: AsRef<OsStr>>) -> Job<'_> {
        self.command("singularity").args(arguments)
    }

    /// A script that stops at the first command that fails, unless it says `set +e`. Further arguments are `$1`...
    pub fn bash(&self, script: impl AsRef<OsStr>) -> Job<'_> {
        self.command("bash").args(["--norc", "-e", "-c"]).arg(script).arg("bash")
    }

    /// The live processes that run this test's gpurun: launchers, image servers, instances.
    pub fn gpurun_processes(&self) -> Vec<Pid> {
        let binary = self.bin("gpurun");
        let is_ours = |pid: &Pid| fs::read_link(format!("/proc/{pid}/exe")).is_ok_and(|path| path.ends_with(&binary));
        let pids = fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        pids.map(Pid::from_raw).filter(is_ours).collect()
    }

    pub(super) fn variables(&self) -> BTreeMap<OsString, OsString> {
        let home = if self.covers_home() { account().dir.clone() } else { self.home() };
        let variables: [(&str, OsString); _] = [
            ("PATH", format!("{}:{SYSTEM_PATH}", self.top.join("bin").display()).into()),
            ("HOME", home.into()),
            ("USER", account().name.clone().into()),
            ("LOGNAME", account().name.clone().into()),
            ("TERM", "xterm".into()),
            ("PWD", self.dir().into()),
            ("XDG_CACHE_HOME", self.top.join("cache").into()),
            ("XDG_CONFIG_HOME", self.top.join("config").into()),
            ("GPURUN_CONFDIR", self.site_config().into()),
            ("GPURUN_NODE_CACHE", self.node_cache().into()),
            ("W", self.dir().into()),
            ("RT", self.bin("singularity").into()),
            ("IMG", tool("fixtures").into()),
            ("TOOLS", tools::folder().into()),
            ("REAL_APPTAINER", apptainer().into()),
        ];
        variables.into_iter().map(|(name, value)| (name.into(), value)).collect()
    }

    /// A file that jobs may open again as `/dev/stdout`.
    pub(super) fn capture_file(&self) -> NamedTempFile {
        let file = NamedTempFile::new_in(&self.top).unwrap();
        hand_over(file.path(), 0o644);
        file
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        for pid in self.gpurun_processes() {
            let _ = kill(pid, Signal::SIGKILL);
        }
        if std::env::var_os("GPURUN_TEST_KEEP").is_some() {
            eprintln!("kept {}", self.top.display());
        } else if fs::remove_dir_all(&self.top).is_err() {
            let _ = Command::new("chmod").args(["-R", "u+rwX"]).arg(&self.top).status();
            let _ = fs::remove_dir_all(&self.top);
        }
    }
}

fn hand_over(path: &Path, mode: u32) {
    chown(path, Some(account().uid.as_raw()), Some(account().gid.as_raw())).unwrap();
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

fn run(command: &mut Command) {
    assert!(command.status().unwrap().success(), "{command:?} failed");
}
