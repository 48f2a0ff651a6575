//! The nodes to check against: from the command line, from a file, or this one.

use std::path::Path;

use anyhow::{Context, Error, Result};

use super::targets_file;
use crate::cuda::rules::{DriverVersion, Gpu, Target, Unclear};
use crate::format::fatbin::Version;
use crate::host::driver::Driver;
use crate::host::libraries::HostLibraries;
use crate::host::{self, devices, nvml};
use crate::image::architecture;
use crate::report::{self, Message, message};
use crate::request::settings::Settings;

const DEFAULT_FILE: &str = "targets.toml";

/// A kind of node, and how to ask Slurm for it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeType {
    pub name: Option<String>,
    pub target: Target,
    pub partition: Option<String>,
    pub constraint: Option<String>,
}

pub fn collect(drivers: &[String], gpus: &[String], file: Option<&Path>, settings: &Settings) -> Result<Vec<NodeType>> {
    let gpus = gpus.iter().map(|name| gpu(name).context("--gpu"));
    let gpus: Vec<Gpu> = gpus.collect::<Result<_>>()?;
    // AMD's drivers have other numbers, and play no part.
    let is_all_amd = !gpus.is_empty() && gpus.iter().all(Gpu::is_amd);
    let drivers = drivers.iter().filter(|_| !is_all_amd).map(|text| text.parse().context("--driver"));
    let drivers: Vec<DriverVersion> = drivers.collect::<Result<_>>()?;
    let mut nodes = file.map(targets_file::read).transpose()?.unwrap_or_default();
    if !drivers.is_empty() || !gpus.is_empty() {
        nodes.extend(combine(&drivers, &gpus).into_iter().map(|target| NodeType { target, ..NodeType::default() }));
    }
    if !nodes.is_empty() {
        return Ok(nodes);
    }
    // The user's folder comes last, and wins.
    match settings.folders.iter().map(|folder| folder.join(DEFAULT_FILE)).rfind(|file| file.exists()) {
        Some(file) => targets_file::read(&file),
        None => this_node(settings),
    }
}

/// Every driver with every GPU. An empty list leaves its half of the target open.
fn combine(drivers: &[DriverVersion], gpus: &[Gpu]) -> Vec<Target> {
    fn or_open<T: Clone>(items: &[T]) -> Vec<Option<T>> {
        if items.is_empty() { vec![None] } else { items.iter().cloned().map(Some).collect() }
    }
    let with_each_gpu = |driver: Option<DriverVersion>| {
        or_open(gpus).into_iter().map(move |gpu| Target { driver: driver.clone(), gpu, architecture: None })
    };
    or_open(drivers).into_iter().flat_map(with_each_gpu).collect()
}

/// A slip is an error. A name pasted from `nvidia-smi` may be newer than our tables, and gives the verdict `unknown`.
pub fn gpu(name: &str) -> Result<Gpu, Message> {
    const CAPABILITY: &str = "give its compute capability, such as 8.6";
    match Gpu::named(name) {
        Ok(gpu) => Ok(gpu),
        Err(Unclear::Ambiguous(names)) => {
            Err(message!("'{name}' is ambiguous").hint(format!("choose one of {}, or {CAPABILITY}", names.join(", "))))
        }
        Err(Unclear::Unknown(names)) => {
            let text = message!("'{name}' is an unknown GPU")
                .hint(format!("did you mean {}? If not, {CAPABILITY}", names.join(", ")));
            if !Gpu::looks_pasted(name) {
                return Err(text);
            }
            report::warning(text);
            Ok(Gpu::unknown(name))
        }
    }
}

pub fn this_node(settings: &Settings) -> Result<Vec<NodeType>> {
    let driver = Driver::find(&settings.gpu, &HostLibraries::default());
    let version = match &driver {
        Ok(driver) => driver.version.as_deref(),
        Err(missing) => missing.module.as_deref(),
    };
    let version: DriverVersion = version.and_then(|text| text.parse().ok()).ok_or_else(no_driver)?;
    let named = |name: &String| Gpu::named(name).unwrap_or_else(|_| Gpu::unknown(name));
    let all = devices::gpus();
    let is_any_open = all.iter().any(|gpu| gpu.is_open);
    let mut gpus: Vec<Gpu> =
        all.iter().filter(|it| it.is_open == is_any_open).flat_map(|it| &it.model).map(named).collect();
    // NVML knows the GPUs that our tables do not, but it is slower and sees only those of the job.
    if gpus.is_empty() || gpus.iter().any(|gpu| gpu.capability.is_none()) {
        let states = driver.ok().and_then(|driver| nvml::survey(&driver).ok()).map(|survey| survey.gpus);
        let measured = states.iter().flatten().filter_map(|state| {
            let (major, minor) = state.capability?;
            Some(Gpu::with_capability(state.model.as_deref()?, Version::new(major, minor)))
        });
        gpus = Some(measured.collect::<Vec<_>>()).filter(|measured| !measured.is_empty()).unwrap_or(gpus);
    }
    gpus.sort_by(|left, right| left.name.cmp(&right.name));
    gpus.dedup();
    let architecture = Some(architecture::native());
    let node = |target| NodeType {
        name: Some(host::name()),
        target: Target { architecture, ..target },
        ..NodeType::default()
    };
    Ok(combine(&[version], &gpus).into_iter().map(node).collect())
}

fn no_driver() -> Error {
    message!("{} has no NVIDIA driver to check against", host::name())
        .hint("name a target, as in --driver 550.54.15 --gpu a100, or give --targets FILE")
        .into()
}
