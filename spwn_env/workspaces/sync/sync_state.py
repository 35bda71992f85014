"""What the two peers last agreed on. A stored format."""

from pathlib import Path

import msgspec

from spwn_env.errors import SpwnEnvError
from spwn_env.util import files

VERSION = 1


class Trees(msgspec.Struct, frozen=True):
    """Each peer's files when they were last in step. They differ only where a change is held."""

    host: str
    remote: str


class Refs(msgspec.Struct):
    """Each peer's refs, in one repository, when they were last looked at."""

    branch: str = ""
    host: dict[str, str] = {}
    remote: dict[str, str] = {}


class SyncState(msgspec.Struct, kw_only=True):
    version: int = VERSION
    identity: str  # of the remote copy: any other copy shares no past with the host
    trees: Trees
    # What `trees` becomes if the remote shows this receipt: the link may drop before it can.
    pending: tuple[str, Trees] | None = None
    repos: dict[str, Refs] = {}  # by folder; "." is the worktree's own
    submodules: list[str] = []
    surveyed: str = ""  # a digest of what the list of extra files was worked out from
    extras: str = ""  # a digest of that list
    untidy_bytes: int = 0


def load(path: Path) -> SyncState | None:
    try:
        raw = msgspec.json.decode(path.read_bytes())
        if raw["version"] > VERSION:
            raise SpwnEnvError(f"{path} was written by a newer spwn-env.", "Upgrade spwn-env.")
        return msgspec.convert(raw, SyncState)
    except (FileNotFoundError, msgspec.MsgspecError, KeyError, TypeError, ValueError):
        return None


def save(path: Path, state: SyncState) -> None:
    files.write_atomically(path, msgspec.json.encode(state))
