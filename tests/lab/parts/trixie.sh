# shellcheck shell=bash disable=SC2034
# debian:trixie-slim, from which the default image is built.
needs=base
inputs="images/*/Dockerfile"

start() { stand_in trixie apt-trixie; }
