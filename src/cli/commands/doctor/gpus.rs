//! The doctor's findings about the driver, the GPUs and the job's share of them.

use anyhow::{Context, Result, bail};
use serde::Serialize;
use serde_json::json;

use super::Report;
use crate::cuda::rules::{self, DriverVersion};
use crate::host::allocation::{Allocation, Grant};
use crate::host::devices::{self, Gpu};
use crate::host::driver::{Driver, Missing, missing_node};
use crate::host::libraries::HostLibraries;
use crate::host::nvml::{self, ComputeMode, GpuState, Survey};
use crate::report::{Hint, message};
use crate::request::settings::Settings;
use crate::request::variables;

pub struct Gpus {
    driver: Result<Driver, Missing>,
    gpus: Vec<Gpu>,
    /// Not asked for without a driver.
    survey: Option<Result<Survey>>,
}

/// One GPU, from NVML where that answers, else from procfs and our table of models.
#[derive(Serialize)]
struct Described {
    /// Its index for CUDA, if it opens.
    index: Option<usize>,
    node: String,
    open: bool,
    model: Option<String>,
    uuid: Option<String>,
    compute_capability: Option<String>,
    mode: Option<ComputeMode>,
    mig: bool,
    memory_bytes: Option<u64>,
    processes: Option<u32>,
}

/// An entry of a targets file.
#[derive(Serialize)]
#[serde(rename_all = "kebab-case")]
struct Target {
    name: String,
    driver: String,
    gpu: toml::Value,
    compute_capability: Option<String>,
    architecture: &'static str,
    partition: Option<String>,
}

impl Gpus {
    pub fn examine(settings: &Settings) -> Gpus {
        let driver = Driver::find(&settings.gpu, &HostLibraries::default());
        if let Ok(driver) = &driver {
            crate::launch::gpus::wake(driver, &devices::gpus());
        }
        let gpus = devices::gpus();
        Gpus { survey: driver.as_ref().ok().map(nvml::survey), driver, gpus }
    }

    fn answers(&self) -> Option<&Survey> {
        self.survey.as_ref()?.as_ref().ok()
    }

    fn version(&self) -> Option<&str> {
        self.driver.as_ref().map_or_else(|missing| &missing.module, |driver| &driver.version).as_deref()
    }

    fn described(&self) -> Vec<Described> {
        let open = devices::open_only(&self.gpus);
        let describe = |gpu: &Gpu| {
            let index = open.iter().position(|other| other == gpu);
            let state: GpuState =
                index.and_then(|index| self.answers()?.state_of(gpu, index)).cloned().unwrap_or_default();
            let model = state.model.or_else(|| gpu.model.clone());
            let by_model = || Some(rules::Gpu::named(model.as_deref()?).ok()?.capability?.to_string());
            Described {
                index,
                node: gpu.node().display().to_string(),
                open: gpu.is_open,
                uuid: state.uuid.or_else(|| gpu.uuid.clone()),
                compute_capability: state.capability.map(dotted).or_else(by_model),
                model,
                mode: state.mode,
                mig: state.has_mig,
                memory_bytes: state.memory_total,
                processes: state.compute_processes,
            }
        };
        self.gpus.iter().map(describe).collect()
    }

    pub fn report(&self, report: &mut Report) {
        self.report_driver(report);
        let described = self.described();
        for gpu in &described {
            report.row(gpu.index.map_or_else(|| "GPU".into(), |index| format!("GPU {index}")), gpu.summary());
            if gpu.mode == Some(ComputeMode::Prohibited) {
                let cause = format!("{} is in prohibited compute mode, and runs nothing", gpu.node);
                report.problem("GPU", cause, "ask an administrator to run `nvidia-smi --compute-mode=DEFAULT`");
            }
        }
        if described.is_empty() {
            report.row("GPU", "none found");
        }
        report.fact("gpus", json!(described));

        let allocation = Allocation::find(&self.gpus);
        report.row("allocation", allocation.to_string());
        if let Some(fault) = &allocation.fault {
            report.problem_from("allocation", fault.clone(), "");
        }
        match &allocation.job {
            Some(job) if allocation.grant == Grant::NoGpu && !self.gpus.is_empty() => {
                let fix = format!("ask for one with {}", job.scheduler.option_for_one_gpu());
                report.problem("allocation", format!("{job} has none of this node's GPUs"), fix);
            }
            None if !self.gpus.is_empty() && self.gpus.iter().all(|gpu| !gpu.is_open) => report.problem(
                "allocation",
                "you may open none of this node's GPUs",
                "run inside a job that asks for one, or join the group that owns /dev/nvidia0",
            ),
            _ => {}
        }
        let names: Vec<&str> = allocation.devices.iter().map(|device| device.name.as_str()).collect();
        let job = allocation.job.as_ref().map(ToString::to_string);
        report.fact("allocation", json!({"job": job, "gpus": names, "source": allocation.to_string()}));
    }

