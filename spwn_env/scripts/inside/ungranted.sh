# shellcheck shell=sh disable=SC2154,SC2317,SC2329,SC3013
# Stands before git, gh or curl on PATH, alone in its folder; see features/access/ungranted.py.
spwn_own=:${0%/*}: spwn_path=:$PATH:
# Another wrapper further on must not find us again.
while [ "${spwn_path#*"$spwn_own"}" != "$spwn_path" ]; do
    spwn_path=${spwn_path%%"$spwn_own"*}:${spwn_path#*"$spwn_own"}
done
spwn_path=${spwn_path#:}
PATH=${spwn_path%:}

# A terminal signals the program too. Any other caller signals only us.
spwn_run() {
    if [ -t 0 ]; then
        "$spwn_name" "$@"
    else
        { "$spwn_name" "$@" <&9 9<&- & } 9<&0
        trap 'kill $! 2>/dev/null' HUP INT QUIT TERM
        wait $! 2>/dev/null
    fi
    spwn_status=$?
}

spwn_curl() {
    spwn_port='' spwn_is_silent='' spwn_shows=''
    for spwn_word; do
        case $spwn_word in
            --silent) spwn_is_silent=yes ;;
            --show-error | --verbose) spwn_shows=yes ;;
            --*) ;;
            -*)
                case $spwn_word in *s*) spwn_is_silent=yes ;; esac
                case $spwn_word in *[Sv]*) spwn_shows=yes ;; esac
                ;;
            *)
                spwn_word=${spwn_word#http*://}
                spwn_word=${spwn_word%%[/?]*}
                case $spwn_word in localhost:* | 127.0.0.1:*) spwn_port=${spwn_word#*:} ;; esac
                ;;
        esac
    done
    case $spwn_port in '' | 0* | *[!0-9]* | ??????*) return ;; esac
    [ -z "$spwn_is_silent" ] || [ -n "$spwn_shows" ] || return
    # Asked beforehand, so that curl can take our place.
    [ ! -r /proc/net/tcp ] ||
        grep -qs ":$(printf %04X "$spwn_port") 0*:0000 0A" /proc/net/tcp /proc/net/tcp6 ||
        spwn_report port "$spwn_port"
}

spwn_gh() {
    spwn_run "$@"
    case ${1-}:$spwn_status in *:4 | auth:1) spwn_report gh ;; esac
    exit "$spwn_status"
}

spwn_git() {
    spwn_last='' spwn_folder=.
    for spwn_word; do
        case $spwn_last:$spwn_word in
            -C:*) spwn_folder=$spwn_word ;;
            -c:* | *:-*) ;;
            *:push | *:pull | *:fetch | *:ls-remote) break ;;
            *) return ;;
        esac
        spwn_last=$spwn_word spwn_word=''
    done
    [ -n "${spwn_word-}" ] || return
    spwn_run "$@"
    # A rejected push or a conflict exits 1, and so does a pull whose fetch has failed.
    case $spwn_word:$spwn_status in
        push:128) spwn_kind=push ;;
        fetch:128 | ls-remote:128) spwn_kind=fetch ;;
        pull:1) spwn_kind=fetch && ! spwn_parse --verify FETCH_HEAD >/dev/null ;;
        *) false ;;
    esac &&
        [ "$(spwn_parse --show-toplevel)" -ef "$spwn_worktree" ] && spwn_report "$spwn_kind"
    exit "$spwn_status"
}

spwn_parse() { git -C "$spwn_folder" rev-parse "$@" 2>/dev/null; }

"spwn_$spwn_name" "$@"
exec "$spwn_name" "$@"
