//! This process's place among the job's ranks on this node.

use super::Variables;

/// Each launcher's variables for the local rank and the local size.
const LAUNCHERS: [(&str, &[&str]); 8] = [
    ("OMPI_COMM_WORLD_LOCAL_RANK", &["OMPI_COMM_WORLD_LOCAL_SIZE"]),
    ("MPI_LOCALRANKID", &["MPI_LOCALNRANKS"]),
    ("MV2_COMM_WORLD_LOCAL_RANK", &["MV2_COMM_WORLD_LOCAL_SIZE"]),
    ("PALS_LOCAL_RANKID", &["PALS_LOCAL_SIZE", "PMI_LOCAL_SIZE"]),
    ("PMI_LOCAL_RANK", &["PMI_LOCAL_SIZE"]),
    ("JSM_NAMESPACE_LOCAL_RANK", &["JSM_NAMESPACE_LOCAL_SIZE"]),
    ("LOCAL_RANK", &["LOCAL_WORLD_SIZE"]),
    ("FLUX_TASK_LOCAL_ID", &["FLUX_TASK_LOCAL_COUNT"]),
];

/// The default is a process that no launcher started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LocalRank {
    pub index: usize,
    pub size: Option<usize>,
}

impl LocalRank {
    /// Slurm comes last: under `mpirun` in a batch job, its rank is 0 for every process.
    pub fn read(variables: &Variables) -> LocalRank {
        let from_launcher = LocalRank::from_launcher(variables).map(|(_, rank)| rank);
        from_launcher.or_else(|| LocalRank::from_slurm(variables)).unwrap_or_default()
    }

    /// With the name of the variable that gave the index.
    pub fn from_launcher(variables: &Variables) -> Option<(&'static str, LocalRank)> {
        LAUNCHERS.into_iter().find_map(|(name, sizes)| {
            let size = sizes.iter().find_map(|size| variables.number(size));
            Some((name, LocalRank { index: variables.number(name)?, size }))
        })
    }

    pub fn from_slurm(variables: &Variables) -> Option<LocalRank> {
        Some(LocalRank { index: variables.number("SLURM_LOCALID")?, size: slurm_size(variables) })
    }
}

/// This node's entry in a list such as `2(x3),1`.
fn slurm_size(variables: &Variables) -> Option<usize> {
    let mut node = variables.number("SLURM_NODEID").unwrap_or(0);
    for group in variables.text("SLURM_STEP_TASKS_PER_NODE")?.split(',') {
        let (tasks, nodes) = group.trim_end_matches(')').split_once("(x").unwrap_or((group, "1"));
        match node.checked_sub(nodes.parse().ok()?) {
            Some(later) => node = later,
            None => return tasks.parse().ok(),
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_launchers_rank_beats_slurms() {
        let cases = [
            ("", 0, None),
            ("SLURM_LOCALID=0 OMPI_COMM_WORLD_LOCAL_RANK=3 OMPI_COMM_WORLD_LOCAL_SIZE=4", 3, Some(4)),
            ("SLURM_LOCALID=0 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2", 1, Some(2)),
            ("PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=4", 1, Some(4)),
            ("PALS_LOCAL_RANKID=1 PMI_LOCAL_SIZE=4", 1, Some(4)),
            ("SLURM_LOCALID=1 SLURM_STEP_TASKS_PER_NODE=x", 1, None),
            ("SLURM_LOCALID=0 SLURM_NODEID=0 SLURM_STEP_TASKS_PER_NODE=4", 0, Some(4)),
            ("SLURM_LOCALID=0 SLURM_NODEID=1 SLURM_STEP_TASKS_PER_NODE=2", 0, None),
            ("SLURM_LOCALID=0 FLUX_TASK_LOCAL_ID=2", 2, None),
            ("SLURM_LOCALID=1 SLURM_NODEID=2 SLURM_STEP_TASKS_PER_NODE=2(x3),1", 1, Some(2)),
            ("SLURM_LOCALID=0 SLURM_NODEID=3 SLURM_STEP_TASKS_PER_NODE=2(x3),1", 0, Some(1)),
            ("SLURM_LOCALID=0 SLURM_NODEID=4 SLURM_STEP_TASKS_PER_NODE=2(x3),1", 0, None),
        ];
        for (words, index, size) in cases {
            assert_eq!(LocalRank::read(&Variables::from_words(words)), LocalRank { index, size }, "{words}");
        }
    }
}
