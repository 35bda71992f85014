# shellcheck shell=sh disable=SC2154
# The environment runs, and its setup has failed. Try that again. If it fails again, a terminal
# still opens, so that somebody can repair it.
[ "$spwn_tries" != 0 ] || spwn_revive "$@"
[ "$spwn_mode" = tty ] || spwn_refuse \
    "Setup has not finished, so the command was not run." \
    "Repair it in a terminal pane, or with \`spwn-env shell\`."
echo "spwn-env: Opening without setup, so that you can repair it." >&2
exec /bin/sh "$spwn_folder/enter-step" --tries "$spwn_tries" --tty --cwd "$spwn_cwd" -- "$@"
