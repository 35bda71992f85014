"""The scripts that we ship, by where they run, and the writing of shell text.

host/ runs on the user's machine, inside/ in an environment, and image/ before one starts.
"""

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from shlex import quote

FOLDER = Path(__file__).parent
# Names that some `sh` holds read-only, fills in itself or acts on, and those of our own scripts.
_RESERVED = (
    r"E?UID|PPID|GROUPS|SHELLOPTS|BASH(OPTS|PID|_(?!ENV)\w+)|KSH_VERSION|S?RANDOM|SECONDS|LINENO"
    r"|EPOCH\w+|HISTCMD|FUNCNAME|DIRSTACK|PIPESTATUS|OPTIND|IFS|CDPATH|_|spwn_\w+"
)


@cache
def source(name: str) -> str:
    return (FOLDER / name).read_text(encoding="utf-8")


def assignments(**variables: str) -> str:
    return "".join(f"{name}={quote(value)}\n" for name, value in variables.items())


def exports(env: Mapping[str, str]) -> str:
    """Shell text that gives these variables to the command in "$@"."""
    return "\n".join(
        f"export {name}={quote(value)}"
        if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) and not re.fullmatch(_RESERVED, name)
        else f'set -- env {quote(f"{name}={value}")} "$@"'  # a shell cannot hold UID, or a.b
        for name, value in env.items()
    )