    fn report_driver(&self, report: &mut Report) {
        let by_version = || {
            let offer = self.version()?.parse::<DriverVersion>().ok()?.offer();
            (!offer.is_lower_bound).then(|| offer.cuda.to_string())
        };
        let cuda = self.answers().and_then(|survey| survey.cuda).map(dotted).or_else(by_version);
        let driver = match &self.driver {
            Ok(driver) => driver,
            Err(missing) => {
                match self.gpus.is_empty() && missing.module.is_none() {
                    true => report.row("driver", "no NVIDIA driver; jobs run without a GPU"),
                    false => report.problem("driver", missing.cause(), missing.remedy()),
                }
                return report.fact("driver", json!({"found": false, "version": self.version(), "cuda": cuda}));
            }
        };
        report.row("driver", driver.to_string());
        report.row("CUDA", cuda.as_deref().unwrap_or("unknown"));
        if let Some((cause, remedy)) = missing_node(&self.gpus) {
            report.problem("driver", cause, remedy);
        }
        if let Some(Err(error)) = self.survey.as_ref().filter(|_| self.gpus.iter().any(|gpu| gpu.is_open)) {
            let fix = "if nvidia-smi fails on this node too, ask an administrator to repair the driver";
            report.problem("driver", message!("the GPUs' modes are unknown").because(error).text, fix);
        }
        let libraries: Vec<String> =
            driver.libraries.iter().map(|library| library.path.display().to_string()).collect();
        report.fact(
            "driver",
            json!({
                "found": true,
                "version": driver.version,
                "cuda": cuda,
                "directory": driver.directory.display().to_string(),
                "source": driver.origin.to_string(),
                "libraries": libraries,
            }),
        );
    }

    /// Entries of several nodes can be appended to one file.
    pub fn as_target(&self, name: String) -> Result<String> {
        const HINT: &str = "run it on a GPU node, as in `srun --gres=gpu:1 gpurun doctor --target NAME`";
        let driver = self.version().context("this node has no NVIDIA driver").hint(HINT)?.to_owned();
        let mut kinds: Vec<(String, Option<String>)> = (self.described().into_iter())
            .filter_map(|gpu| Some((gpu.model.or_else(|| gpu.compute_capability.clone())?, gpu.compute_capability)))
            .collect();
        kinds.sort();
        kinds.dedup_by(|later, earlier| later.0 == earlier.0);
        let (gpu, compute_capability) = match &kinds[..] {
            [] => bail!(message!("this node shows no GPU model").hint(HINT)),
            [(model, capability)] => (model.as_str().into(), capability.clone()),
            several => (several.iter().map(|(model, _)| model.as_str()).collect::<Vec<_>>().into(), None),
        };
        let partition = variables::unprefixed("SLURM_JOB_PARTITION").and_then(|name| name.into_string().ok());
        let partition = partition.filter(|name| !name.is_empty());
        let target = Target { name, driver, gpu, compute_capability, architecture: std::env::consts::ARCH, partition };
        Ok(format!("[[target]]\n{}", toml::to_string(&target)?))
    }
}

impl Described {
    fn summary(&self) -> String {
        let mode = self.mode.map(|mode| match mode {
            ComputeMode::Default => "default mode",
            ComputeMode::Exclusive => "exclusive mode",
            ComputeMode::Prohibited => "prohibited mode",
        });
        let parts = [
            Some(self.model.clone().unwrap_or_else(|| "unknown model".into())),
            self.compute_capability.as_ref().map(|capability| format!("compute capability {capability}")),
            self.memory_bytes.map(|bytes| format!("{} GiB", bytes.div_ceil(1 << 30))),
            mode.map(str::to_owned),
            self.mig.then(|| "MIG".into()),
            self.processes.filter(|&count| count > 0).map(|_| "in use".into()),
            Some(if self.open { self.node.clone() } else { format!("{} (not open to this job)", self.node) }),
        ];
        parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
    }
}

fn dotted((major, minor): (u32, u32)) -> String {
    format!("{major}.{minor}")
}
