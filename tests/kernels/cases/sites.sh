# shellcheck shell=bash disable=SC2016
# Folders that are automounted, shared by a group or over their quota. Each of /auto/* is first used by one case.
# Places: disk

test_an_image_and_a_bind_mount_their_folders() {
    cp "$SIF" /export/one
    echo bound >/export/two/file
    prints bound gpurun -B /auto/two:/data /auto/one/plain.sif cat /data/file
}

test_a_folder_is_automounted_while_the_job_runs() {
    echo late | tee /export/{three,four}/file >/dev/null
    prints late gpurun -B /auto "$SIF" cat /auto/three/file
    prints late gpurun --pid -B /auto:/auto:ro "$SIF" cat /auto/four/file
}

test_a_job_starts_in_a_folder_that_only_its_group_may_enter() {
    cd /auto/lab || return
    cp "$SIF" .
    prints /auto/lab gpurun plain.sif sh -c 'touch new && pwd'
}

test_a_home_over_its_quota_costs_only_warnings() {
    unset GPURUN_CACHEDIR
    export HOME=/quota
    says 'going without a cache.*quota' prints fixture gpurun "oci-archive:$IMG/oci.tar" cat /etc/marker
    gpurun instance start "$SIF" early
    refuses quota dd if=/dev/zero of=/quota/fill bs=4k count=100 conv=fsync oflag=sync
    says 'going without a cache.*quota' prints fixture gpurun "docker-archive:$IMG/docker.tar" cat /etc/marker
    prints fixture gpurun "$SIF" cat /etc/marker
    says quota gpurun instance start "$SIF" late
    prints fixture gpurun instance://late cat /etc/marker
    gpurun instance stop --all
    eventually nothing_runs
}
