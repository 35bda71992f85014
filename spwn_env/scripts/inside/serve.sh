#!/bin/sh
# The far end of transports/shell.py, which sets $mark and sends this text to `sh`.
# A request is "KIND LINES BYTES", that many lines of script, and that many bytes of input.
# The input of a `define` is its script, which is then read far more quickly.
# Its reply is ".", the output, "MARK CODE", the error output, and MARK again.
# After the line "leave", `sh` takes this text from the link's next user.
# shellcheck disable=SC2154
serve() {
  # A request that has arrived is finished, even if the link is cut meanwhile.
  trap '' HUP
  exec 3>&1
  printf '%s' "$mark"
  while read -r kind lines bytes; do
    # Anything else is input that was left unread, when no process could be started to read it.
    case $kind in define | run) ;; leave) return ;; *) exit 1 ;; esac
    script=
    while [ "$lines" -gt 0 ]; do
      IFS= read -r line || exit
      script="$script$line
"
      lines=$((lines - 1))
    done
    printf .
    errors=
    if [ "$kind" = define ]; then
      script=$(head -c "$bytes") || exit
      eval "$script" </dev/null
    elif [ "$bytes" = 0 ]; then
      errors=$(attempt </dev/null)
    else
      errors=$(head -c "$bytes" | {
        (attempt)
        code=$?
        cat >/dev/null
        exit "$code"
      })
    fi
    printf '%s%s %s%s' "$mark" "$?" "$errors" "$mark"
  done
  exit
}

attempt() {
  exec 2>&1 >&3 3>&-
  set -e
  eval "$script"
}

serve
