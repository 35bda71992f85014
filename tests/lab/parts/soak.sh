# shellcheck shell=bash disable=SC2034
# A small disk that the soak may fill, and an engine that starts after it is mounted, and so sees it.
needs="docker debian"
optional=yes

start() {
  own_engine || unavailable "mounting a disk takes the lab's own engine, and root"
  local endpoint=unix://$LAB/soak.sock
  if ! is_alive "$RUN/engine.server"; then
    stop
    mkdir -p "$PART/disk"
    mount -t tmpfs -o size=128m,mode=1777 spwn-env-soak "$PART/disk"
    echo '{}' >"$PART/daemon.json"
    serve engine unshare --net --mount --propagation slave \
      dockerd -H "$endpoint" --group docker --config-file "$PART/daemon.json" --shutdown-timeout 2 \
      --data-root "$PART/data" --exec-root "$PART/exec" --pidfile "$PART/exec/pid"
  fi
  wait_until docker -H "$endpoint" version
  docker save "$LAB_IMAGE_DEBIAN" | docker -H "$endpoint" load
  publish LAB_SOAK_HOST "$endpoint"
  publish LAB_SOAK_DISK "$PART/disk"
}

stop() {
  if mountpoint -q "$PART/disk"; then umount --lazy "$PART/disk"; fi
  rm -rf "$PART/data" "$PART/exec" "$LAB/soak.sock"
}
