# shellcheck shell=bash disable=SC2034
# Compose and buildx, in a folder that each test's Docker config links to.

prepare() {
  if has micromamba; then conda_install docker-compose docker-buildx; fi
}

start() {
  local name folder
  mkdir -p "$PART/cli-plugins"
  for name in docker-compose docker-buildx; do
    for folder in "$PART/conda/bin" "$HOME/.docker/cli-plugins" /usr/{,local/}lib{,exec}/docker/cli-plugins ''; do
      [ ! -x "$folder/$name" ] || break
    done
    [ -n "$folder" ] || unavailable "neither $name nor micromamba is installed"
    ln -sf "$folder/$name" "$PART/cli-plugins/"
  done
  mkdir -p "$LAB/home/.docker"
  ln -sfn "$PART/cli-plugins" "$LAB/home/.docker/cli-plugins"
  if is_root; then chown "$TEST_USER" "$LAB/home/.docker"; fi
  publish LAB_DOCKER_PLUGINS "$PART/cli-plugins"
}
