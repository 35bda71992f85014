"""What we tell the user: in logs, and on stderr, where a host may also look for commands."""

import fcntl
import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

verbose = bool(os.environ.get("SPWN_ENV_VERBOSE"))

_secrets: set[str] = set()
# Shorter values, such as "1" or "true", would blank out ordinary text.
_SHORTEST_SECRET = 6
_CONTROL = r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029]"
MAX_LOG_BYTES = 8 << 20
_START_BYTES, _END_BYTES = 1 << 20, 2 << 20
_GAP = b"[spwn-env: this log grew too long, so lines are left out here]\n"


def hide(values: Iterable[str]) -> None:
    """Keep these values out of everything that is printed or logged from now on."""
    lines = (line.strip() for value in values for line in value.splitlines())
    _secrets.update(line for line in lines if len(line) >= _SHORTEST_SECRET)


def harmless(text: str | bytes) -> str:
    """Make `text` valid UTF-8, with no secret, control code or line that spwn would obey."""
    raw = text if isinstance(text, bytes) else text.encode(errors="replace")
    clean = raw.decode(errors="replace")
    clean = clean if clean.isprintable() else re.sub(_CONTROL, "", clean)
    for secret in sorted(_secrets, key=len, reverse=True):
        clean = clean.replace(secret, "[hidden]")
    return clean.replace("::spwn:", ": :spwn:")


def write(text: str | bytes) -> None:
    # A reader that has gone away must not stop a half-made environment from being finished.
    with suppress(OSError):
        print(harmless(text), file=sys.stderr, flush=True)


def say(message: str) -> None:
    write(f"spwn-env: {message}")


def warn(message: str) -> None:
    say(f"warning: {message}")


def size(count: float) -> str:
    unit, scale = ("GB", 1e9) if count >= 1e9 else ("MB", 1e6)
    return f"{count / scale:.1f} {unit}"


def trace(what: str, seconds: float) -> None:
    if verbose:
        first, more, _ = what.partition("\n")  # the rest is one of our scripts
        say(f"[{seconds * 1000:.0f} ms] {first}{'…' if more else ''}")


def log(path: Path, lines: bytes) -> None:
    """Append to a log, whose middle goes if it grows too long. Several may write at once."""
    with open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600), "r+b", 0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.write(lines)
        if (size := file.tell()) <= MAX_LOG_BYTES:
            return
        start = os.pread(file.fileno(), _START_BYTES, 0).partition(_GAP)[0]
        end = os.pread(file.fileno(), _END_BYTES, size - _END_BYTES)
        file.truncate(start.rfind(b"\n") + 1)
        file.write(_GAP + end[end.find(b"\n") + 1 :])
