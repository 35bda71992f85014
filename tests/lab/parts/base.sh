# shellcheck shell=bash disable=SC2034
# debian:bookworm-slim, and a server on the bridge that has all of $LAB/www as $LAB_WWW.
packages="apt-utils debian-archive-keyring mmdebstrap"
needs=docker
inputs="images/*/Dockerfile"

start() {
  if own_engine; then
    publish LAB_WWW "http://$LAB_BRIDGE:8800"
    serve www /usr/bin/python3 -m http.server --bind "$LAB_BRIDGE" --directory "$LAB/www" 8800
  fi
  stand_in bookworm apt
}
