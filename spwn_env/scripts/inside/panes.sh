#!/bin/sh
# The far end's care of commands, as functions for workspaces/sync/connection.py, which sets $root,
# $prefix (of this session's tokens) and $patience (in minutes; see vigil.sh).
# shellcheck disable=SC2154

# Says whether the environment is there, and shows vigil.sh that the host is.
beat() {
    [ -f "$root/scripts/env.sh" ] || return 0
    : >"$root/run/beat"
    echo ready
}

# stage TOKEN BYTES <COMMAND
stage() {
    umask 077
    cat >"$root/run/$1.command"
    [ "$(wc -c <"$root/run/$1.command")" -eq "$2" ] || { rm "$root/run/$1.command" && return 1; }
    { read -r vigil <"$root/run/vigil" && grep -qF "$prefix" "/proc/$vigil/cmdline"; } 2>/dev/null &&
        return
    SPWN_ENV_PANE=${prefix}vigil /bin/sh "$root/scripts/vigil.sh" "$prefix" 60 "$patience" \
        </dev/null >/dev/null 2>&1 &
    echo $! >"$root/run/vigil"
}

# finish TOKEN: prints the exit code, "unstarted", or "lost" once it has ended what still ran.
finish() {
    if rm "$root/run/$1.command" 2>/dev/null; then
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
    rm -f "$root/run/$1" "$root/run/$1".exit*
}
