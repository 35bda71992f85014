"""What the sync has to tell the user. It often runs in the background, with nobody to tell."""

import os
from contextlib import suppress

from spwn_env import output
from spwn_env.state import Session

_MOST_SHOWN = 10


def post(session: Session, text: str) -> None:
    line = output.harmless(text).replace("\n", " ").encode() + b"\n"
    for path in (session.log, session.folder / "notices"):
        with (
            suppress(OSError),
            open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "wb") as file,
        ):
            file.write(line)


def take(session: Session) -> list[str]:
    """The notices that nobody has seen yet."""
    taken = session.folder / f"notices.{os.urandom(4).hex()}"
    try:
        (session.folder / "notices").rename(taken)
    except FileNotFoundError:
        return []
    lines = list(dict.fromkeys(taken.read_text(errors="replace").splitlines()))
    taken.unlink()
    if len(lines) > _MOST_SHOWN:
        lines[_MOST_SHOWN:] = [f"`spwn-env logs` has {len(lines) - _MOST_SHOWN} more."]
    return lines


def show(session: Session) -> None:
    for line in take(session):
        output.warn(line)
