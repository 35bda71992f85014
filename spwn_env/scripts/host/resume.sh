#!/bin/sh
# Usage: resume.sh HELPER IMAGE DOCKER…
# Undoes what a copy has under way, if its caller dies: standard input closes with no line "done".
# Each other line lists the containers that are paused from then on. HELPER may be empty.
helper=$1 image=$2 paused=''
shift 2

# Docker 20.10 holds a lock while an exec starts. If the pause has frozen that start, and anybody
# inspects the container, every later request about it waits for ever. Only the kernel's own switch
# lets the start finish. Docker then resumes the container only if it finds it frozen again.
resume() {
    "$@" unpause "$id" &
    for _ in $(seq 30); do
        sleep 0.1
        kill -0 $! || return
    done
    for group in "docker/$id" "system.slice/docker-$id.scope"; do
        switch=freezer/$group/freezer.state frozen=FROZEN to=THAWED
        set_switch "$@" && break
        switch=$group/cgroup.freeze frozen=1 to=0
        set_switch "$@" && break
    done || {
        kill $!
        return
    }
    wait $!
    [ "$("$@" inspect '--format={{.State.Paused}}' "$id")" = true ] || return
    to=$frozen
    set_switch "$@" && "$@" unpause "$id"
}

set_switch() {
    "$@" run --rm --network=none --user=0 --cap-drop=ALL --security-opt=label=disable \
        "--mount=type=bind,source=/sys/fs/cgroup/$switch,target=/switch" \
        --entrypoint=/bin/sh "$image" -c "echo $to >/switch"
}

undo() {
    for id in $paused; do resume "$@"; done
    [ -z "$helper" ] || "$@" rm --force --volumes "$helper"
}

while read -r line; do
    [ "$line" != "done" ] || exit 0
    paused=$line
done
undo "$@"
sleep 1 # the caller's last request may still have been on its way
undo "$@"
