#!/bin/sh
# BSD's cp has -c, to clone, and no long options.
for word; do
  shift
  case $word in
  --?*) echo "cp: illegal option -- -" >&2 && exit 64 ;;
  -c) ;;
  *) set -- "$@" "$word" ;;
  esac
done
exec /usr/libexec/gnu-cp "$@"
