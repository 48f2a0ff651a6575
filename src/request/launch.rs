//! One checked request to launch a container.

use std::ffi::{OsStr, OsString};
use std::net::IpAddr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::bind::Bind;
use super::options::Options;
use super::{Action, EnvironmentRequest, FetchRequest, GpuRequest, Persona, overrides};
use crate::report::{self, Hint, message};

#[derive(Debug)]
pub struct Request {
    pub image: OsString,
    pub action: Action,
    /// The name of the instance to start.
    pub instance: Option<String>,
    pub is_dry_run: bool,
    pub files: FileRequest,
    pub layers: LayerRequest,
    pub isolation: Isolation,
    pub environment: EnvironmentRequest,
    pub gpu: GpuRequest,
    pub fetch: FetchRequest,
}

#[derive(Debug)]
pub struct FileRequest {
    /// In these and in `home`, the targets are absolute.
    pub binds: Vec<Bind>,
    pub home: Option<Bind>,
    pub no_home: bool,
    /// The names and paths of `--no-mount`.
    pub left_out: Vec<String>,
    pub is_contained: bool,
    /// Only where `--contain` or `--scratch` has a use for it.
    pub workdir: Option<PathBuf>,
    pub scratch: Vec<PathBuf>,
    pub start_directory: Option<PathBuf>,
    pub name_servers: Vec<IpAddr>,
}

#[derive(Debug)]
pub struct LayerRequest {
    /// Lowest first.
    pub overlays: Vec<OverlayRequest>,
    pub is_image_writable: bool,
    pub has_memory_layer: bool,
    pub is_extracted: bool,
}

#[derive(Debug)]
pub struct OverlayRequest {
    pub path: PathBuf,
    pub is_read_only: bool,
}

#[derive(Clone, Debug)]
pub struct Isolation {
    pub is_fakeroot: bool,
    pub pid: bool,
    pub has_init: bool,
    pub ipc: bool,
    pub uts: bool,
    pub hostname: Option<String>,
    pub network: bool,
    pub resets_umask: bool,
    /// `--sharens` or `--no-sharens`. With neither, the ranks of a step share.
    pub sharing: Option<bool>,
}

const MOUNT_NAMES: [&str; 9] = ["proc", "sys", "dev", "devpts", "home", "tmp", "hostfs", "cwd", "bind-paths"];

impl Request {
    pub fn resolve(
        persona: Persona,
        image: OsString,
        action: Action,
        options: &Options,
        fetch: FetchRequest,
    ) -> Result<Request> {
        let compat = options.is_on("compat");
        let contain_all = compat || options.is_on("containall");
        let is_image_writable = options.is_on("writable");
        let (files, overrides) = (files(options, contain_all)?, overrides::resolve(options, &image)?);
        let gpu = GpuRequest::resolve(persona, &action, options, &overrides)?;
        Ok(Request {
            is_dry_run: options.is_on("dry-run"),
            layers: LayerRequest {
                overlays: options.items("overlay").into_iter().map(overlay).collect(),
                is_image_writable,
                has_memory_layer: !is_image_writable
                    && (compat || options.is_on("writable-tmpfs") || options.is_on("nvccli")),
                is_extracted: options.is_on("unsquash"),
            },
            isolation: isolation(options, compat, contain_all)?,
            environment: EnvironmentRequest {
                is_clean: contain_all || options.is_on("cleanenv"),
                no_eval: compat || options.is_on("no-eval"),
                overrides,
                app: options.text("app"),
            },
            gpu,
            instance: None,
            files,
            image,
            action,
            fetch,
        })
    }

    pub fn into_instance(self, name: String) -> Result<Request> {
        let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
        ensure!(
            is_plain && (1..=200).contains(&name.len()),
            message!("{name} cannot be an instance's name").hint("use letters, digits, dots, hyphens and underscores")
        );
        Ok(Request { instance: Some(name), isolation: Isolation { pid: true, ..self.isolation }, ..self })
    }
}

