# shellcheck shell=sh disable=SC2154
# The local provider's part of a launcher; see direct.sh.

spwn_attempt() {
    # Ctrl-C on a shared terminal is meant for the command, which decides whether it ends.
    [ "$spwn_mode" != tty ] || trap : INT QUIT
    set -- /bin/sh "$spwn_scripts/inside.sh" "$spwn_token" "$spwn_cwd" '' "$@"
    eval "set -- $spwn_sandbox"' "$@"'
    if [ "$spwn_mode" = pipe ] && { [ -t 0 ] || [ -t 1 ] || [ -t 2 ]; }; then
        set -- /bin/sh "$spwn_folder/session/without-terminal.sh" "$@"
    fi
    SPWN_ENV_PANE=$spwn_token spwn_client "$@"
}

spwn_reap() {
    /bin/sh "$spwn_folder/session/reap.sh" "$spwn_token"
}

spwn_ping() { :; }

spwn_lost() { :; }
