//! Narrows the allocation by `--gpus` and `--gpu-per-rank`. Nothing here reaches outside what the job was granted.

use std::ffi::OsString;

use anyhow::{Result, bail, ensure};

use crate::host::allocation::visible::{self, Device};
use crate::host::allocation::{self, Allocation, BUS_ORDER, DEVICE_ORDER, Grant, LocalRank, Order, VISIBLE_DEVICES};
use crate::host::devices::Gpu;
use crate::host::nvml::{ComputeMode, GpuState, Survey};
use crate::report::{Message, message};
use crate::request::gpu::{NVIDIA_VISIBLE_DEVICES, Selection};
use crate::request::settings::gpu::WithoutGrant;
use crate::request::{GpuRequest, Persona};

pub struct Chooser<'a> {
    pub request: &'a GpuRequest,
    pub without_grant: WithoutGrant,
    pub allocation: &'a Allocation,
    /// Those that open.
    pub gpus: &'a [Gpu],
    pub rank: LocalRank,
}

#[derive(Default)]
pub struct Choice {
    pub devices: Vec<Device>,
    /// What `CUDA_VISIBLE_DEVICES` must be, if anything.
    value: Option<OsString>,
    /// The job sees no GPU because it asked the scheduler for none.
    pub is_withheld: bool,
    /// `devices` are only candidates, of which this many must be found idle and claimed.
    pub idle: Option<usize>,
    /// The node's ranks outnumber its GPUs, of which it has this many.
    pub crowded: Option<usize>,
    /// `NVIDIA_VISIBLE_DEVICES` would have left fewer.
    pub ignores_nvidia_variable: bool,
}

impl Choice {
    fn narrow(&mut self, devices: Vec<Device>) {
        self.value = Some(allocation::list(&devices).into());
        self.devices = devices;
    }

    pub fn hides_every_gpu(&self) -> bool {
        self.value.as_ref().and_then(|value| value.to_str()).is_some_and(visible::means_none)
    }

    pub fn variables(&self, allocation: &Allocation) -> Vec<(OsString, Option<OsString>)> {
        // Indices that gpurun made up count in PCI order. Those taken from the variable count as they did there.
        let is_ours =
            self.value.is_some() && !self.devices.is_empty() && !matches!(allocation.grant, Grant::Visible(_));
        let given = allocation.variables.get(DEVICE_ORDER).map(OsString::from);
        let order = if is_ours || allocation.order == Order::Scheduler { Some(BUS_ORDER.into()) } else { given };
        // Where the order decides which card a number means, the image must not change it.
        let order = (order.is_some() || allocation.order != Order::Same).then(|| (DEVICE_ORDER.into(), order));
        let is_decided = self.value.is_some() || allocation.grant == Grant::Confined;
        is_decided.then(|| (VISIBLE_DEVICES.into(), self.value.clone())).into_iter().chain(order).collect()
    }
}

