"""The host paths that a container has mounted, which may go away while it exists."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from shlex import quote
from typing import Any

from spwn_env.model.session import Session
from spwn_env.model.spec import Mount
from spwn_env.util import output


def note(session: Session, mounts: Iterable[Mount]) -> None:
    """Record which folder each source is now. A mounted file outlasts its name, so it has 0."""
    sources = (mount.source for mount in mounts if mount.kind == "bind")
    session.record.place["sources"] = {path: _folder_id(path) for path in sources}


def replaced(session: Session) -> list[str]:
    """The folders that were removed or made again, so that the container has a dead one."""
    noted = session.record.place.get("sources", {})
    return [path for path, was in noted.items() if was and _folder_id(path) != was]


def shell_test(paths: Iterable[str]) -> str:
    """A launcher's condition that holds until one of those that exist now goes away."""
    return " && ".join(f"[ -e {quote(p)} ]" for p in paths if os.path.exists(p)) or ":"


@contextmanager
def stand_ins(session: Session, container: Any, current: Iterable[Mount]) -> Iterator[None]:
    """Docker starts no container that lacks a source, so put something there for that moment:
    a link to what now goes to the same target, such as a newer agent, or else an empty one."""
    by_target = {mount.target: mount.source for mount in current}
    noted = session.record.place.get("sources", {})
    with ExitStack() as undo:
        for mount in container["Mounts"]:
            path = Path(mount["Source"].removeprefix("/host_mnt"))  # as Docker Desktop reports it
            if mount["Type"] != "bind" or os.path.lexists(path):
                continue
            for parent in reversed([each for each in path.parents if not each.exists()]):
                parent.mkdir()
                undo.callback(_remove, parent)
            successor = by_target.get(mount["Destination"], "")
            if os.path.exists(successor):
                path.symlink_to(successor)
            else:
                path.mkdir() if noted.get(str(path), not path.suffix) else path.touch()
            undo.callback(_remove, path)
            if any(each.source == str(path) for each in session.spec.mounts):
                output.warn(f"{path} is gone, so its mount is empty until it is back.")
        yield
        noted |= {path: _folder_id(path) for path, was in noted.items() if was}


def _folder_id(path: str) -> int:
    return os.stat(path).st_ino if os.path.isdir(path) else 0


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.rmdir() if path.is_dir() and not path.is_symlink() else path.unlink()
