#!/bin/sh
# Usage: pod-main.sh SCRIPTS
# A pod's first process, which collects orphans. Told to end, it stays for its grace period, in which
# the host can still fetch the work, or until the host has done so and removed the folder SCRIPTS.
trap 'while [ -d "$1" ]; do sleep 0.5 || sleep 1; done; exit 0' TERM
while :; do
    sleep 86400 &
    wait $!
done
