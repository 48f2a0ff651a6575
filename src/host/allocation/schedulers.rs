//! How each scheduler names a job, and the job's GPUs when `CUDA_VISIBLE_DEVICES` does not.

use std::fmt::{self, Display};
use std::path::Path;

use super::Variables;
use crate::format::text;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scheduler {
    Slurm,
    Lsf,
    Pbs,
    Torque,
    GridEngine,
    HtCondor,
    Flux,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Job {
    pub scheduler: Scheduler,
    pub id: Option<String>,
}

/// What the scheduler says about the job's GPUs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Statement {
    /// Indices among all of the node's GPUs, or UUIDs, and the variable that gave them.
    These(Vec<String>, String),
    /// Only how many.
    Count(usize),
    NoGpu,
    Silent,
}

impl Job {
    /// Flux and HTCondor often run inside another scheduler's job, so they come first.
    pub fn read(variables: &Variables) -> Option<Job> {
        let with_id = |scheduler, name| Some(Job { scheduler, id: Some(variables.text(name)?.to_owned()) });
        let is_condor = ["_CONDOR_JOB_AD", "_CONDOR_AssignedGPUs"].iter().any(|name| variables.get(name).is_some());
        let pbs = if variables.get("PBS_GPUFILE").is_some() { Scheduler::Torque } else { Scheduler::Pbs };
        let is_grid_engine = variables.names().any(|name| name.starts_with("SGE_"));
        with_id(Scheduler::Flux, "FLUX_JOB_ID")
            .or_else(|| is_condor.then_some(Job { scheduler: Scheduler::HtCondor, id: None }))
            .or_else(|| with_id(Scheduler::Slurm, "SLURM_JOB_ID"))
            .or_else(|| with_id(Scheduler::Slurm, "SLURM_JOBID"))
            .or_else(|| with_id(Scheduler::Lsf, "LSB_JOBID"))
            .or_else(|| with_id(pbs, "PBS_JOBID"))
            .or_else(|| with_id(Scheduler::GridEngine, "JOB_ID").filter(|_| is_grid_engine))
    }

    pub fn statement(&self, variables: &Variables, host: &str) -> Statement {
        let listed = |name: &str| {
            let items = variables.text(name)?.split([',', ' ']).filter(|item| !item.is_empty());
            Some(Statement::These(items.map(without_label).collect(), name.to_owned()))
        };
        let statement = match self.scheduler {
            Scheduler::Slurm => Some(super::slurm::statement(variables, listed)),
            Scheduler::Lsf => listed("CUDA_VISIBLE_DEVICES_ORIG"),
            Scheduler::Torque => variables.get("PBS_GPUFILE").and_then(|file| torque(file.as_ref(), host)),
            Scheduler::GridEngine => variables.names().filter(|name| is_gpu_resource(name)).find_map(listed),
            Scheduler::HtCondor => listed("_CONDOR_AssignedGPUs"),
            Scheduler::Pbs | Scheduler::Flux => None,
        };
        statement.unwrap_or(Statement::Silent)
    }
}

fn torque(file: &Path, host: &str) -> Option<Statement> {
    let short = |name: &str| name.split('.').next().unwrap_or(name).to_ascii_lowercase();
    let text = text::read(file).ok()?;
    let lines = text.lines().filter_map(|line| line.trim().rsplit_once("-gpu"));
    let ours: Vec<String> =
        lines.filter(|(node, _)| short(node) == short(host)).map(|(_, index)| index.into()).collect();
    Some(if ours.is_empty() { Statement::NoGpu } else { Statement::These(ours, "PBS_GPUFILE".into()) })
}

/// The site names the resource: `gpu`, `gpu_card`, `ngpus`, `cuda`. A `TASK_` variant splits the same GPUs by task.
fn is_gpu_resource(variable: &str) -> bool {
    variable.strip_prefix("SGE_HGR_").map(str::to_ascii_lowercase).is_some_and(|resource| {
        let is_about_memory = resource.contains("mem") || resource.contains("ram");
        (resource.contains("gpu") || resource.contains("cuda")) && !resource.starts_with("task_") && !is_about_memory
    })
}

/// `CUDA1` and `gpu1` are GPU 1.
fn without_label(item: &str) -> String {
    let number = item.trim_start_matches(|character: char| character.is_ascii_alphabetic() || character == '_');
    if !number.is_empty() && number.bytes().all(|byte| byte.is_ascii_digit()) { number } else { item }.to_owned()
}

impl Scheduler {
    pub fn option_for_one_gpu(self) -> &'static str {
        match self {
            Scheduler::Slurm => "--gres=gpu:1",
            Scheduler::Lsf => "-gpu num=1",
            Scheduler::Pbs => "-l select=1:ngpus=1",
            Scheduler::Torque => "-l nodes=1:gpus=1",
            Scheduler::GridEngine => "-l gpu=1",
            Scheduler::HtCondor => "request_gpus = 1",
            Scheduler::Flux => "--gpus-per-task=1",
        }
    }
}

impl Display for Job {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let scheduler = match self.scheduler {
            Scheduler::Slurm => "Slurm",
            Scheduler::Lsf => "LSF",
            Scheduler::Pbs => "PBS",
            Scheduler::Torque => "Torque",
            Scheduler::GridEngine => "Grid Engine",
            Scheduler::HtCondor => "HTCondor",
            Scheduler::Flux => "Flux",
        };
        match &self.id {
            Some(id) => write!(formatter, "{scheduler} job {id}"),
            None => write!(formatter, "the {scheduler} job"),
        }
    }
}
