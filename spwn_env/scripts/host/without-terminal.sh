#!/bin/sh
# Usage: without-terminal.sh COMMAND…
# Runs COMMAND with a pipe in place of each terminal: spwn starts headless runs on one too.
pipes=${0%/*}/../panes/$SPWN_ENV_PANE
mkfifo "$pipes.0" "$pipes.1" "$pipes.2" || exit 125
exec 6<&0
cat <&6 >"$pipes.0" 2>/dev/null &
feeder=$!
cat <"$pipes.1" 6<&- &
cat <"$pipes.2" >&2 6<&- &
exec 6<"$pipes.0" 7>"$pipes.1" 8>"$pipes.2"
rm "$pipes.0" "$pipes.1" "$pipes.2"
"$@" <&6 >&7 2>&8 6<&- 7>&- 8>&-
status=$?
exec 6<&- 7>&- 8>&- 2>/dev/null
kill "$feeder"
# As with `docker exec`, what is left in the background has two seconds to let go of the output.
trap : ALRM
( (sleep 2 && kill -s ALRM $$) </dev/null >/dev/null &)
wait
exit "$status"
