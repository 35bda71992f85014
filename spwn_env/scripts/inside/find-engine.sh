#!/bin/sh
# Prints the path of the first Docker socket that this user may use.
chosen=${DOCKER_HOST:-$(docker context inspect -f '{{.Endpoints.docker.Host}}' 2>/dev/null || :)}
for socket in "${chosen#unix://}" /var/run/docker.sock "${XDG_RUNTIME_DIR-}/docker.sock"; do
    if [ -S "$socket" ] && [ -w "$socket" ]; then
        echo "$socket"
        break
    fi
done
