# shellcheck shell=bash disable=SC2034
# Programs that tests start for themselves.
packages="bubblewrap docker-registry procps zsh"
