//! Runs the sections that are scripts: `%pre` and `%setup` on the host, `%post` and `%test` in the image.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::Signal;
use nix::sys::stat::{Mode, umask};

use super::keeper::{self, Leftovers};
use super::metadata::POST_LABELS;
use super::parse::Stage;
use super::sandbox::Sandbox;
use super::workspace::{Workspace, as_owner};
use super::{Request, apps, private};
use crate::report::{self, Message, message};
use crate::request::{Persona, flags, variables};
use crate::sys::{namespace, root};

const POST_SCRIPT: &str = "/.post.script";
const APT_FOLDER: &str = "/etc/apt/apt.conf.d";
/// `--fakeroot` gives apt this through a variable, which `sudo` and `su -` drop. Recipes made from Dockerfiles use them.
const APT_SETTING: (&str, &str) = ("/etc/apt/apt.conf.d/99gpurun-build", "APT::Sandbox::User \"root\";\n");

/// As in Singularity, `%post -c /bin/bash` runs the script through that command, and other words go to `/bin/sh`.
fn shell_command(words: &[&str], script: &Path) -> Vec<OsString> {
    let start = match words {
        ["-c", shell @ ..] if !shell.is_empty() => shell.to_vec(),
        options => [&["/bin/sh", "-ex"], options].concat(),
    };
    start.into_iter().map(OsString::from).chain([script.into()]).collect()
}

/// Runs a section's command. On the host it imitates root, as `--fakeroot` does in the image.
fn run(section: &str, mut command: Command, is_on_host: bool, workspace: &Workspace) -> Result<()> {
    report::note(format_args!("running %{section}"));
    command.stdin(Stdio::null());
    let outcome = keeper::run(if is_on_host { Leftovers::Stay } else { Leftovers::End }, || {
        umask(Mode::from_bits_truncate(0o022));
        let prepared = if is_on_host { namespace::become_root().and_then(|()| root::pretend()) } else { Ok(()) };
        let _ = nix::sys::prctl::set_pdeathsig(Signal::SIGKILL);
        let error = prepared.err().unwrap_or_else(|| command.exec());
        report::error(message!("cannot start %{section}").because(error).hint("`gpurun doctor` checks this node"));
        report::LAUNCH_FAILED
    });
    let (status, keeper) = outcome.with_context(|| format!("cannot run %{section}"))?;
    workspace.hold(keeper);
    ensure!(
        workspace.is_whole(),
        message!("%{section} has removed the build's own files in {}", workspace.path.display())
            .hint("choose a place that it leaves alone with --tmpdir")
    );
    match status {
        0 => Ok(()),
        status => bail!("%{section} failed with status {status}"),
    }
}

pub fn on_host(stage: &Stage, section: &str, sandbox: &Sandbox, workspace: &Workspace) -> Result<()> {
    let Some(body) = stage.body(section, None) else { return Ok(()) };
    let script = workspace.path.join(section);
    std::fs::write(&script, body).with_context(|| format!("cannot write {}", script.display()))?;
    let words = shell_command(&stage.words(section), &script);
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]);
    for prefix in ["APPTAINER", "SINGULARITY"] {
        command.env(format!("{prefix}_ROOTFS"), &sandbox.root);
        command.env(format!("{prefix}_ENVIRONMENT"), "/.singularity.d/env/91-environment.sh");
    }
    run(section, command, true, workspace)
}

