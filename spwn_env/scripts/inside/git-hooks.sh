#!/bin/sh
# The session's git hooks, as functions for workspaces/git/hooks.py. They follow history.sh.
# The variables hold for a script that has called `find_hooks`.
# shellcheck disable=SC2154

hook_config() { git --git-dir="$gitdir" config "$@"; }

find_hooks() {
  common=$(cd "$(in_repo rev-parse --git-common-dir)" && pwd)
  chosen=$(hook_config --local core.hooksPath) || chosen=''
  folder=${chosen:-$common/hooks}
}

# Undoes `wrap_hook`: the environment may have got what was missing.
unwrap_hooks() {
  find_hooks
  if [ "$chosen" = "$common/hooks.wrapped" ]; then
    hook_config core.hooksPath "$(hook_config spwn-env.hooksPath)"
  fi
  for hook in "$common"/hooks.original/*; do
    ! grep -qs '^# Wrapped by spwn-env' "$common/hooks/${hook##*/}" || mv -f "$hook" "$common/hooks/"
  done
  rm -rf "$common/hooks.original" "$common/hooks.wrapped"
}

# list_hooks NAME…: core.hooksPath, then the name and the text of each that git would run.
list_hooks() {
  find_hooks
  printf '%s\0' "$chosen"
  for name; do
    [ -f "$folder/$name" ] && [ -x "$folder/$name" ] || continue
    printf '%s\0' "$name"
    # Husky's hooks in .husky/_ have sh run the scripts of the folder above.
    if [ -f "$folder/h" ] && grep -q '^\. .*/h"$' "$folder/$name"; then
      echo '#!/bin/sh' && cat "$folder/../$name" 2>/dev/null
    else
      cat "$folder/$name"
    fi | head -c 65536 | tr -d '\0'
    printf '\0'
  done
}

# lacking PROGRAM: prints it if it is missing, or else its interpreter if that is.
lacking() {
  found=$(PATH=$PATH:node_modules/.bin:.venv/bin && command -v -- "$1") || { echo "$1" && return; }
  case $found in */*) [ -e "$found" ] || { echo "$1" && return; } ;; *) return 0 ;; esac
  interpreter=$(head -c 200 "$found" | sed -n '1s|^#! *\(/usr/bin/env  *\(-S *\)*\)*\([^ ]*\).*|\3|p')
  [ -z "$interpreter" ] || command -v "$interpreter" >/dev/null || echo "$interpreter"
}

# wrap_hook NAME <WRAPPER. A folder that core.hooksPath names may be tracked, so it stays as it is.
wrap_hook() {
  find_hooks
  if [ -z "$chosen" ]; then
    [ -e "$common/hooks.original" ] || cp -Rp "$folder" "$common/hooks.original"
  elif [ "$chosen" != "$common/hooks.wrapped" ]; then
    folder=$common/hooks.wrapped
    mkdir -p "$folder"
    hook_config spwn-env.hooksPath "$chosen"
    hook_config core.hooksPath "$folder"
  fi
  rm -f "$folder/$1"
  cat >"$folder/$1"
  chmod 755 "$folder/$1"
}
