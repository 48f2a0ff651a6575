//! One checked request to launch a container.

use std::ffi::{OsStr, OsString};
use std::net::IpAddr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::bind::Bind;
use super::options::Options;
use super::{Action, CudaCheck, EnvironmentRequest, FetchRequest, GpuRequest, Persona};
use crate::report::{self, Hint, message};

#[derive(Debug)]
pub struct Request {
    pub image: OsString,
    pub action: Action,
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
    pub binds: Vec<Bind>,
    pub home: Option<Bind>,
    pub no_home: bool,
    /// The names and paths of `--no-mount`.
    pub left_out: Vec<String>,
    pub is_contained: bool,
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
    pub fn new(
        persona: Persona,
        image: OsString,
        action: Action,
        options: &Options,
        fetch: FetchRequest,
    ) -> Result<Request> {
        let compat = options.is_on("compat");
        let contain_all = compat || options.is_on("containall");
        let is_image_writable = options.is_on("writable");
        let files = files(options, contain_all)?;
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
                assignments: options.values("env").to_vec(),
                files: options.items("env-file"),
                app: options.text("app"),
            },
            gpu: gpu(persona, &action, &files.binds, options)?,
            files,
            image,
            action,
            fetch,
        })
    }
}

impl FileRequest {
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
    let address = |word: &String| word.parse().map_err(|_| anyhow!("--dns {word} is not an IP address"));
    Ok(FileRequest {
        binds,
        home: options.value("home").map(home).transpose()?,
        no_home: options.is_on("no-home"),
        left_out,
        is_contained: contain_all || options.is_on("contain"),
        workdir: options.value("workdir").map(PathBuf::from),
        scratch: options.items("scratch"),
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
    Ok(Bind { source, target, ..Bind::default() })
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

fn gpu(persona: Persona, action: &Action, binds: &[Bind], options: &Options) -> Result<GpuRequest> {
    let is_native = persona == Persona::Gpurun;
    let selection = options.text("gpus");
    let one_per_rank = options.is_on("gpu-per-rank");
    let is_implied = is_native || options.is_on("nvccli") || selection.is_some() || one_per_rank;
    let cuda_check = match options.text("cuda-check").as_deref() {
        None if is_native && !matches!(action, Action::Shell { .. }) => CudaCheck::Enforce,
        Some("enforce") => CudaCheck::Enforce,
        None | Some("warn") => CudaCheck::Warn,
        Some("off") => CudaCheck::Off,
        Some(other) => {
            return Err(report::message!("--cuda-check takes enforce, warn or off, not {other}").usage());
        }
    };
    Ok(GpuRequest {
        persona,
        nvidia: options.choice("nv", "no-nv").unwrap_or(is_implied),
        rocm: options.choice("rocm", "no-rocm").unwrap_or(false),
        selection,
        one_per_rank,
        cuda_check,
        libraries: options.items("containlibs"),
        hooks: options.words("hook"),
        covered: binds.iter().filter_map(|bind| bind.absolute_target().ok()).collect(),
        keeps_changes: options.is_on("writable")
            || options.items("overlay").into_iter().any(|item| !overlay(item).is_read_only),
        disabled_hooks: options.words("no-hook"),
        is_dry_run: options.is_on("dry-run"),
    })
}
