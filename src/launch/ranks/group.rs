//! Which launches on this node belong together.

use std::hash::{DefaultHasher, Hash, Hasher};

use nix::unistd::{Pid, getegid, geteuid, gethostname};

use crate::launch::process::{self, Identity};
use crate::request::launch::Isolation;

/// Launches of other versions of the protocol never meet.
const PROTOCOL: u32 = 1;

/// Each launcher's variables for the local rank and the local size. Slurm's come after these, since a launcher that
/// runs inside a step leaves them the same for all its ranks.
const LAUNCHERS: [(&str, &str); 8] = [
    ("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    ("MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"),
    ("PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"),
    ("PMI_LOCAL_RANK", "PMI_LOCAL_SIZE"),
    ("JSM_NAMESPACE_LOCAL_RANK", "JSM_NAMESPACE_LOCAL_SIZE"),
    ("LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    ("FLUX_TASK_LOCAL_ID", "FLUX_TASK_LOCAL_COUNT"),
];

pub struct Group {
    pub key: u64,
    pub rank: u32,
    /// The number of ranks on this node, if the launcher tells.
    pub size: Option<usize>,
}

impl Group {
    /// `None` for a launch that has no peers on this node.
    pub fn of_this_process(isolation: &Isolation) -> Option<Group> {
        let has_peers = |(_, _, size): &(_, u32, Option<usize>)| *size != Some(1);
        let launched = LAUNCHERS.iter().find_map(|(rank, size)| from_launcher(rank, size));
        let step = from_slurm().filter(has_peers);
        // A wrapper script may copy the step's rank into a launcher's variable, and then only the step unites the ranks.
        let is_copy = |(_, rank, size): &(_, u32, _)| {
            step.as_ref().is_some_and(|step| step.1 == *rank && size_fits(*size, step.2))
        };
        let siblings =
            || (isolation.sharing == Some(true)).then(|| (Identity::of(Pid::parent()), std::process::id(), None));
        let (launcher, rank, size) = launched.filter(|it| !is_copy(it)).filter(has_peers).or(step).or_else(siblings)?;

        let mut hasher = DefaultHasher::new();
        (PROTOCOL, launcher, geteuid(), getegid(), isolation.is_fakeroot, gethostname().ok()).hash(&mut hasher);
        ["user", "pid"].map(namespace).hash(&mut hasher);
        ["SLURM_JOB_ID", "SLURM_STEP_ID", "SLURMD_NODENAME"].map(variable).hash(&mut hasher);
        Some(Group { key: hasher.finish(), rank, size })
    }
}

fn size_fits(launchers: Option<usize>, steps: Option<usize>) -> bool {
    launchers.is_none() || launchers == steps
}

/// Extends a key of volumes by the caller's view of the host, which a follower takes from its leader.
pub fn on_this_host(volumes: u64) -> u64 {
    let mut hasher = DefaultHasher::new();
    (volumes, namespace("mnt")).hash(&mut hasher);
    hasher.finish().max(1)
}

/// The launcher is the nearest ancestor without the rank's variable, whatever wrapper scripts lie between.
fn from_launcher(rank_name: &str, size_name: &str) -> Option<(Option<Identity>, u32, Option<usize>)> {
    let rank = variable(rank_name)?;
    let mut ancestors = std::iter::successors(Some(Pid::parent()), |&pid| process::parent(pid));
    let launcher = ancestors.find(|&pid| !process::has_variable(pid, rank_name, &rank)).and_then(Identity::of);
    Some((launcher, rank.parse().ok()?, variable(size_name).and_then(|size| size.parse().ok())))
}

fn from_slurm() -> Option<(Option<Identity>, u32, Option<usize>)> {
    // The batch script and the other steps with reserved ids have one task.
    variable("SLURM_STEP_ID")?.parse::<u32>().ok().filter(|&step| step < 0xffff_fff0)?;
    let size = || tasks_on_node(&variable("SLURM_STEP_TASKS_PER_NODE")?, variable("SLURM_NODEID")?.parse().ok()?);
    Some((None, variable("SLURM_LOCALID")?.parse().ok()?, size()))
}

/// Reads a list such as `2(x3),1`.
fn tasks_on_node(list: &str, mut node: usize) -> Option<usize> {
    for item in list.split(',') {
        let (tasks, repeats) = item.strip_suffix(')').and_then(|item| item.split_once("(x")).unwrap_or((item, "1"));
        match node.checked_sub(repeats.parse().ok()?) {
            Some(later) => node = later,
            None => return tasks.parse().ok(),
        }
    }
    None
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn namespace(kind: &str) -> Option<std::path::PathBuf> {
    std::fs::read_link(format!("/proc/self/ns/{kind}")).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_finds_its_count_in_slurms_list() {
        for (list, node, tasks) in
            [("4", 0, Some(4)), ("2(x3),1", 2, Some(2)), ("2(x3),1", 3, Some(1)), ("2", 1, None), ("x", 0, None)]
        {
            assert_eq!(tasks_on_node(list, node), tasks, "{list} at {node}");
        }
    }
}
