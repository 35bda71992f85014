"""Keeps the values of the host's variables that a session is given, in memory alone.

A revival starts from a pane, which lacks the hook's variables, and no secret may reach the disk.
So they are kept until `down` or a reboot: in /dev/shm, or on macOS in shared memory.
"""

import os
import re
import stat
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from spwn_env.config import variables
from spwn_env.model.session import Session
from spwn_env.model.spec import Spec
from spwn_env.util import files, output

if TYPE_CHECKING:
    from spwn_env.util.shared_memory import SharedMemory

STORE = Path(f"/dev/shm/spwn-env-{os.getuid()}")
_without_store: dict[str, dict[str, str]] = {}


def known(session: Session, spec: Spec) -> dict[str, str]:
    """Return the host's variables as `up` last saw them, and keep their secrets out of output."""
    kept = recall(session)
    host = {**os.environ, **kept, **variables.file_values(spec.env_files)}
    # What `pass_env` names is a secret. An env file or a ${localEnv:…} holds plain settings too.
    output.hide(
        host[n]
        for n in host.keys() & {*kept, *names_in(spec)}
        if n in spec.pass_env or variables.is_private(n, host[n]) or looks_secret(n, host[n])
    )
    return host


def names_in(spec: Spec) -> list[str]:
    """Return the host's variables that the config reads."""
    late = (name for text in spec.late_env.values() for name in variables.host_names(text))
    return [*spec.pass_env, *late, *spec.host_names]


def has_store() -> bool:
    """Whether another process can read the values that this one was given."""
    return not _without_store


def script_path(session: Session) -> Path:
    return STORE / f"{session.name}.sh"


def forget(session: Session) -> None:
    _without_store.pop(session.name, None)
    remove(STORE / session.name)
    remove(script_path(session))
    if memory := _shared_memory():
        with suppress(OSError):
            memory.put(session.name, None)


def looks_secret(name: str, value: str) -> bool:
    """Regions, words such as "production", bare addresses and paths turn up everywhere."""
    if variables.names_a_secret(name):
        return len(value) >= 6
    if name.endswith(("_MODEL", "_REGION")) or re.fullmatch(r"https?://[\w.:-]+/?", value):
        return False
    is_word = value.isalpha() and value.islower() and len(value) < 12
    return len(value) >= 6 and not is_word and not (value[0] == "/" and os.path.exists(value))


def recall(session: Session) -> dict[str, str]:
    path = STORE / session.name
    if session.name in _without_store:
        return _without_store[session.name]
    if memory := _shared_memory():
        return unpack(memory.get(session.name) or b"")
    return unpack(path.read_bytes()) if _store_is_ours() and path.exists() else {}


def keep(session: Session, values: dict[str, str]) -> None:
    if values == recall(session):
        return
    _without_store.pop(session.name, None)
    if memory := _shared_memory():
        with suppress(OSError):
            memory.put(session.name, pack(values))
    else:
        write(STORE / session.name, pack(values))
    if values != recall(session):
        _without_store[session.name] = values


def pack(values: Mapping[str, str]) -> bytes:
    return os.fsencode("\0".join(f"{name}={value}" for name, value in values.items()))


def unpack(stored: bytes) -> dict[str, str]:
    entries = (entry.partition("=") for entry in os.fsdecode(stored).split("\0") if entry)
    return {name: value for name, _, value in entries}


def write(path: Path, text: str | bytes) -> None:
    with suppress(OSError):
        STORE.mkdir(mode=0o700)
    if _store_is_ours():
        files.write_atomically(path, text)


def remove(path: Path) -> None:
    if _store_is_ours():
        path.unlink(missing_ok=True)


def _store_is_ours() -> bool:
    try:
        found = STORE.lstat()
    except OSError:
        return False
    return found.st_uid == os.getuid() and found.st_mode == stat.S_IFDIR | 0o700


def _shared_memory() -> "SharedMemory | None":
    if STORE.parent.is_dir():
        return None
    from spwn_env.util.shared_memory import SharedMemory

    return SharedMemory(files.state_dir() / "memory")
