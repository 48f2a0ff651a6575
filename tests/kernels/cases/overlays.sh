# shellcheck shell=bash disable=SC2016
# Layers that keep their changes on NFS.
# Places: nfs4 nfs3

test_another_node_sees_changes_and_deletions() {
    mkdir folder
    gpurun overlay create --sparse image
    for layer in folder image; do
        gpurun -o "$layer" "$SIF" sh -ec "$CHANGE"
        prints "$CHANGED" gpurun -o "$OTHER/$layer:ro" "$SIF" sh -c "$LOOK"
    done
    e2fsck -f -n image
}

test_a_second_writer_is_refused_on_any_node_and_the_first_goes_on() {
    mkdir folder
    gpurun overlay create --sparse image
    for layer in folder image; do
        hold 'echo one >/file; pause; echo two >>/file' gpurun -o "$layer" "$SIF"
        refuses 'in use by a job that writes to it \(.*guest' gpurun -o "$OTHER/$layer" "$SIF" true
        resume
        prints $'one\ntwo' gpurun -o "$OTHER/$layer" "$SIF" cat /file
    done
}
