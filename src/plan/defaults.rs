//! The mounts that a container gets unasked, in Singularity's order.

use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::account::Account;
use super::layers::Writes;
use super::mount::{Access, KernelFileSystem, Mount, Source};
use super::{binds, tidy};
use crate::format::tree::Tree;
use crate::request::launch::{FileRequest, Request};
use crate::request::settings::Settings;
use crate::{image, report};

const LOOPBACK_HOSTS: &str = "127.0.0.1   localhost\n::1         localhost ip6-localhost ip6-loopback\n";

pub struct Home {
    source: Option<PathBuf>,
    pub target: PathBuf,
}

impl Home {
    pub fn new(files: &FileRequest, account: &Account) -> Result<Home> {
        if let Some(chosen) = &files.home {
            let source = std::path::absolute(&chosen.source).context("bad --home")?;
            return Ok(Home { source: Some(source), target: tidy(&chosen.absolute_target()?) });
        }
        let target = match &account.home {
            _ if account.is_fakeroot => "/root".into(),
            Some(home) => tidy(home),
            None => "/home/user".into(),
        };
        Ok(Home { source: account.home.clone(), target })
    }
}

pub fn mounts(
    request: &Request,
    settings: &Settings,
    home: &Home,
    devices: &[PathBuf],
    writes: &Writes,
    tree: &dyn Tree,
) -> Result<Vec<Mount>> {
    let (files, isolation) = (&request.files, &request.isolation);
    let blank = Blank::new(request)?;
    let mut mounts = Vec::new();
    if !files.leaves_out("dev") {
        mounts.extend(if files.is_contained { private_dev(request, devices) } else { vec![host("/dev", "devices")] });
    }
    if !files.leaves_out("bind-paths") {
        mounts.extend(host_files(request));
        if !files.is_contained {
            mounts.extend(binds::of_configuration(&settings.default_binds));
        }
    }
    if !files.leaves_out("proc") {
        let own = Mount::new(Source::Kernel(KernelFileSystem::Proc), "/proc", "--pid");
        mounts.push(if isolation.pid { own } else { host("/proc", "processes") });
    }
    if !files.leaves_out("sys") && Path::new("/sys").exists() {
        mounts.push(host("/sys", "hardware"));
    }
    // Before the home, which may lie in one of them.
    for (path, name) in [("/tmp", "tmp"), ("/var/tmp", "var_tmp")].into_iter().filter(|_| !files.leaves_out("tmp")) {
        let is_shared = !files.is_contained && Path::new(path).is_dir();
        mounts.push(if is_shared {
            host(path, "temporary files")
        } else {
            blank.mount(name.as_ref(), path.as_ref(), 0o1777, "--contain")?
        });
    }
    mounts.extend(home_mount(files, home, &blank, writes, tree, &mounts)?);
    for scratch in files.scratch.iter().map(|scratch| tidy(scratch)) {
        let name = Path::new("scratch").join(scratch.strip_prefix("/")?);
        mounts.push(blank.mount(&name, &scratch, 0o750, "--scratch")?);
    }
    mounts.extend(network_files(request));
    mounts.retain(|mount| !files.left_out.iter().any(|path| path.starts_with('/') && mount.target == Path::new(path)));
    Ok(mounts)
}

fn host(path: impl AsRef<Path>, reason: &str) -> Mount {
    Mount::bind(path.as_ref(), path.as_ref(), Access::ReadWrite, reason)
}

fn text(content: String, path: &str, reason: &str) -> Mount {
    Mount::new(Source::Content { bytes: content.into_bytes(), mode: 0o644 }, path, reason)
}

fn private_dev(request: &Request, devices: &[PathBuf]) -> Vec<Mount> {
    let own = |source: Source, name: &str| Mount::new(source, Path::new("/dev").join(name), "--contain");
    let link = |name: &str, to: &str| own(Source::Symlink { to: to.into() }, name);
    let mut mounts = vec![Mount::new(Source::Memory { mode: 0o755 }, "/dev", "--contain")];
    let nodes = ["null", "zero", "random", "urandom", "tty"].map(|name| Path::new("/dev").join(name));
    mounts.extend(nodes.iter().filter(|node| node.exists()).map(|node| host(node, "--contain")));
    mounts.extend(devices.iter().map(|device| host(device, "GPU or hook device").optional()));
    mounts.push(link("fd", "/proc/self/fd"));
    mounts.extend([
        link("stdin", "/proc/self/fd/0"),
        link("stdout", "/proc/self/fd/1"),
        link("stderr", "/proc/self/fd/2"),
    ]);
    if !request.files.leaves_out("devpts") {
        mounts.extend([
            own(Source::Kernel(KernelFileSystem::Terminals), "pts").optional(),
            link("ptmx", "/dev/pts/ptmx"),
        ]);
        // The caller's terminal is not in the new /dev/pts, and `ttyname` has to find it somewhere.
        if let Ok(terminal) = nix::unistd::ttyname(std::io::stdin()) {
            mounts.push(Mount::bind(terminal, "/dev/console", Access::ReadWrite, "the terminal").optional());
        }
    }
    if request.isolation.ipc {
        mounts.push(own(Source::Memory { mode: 0o1777 }, "shm"));
        mounts.push(own(Source::Kernel(KernelFileSystem::MessageQueues), "mqueue").optional());
    } else {
        mounts.push(own(Source::Kernel(KernelFileSystem::SharedMemory), "shm"));
    }
    mounts
}

