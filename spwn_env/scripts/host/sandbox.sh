#!/bin/sh
# Usage: sandbox.sh outside BWRAP… -- /bin/sh sandbox.sh inside PROCESSES COMMAND…
# bubblewrap's own processes would die of the command's Ctrl-C, and hold its output open for as long
# as anything runs in the background. So the streams and the signals go past them.
side=$1
shift
if [ "$side" = inside ]; then
    # shellcheck disable=SC3045 # bash has the first and dash the second; a lower limit stays
    { ulimit -u "$1" || ulimit -p "$1"; } 2>/dev/null
    shift
    exec <&6 >&7 2>&8 6<&- 7>&- 8>&-
    exec env --default-signal=INT,QUIT "$@"
fi

# A secret value may not be in an argument, so the other variables are taken away by name.
# shellcheck disable=SC2013
for name in $(awk 'BEGIN { for (name in ENVIRON) print name }'); do
    case $name in
        *[!A-Za-z0-9_]* | LANG | LC_* | LOGNAME | PATH | SPWN_ENV_* | TERM | USER) ;;
        *) unset "$name" ;;
    esac
done
trap '' INT QUIT
exec "$@" 5<"${0%/*}/seccomp" 6<&0 7>&1 8>&2 </dev/null >/dev/null 2>>"${0%/*}/../sandbox.log"
