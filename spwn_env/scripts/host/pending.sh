# shellcheck shell=sh
# The environment is not ready, so finish it first.
spwn_revive "$@"
