//! The ranks of a step on a node share one user namespace and one image server, and nothing else.

use std::collections::BTreeSet;

use super::slurm::*;
use crate::support::*;

on_both_clusters!(
    ranks_share_per_node_without_being_asked,
    ranks_share_under_mpirun,
    steps_of_one_job_never_share,
    a_late_rank_joins_after_the_first_has_left,
    a_rank_that_comes_after_all_others_have_left_still_runs,
    a_killed_rank_does_not_harm_the_others,
    a_rank_that_never_launches_leaves_no_server,
    many_short_ranks_all_succeed,
    each_rank_keeps_its_own_environment_and_binds,
    ranks_with_different_images_share_the_user_namespace,
    another_user_can_neither_join_nor_block_a_step,
);

/// For a rank inside its container: `hold NAME` records its user namespace and its image's mount, then waits for `go`.
const HOLD: &str = r#"
echo "$(hostname) $(readlink /proc/self/ns/user) $(stat -c %d /bin/busybox)" >draft.$1
mv draft.$1 held.$1
until [ -e go ]; do sleep 0.05; done
head -n1 /unread/3
"#;

#[derive(Debug, PartialEq)]
struct Sharing {
    user_namespaces: usize,
    mounts: usize,
}

/// Runs a script whose ranks all `hold`, and counts what they have between them while they are all alive.
fn sharing(cluster: &Cluster, scratch: &Scratch, ranks: usize, script: &str) -> Sharing {
    scratch.write("hold", HOLD);
    let watch = format!(
        r#"({script}) & job=$!
        until [ "$(ls | grep -c ^held)" = {ranks} ]; do kill -0 $job; sleep 0.05; done
        cat held.* >all; touch go; wait $job; rm go held.*"#
    );
    cluster.bash(scratch, &watch).run().prints("3\n".repeat(ranks));
    let all = scratch.read("all");
    let distinct = |column| all.lines().map(|line| line.split(' ').nth(column)).collect::<BTreeSet<_>>().len();
    nothing_is_left(scratch);
    Sharing { user_namespaces: distinct(1), mounts: distinct(2) }
}

const fn groups(count: usize) -> Sharing {
    Sharing { user_namespaces: count, mounts: count }
}

fn ranks_share_per_node_without_being_asked(cluster: &Cluster, scratch: &Scratch) {
    let hold = "$SIF sh -c 'sh hold $SLURM_PROCID'";
    assert_eq!(sharing(cluster, scratch, 6, &format!("srun -N2 --ntasks-per-node=3 gpurun {hold}")), groups(2));
    assert_eq!(sharing(cluster, scratch, 3, &format!("srun -N1 -n3 singularity exec {hold}")), groups(1));
    assert_eq!(sharing(cluster, scratch, 3, &format!("srun -N1 -n3 gpurun --sharens {hold}")), groups(1));
    assert_eq!(sharing(cluster, scratch, 3, &format!("srun -N1 -n3 gpurun --no-sharens {hold}")), groups(3));
}

fn ranks_share_under_mpirun(cluster: &Cluster, scratch: &Scratch) {
    let hold = "gpurun $SIF sh -c 'sh hold $OMPI_COMM_WORLD_RANK'";
    let in_a_job = format!("salloc -Q -N2 --ntasks-per-node=2 mpirun --bind-to none {hold}");
    assert_eq!(sharing(cluster, scratch, 4, &in_a_job), groups(2));
    // Users wrap the launch in a script, which then is each rank's parent.
    scratch.write("wrapper", format!("{hold}; exit $?"));
    assert_eq!(sharing(cluster, scratch, 3, "mpirun --oversubscribe -n 3 bash wrapper"), groups(1));
}

fn steps_of_one_job_never_share(cluster: &Cluster, scratch: &Scratch) {
    scratch.write(
        "job",
        "for step in a b; do srun --overlap -n2 gpurun $SIF sh -c 'sh hold $0$SLURM_PROCID' $step & done; wait",
    );
    assert_eq!(sharing(cluster, scratch, 4, "salloc -Q -N1 -n2 bash job"), groups(2));
}

/// Starts one bash script per rank on one node, with `await` and `hold` at hand.
fn start_ranks(cluster: &Cluster, scratch: &Scratch, scripts: &[&str]) -> Running {
    scratch.write("hold", HOLD);
    for (rank, script) in scripts.iter().enumerate() {
        scratch.write(format!("rank.{rank}"), script);
    }
    let step = format!("srun --kill-on-bad-exit -N1 -n{} bash -ec '. rank.$SLURM_PROCID'", scripts.len());
    cluster.bash(scratch, &format!("export -f await; {step}")).spawn()
}

fn ranks(cluster: &Cluster, scratch: &Scratch, scripts: &[&str]) -> Outcome {
    let outcome = start_ranks(cluster, scratch, scripts).wait();
    nothing_is_left(scratch);
    outcome
}

fn a_late_rank_joins_after_the_first_has_left(cluster: &Cluster, scratch: &Scratch) {
    let scripts = [
        "gpurun $SIF sh -c 'touch first; until [ -e held.1 ]; do sleep 0.05; done'; touch left",
        "await test -e first; gpurun $SIF sh hold 1",
        "await test -e left; gpurun $SIF sh hold 2 & await test -e held.2; touch go; wait $!",
    ];
    ranks(cluster, scratch, &scripts).prints("3\n3\n");
    assert_eq!(scratch.read("held.1"), scratch.read("held.2"));
}

