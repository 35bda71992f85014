#!/bin/sh
# Usage: hand-back.sh USER FOLDER… -- MOUNT…
# Run as root in a container: gives USER what root has made in the folders. Each MOUNT is the
# host's or another session's too, and is left alone.
owner=$(id -u "$1"):$(id -g "$1")
shift
folders=yes
for word; do
    shift
    if [ "$word" = -- ]; then
        folders='' && set -- "$@" -xdev
    elif [ -n "$folders" ]; then
        set -- "$@" "$word"
    else
        set -- "$@" -path "$(printf %s "$word" | sed 's/[][*?\\]/\\&/g')" -prune -o
    fi
done
find "$@" -user 0 -exec chown -h "$owner" {} + || :
