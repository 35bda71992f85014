# shellcheck shell=sh disable=SC2154
# The start of every launcher: enter --tty|--pipe [--cwd DIR] COMMAND…
# launcher.py writes the spwn_* values above this, and the provider's part below it.
# Names have a prefix so that they cannot change a variable that the command inherits.

spwn_refuse() {
    printf 'spwn-env: %s\n%s\n' "$1" "$2" >&2
    exit 125
}

# Runs spwn-env as the hook that wrote this launcher would have, wherever it is installed now.
spwn_env() (
    eval "$spwn_context"
    if [ -x "$spwn_python" ] && [ -f "$spwn_main" ]; then
        exec "$spwn_python" -I "$spwn_main" "$@"
    fi
    PATH=$PATH:$HOME/.local/bin
    command -v spwn-env >/dev/null || spwn_refuse \
        "The environment needs mending, and spwn-env is no longer installed." \
        "Install it again, then reopen this pane."
    exec spwn-env "$@"
)

# Mends the environment and starts over. Only for a command that is known not to have started.
spwn_revive() {
    [ "$spwn_tries" -lt 3 ] && [ -z "${SPWN_ENV_STEP-}" ] || spwn_refuse \
        "Could not enter the environment, so the command was not run." \
        "Run \`spwn-env doctor\`, or make the environment again with \`spwn-env up --rebuild\`."
    spwn_env revive -- "$spwn_folder" </dev/null >&2 || exit 125
    exec /bin/sh "$spwn_folder/enter" --tries $((spwn_tries + 1)) "--$spwn_mode" \
        --cwd "$spwn_cwd" -- "$@"
}

spwn_mode=pipe spwn_cwd='' spwn_tries=0
while :; do
    case ${1-} in
        --tty | --pipe | --watch) spwn_mode=${1#--} ;;
        --cwd) spwn_cwd=$2 && shift ;;
        --tries) spwn_tries=$2 && shift ;;
        --) shift && break ;;
        *) break ;;
    esac
    shift
done
[ $# -gt 0 ] || spwn_refuse "No command was given." "Usage: $0 --tty|--pipe [--cwd DIR] COMMAND…"
