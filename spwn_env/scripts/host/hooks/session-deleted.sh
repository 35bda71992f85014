#!/bin/sh
# Removes this session's environment. Written by `spwn-env init`.

PATH=$PATH:$HOME/.local/bin:/opt/homebrew/bin:/usr/local/bin
if ! command -v spwn-env >/dev/null; then
    echo "spwn-env is not installed, so this session's environment, if it has one, stays." >&2
    echo "Install it (\`pipx install\` its clone or git URL), then run \`spwn-env gc\`." >&2
    exit 1
fi
exec spwn-env down
