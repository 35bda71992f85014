#!/bin/sh
# Usage: second-path.sh WORKTREE PATH
# Run as root in a container: makes PATH lead to the worktree too.
set -e
case $1/ in "$2"/*) exit ;; esac
[ ! -L "$2" ] || exit 0
mkdir -p "${2%/*}/"
[ ! -e "$2" ] || mv "$2" "$2.image"
ln -s "$1" "$2"
