# shellcheck shell=bash
# What every case has. $IMG holds the fixtures, $SIF is the plainest, and $OTHER is the case's folder on another node.
# /job/data/old and new are 4 MiB each, and /large in old.sqfs, new.sqfs (not compressed) and old-gzip.sqfs.
# A case waits for what it expects and never for a time, since an emulated guest may be very slow.
set -Eeuo pipefail
trap 'echo "failed at the lines $LINENO ${BASH_LINENO[*]}, innermost first: $BASH_COMMAND" >&2' ERR
export IMG=/job/fixtures SIF=/job/fixtures/plain.sif GPURUN_CACHEDIR=$PWD/cache
# What old kernels' overlayfs gets wrong, and how to see that it held.
export CHANGE='rm -r /usr/local /etc/marker; mkdir /usr/local; mv /opt/app /moved; echo new >/new'
export LOOK='ls -A /usr/local /opt; test ! -e /etc/marker && cat /moved/keep.txt /new'
export CHANGED=$'/opt:\ntools\n\n/usr/local:\nkeep\nnew'
# The files by which a case holds a job. Containers see /tmp.
GATE=$(mktemp -d)
export GATE
mkfifo "$GATE/go"

fail() {
    echo "$*" >&2
    return 1
}

# prints TEXT COMMAND...: the command succeeds, with that on its standard output.
prints() {
    local got
    got=$("${@:2}") || fail "status $? from: ${*:2}" || return
    [[ $got == "$1" ]] || fail "expected [$1], got [$got] from: ${*:2}"
}

# Under Yama the image server cannot share the job's offset in a log, so logs are appended to, as Slurm's are.
listen() {
    : >"$GATE/said"
    "$@" 2>>"$GATE/said"
}

# says PATTERN COMMAND...: the command succeeds, with that on its standard error.
says() {
    listen "${@:2}" || fail "status $? from: ${*:2}: $(<"$GATE/said")" || return
    grep -qE "$1" "$GATE/said" || fail "expected [$1], got [$(<"$GATE/said")] from: ${*:2}"
}

# refuses PATTERN COMMAND...: the command fails, with that on its standard error.
refuses() {
    ! listen "${@:2}" || fail "status 0 from: ${*:2}" || return
    grep -qE "$1" "$GATE/said" || fail "expected [$1], got [$(<"$GATE/said")] from: ${*:2}"
}

eventually() {
    until "$@"; do sleep 0.2; done
}

# hold SCRIPT LAUNCH...: starts a job, and returns once its script has come to `pause`. `resume` lets it go on, and
# ends as the job does.
hold() {
    : >"$GATE/err"
    {
        local status=0
        # shellcheck disable=SC2016 # The job's shell expands it.
        "${@:2}" sh -ec 'pause() { echo paused >"$GATE/paused"; read -r _ <"$GATE/go"; }; '"$1" || status=$?
        echo "$status" >"$GATE/ended"
    } >"$GATE/out" 2>>"$GATE/err" &
    eventually test -s "$GATE/paused" -o -s "$GATE/ended"
    rm "$GATE/paused" || fail "the job ended early: $(<"$GATE/err")"
}

resume() {
    local status
    echo >"$GATE/go"
    eventually test -s "$GATE/ended"
    status=$(<"$GATE/ended")
    rm "$GATE/ended"
    cat "$GATE/out"
    cat "$GATE/err" >&2
    return "$status"
}

# limited FILE VALUE COMMAND... runs the command in a control group, which must then become empty without a kill.
limited() {
    local group status=0
    group=$(mktemp -d -p /sys/fs/cgroup/user)
    echo "$2" >"$group/$1"
    (echo "$BASHPID" >"$group/cgroup.procs" && exec "${@:3}") || status=$?
    eventually grep -qx 'populated 0' "$group/cgroup.events"
    grep -qx 'oom_kill 0' "$group/memory.events" || exit
    return "$status"
}

nothing_runs() {
    ! pgrep -u user 'gpurun|singularity|fuse2fs' >/dev/null
}
