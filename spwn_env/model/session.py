"""A session's folder in the state directory, and the record in it."""

import os
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import msgspec

from spwn_env.errors import SpwnEnvError, UsageError
from spwn_env.model.repo import Repo
from spwn_env.model.spec import Spec
from spwn_env.util import files

RECORD_VERSION = 1
LAUNCHER_NAME = "enter"

Status = Literal["running", "stopped", "missing", "unreachable"]


class Request(msgspec.Struct, frozen=True, omit_defaults=True):
    """What `up` was asked for: enough to try again when it failed before it had a Spec."""

    folder: str
    project: str | None = None
    provider: str | None = None
    image: str | None = None


class Record(msgspec.Struct, kw_only=True):
    """A stored format. It holds no secret value, and is saved before anything is created."""

    version: int = RECORD_VERSION
    id: str
    request: Request
    created: float
    repo: Repo | None = None
    spec: Spec | None = None  # the approved config, which a revival uses
    # What it was made from, such as the image's id. A changed one makes a new environment.
    fingerprints: dict[str, str] = msgspec.field(default_factory=dict, name="made_from")
    stage: Literal["planned", "creating", "created"] = "planned"
    was_ready: bool = False  # until then, a retry reads the config again: it may have been fixed
    done: list[str] = []  # the steps that have succeeded in this environment
    shell: str = "/bin/sh"
    ports: dict[str, str] = {}  # a port inside -> its URL on the host
    place: dict[str, Any] = {}  # the provider's own: the pinned endpoint, tools' paths


class Session:
    """The files of one session. `record` is there after `load` found one, or once it is set."""

    record: Record

    def __init__(self, folder: Path, id: str | None = None) -> None:
        self.folder = folder
        self.id = id or _decode(folder.name)
        self.launcher = folder / LAUNCHER_NAME
        self.record_path = folder / "record.json"
        self.log = folder / "log"  # build and setup output, for `spwn-env logs`
        self.run_dir = folder / "run"  # one file per running command; the session can write here
        self.panes_dir = folder / "panes"  # one pipe per open pane
        self.scripts_dir = folder / "session"  # what starts a command inside
        self.alerts = folder / "alerts"  # what changed while a guard was down
        self.predecessor = folder / "predecessor"  # names the container of spwn's example hook

    @classmethod
    def named(cls, id: str) -> "Session":
        if not id or "\0" in id or id.encode(errors="replace").decode() != id:
            raise UsageError(f"{id!r} cannot be a session id.", "Use some plain text.")
        return cls(_as_first_spelled(sessions_dir() / _encode(id)), id)

    def through_links(self) -> "Session | None":
        """This id as the first release named it, if links lead to the state folder."""
        folder = files.state_dir() / "sessions" / self.folder.name
        is_alias = folder != self.folder and folder.resolve() == self.folder.resolve()
        return Session(folder, self.id) if is_alias else None

    @property
    def name(self) -> str:
        """A DNS label for engine objects, which no other user's or session's can equal."""
        readable = re.sub("[^a-z0-9]+", "-", self.id.lower())[:36].strip("-") or "session"
        return f"spwn-env-{readable}-{files.digest(self.owner, self.folder.name)[:8]}"

    @property
    def owner(self) -> str:
        return _owner_as_spelled(self.folder.parent.parent)

    @property
    def labels(self) -> dict[str, str]:
        """What every engine object of this session carries."""
        return {
            "spwn-env.session": self.id,
            "spwn-env.owner": self.owner,
            "spwn-env.name": self.name,
        }

    @property
    def spec(self) -> Spec:
        assert self.record.spec
        return self.record.spec

    @property
    def repo(self) -> Repo:
        assert self.record.repo
        return self.record.repo

    def load(self) -> bool:
        """Read the record, or its spare copy. False when both are missing or damaged."""
        for path in self._copies:
            with suppress(FileNotFoundError):
                if self.adopt(path.read_bytes()):
                    return True
        return False

    def adopt(self, stored: bytes | str) -> bool:
        """Take `stored` as the record, unless it is damaged."""
        try:
            raw = msgspec.json.decode(stored)
            if raw["version"] > RECORD_VERSION:
                raise SpwnEnvError(
                    f"{self.record_path} was written by a newer spwn-env.",
                    "Upgrade spwn-env. The session is untouched.",
                )
            self.record = msgspec.convert(raw, Record)
        except (msgspec.MsgspecError, KeyError, TypeError, ValueError):
            return False
        self.id = self.record.id
        return True

    def save(self) -> None:
        try:
            stored = msgspec.json.encode(self.record)
        except UnicodeEncodeError as error:
            raise UsageError(f"{error.object!r} is not valid UTF-8.", "Rename it.") from None
        for path in self._copies:
            files.write_atomically(path, stored)

    def keep(self) -> None:
        """It lasts until `down`, even if a host's hook made it to expire when idle."""
        (self.folder / "expires").unlink(missing_ok=True)

    def open_panes(self) -> int:
        """How many commands run through the launcher now."""
        count = 0
        for pipe in self.panes_dir.glob("*x"):
            with suppress(OSError):  # opens only while the pane's watcher reads it
                os.close(os.open(pipe, os.O_WRONLY | os.O_NONBLOCK))
                count += 1
        return count

    @property
    def _copies(self) -> tuple[Path, Path]:
        return self.record_path, self.folder / "record.spare"


def sessions_dir() -> Path:
    return _without_links(files.state_dir()) / "sessions"


def all_sessions() -> list[Session]:
    """Every session of this user, not yet loaded."""
    folders = sorted(sessions_dir().iterdir()) if sessions_dir().is_dir() else []
    return [Session(_as_first_spelled(folder)) for folder in folders if folder.is_dir()]


def loaded_sessions() -> Iterator[Session]:
    """Those whose record this release can read."""
    for session in all_sessions():
        with suppress(SpwnEnvError):
            if session.load():
                yield session


def owner_of(state: Path) -> str:
    """Tells our objects from those of another user, or state folder, on a shared engine."""
    return _owner_as_spelled(_without_links(state))


def worktree_id(worktree: str) -> str:
    """The id of the session that belongs to a worktree, when no host names one."""
    return f"{os.path.basename(worktree)[:24]}-{files.digest(worktree)[:8]}"


def _owner_as_spelled(state: Path) -> str:
    return files.digest(str(os.getuid()), str(state))[:16]


def _without_links(state: Path) -> Path:
    """The last part stays: hooks know a prefix of ours by it."""
    return Path(os.path.realpath(state.parent), state.name)


def _as_first_spelled(folder: Path) -> Path:
    """The path by which a session's launcher knows its folder. Its objects are named after that
    path, which may hold links: the first release kept them, and a folder can be moved."""
    with suppress(OSError, ValueError):
        if line := re.search(rb"\nspwn_folder=(.+)", (folder / LAUNCHER_NAME).read_bytes()):
            (spelled,) = shlex.split(os.fsdecode(line[1]))
            if folder.samefile(spelled):
                return Path(spelled)
    return folder


def _encode(id: str) -> str:
    name = re.sub(rb"^\.|[^\w.-]", lambda match: b"%%%02X" % match[0][0], id.encode()).decode()
    return name if len(name) <= 200 else f"{name[:100]}-{files.digest(id)}"


def _decode(name: str) -> str:
    raw = re.sub(rb"%([0-9A-F]{2})", lambda match: bytes([int(match[1], 16)]), os.fsencode(name))
    return raw.decode(errors="replace")
