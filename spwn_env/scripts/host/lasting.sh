# shellcheck shell=sh disable=SC2154
# For direct.sh's watcher: keeps a supervisor (entry/supervisor) at work while a command lasts.
# It writes a line to our pipe of ticks every two seconds, so the pipe's end says that it has died.

spwn_calls=0

spwn_call_supervisor() {
    [ -n "$spwn_is_supervised" ] && [ -z "${SPWN_ENV_STEP-}" ] && [ -p "$spwn_pipe" ] || return
    spwn_calls=$((spwn_calls + 1))
    # One that does not answer is started again at the 2nd call, the 4th, the 8th and so on.
    if [ "$spwn_calls" != 1 ] ||
        ! { read -r spwn_supervisor <"$spwn_folder/keeper/pid" && kill -0 "$spwn_supervisor"; }; then
        [ $((spwn_calls & (spwn_calls - 1))) != 0 ] || spwn_env remote keep -- "$spwn_folder"
    fi </dev/null
    [ -p "$spwn_pipe.ticks" ] || mkfifo "$spwn_pipe.ticks" || return
    # Until the supervisor has opened its end, `sleep` holds it, which puts a limit on the wait.
    # shellcheck disable=SC2094
    exec 6<>"$spwn_pipe.ticks" 5<"$spwn_pipe.ticks"
    sleep 2 >&6 5<&- &
    exec 6>&-
    echo "$spwn_token" 1<>"$spwn_folder/keeper/bell" || :
}

# Returns after about two seconds. Giving up on a silent engine depends on no supervisor.
spwn_pause() {
    if [ "$spwn_calls" = 0 ] || spwn_is_waiting; then
        sleep 2
    elif read -r _ <&5; then
        spwn_calls=1
    else
        spwn_call_supervisor || sleep 2
    fi
}
