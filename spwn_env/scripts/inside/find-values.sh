#!/bin/sh
# Usage: find-values.sh FOLDER…
# Standard input: the values, a line each; an empty line; then more files, each ending in a NUL.
# Prints the files that hold one of the values.
set -e
for program in find grep xargs; do command -v $program >/dev/null; done
values=/dev/shm/spwn-env-values
trap 'rm -f $values' EXIT
while IFS= read -r value && [ -n "$value" ]; do printf '%s\n' "$value"; done >$values
set +e
# shellcheck disable=SC2016
xargs -0 sh -c 'find "$@" -maxdepth 0 -type f -exec grep -lF -f "$0" {} +' $values 2>/dev/null
[ $# = 0 ] || find "$@" -type f -exec grep -lF -f $values {} +
exit 0
