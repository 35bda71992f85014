# shellcheck shell=sh disable=SC2154
# The local provider's part of a launcher; see direct.sh.

spwn_offspring=$spwn_folder/session/offspring.py # only where reap.sh needs its help

spwn_attempt() {
    # Ctrl-C on a shared terminal is meant for the command, which decides whether it ends.
    [ "$spwn_mode" != tty ] || trap : INT QUIT
    set -- /bin/sh "$spwn_scripts/inside.sh" "$spwn_token" "$spwn_cwd" '' "$@"
    if [ -e "$spwn_offspring" ] && [ -x "$spwn_python" ]; then
        set -- "$spwn_python" -I -S "$spwn_offspring" run "$spwn_pipe.offspring" $$ \
            "${LC_CTYPE-}" "--$spwn_mode" "$@"
    fi
    eval "set -- $spwn_sandbox"' "$@"'
    if [ "$spwn_mode" = pipe ] && { [ -t 0 ] || [ -t 1 ] || [ -t 2 ]; }; then
        set -- /bin/sh "$spwn_folder/session/without-terminal.sh" "$@"
    fi
    SPWN_ENV_PANE=$spwn_token spwn_client "$@"
}

spwn_reap() {
    spwn_pids=''
    [ ! -e "$spwn_pipe.offspring" ] ||
        spwn_pids=$("$spwn_python" -I -S "$spwn_offspring" list "$spwn_pipe.offspring")
    # shellcheck disable=SC2086 # a list of numbers
    /bin/sh "$spwn_folder/session/reap.sh" "$spwn_token" $spwn_pids
}

spwn_ping() { :; }

spwn_lost() { :; }
