# shellcheck shell=bash disable=SC2034
# The image of most tests.
needs=base

start() {
  debian_image debian debian:bookworm-slim ca-certificates curl git openssh-client procps python3
}