fn host_files(request: &Request) -> Vec<Mount> {
    let mut mounts = Vec::new();
    // Following the image's link would put the host's zone in place of the image's UTC.
    if Path::new("/etc/localtime").exists() {
        mounts.push(Mount { covers_link: true, ..host("/etc/localtime", "time zone").optional() });
    }
    if request.files.is_contained && request.isolation.network {
        mounts.push(text(LOOPBACK_HOSTS.into(), "/etc/hosts", "--net"));
    } else if Path::new("/etc/hosts").exists() {
        mounts.push(host("/etc/hosts", "host names").optional());
    }
    mounts
}

fn network_files(request: &Request) -> Vec<Mount> {
    let mut mounts = Vec::new();
    if !request.files.name_servers.is_empty() {
        let lines = request.files.name_servers.iter().map(|address| format!("nameserver {address}\n"));
        mounts.push(text(lines.collect(), "/etc/resolv.conf", "--dns"));
    } else if Path::new("/etc/resolv.conf").exists() {
        mounts.push(Mount::bind("/etc/resolv.conf", "/etc/resolv.conf", Access::ReadOnly, "name servers").optional());
    }
    mounts
        .extend(request.isolation.hostname.iter().map(|name| text(format!("{name}\n"), "/etc/hostname", "--hostname")));
    mounts
}

fn home_mount(
    files: &FileRequest,
    home: &Home,
    blank: &Blank,
    writes: &Writes,
    tree: &dyn Tree,
    earlier: &[Mount],
) -> Result<Option<Mount>> {
    if home.target == Path::new("/") {
        return Ok(None);
    }
    let is_wanted = !files.no_home && !files.leaves_out("home");
    if is_wanted && files.is_contained && files.home.is_none() {
        return blank.mount("home".as_ref(), &home.target, 0o700, "--contain").map(Some);
    }
    if let Some(source) = home.source.as_ref().filter(|_| is_wanted) {
        if source.is_dir() {
            return Ok(Some(Mount::bind(source, &home.target, Access::ReadWrite, "home directory")));
        }
        report::warning(format_args!("the home {} is not on this node, so a throwaway one is used", source.display()));
    }
    // Kernel and model caches need a writable home. A writable root, or a bind above the home, gives one already.
    let is_in_image = image::resolve(tree, &home.target).is_ok_and(|found| found.node.is_some());
    let is_provided = match binds::covering(earlier, &home.target) {
        Some(Mount { source: Source::Host { path, .. }, target, .. }) => {
            path.join(home.target.strip_prefix(target)?).is_dir()
        }
        _ => is_in_image && !matches!(writes, Writes::Nowhere),
    };
    Ok((!is_provided).then(|| Mount::new(Source::Throwaway, &home.target, "throwaway home").optional()))
}

/// Where empty directories come from: `--workdir`, or else memory.
struct Blank {
    workdir: Option<PathBuf>,
    is_dry_run: bool,
}

impl Blank {
    fn new(request: &Request) -> Result<Blank> {
        let files = &request.files;
        let workdir = files.workdir.as_deref().filter(|_| files.is_contained || !files.scratch.is_empty());
        let workdir = workdir.map(binds::existing_source).transpose().context("bad --workdir")?;
        Ok(Blank { workdir, is_dry_run: request.is_dry_run })
    }

    fn mount(&self, name: &Path, target: &Path, mode: u32, reason: &str) -> Result<Mount> {
        let Some(workdir) = &self.workdir else { return Ok(Mount::new(Source::Memory { mode }, target, reason)) };
        let source = workdir.join(name);
        if !self.is_dry_run {
            let created = std::fs::DirBuilder::new().recursive(true).mode(mode).create(&source);
            created.with_context(|| format!("bad --workdir: cannot create {}", source.display()))?;
        }
        Ok(Mount::bind(source, target, Access::ReadWrite, format!("{reason} with --workdir")))
    }
}