impl Chooser<'_> {
    pub fn choose(&self) -> Result<Choice> {
        let (selection, one_per_rank) = (self.request.selection.as_ref(), self.request.one_per_rank);
        let mut choice = self.granted(selection);
        let is_narrowed = one_per_rank || matches!(selection, Some(Selection::These(_) | Selection::Idle(_)));
        if is_narrowed && selection != Some(&Selection::None) {
            self.require_known_gpus(&choice)?;
        }
        match selection {
            Some(Selection::None) => choice.narrow(Vec::new()),
            // Every rank picks for itself, and the claims keep the picks apart.
            Some(&Selection::Idle(count)) => choice.idle = Some(if one_per_rank { 1 } else { count }),
            Some(Selection::These(items)) => {
                choice.narrow(self.pick_named(&choice.devices, items)?);
                self.share_out(&mut choice);
            }
            Some(Selection::All) | None => self.share_out(&mut choice),
        }
        choice.ignores_nvidia_variable = match &self.request.ignored {
            Some(Selection::These(items)) => items.len() < choice.devices.len(),
            Some(Selection::None) => !choice.devices.is_empty(),
            _ => false,
        };
        Ok(choice)
    }

    fn granted(&self, selection: Option<&Selection>) -> Choice {
        let allocation = self.allocation;
        let mut choice = Choice { devices: allocation.devices.clone(), ..Choice::default() };
        // Apptainer selects no GPU and sets no variable.
        let is_plain_singularity =
            self.request.persona == Persona::Singularity && selection.is_none() && !self.request.one_per_rank;
        let is_lifted =
            is_plain_singularity || selection == Some(&Selection::All) || self.without_grant == WithoutGrant::All;
        match &allocation.grant {
            Grant::Visible(value) => choice.value = Some(value.clone()),
            Grant::Listed(_) if !is_plain_singularity || allocation.ancestor.is_some() => {
                choice.narrow(allocation.devices.clone())
            }
            Grant::NoGpu if is_lifted => choice.devices = (0..self.gpus.len()).map(Device::numbered).collect(),
            Grant::NoGpu => {
                choice.narrow(Vec::new());
                choice.is_withheld = true;
            }
            Grant::Listed(_) | Grant::Confined | Grant::Unnamed(_) | Grant::Unreserved => {}
        }
        choice
    }

    fn require_known_gpus(&self, choice: &Choice) -> Result<()> {
        let allocation = self.allocation;
        ensure!(
            !matches!(allocation.grant, Grant::Unnamed(_)),
            message!("cannot choose among the job's GPUs: it has {allocation}").hint(format!(
                "leave out --gpu-bind=none, so that Slurm \
             sets {VISIBLE_DEVICES}"
            ))
        );
        ensure!(
            allocation.order != Order::Unknown || !matches!(self.request.selection, Some(Selection::Idle(_))),
            message!(
                "cannot find an idle GPU: this node's differ, and gpurun cannot tell which {VISIBLE_DEVICES} means"
            )
            .hint(format!("set {DEVICE_ORDER}={BUS_ORDER}"))
        );
        if choice.devices.is_empty() {
            let hint = match (&allocation.job, &allocation.grant) {
                (Some(job), _) => format!("ask for one with {}", job.scheduler.option_for_one_gpu()),
                (None, Grant::Visible(_)) => format!("unset {VISIBLE_DEVICES}"),
                (None, _) => "`gpurun doctor` shows what this node has".into(),
            };
            bail!(message!("there is no GPU to choose ({allocation})").hint(hint));
        }
        Ok(())
    }

    /// A number counts within the allocation, so that a script means the same with and without device cgroups.
    fn pick_named(&self, granted: &[Device], items: &[String]) -> Result<Vec<Device>> {
        let is_reserved = self.allocation.grant != Grant::Unreserved;
        // The variable counts as nvidia-smi does, and scripts copy it from the scheduler's list.
        let by_index =
            |item: &String| item.parse().ok().map(|index| granted.iter().find(|device| device.index == Some(index)));
        let is_by_index =
            self.request.is_from_variable && items.iter().filter_map(by_index).all(|found| found.is_some());
        let source = if self.request.is_from_variable { NVIDIA_VISIBLE_DEVICES } else { "--gpus" };
        let mut picked: Vec<Device> = Vec::new();
        for item in items {
            let is_granted = |named: &Device| {
                let is_same = |device: &Device| {
                    device == named || (named.index.is_some() && device.index == named.index && !device.is_mig())
                };
                !is_reserved || granted.iter().any(is_same)
            };
            let device = match item.parse::<usize>() {
                Ok(_) if is_by_index => by_index(item).flatten().cloned(),
                Ok(place) => granted.get(place).cloned(),
                Err(_) => visible::read_entry(item, self.gpus).filter(is_granted),
            };
            let device = device.ok_or_else(|| {
                let (problem, last) =
                    (if is_reserved { "is outside the allocation" } else { "does not exist" }, granted.len() - 1);
                message!("{source} names GPU {item}, which {problem} ({})", self.allocation)
                    .hint(format!("{source} counts those from 0 to {last}"))
            })?;
            ensure!(!picked.contains(&device), message!("{source} names GPU {item} twice").hint("name each GPU once"));
            picked.push(device);
        }
        Ok(picked)
    }

    /// The candidates in the order in which to try them, each with what shows that it is not idle.
    pub fn by_idleness(&self, choice: &Choice, survey: Option<&Survey>) -> Vec<(Device, Option<String>)> {
        let mut candidates: Vec<&Device> = choice.devices.iter().collect();
        // Of several idle GPUs, leave the one that drives a display for last.
        candidates.sort_by_key(|device| {
            self.state(device, survey).and_then(|state| state.memory_used).map(|used| used >> 28)
        });
        candidates.into_iter().map(|device| (device.clone(), self.obstacle(device, survey))).collect()
    }

    /// Narrows the candidates to those that were claimed. `passed_over` says what was wrong with the others.
    pub fn settle(&self, choice: &mut Choice, mut picked: Vec<Device>, passed_over: &[String]) -> Result<()> {
        let count = choice.idle.take().unwrap_or_default();
        if picked.len() < count {
            let causes: String = passed_over.iter().map(|cause| format!("\n{cause}")).collect();
            bail!(
                message!(
                    "--gpus auto needs {count} idle GPU{}, and found {} among {}{causes}",
                    if count == 1 { "" } else { "s" },
                    picked.len(),
                    choice.devices.len()
                )
                .hint(
                    "wait or ask for fewer, or \
                 name GPUs to share, as in --gpus 0"
                )
            );
        }
        picked.sort_by_key(|device| device.index);
        choice.narrow(picked);
        Ok(())
    }

    /// Applies `--gpu-per-rank`.
    fn share_out(&self, choice: &mut Choice) {
        let (count, rank) = (choice.devices.len(), self.rank);
        if count == 0 {
            return;
        }
        // With a GPU bound to each task, a rank sees fewer than the step has.
        let is_slurms = choice.value.as_deref() == self.allocation.variables.get(VISIBLE_DEVICES);
        let on_node = self
            .allocation
            .variables
            .number("SLURM_GPUS_ON_NODE")
            .filter(|_| is_slurms)
            .map_or(count, |all| all.max(count));
        if self.request.one_per_rank {
            choice.narrow(vec![choice.devices[rank.index % count].clone()]);
        }
        // Asking the driver is slow, so unless it was told to share, only the first rank too many does.
        let is_surplus = match self.request.one_per_rank {
            true => rank.index >= on_node || rank.size.is_some_and(|size| rank.index + on_node < size),
            false => rank.index == on_node,
        };
        choice.crowded = is_surplus.then_some(on_node);
    }

    /// The warning for ranks that will fight over a GPU that takes one process.
    pub fn crowding(&self, choice: &Choice, survey: Option<&Survey>) -> Option<Message> {
        let is_exclusive =
            |it: &&Device| self.state(it, survey).is_some_and(|state| state.mode == Some(ComputeMode::Exclusive));
        let (on_node, Device { name, .. }) = (choice.crowded?, choice.devices.iter().find(is_exclusive)?);
        let cause = message!(
            "several ranks would share GPU {name}, which is in exclusive compute mode and takes one process at a time"
        );
        Some(cause.hint(format!("start no more than {on_node} per node, ask for more GPUs, or use MPS")))
    }

    fn obstacle(&self, device: &Device, survey: Option<&Survey>) -> Option<String> {
        if let Some(state) = self.state(device, survey) {
            return obstacle(state);
        }
        // Some sites make more device nodes than they have GPUs.
        let is_spare = device.index.is_some_and(|index| self.gpus[index].bus.is_none());
        (is_spare && self.gpus.iter().any(|gpu| gpu.bus.is_some())).then(|| "is only a device node".into())
    }

    fn state<'s>(&self, device: &Device, survey: Option<&'s Survey>) -> Option<&'s GpuState> {
        let index = device.index.filter(|_| !device.is_mig())?;
        survey?.state_of(self.gpus.get(index)?, index)
    }
}

/// Why a GPU is not idle. Processes in other containers may not be listed, but their memory and load show.
fn obstacle(state: &GpuState) -> Option<String> {
    let used = state.memory_used.unwrap_or(0);
    match state.compute_processes {
        _ if state.mode == Some(ComputeMode::Prohibited) => Some("is in prohibited compute mode".into()),
        _ if state.has_mig => Some("is split into MIG instances".into()),
        Some(1) => Some("runs a process".into()),
        Some(count @ 2..) => Some(format!("runs {count} processes")),
        _ if used > (state.memory_total.unwrap_or(0) / 10).max(1 << 30) => {
            Some(format!("has {} MiB in use", used >> 20))
        }
        _ => state.percent_busy.filter(|&percent| percent >= 50).map(|percent| format!("is {percent}% busy")),
    }
}
