#!/bin/sh
# Usage: enter.sh TOKEN
# Runs, in a synced environment, the command that the supervisor left in run/TOKEN.command. Whoever
# removes that file decides whether it runs, and no argument or secret of it shows in `ps`.
# The exit code goes to run/TOKEN, because a transport's own would be taken for the command's.
spwn_run=${0%/*}/../run

if [ "${SPWN_ENV_PANE-}" = "$1" ]; then
    spwn_command=$spwn_run/$1.command
    # shellcheck disable=SC1090
    . "$spwn_command" && rm "$spwn_command" || exit
    # shellcheck disable=SC1091
    . "${0%/*}/inside.sh"
fi

trap : INT QUIT
if [ -t 1 ]; then
    SPWN_ENV_PANE=$1 /bin/sh "$0" "$1"
    exit 0
fi

# sshd waits for all who hold the output, so a server left in the background would hang the caller.
pipe=$spwn_run/$1.pipe # until panes.sh's `forget`
mkfifo "${pipe}1" "${pipe}2" || exit
cat <"${pipe}1" &
relays=$!
cat <"${pipe}2" >&2 &
relays="$relays $!"
# shellcheck disable=SC2094
exec >"${pipe}1" 2>"${pipe}2" 7<"${pipe}1" 8<"${pipe}2"
SPWN_ENV_PANE=$1 /bin/sh "$0" "$1" 7<&- 8<&-
exec >/dev/null 2>&1

is_held() {
    # shellcheck disable=SC2010
    ls -l /proc/[0-9]*/fd/[12] | grep -qF "/$1.pipe"
}

# What holds it then has two seconds, as with `docker exec`, and from there on writes to nowhere.
# shellcheck disable=SC2086
(
    trap 'kill $!; exit' TERM
    sleep 2 &
    wait
    is_held "$1" || exit
    trap '' TERM
    export SPWN_ENV_PANE="$1"
    kill $relays
    cat <&7 &
    cat <&8 &
) </dev/null &
# shellcheck disable=SC2086
wait $relays
kill $!
exit 0
