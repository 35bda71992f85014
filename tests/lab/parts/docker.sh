# shellcheck shell=bash disable=SC2034
# The user's Docker if it answers. Else our own, in network and mount namespaces of its own.

users_endpoint() {
  local endpoint
  has docker || return
  endpoint=$(env -u DOCKER_HOST ${USERS_DOCKER_HOST:+"DOCKER_HOST=$USERS_DOCKER_HOST"} \
    docker context inspect --format '{{.Endpoints.docker.Host}}') || return
  # The tests mount folders of this machine, so an engine elsewhere is of no use.
  [ -S "${endpoint#unix://}" ] && docker -H "$endpoint" version >/dev/null && echo "$endpoint"
}

USERS_DOCKER_HOST=${DOCKER_HOST:-}
namespace=spwn-env-lab-$(checksum <<<"$LAB")
if ! is_alive "$RUN/dockerd.server" && ! users_endpoint >/dev/null 2>&1; then
  packages="docker.io iproute2 iptables"
fi

start_own_engine() {
  local server
  for server in "$LAB"/run/*/*.server; do end_server "$server"; done # they are in the old network
  stop
  ip netns add "$namespace"
  ip -n "$namespace" link set lo up
  publish LAB_NETNS "/run/netns/$namespace"
  echo '{}' >"$PART/daemon.json"
  # Its mounts end with it, however it ends.
  serve dockerd unshare --mount --propagation slave dockerd -H "$1" --group docker \
    --config-file "$PART/daemon.json" --data-root "$PART/data" --exec-root "$PART/exec" \
    --pidfile "$PART/exec/pid" --bip 10.213.0.1/20 --shutdown-timeout 2
}

start() {
  local endpoint
  if ! own_engine && endpoint=$(users_endpoint); then
    if is_root; then publish LAB_DOCKER_GROUP "$(stat -Lc %g "${endpoint#unix://}")"; fi
  else
    can_install || unavailable "no Docker engine answers, and starting one takes root on Debian"
    endpoint=unix://$LAB/docker.sock
    is_alive "$RUN/dockerd.server" || start_own_engine "$endpoint"
    publish LAB_DOCKER_GROUP docker
  fi
  wait_until docker -H "$endpoint" version
  publish LAB_DOCKER_HOST "$endpoint"
  publish DOCKER_HOST "$endpoint"
  publish LAB_BRIDGE "$(docker network inspect bridge --format '{{(index .IPAM.Config 0).Subnet}}' |
    sed 's,\.[01]/.*,.1,')"
}

# A user's own engine keeps only the lab's base images.
remove_images_of_tests() {
  local file images
  images=$(
    docker images --quiet spwn-env-lab/derived
    for file in "$LAB"/home/*.owner; do
      docker images --quiet --filter "label=spwn-env.owner=$(basename "$file" .owner)"
    done
  )
  # shellcheck disable=SC2086 # a list of ids
  [ -z "$images" ] || docker rmi --force $images >/dev/null || true
}

stop() {
  if [ -n "${LAB_DOCKER_HOST:-}" ] && ! own_engine; then remove_images_of_tests; fi
  rm -f "$LAB"/home/*.owner
  if [ -e "/run/netns/$namespace" ]; then ip netns delete "$namespace"; fi
  rm -rf "$PART/data" "$PART/exec" "$LAB/docker.sock"
  mkdir -p "$PART/exec"
}
