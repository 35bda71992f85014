#!/bin/sh
# Usage: resume.sh HELPER DOCKER…
# Undoes what a copy has under way, if its caller dies: standard input closes with no line "done".
# Each other line lists the containers that are paused from then on.
helper=$1 paused=''
shift
while read -r line; do
    [ "$line" != "done" ] || exit 0
    paused=$line
done
# shellcheck disable=SC2086
[ -z "$paused" ] || "$@" unpause $paused
"$@" rm --force --volumes "$helper"
# The caller's last request may still have been on its way.
sleep 1
# shellcheck disable=SC2086
[ -z "$paused" ] || "$@" unpause $paused
"$@" rm --force --volumes "$helper"
