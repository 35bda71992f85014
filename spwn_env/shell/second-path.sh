#!/bin/sh
# Usage: second-path.sh WORKTREE PATH
# Run as root in a container with a synced worktree: makes PATH lead to it too.
set -e
case $1/ in "$2"/*) exit ;; esac
[ ! -L "$2" ] || exit 0
mkdir -p "${2%/*}/"
[ ! -e "$2" ] || mv "$2" "$2.image"
ln -s "$1" "$2"
