#!/bin/sh
# Usage: tied.sh COMMAND…
# Runs COMMAND, and ends it if standard input closes before a line arrives: the caller has died.
exec 3<&0 </dev/null
( (read -r _ <&3 || kill $$) >/dev/null 2>&1 &)
exec 3<&-
exec "$@"
