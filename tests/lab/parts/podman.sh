# shellcheck shell=bash disable=SC2034
# Podman's Docker API, twice: as root ($LAB_PODMAN_ROOTFUL) and as the tests' user ($LAB_PODMAN_ROOTLESS).
packages="catatonit containernetworking-plugins podman tini uidmap"
needs=debian

# serve_podman NAME NETWORK [COMMAND…]: COMMAND changes the user.
serve_podman() {
  local name=$1 network=$2 folder=$LAB/podman/$1 endpoint=unix://$LAB/podman/$1/api.sock # paths must be short
  shift 2
  if ! is_alive "$RUN/podman-$name.server"; then
    remove_podman "$name"
    mkdir -p "$folder/run"
    cat >"$folder/containers.conf" <<CONF
[containers]
default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]
netns = "$network"
[network]
network_config_dir = "$folder/networks"
[engine]
cgroup_manager = "cgroupfs"
events_logger = "file"
runtime = "runc"
tmp_dir = "$folder/tmp"
CONF
    [ $# -eq 0 ] || chown -R "$TEST_USER" "$folder"
    # Podman's containers outlive its service; a process namespace ends them with it.
    serve "podman-$name" tini -sg -- \
      unshare --mount --propagation slave --pid --mount-proc --fork --kill-child \
      tini -- "$@" env -i PATH="$PATH" HOME="$folder" XDG_RUNTIME_DIR="$folder/run" \
      CONTAINERS_CONF="$folder/containers.conf" podman --root "$folder/data" \
      --runroot "$folder/run/data" --storage-driver overlay system service --time 0 "$endpoint"
  fi
  wait_until docker -H "$endpoint" version
  chown "$TEST_USER" "$folder/api.sock"
  docker save "$LAB_IMAGE_DEBIAN" | docker -H "$endpoint" load
  publish "LAB_PODMAN_$(tr '[:lower:]' '[:upper:]' <<<"$name")" "$endpoint"
}

remove_podman() { rm -rf "${LAB:?}/podman/$1"; }

start() {
  own_engine || unavailable "Podman is started only in the lab's own network"
  serve_podman rootful bridge
  serve_podman rootless host setpriv --reuid "$TEST_USER" --regid 100 --clear-groups
}

stop() {
  remove_podman rootful
  remove_podman rootless
}
