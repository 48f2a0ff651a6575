//! Each of Slurm's signals reaches the job exactly once, and the image is still there for its checkpoint.

use super::slurm::*;
use crate::support::*;

on_both_clusters!(
    scancel_signals_reach_whom_they_name_once,
    cancelling_gives_one_term,
    the_time_limit_gives_only_slurms_own_terms,
    a_suspended_job_resumes_with_its_image,
    sigkill_leaves_nothing,
    a_container_with_its_own_pids_gets_signals_once,
);

/// Not a descendant of the batch script, so it gets none of its signals. It would answer SIGTERM by killing the step.
const DETACHED_SRUN: &str = "setsid -f srun";

/// A batch job whose script is a probe in a container, beside a step of two more.
struct Probes<'a> {
    cluster: &'a Cluster,
    scratch: &'a Scratch,
    job: String,
}

impl<'a> Probes<'a> {
    fn start(cluster: &'a Cluster, scratch: &'a Scratch, srun: &str, options: &str) -> Self {
        let script = format!(
            "#!/bin/bash
            {srun} gpurun {options} $SIF signal-probe step &
            exec gpurun {options} $SIF signal-probe batch"
        );
        scratch.write("job", script);
        let submitted = cluster.bash(scratch, "sbatch --parsable -N1 -n2 -t10 -o log job").run();
        let probes = Probes { cluster, scratch, job: submitted.succeeds().stdout.trim().into() };
        probes.expect("ready", "ready");
        probes
    }

    fn slurm(&self, script: &str) {
        self.cluster.bash(self.scratch, script).env("JOB", &self.job).run().succeeds();
    }

    fn scontrol(&self, arguments: &[&str]) {
        self.cluster.as_root(self.scratch).arg("scontrol").args(arguments).run().succeeds();
    }

    /// Waits until the logs are as long as expected, and compares them. Slurm puts SIGCONT before other signals.
    #[track_caller]
    fn expect(&self, batch: &str, step: &str) {
        let log = |name| {
            let text = std::fs::read_to_string(self.scratch.path(name)).unwrap_or_default();
            text.lines().filter(|line| !["CONT", "CHLD"].contains(line)).collect::<Vec<_>>().join(" ")
        };
        let logs = || ["batch.0", "step.0", "step.1"].map(log);
        let expected = [batch, step, step];
        wait_until(&format!("the logs are {expected:?}"), || {
            logs().iter().zip(expected).all(|(log, expected)| log.len() >= expected.len())
        });
        assert_eq!(logs(), expected, "{}", self.scratch.read("log"));
    }

    /// The step ends first, because the end of the batch script would cancel it.
    #[track_caller]
    fn stop(&self, batch: &str, step: &str) {
        self.expect(batch, step);
        self.slurm(
            "touch step.stop; while squeue -hs -j $JOB -o %i | grep -qF $JOB.0; do sleep 0.05; done; touch batch.stop",
        );
        self.end(batch, step);
    }

    /// A signal that came twice shows at the latest here.
    #[track_caller]
    fn end(&self, batch: &str, step: &str) {
        self.slurm("await has_ended $JOB");
        self.expect(batch, step);
        nothing_is_left(self.scratch);
    }
}

fn send_each_kind_of_signal(cluster: &Cluster, scratch: &Scratch, options: &str) {
    // --full goes to the batch script's process group, and reaches the step when srun passes it on.
    let probes = Probes::start(cluster, scratch, "srun", options);
    probes.slurm("scancel --signal=HUP $JOB");
    probes.expect("ready", "ready HUP");
    probes.slurm("scancel --batch --signal=USR2 $JOB");
    probes.expect("ready USR2", "ready HUP");
    probes.slurm("scancel --full --signal=USR1 $JOB");
    probes.expect("ready USR2 USR1", "ready HUP USR1");
    probes.slurm("scancel --signal=ALRM $JOB; scancel --batch --signal=ALRM $JOB");
    probes.stop("ready USR2 USR1 ALRM", "ready HUP USR1 ALRM");
}

fn scancel_signals_reach_whom_they_name_once(cluster: &Cluster, scratch: &Scratch) {
    send_each_kind_of_signal(cluster, scratch, "");
}

fn a_container_with_its_own_pids_gets_signals_once(cluster: &Cluster, scratch: &Scratch) {
    send_each_kind_of_signal(cluster, scratch, "--pid");
}

fn cancelling_gives_one_term(cluster: &Cluster, scratch: &Scratch) {
    let probes = Probes::start(cluster, scratch, DETACHED_SRUN, "");
    probes.slurm("scancel $JOB");
    probes.end("ready TERM", "ready TERM");
}

fn the_time_limit_gives_only_slurms_own_terms(cluster: &Cluster, scratch: &Scratch) {
    let probes = Probes::start(cluster, scratch, DETACHED_SRUN, "");
    // The controller looks at time limits every 30 seconds.
    probes.scontrol(&["update", &format!("JobId={}", probes.job), "EndTime=now+5"]);
    probes.slurm("await has_ended $JOB");
    // Slurm itself sends a step two here, without a container too, and they may merge into one.
    for log in ["step.0", "step.1"] {
        scratch.write(log, scratch.read(log).replace("CONT\n", "").replacen("TERM\nTERM\n", "TERM\n", 1));
    }
    probes.end("ready TERM", "ready TERM");
    assert!(scratch.read("log").contains("DUE TO TIME LIMIT"));
}

fn a_suspended_job_resumes_with_its_image(cluster: &Cluster, scratch: &Scratch) {
    let probes = Probes::start(cluster, scratch, DETACHED_SRUN, "");
    probes.scontrol(&["suspend", &probes.job]);
    probes.expect("ready TSTP", "ready TSTP");
    probes.scontrol(&["resume", &probes.job]);
    wait_until("the job resumes", || {
        scratch.read("step.0").contains("CONT") && scratch.read("step.1").contains("CONT")
    });
    probes.slurm("scancel --signal=USR1 $JOB; scancel --batch --signal=USR1 $JOB");
    probes.stop("ready TSTP USR1", "ready TSTP USR1");
}

fn sigkill_leaves_nothing(cluster: &Cluster, scratch: &Scratch) {
    let probes = Probes::start(cluster, scratch, DETACHED_SRUN, "");
    assert!(!scratch.gpurun_processes().is_empty(), "the image's servers are not found");
    probes.slurm("scancel --full --signal=KILL $JOB; await has_ended $JOB");
    nothing_is_left(scratch);
    probes.slurm("[ -z \"$(sinfo --noheader --list-reasons)\" ]");
}
