//! Tells one run of a job from every other, by what all of its ranks see on every node.
//!
//! An id alone does not: schedulers count from 1 again, clusters share a home, and a requeued job keeps its id. But a
//! login that was adopted into a job has nothing else, so the rest counts only where both sides know it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::schedulers::Scheduler;
use super::{Job, Variables};
use crate::format::{digest, text};

/// HTCondor's number for the universe in which the nodes of one job each have a process number.
const PARALLEL_UNIVERSE: &str = "11";

/// Each task of an array is a job of its own.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Run {
    pub id: String,
    /// How often the job was started before, as far as is known.
    restarts: usize,
    /// What differs between jobs with one id. They are hashes, since PBS's cookie is a secret.
    marks: BTreeMap<String, String>,
}

impl Run {
    /// Nextflow empties the environment before it starts the runtime, so the job may show only in an ancestor's.
    pub fn find() -> Option<Run> {
        let of_ancestors = || Variables::of_ancestors().find_map(|(_, theirs)| Run::read(&theirs));
        Run::read(&Variables::of_this_process()).or_else(of_ancestors)
    }

    fn read(variables: &Variables) -> Option<Run> {
        let run = |id: String, restarts: Option<&str>, marks: &[&str]| {
            let mark = |&name: &&str| Some((name.to_owned(), digest::sha256(variables.text(name)?)[..16].to_owned()));
            let restarts = restarts.and_then(|name| variables.number(name)).unwrap_or(0);
            Some(Run { id, restarts, marks: marks.iter().filter_map(mark).collect() })
        };
        let task = |name| variables.number(name).unwrap_or(0);
        // What Flux calls a job inside a batch is a step of it.
        if let Some(batch) = variables.text("FLUX_ENCLOSING_ID") {
            return run(format!("flux {batch}"), None, &[]);
        }
        let job = Job::read(variables)?;
        let id = job.id.unwrap_or_default();
        match job.scheduler {
            Scheduler::Slurm => run(
                format!("slurm {}", first_component(&id, variables)),
                Some("SLURM_RESTART_COUNT"),
                &["SLURM_CLUSTER_NAME", "SLURM_JOB_START_TIME", "SLURM_SUBMIT_HOST", "SLURM_SUBMIT_DIR"],
            ),
            // The file is named after the time of submission.
            Scheduler::Lsf => run(format!("lsf {id} {}", task("LSB_JOBINDEX")), None, &["LSB_JOBFILENAME"]),
            Scheduler::Pbs | Scheduler::Torque => run(format!("pbs {id}"), None, &["PBS_JOBCOOKIE"]),
            Scheduler::GridEngine => {
                run(format!("sge {id} {}", task("SGE_TASK_ID")), Some("RESTARTED"), &["SGE_CLUSTER_NAME", "SGE_CELL"])
            }
            Scheduler::Flux => run(format!("flux {id}"), None, &[]),
            Scheduler::HtCondor => of_job_ad(&text::read(variables.get("_CONDOR_JOB_AD")?.as_ref()).ok()?),
        }
    }

    /// Whether this launch belongs to the run in which `earlier` was read.
    pub fn is_part_of(&self, earlier: &Run) -> bool {
        let agrees = |(name, mark): (&String, &String)| earlier.marks.get(name).is_none_or(|theirs| theirs == mark);
        self.id == earlier.id && self.restarts <= earlier.restarts && self.marks.iter().all(agrees)
    }
}

/// Each component of a heterogeneous job has an id. A job that was submitted from one inherits the list.
fn first_component<'a>(id: &'a str, variables: &'a Variables) -> &'a str {
    let mut components = variables.names().filter(|name| name.starts_with("SLURM_JOB_ID_HET_GROUP_"));
    let is_component = components.any(|name| variables.text(name) == Some(id));
    variables.text("SLURM_JOB_ID_HET_GROUP_0").filter(|_| is_component).unwrap_or(id)
}