fn a_rank_that_comes_after_all_others_have_left_still_runs(cluster: &Cluster, scratch: &Scratch) {
    let scripts = ["gpurun $SIF true; touch left", "await test -e left; gpurun $SIF cat /etc/marker"];
    ranks(cluster, scratch, &scripts).prints("fixture\n");
}

fn a_killed_rank_does_not_harm_the_others(cluster: &Cluster, scratch: &Scratch) {
    let scripts = [
        "gpurun $SIF sh hold 0 & await test -e held.1; kill -KILL $!; wait $! || touch go",
        "await test -e held.0; gpurun $SIF sh hold 1",
    ];
    ranks(cluster, scratch, &scripts).prints("3\n");
    assert_eq!(scratch.read("held.0"), scratch.read("held.1"));
}

fn a_rank_that_never_launches_leaves_no_server(cluster: &Cluster, scratch: &Scratch) {
    ranks(cluster, scratch, &["gpurun $SIF cat /etc/marker", "true"]).prints("fixture\n");
}

fn many_short_ranks_all_succeed(cluster: &Cluster, scratch: &Scratch) {
    let script = "salloc -Q -N2 -n24 bash -ec 'for _ in 1 2 3; do srun gpurun $SIF cat /etc/marker; done'";
    cluster.bash(scratch, script).run().prints("fixture\n".repeat(72));
    nothing_is_left(scratch);
}

fn each_rank_keeps_its_own_environment_and_binds(cluster: &Cluster, scratch: &Scratch) {
    scratch.write("a/name", "a\n");
    scratch.write("b/name", "b\n");
    let look = "$SIF sh -c 'sh hold $WHO >/dev/null; echo $WHO $(cat /data/name /only/*/name) >saw.$WHO'";
    let scripts = [
        &format!("gpurun --env WHO=0 -B a:/data,a:/only/first {look}"),
        &format!("await test -e held.0; gpurun --env WHO=1 -B b:/data,b:/only/second {look}"),
        "await test -e held.1; touch go",
    ];
    ranks(cluster, scratch, &scripts).succeeds();
    assert_eq!([scratch.read("saw.0"), scratch.read("saw.1")], ["0 a a\n", "1 b b\n"]);
    assert_eq!(scratch.read("held.0"), scratch.read("held.1"));
}

fn ranks_with_different_images_share_the_user_namespace(cluster: &Cluster, scratch: &Scratch) {
    let script = "cp $SIF 0.sif; cp $SIF 1.sif
        srun -N1 -n2 bash -c 'exec gpurun $SLURM_PROCID.sif sh hold $SLURM_PROCID'";
    assert_eq!(sharing(cluster, scratch, 2, script), Sharing { user_namespaces: 1, mounts: 2 });
}

/// The abstract socket on which this test's image server waits for ranks.
fn meeting_place(scratch: &Scratch) -> Option<String> {
    scratch.gpurun_processes().into_iter().find_map(|pid| {
        let descriptors = std::fs::read_dir(format!("/proc/{pid}/fd")).ok()?;
        let open: Vec<_> = descriptors.filter_map(|entry| std::fs::read_link(entry.ok()?.path()).ok()).collect();
        std::fs::read_to_string(format!("/proc/{pid}/net/unix")).ok()?.lines().find_map(|line| {
            let [.., inode, name] = line.split_whitespace().collect::<Vec<_>>()[..] else { return None };
            let name = name.strip_prefix('@')?;
            open.contains(&format!("socket:[{inode}]").into()).then(|| name.into())
        })
    })
}

const STRANGER: &str = r#"
import socket, sys, time
name = "\0" + sys.argv[1]
silent, talking, squatter = (socket.socket(socket.AF_UNIX) for _ in range(3))
silent.connect(name)
talking.connect(name)
try:
    talking.send(bytes(64))
    descriptors = socket.recv_fds(talking, 64, 8)[1]
except ConnectionError:
    descriptors = []
print("descriptors:", len(descriptors), flush=True)
while True:
    try:
        squatter.bind(name)
        break
    except OSError:
        time.sleep(0.05)
squatter.listen()
print("squatting", flush=True)
time.sleep(600)
"#;

fn another_user_can_neither_join_nor_block_a_step(cluster: &Cluster, scratch: &Scratch) {
    require!(Program("python3"));
    let scripts = [
        "gpurun $SIF sh hold 0",
        "await test -e called; gpurun $SIF sh hold 1",
        "await test -e squatted; gpurun $SIF cat /etc/marker",
    ];
    let step = start_ranks(cluster, scratch, &scripts);
    wait_until("the first rank runs", || scratch.path("held.0").exists());
    let mut stranger = (cluster.as_root(scratch))
        .args(["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups", "python3", "-c", STRANGER])
        .arg(meeting_place(scratch).unwrap())
        .spawn();
    stranger.wait_for("descriptors: 0");
    scratch.write("called", "");
    wait_until("the second rank runs", || scratch.path("held.1").exists());
    assert_eq!(scratch.read("held.0"), scratch.read("held.1"));

    scratch.write("go", "");
    stranger.wait_for("squatting");
    scratch.write("squatted", "");
    step.wait().succeeds().stdout_has("fixture");
}
