#!/bin/sh
# Gives this session its own environment. Written by `spwn-env init`.

# With no prefix, spwn would run the session on this machine. `up` replaces this one.
if [ -z "${SPWN_EXEC-}" ]; then
    refusal="/bin/sh -c 'echo spwn-env did not run. See the Hooks panel. >&2; exit 125' sh"
    printf '::spwn:set:: %s=%s\n' exec "$refusal" execHeadless "$refusal"
fi

PATH=$PATH:$HOME/.local/bin:/opt/homebrew/bin:/usr/local/bin
if ! command -v spwn-env >/dev/null; then
    echo "This session needs spwn-env, which is not installed." >&2
    echo "Install it (\`pipx install\` its clone or git URL), then run this hook again." >&2
    exit 1
fi
exec spwn-env up