fn of_job_ad(ad: &str) -> Option<Run> {
    let value = |name: &str| {
        let mut pairs = ad.lines().filter_map(|line| line.split_once('='));
        pairs.find(|(key, _)| key.trim().eq_ignore_ascii_case(name)).map(|(_, value)| value.trim().trim_matches('"'))
    };
    // `SCHEDULER#CLUSTER.PROCESS#TIME`
    let id = value("GlobalJobId")?;
    let id = match id.split('#').collect::<Vec<_>>()[..] {
        [scheduler, number, time] if value("JobUniverse") == Some(PARALLEL_UNIVERSE) => {
            format!("{scheduler}#{}#{time}", number.split('.').next()?)
        }
        _ => id.to_owned(),
    };
    let restarts = value("NumShadowStarts").and_then(|count| count.parse().ok()).unwrap_or(0);
    Some(Run { id: format!("condor {id}"), restarts, marks: BTreeMap::new() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn steps_and_logins_belong_to_a_run_and_other_jobs_with_its_id_do_not() {
        let slurm = "SLURM_JOB_ID=7 SLURM_CLUSTER_NAME=a SLURM_JOB_START_TIME=100";
        let components = "SLURM_JOB_ID_HET_GROUP_0=7 SLURM_JOB_ID_HET_GROUP_1=8";
        let cases = [
            (slurm, &*format!("{slurm} SLURM_STEP_ID=3 SLURM_JOB_NAME=other"), true),
            (slurm, "SLURM_JOB_ID=7", true),
            ("SLURM_JOB_ID=7", slurm, true),
            (slurm, "SLURM_JOB_ID=8", false),
            (slurm, "SLURM_JOB_ID=7 SLURM_CLUSTER_NAME=b", false),
            (slurm, "SLURM_JOB_ID=7 SLURM_JOB_START_TIME=200", false),
            (slurm, "SLURM_JOB_ID=7 SLURM_RESTART_COUNT=1", false),
            ("SLURM_JOB_ID=7 SLURM_RESTART_COUNT=1", "SLURM_JOB_ID=7", true),
            ("SLURM_JOB_ID=7 SLURM_ARRAY_JOB_ID=7", "SLURM_JOB_ID=8 SLURM_ARRAY_JOB_ID=7", false),
            (slurm, &format!("SLURM_JOB_ID=8 {components}"), true),
            (slurm, &format!("SLURM_JOB_ID=9 {components}"), false),
            (slurm, "LSB_JOBID=7", false),
            ("LSB_JOBID=7 LSB_JOBINDEX=0", "LSB_JOBID=7", true),
            ("LSB_JOBID=7 LSB_JOBINDEX=1", "LSB_JOBID=7 LSB_JOBINDEX=2", false),
            ("LSB_JOBID=7 LSB_JOBFILENAME=100.7", "LSB_JOBID=7 LSB_JOBFILENAME=200.7", false),
            ("PBS_JOBID=7.a PBS_GPUFILE=f PBS_JOBCOOKIE=A", "PBS_JOBID=7.a PBS_JOBCOOKIE=A", true),
            ("PBS_JOBID=7.a PBS_JOBCOOKIE=A", "PBS_JOBID=7.a PBS_JOBCOOKIE=B", false),
            ("JOB_ID=7 SGE_TASK_ID=undefined", "JOB_ID=7 SGE_CELL=a RESTARTED=0", true),
            ("JOB_ID=7 SGE_TASK_ID=1", "JOB_ID=7 SGE_TASK_ID=2", false),
            ("JOB_ID=7 SGE_CELL=a", "JOB_ID=7 SGE_CELL=a RESTARTED=1", false),
            ("FLUX_ENCLOSING_ID=ƒ1", "FLUX_ENCLOSING_ID=ƒ1 FLUX_JOB_ID=ƒ2", true),
            ("FLUX_ENCLOSING_ID=ƒ1 FLUX_JOB_ID=ƒ2", "FLUX_ENCLOSING_ID=ƒ3 FLUX_JOB_ID=ƒ2", false),
            ("FLUX_JOB_ID=ƒ2", "FLUX_JOB_ID=ƒ2", true),
        ];
        let read = |words| Run::read(&Variables::from_words(words));
        for (first, second, expected) in cases {
            assert_eq!(read(second).unwrap().is_part_of(&read(first).unwrap()), expected, "{first}, then {second}");
        }
        assert_eq!(read("JOB_ID=7"), None);
    }

    #[test]
    fn htcondor_names_the_run_in_its_job_ad() {
        let read = |process: u8, universe: u8, starts: u8| {
            let id = format!("GlobalJobId = \"a.example#19.{process}#1286911040\"");
            of_job_ad(&format!("{id}\nJobUniverse = {universe}\nNumShadowStarts = {starts}\n")).unwrap()
        };
        assert!(read(0, 5, 1).is_part_of(&read(0, 5, 1)) && read(1, 11, 1).is_part_of(&read(0, 11, 1)));
        assert!(!read(1, 5, 1).is_part_of(&read(0, 5, 1)) && !read(0, 5, 2).is_part_of(&read(0, 5, 1)));
    }
}
