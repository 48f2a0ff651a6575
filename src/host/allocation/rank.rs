//! This process's place among the job's ranks on this node.

use super::Variables;

/// The variables for the local rank and the local size. Slurm comes last: under `mpirun` in a batch job, its rank is 0
/// for every process.
const LAUNCHERS: [(&str, Option<&str>); 8] = [
    ("OMPI_COMM_WORLD_LOCAL_RANK", Some("OMPI_COMM_WORLD_LOCAL_SIZE")),
    ("MPI_LOCALRANKID", Some("MPI_LOCALNRANKS")),
    ("MV2_COMM_WORLD_LOCAL_RANK", Some("MV2_COMM_WORLD_LOCAL_SIZE")),
    ("PALS_LOCAL_RANKID", Some("PMI_LOCAL_SIZE")),
    ("PMI_LOCAL_RANK", Some("PMI_LOCAL_SIZE")),
    ("JSM_NAMESPACE_LOCAL_RANK", Some("JSM_NAMESPACE_LOCAL_SIZE")),
    ("LOCAL_RANK", Some("LOCAL_WORLD_SIZE")),
    ("FLUX_TASK_LOCAL_ID", None),
];

/// The default is a process that no launcher started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LocalRank {
    pub index: usize,
    pub size: Option<usize>,
}

impl LocalRank {
    pub fn read(variables: &Variables) -> LocalRank {
        let from_launcher = LAUNCHERS.into_iter().find_map(|(index, size)| {
            Some(LocalRank { index: variables.number(index)?, size: size.and_then(|size| variables.number(size)) })
        });
        let from_slurm = || Some(LocalRank { index: variables.number("SLURM_LOCALID")?, size: slurm_size(variables) });
        from_launcher.or_else(from_slurm).unwrap_or_default()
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
