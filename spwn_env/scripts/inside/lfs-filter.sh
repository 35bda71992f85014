#!/bin/sh
# Usage: lfs-filter.sh clean|smudge PATH
# Git's filter for LFS files where git-lfs may be missing. Without a filter, a commit would store
# whole files in place of their pointers, and a checkout would stop half-way. It downloads nothing.
set -e
if command -v git-lfs >/dev/null; then exec git-lfs "$1" -- "$2"; fi

version='version https://git-lfs.github.com/spec/v1'
common=$(git rev-parse --git-common-dir)
draft=$common/lfs/tmp/filter.$$ oid=''
mkdir -p "${draft%/*}"
trap 'rm -f "$draft"' EXIT
cat >"$draft"
size=$(($(wc -c <"$draft")))
if [ "$size" -lt 1024 ] && grep -qxF "$version" "$draft"; then
  oid=$(sed -n 's/^oid sha256:\([0-9a-f]\{64\}\)$/\1/p' "$draft")
fi

place() { printf '%s\n' "$oid" | sed 's|^\(..\)\(..\)|lfs/objects/\1/\2/&|'; }

if [ "$1" = clean ] && [ -z "$oid" ] && [ "$size" != 0 ]; then
  oid=$(sha256sum <"$draft" 2>/dev/null || shasum -a 256 <"$draft")
  oid=${oid%% *}
  stored=$common/$(place)
  mkdir -p "${stored%/*}"
  mv -f "$draft" "$stored"
  printf '%s\n' "$version" "oid sha256:$oid" "size $size"
  exit
fi
if [ "$1" = smudge ] && [ -n "$oid" ]; then
  { read -r borrowed <"$common/objects/info/alternates"; } 2>/dev/null || borrowed=$common/objects
  for stored in "$common/$(place)" "${borrowed%/*}/$(place)"; do
    [ ! -f "$stored" ] || { cat "$stored" && exit; }
  done
  echo "spwn-env: $2 stays a pointer: it takes git-lfs to download its content." >&2
fi
cat "$draft"
