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
        "The environment needs repair, and spwn-env is no longer installed." \
        "Install it again, then reopen this pane."
    exec spwn-env "$@"
)

spwn_require_room() {
    [ -d "$spwn_folder" ] || return 0
    (echo >"$spwn_folder/.room$$") >/dev/null 2>&1
    set -- $?
    PATH=$spwn_path rm -f "$spwn_folder/.room$$"
    [ "$1" = 0 ] || spwn_refuse \
        "The disk is full, or cannot be written ($spwn_folder), so the command was not run." \
        "Free some space (\`spwn-env gc\` may help) and try again."
}

# Hosts put `env NAME=VALUE…` first. With no program after that, `env` would print and exit 0.
# So would bash's `exec`, given only what it takes for an option.
spwn_names_a_program() {
    case ${1-} in '' | -*) return 1 ;; env | */env) shift ;; *) return 0 ;; esac
    for spwn_word; do
        case $spwn_word in '') return 1 ;; -*) return 0 ;; *=*) ;; *) return 0 ;; esac
    done
    [ $# = 0 ]
}

# Repairs the environment and starts over. Only for a command that is known not to have started.
spwn_revive() {
    spwn_require_room
    [ "$spwn_tries" -lt 3 ] && [ -z "${SPWN_ENV_STEP-}" ] || spwn_refuse \
        "Could not enter the environment, so the command was not run." \
        "Run \`spwn-env doctor\`, or make the environment again with \`spwn-env up --rebuild\`."
    spwn_env revive -- "$spwn_folder" </dev/null >&2 || exit 125
    exec /bin/sh "$spwn_folder/enter" --tries $((spwn_tries + 1)) "--$spwn_mode" \
        --cwd "$spwn_cwd" -- "$@"
}

# Wakes a session that spwn-env has stopped. Called with the pane's pipe open; see Environment.stop.
spwn_wake() {
    [ "$spwn_tries${SPWN_ENV_STEP-}" = 0 ] && [ -e "$spwn_folder/stopped" ] || return 0
    exec 4>&- 5<&-
    PATH=$spwn_path rm -f "$spwn_pipe" "$spwn_pipe.replies" "$spwn_folder/run/$spwn_token.waiting"
    spwn_revive "$@"
}

# Says why spwn-env itself has ended the command, and fails if it has not; see Session.tell_panes.
spwn_tell_why() {
    [ -s "$spwn_pipe.why" ] || return
    read -r spwn_why <"$spwn_pipe.why"
    PATH=$spwn_path rm -f "$spwn_pipe.why"
    printf 'spwn-env: The command was cut off: %s.\n%s\n' "$spwn_why" \
        "It was not run again. Reopen this pane to go on." >&2
}

spwn_mode=pipe spwn_cwd='' spwn_tries=0 spwn_is_headless=yes spwn_pipe='' spwn_token=''
while :; do
    case ${1-} in
        --tty | --pipe | --watch) spwn_mode=${1#--} ;;
        --cwd) spwn_cwd=$2 spwn_is_headless='' && shift ;;
        --tries) spwn_tries=$2 && shift ;;
        --turn | --committed) spwn_env remote "${1#--}" -- "$spwn_folder"; exit ;; # from guard.sh
        --) shift && break ;;
        *) break ;;
    esac
    shift
done
spwn_names_a_program "$@" ||
    spwn_refuse "No command was given." "Usage: $0 --tty|--pipe [--cwd DIR] COMMAND…"
# spwn starts a headless run on a terminal where nobody types. Inside that would be a pipe that
# never ends, and agents wait for a pipe's end. `spwn-env exec`, where somebody may type, gives --cwd.
if [ "$spwn_mode$spwn_is_headless" = pipeyes ] && [ -t 0 ]; then exec </dev/null; fi

# spwn puts its GIT_CONFIG_* among a pane's first words. Those that can hold a credential stay on
# the host, for `access.git`. A setting that means nothing takes their place, to keep the count right.
# Only the plain local provider, which is the host, keeps them.
spwn_withheld=' '
[ -z "$spwn_is_headless" ] || [ -n "${spwn_keeps_credentials-}" ] || for spwn_word; do
    case $spwn_word in env | */env) continue ;; GIT_CONFIG_KEY_*=*) ;; *=*) continue ;; *) break ;; esac
    spwn_name=${spwn_word%%=*}
    case ${spwn_word#*=} in [Cc][Rr][Ee][Dd]* | [Hh][Tt][Tt][Pp].* | [Uu][Rr][Ll].*)
        spwn_withheld="$spwn_withheld$spwn_name GIT_CONFIG_VALUE_${spwn_name##*_} " ;;
    esac
done
[ "$spwn_withheld" = ' ' ] || for spwn_word; do
    case $spwn_word in GIT_CONFIG_*=*)
        spwn_name=${spwn_word%%=*}
        case $spwn_withheld in *" $spwn_name "*) spwn_word=$spwn_name=spwn-env.withheld ;; esac ;;
    esac
    shift && set -- "$@" "$spwn_word"
done

# A login that has expired is renewed by one starting agent at a time.
for spwn_word; do
    case $spwn_word in env | */env | *=*) continue ;; esac
    spwn_file=${spwn_transcripts%/*}
    case ${spwn_word##*/} in
        claude) [ -e "$spwn_file/.credentials.json" ] || [ -e "$spwn_file/spwn-env/kept-login" ] ;;
        *) [ "${spwn_word##*/}" = codex ] ;;
    esac || break
    [ -e "$spwn_folder/briefing" ] || break # without one, agents use the host's own folders
    spwn_env agent renew -- "$spwn_folder" "${spwn_word##*/}" </dev/null >/dev/null 2>&1
    break
done

# spwn opens a session's agent with `--session-id ID` once, and with `--resume ID` ever after. If
# that first pane was refused, there is nothing to resume, and the session could never open.
spwn_previous='' spwn_unborn=''
for spwn_word; do
    case $spwn_previous:$spwn_word in
        *:--fork-session) spwn_unborn='' && break ;;
        --session-id:*[!0-9a-f-]* | --resume:*[!0-9a-f-]*) ;;
        --session-id:?*) { true >"$spwn_folder/conversation-$spwn_word"; } 2>/dev/null ;;
        --resume:?*)
            [ ! -e "$spwn_folder/conversation-$spwn_word" ] || spwn_unborn=yes
            for spwn_file in "$spwn_transcripts"/*/"$spwn_word.jsonl"; do
                [ ! -e "$spwn_file" ] || spwn_unborn=''
            done
            ;;
    esac
    spwn_previous=$spwn_word
done
[ -z "$spwn_unborn" ] || for spwn_word; do
    [ "$spwn_word" != --resume ] || spwn_word=--session-id
    shift && set -- "$@" "$spwn_word"
done
