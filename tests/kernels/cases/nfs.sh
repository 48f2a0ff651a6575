# shellcheck shell=bash disable=SC2016
# The image, the current folder and the cache are on NFS.
# Places: nfs4 nfs3

test_a_job_writes_where_it_starts_also_under_fakeroot() {
    cp "$SIF" .
    prints "$PWD" gpurun plain.sif sh -c 'echo one >file; touch ~/seen; pwd'
    gpurun --fakeroot plain.sif sh -c 'echo two >>file; chown 1234 file'
    prints $'one\ntwo' cat file
    rm ~/seen
}

test_ranks_on_two_nodes_convert_an_image_once() {
    for cache in "$PWD" "$OTHER" "$PWD"; do
        GPURUN_CACHEDIR=$cache/cache gpurun "oci-archive:$IMG/oci.tar" cat /etc/marker >>"$GATE/ranks" 2>&1 &
    done
    wait
    prints 3 grep -c '^fixture' "$GATE/ranks"
    prints 1 bash -c 'find cache -name "*.sif" | wc -l'
}

test_cache_clean_spares_the_image_that_a_job_runs() {
    hold 'pause; cat /opt/app/keep.txt' gpurun "oci-archive:$IMG/oci.tar"
    says 'a job is running it' gpurun cache clean -f
    GPURUN_CACHEDIR=$OTHER/cache says 'a job is running it' gpurun cache clean -f
    prints keep resume
    eventually nothing_runs
    gpurun cache clean -f
    prints '' find cache -type f
}

test_cache_clean_passes_over_files_that_are_open() {
    gpurun "oci-archive:$IMG/oci.tar" true
    eventually nothing_runs
    exec 5<"$(find cache -name '*.sif')"
    gpurun cache clean -f
    says 'removed 0 entries' gpurun cache clean -f
    prints fixture gpurun "oci-archive:$IMG/oci.tar" cat /etc/marker
}

test_images_and_sandboxes_are_built_and_replaced() {
    printf 'Bootstrap: localimage\nFrom: %s\n%%post\nrm -r /usr/local; echo made >/made\n' "$SIF" >x.def
    gpurun build x.sif "$SIF"
    TMPDIR=$PWD gpurun build --force x.sif x.def
    gpurun build --sandbox box x.sif
    gpurun --writable box sh -c 'echo changed >>/made'
    prints $'made\nchanged' gpurun box cat /made
}

test_an_image_written_over_from_another_node_gives_an_error() {
    # Nothing but the data differs, and this node has none of it in memory.
    cp /job/data/old.sqfs "$OTHER/data.sqfs"
    GPURUN_PREFETCH=0 hold 'ls -l /data >/dev/null; pause; dd if=/data/large bs=128k skip=28 count=1' \
        gpurun -B data.sqfs:/data:image-src=/ "$SIF"
    dd if=/job/data/new.sqfs of="$OTHER/data.sqfs" bs=128k skip=28 seek=28 count=1 conv=notrunc
    refuses 'overwritten while in use' resume
}

test_an_image_replaced_on_this_node_goes_on_working() {
    cp /job/data/old.sqfs data.sqfs
    hold 'pause; cat /data/large >got' gpurun -B data.sqfs:/data:image-src=/ "$SIF"
    cp "$SIF" new
    mv new data.sqfs
    resume
    cmp got /job/data/old
}

test_an_image_replaced_from_another_node_gives_its_bytes_or_names_that_cause() {
    cp /job/data/old.sqfs data.sqfs
    GPURUN_PREFETCH=0 hold 'pause; cat /data/large >got' gpurun -B data.sqfs:/data:image-src=/ "$SIF"
    cp "$SIF" "$OTHER/new"
    mv "$OTHER/new" "$OTHER/data.sqfs"
    # A server may keep a file that it has open, as Linux's does for NFS 4.
    if listen resume; then
        cmp got /job/data/old
    else
        grep 'replaced or deleted from another node' "$GATE/said"
    fi
}
