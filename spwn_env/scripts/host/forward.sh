#!/bin/sh
# Usage: forward.sh KUBECTL… port-forward …
# kubectl gives up when the pod refuses one connection, as it does until the server there is up.
# It prints a line once it listens, so only a run that printed nothing has really failed.
while [ "$("$@" | wc -c)" -gt 0 ]; do
    sleep 0.1
done
exit 1
