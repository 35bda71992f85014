#!/bin/sh
# The far end's care of commands, as functions for workspaces/sync/connection.py, which sets $root,
# $prefix (of this session's tokens), $watchdog (the text of watchdog.sh) and $patience (in minutes).
# shellcheck disable=SC2154

# Says whether the environment is there, and shows the watchdog that the host is.
beat() {
    [ -f "$root/scripts/env.sh" ] || return 0
    : >"$root/run/beat"
    echo ready
}

# stage TOKEN BYTES <COMMAND, or stage TOKEN BYTES FORMAT, which needs no process.
stage() {
    umask 077
    # shellcheck disable=SC2059
    if [ $# = 3 ]; then
        printf "$3" >"$root/run/$1.command"
    else
        cat >"$root/run/$1.command" && [ "$(wc -c <"$root/run/$1.command")" -eq "$2" ]
    fi || { rm "$root/run/$1.command" && return 1; }
    # run/vigil has the watchdog's process id. A second watchdog would take the first one's beats.
    cd "$root/run" || return
    # shellcheck disable=SC3013
    { read -r pid <vigil && [ "/proc/$pid/cwd" -ef . ]; } 2>/dev/null && return
    printf %s "$watchdog" >"$root/run/watchdog.sh" || return 0
    SPWN_ENV_PANE=${prefix}watchdog /bin/sh "$root/run/watchdog.sh" "$prefix" 60 "$patience" \
        </dev/null >/dev/null 2>&1 &
    echo $! >"$root/run/vigil"
}

# finish TOKEN: prints the exit code, "unstarted", or "lost" once it has ended what still ran.
finish() {
    if [ -e "$root/run/$1.command" ] && rm "$root/run/$1.command" 2>/dev/null; then
        echo unstarted
    elif { read -r code <"$root/run/$1"; } 2>/dev/null; then
        echo "$code"
    elif set -- "$1" "$root/run/$1".exit* && [ -e "$2" ]; then
        echo "${2##*.exit}"
    else
        [ ! -f "$root/scripts/reap.sh" ] || /bin/sh "$root/scripts/reap.sh" "$1"
        echo lost
    fi
}

forget() {
    rm -f "$root/run/$1" "$root/run/$1".exit* "$root/run/$1".pipe?
}