pub fn post(stage: &Stage, sandbox: &Sandbox, request: &Request, workspace: &Workspace) -> Result<()> {
    let script = stage.body("post", None).unwrap_or_default() + &apps::installation(stage);
    if script.is_empty() {
        return Ok(());
    }
    let words = shell_command(&stage.words("post"), POST_SCRIPT.as_ref());
    ensure!(
        !Path::new(&words[0]).is_absolute() || sandbox.exists(&words[0]),
        message!("%post needs {}, which the image lacks", words[0].display())
            .hint("copy a shell in with %files, or prepare the files in %setup")
    );
    let launch = Launch { sandbox, additions: &request.additions };
    let mount_points = launch.missing_mount_points()?;
    as_owner(|| {
        sandbox.write(POST_SCRIPT, 0o755, script)?;
        if sandbox.exists(APT_FOLDER) { sandbox.write(APT_SETTING.0, 0o644, APT_SETTING.1) } else { Ok(()) }
    })?;
    let labels = ["APPTAINER", "SINGULARITY"].map(|prefix| format!("--env={prefix}_LABELS={POST_LABELS}"));
    let mounts = private::network_mounts(&workspace.path, request)?;
    let mut command = launch.command("exec", &["--writable", "--cleanenv", &labels[0], &labels[1]], &mounts);
    command.args(words);
    let outcome = run("post", command, false, workspace);
    outcome.and(as_owner(|| {
        [POST_SCRIPT, APT_SETTING.0].into_iter().for_each(|path| sandbox.remove(path));
        for path in mount_points.iter().filter_map(|path| sandbox.locate(path).ok()) {
            let is_empty_file = path.metadata().is_ok_and(|file| file.is_file() && file.len() == 0);
            let _ = if is_empty_file { std::fs::remove_file(path) } else { std::fs::remove_dir(path) };
        }
        Ok(())
    }))
}

pub fn test(stage: &Stage, sandbox: &Sandbox, request: &Request, workspace: &Workspace) -> Result<()> {
    if request.skips_test || stage.body("test", None).is_none() {
        return Ok(());
    }
    let options: &[&str] = if request.arguments.writable_tmpfs { &["--writable-tmpfs"] } else { &[] };
    let mounts =
        [private::temporary_mounts(sandbox, request), private::network_mounts(&workspace.path, request)?].concat();
    let command = Launch { sandbox, additions: &request.additions }.command("test", options, &mounts);
    let outcome = run("test", command, false, workspace);
    outcome.map_err(|error| Message::from(error).hint("--notest builds the image anyway").into())
}

/// gpurun itself, started on a stage.
struct Launch<'a> {
    sandbox: &'a Sandbox,
    /// The options that bring more of the host in.
    additions: &'a [OsString],
}

impl Launch<'_> {
    fn command(&self, verb: &str, options: &[&str], mounts: &[OsString]) -> Command {
        let mut command = Command::new("/proc/self/exe");
        command.arg0("gpurun").args([
            verb,
            "--no-defaults",
            "--fakeroot",
            "--no-sharens",
            "--no-hook=all",
            "--cuda-check=off",
            "--cwd=/",
        ]);
        command.arg("--no-mount=home,cwd,bind-paths,tmp,/etc/resolv.conf");
        command.args(options).args(self.additions).args(mounts);
        command.args((Persona::current() == Persona::Singularity).then_some("--eval"));
        command.args((!self.additions.contains(&"--nv".into())).then_some("--no-nv"));
        // It names a folder of the host, which the script does not see.
        command.env_remove("TMPDIR");
        // What the user set for running jobs, such as an overlay, must not shape the image.
        for name in flags::all().flat_map(|flag| flag.variables) {
            variables::PREFIXES.iter().for_each(|prefix| _ = command.env_remove(format!("{prefix}{name}")));
        }
        command.arg(&self.sandbox.root);
        command
    }

    /// The paths that a writable launch will create to mount on, deepest first. A read-only launch creates none, and
    /// can be asked what it mounted.
    fn missing_mount_points(&self) -> Result<Vec<PathBuf>> {
        // The image's `resolv.conf` is often a link to a file that only a running system has.
        let located = private::NETWORK_FILES.iter().filter_map(|path| self.sandbox.locate(path).ok());
        let inside = |path: PathBuf| Some(Path::new("/").join(path.strip_prefix(&self.sandbox.root).ok()?));
        let mut targets: Vec<PathBuf> = located.filter_map(inside).collect();
        if !self.additions.is_empty() {
            let list = r#"while read -r _ target _; do printf '%b\0' "$target"; done < /proc/self/mounts"#;
            let mut command = self.command("exec", &["--cleanenv"], &[]);
            let output = command.args(["/bin/sh", "-c", list]).stdin(Stdio::null()).output()?;
            ensure!(output.status.signal().is_none(), "the build was interrupted");
            targets.extend(output.stdout.split(|&byte| byte == 0).map(|target| OsStr::from_bytes(target).into()));
        }
        let paths: BTreeSet<&Path> = targets.iter().flat_map(|target| target.ancestors()).collect();
        Ok(paths.into_iter().rev().filter(|path| !self.sandbox.exists(path)).map(PathBuf::from).collect())
    }
}
