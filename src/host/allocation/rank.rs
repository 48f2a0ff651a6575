//! This process's place among the job's ranks on this node.

use super::Variables;

const SLURM_RANK: &str = "SLURM_LOCALID";
const TORCHRUN_RANK: &str = "LOCAL_RANK";
/// Each launcher's variables for the local rank and the local size.
const LAUNCHERS: [(&str, &[&str]); 8] = [
    ("OMPI_COMM_WORLD_LOCAL_RANK", &["OMPI_COMM_WORLD_LOCAL_SIZE"]),
    ("MPI_LOCALRANKID", &["MPI_LOCALNRANKS"]),
    ("MV2_COMM_WORLD_LOCAL_RANK", &["MV2_COMM_WORLD_LOCAL_SIZE"]),
    ("PALS_LOCAL_RANKID", &["PALS_LOCAL_SIZE", "PMI_LOCAL_SIZE"]),
    ("PMI_LOCAL_RANK", &["PMI_LOCAL_SIZE"]),
    ("JSM_NAMESPACE_LOCAL_RANK", &["JSM_NAMESPACE_LOCAL_SIZE"]),
    (TORCHRUN_RANK, &["LOCAL_WORLD_SIZE"]),
    ("FLUX_TASK_LOCAL_ID", &["FLUX_TASK_LOCAL_COUNT"]),
];

/// The default is a process that no launcher started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LocalRank {
    pub index: usize,
    pub size: Option<usize>,
}

impl LocalRank {
    /// The rank that the innermost launcher gave. `ancestors` are their variables, the parent's first.
    pub fn read(variables: &Variables, ancestors: impl Iterator<Item = Variables>) -> LocalRank {
        let slurm = LocalRank::from_slurm(variables).map(|rank| (SLURM_RANK, rank));
        let mut candidates: Vec<(&str, LocalRank)> = LocalRank::from_launchers(variables).chain(slurm).collect();
        // Where the ancestors do not tell, torchrun runs under an MPI, and both run under Slurm.
        candidates.sort_by_key(|&(name, rank)| !(name == TORCHRUN_RANK && rank.size.is_some()));
        let mut ancestors = ancestors.fuse();
        while candidates.len() > 1 {
            let Some(theirs) = ancestors.next() else {
                // All came with the task, and Slurm has the last word on that: the others are the job script's.
                return slurm.map(|(_, rank)| rank).filter(|rank| rank.size > Some(1)).unwrap_or(candidates[0].1);
            };
            if let Some(&(_, rank)) = candidates.iter().find(|(name, _)| theirs.get(name) != variables.get(name)) {
                return rank;
            }
        }
        candidates.first().map(|&(_, rank)| rank).unwrap_or_default()
    }

    /// Each with the name of the variable that gave the index.
    pub fn from_launchers(variables: &Variables) -> impl Iterator<Item = (&'static str, LocalRank)> {
        LAUNCHERS.into_iter().filter_map(|(name, sizes)| {
            let size = sizes.iter().find_map(|size| variables.number(size));
            Some((name, LocalRank { index: variables.number(name)?, size }))
        })
    }

    pub fn from_slurm(variables: &Variables) -> Option<LocalRank> {
        Some(LocalRank { index: variables.number(SLURM_RANK)?, size: slurm_size(variables) })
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
            let found = LocalRank::read(&Variables::from_words(words), std::iter::empty());
            assert_eq!(found, LocalRank { index, size }, "{words}");
        }
    }

    #[test]
    fn the_innermost_launcher_gives_the_rank() {
        let (mpi, torch) = ("OMPI_COMM_WORLD_LOCAL_RANK=1", "LOCAL_RANK=2 LOCAL_WORLD_SIZE=4");
        let (batch, step) = ("SLURM_LOCALID=0", "SLURM_LOCALID=3 SLURM_STEP_TASKS_PER_NODE=4");
        // What each generation added, the outermost first.
        let cases: [(&[&str], usize); 8] = [
            (&[batch, mpi, torch], 2),
            (&[batch, torch, mpi], 1),
            (&[batch, torch, mpi, "", ""], 1),
            (&[step, torch], 2),
            (&["LOCAL_RANK=0", mpi], 1),
            (&["", &format!("{mpi} {torch}")], 2),
            (&[&format!("{step} LOCAL_RANK=0"), ""], 3),
            (&[&format!("{batch} {mpi}")], 1),
        ];
        for (generations, expected) in cases {
            let mut lineage =
                (1..=generations.len()).rev().map(|count| Variables::from_words(&generations[..count].join(" ")));
            assert_eq!(LocalRank::read(&lineage.next().unwrap(), lineage).index, expected, "{generations:?}");
        }
    }
}
