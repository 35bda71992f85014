# shellcheck shell=sh disable=SC2154,SC2013
# The local provider's part of a launcher; see pane.sh.

spwn_attempt() {
    # Ctrl-C on a shared terminal is meant for the command, which decides whether it ends.
    [ "$spwn_mode" != tty ] || trap : INT QUIT
    set -- /bin/sh "$spwn_scripts/inside.sh" "$spwn_token" "$spwn_cwd" '' "$@"
    if [ -n "$spwn_sandbox" ]; then
        eval "set -- $spwn_sandbox"' "$@"'
        # Secret values stay out of the arguments, so the pane's other variables go by name.
        for spwn_name in $(/usr/bin/awk 'BEGIN { for (name in ENVIRON) print name }'); do
            case $spwn_name in
                *[!A-Za-z0-9_]* | LANG | LC_* | LOGNAME | PATH | SPWN_ENV_* | TERM | USER) ;;
                *) unset "$spwn_name" ;;
            esac
        done
    fi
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
