"""What the sync has to tell the user. It often runs in the background, with nobody to tell."""

import os
from contextlib import suppress
from pathlib import Path

from spwn_env.model.session import Session
from spwn_env.util import output

_MOST_SHOWN = 10
_unwritten: dict[Path, list[str]] = {}  # by session folder: what a full disk would not take


def post(session: Session, text: str) -> None:
    line = output.harmless(text).replace("\n", " ")
    with suppress(OSError):
        _append(session.log, line)
    try:
        _append(session.notices, line)
    except OSError:
        _unwritten.setdefault(session.folder, []).append(line)


def take(session: Session) -> list[str]:
    """The notices that nobody has seen yet."""
    taken = session.folder / f"notices.{os.urandom(4).hex()}"
    lines = _unwritten.pop(session.folder, [])
    with suppress(OSError):
        session.notices.rename(taken)
        lines[:0] = taken.read_text(errors="replace").splitlines()
        taken.unlink()
    lines = list(dict.fromkeys(lines))
    if len(lines) > _MOST_SHOWN:
        lines[_MOST_SHOWN:] = [f"`spwn-env logs` has {len(lines) - _MOST_SHOWN} more."]
    return lines


def show(session: Session) -> None:
    for line in take(session):
        output.warn(line)


def _append(path: Path, line: str) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "wb") as file:
        file.write(f"{line}\n".encode())
