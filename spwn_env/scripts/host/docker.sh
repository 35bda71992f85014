# shellcheck shell=sh disable=SC2154
# The Docker provider's part of a launcher; see direct.sh.

# The pane's own settings must not lead anywhere but to the recorded engine.
unset DOCKER_HOST DOCKER_CONTEXT DOCKER_TLS DOCKER_TLS_VERIFY DOCKER_CERT_PATH DOCKER_API_VERSION
export DOCKER_CLI_HINTS=false PATH="$spwn_path"
[ -z "${SPWN_ENV_STEP-}" ] || spwn_user=$spwn_step_user spwn_setpriv=''

spwn_attempt() {
    spwn_size=''
    if [ "$spwn_mode" = tty ] && [ -t 0 ] && [ -t 1 ]; then
        spwn_size=$(stty size 2>/dev/null) || spwn_size='0 0'
    fi
    set -- /bin/sh /run/spwn-env/session/inside.sh "$spwn_token" "$spwn_cwd" "$spwn_size" "$@"
    set -- "$spwn_container" ${spwn_setpriv:+"$spwn_setpriv" --no-new-privs} "$@"
    # Docker holds back its detach keys, and the default is Ctrl-P, Claude's history key.
    [ -z "$spwn_size" ] || set -- -t --detach-keys 'ctrl-^,ctrl-^,ctrl-^' "$@"
    set -- exec -i --user "$spwn_user" ${SPWN_ENV_VALUES:+-e SPWN_ENV_VALUES} \
        -e "SPWN_ENV_PANE=$spwn_token" "$@"
    eval "set -- $spwn_docker"' "$@"'
    # With a terminal, stderr is Docker's alone, and a first failure is soon repaired.
    if [ -n "$spwn_size" ] && [ "$spwn_tries" = 0 ]; then
        spwn_client "$@" 2>/dev/null
    else
        spwn_client "$@"
    fi
}

spwn_engine_call() {
    eval "(exec $spwn_docker"' "$@")' </dev/null
}

spwn_reap() {
    spwn_engine_call exec --user "$spwn_user" "$spwn_container" \
        /bin/sh /run/spwn-env/session/reap.sh "$spwn_token" && return
    # At limits.pids nothing starts in there. A second container sees the same processes.
    # This repeats DockerTransport.run_beside, as it must work once spwn-env has been removed.
    spwn_image=$(spwn_engine_call container inspect \
        -f '{{if .State.Running}}{{.Image}}{{end}}' "$spwn_container")
    [ -n "$spwn_image" ] && spwn_engine_call run --rm "--pid=container:$spwn_container" \
        --network=none --pids-limit=64 --security-opt=no-new-privileges "--user=$spwn_user" \
        "--label=spwn-env.name=$spwn_container" \
        --entrypoint=/bin/sh "$spwn_image" -c "$(cat "$spwn_folder/session/reap.sh")" sh "$spwn_token"
}

# Any real call can queue for half a minute behind a hundred starting containers.
spwn_ping() {
    printf 'GET /_ping HTTP/1.0\r\n\r\n' | eval "$spwn_docker system dial-stdio"
}

spwn_lost() {
    spwn_why="The command was cut off: its container, or Docker, was stopped. It was not run again.
Reopen this pane to go on."
    case $spwn_status in
        129 | 130 | 141 | 143) return ;; # the client was signalled, or its reader has gone
        137)
            # Not OOMKilled, which stays set once any process was killed for memory. The end
            # is just ahead: the event may come late, and Docker rounds down to a second.
            set -- events --since=1m --until=-2s '--format={{.Action}}' --filter=event=oom \
                --filter=event=kill "--filter=container=$spwn_container"
            [ "$(spwn_engine_call "$@" 2>&1 | tail -n 1)" != oom ] ||
                spwn_why="The container was killed for lack of memory. $spwn_memory_remedy"
            ;;
    esac
    echo "spwn-env: $spwn_why" >&2
}
