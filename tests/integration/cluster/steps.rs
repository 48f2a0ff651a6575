//! A step behaves as it would without a container.

use super::slurm::*;
use crate::support::*;

on_both_clusters!(
    input_and_output_pass_through_unchanged,
    srun_ends_with_the_commands_status,
    the_schedulers_temporary_folder_exists_inside,
    a_background_child_neither_loses_the_image_nor_outlives_its_use,
);

fn input_and_output_pass_through_unchanged(cluster: &Cluster, scratch: &Scratch) {
    let script = "seq 100000 | gzip >input.dat
        srun gpurun $SIF cat <input.dat >output.txt
        cmp input.dat output.txt
        srun -N2 gpurun $SIF hostname | sort";
    cluster.bash(scratch, script).run().prints("node1\nnode2\n");
    nothing_is_left(scratch);
}

fn srun_ends_with_the_commands_status(cluster: &Cluster, scratch: &Scratch) {
    cluster.bash(scratch, "srun gpurun $SIF sh -c 'exit 42'").run().exits(42);
    cluster.bash(scratch, "srun gpurun $SIF sh -c 'kill -TERM $$'").run().exits(143).stderr_has("Terminated");
    cluster.bash(scratch, "srun -n2 gpurun missing.sif true").run().exits(255).stderr_has("missing.sif");
}

fn the_schedulers_temporary_folder_exists_inside(cluster: &Cluster, _: &Scratch) {
    let scratch = &Scratch::outside_tmp();
    let script = r#"mkdir job-tmp elsewhere; cd elsewhere
        TMPDIR=$W/job-tmp srun -n2 gpurun $SIF sh -c 'echo $SLURM_PROCID >"$TMPDIR/$SLURM_PROCID"'
        cat $W/job-tmp/[01]"#;
    cluster.bash(scratch, script).run().prints("0\n1\n");
}

fn a_background_child_neither_loses_the_image_nor_outlives_its_use(cluster: &Cluster, scratch: &Scratch) {
    scratch.write(
        "task",
        "gpurun $SIF sh -c '(until [ -e go ]; do sleep 0.05; done; head -n1 /unread/7 >draft; mv draft read) &'
        touch go; until [ -e read ]; do sleep 0.05; done",
    );
    cluster.bash(scratch, "srun bash task; cat read").run().prints("7\n");
    nothing_is_left(scratch);
}
