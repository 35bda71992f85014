# shellcheck shell=bash disable=SC2034
# A machine to log in to, with one user for each login shell. tests/ssh/compose.yaml starts it.
needs=debian

start() {
  local tools="fish openssh-server rsync tcsh zsh"
  # shellcheck disable=SC2086 # a list of names
  index_packages $tools
  build_image sshd <<DOCKERFILE
FROM $LAB_IMAGE_DEBIAN
RUN apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends $tools \
 && mkdir -p /run/sshd && for shell in bash fish tcsh zsh; do useradd -m -p '*' -s /usr/bin/\$shell \$shell-user; done
DOCKERFILE
}