impl FileRequest {
    /// Where the job does not see the image's files.
    pub fn bind_targets(&self) -> Vec<PathBuf> {
        self.binds.iter().map(|bind| bind.target().to_owned()).collect()
    }

    pub fn leaves_out(&self, name: &str) -> bool {
        self.left_out.iter().any(|left_out| left_out == name)
    }
}

fn files(options: &Options, contain_all: bool) -> Result<FileRequest> {
    let mut binds = Vec::new();
    for list in options.values("bind") {
        binds.extend(Bind::parse_list(list)?);
    }
    for lines in options.values("mount") {
        binds.extend(Bind::parse_mounts(lines)?);
    }
    let left_out = options.words("no-mount");
    for name in left_out.iter().filter(|name| !name.starts_with('/') && !MOUNT_NAMES.contains(&name.as_str())) {
        report::warning(format_args!("--no-mount {name} is ignored: use a path, or one of {}", MOUNT_NAMES.join(", ")));
    }
    let (is_contained, scratch) = (contain_all || options.is_on("contain"), options.items("scratch"));
    let address = |word: &String| word.parse().map_err(|_| anyhow!("--dns {word} is not an IP address"));
    Ok(FileRequest {
        binds: binds.into_iter().map(Bind::with_absolute_target).collect::<Result<_>>()?,
        home: options.value("home").map(home).transpose()?,
        no_home: options.is_on("no-home"),
        left_out,
        is_contained,
        workdir: options.value("workdir").filter(|_| is_contained || !scratch.is_empty()).map(PathBuf::from),
        scratch,
        start_directory: options.value("cwd").map(PathBuf::from),
        name_servers: options.words("dns").iter().map(address).collect::<Result<_>>()?,
    })
}

/// Unlike a bind, a home is no list, so a comma is part of its path.
fn home(value: &OsStr) -> Result<Bind> {
    let mut paths = value.as_bytes().splitn(2, |&byte| byte == b':').map(|path| PathBuf::from(OsStr::from_bytes(path)));
    let source = paths.next().filter(|source| !source.as_os_str().is_empty());
    let source =
        source.with_context(|| format!("--home {} has no source", value.display())).hint("write SOURCE[:TARGET]")?;
    let target = paths.next();
    ensure!(
        target.as_ref().is_none_or(|target| target.is_absolute()),
        message!("the target of --home {} is not an absolute path", value.display()).hint("write SOURCE[:TARGET]")
    );
    Bind { source, target, ..Bind::default() }.with_absolute_target()
}

fn overlay(item: &OsStr) -> OverlayRequest {
    let bytes = item.as_bytes();
    let read_only = bytes.strip_suffix(b":ro");
    let path = read_only.or(bytes.strip_suffix(b":rw")).unwrap_or(bytes);
    OverlayRequest { path: OsStr::from_bytes(path).into(), is_read_only: read_only.is_some() }
}

fn isolation(options: &Options, compat: bool, contain_all: bool) -> Result<Isolation> {
    let network = match (options.text("network").as_deref(), options.is_on("net")) {
        (Some("none"), _) => true,
        (None, false) => false,
        (name, _) => bail!(
            message!(
                "the network {} is not supported: it needs privilege, and gpurun has none",
                name.unwrap_or("bridge, which --net implies,")
            )
            .hint("leave --net out to use the host's network, or use --net --network none for loopback alone")
        ),
    };
    let hostname = options.text("hostname");
    if let Some(name) = &hostname {
        ensure!(
            name.len() <= 64 && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte)),
            message!("--hostname {name} is not a host name").hint("use up to 64 letters, digits, dots and hyphens")
        );
    }
    Ok(Isolation {
        is_fakeroot: options.is_on("fakeroot"),
        pid: contain_all || options.is_on("pid"),
        has_init: !compat && !options.is_on("no-init"),
        ipc: contain_all || options.is_on("ipc"),
        uts: options.is_on("uts") || hostname.is_some(),
        hostname,
        network,
        resets_umask: compat || options.is_on("no-umask"),
        sharing: options.choice("sharens", "no-sharens"),
    })
}
