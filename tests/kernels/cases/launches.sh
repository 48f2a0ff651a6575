# shellcheck shell=bash disable=SC2016
# Places: disk

test_each_kind_of_image_runs_read_only() {
    for image in "$SIF" "$SIF" "$IMG/rootfs-zstd.sqfs" "$IMG/sandbox" "oci-archive:$IMG/oci.tar"; do
        prints fixture gpurun "$image" sh -c '! touch /new && cat /etc/marker'
    done
    prints fixture gpurun --unsquash "$SIF" cat /etc/marker
    prints 3 gpurun /job/debian.sif python3 -c 'print(1 + 2)'
}

test_binds_get_their_mount_points_and_stay_read_only_throughout() {
    mkdir data
    echo bound >data/file
    for image in "$SIF" "$IMG/sandbox"; do
        prints bound gpurun -B data:/new/deep:ro,/dev:/devices:ro "$image" \
            sh -c '! touch /new/deep/new && ! touch /devices/shm/new && cat /new/deep/file'
    done
    prints $'top\ntop' gpurun -B "$IMG/data.sqfs:/a:image-src=/,$IMG/data.img:/b:image-src=/" "$SIF" cat /a/top.txt /b/top.txt
}

test_namespaces_can_be_had() {
    prints 2 gpurun --containall "$SIF" sh -c 'echo $$'
    prints box gpurun --hostname box --net --network none "$SIF" hostname
    prints 7 bash -c 'gpurun --pid $SIF sh -c "exit 7"; echo $?'
}

test_a_signal_reaches_the_command_in_a_pid_namespace() {
    gpurun --pid "$SIF" sh -c 'trap "exit 9" TERM; touch up; while sleep 1; do :; done' &
    eventually test -e up
    kill $!
    local status=0
    wait $! || status=$?
    prints 9 echo "$status"
}

test_fakeroot_imitates_root() {
    prints 0 gpurun --fakeroot "$SIF" sh -c 'touch file && chown 1234 file && su imguser -c "id -u"'
}

test_an_instance_is_joined_and_stopped() {
    gpurun instance start "$SIF" one
    prints fixture gpurun instance://one cat /etc/marker
    gpurun instance stop one
    eventually nothing_runs
}

test_ranks_share_a_namespace_and_a_server() {
    export SLURM_JOB_ID=1 SLURM_STEP_ID=0 SLURM_NODEID=0 SLURM_NTASKS=3 SLURM_STEP_NUM_TASKS=3 SLURM_STEP_TASKS_PER_NODE=3
    for rank in 0 1 2; do
        SLURM_PROCID=$rank SLURM_LOCALID=$rank gpurun "$SIF" sh -c 'echo "$(readlink /proc/self/ns/user) $(stat -c %d /)" >>seen
            until [ "$(wc -l <seen)" = 3 ]; do sleep 0.2; done' &
    done
    wait
    prints 3 awk '{ count[$0]++ } END { for (line in count) print count[line] }' seen
}

test_a_launch_works_inside_another() {
    prints fixture gpurun -B /job /job/debian.sif /job/bin/gpurun "$SIF" cat /etc/marker
}

test_a_job_keeps_within_its_control_groups_limits() {
    local read=(gpurun -B /job/data/old-gzip.sqfs:/data:image-src=/ "$SIF" md5sum -c sum)
    md5sum </job/data/old | sed "s|-|/data/large|" >sum
    export GPURUN_KEEP_DATA=1
    limited memory.max 48M "${read[@]}"
    limited cpu.max '50000 100000' "${read[@]}"
    limited pids.max 8 "${read[@]}"
}

test_a_job_that_is_killed_leaves_its_control_group_empty() {
    local group=/sys/fs/cgroup/user/killed
    for flags in --no-home --pid; do
        mkdir "$group"
        (echo "$BASHPID" >"$group/cgroup.procs" && exec gpurun "$flags" /job/debian.sif sh -c "touch $GATE/began; tar c /usr | wc -c; sleep 300") &
        eventually rm "$GATE/began"
        until rmdir "$group"; do
            xargs -r kill -KILL <"$group/cgroup.procs" || true
        done 2>/dev/null
    done
}

test_the_job_hears_why_its_image_cannot_be_read() {
    cp /job/data/old.sqfs data.sqfs
    refuses 'cannot read the image' bash -o pipefail -c \
        'gpurun -B data.sqfs:/data:image-src=/ $SIF sh -c ": >data.sqfs; cat /data/large" 2>&1 >/dev/null | cat >&2'
}
